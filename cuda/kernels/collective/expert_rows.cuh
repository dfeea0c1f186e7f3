// What a dispatch and a combine do with one unit, however that travels.
// A dispatch is an all-gather of the ranks' rows and a combine a reduce-scatter, both with holes: a unit has its place
// in a slot whether or not its row goes to that rank. So no place in a slot rests on a count.
#pragma once
#include "numbers.cuh"
#include "routing.cuh"

namespace warpring::detail {

// A unit of each rank's row with that index. Past the last row, no rank has a bit.
struct Spot {
  u32 row, unit;
  u32 targets, sources;
};

// With `ALIGNED`, every row and every row of scales is whole aligned units.
template <bool ALIGNED>
struct ExpertRows {
  const Exchange& exchange;
  const Experts& experts;
  const Table table;

  WARPRING_FN Spot spot_at(u32 index) const {
    if (index >= experts.most_rows * experts.units) return {~0u, 0, 0, 0};
    const u32 row = index / experts.units, mask = table.mask(row);
    return {row, index - row * experts.units, mask & 0xff, mask >> 8};
  }

  WARPRING_FN bool is_weight(Spot spot) const { return WARPRING_UNLIKELY(spot.unit >= experts.first_weight); }
  WARPRING_FN u32 pick_of(Spot spot) const { return spot.unit - experts.first_weight; }

  // At least `local` if the expert is on another rank.
  WARPRING_FN u32 expert_of(Spot spot, u32 source) const {
    return table.ids(source, spot.row)[pick_of(spot)] - exchange.rank * experts.local;
  }

  // A place beyond the room is none, so even a table that was never filled leads nowhere.
  WARPRING_FN bool is_place(u32 place) const { return place < experts.room; }

  WARPRING_FN u32 place_of_weight(Spot spot, u32 source) const {
    return table.places(source, spot.row)[experts.is_flat() ? 0 : pick_of(spot)];
  }

  WARPRING_FN u64 index_of_weight(Spot spot, u32 place) const {
    return experts.is_flat() ? u64(place) * experts.picks + pick_of(spot) : place;
  }

  // The same unit of every row on one side.
  struct Column {
    u8* start;
    u32 step, left;

    WARPRING_FN uint4 load(u32 row) const {
      const u8* from = start + u64(row) * step;
      return ALIGNED ? __ldcg((const uint4*)from) : load_unit(from, left);
    }

    WARPRING_FN void store(u32 row, uint4 unit) const {
      u8* to = start + u64(row) * step;
      ALIGNED ? __stcg((uint4*)to, unit) : store_unit(to, left, unit);
    }
  };

  WARPRING_FN Column column_of(u32 unit, u8* RowPart::* side) const {
    const RowPart& part = experts.parts[unit >= experts.parts[1].first_unit];
    const u32 at = (unit - part.first_unit) * UNIT;
    return {part.*side + at, part.bytes, part.bytes - at};
  }

  WARPRING_FN bool has_room() const {
    const u32 total = table.words[Table::TOTAL];
    if (WARPRING_LIKELY(total <= experts.room)) return true;
    return fail_group(exchange, NO_ROOM, exchange.rank, u64(total) << 32 | experts.room), false;
  }
};

__device__ __noinline__ void spoil_bytes(void* to, u64 bytes, u32 threads) {
  WARPRING_NO_UNROLL
  for (u64 at = threadIdx.x * UNIT; to && at < bytes; at += threads * UNIT)
    store_unit((u8*)to + at, min(bytes - at, u64(UNIT)), spoiled_unit());
}

template <bool ALIGNED>
struct Dispatch : ExpertRows<ALIGNED> {
  using Rows = ExpertRows<ALIGNED>;
  using Rows::exchange, Rows::experts, Rows::table;
  static constexpr bool has_one_source = true;

  static WARPRING_FN u32 going(Spot spot) { return spot.targets; }
  static WARPRING_FN u32 coming(Spot spot) { return spot.sources; }

