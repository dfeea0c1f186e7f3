// An all-reduce in the ranks' own buffers, when all of them lie in registered pools. No rank knows where another's
// lies, so a first round tells them. Each rank then reduces one part for everybody, and a second round ends the call.
// If some buffer lies elsewhere, the call is staged instead: a medium one in the same kernel, and a large one by the
// pipelined kernels that are queued behind these.
#pragma once
#include "shots.cuh"
#include "writers.cuh"

namespace warpring::detail {

// Mirrors src/group/engine/kernel/registry.rs.
struct Direct {
  static constexpr u32 MOST_SLABS = 256, SLAB_SHIFT = 48;
  u64 place;         // one more than a slab's index, above an offset in it; zero for a buffer that lies elsewhere
  u8* const* slabs;  // where each rank's are mapped here
  u8* buffer;
  u64 bytes;
  u64 part_begin, part_end;  // what this rank reduces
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

struct Vote {
  bool ok, is_direct;
};

// The thread of a block that minds `Writers`. It is in no warp that polls, if the block has another.
WARPRING_FN bool minds_writers() { return threadIdx.x == blockDim.x - 1; }

// The first round, which fills in `buffers`. With `writes`, the block has begun writing if the call is direct.
WARPRING_FN Vote vote(const Lane& lane, const Round& round, const Direct& direct, u8** buffers, bool writes) {
  const Exchange& exchange = round.exchange;
  const u32 rank = threadIdx.x;
  u64 place = direct.place;
  const bool stamps = Team::all(lane.is_sound() && (rank != 0 || lane.has_sound_inputs()));
  const bool ok =
      Team::all(stamps && (rank >= exchange.size || rank == exchange.rank || swap_places(round, rank, place)));
  const bool begins = writes && ok && minds_writers(), may_write = ok && (!begins || begin_writing(exchange));
  const u64 slab = (place >> Direct::SLAB_SHIFT) - 1;
  u8* start = nullptr;
  if (rank < exchange.size && slab < Direct::MOST_SLABS) {
    start = (u8*)__ldcg((const u64*)direct.slabs + rank * Direct::MOST_SLABS + slab);
    buffers[rank] = start + place % (1ull << Direct::SLAB_SHIFT);
  }
  const bool is_direct = Team::all(may_write && (rank >= exchange.size || start));
  if (begins && !is_direct) end_writing(exchange);
  if (WARPRING_UNLIKELY(stamps && !may_write && minds_writers())) stop_writers(exchange);
  return {ok, is_direct};
}

template <u32 N, class Reduction, class Buffers>
WARPRING_FN void reduce_own_part(const Exchange& exchange, const Direct& direct, Buffers buffer_of) {
  const u32 ranks = exchange.all_peers | 1 << exchange.rank;
  u8* buffers[N] = {};
  each_of<N>(ranks, [&](u32 rank) { buffers[rank] = buffer_of(rank); });
  const u64 end = direct.part_end, stride = u64(exchange.lanes) * blockDim.x * UNIT;
  WARPRING_NO_UNROLL
  for (u64 at = direct.part_begin + (exchange.block() * blockDim.x + threadIdx.x) * UNIT; at < end; at += stride) {
    // The compiler would merge a bare array with that of the staged call, which lives in memory.
    struct {
      uint4 of[N];
    } units = {};
    each_of<N>(ranks, [&](u32 rank) { units.of[rank] = __ldcg((const uint4*)(buffers[rank] + at)); });
    const uint4 total = Reduction::reduce(exchange, units.of);
    if (WARPRING_LIKELY(at + UNIT <= end)) {
      each_of<N>(ranks, [&](u32 rank) { __stcg((uint4*)(buffers[rank] + at), total); });
      continue;
    }
    WARPRING_NO_UNROLL
    for (u32 rank = 0; rank < exchange.size; rank++) store_ragged(buffer_of(rank) + at, end - at, total);
  }
}

// The second round, after a barrier that has agreed on `ok`.
WARPRING_FN void finish(const Lane& lane, const Round& round, const Direct& direct, bool ok, bool has_stamped = false) {
  const bool has_peer = threadIdx.x < round.exchange.size && threadIdx.x != round.exchange.rank;
  if (ok && has_peer && !has_stamped) stamp(round, threadIdx.x);
  ok = Team::all(ok && (!has_peer || await_stamp(round, threadIdx.x)));
  if (WARPRING_UNLIKELY(!ok)) {
    if (minds_writers()) stop_writers(round.exchange);
    Team::all(true);
  }
  WARPRING_NO_UNROLL
  for (u64 at = threadIdx.x * UNIT; !ok && at < direct.bytes; at += blockDim.x * UNIT)
    store_unit(direct.buffer + at, min(direct.bytes - at, u64(UNIT)), spoiled_unit());
  if (threadIdx.x == 0) lane.end({round.counts, lane.before.low_latency}, ok);
}

// A medium sum of more than two ranks, on the grid of its low-latency round. Every lane has both rounds.
WARPRING_FN void reduce_in_place_or_in_shots(const Exchange& exchange, const Direct& direct) {
  __shared__ u8* buffers[MOST_RANKS];
  follow_last_kernel(exchange.overlaps);
  const Lane lane(exchange);
  const Round first(exchange, lane.before.rounds);
  const Vote result = vote(lane, first, direct, buffers, true);
  // Otherwise the low-latency round counts it.
  if (threadIdx.x == 0 && (result.is_direct || !result.ok)) lane.count_call();
  if (!result.is_direct) {
    // After a failure, the low-latency round spoils the result and holds the stream.
    if (threadIdx.x == 0) lane.end({first.counts, lane.before.low_latency}, true);
    Team::all(true);
    return move_in_shots<MOST_RANKS, General<Flat>>(exchange);
  }
  const auto buffer_of = [&](u32 rank) { return buffers[rank]; };
  exchange.size <= 4 ? reduce_own_part<4, FloatSum>(exchange, direct, buffer_of)
                     : reduce_own_part<MOST_RANKS, FloatSum>(exchange, direct, buffer_of);
  Team::all(true);
  const Round second(exchange, first.counts);
  if (threadIdx.x < exchange.size) {
    // One fence releases both the stamps and the count, since two would run one after the other.
    asm volatile("fence.acq_rel.sys;" ::: "memory");
    threadIdx.x == exchange.rank ? end_writing(exchange) : stamp_behind_fence(second, threadIdx.x);
  }
  finish(lane, second, direct, true, true);
}

// One warp has a large call's first round, so that the blocks which follow need not wait.
WARPRING_FN void vote_on_places(const Exchange& exchange, const Direct& direct) {
  follow_last_kernel(false);
  const Lane lane(exchange);
  const Round round(exchange, lane.before.rounds);
  const Vote result = vote(lane, round, direct, exchange.state->buffers, false);
  if (threadIdx.x != 0) return;
  exchange.state->is_direct = result.is_direct;
  lane.count_call();
  lane.end({round.counts, lane.before.low_latency}, result.ok);
}

// One thread of block 0 runs it.
__device__ __noinline__ bool await_own_blocks(const Exchange& exchange) {
  u64* finished = &exchange.state->finished_blocks;
  const Status status =
      wait_for_peer(exchange, exchange.rank, [&] { return load_acquire_u64(finished) == gridDim.x - 1; });
  if (status != Status::Ok) return fail_group(exchange, status, exchange.rank, 0), false;
  store_relaxed(finished, 0);
  // One of them may have been barred from writing.
  return !load_relaxed(&exchange.state->failed);
}

// The rest of a large call. Only block 0 waits, so any number may be launched.
template <class Reduction>
WARPRING_FN void reduce_in_place(const Exchange& exchange, const Direct& direct) {
  follow_last_kernel();
  if (!__ldcg(&exchange.state->is_direct)) return;
  const auto buffer_of = [&](u32 rank) { return (u8*)__ldcg((const u64*)exchange.state->buffers + rank); };
  if (Team::all(!minds_writers() || begin_writing(exchange)))
    for_size(exchange, [&](auto most) { reduce_own_part<most.ranks, Reduction>(exchange, direct, buffer_of); });
  Team::all(true);
  if (minds_writers()) __threadfence_system(), end_writing(exchange);
  if (blockIdx.x != 0) {
    if (minds_writers()) atomicAdd(&exchange.state->finished_blocks, 1);
    return;
  }
  const Lane lane(exchange);
  finish(lane, Round(exchange, lane.before.rounds), direct, Team::all(threadIdx.x != 0 || await_own_blocks(exchange)));
}

}  // namespace warpring::detail
