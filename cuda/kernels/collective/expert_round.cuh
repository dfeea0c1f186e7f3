// A small dispatch or combine, as one low-latency round. A row has at most a warp's worth of picks.
#pragma once
#include "expert_rows.cuh"
#include "low_latency.cuh"

namespace warpring::detail {

// src/group/plan/experts.rs keeps to both.
constexpr u32 MOST_SHARED_TABLE = 4096, STRIPS_OF_SLOT = 64;

template <u32 N, bool ALIGNED>
struct ExpertMover : LowLatency<N> {
  using Strip = Stretch<1, ALIGNED>;
  using LowLatency<N>::exchange, LowLatency<N>::ok;
  const Experts& experts;
  const Table table;
  const Strip first;

  WARPRING_FN ExpertMover(const Exchange& exchange, Table table)
      : LowLatency<N>(exchange), experts(table.experts), table(table), first(strip_of(0)) {
    ok = true;
  }

  // Until the last kernel has ended, time is free. A prefetch that all but never runs makes the compiler work out the
  // first addresses by then, and read each line of the parameters, whose first use is slow.
  WARPRING_FN void follow() const {
    u64 all = u64(first.own) ^ u64(first.placed) ^ u64(experts.table) ^ u64(experts.placed_picks);
    all ^= experts.clears ^ experts.records_at ^ exchange.all_peers;
    each_of<N>(~0u, [&](u32 peer) { all ^= u64(exchange.peers[peer].outbound); });
    if (all == KEY) asm volatile("prefetch.L2 [%0];" ::"l"(exchange.state));
    follow_last_kernel(exchange.overlaps);
  }

  WARPRING_FN Strip strip_of(u32 piece) const { return {experts, this->offset_of(piece) / STRIP}; }
  WARPRING_FN bool exists(const Strip& strip) const { return strip.row < experts.most_rows.by; }
  // The ranks of a row's mask that this thread moves a unit for.
  static WARPRING_FN u32 targets_of(const Strip& strip, u32 mask) { return strip.left > 0 ? mask & 0xff : 0; }
  static WARPRING_FN u32 sources_of(const Strip& strip, u32 mask) { return strip.left > 0 ? mask >> 8 : 0; }

  // The row's place in the flat layout, and in the other that of the pick with this thread's index.
  WARPRING_FN u32 place_from(const Strip& strip, u32 source, u32 among) const {
    const u32 pick = experts.is_flat() ? 0 : in_warp();
    return among >> source & 1 && pick < experts.places_of_row ? *table.places(source, strip.row, pick)
                                                               : Table::NOWHERE;
  }

  template <class Work>
  WARPRING_FN void each_strip(Work work) {
    Strip strip = first;
    WARPRING_NO_UNROLL
    for (u32 piece = 0; exists(strip); strip = strip_of(piece)) {
      work(strip, piece);
      if (WARPRING_LIKELY(++piece == u32(exchange.end_piece))) break;
    }
  }
};

template <u32 N, bool ALIGNED>
struct Dispatcher : ExpertMover<N, ALIGNED> {
  using Mover = ExpertMover<N, ALIGNED>;
  using Strip = typename Mover::Strip;
  using Mover::Mover, Mover::exchange, Mover::experts, Mover::table, Mover::ok;

  // It needs no table, so it can be on its way before there is one.
  WARPRING_FN uint4 load(const Strip& strip) const {
    const bool is_there = strip.row < experts.rows & strip.left > 0;
    uint4 unit = {};
    if (is_there & strip.is_weights) unit.x = __ldcg((const u32*)strip.own);
    if (is_there & !strip.is_weights) unit = strip.load_first(strip.own);
    return unit;
  }

  WARPRING_FN uint4 with_id(const Strip& strip, uint4 unit) const {
    if (strip.is_weights && strip.left > 0) unit.y = table.ids(exchange.rank, strip.row)[in_warp()];
    return unit;
  }

