// A call in the ranks' own buffers, when all of them lie in registered pools. No rank knows where another's lie, so a
// first round tells them. Each rank then does its part of the work, and a second round ends the call.
// If some buffer lies elsewhere, the call is staged instead: a medium one in the same kernel, and a large one by the
// pipelined kernels that are queued behind these.
#pragma once
#include "combine.cuh"
#include "shots.cuh"
#include "writers.cuh"

namespace warpring::detail {

// Mirrors src/group/engine/kernel/registry.rs.
struct Direct {
  static constexpr u32 MOST_SLABS = 256, SLAB_SHIFT = 48;
  static constexpr u64 ELSEWHERE = 0, NOTHING = 1;
  // By peer: where it is to read, and where to write. Each is one more than a slab's index, above an offset in it.
  Pair places[MOST_RANKS];
  u8* const* slabs;  // where each rank's are mapped here
  u8 *source, *target;
  Range range;  // of every buffer, that this rank works on
  u64 is_pairwise;

  // False if it lies in no pool.
  WARPRING_FN bool find(u32 rank, u64 place, u8*& address) const {
    const u64 slab = (place >> SLAB_SHIFT) - 1;
    address = nullptr;
    if (slab >= MOST_SLABS) return place == NOTHING;
    const u64 start = __ldcg((const u64*)slabs + rank * MOST_SLABS + slab);
    return address = (u8*)start + place % (1ull << SLAB_SHIFT), start != 0;
  }
};

static_assert(sizeof(Direct) == 176, "layout");

// One thread for each peer runs these two. A stamp's second pair of words carries the places.
WARPRING_FN void post_places(const Round& round, u32 peer, Pair places) {
  u64* words = round.stamp_in(round.exchange.peers[peer].outbound, round.count(peer));
  store_pair_relaxed(words + 2, places.first, places.second);
  stamp(round, peer);
}

WARPRING_FN bool await_places(const Round& round, u32 peer, Pair& places) {
  if (!await_stamp(round, peer)) return false;
  places = load_pair_relaxed(round.stamp_in(round.exchange.inbound(peer), round.count(peer)) + 2);
  return true;
}

struct Vote {
  bool ok, is_direct;
};

// The thread of a block that minds `Writers`. It is in no warp that polls, if the block has another.
WARPRING_FN bool minds_writers() { return threadIdx.x == blockDim.x - 1; }

// The first round, which fills in `buffers`. With `writes`, the block has begun writing if the call is direct.
WARPRING_FN Vote vote(const Lane& lane, const Round& round, const Direct& direct, Buffers& buffers, bool writes) {
  const Exchange& exchange = round.exchange;
  const u32 rank = threadIdx.x;
  Pair places = direct.places[rank % MOST_RANKS];
  const bool stamps = Team::all(lane.is_sound() && (rank != 0 || lane.has_sound_inputs()));
  const bool has_peer = rank < exchange.size && rank != exchange.rank;
  if (stamps && has_peer) post_places(round, rank, places);
  log_arrival(exchange);
  const bool ok = Team::all(stamps && (!has_peer || await_places(round, rank, places)));
  const bool begins = writes && ok && minds_writers(), may_write = ok && (!begins || begin_writing(exchange));
  const bool is_found = rank >= exchange.size || direct.find(rank, places.first, buffers.sources[rank]) &
                                                     direct.find(rank, places.second, buffers.targets[rank]);
  if (rank == exchange.rank) buffers.sources[rank] = direct.source, buffers.targets[rank] = direct.target;
  const bool is_direct = Team::all(may_write && is_found);
  if (begins && !is_direct) end_writing(exchange);
  if (WARPRING_UNLIKELY(stamps && !may_write && minds_writers())) stop_writers(exchange);
  return {ok, is_direct};
}

// The second round, after a barrier that has agreed on `ok`.
WARPRING_FN void finish(const Lane& lane, const Round& round, bool ok, bool has_stamped = false) {
  const bool has_peer = threadIdx.x < round.exchange.size && threadIdx.x != round.exchange.rank;
  if (ok && has_peer && !has_stamped) stamp(round, threadIdx.x);
  ok = Team::all(ok && (!has_peer || await_stamp(round, threadIdx.x)));
  if (WARPRING_UNLIKELY(!ok)) {
    if (minds_writers()) stop_writers(round.exchange);
    Team::all(true);
    spoil_outputs(round.exchange);
  }
  if (threadIdx.x == 0) lane.end({round.counts, lane.before.low_latency}, ok);
}

// A medium sum of more than two ranks, on the grid of its low-latency round. Every lane has both rounds.
WARPRING_FN void reduce_in_place_or_in_shots(const Exchange& exchange, const Direct& direct) {
  __shared__ Buffers buffers;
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
  exchange.size <= 4 ? reduce_sources<4, FloatSum>(exchange, buffers, direct.range)
                     : reduce_sources<MOST_RANKS, FloatSum>(exchange, buffers, direct.range);
  Team::all(true);
  const Round second(exchange, first.counts);
  if (threadIdx.x < exchange.size) {
    // One fence releases both the stamps and the count, since two would run one after the other.
    asm volatile("fence.acq_rel.sys;" ::: "memory");
    threadIdx.x == exchange.rank ? end_writing(exchange) : stamp_behind_fence(second, threadIdx.x);
  }
  finish(lane, second, true, true);
}

// One warp has a large call's first round, so that the blocks which follow need not wait.
WARPRING_FN void vote_on_places(const Exchange& exchange, const Direct& direct) {
  follow_last_kernel(false);
  const Lane lane(exchange);
  const Round round(exchange, lane.before.rounds);
  const Vote result = vote(lane, round, direct, *(Buffers*)exchange.state->buffers, false);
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

struct NoReduction;

template <class Reduction>
WARPRING_FN void work_on(const Exchange& exchange, const Direct& direct, const Buffers& buffers) {
  for_size(exchange, [&](auto most) { reduce_sources<most.ranks, Reduction>(exchange, buffers, direct.range); });
}

template <>
WARPRING_FN void work_on<NoReduction>(const Exchange& exchange, const Direct& direct, const Buffers& buffers) {
  copy_sources(exchange, buffers, direct.range, direct.is_pairwise);
}

// The rest of a large call. Only block 0 waits, so any number may be launched.
// With `LOCAL` it has no rounds, and reduces the pieces that the copy engines have brought.
template <class Reduction>
WARPRING_FN void work_in_place(const Exchange& exchange, const Direct& direct) {
  __shared__ Buffers buffers;
  const bool is_local = exchange.steps & LOCAL;
  follow_last_kernel(exchange.overlaps);
  if (!is_local && !__ldcg(&exchange.state->is_direct)) return;
  if (const u32 rank = threadIdx.x; rank < MOST_RANKS) {
    const u64* voted = (const u64*)exchange.state->buffers + rank;
    buffers.sources[rank] = is_local ? exchange.peers[rank].source : (u8*)__ldcg(voted);
    buffers.targets[rank] = !is_local ? (u8*)__ldcg(voted + MOST_RANKS) : rank ? nullptr : direct.target;
  }
  if (Team::all(is_local || !minds_writers() || begin_writing(exchange))) work_on<Reduction>(exchange, direct, buffers);
  if (is_local) return;
  Team::all(true);
  if (minds_writers()) __threadfence_system(), end_writing(exchange);
  if (blockIdx.x != 0) {
    if (minds_writers()) atomicAdd(&exchange.state->finished_blocks, 1);
    return;
  }
  const Lane lane(exchange);
  finish(lane, Round(exchange, lane.before.rounds), Team::all(threadIdx.x != 0 || await_own_blocks(exchange)));
}

}  // namespace warpring::detail
