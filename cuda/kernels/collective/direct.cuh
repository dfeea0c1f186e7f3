// An all-reduce in the ranks' own buffers, when all of them lie in registered pools. No rank knows where another's
// lies, so a round of lane 0 first tells them. Each rank then reduces one part for everybody, and a second round ends
// the call. If some buffer lies elsewhere, the kernels in bulk that are queued behind these do the work instead.
#pragma once
#include "lane.cuh"
#include "numbers.cuh"

namespace warpring::detail {

// Mirrors src/group/device/registry.rs.
struct Direct {
  static constexpr u32 MOST_SLABS = 256, SLAB_SHIFT = 48;
  u64 place;         // one more than a slab's index, above an offset in it; zero for a buffer that lies elsewhere
  u8* const* slabs;  // where each rank's are mapped here
};

// One thread for each peer runs it. A stamp's second pair of words carries the place.
WARPRING_FN bool swap_places(const Round& round, u32 peer, u64& place) {
  const Exchange& exchange = round.exchange;
  store_relaxed(round.stamp_in(exchange.peers[peer].outbound, round.count(peer)) + 2, place);
  stamp(round, peer);
  if (!await_stamp(round, peer)) return false;
  place = load_relaxed(round.stamp_in(exchange.inbound(peer), round.count(peer)) + 2);
  return true;
}

// One warp.
WARPRING_FN void vote_on_places(const Exchange& exchange, const Direct& direct) {
  follow_last_kernel(false);
  const Lane lane(exchange);
  const Round round(exchange, lane.before.rounds);
  const u32 rank = threadIdx.x;
  u64 place = direct.place;
  bool ok = Team::all(lane.is_sound() && (rank != 0 || lane.has_sound_inputs()));
  ok = Team::all(ok && (rank >= exchange.size || rank == exchange.rank || swap_places(round, rank, place)));
  const u64 slab = (place >> Direct::SLAB_SHIFT) - 1;
  u8* start = nullptr;
  if (rank < exchange.size && slab < Direct::MOST_SLABS) {
    start = (u8*)__ldcg((const u64*)direct.slabs + rank * Direct::MOST_SLABS + slab);
    exchange.state->buffers[rank] = start + place % (1ull << Direct::SLAB_SHIFT);
  }
  const bool is_direct = Team::all(ok && (rank >= exchange.size || start));
  if (rank != 0) return;
  exchange.state->is_direct = is_direct;
  lane.end({round.counts, lane.before.packets}, ok);
}

template <u32 N, class Reduction>
WARPRING_FN void reduce_own_part(const Exchange& exchange) {
  const u32 ranks = exchange.all_peers | 1 << exchange.rank;
  u8* buffers[N] = {};
  each_of<N>(ranks, [&](u32 rank) { buffers[rank] = (u8*)__ldcg((const u64*)exchange.state->buffers + rank); });
  const u64 end = exchange.end_piece, stride = u64(gridDim.x) * blockDim.x * UNIT;
  WARPRING_NO_UNROLL
  for (u64 at = exchange.first_piece + (blockIdx.x * blockDim.x + threadIdx.x) * UNIT; at < end; at += stride) {
    uint4 units[N] = {};
    each_of<N>(ranks, [&](u32 rank) { units[rank] = __ldcg((const uint4*)(buffers[rank] + at)); });
    const uint4 total = Reduction::reduce(exchange, units);
    if (WARPRING_LIKELY(at + UNIT <= end)) {
      each_of<N>(ranks, [&](u32 rank) { __stcg((uint4*)(buffers[rank] + at), total); });
      continue;
    }
    WARPRING_NO_UNROLL
    for (u32 rank = 0; rank < exchange.size; rank++)
      store_ragged((u8*)__ldcg((const u64*)exchange.state->buffers + rank) + at, end - at, total);
  }
}

// One thread of block 0 runs it.
__device__ __noinline__ bool await_own_blocks(const Exchange& exchange) {
  u64* finished = &exchange.state->finished_blocks;
  const Status status =
      wait_for_peer(exchange, exchange.rank, [&] { return load_acquire_u64(finished) == gridDim.x - 1; });
  if (status != Status::Ok) return fail_group(exchange, status, exchange.rank, 0), false;
  return store_relaxed(finished, 0), true;
}

// Here `first_piece` and `end_piece` are the bytes of this rank's part. Only block 0 waits, so any number may be
// launched.
template <class Reduction>
WARPRING_FN void reduce_in_place(const Exchange& exchange) {
  follow_last_kernel();
  if (!__ldcg(&exchange.state->is_direct)) return;
  for_size(exchange, [&](auto most) { reduce_own_part<most.ranks, Reduction>(exchange); });
  Team::all(true);
  if (blockIdx.x != 0) {
    if (threadIdx.x == 0) __threadfence_system(), atomicAdd(&exchange.state->finished_blocks, 1);
    return;
  }
  const Lane lane(exchange);
  const Round round(exchange, lane.before.rounds);
  const bool has_peer = threadIdx.x < exchange.size && threadIdx.x != exchange.rank;
  bool ok = Team::all(threadIdx.x != 0 || await_own_blocks(exchange));
  if (ok && has_peer) stamp(round, threadIdx.x);
  ok = Team::all(ok && (!has_peer || await_stamp(round, threadIdx.x)));
  const PeerPart& own = exchange.peers[exchange.rank];
  WARPRING_NO_UNROLL
  for (u64 at = threadIdx.x * UNIT; !ok && at < own.receives; at += blockDim.x * UNIT)
    store_unit(own.target + at, min(own.receives - at, u64(UNIT)), spoiled_unit());
  if (threadIdx.x == 0) lane.end({round.counts, lane.before.packets}, ok);
}

}  // namespace warpring::detail
