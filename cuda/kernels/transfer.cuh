// A grid copies a range of one message into or out of the ring. The range is cut into pieces, none
// of which crosses a slot, and block b takes pieces b, b + gridDim, and so on.
// The first thread of a block waits and stamps; its second warp keeps the books meanwhile.
#pragma once
#include "doorbell.cuh"

namespace warpring::detail {

// Mirrors src/ends/stream/plan.rs.
struct Transfer {
  u64 begin, end;  // the bytes of the message that this launch moves
  u64 first_slot;  // the slot that holds `begin`, counted from the message's first
  u64 advance;     // the message's slots if this launch ends it, else zero
  u64 resume;      // the slot at which the next launch starts
  u32 first_piece, pieces, pieces_per_slot, piece_bytes;
  u32 parked, spare;
  Label label;
};

// A null address drops those bytes.
struct Span {
  u8* address;
  u64 end;  // the offset in the message just past this span
};

struct OneSpan {
  u8* address;  // of the message's first byte
};

constexpr u32 MAX_SPANS = 192;

struct ManySpans {
  u64 begin, count;
  Span spans[MAX_SPANS];
};

struct Piece {
  u64 slot;    // counted from the message's first
  u64 at;      // offset in the message
  u32 offset;  // in the slot
  u32 bytes;
  u32 slot_fill;  // bytes of the message in this slot
};

// The user's side is touched once, and the ring's side should stay in L2.
struct IntoRing {
  template <class Unit>
  static WARPRING_FN Unit load(const Unit* from) { return __ldcs(from); }
  template <class Unit>
  static WARPRING_FN void store(Unit* to, Unit value) { __stcg(to, value); }
  static WARPRING_FN void copy(u8* slot, u8* user, u32 bytes) { copy_bytes<Block, IntoRing>(slot, user, bytes); }
};

struct OutOfRing {
  template <class Unit>
  static WARPRING_FN Unit load(const Unit* from) { return __ldcg(from); }
  template <class Unit>
  static WARPRING_FN void store(Unit* to, Unit value) { __stcs(to, value); }
  static WARPRING_FN void copy(u8* slot, u8* user, u32 bytes) { copy_bytes<Block, OutOfRing>(user, slot, bytes); }
};

template <class Direction>
WARPRING_FN void move(const OneSpan& span, u8* slot, u64 at, u32 bytes) {
  if (span.address && bytes) Direction::copy(slot, span.address + at, bytes);
}

template <class Direction>
WARPRING_FN void move(const ManySpans& list, u8* slot, u64 at, u32 bytes) {
  u32 index = 0;
  for (u32 past = list.count - 1; index < past;) {
    const u32 middle = (index + past) / 2;
    if (list.spans[middle].end <= at) index = middle + 1;
    else past = middle;
  }
  for (; bytes; index++) {
    const u64 start = index ? list.spans[index - 1].end : list.begin;
    const u32 part = min(u64(bytes), list.spans[index].end - at);
    if (list.spans[index].address) Direction::copy(slot, list.spans[index].address + (at - start), part);
    slot += part, at += part, bytes -= part;
  }
}

// The start of a piece, loaded while the cursor and the credit are still on their way.
struct Preload {
  uint4 held[DEPTH] = {};
  u32 count = 0;

  WARPRING_FN Preload(const ManySpans&, const Piece&) {}
  WARPRING_FN Preload(const OneSpan& span, const Piece& piece) {
    const uint4* from = (const uint4*)(span.address + piece.at);
    if (((u64)from | piece.offset) % 16 == 0) count = min(piece.bytes / 16, DEPTH * blockDim.x);
    WARPRING_UNROLL
    for (u32 k = 0; k < DEPTH; k++)
      if (threadIdx.x + k * blockDim.x < count) held[k] = IntoRing::load(from + threadIdx.x + k * blockDim.x);
  }

