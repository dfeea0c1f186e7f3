// Fills a routing's table: every rank's picks, and the place here of each row that comes.
// src/group/engine/cpu/routing.rs fills it alike.
#pragma once
#include "lane.cuh"
#include "table.cuh"

namespace warpring::detail {

// src/group/control/fault.rs has the same codes.
constexpr Status NO_SUCH_EXPERT = Status(19), NO_ROOM = Status(20);

// It changes a call's word, so that ranks which give different routings disagree.
WARPRING_FN u32 salt_of(u32 serial) { return serial * 2654435761u >> 8; }

WARPRING_FN void zero_words(u32* words, u32 count, u32 threads, u32 step = 1) {
  WARPRING_NO_UNROLL
  for (u32 at = threadIdx.x; at < count; at += threads) words[at * step] = 0;
}

WARPRING_FN u64 load_pick(const Experts& experts, u32 at) {
  if (at >= experts.rows * experts.picks.by) return 0;
  return experts.has_wide_picks ? ((const u64*)experts.picked)[at] : ((const u32*)experts.picked)[at];
}

// The mask of the pick's row must have been zeroed.
WARPRING_FN void note_pick(const Exchange& exchange, Table table, u32 at, u64 given) {
  const Experts& experts = table.experts;
  u32 id = given < experts.local.by * exchange.size ? u32(given) : Table::BAD_ID;
  if (at >= experts.rows * experts.picks.by) id = Table::NO_ID;
  table.ids(exchange.rank)[at] = id;
  if (id < Table::BAD_ID) atomicOr(table.mask(experts.picks.into(at)), 1 << experts.local.into(id));
}

WARPRING_FN u32 sum_over_warp(u32 value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(WHOLE_WARP, value);
#else
  WARPRING_UNROLL
  for (u32 distance = WARP / 2; distance; distance /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, distance);
  return value;
#endif
}

// A warp gives the experts' rows their ends in the expert-major layout, and returns the last.
WARPRING_FN u32 lay_out(const Experts& experts, const u32* counts, u32* ends) {
  u32 total = 0;
  WARPRING_NO_UNROLL
  for (u32 expert = in_warp(); expert - in_warp() < experts.local.by; expert += WARP) {
    u32 end = expert < experts.local.by ? counts[expert] : 0;
    if (experts.alignment > 1) end = (end + experts.alignment - 1) / experts.alignment * experts.alignment;
    WARPRING_UNROLL
    for (u32 step = 1; step < WARP; step *= 2) {
      const u32 below = __shfl_up_sync(WHOLE_WARP, end, step);
      end += in_warp() >= step ? below : 0;
    }
    if (expert < experts.local.by) ends[expert] = total + end;
    total += __shfl_sync(WHOLE_WARP, end, WARP - 1);
  }
  return total;
}

// A stable counting sort of a tile, which is a run of all the ranks' rows, so a place rests on no timing.
// A block's first `threads` threads run it.
struct Placer {
  // In the flat layout a bit for each row that comes. In the other, how many picks of each expert a warp has seen.
  static constexpr u32 COUNTERS = 2048;
  const Exchange& exchange;
  const Table table;
  u32 *const counters, *const counts;  // in shared memory, and zero at first
  const u32 threads, first, rows;

  struct Row {
    u32 source, index;
  };

  struct Pick {
    u32 in_tile;
    Row row;
    u32 index, id;
  };

  WARPRING_FN Row row_at(u32 in_tile) const {
    const u32 source = table.experts.most_rows.into(first + in_tile);
    return {source, first + in_tile - source * table.experts.most_rows.by};
  }

  WARPRING_FN Pick pick_at(u32 at) const {
    const u32 in_tile = table.experts.picks.into(at), index = at - in_tile * table.experts.picks.by;
    const Row row = row_at(in_tile);
    return {in_tile, row, index, in_tile < rows ? table.ids(row.source, row.index)[index] : Table::NO_ID};
  }

  // At least `local` if the expert is on another rank.
  WARPRING_FN u32 expert_of(Pick pick) const { return pick.id - exchange.rank * table.experts.local.by; }
  WARPRING_FN u32& place_of(Pick pick) const { return table.places(pick.row.source, pick.row.index)[pick.index]; }

