// The rounds of a call whose bytes the copy engines move. src/group/engine/kernel/copies.rs has the protocol.
#pragma once
#include "combine.cuh"
#include "lane.cuh"

namespace warpring::detail {

// Nothing can stop the copies that a failed rank has queued, and they overwrite its slots. It records its fault first.
WARPRING_FN bool has_kept_its_slots(const Exchange& exchange, u32 peer) {
  if (!load_acquire_u64(&exchange.page->ranks[peer].device_fault.kind)) return true;
  return fail_group(exchange, Status::Closed, peer, 0), false;
}

WARPRING_FN void meet_between_copies(const Exchange& exchange) {
  follow_last_kernel(false);
  const Lane lane(exchange);
  const Round round(exchange, exchange.first_piece, lane.before.rounds, false);
  const u32 peer = threadIdx.x;
  const bool has_peer = peer < exchange.size && round.meets(peer), is_last = exchange.steps & CLOSES;
  bool ok = lane.is_sound() && (peer != 0 || lane.has_sound_inputs());
  ok = Team::all(ok && (!has_peer || !is_last || has_kept_its_slots(exchange, peer)));
  if (ok && has_peer) stamp(round, peer);
  log_arrival(exchange);
  ok = Team::all(ok && (!has_peer || await_stamp(round, peer)));
  if (WARPRING_UNLIKELY(!ok && is_last)) spoil_outputs(exchange);
  if (peer == 0) lane.count_call(), lane.end({round.counts, lane.before.low_latency}, ok);
}

}  // namespace warpring::detail
