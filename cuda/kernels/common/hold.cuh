// A kernel that has failed does not end until its program has been told, so nothing behind it can use its output.
// Once it has ended, the sends and collectives that were queued behind it fail too. src/stream/hold/ is the host's
// half.
#pragma once
#include "../../warpring.cuh"

namespace warpring::detail {

// A launch's `mark` is zero if it never holds, this in a graph, and otherwise one more than `told` was at the launch.
constexpr u32 REPLAYED = ~0u;

// Not a status that a user's kernel can get.
constexpr Status BEHIND_FAILURE = Status(16);

// Only a process that is frozen takes this much longer than the call's timeout to act.
constexpr u64 HOLD_GRACE_NS = 120'000'000'000;

// How often the program had been told when it launched this kernel.
WARPRING_FN u64 told_at_launch(const HoldWords* words, u32 mark) {
  return mark == REPLAYED ? load_relaxed(&words->caught_up) : mark - 1;
}

// Every thread that knows of the failure may call it. One of them waits, and gets true. `holder` is in this GPU's
// memory.
WARPRING_FN bool hold_stream(HoldWords* words, u64* holder, u32 mark, u64 timeout_ns) {
  if (mark == 0 || !replace(holder, 0, 1)) return false;
  const u64 told = told_at_launch(words, mark);
  const u64 timeout_ms = min(timeout_ns / 1000000, 0xffffffffull), started = clock_ns();
  store_relaxed(&words->held, (told + 1) << 32 | timeout_ms);
  WARPRING_NO_UNROLL
  while (load_relaxed(&words->told) == told) {
    __nanosleep(20000);
    // Going on would hand over a wrong value. The clock can be set back.
    if (const u64 now = clock_ns(); now > started && now - started > timeout_ms * 1000000 + HOLD_GRACE_NS) __trap();
  }
  store_relaxed(holder, 0);
  return true;
}

}  // namespace warpring::detail