  WARPRING_FN u32 store(u8* to) const {
    WARPRING_UNROLL
    for (u32 k = 0; k < DEPTH; k++)
      if (threadIdx.x + k * blockDim.x < count) IntoRing::store((uint4*)to + threadIdx.x + k * blockDim.x, held[k]);
    return count * 16;
  }
};

WARPRING_FN Piece piece_of(const RingConfig& ring, const Transfer& transfer, u32 index) {
  index += transfer.first_piece;
  const u32 slots = transfer.pieces_per_slot == 1 ? index : index / transfer.pieces_per_slot;
  const u64 slot = transfer.first_slot + slots, slot_start = slot * ring.slot_bytes;
  const u64 slot_end = min(slot_start + ring.slot_bytes, transfer.label.header.length);
  const u64 start = slot_start + u64(index - slots * transfer.pieces_per_slot) * transfer.piece_bytes;
  const u64 at = max(start, transfer.begin), end = min(min(start + transfer.piece_bytes, slot_end), transfer.end);
  return {slot, at, u32(at - slot_start), u32(end - at), u32(slot_end - slot_start)};
}

WARPRING_FN u64 add_and_order(u64* counter, u64 amount) {
  u64 before;
  asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], %2;" : "=l"(before) : "l"(__cvta_generic_to_global(counter)), "l"(amount) : "memory");
  return before + amount;
}

// True for the piece that finishes its slot. That block has then seen every other piece's accesses.
WARPRING_FN bool completes_slot(const RingConfig& ring, u64 position, const Piece& piece) {
  if (piece.bytes == piece.slot_fill) return true;
  u64* moved = (u64*)(ring.state + 1) + slot_of(ring, position);
  if (add_and_order(moved, piece.bytes) != piece.slot_fill) return false;
  store_relaxed(moved, 0);
  return true;
}

WARPRING_FN bool is_bookkeeper() { return threadIdx.x / 32 == 1; }

// The bookkeeping warp calls it once its block has used the end's state. True in the last block to
// do so, which may then change that state.
WARPRING_FN bool is_last_to_start(const RingConfig& ring) {
  if (gridDim.x == 1) return true;
  return Warp::share(Warp::rank() == 0 && atomicInc((u32*)&ring.state->arrivals, gridDim.x - 1) == gridDim.x - 1);
}

WARPRING_FN void advance(const RingConfig& ring, const Transfer& transfer, const EndState& before) {
  if (Warp::rank() != 0) return;
  ring.state->cursor = before.cursor + transfer.advance;
  ring.state->messages = before.messages + (transfer.advance != 0);
  if (transfer.parked) pass_park(ring);
}

// Looks ahead at the gates, so that the next launch finds its credit beside the cursor.
WARPRING_FN void refresh_credit(const RingConfig& ring, u64 credit, u64 wanted) {
  if (ring.flags & BROADCAST) return;
  for (u32 free = 32, rounds = 0; free == 32 && credit < wanted && rounds < 4; credit += free, rounds++) {
    const u32 taken = __ballot_sync(~0u, !is_released(ring, 0, credit + Warp::rank()));
    free = taken ? __ffs(taken) - 1 : 32;
  }
  if (Warp::rank() == 0) ring.state->credit = credit;
}

WARPRING_FN EndState load_state(const RingConfig& ring) {
  const ulonglong2 low = __ldcg((const ulonglong2*)ring.state), high = __ldcg((const ulonglong2*)ring.state + 1);
  return {low.x, low.y, high.x, high.y};
}

// Another block can fail while this one starts, so threads may disagree on `failed`. They meet here.
template <class Wait>
WARPRING_FN bool block_waits(const RingConfig& ring, const EndState& state, u64 position, Wait wait) {
  bool ok = !state.failed;
  if (ok && threadIdx.x == 0) ok = fail(ring, wait(), position, state.messages) == Status::Ok;
  return __syncthreads_and(ok);
}