  WARPRING_FN void send(uint4 next) {
    this->each_strip([&](const Strip& strip, u32 piece) {
      const u32 peers = Mover::targets_of(strip, *table.mask(strip.row)) & exchange.all_peers;
      const uint4 unit = with_id(strip, next);
      if (WARPRING_UNLIKELY(piece + 1 < u32(exchange.end_piece))) next = load(this->strip_of(piece + 1));
      this->post(peers, this->place_of(piece), [&](u32) { return unit; });
    });
  }

  WARPRING_FN void receive(uint4 own) {
    this->each_strip([&](const Strip& strip, u32 piece) {
      if (!__all_sync(WHOLE_WARP, ok)) return;
      if (WARPRING_UNLIKELY(piece)) own = load(strip);
      const u32 mask = *table.mask(strip.row), sources = Mover::sources_of(strip, mask);
      u32 places[N];
      each_of<N>(~0u, [&](u32 source) {
        places[source] = this->place_from(strip, source, exchange.all_peers | 1 << exchange.rank);
      });
      uint4 units[N];
      this->collect(sources & exchange.all_peers, this->place_of(piece), {}, units);
      put(units, exchange.rank, with_id(strip, own));
      const auto each_placed = [&](auto work) {
        each_of<N>(~0u, [&](u32 source) {
          if (places[source] < experts.room) work(places[source], units[source]);
        });
      };
      if (WARPRING_UNLIKELY(strip.is_weights)) {
        if (sources) each_placed([&](u32 place, uint4 unit) { strip.store_weight(exchange, experts, place, unit); });
      } else if (experts.is_flat()) {
        each_placed([&](u32 place, uint4 unit) { strip.store(strip.at_place(place), {unit}); });
      } else {
        each_of<N>(mask >> 8, [&](u32 source) {
          strip.scatter(threads_with_places(experts, places[source]), places[source], {units[source]});
        });
      }
    });
  }

  WARPRING_FN bool all(bool ok) const { return Team::all_at(1, ok, exchange.movers); }

  // The last warps have the fewest strips, so they take the chores.
  WARPRING_FN u32 from_last() const { return exchange.movers - WARP - threadIdx.x + 2 * in_warp(); }

  // Each block sends this rank's ids to the same block of every peer, in the last strips of its slot. So each can place
  // the rows by itself, while those are on their way.
  WARPRING_FN void route_and_send(uint4 own, u64 picked) {
    const bool has_ids = from_last() * (UNIT / sizeof(Table::Id)) < experts.ids_stride;
    const auto ids_of = [&](u32 rank) { return (uint4*)table.ids(rank) + from_last(); };
    const u32 serial = 2 * __ldcg((const u32*)&exchange.state->lanes[exchange.block()].low_latency) + 1;
    WARPRING_NO_UNROLL
    for (u32 at = threadIdx.x; at < experts.ids_stride; picked = load_pick(experts, at)) {
      note_pick(exchange, table, at, picked);
      if (WARPRING_LIKELY((at += exchange.movers) >= experts.ids_stride)) break;
    }
    if (!(ok = all(ok))) return;
    const u32 place = this->first_place + (STRIPS_OF_SLOT - exchange.movers / WARP) * exchange.slot_stride;
    if (has_ids) this->post_to_all(place, *ids_of(exchange.rank));
    send(own);
    if (threadIdx.x == 0)
      table.words[Table::SALT] = salt_of(serial), table.words[Table::MOST_ROWS] = experts.most_rows.by;
    if (has_ids) {
      uint4 units[N];
      this->collect(exchange.all_peers, place, {}, units);
      each_of<N>(exchange.all_peers, [&](u32 peer) { *ids_of(peer) = units[peer]; });
    }
    const u32 rows = exchange.size * experts.most_rows.by;
    const Placer placer = {exchange, table, table.words + MOST_SHARED_TABLE, table.counts(), exchange.movers, 0, rows};
    u32 most_rows = 0;
    if (!(ok = all(ok) && all(placer.count(most_rows)))) return;
    if (experts.is_flat()) {
      placer.place_rows(table.words[Table::TOTAL]);
    } else {
      if (threadIdx.x < WARP) table.words[Table::TOTAL] = lay_out(experts, table.counts(), table.ends());
      all(true);
      placer.place_picks([&](u32 expert) { return expert ? table.ends()[expert - 1] : 0; });
    }
    all(true);
  }