  // It needs no mask, so it can be on its way before that is known.
  WARPRING_FN uint4 load(Spot spot, u32 = 0) const {
    if (spot.row >= experts.rows) return {};
    if (this->is_weight(spot)) return {__ldcg(experts.weights + spot.row * experts.picks + this->pick_of(spot))};
    return this->column_of(spot.unit, &RowPart::own).load(spot.row);
  }

  WARPRING_FN void store_weight(Spot spot, u32 source, u32 weight) const {
    const u32 place = this->place_of_weight(spot, source), expert = this->expert_of(spot, source);
    if (!this->is_place(place)) return;
    const u64 at = this->index_of_weight(spot, place);
    experts.placed_weights[at] = expert < experts.local ? weight : 0;
    if (experts.placed_picks) experts.placed_picks[at] = expert < experts.local ? int(expert) : -1;
  }

  WARPRING_FN void store_row(Spot spot, u32 source, typename Rows::Column column, uint4 unit) const {
    const u32* places = table.places(source, spot.row);
    WARPRING_NO_UNROLL
    for (u32 left = experts.places_of_row(); left--;)
      if (const u32 place = places[left]; this->is_place(place)) column.store(place, unit);
  }

  // The units of the `sources` from `first` on.
  template <u32 N>
  WARPRING_FN void store(Spot spot, u32 sources, const uint4 (&units)[N], u32 first = 0) const {
    if (this->is_weight(spot)) return each_of<N>(sources, [&](u32 at) { store_weight(spot, first + at, units[at].x); });
    const auto column = this->column_of(spot.unit, &RowPart::placed);
    each_of<N>(sources, [&](u32 at) { store_row(spot, first + at, column, units[at]); });
  }

  // What lies between the experts' rows, and after the last. `thread` is one of `threads` in all of the call's lanes.
  WARPRING_FN void clear(u32 thread, u32 threads) const {
    const u32 total = table.words[Table::TOTAL], of_row = experts.is_flat() ? experts.picks : 1;
    WARPRING_NO_UNROLL
    for (u64 at = u64(total) * of_row + thread; experts.placed_weights && at < u64(experts.room) * of_row;
         at += threads) {
      experts.placed_weights[at] = 0;
      if (experts.placed_picks) experts.placed_picks[at] = -1;
    }
    const u32 in_gap = max(experts.alignment, 1u) - 1, gaps = experts.local * in_gap;
    WARPRING_NO_UNROLL
    for (u32 at = thread / WARP; at < gaps + (experts.clears ? experts.room - total : 0); at += threads / WARP) {
      u32 row = total + (at - gaps);
      if (at < gaps) {
        const u32 expert = at / in_gap;
        row = table.start_of(expert) + table.counts()[expert] + at % in_gap;
        if (row >= min(table.ends()[expert], experts.room)) continue;
        if (experts.placed_weights) experts.placed_weights[row] = 0;
      }
      WARPRING_NO_UNROLL
      for (u32 unit = thread % WARP; unit < experts.first_weight; unit += WARP)
        this->column_of(unit, &RowPart::placed).store(row, {});
    }
  }

