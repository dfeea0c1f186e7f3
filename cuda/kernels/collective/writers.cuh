// Ranks that reduce in place write to each other's buffers. A rank whose call fails will reuse its buffer, so it
// first stops them: it bars new writers, and waits for those that have begun, which need nobody's help to finish.
#pragma once
#include "../common/hold.cuh"
#include "wait.cuh"

namespace warpring::detail {

// In a rank's own column of its inbox, where no stamp goes.
struct Writers {
  u64 barred_by;  // one more than a rank that has failed
  u64 spare[15];
  u64 count;  // of this rank's blocks that may be writing
};

// Far longer than a store takes to arrive. Waiting for it spares every writer a fence between its two steps.
constexpr u64 STORES_ARRIVE_NS = 1'000'000;

WARPRING_FN Writers* writers_of(const Exchange& exchange, u32 rank) {
  if (rank == exchange.rank) return (Writers*)exchange.inbound(rank);
  return (Writers*)(exchange.peers[rank].outbound - exchange.rank * COLUMN + rank * COLUMN);
}

// One thread of a block calls it, and later `end_writing`, whatever the answer. After a no the group has failed.
WARPRING_FN bool begin_writing(const Exchange& exchange) {
  Writers* own = writers_of(exchange, exchange.rank);
  atomicAdd(&own->count, 1);
  const u64 barred_by = load_relaxed(&own->barred_by);
  if (WARPRING_LIKELY(barred_by == 0)) return true;
  return fail_group(exchange, Status::Closed, (barred_by - 1) % exchange.size, 0), false;
}

// After a barrier and a fence, if the block has written anything.
WARPRING_FN void end_writing(const Exchange& exchange) {
  atomicAdd(&writers_of(exchange, exchange.rank)->count, ~0ull);
}

__device__ __noinline__ void stop_writers(const Exchange& exchange) {
  WARPRING_NO_UNROLL
  for (u32 turn = 0; turn + 1 < exchange.size; turn++)
    store_relaxed(&writers_of(exchange, exchange.in_turn(turn))->barred_by, exchange.rank + 1);
  fence();
  const u64 started = clock_ns();
  while (clock_ns() - started < STORES_ARRIVE_NS) back_off();
  WARPRING_NO_UNROLL
  for (u32 turn = 0; turn + 1 < exchange.size; turn++) {
    const u32 peer = exchange.in_turn(turn);
    while (load_acquire_u64(&writers_of(exchange, peer)->count) &&
           !load_relaxed(&exchange.own_page().peers[peer].gone) && clock_ns() - started < HOLD_GRACE_NS)
      __nanosleep(20000);
  }
}

}  // namespace warpring::detail
