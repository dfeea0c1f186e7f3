// Keeps what a failed call has spoiled from leaving the process.
#pragma once
#include "../common/hold.cuh"

// Changes whenever a receive or a collective has failed on this GPU, before the work behind it runs.
extern "C" {
__device__ warpring::u64 warpring_failures;
}

namespace warpring::detail {

// Flags of `RingConfig` that only the library's kernels get. The low bits of a mark lie above them.
constexpr u32 HOLDS = 8, IN_GRAPH = 16, MARK_SHIFT = 8;

// A handle takes its quickest path only if it knows every flag.
WARPRING_FN RingConfig for_handle(RingConfig ring) { return ring.flags &= HOLDS - 1, ring; }

// A consumer is told only once it has failed, and takes no eager call after that.
WARPRING_FN void hold_unless(bool is_sound, const RingConfig& ring) {
  if (WARPRING_LIKELY(is_sound) || !(ring.flags & HOLDS)) return;
  EndPage* page = own_page(ring);
  if (!hold_stream(&page->hold, &ring.state->holder, ring.flags & IN_GRAPH ? REPLAYED : 1, ring.timeout_ns)) return;
  fence();
  if (!load_relaxed(&page->fails_harmlessly)) atomicAdd(&warpring_failures, 1);
}

// A producer is told of every failure, which so marks the sends that it has queued by then.
__device__ __noinline__ bool follows_failure(const RingConfig& ring, u64 failures_now) {
  const HoldWords* words = &own_page(ring)->hold;
  const u64 told_before = told_at_launch(words, ring.flags & IN_GRAPH ? REPLAYED : ring.flags >> MARK_SHIFT);
  if ((ring.flags & HOLDS) && u32(load_relaxed(&words->told) - told_before) << MARK_SHIFT)
    return fail(ring, BEHIND_FAILURE, load_relaxed(&ring.state->cursor), load_relaxed(&ring.state->messages)), true;
  store_relaxed(&ring.state->failures_seen, failures_now);
  return false;
}

// Made before a send's other loads, so that they overlap. The count's address is a parameter, since that of a global
// lies in another bank of constants, and fetching it holds up every load.
struct Inputs {
  u64 failures_now, failures_seen;

  WARPRING_FN Inputs(const RingConfig& ring, const u64* failures)
      : failures_now(__ldcg(failures)), failures_seen(__ldcg(&ring.state->failures_seen)) {}

  // If so, the end has failed.
  WARPRING_FN bool are_spoiled(const RingConfig& ring) const {
    return !WARPRING_LIKELY(failures_now == failures_seen) && follows_failure(ring, failures_now);
  }
};

}  // namespace warpring::detail
