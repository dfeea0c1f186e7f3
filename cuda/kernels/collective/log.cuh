// The GPU's half of a rank's log. src/group/log/page.rs has the host's.
// A store to host memory would slow a quick call, so calls are logged in the GPU's memory and go to the host in
// batches.
#pragma once
#include "units.cuh"

namespace warpring::detail {

// A call after such a pause goes to the host at once.
constexpr u64 PAUSE_NS = 200'000;
// So does one that has waited this long.
constexpr u64 LONG_WAIT_NS = 10'000'000;

// `STEP` threads call it, each with its own `first`. The last call of the batch before may have waited since.
// Whatever registers a cold path needs are lost to the kernel around it, so there a thread has one unit in flight.
template <u32 STEP, u32 IN_FLIGHT>
WARPRING_FN void flush_log(const Exchange& exchange, u32 first) {
  constexpr u32 IN_CALL = sizeof(GpuCall) / UNIT;
  CallLog& log = exchange.state->log;
  const u32 count = __ldcg((u32*)&log.totals.count), unsent = min(count - __ldcg((u32*)&log.totals.flushed) + 1, KEPT);
  GpuLog* host = exchange.state->host_log;
  const auto is_unsent = [&](u32 at) { return int(count * IN_CALL - at) > 0; };
  WARPRING_NO_UNROLL
  for (u32 at = (count - unsent) * IN_CALL + first; is_unsent(at); at += IN_FLIGHT * STEP) {
    uint4 units[IN_FLIGHT];
    each_of<IN_FLIGHT>(~0u, [&](u32 k) { units[k] = __ldcg((uint4*)log.calls + (at + k * STEP) % (KEPT * IN_CALL)); });
    each_of<IN_FLIGHT>(~0u, [&](u32 k) {
      if (is_unsent(at + k * STEP)) __stwt((uint4*)host->calls + (at + k * STEP) % (LOGGED * IN_CALL), units[k]);
    });
  }
  if (STEP > 1) __syncwarp();
  if (first == 0) __stcg((u32*)&log.totals.flushed, count);
  WARPRING_NO_UNROLL
  for (u32 at = first; at < sizeof(Totals) / UNIT; at += STEP)
    __stwt((uint4*)&host->totals + at, __ldcg((uint4*)&log.totals + at));
}

WARPRING_FN void flush_log_alone(const Exchange& exchange) { flush_log<1, 1>(exchange, 0); }

WARPRING_FN bool logs_arrival(const Exchange& exchange) { return exchange.steps & ARRIVES && exchange.lane() == 0; }

// What few calls need. The call before has `waited` that long.
template <u32 IN_FLIGHT>
__device__ __noinline__ void tidy_log(const Exchange& exchange, u64 waited, bool flushes) {
  CallLog& log = exchange.state->log;
  // The host's log ends with the call that has failed.
  if (__any_sync(WHOLE_WARP, __ldcg(&exchange.state->failed))) return;
  if (threadIdx.x % WARP == 0 && waited) {
    __stcg(&log.calls[(__ldcg(&log.totals.count) - 2) % KEPT].waited, waited);
    __stcg(&log.totals.waited_last, 0);
    atomicAdd(&log.totals.waited, waited);
  }
  __syncwarp();
  if (flushes) flush_log<WARP, IN_FLIGHT>(exchange, threadIdx.x % WARP);
}

// A whole warp calls it. All its threads make the same stores, which takes the fewest instructions.
template <u32 IN_FLIGHT>
WARPRING_FN void add_to_log(const Exchange& exchange) {
  CallLog& log = exchange.state->log;
  const auto [before, came] = __ldcg((const ulonglong2*)&log.totals);
  const auto [flushed, waited] = __ldcg((const ulonglong2*)&log.totals.flushed);
  const u64 now = clock_ns();
  const u32 number = before + 1, thread = threadIdx.x % WARP;
  // A stream that is about to park stores to the host anyway.
  const bool is_due = now - came > PAUSE_NS | number - u32(flushed) + 1 >= KEPT | !(exchange.steps & RECEIVE);
  const bool flushes = __any_sync(WHOLE_WARP, is_due);
  ulonglong2* entry = (ulonglong2*)log.calls + 2 * (u32(before) % KEPT);
  __stcg(entry, ulonglong2{u64(number) << 32 | exchange.ticket, exchange.call});
  __stcg(entry + 1, ulonglong2{now, 0});
  __stcg((ulonglong2*)&log.totals, ulonglong2{before + 1, now});
  if (thread < 2) atomicAdd(&log.totals.ticket + thread, thread ? exchange.bytes : exchange.ticket != 0);
  if (WARPRING_UNLIKELY(__any_sync(WHOLE_WARP, flushes | waited != 0))) tidy_log<IN_FLIGHT>(exchange, waited, flushes);
}

// A whole team calls it. Its first warp polls, so its last does this.
WARPRING_FN void log_arrival(const Exchange& exchange) {
  if (logs_arrival(exchange) && threadIdx.x >= blockDim.x - WARP) add_to_log<2>(exchange);
}

// The first lane has waited that long, and `share` of it is put down to `peer`. The call is about to go on, so a short
// wait loads nothing.
WARPRING_FN void log_wait(const Exchange& exchange, u32 peer, u64 waited, u64 share) {
  Totals& totals = exchange.state->log.totals;
  atomicAdd(&totals.waited_for[peer], share);
  // The waits for several ranks overlap.
  atomicMax(&totals.waited_last, waited);
  if (waited >= LONG_WAIT_NS) flush_log_alone(exchange);
}

// The clock can be set back.
WARPRING_FN u64 time_since(u64 then) { return max(clock_ns(), then) - then; }

WARPRING_FN void note_late(const Exchange& exchange, u32 peer, bool is_late) {
  store_relaxed(&exchange.state->host_log->late[peer], is_late);
}

}  // namespace warpring::detail
