// A routing's table: every rank's picks, and the place here of each row that comes. src/group/plan/switch.rs has its
// layout, and src/group/engine/cpu/routing.rs fills it alike.
#pragma once
#include "lane.cuh"

namespace warpring::detail {

// src/group/control/fault.rs has the same codes.
constexpr Status NO_SUCH_EXPERT = Status(19), NO_ROOM = Status(20);

// Rows, or their scales: this rank's own, and those in their places at its experts.
struct RowPart {
  u8 *own, *placed;
  u32 bytes, first_unit;
};

// Mirrors `ExpertArguments` in src/group/engine/kernel/arguments.rs.
// A row travels as `units` units: those of each part, and then one for each weight.
struct Experts {
  u32* table;
  const void* picked;
  RowPart parts[2];
  u32 *weights, *placed_weights;
  long long* placed_picks;
  u32 rows, most_rows, room, picks;
  u32 local;      // experts on each rank
  u32 alignment;  // zero in the flat layout
  u32 units, first_weight;
  u32 masks_at, ids_at, ids_stride, places_at, table_len;
  u32 routes, has_wide_picks, clears;

  WARPRING_FN bool is_flat() const { return alignment == 0; }
  WARPRING_FN u32 places_of_row() const { return is_flat() ? 1 : picks; }
};

static_assert(sizeof(Experts) == 152, "layout");

// In global or in shared memory.
struct Table {
  using Id = unsigned short;
  static constexpr u32 SALT = 0, TOTAL = 1, MOST_ROWS = 2, HEAD = 4;
  static constexpr u32 NO_ID = 0xffff, BAD_ID = 0xfffe, NOWHERE = ~0u;
  const Experts& experts;
  u32* words;

  WARPRING_FN u32* counts() const { return words + HEAD; }
  WARPRING_FN u32* ends() const { return counts() + experts.local; }
  WARPRING_FN u32 start_of(u32 expert) const { return expert ? ends()[expert - 1] : 0; }
  // A byte with a bit for each rank that this one's row goes to, and then one for each whose row of that index comes.
  WARPRING_FN u32& mask(u32 row) const { return words[experts.masks_at + row]; }
  WARPRING_FN Id* ids(u32 source, u32 row = 0) const {
    return (Id*)(words + experts.ids_at) + source * experts.ids_stride + row * experts.picks;
  }
  WARPRING_FN u32* places(u32 source = 0, u32 row = 0) const {
    return words + experts.places_at + (source * experts.most_rows + row) * experts.places_of_row();
  }
};

// It changes a call's word, so that ranks which give different routings disagree.
WARPRING_FN u32 salt_of(u32 serial) { return serial * 2654435761u >> 8; }

WARPRING_FN void read_picks(const Exchange& exchange, Table table, u32 row) {
  const Experts& experts = table.experts;
  u32 targets = 0;
  _Pragma("unroll 4") for (u32 pick = 0; pick < experts.picks; pick++) {
    const u32 at = row * experts.picks + pick;
    u32 id = Table::NO_ID;
    if (row < experts.rows) {
      const u64 given = experts.has_wide_picks ? ((const u64*)experts.picked)[at] : ((const u32*)experts.picked)[at];
      id = given < experts.local * exchange.size ? u32(given) : Table::BAD_ID;
    }
    table.ids(exchange.rank, row)[pick] = id;
    if (id < Table::BAD_ID) targets |= 1 << id / experts.local;
  }
  table.mask(row) = targets;
}

// A stable counting sort of the rows that come, by their expert or, in the flat layout, into one bucket.
// Each warp counts a stretch of them, so a place rests on no timing. A block's first `threads` threads run it.
struct Placer {
  // In shared memory. A flat routing's warps leave room for a count of each expert's rows.
  static constexpr u32 COUNTERS = 2048, OF_EXPERTS = WARP;
  const Exchange& exchange;
  const Table table;
  u32* const counters;
  const u32 threads;
  u32 buckets, items, stretch, warps;

  WARPRING_FN Placer(const Exchange& exchange, Table table, u32* counters, u32 threads)
      : exchange(exchange), table(table), counters(counters), threads(threads) {
    const Experts& experts = table.experts;
    buckets = experts.is_flat() ? 1 : experts.local;
    items = exchange.size * experts.most_rows * experts.places_of_row();
    const u32 most = min(threads / WARP, COUNTERS / buckets) * WARP;
    stretch = max((items + most - 1) / most, 1u) * WARP;
    warps = (items + stretch - 1) / stretch;
  }

  WARPRING_FN bool all(bool ok) const { return Team::all_at(1, ok, threads); }

  // A barrier must follow it.
  WARPRING_FN void clear_counters() const {
    const u32 used = table.experts.is_flat() ? OF_EXPERTS + table.experts.local : warps * buckets;
    WARPRING_NO_UNROLL
    for (u32 at = threadIdx.x; at < used; at += threads) counters[at] = 0;
  }

  struct Item {
    u32 source, row;
    const Table::Id* ids;
  };

  WARPRING_FN Item item_at(u32 index) const {
    const Experts& experts = table.experts;
    const u32 of_all = experts.is_flat() ? index : index / experts.picks, source = of_all / experts.most_rows;
    const u32 row = of_all - source * experts.most_rows;
    return {source, row, table.ids(source, row) + (index - of_all * experts.places_of_row())};
  }

  WARPRING_FN u32 local_of(u32 id) const { return id - exchange.rank * table.experts.local; }