  // Each warp has its share of the picks, in order. Its threads may get some beyond the tile.
  template <class Work>
  WARPRING_FN void each_pick(Work work) const {
    const u32 start = threadIdx.x / WARP * table.experts.share;
    const u32 end = min(start + table.experts.share, rows * table.experts.picks.by);
    WARPRING_NO_UNROLL
    for (u32 at = start; at < end; at += WARP) work(pick_at(at + in_warp()));
  }

  // In the expert-major layout it leaves in each pick's place its index among those of its warp and expert.
  // `most_rows` is raised to the most that a rank has. After a no, the group has failed.
  WARPRING_FN bool count(u32& most_rows) const {
    const Experts& experts = table.experts;
    bool ok = true;
    each_pick([&](Pick pick) {
      const u32 expert = min(expert_of(pick), experts.local.by);
      const bool is_here = expert < experts.local.by;
      if (pick.id != Table::NO_ID) most_rows = max(most_rows, pick.row.index + 1);
      if (is_here) atomicAdd(counts + expert, 1), atomicOr(table.mask(pick.row.index), 0x100 << pick.row.source);
      if (experts.is_flat()) {
        if (is_here) atomicOr(counters + pick.in_tile / WARP, 1 << pick.in_tile % WARP);
      } else {
        u32* seen = counters + threadIdx.x / WARP * experts.local.by + expert;
        const u32 alike = __match_any_sync(WHOLE_WARP, expert);
        const u32 index = is_here ? *seen + __popc(alike & (1u << in_warp()) - 1) : Table::NOWHERE;
        __syncwarp();
        if (is_here && alike >> in_warp() == 1) *seen = index + 1;
        if (pick.in_tile < rows) place_of(pick) = index;
        __syncwarp();
      }
      if (WARPRING_LIKELY(pick.id != Table::BAD_ID)) return;
      fail_group(exchange, NO_SUCH_EXPERT, pick.row.source,
                 u64(experts.local.by * exchange.size) << 32 | pick.row.index);
      ok = false;
    });
    return ok;
  }

  // These two follow a barrier. This one counts the tile's rows from zero, and leaves their number in `total`.
  WARPRING_FN void place_rows(u32& total) const {
    WARPRING_NO_UNROLL
    for (u32 at = threadIdx.x; at - in_warp() < rows; at += threads) {
      u32 before = 0;
      WARPRING_NO_UNROLL
      for (u32 word = in_warp(); word < at / WARP; word += WARP) before += __popc(counters[word]);
      const u32 bits = counters[at / WARP], comes = bits >> in_warp() & 1;
      const u32 place = sum_over_warp(before) + __popc(bits & (1u << in_warp()) - 1);
      const Row row = row_at(at);
      if (at < rows) *table.places(row.source, row.index) = comes ? place : Table::NOWHERE;
      if (at == rows - 1) total = place + comes;
    }
  }