  // If it `ROUTES`, its table is in shared memory, with room for counters after it.
  template <bool ROUTES>
  WARPRING_FN void move() {
    u32* shared = table.words;
    if (ROUTES) {
      zero_words(shared, experts.ids_at, exchange.movers);
      zero_words(shared + MOST_SHARED_TABLE, experts.is_flat() ? MOST_SHARED_TABLE / WARP : Placer::COUNTERS,
                 exchange.movers);
      all(true);
    }
    this->follow();
    const u64 picked = ROUTES ? load_pick(experts, threadIdx.x) : 0;
    const uint4 own = load(this->first);
    this->start();
    if (ROUTES)
      route_and_send(own, picked);
    else if (ok)
      send(own);
    const u32 total = table.words[Table::TOTAL];
    receive(own);
    if (ok && experts.step != Experts::ROUTE && (ok = has_room(exchange, experts, total)))
      clear_unused(table, total, (from_last() / WARP * exchange.lanes + exchange.block()) * WARP + in_warp(),
                   exchange.lanes * exchange.movers);
    const bool keeps_table = ROUTES && exchange.block() == 0;
    constexpr u32 RUN = 8;
    WARPRING_NO_UNROLL
    for (u32 at = (from_last() - in_warp()) * RUN + in_warp(); keeps_table && at < experts.tallies_at;
         at += RUN * exchange.movers) {
      u32 words[RUN];
      each_of<RUN>(~0u, [&](u32 k) { words[k] = shared[at + k * WARP]; });
      each_of<RUN>(~0u, [&](u32 k) {
        if (at + k * WARP < experts.tallies_at) experts.table[at + k * WARP] = words[k];
      });
    }
    if (WARPRING_LIKELY(all_agree(exchange, ok))) return;
    spoil_rows(experts, false, exchange.movers);
    if (keeps_table) empty_table(experts, exchange.movers);
  }
};

template <u32 N, bool ALIGNED>
struct Combiner : ExpertMover<N, ALIGNED> {
  using Mover = ExpertMover<N, ALIGNED>;
  using Strip = typename Mover::Strip;
  using Mover::Mover, Mover::exchange, Mover::experts, Mover::table, Mover::ok;

  // What goes back from each of `places`, all on their way together. It leaves out those that need a sum, and returns
  // a bit for each.
  template <u32 COUNT>
  WARPRING_FN u32 load(const Strip& strip, const u32 (&places)[COUNT], uint4 (&units)[COUNT]) const {
    u32 sums = 0, only[COUNT];
    each_of<COUNT>(~0u, [&](u32 at) { only[at] = places[at]; });
    if (WARPRING_UNLIKELY(!experts.is_flat() && !strip.is_weights)) {
      each_of<COUNT>(~0u, [&](u32 at) {
        const u32 threads = threads_with_places(experts, places[at]),
                  place = __shfl_sync(WHOLE_WARP, places[at], first_of(threads));
        only[at] = __popc(threads) == 1 ? place : Table::NOWHERE;
        sums |= (__popc(threads) > 1) << at;
      });
    }
    const u32 room = strip.left > 0 ? experts.room : 0;
    if (WARPRING_UNLIKELY(strip.is_weights))
      each_of<COUNT>(~0u,
                     [&](u32 at) { units[at].x = only[at] < room ? __ldcg(strip.weight_at(experts, only[at])) : 0; });
    else
      each_of<COUNT>(
          ~0u, [&](u32 at) { units[at] = only[at] < room ? strip.load_first(strip.at_place(only[at])) : units[at]; });
    return sums;
  }