template <class Spans>
WARPRING_FN void send_range(const RingConfig& ring, const Transfer& transfer, const Spans& spans) {
  const EndState state = load_state(ring);
  const Header header = transfer.label.header;
  bool owes_ring = false;
  for (u32 index = blockIdx.x; index < transfer.pieces; index += gridDim.x) {
    const Piece piece = piece_of(ring, transfer, index);
    const Preload preload(spans, piece);
    const u64 position = state.cursor + piece.slot;
    const bool ok = block_waits(ring, state, position, [&] {
      if (position < state.credit) return Status::Ok;
      if (owes_ring && !has_credit(ring, position)) notify(ring), owes_ring = false;
      return await_credit(ring, position);
    });
    if (!ok) return;
    const SlotView slot = make_slot_view(ring, position);
    const u32 stored = preload.store(slot.data + piece.offset);
    move<IntoRing>(spans, slot.data + piece.offset + stored, piece.at + stored, piece.bytes - stored);
    if (piece.at == 0 && threadIdx.x < header.dims()) slot.shape[threadIdx.x] = transfer.label.shape[threadIdx.x];
    __syncthreads();
    if (threadIdx.x == 0 && completes_slot(ring, position, piece)) {
      stamp_slot(ring, position, state.cursor, header);
      owes_ring = !(ring.flags & PEER_QUIET);
    }
    if (index < gridDim.x && is_bookkeeper() && is_last_to_start(ring)) {
      advance(ring, transfer, state);
      const u64 next = state.cursor + transfer.resume;
      if (transfer.pieces <= gridDim.x) refresh_credit(ring, max(state.credit, next), next + transfer.advance);
    }
  }
  if (owes_ring) notify(ring);
  if (transfer.parked && blockIdx.x == 0 && threadIdx.x == 32) rearm_producer(ring, state.cursor + transfer.resume);
}

// A side that leaves out the dtype, the shape or the tag takes any; a tag that is asked for must be there.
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

// Only the block with the message's first piece judges the header. Another block that lands in a
// later message just stops, and leaves the error to that one.
WARPRING_FN bool belongs(const RingConfig& ring, const Transfer& transfer, const EndState& state, const Piece& piece, int packet_length) {
  const u64 position = state.cursor + piece.slot;
  const Cell* cell = cell_of(ring, position);
  const u64 first = packet_length < 0 ? cell->first : position;
  const Header found = packet_length < 0 ? cell->label.header : Header::bytes(packet_length);
  if (piece.at != 0) {
    if (first == state.cursor && found.length == transfer.label.header.length) return true;
    const Status status = wait_until(ring, position, [] { return false; });
    fail(ring, status == Status::TimedOut ? Status::Corrupt : status, position, state.messages);
    return false;
  }
  if (first != position) return fail(ring, Status::Corrupt, position, state.messages), false;
  return check_label(ring, position, state.messages, transfer.label, found) == Status::Ok;
}

template <class Spans>
WARPRING_FN void recv_range(const RingConfig& ring, const Transfer& transfer, const Spans& spans) {
  __shared__ int packet_length;
  const EndState state = load_state(ring);
  bool owes_ring = false;
  for (u32 index = blockIdx.x; index < transfer.pieces; index += gridDim.x) {
    const Piece piece = piece_of(ring, transfer, index);
    const u64 position = state.cursor + piece.slot;
    const bool arrived = block_waits(ring, state, position, [&] {
      Arrival arrival;
      if (owes_ring && !poll_slot(ring, position, arrival)) notify(ring), owes_ring = false;
      const Status status = await_slot(ring, position, arrival);
      if (status == Status::Ok && arrival.is_packet) spill_packet(ring, position, arrival.packet);
      packet_length = arrival.is_packet ? int(arrival.packet.length) : -1;
      return status;
    });
    if (!arrived) return;
    // The last warp has no share of a small copy, so the header is checked while the payload moves.
    const bool ok = threadIdx.x != blockDim.x - 1 || belongs(ring, transfer, state, piece, packet_length);
    move<OutOfRing>(spans, make_slot_view(ring, position).data + piece.offset, piece.at, piece.bytes);
    if (!__syncthreads_and(ok)) return;
    if (threadIdx.x == 0 && completes_slot(ring, position, piece)) {
      fail(ring, drain_slot(ring, position), position, state.messages);
      owes_ring = !(ring.flags & PEER_QUIET);
    }
    if (index < gridDim.x && is_bookkeeper() && is_last_to_start(ring)) advance(ring, transfer, state);
  }
  if (owes_ring) notify(ring);
  if (transfer.parked && blockIdx.x == 0 && threadIdx.x == 32) rearm_consumer(ring, state.cursor + transfer.resume);
}

static_assert(sizeof(Transfer) == 216 && sizeof(ManySpans) == 3088, "layout");

}  // namespace warpring::detail
