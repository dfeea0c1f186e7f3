// How a dispatch's or a combine's units travel: in one low-latency round, or piece by piece.
#pragma once
#include "expert_rows.cuh"
#include "low_latency.cuh"
#include "pipelined.cuh"

namespace warpring::detail {

// src/group/plan/experts.rs keeps to both.
constexpr u32 MOST_SHARED_TABLE = 4096, STRIPS_OF_SLOT = 64;

template <u32 N, class Way>
struct ExpertMover : LowLatency<N> {
  using LowLatency<N>::exchange, LowLatency<N>::ok;
  const Way way;

  WARPRING_FN ExpertMover(const Exchange& exchange, Way way) : LowLatency<N>(exchange), way(way) {}

  WARPRING_FN u32 index_of(u32 piece) const { return this->offset_of(piece) / UNIT; }

  // `first` is a dispatch's first unit.
  WARPRING_FN void send(uint4 first) const {
    WARPRING_NO_UNROLL
    for (u32 piece = 0; piece < u32(exchange.end_piece); piece++) {
      const Spot spot = way.spot_at(index_of(piece));
      const u32 peers = Way::going(spot) & exchange.all_peers;
      if constexpr (Way::has_one_source) {
        const uint4 unit = first;
        first = load_early(piece + 1);
        this->post(peers, this->place_of(piece), [&](u32) { return unit; });
      } else {
        uint4 units[N] = {};
        way.load_each(spot, peers, units);
        this->post(peers, this->place_of(piece), [&](u32 peer) { return units[peer]; });
      }
    }
  }

  WARPRING_FN uint4 load_early(u32 piece) const {
    const u32 index = index_of(piece), units = way.experts.units;
    if (!Way::has_one_source || index >= way.experts.rows * units) return {};
    return way.load({index / units, index % units}, 0);
  }

  WARPRING_FN void receive() {
    WARPRING_NO_UNROLL
    for (u32 piece = 0; ok && piece < u32(exchange.end_piece); piece++) {
      const Spot spot = way.spot_at(index_of(piece));
      const u32 ranks = Way::coming(spot);
      if (!ranks) continue;
      const uint4 own = ranks >> exchange.rank & 1 ? way.load(spot, exchange.rank) : uint4{};
      uint4 units[N];
      this->collect(ranks & exchange.all_peers, this->place_of(piece), {}, units);
      put(units, exchange.rank, own);
      way.store(spot, ranks, units);
    }
  }

  // Each block sends this rank's ids to the same block of every peer, in the last strips of its slot. So each can place
  // the rows by itself, while those are on their way.
  WARPRING_FN bool has_ids() const { return threadIdx.x * (UNIT / sizeof(Table::Id)) < way.experts.ids_stride; }
  WARPRING_FN uint4* own_ids(u32 rank) const { return (uint4*)way.table.ids(rank) + threadIdx.x; }
  WARPRING_FN u32 place_of_ids() const {
    return this->first_place + (STRIPS_OF_SLOT - 1 - threadIdx.x / WARP * 2) * exchange.slot_stride;
  }

  WARPRING_FN void route_and_send(uint4 first, u32* counters) {
    const Placer placer(exchange, way.table, counters, exchange.movers);
    const u32 serial = 2 * __ldcg((const u32*)&exchange.state->lanes[exchange.block()].low_latency) + 1;
    placer.clear_counters();
    WARPRING_NO_UNROLL
    for (u32 row = threadIdx.x; row < way.experts.most_rows; row += exchange.movers)
      read_picks(exchange, way.table, row);
    if (!(ok = placer.all(ok))) return;
    if (has_ids()) this->post_to_all(place_of_ids(), *own_ids(exchange.rank));
    send(first);
    if (has_ids()) {
      uint4 units[N];
      this->collect(exchange.all_peers, place_of_ids(), {}, units);
      each_of<N>(exchange.all_peers, [&](u32 peer) { *own_ids(peer) = units[peer]; });
    }
    if (threadIdx.x == 0)
      way.table.words[Table::SALT] = salt_of(serial), way.table.words[Table::MOST_ROWS] = way.experts.most_rows;
    u32 rows = 0;
    ok = placer.all(ok) && placer.place(rows);
    WARPRING_NO_UNROLL
    for (u32 at = threadIdx.x; ok && exchange.block() == 0 && at < way.experts.table_len; at += exchange.movers)
      way.experts.table[at] = way.table.words[at];
  }