  // So that a failed call cannot pass for a result.
  WARPRING_FN void spoil(u32 threads) const {
    const u64 weights = u64(experts.room) * (experts.is_flat() ? experts.picks : 1);
    for (const RowPart& part : experts.parts) spoil_bytes(part.placed, u64(experts.room) * part.bytes, threads);
    spoil_bytes(experts.placed_weights, 4 * weights, threads);
    spoil_bytes(experts.placed_picks, 8 * weights, threads);
  }
};

template <class Work>
WARPRING_FN uint4 for_row_type(const Exchange& exchange, Work work) {
  return exchange.dtype == u32(DType::BF16)  ? work(BF16{})
         : exchange.dtype == u32(DType::F16) ? work(F16{})
                                             : work(F32{});
}

// A row's experts on this rank, in the order of its picks.
template <class Column>
__device__ __noinline__ uint4 sum_places(const Exchange& exchange, const Experts& experts, const u32* places,
                                         Column column) {
  constexpr u32 IN_FLIGHT = 4;
  return for_row_type(exchange, [&](auto type) {
    Floats<decltype(type)> total(uint4{});
    WARPRING_NO_UNROLL
    for (u32 first = 0; first < experts.picks; first += IN_FLIGHT) {
      uint4 units[IN_FLIGHT] = {};
      each_of<IN_FLIGHT>(~0u, [&](u32 k) {
        const u32 place = first + k < experts.picks ? places[first + k] : Table::NOWHERE;
        if (place < experts.room) units[k] = column.load(place);
      });
      each_of<IN_FLIGHT>(~0u, [&](u32 k) { total.add(units[k]); });
    }
    return total.packed();
  });
}

template <bool ALIGNED>
struct Combine : ExpertRows<ALIGNED> {
  using Rows = ExpertRows<ALIGNED>;
  using Rows::exchange, Rows::experts, Rows::table;
  static constexpr bool has_one_source = false;

  static WARPRING_FN u32 going(Spot spot) { return spot.sources; }
  static WARPRING_FN u32 coming(Spot spot) { return spot.targets; }

  // What goes back to `source`.
  WARPRING_FN uint4 load(Spot spot, u32 source) const {
    if (this->is_weight(spot)) {
      const u32 place = this->place_of_weight(spot, source);
      const bool is_here = this->is_place(place) && this->expert_of(spot, source) < experts.local;
      return {is_here ? __ldcg(experts.placed_weights + this->index_of_weight(spot, place)) : 0};
    }
    const auto column = this->column_of(spot.unit, &RowPart::placed);
    const u32* places = table.places(source, spot.row);
    if (!experts.is_flat()) return sum_places(exchange, experts, places, column);
    return this->is_place(*places) ? column.load(*places) : uint4{};
  }

  // The same for each source in `wanted`. A flat routing's loads are all on their way together.
  template <u32 N>
  WARPRING_FN void load_each(Spot spot, u32 wanted, uint4 (&units)[N]) const {
    if (!wanted) return;
    if (this->is_weight(spot) || !experts.is_flat())
      return each_of<N>(wanted, [&](u32 source) { units[source] = load(spot, source); });
    const auto column = this->column_of(spot.unit, &RowPart::placed);
    u32 places[N];
    each_of<N>(~0u, [&](u32 source) { places[source] = wanted >> source & 1 ? *table.places(source, spot.row) : ~0u; });
    each_of<N>(~0u, [&](u32 source) {
      if (this->is_place(places[source])) units[source] = column.load(places[source]);
    });
  }

  // Of a flat routing's aligned row. Null if it has no place.
  WARPRING_FN const uint4* address_of(Spot spot, u32 source) const {
    const u32 place = *table.places(source, spot.row);
    const RowPart& part = experts.parts[0];
    return this->is_place(place) ? (const uint4*)(part.placed + u64(place) * part.bytes) + spot.unit : nullptr;
  }

  // A rank that the row did not go to has zeros.
  template <u32 N>
  WARPRING_FN void store(Spot spot, u32, const uint4 (&units)[N]) const {
    if (spot.row >= experts.rows) return;
    if (this->is_weight(spot)) {
      u32 weight = 0;
      each_of<N>(~0u, [&](u32 rank) { weight |= units[rank].x; });
      experts.weights[spot.row * experts.picks + this->pick_of(spot)] = weight;
      return;
    }
    const uint4 sum =
        for_row_type(exchange, [&](auto type) { return sum_in_rank_order<decltype(type)>(exchange, units).packed(); });
    this->column_of(spot.unit, &RowPart::own).store(spot.row, sum);
  }

  WARPRING_FN void clear(u32, u32) const {}

  WARPRING_FN void spoil(u32 threads) const {
    spoil_bytes(experts.parts[0].own, u64(experts.rows) * experts.parts[0].bytes, threads);
    spoil_bytes(experts.weights, 4ull * experts.rows * experts.picks, threads);
  }
};

}  // namespace warpring::detail
