// How every lane of a collective starts and ends.
#pragma once
#include "../common/hold.cuh"
#include "../common/launch.cuh"
#include "rounds.cuh"

namespace warpring::detail {

// A call that was queued behind a failure may have spoiled inputs, which the other ranks would take
// for good ones. src/stream/hold/downstream.rs has the rest.
__device__ __noinline__ bool follows_failure(const Exchange& exchange, u64 failures_now) {
  const HoldWords* words = &exchange.own_page().hold;
  if (exchange.hold && load_relaxed(&words->told) != told_at_launch(words, exchange.hold))
    return fail_group(exchange, BEHIND_FAILURE, exchange.rank, 0), true;
  store_relaxed(&exchange.state->failures_seen, failures_now);
  return false;
}

WARPRING_FN void hold_group(const Exchange& exchange) {
  if (hold_stream(&exchange.own_page().hold, &exchange.state->holder, exchange.hold, exchange.timeout_ns))
    atomicAdd(exchange.failures, 1);
}

struct Lane {
  const Exchange& exchange;
  LaneState before;
  u64 failures_now;
  ulonglong2 failed_and_seen;

  // After `follow_last_kernel`.
  WARPRING_FN Lane(const Exchange& exchange) : exchange(exchange) {
    const ulonglong2 words = __ldcg((const ulonglong2*)&exchange.state->lanes[exchange.lane()]);
    before = {words.x, words.y};
    failed_and_seen = __ldcg((const ulonglong2*)exchange.state);
    failures_now = __ldcg(exchange.failures);
  }

  // Another lane can fail while this one starts, so threads may disagree until they meet at a barrier.
  WARPRING_FN bool is_sound() const { return !failed_and_seen.x; }

  // No stamp may be sent unless it holds.
  WARPRING_FN bool has_sound_inputs() const {
    return WARPRING_LIKELY(failures_now == failed_and_seen.y) || !follows_failure(exchange, failures_now);
  }

  // One thread of each lane calls it, once in a kernel.
  WARPRING_FN void count_call() const {
    if (exchange.lane() == 0 && exchange.steps & BEGINS && is_sound()) atomicAdd(&exchange.state->begun, 1);
  }

  // One thread calls it, once the team has agreed on `ok`.
  WARPRING_FN void end(LaneState now, bool ok) const {
    __stcg((ulonglong2*)&exchange.state->lanes[exchange.lane()], ulonglong2{now.rounds, now.low_latency});
    if (WARPRING_UNLIKELY(!ok)) hold_group(exchange);
  }
};

// Ends a call that another library has carried between machines. Its ranks have added up two words: the first is zero
// unless one of them had failed, and the second unless their calls differed. src/group/control/fault.rs has the kinds.
WARPRING_FN void accept_verdict(const Exchange& exchange, const u64* verdict) {
  follow_last_kernel(false);
  if (verdict[0] | verdict[1])
    fail_group(exchange, Status(u32(BEHIND_FAILURE) + (verdict[0] ? 1 : 2)), exchange.rank, 0);
  if (__ldcg(&exchange.state->failed)) hold_group(exchange);
}

}  // namespace warpring::detail
