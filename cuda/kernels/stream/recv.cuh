// A grid's side of a receive.
#pragma once
#include "../common/doorbell.cuh"
#include "failures.cuh"
#include "transfer.cuh"

namespace warpring::detail {

// `Header::satisfies` in src/header.rs is the same rule.
WARPRING_FN bool satisfies(const Label& expected, Header found, const u64* shape) {
  const Header wanted = expected.header;
  if (found.length != wanted.length) return false;
  if (wanted.has_tag() && (!found.has_tag() || found.tag != wanted.tag)) return false;
  if (wanted.dtype() != DType::None && found.dtype() != DType::None && wanted.dtype() != found.dtype()) return false;
  if (!wanted.has_shape() || !found.has_shape()) return true;
  bool same = wanted.dims() == found.dims();
  WARPRING_NO_UNROLL
  for (u32 dim = 0; dim < wanted.dims(); dim++) same &= expected.shape[dim] == shape[dim];
  return same;
}

WARPRING_FN Status check_label(const RingConfig& ring, u64 position, u64 message, const Label& expected, Header found) {
  const u64* shape = make_slot_view(ring, position).shape;
  if (satisfies(expected, found, shape)) return Status::Ok;
  return fail(ring, Status::Mismatch, position, message, [&](Failure& failure) {
    copy_label(failure.expected, expected.header, expected.shape);
    copy_label(failure.found, found, shape);
  });
}

// A short wait for an ordinary stamp that does nothing else, as `catch_packet`. It ends early on a packet.
WARPRING_FN bool catch_slot(const RingConfig& ring, u64 position, u32 polls) {
  const u64* sequence = &cell_of(ring, position)->sequence;
  const u32 stamp = u32(position + 1);
  u64 word;
  WARPRING_NO_UNROLL
  // FILLED: once the stamp is ours, so is the payload.
  do word = load_acquire_u64<FILLED>(sequence);
  while ((u32(word) != stamp) & ((u32(word >> 32) & 0x80ffffff) != packet_mark(position, 0)) & (--polls != 0));
  return (word & ~CONTINUES) == position + 1;
}

WARPRING_FN bool has_begun(const RingConfig& ring, u64 first) {
  Arrival arrival;
  return poll_slot(ring, first, arrival) || load_relaxed(make_slot_view(ring, first).gating) > first;
}

// Gives the team with the message's first piece time to fail first, counted from when its slot comes.
WARPRING_FN void await_verdict(const RingConfig& ring, u64 first) {
  const u64 started = clock_ns();
  for (u64 now = started, since = now; !load_relaxed(&ring.state->failed) && now - since < 20 * CHECK_EVERY_NS;) {
    back_off();
    now = clock_ns();
    if (!has_begun(ring, first) && now - started < ring.timeout_ns) since = now;
  }
}

// What a close means to a team that waits for a later slot of the message at `first`. It is orderly
// only if that message never began. If the message is just shorter, a mismatch is on its way.
WARPRING_FN Status closed_before(const RingConfig& ring, u64 first) {
  if (!has_begun(ring, first)) return Status::Closed;
  await_verdict(ring, first);
  return Status::PeerDied;
}

// Only the team with the message's first piece judges the header. Another team that lands in a
// later message waits for that verdict, so that the error describes the right message.
WARPRING_FN bool belongs(const RingConfig& ring, const Transfer& transfer, const EndState& state, const Piece& piece,
                         int packet_length) {
  const u64 position = state.cursor + piece.slot;
  const Cell* cell = cell_of(ring, position);
  const u64 first = packet_length < 0 ? cell->first : position;
  const Header wanted = transfer.label.header,
               found = packet_length < 0 ? cell->label.header : Header::bytes(packet_length);
  if (WARPRING_LIKELY((first == state.cursor) & (found.length == wanted.length) & (wanted.form == 0 || piece.at != 0)))
    return true;
  if (piece.at == 0 && first == position)
    return check_label(ring, position, state.messages, transfer.label, found) == Status::Ok;
  if (piece.at != 0) await_verdict(ring, state.cursor);
  fail(ring, Status::Corrupt, position, state.messages);
  return false;
}

// False in some thread if the receive has failed.
template <class Spans>
WARPRING_FN bool recv_range(const RingConfig& ring, const Transfer& transfer, const Spans& spans) {
  __shared__ int packet_lengths[MOST_TEAMS];
  int& packet_length = packet_lengths[threadIdx.y];
  u32 index = Team::index();
  Piece piece = piece_of<Spans>(ring, transfer, index);
  follow_last_kernel(transfer.overlaps);
  if (index >= transfer.pieces) return true;
  const EndState state = load_state(ring);
  if (owns_doorbell<Spans>(transfer)) pass_park(ring);
  bool owes_ring = false, is_sound = true;
  for (u64 held = UNKNOWN;;) {
    const u64 position = state.cursor + piece.slot;
    u8* slot = make_slot_view(ring, position).data + piece.offset;
    const auto wait = [&] {
      packet_length = -1;
      if (WARPRING_LIKELY(catch_slot(ring, position, owes_ring ? 1 : POLLS_PER_CLOCK))) return Status::Ok;
      if (owes_ring) ring_doorbell(ring), owes_ring = false;
      Arrival arrival;
      const Status status = await_slot(ring, position, arrival);
      if (status == Status::Ok && arrival.is_packet)
        spill_packet(ring, position, arrival.packet), packet_length = arrival.packet.length;
      return status == Status::Closed && piece.slot != 0 ? closed_before(ring, state.cursor) : status;
    };
    // Reads of one host line queue up, so a team looks at a slot's cell only when it must.
    if (position != held && !team_waits(ring, state, position, wait)) return false;
    held = position;
    // The header is checked while the payload is in flight.
    const Batch<OutOfRing> start(slot, spans.aligned_bytes(piece));
    const bool ok =
        Team::rank() != Team::size() - 1 || piece.offset != 0 || belongs(ring, transfer, state, piece, packet_length);
    const u32 stored = start.store(spans.start_of(piece));
    spans.template move<OutOfRing>(slot + stored, piece.at + stored, piece.bytes - stored);
    if (!Team::all(ok)) return false;
    // A short message's check goes to another warp, where the fence need not wait for it.
    if (Spans::is_lean && Team::rank() == Team::size() - 1)
      is_sound = fail(ring, check_unspoiled(ring, position), position, state.messages) == Status::Ok;
    if (Team::rank() == 0 && completes_slot(ring, position, piece)) {
      if (Spans::is_lean)
        open_gate(ring, position);
      else
        is_sound &= fail(ring, drain_slot(ring, position), position, state.messages) == Status::Ok;
      owes_ring = !(ring.flags & PEER_QUIET);
    }
    if (index < Team::count()) advance(ring, transfer, state);
    index += Team::count();
    if (Spans::is_lean || index >= transfer.pieces) break;
    piece = piece_of<Spans>(ring, transfer, index);
  }
  if (owes_ring) ring_last(ring, transfer);
  if (owns_doorbell<Spans>(transfer)) rearm_consumer(ring, state.cursor + transfer.resume);
  return is_sound;
}

}  // namespace warpring::detail