  WARPRING_FN void move(u32* counters) {
    const bool routes = Way::has_one_source && way.experts.routes;
    follow_last_kernel(exchange.overlaps);
    const uint4 first = load_early(0);
    this->start();
    if (routes)
      route_and_send(first, counters);
    else if (ok)
      send(first);
    // A routing alone has no units, and needs no room.
    if (ok && way.experts.units && (ok = way.has_room()))
      way.clear(exchange.block() * exchange.movers + threadIdx.x, exchange.lanes * exchange.movers);
    receive();
    if (WARPRING_LIKELY(all_agree(exchange, ok))) return;
    way.spoil(exchange.movers);
    if (routes && exchange.block() == 0) empty_table(way.experts, exchange.movers);
  }
};

// `shared` has room for a table and its counters, if the call may route.
template <class Way, bool IS_QUICK>
WARPRING_FN void switch_in_a_round(const Exchange& exchange, const Experts& experts, u32* shared = nullptr) {
  const bool routes = Way::has_one_source && experts.routes;
  if (!is_mover(exchange)) return keep_books(exchange, routes ? nullptr : experts.table + Table::SALT);
  const Way way = {{exchange, experts, {experts, routes ? shared : experts.table}}};
  const auto move = [&](auto most) { ExpertMover<most.ranks, Way>(exchange, way).move(shared + MOST_SHARED_TABLE); };
  if constexpr (IS_QUICK)
    for_size(exchange, move);
  else
    move(AtMost<MOST_RANKS>{});
}

template <bool ALIGNED>
WARPRING_FN void dispatch_in_a_round(const Exchange& exchange, const Experts& experts) {
  __shared__ uint4 shared[(MOST_SHARED_TABLE + Placer::COUNTERS) / 4];
  switch_in_a_round<Dispatch<ALIGNED>, ALIGNED>(exchange, experts, (u32*)shared);
}

// One piece of a group of up to N ranks. A thread has eight units in flight where it can.
template <u32 N, class Way>
struct ExpertPiece {
  static constexpr u32 DEPTH = MOST_RANKS / N;
  const Exchange& exchange;
  const Round& round;
  const Way& way;

  template <u32 IN_FLIGHT, class Load, class Store>
  WARPRING_FN void each_unit(Load load, Store store) const {
    const u32 first = round.at / UNIT, count = exchange.piece_bytes / UNIT;
    WARPRING_NO_UNROLL
    for (u32 start = threadIdx.x; start < count; start += IN_FLIGHT * Team::size()) {
      const auto at = [&](u32 k) { return start + k * Team::size(); };
      Spot spots[IN_FLIGHT];
      each_of<IN_FLIGHT>(~0u, [&](u32 k) { spots[k] = way.spot_at(at(k) < count ? first + at(k) : ~0u); });
      each_of<IN_FLIGHT>(~0u, [&](u32 k) { load(k, spots[k], at(k)); });
      each_of<IN_FLIGHT>(~0u, [&](u32 k) { store(k, spots[k], at(k)); });
    }
  }

  WARPRING_FN u32 peers_in(u32 ranks) const { return ranks & exchange.all_peers; }
  WARPRING_FN bool has_own(Spot spot) const { return spot.targets >> exchange.rank & 1; }
  WARPRING_FN void post(u32 rank, u32 at, uint4 unit) const { __stcg((uint4*)round.outbound(rank) + at, unit); }
  WARPRING_FN const uint4* inbound(Spot spot, u32 peer, u32 at) const {
    return peers_in(Way::coming(spot)) >> peer & 1 ? (const uint4*)round.inbound(peer) + at : nullptr;
  }
  static WARPRING_FN uint4 load_if(const uint4* from) { return from ? __ldcg(from) : uint4{}; }

  // `from` gives the address of a rank's unit, or null.
  template <class From>
  WARPRING_FN void receive_from(From from, u32 ranks) const {
    uint4 units[DEPTH][N];
    each_unit<DEPTH>(
        [&](u32 k, Spot spot, u32 at) {
          each_of<N>(~0u, [&](u32 rank) { units[k][rank] = load_if(from(spot, rank, at)); });
        },
        [&](u32 k, Spot spot, u32) { way.store(spot, Way::coming(spot) & ranks, units[k]); });
  }
};

// This rank's own rows go to their places as the others are sent.
template <u32 N, bool ALIGNED>
struct DispatchedPiece : ExpertPiece<N, Dispatch<ALIGNED>> {
  WARPRING_FN void send() const {
    constexpr u32 IN_FLIGHT = ALIGNED ? 4 : 1;
    const u32 rank = this->exchange.rank;
    uint4 units[IN_FLIGHT][1];
    this->template each_unit<IN_FLIGHT>([&](u32 k, Spot spot, u32) { units[k][0] = this->way.load(spot); },
                                        [&](u32 k, Spot spot, u32 at) {
                                          const u32 peers = this->peers_in(spot.targets);
                                          if (!this->round.uses_outboxes)
                                            each_of<N>(peers, [&](u32 peer) { this->post(peer, at, units[k][0]); });
                                          if (this->round.uses_outboxes && peers) this->post(rank, at, units[k][0]);
                                          this->way.store(spot, this->has_own(spot), units[k], rank);
                                        });
  }

  WARPRING_FN void receive() const {
    this->receive_from([&](Spot spot, u32 peer, u32 at) { return this->inbound(spot, peer, at); },
                       this->exchange.all_peers);
  }
};

// Aligned rows in the flat layout, with no weights.
template <u32 N>
struct PlainCombinedPiece : ExpertPiece<N, Combine<true>> {
  WARPRING_FN void send() const {
    uint4 units[MOST_RANKS / N][N];
    this->template each_unit<MOST_RANKS / N>(
        [&](u32 k, Spot spot, u32) {
          each_of<N>(~0u, [&](u32 peer) {
            const bool goes = this->peers_in(spot.sources) >> peer & 1;
            units[k][peer] = this->load_if(goes ? this->way.address_of(spot, peer) : nullptr);
          });
        },
        [&](u32 k, Spot spot, u32 at) {
          each_of<N>(this->peers_in(spot.sources), [&](u32 peer) { this->post(peer, at, units[k][peer]); });
        });
  }

