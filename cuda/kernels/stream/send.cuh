// A grid's side of a send.
#pragma once
#include "../common/doorbell.cuh"
#include "failures.cuh"
#include "preview.cuh"
#include "transfer.cuh"

namespace warpring::detail {

// One warp looks ahead at the gates, so that the next launch finds its credit beside the cursor.
WARPRING_FN void refresh_credit(const RingConfig& ring, u64 credit, u64 wanted) {
  if (ring.flags & BROADCAST) return;
  for (u32 free = 32, rounds = 0; free == 32 && credit < wanted && rounds < 4; credit += free, rounds++) {
    const u32 taken = __ballot_sync(~0u, !is_released(ring, 0, credit + Team::rank() % 32));
    free = taken ? __ffs(taken) - 1 : 32;
  }
  if (Team::rank() % 32 == 0) ring.state->credit = credit;
}

// Where the ends take turns, a send goes backwards. The end of a buffer that was just written is still
// in L2, and the start of the message will be when the receiver gets there.
template <class Spans>
WARPRING_FN Piece piece_to_send(const RingConfig& ring, const Transfer& transfer, u32 index) {
  return piece_of<Spans>(ring, transfer, !Spans::is_lean && transfer.parked ? transfer.pieces - 1 - index : index);
}

template <class Spans>
WARPRING_FN void send_range(const RingConfig& ring, const Transfer& transfer, const Spans& spans) {
  u32 index = Team::index();
  Piece piece = piece_to_send<Spans>(ring, transfer, index);
  const Header header = transfer.label.header;
  follow_last_kernel(transfer.overlaps);
  if (index >= transfer.pieces) return;
  const Inputs inputs(ring, transfer.failures);
  EndState state = load_state(ring);
  if (owns_doorbell<Spans>(transfer)) pass_park(ring);
  bool owes_ring = false;
  while (true) {
    // In flight while the cursor and the credit are.
    const Batch<IntoRing> start(spans.start_of(piece), spans.aligned_bytes(piece));
    if (index < Team::count() && inputs.are_spoiled(ring)) state.failed = 1;
    const u64 position = state.cursor + piece.slot;
    const auto wait = [&] {
      if (WARPRING_LIKELY(has_credit(ring, position))) return Status::Ok;
      if (owes_ring) ring_doorbell(ring), owes_ring = false;
      return await_credit(ring, position);
    };
    if (!WARPRING_LIKELY(position < state.credit) && !team_waits(ring, state, position, wait)) return;
    const SlotView slot = make_slot_view(ring, position);
    // After a failure the cursor may point at slots that the failed launch has stamped.
    if (WARPRING_LIKELY(!state.failed)) {
      const u32 stored = start.store(slot.data + piece.offset);
      spans.template move<IntoRing>(slot.data + piece.offset + stored, piece.at + stored, piece.bytes - stored);
      if (piece.at == 0 && Team::rank() < header.dims()) slot.shape[Team::rank()] = transfer.label.shape[Team::rank()];
      if (piece.offset == 0 && Team::rank() == 0) label_slot(ring, position, state.cursor, header);
    }
    const u64 stamp = stamp_of(ring, position, state.cursor, header);
    if (!Team::all(!state.failed)) return;
    const bool stamps = Team::rank() == 0 && completes_slot(ring, position, piece);
    if (stamps) {
      // FILLED: the payload is written before the stamp moves.
      store_release_u64<FILLED>(slot.sequence, stamp);
      owes_ring = !(ring.flags & PEER_QUIET);
    }
    if ((ring.flags & PREVIEWS) && piece.slot == 0 && Team::rank() < 32 && Warp::share(stamps))
      preview_slot<Warp>(ring, position, transfer.label);
    if (index < Team::count() && advance(ring, transfer, state) && transfer.pieces <= Team::count()) {
      const u64 next = state.cursor + transfer.resume;
      refresh_credit(ring, max(state.credit, next), next + transfer.advance);
    }
    index += Team::count();
    if (Spans::is_lean || index >= transfer.pieces) break;
    piece = piece_to_send<Spans>(ring, transfer, index);
  }
  if (owes_ring) ring_last(ring, transfer);
  if (owns_doorbell<Spans>(transfer)) rearm_producer(ring, state.cursor + transfer.resume);
}

}  // namespace warpring::detail