  // A row's experts on this rank, in the order of its picks.
  WARPRING_FN uint4 sum_places(const Strip& strip, u32 source) const {
    const u32 place = this->place_from(strip, source, ~0u);
    return for_row_type(exchange.dtype, [&](auto type) {
      Sum<decltype(type), 1> sum;
      sum.template add<4>(threads_with_places(experts, place),
                          [&](u32 thread) { return strip.load_place(thread, place); });
      return sum.packed().units[0];
    });
  }

  // With too little room it sends nothing, since some terms would be missing.
  WARPRING_FN void send(u32 total) {
    this->each_strip([&](const Strip& strip, u32 piece) {
      const u32 mask = *table.mask(strip.row);
      u32 places[N];
      each_of<N>(~0u, [&](u32 peer) { places[peer] = this->place_from(strip, peer, exchange.all_peers); });
      uint4 units[N] = {};
      u32 sums = load(strip, places, units);
      if (WARPRING_LIKELY(piece == 0)) this->start();
      const u32 peers = ok && total <= experts.room ? Mover::sources_of(strip, mask) & exchange.all_peers : 0;
      this->post(peers & ~sums, this->place_of(piece), [&](u32 peer) { return units[peer]; });
      WARPRING_NO_UNROLL
      for (; WARPRING_UNLIKELY(sums); sums &= sums - 1) {
        const uint4 sum = sum_places(strip, first_of(sums));
        this->post(peers & sums & -sums, this->place_of(piece), [&](u32) { return sum; });
      }
    });
  }

  WARPRING_FN void receive() {
    this->each_strip([&](const Strip& strip, u32 piece) {
      if (!__all_sync(WHOLE_WARP, ok) || strip.row >= experts.rows) return;
      const u32 targets = Mover::targets_of(strip, *table.mask(strip.row));
      const uint4 nothing = negative_zeros(exchange.dtype == u32(DType::F32));
      uint4 own[1] = {nothing}, units[N];
      if (WARPRING_UNLIKELY(load(strip, {this->place_from(strip, exchange.rank, ~0u)}, own)))
        own[0] = sum_places(strip, exchange.rank);
      this->collect(targets & exchange.all_peers, this->place_of(piece), nothing, units);
      put(units, exchange.rank, own[0]);
      if (WARPRING_LIKELY(!strip.is_weights)) {
        const auto sum = [&](auto type) { return sum_in_rank_order<decltype(type)>(exchange, units).packed(); };
        strip.store(strip.own, {for_row_type(exchange.dtype, sum)});
      } else if (strip.left > 0) {
        const u32 owner = experts.local.into(table.ids(exchange.rank, strip.row)[in_warp()]);
        u32 weight = 0;
        each_of<N>(~0u, [&](u32 rank) { weight += units[rank].x * (1 << owner >> rank & 1); });
        *(u32*)strip.own = weight;
      }
    });
  }

  WARPRING_FN void move() {
    this->follow();
    const u32 total = table.words[Table::TOTAL];
    send(total);
    ok = ok && has_room(exchange, experts, total);
    receive();
    if (WARPRING_UNLIKELY(!all_agree(exchange, ok))) spoil_rows(experts, true, exchange.movers);
  }
};

template <u32 N, bool ALIGNED>
WARPRING_FN void dispatch_in_a_round(const Exchange& exchange, const Experts& experts) {
  __shared__ uint4 shared[(MOST_SHARED_TABLE + Placer::COUNTERS) / 4];
  if (!is_mover(exchange)) return keep_books(exchange, experts.routes() ? nullptr : experts.table + Table::SALT);
  if (experts.routes()) return Dispatcher<N, ALIGNED>(exchange, {experts, (u32*)shared}).template move<true>();
  Dispatcher<N, ALIGNED>(exchange, {experts, experts.table}).template move<false>();
}

template <u32 N, bool ALIGNED>
WARPRING_FN void combine_in_a_round(const Exchange& exchange, const Experts& experts) {
  if (!is_mover(exchange)) return keep_books(exchange, experts.table + Table::SALT);
  Combiner<N, ALIGNED>(exchange, {experts, experts.table}).move();
}

}  // namespace warpring::detail