  WARPRING_FN void receive() const {
    const auto from = [&](Spot spot, u32 rank, u32 at) {
      return rank == this->exchange.rank && this->has_own(spot) ? this->way.address_of(spot, rank)
                                                                : this->inbound(spot, rank, at);
    };
    this->receive_from(from, ~0u);
  }
};

struct CombinedPiece : ExpertPiece<MOST_RANKS, Combine<false>> {
  WARPRING_FN void send() const {
    const auto post_all = [&](u32, Spot spot, u32 at) {
      WARPRING_NO_UNROLL
      for (u32 peers = peers_in(spot.sources); peers; peers &= peers - 1)
        post(lowest_bit(peers), at, way.load(spot, lowest_bit(peers)));
    };
    each_unit<1>([](u32, Spot, u32) {}, post_all);
  }

  WARPRING_FN void receive() const {
    const auto add_up = [&](u32, Spot spot, u32 at) {
      const uint4 own = has_own(spot) ? way.load(spot, exchange.rank) : uint4{};
      uint4 units[MOST_RANKS];
      each_of<MOST_RANKS>(~0u, [&](u32 peer) { units[peer] = load_if(inbound(spot, peer, at)); });
      put(units, exchange.rank, own);
      way.store(spot, ~0u, units);
    };
    each_unit<1>([](u32, Spot, u32) {}, add_up);
  }
};

// Gives `work` the piece that suits the call.
template <class Work>
WARPRING_FN void with_piece(const Round& round, const Dispatch<true>& way, Work work) {
  for_size(round.exchange, [&](auto most) { work(DispatchedPiece<most.ranks, true>{{round.exchange, round, way}}); });
}

template <class Work>
WARPRING_FN void with_piece(const Round& round, const Dispatch<false>& way, Work work) {
  work(DispatchedPiece<MOST_RANKS, false>{{round.exchange, round, way}});
}

template <class Work>
WARPRING_FN void with_piece(const Round& round, const Combine<true>& way, Work work) {
  for_size(round.exchange, [&](auto most) { work(PlainCombinedPiece<most.ranks>{{round.exchange, round, way}}); });
}

template <class Work>
WARPRING_FN void with_piece(const Round& round, const Combine<false>& way, Work work) {
  work(CombinedPiece{{round.exchange, round, way}});
}

// As `move_pieces`. A rank that spins leaves out the pieces beyond every rank's last row.
template <class Way>
WARPRING_FN void switch_in_pieces(const Exchange& exchange, const Experts& experts) {
  follow_last_kernel(exchange.overlaps);
  if (exchange.steps & IN_TURNS) SendingTurn::open();
  const Lane lane(exchange);
  const Way way = {{exchange, experts, {experts, experts.table}}};
  const u32 salt = experts.table[Table::SALT];
  const u64 used = max(u64(experts.table[Table::MOST_ROWS]) * experts.units * UNIT, 1ull);
  const bool spins = exchange.steps & SEND && exchange.steps & RECEIVE;
  log_arrival(exchange);
  bool ok = Team::all(lane.is_sound() && (threadIdx.x != 0 || lane.has_sound_inputs() && way.has_room()));
  if (ok && exchange.steps & RECEIVE && exchange.first_piece == 0)
    way.clear(exchange.lane() * Team::size() + threadIdx.x, exchange.lanes * Team::size());
  u64 counts = lane.before.rounds;
  WARPRING_NO_UNROLL
  for (u64 piece = exchange.first_piece + exchange.lane(); ok && piece < exchange.end_piece; piece += exchange.lanes) {
    const Round round(exchange, piece, counts, Way::has_one_source && exchange.outbox_stride);
    if (spins && round.at >= used) break;
    const bool has_peer = threadIdx.x < exchange.size && round.meets(threadIdx.x);
    if (exchange.steps & SEND) {
      if (exchange.steps & IN_TURNS) SendingTurn::take();
      with_piece(round, way, [](auto piece) { piece.send(); });
      Team::all(true);
      if (has_peer) stamp(round, threadIdx.x, salt);
      if (exchange.steps & IN_TURNS) SendingTurn::pass();
    }
    if (!(exchange.steps & RECEIVE)) return;
    ok = Team::all(!has_peer || await_stamp(round, threadIdx.x, salt));
    if (ok) with_piece(round, way, [](auto piece) { piece.receive(); });
    counts = round.counts;
  }
  if (!(exchange.steps & RECEIVE)) return;
  if (!ok) way.spoil(Team::size());
  if (threadIdx.x == 0) lane.count_call(), lane.end({counts, lane.before.low_latency}, ok);
}

}  // namespace warpring::detail
