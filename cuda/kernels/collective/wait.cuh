// A long wait for another rank, and the end of a group. One thread runs each of these.
#pragma once
#include "log.cuh"

namespace warpring::detail {

// Ends the group. src/group/control/roster.rs follows the record back to the first cause.
__device__ __noinline__ void fail_group(const Exchange& exchange, Status status, u32 culprit, u64 found) {
  if (!replace(&exchange.state->failed, 0, u64(status))) return;
  store_relaxed(&exchange.state->host_log->has_failed, 1);
  RankPage& page = exchange.own_page();
  FaultRecord& fault = page.device_fault;
  fault.culprit = culprit;
  fault.witness = exchange.rank;
  fault.expected = exchange.peers[culprit].expected;
  fault.found = found;
  fault.timeout_ns = exchange.timeout_ns;
  store_release_u64(&fault.kind, u64(status));
  // CLOSED: the record comes before it.
  store_release_u64<CLOSED>(&page.has_left, 1);
  WARPRING_NO_UNROLL
  for (u32 peer = 0; peer < exchange.size; peer++) store_relaxed(&page.peers[peer].doorbell, RUNG);
}

// Reads of one host line queue up, so of all the lanes that wait for a peer, one looks at a time.
// The others hear of its failure.
WARPRING_FN Status reason_to_stop(const Exchange& exchange, u32 peer, u64 now) {
  u64* checked = &exchange.state->checked[peer];
  const u64 last = load_relaxed(checked);
  if (now - last < CHECK_EVERY_NS || !replace(checked, last, now)) return Status::Ok;
  const RankPage& page = exchange.own_page();
  // GONE, then CLOSED: a rank that left and then exited has not died.
  const u64 gone = load_acquire_u64<GONE>(&page.peers[peer].gone);
  if (load_acquire_u64<CLOSED>(&exchange.page->ranks[peer].has_left)) return Status::Closed;
  if (gone) return Status::PeerDied;
  if (load_acquire_u64(&page.abort)) return Status::Aborted;
  return load_acquire_u64(&page.peers[peer].overdue) ? Status::TimedOut : Status::Ok;
}

// Ends when `has_come`, or says why it never will. It keeps the pace of `busy_spin_with_hint`.
// Before each look for such a reason it tells `is_late` how long it has waited.
template <class Ready, class Late>
WARPRING_FN Status wait_for_peer(const Exchange& exchange, u32 peer, Ready has_come, Late is_late) {
  Spin spin;
  Status status = Status::Ok;
  // One more poll follows any bad news, because what the peer stamped before it left still counts.
  while (!has_come()) {
    if (status != Status::Ok) return status;
    if (spin.late) {
      back_off();
      status = Status(load_relaxed(&exchange.state->failed));
    }
    if (status != Status::Ok || ++spin.polls % POLLS_PER_CLOCK != 0) continue;
    const u64 now = clock_ns();
    if (spin.started == 0) spin.started = spin.checked = now;
    if (now - spin.checked < CHECK_EVERY_NS) continue;
    is_late(now - spin.started);
    spin.late = true;
    spin.checked = now;
    status = reason_to_stop(exchange, peer, now);
    // The clock can be set back.
    if (status == Status::Ok && now > spin.started && now - spin.started > exchange.timeout_ns)
      status = Status::TimedOut;
  }
  return Status::Ok;
}

template <class Ready>
WARPRING_FN Status wait_for_peer(const Exchange& exchange, u32 peer, Ready has_come) {
  return wait_for_peer(exchange, peer, has_come, [](u64) {});
}

}  // namespace warpring::detail
