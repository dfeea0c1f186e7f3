// Work on buffers that are all in reach, so that no block waits. Each starts on a unit.
#pragma once
#include "numbers.cuh"

namespace warpring::detail {

// By rank. Null where there is none.
struct Buffers {
  u8 *sources[MOST_RANKS], *targets[MOST_RANKS];
};

struct Range {
  u64 begin, end;
};

// Calls `work` with the offset of this thread's first unit in each batch. Its others follow at steps of a warp's row.
template <u32 ROWS, class Work>
WARPRING_FN void each_batch(const Exchange& exchange, Range range, Work work) {
  const u64 warp = (exchange.block() * blockDim.x + threadIdx.x) / WARP,
            stride = u64(exchange.lanes) * blockDim.x * UNIT;
  WARPRING_NO_UNROLL
  for (u64 at = range.begin + (warp * ROWS * WARP + threadIdx.x % WARP) * UNIT; at < range.end; at += ROWS * stride)
    work(at);
}

template <u32 ROWS>
WARPRING_FN void store_batch(u8* to, u64 first, u64 end, const uint4 (&units)[ROWS]) {
  if (!to) return;
  const u32 left = min(end - first, u64(ROWS * WARP * UNIT));
  WARPRING_UNROLL
  for (u32 row = 0, at = 0; row < ROWS; row++, at += WARP * UNIT)
    if (at + UNIT <= left) __stcg((uint4*)(to + first + at), units[row]);
  if (WARPRING_LIKELY(left % (WARP * UNIT) - 1 >= UNIT - 1)) return;
  uint4 last = units[0];
  each_of<ROWS>(1 << left / (WARP * UNIT), [&](u32 row) { last = units[row]; });
  store_ragged(to + first + left / UNIT * UNIT, left % UNIT, last);
}

// The addresses stay in shared memory, which leaves the registers to the units.
template <u32 N, class Reduction>
WARPRING_FN void reduce_sources(const Exchange& exchange, const volatile Buffers& buffers, Range range) {
  constexpr u32 ROWS = Reduction::is_general ? 1 : MOST_RANKS / N;
  each_batch<ROWS>(exchange, range, [&](u64 first) {
    // The compiler would merge a bare array with that of a staged call, which lives in memory.
    struct {
      uint4 of[ROWS][N];
    } units = {};
    each_of<N>((1 << exchange.size) - 1, [&](u32 rank) {
      const u8* from = buffers.sources[rank] + first;
      WARPRING_UNROLL
      for (u32 row = 0, at = 0; row < ROWS; row++, at += WARP * UNIT)
        if (first + at < range.end) units.of[row][rank] = __ldcg((const uint4*)(from + at));
    });
    uint4 totals[ROWS];
    WARPRING_UNROLL
    for (u32 row = 0; row < ROWS; row++) totals[row] = Reduction::reduce(exchange, units.of[row]);
    WARPRING_NO_UNROLL
    for (u32 turn = 0; turn < exchange.size; turn++)
      store_batch(buffers.targets[exchange.in_turn(turn)], first, range.end, totals);
  });
}

// Each source goes to every target, or with `is_pairwise` to this rank's own part for it.
WARPRING_FN void copy_sources(const Exchange& exchange, const volatile Buffers& buffers, Range range,
                              bool is_pairwise) {
  constexpr u32 ROWS = 8;
  WARPRING_NO_UNROLL
  for (u32 turn = 0; turn < exchange.size; turn++) {
    const u32 rank = exchange.in_turn(turn);
    const u8* from = buffers.sources[rank];
    if (!from) continue;
    if (is_pairwise) range = {0, exchange.peers[rank].receives};
    each_batch<ROWS>(exchange, range, [&](u64 first) {
      uint4 units[ROWS] = {};
      WARPRING_UNROLL
      for (u32 row = 0, at = 0; row < ROWS; row++, at += WARP * UNIT)
        if (first + at < range.end) units[row] = __ldcg((const uint4*)(from + first + at));
      WARPRING_NO_UNROLL
      for (u32 to = 0; to < (is_pairwise ? 1 : exchange.size); to++) {
        // Choosing between the two lvalues would have nvcc load the parameter as if it were volatile memory, and fault.
        u8* const target = buffers.targets[exchange.in_turn(to)];
        store_batch(is_pairwise ? exchange.peers[rank].target : target, first, range.end, units);
      }
    });
  }
}

// So that a failed collective cannot pass for a result. One block does it.
__device__ __noinline__ void spoil_outputs(const Exchange& exchange) {
  const bool has_one_target = exchange.reduces && !(exchange.steps & GATHER);
  WARPRING_NO_UNROLL
  for (u32 rank = 0; rank < (has_one_target ? 1 : exchange.size); rank++) {
    const PeerPart& part = exchange.peers[rank];
    WARPRING_NO_UNROLL
    for (u64 at = threadIdx.x * UNIT; at < part.receives; at += blockDim.x * UNIT)
      store_unit(part.target + at, min(part.receives - at, u64(UNIT)), spoiled_unit());
  }
}

}  // namespace warpring::detail