  // `start_of` gives the place of the tile's first pick of an expert.
  template <class Start>
  WARPRING_FN void place_picks(Start start_of) const {
    const u32 local = table.experts.local.by;
    each_pick([&](Pick pick) {
      const u32 expert = expert_of(pick);
      if (expert >= local) return;
      u32 place = place_of(pick) + start_of(expert);
      _Pragma("unroll 4") for (u32 warp = 0; warp < threadIdx.x / WARP; warp++) place +=
          counters[warp * local + expert];
      place_of(pick) = place;
    });
  }
};

// A caller's kernels may take the counts for lengths, even after a failure.
WARPRING_FN void empty_table(const Experts& experts, u32 threads) {
  zero_words(experts.table, experts.records_at, threads);
}

// A large routing is these three kernels, with an all-gather of the ids after the first. That has a block for each
// warp's worth of rows.
WARPRING_FN void read_picks(const Exchange& exchange, const Experts& experts) {
  const Table table = {experts, experts.table};
  const u32 first = blockIdx.x * WARP, rows = min(experts.most_rows.by - first, WARP);
  const u32 end = blockIdx.x + 1 < gridDim.x ? (first + rows) * experts.picks.by : experts.ids_stride;
  follow_last_kernel(false);
  zero_words(table.mask(first), rows, blockDim.x, experts.record_len);
  if (blockIdx.x == 0) empty_table(experts, blockDim.x);
  __syncthreads();
  WARPRING_NO_UNROLL
  for (u32 at = first * experts.picks.by + threadIdx.x; at < end; at += blockDim.x)
    note_pick(exchange, table, at, load_pick(experts, at));
}

constexpr u32 MOST_LOCAL_EXPERTS = 1024;

WARPRING_FN Placer placer_of_tile(const Exchange& exchange, const Experts& experts, u32* counters, u32* counts) {
  const u32 first = blockIdx.x * experts.tile, rows = min(exchange.size * experts.most_rows.by - first, experts.tile);
  return {exchange, {experts, experts.table}, counters, counts, blockDim.x, first, rows};
}

// Each block places its tile as if there were no other. Its tally has each expert's picks, and then the rows that come.
WARPRING_FN void sort_tiles(const Exchange& exchange, const Experts& experts) {
  __shared__ u32 counters[Placer::COUNTERS], counts[MOST_LOCAL_EXPERTS + 1];
  const Placer placer = placer_of_tile(exchange, experts, counters, counts);
  zero_words(counters, Placer::COUNTERS, blockDim.x);
  zero_words(counts, experts.local.by + 1, blockDim.x);
  __syncthreads();
  follow_last_kernel(false);
  u32 most_rows = 0;
  if (!__ldcg(&exchange.state->failed)) placer.count(most_rows);
  WARPRING_UNROLL
  for (u32 step = 1; step < WARP; step *= 2) most_rows = max(most_rows, __shfl_xor_sync(WHOLE_WARP, most_rows, step));
  if (in_warp() == 0 && most_rows) atomicMax(experts.table + Table::MOST_ROWS, most_rows);
  __syncthreads();
  experts.is_flat() ? placer.place_rows(counts[experts.local.by]) : placer.place_picks([](u32) { return 0u; });
  __syncthreads();
  WARPRING_NO_UNROLL
  for (u32 at = threadIdx.x; at <= experts.local.by; at += blockDim.x) placer.table.tally(blockIdx.x)[at] = counts[at];
}

// Each block moves its tile's places past those of the tiles before.
WARPRING_FN void join_tiles(const Exchange& exchange, const Experts& experts) {
  __shared__ u32 counts[MOST_LOCAL_EXPERTS + 1], before[MOST_LOCAL_EXPERTS + 1], ends[MOST_LOCAL_EXPERTS + 1];
  const Placer placer = placer_of_tile(exchange, experts, nullptr, nullptr);
  const Table table = placer.table;
  const u32 local = experts.local.by;
  for (u32* words : {counts, before, ends}) zero_words(words, local + 1, blockDim.x);
  __syncthreads();
  follow_last_kernel(false);
  if (__ldcg(&exchange.state->failed)) {
    if (blockIdx.x == 0) empty_table(experts, blockDim.x);
    if (blockIdx.x == 0 && threadIdx.x == 0) hold_group(exchange);
    return;
  }
  // Only the first block of a flat routing needs each expert's count.
  const u32 first = experts.is_flat() && blockIdx.x ? local : 0, columns = local + 1 - first;
  _Pragma("unroll 4") for (u32 at = threadIdx.x; at < gridDim.x * columns; at += blockDim.x) {
    const u32 tile = at / columns, column = first + at % columns, count = __ldcg(table.tally(tile) + column);
    atomicAdd(counts + column, count);
    atomicAdd(before + column, tile < blockIdx.x ? count : 0);
  }
  __syncthreads();
  if (!experts.is_flat() && threadIdx.x < WARP) counts[local] = lay_out(experts, counts, ends + 1);
  __syncthreads();
  WARPRING_NO_UNROLL
  for (u32 at = threadIdx.x; experts.is_flat() && at < placer.rows; at += blockDim.x) {
    const Placer::Row row = placer.row_at(at);
    if (u32& place = *table.places(row.source, row.index); place != Table::NOWHERE) place += before[local];
  }
  if (!experts.is_flat())
    placer.each_pick([&](Placer::Pick pick) {
      if (const u32 expert = placer.expert_of(pick); expert < local)
        placer.place_of(pick) += ends[expert] + before[expert];
    });
  if (blockIdx.x) return;
  WARPRING_NO_UNROLL
  for (u32 at = threadIdx.x; at < local; at += blockDim.x)
    table.counts()[at] = counts[at], table.ends()[at] = ends[at + 1];
  if (threadIdx.x == 0)
    table.words[Table::SALT] = salt_of(2 * __ldcg(&exchange.state->begun)), table.words[Table::TOTAL] = counts[local];
}

}  // namespace warpring::detail