  // Gives each item its index among those of its warp and bucket. `rows` is raised to the most that a rank has.
  WARPRING_FN bool count(u32& rows) const {
    const Experts& experts = table.experts;
    const u32 warp = threadIdx.x / WARP, in_warp = threadIdx.x % WARP, end = min(items, (warp + 1) * stretch);
    bool ok = true;
    WARPRING_NO_UNROLL
    for (u32 first = warp * stretch; first < end; first += WARP) {
      const u32 index = first + in_warp;
      u32 bucket = Table::NOWHERE;
      if (index < end) {
        const Item item = item_at(index);
        bool is_bad = false;
        _Pragma("unroll 4") for (u32 pick = 0; pick < (experts.is_flat() ? experts.picks : 1); pick++) {
          const u32 id = item.ids[pick], expert = local_of(id);
          is_bad |= id == Table::BAD_ID;
          if (id != Table::NO_ID) rows = max(rows, item.row + 1);
          if (expert >= experts.local) continue;
          bucket = experts.is_flat() ? 0 : expert;
          if (experts.is_flat()) atomicAdd(counters + OF_EXPERTS + expert, 1);
        }
        if (bucket != Table::NOWHERE) atomicOr(&table.mask(item.row), 0x100 << item.source);
        if (WARPRING_UNLIKELY(is_bad))
          ok = false,
          fail_group(exchange, NO_SUCH_EXPERT, item.source, u64(experts.local * exchange.size) << 32 | item.row);
      }
      const u32 alike = __match_any_sync(WHOLE_WARP, bucket);
      u32 place = Table::NOWHERE;
      if (bucket != Table::NOWHERE) place = counters[warp * buckets + bucket] + __popc(alike & (1u << in_warp) - 1);
      __syncwarp();
      if (bucket != Table::NOWHERE && alike >> in_warp == 1) counters[warp * buckets + bucket] = place + 1;
      if (index < end) table.places()[index] = place;
      __syncwarp();
    }
    return ok;
  }

  // The first warp makes each counter the number of its bucket's items in earlier warps, and lays the buckets out.
  WARPRING_FN void add_up() const {
    const Experts& experts = table.experts;
    const u32 alignment = max(experts.alignment, 1u);
    u32 total = 0;
    WARPRING_NO_UNROLL
    for (u32 first = 0; first < buckets; first += WARP) {
      const u32 bucket = first + threadIdx.x;
      u32 count = 0;
      WARPRING_NO_UNROLL
      for (u32 warp = 0; bucket < buckets && warp < warps; warp++) {
        const u32 own = counters[warp * buckets + bucket];
        counters[warp * buckets + bucket] = count;
        count += own;
      }
      u32 end = (count + alignment - 1) / alignment * alignment;
      WARPRING_UNROLL
      for (u32 step = 1; step < WARP; step *= 2) {
        const u32 below = __shfl_up_sync(WHOLE_WARP, end, step);
        end += threadIdx.x >= step ? below : 0;
      }
      if (bucket < buckets && !experts.is_flat()) table.counts()[bucket] = count, table.ends()[bucket] = total + end;
      total += __shfl_sync(WHOLE_WARP, end, WARP - 1);
    }
    if (threadIdx.x == 0) table.words[Table::TOTAL] = total;
  }

  // Every thread gets the same answer. After a no, the group has failed.
  WARPRING_FN bool place(u32& rows) const {
    const Experts& experts = table.experts;
    if (!all(count(rows))) return false;
    if (threadIdx.x < WARP) add_up();
    all(true);
    WARPRING_NO_UNROLL
    for (u32 expert = threadIdx.x; experts.is_flat() && expert < experts.local; expert += threads)
      table.counts()[expert] = counters[OF_EXPERTS + expert], table.ends()[expert] = 0;
    WARPRING_NO_UNROLL
    for (u32 index = threadIdx.x; index < items; index += threads) {
      const u32 bucket = experts.is_flat() ? 0 : local_of(*item_at(index).ids), place = table.places()[index];
      if (place != Table::NOWHERE)
        table.places()[index] = place + counters[index / stretch * buckets + bucket] + table.start_of(bucket);
    }
    return all(true);
  }
};

// A caller's kernels may take the counts for lengths, even after a failure.
WARPRING_FN void empty_table(const Experts& experts, u32 threads) {
  WARPRING_NO_UNROLL
  for (u32 at = threadIdx.x; at < experts.masks_at; at += threads) experts.table[at] = 0;
}

// A large routing is these two kernels, with an all-gather of the ids between them.
WARPRING_FN void read_all_picks(const Exchange& exchange, const Experts& experts) {
  follow_last_kernel(false);
  if (const u32 row = blockIdx.x * blockDim.x + threadIdx.x; row < experts.most_rows)
    read_picks(exchange, {experts, experts.table}, row);
}

WARPRING_FN void place_all_rows(const Exchange& exchange, const Experts& experts) {
  __shared__ u32 counters[Placer::COUNTERS];
  const Placer placer(exchange, {experts, experts.table}, counters, blockDim.x);
  placer.clear_counters();
  follow_last_kernel(false);
  if (threadIdx.x == 0) {
    experts.table[Table::SALT] = salt_of(2 * __ldcg(&exchange.state->begun));
    experts.table[Table::MOST_ROWS] = 0;
  }
  u32 rows = 0;
  if (placer.all(!__ldcg(&exchange.state->failed)) && placer.place(rows)) {
    WARPRING_UNROLL
    for (u32 step = 1; step < WARP; step *= 2) rows = max(rows, __shfl_xor_sync(WHOLE_WARP, rows, step));
    if (threadIdx.x % WARP == 0) atomicMax(experts.table + Table::MOST_ROWS, rows);
    return;
  }
  empty_table(experts, blockDim.x);
  if (threadIdx.x == 0) hold_group(exchange);
}

}  // namespace warpring::detail
