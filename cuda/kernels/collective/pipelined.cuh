// Large calls, and all calls of ranks that take turns: the payload is stored, fenced and stamped, a piece at a time.
#pragma once
#include "lane.cuh"
#include "numbers.cuh"
#include "rows.cuh"

namespace warpring::detail {

// What a warp has in flight.
constexpr u32 CHUNK_UNITS = 8, CHUNK = CHUNK_UNITS * ROW;

WARPRING_FN u32 left_of(u32 bytes, u32 at) { return bytes - min(at, bytes); }

// A warp copies up to `ROWS` rows.
template <u32 ROWS, class Direction, class Rows>
WARPRING_FN void copy_rows(Rows rows, u8* to, const u8* from, u32 bytes) {
  const auto place = [](u32 row) { return row * ROW + threadIdx.x % WARP * UNIT; };
  typename Rows::Loaded held[ROWS];
  WARPRING_UNROLL
  for (u32 row = 0; row < ROWS; row++)
    held[row] = rows.template load<Direction>(from + place(row), left_of(bytes, place(row)));
  const auto target = [&] {
    if constexpr (Direction::is_send)
      return AlignedRows{};
    else
      return rows;
  }();
  WARPRING_UNROLL
  for (u32 row = 0; row < ROWS; row++)
    target.template store<Direction>(to + place(row), left_of(bytes, place(row)), held[row].unit());
}

template <class Direction>
WARPRING_FN void copy_chunk(AlignedRows rows, u8* to, const u8* from, u32 bytes) {
  if (to != from) copy_rows<CHUNK_UNITS, Direction>(rows, to, from, bytes);
}

template <class Direction, class Memory>
WARPRING_FN void copy_chunk(AnyRows<Memory> rows, u8* to, const u8* from, u32 bytes) {
  const Place target = rows.find(to, bytes), source = rows.find(from, bytes);
  const bool is_whole = target.bytes == bytes && source.bytes == bytes;
  if (is_whole && (target.at == source.at || ((u64)target.at | (u64)source.at | bytes) % UNIT == 0))
    return copy_chunk<Direction>(AlignedRows{}, target.at, source.at, bytes);
  WARPRING_NO_UNROLL
  for (u32 at = 0; at < bytes; at += CHUNK / 2)
    copy_rows<CHUNK_UNITS / 2, Direction>(rows, to + at, from + at, bytes - at);
}

// The chunks of all ranks' pieces are dealt out to the team's warps, so every link is in use at once.
template <class Direction, class Rows>
WARPRING_FN void copy_pieces(const Round& round, Rows rows) {
  constexpr bool sends = Direction::is_send;
  u32 chunk = threadIdx.x / WARP;
  WARPRING_NO_UNROLL
  for (u32 turn = 0; turn < round.exchange.size; turn++) {
    const u32 peer = round.exchange.in_turn(turn);
    const u32 bytes = !sends ? round.receives(peer) : round.fills(peer) ? round.sends(peer) : 0;
    WARPRING_NO_UNROLL
    for (; chunk * CHUNK < bytes; chunk += Team::size() / WARP) {
      u8* to = sends ? round.outbound(peer) : round.target(peer);
      const u8* from = sends ? round.source(peer) : round.inbound(peer);
      copy_chunk<Direction>(rows, to + chunk * CHUNK, from + chunk * CHUNK, min(bytes - chunk * CHUNK, CHUNK));
    }
    chunk -= (bytes + CHUNK - 1) / CHUNK;
  }
}

// A mover makes one round's two copies: into the peers' slots, and out of its own.
template <class Rows>
struct Copier {
  static constexpr bool may_use_outboxes = true;
  const Round& round;
  const Rows rows;

  WARPRING_FN Copier(const Round& round, Rows rows) : round(round), rows(rows) {}
  WARPRING_FN void send() const { copy_pieces<IntoRing>(round, rows); }
  WARPRING_FN void receive() const { copy_pieces<OutOfRing>(round, rows); }
};

template <class Reduction, class Rows>
struct Reducer : Copier<Rows> {
  using Copier<Rows>::Copier, Copier<Rows>::round, Copier<Rows>::rows;

  WARPRING_FN void send() const {
    Reduction::is_general&& WARPRING_UNLIKELY(round.exchange.op == PRE_MUL_SUM) ? send_scaled() : Copier<Rows>::send();
  }

  WARPRING_FN void send_scaled() const {
    const Exchange& exchange = round.exchange;
    const double factor = factor_of(exchange);
    WARPRING_NO_UNROLL
    for (u32 turn = 0; turn < exchange.size; turn++) {
      const u32 peer = exchange.in_turn(turn), bytes = round.fills(peer) ? round.sends(peer) : 0;
      const auto load = [&](u32 at) {
        return rows.template load<IntoRing>(round.source(peer) + at, left_of(bytes, at));
      };
      // Each unit is loaded a turn ahead.
      auto next = load(threadIdx.x * UNIT);
      WARPRING_NO_UNROLL
      for (u32 at = threadIdx.x * UNIT; at < bytes; at += Team::size() * UNIT) {
        const auto loaded = next;
        next = load(at + Team::size() * UNIT);
        IntoRing::store((uint4*)(round.outbound(peer) + at), scaled(exchange.dtype, factor, loaded.unit()));
      }
    }
  }

  WARPRING_FN void receive() const {
    if (Reduction::is_general && !round.exchange.reduces) return Copier<Rows>::receive();
    for_size(round.exchange, [&](auto most) { receive_from<most.ranks>(); });
  }

  // A small group has registers for a second row.
  template <u32 N>
  WARPRING_FN void receive_from() const {
    constexpr u32 ROWS = N <= 4 ? 2 : 1;
    const Exchange& exchange = round.exchange;
    const u32 rank = exchange.rank, bytes = round.receives(rank), step = Team::size() * UNIT,
              own = threadIdx.x % WARP * UNIT;
    WARPRING_NO_UNROLL
    for (u32 first = threadIdx.x * UNIT; first - own < bytes; first += ROWS * step) {
      typename Rows::Loaded loaded[ROWS];
      uint4 units[ROWS][N] = {};
      WARPRING_UNROLL
      for (u32 row = 0, at = first; row < ROWS; row++, at += step) {
        loaded[row] = rows.template load<IntoRing>(round.source(rank) + at, left_of(bytes, at));
        each_of<N>(at < bytes ? exchange.all_peers : 0,
                   [&](u32 peer) { units[row][peer] = OutOfRing::load((const uint4*)(round.inbound(peer) + at)); });
      }
      WARPRING_UNROLL
      for (u32 row = 0, at = first; row < ROWS; row++, at += step) {
        if (at - own >= bytes) break;
        put(units[row], rank, Reduction::is_general ? contribution(exchange, loaded[row].unit()) : loaded[row].unit());
        rows.template store<OutOfRing>(round.target(rank) + at, left_of(bytes, at),
                                       Reduction::reduce(exchange, units[row]));
      }
    }
  }
};

// An unscaled sum of floats, in whole aligned units.
using PlainReducer = Reducer<FloatSum, AlignedRows>;
// Any exchange at all. Its slots hold the same bytes, so the ranks of a call need not choose alike.
template <class Memory>
using AnyMover = Reducer<AnyReduction, AnyRows<Memory>>;

// Two ranks' all-reduce, in whole aligned units. Its own values stay in registers while it waits.
template <class Reduction>
struct PairReducer {
  static constexpr bool may_use_outboxes = false;
  const Round& round;
  Batch<IntoRing> own;

  WARPRING_FN PairReducer(const Round& round, AlignedRows) : round(round), own(round.source(0), round.sends(0)) {
    WARPRING_UNROLL
    for (u32 k = 0; k < DEPTH; k++)
      if (Reduction::is_general) own.held[k] = contribution(round.exchange, own.held[k]);
  }

  WARPRING_FN void send() const { own.store(round.outbound(1 - round.exchange.rank)); }

  WARPRING_FN void receive() const {
    const Exchange& exchange = round.exchange;
    const u32 peer = 1 - exchange.rank;
    Batch<OutOfRing> other(round.slot_from(peer), own.count * UNIT);
    const auto combine = [&](auto fold) {
      WARPRING_UNROLL
      for (u32 k = 0; k < DEPTH && other.place(k) < other.count; k++) other.held[k] = fold(own.held[k], other.held[k]);
    };
    if constexpr (Reduction::is_general) {
      combine([&](uint4 ours, uint4 theirs) {
        uint4 units[2] = {theirs, theirs};
        put(units, exchange.rank, ours);
        return Reduction::reduce(exchange, units);
      });
    } else {
      for_short_float(exchange.dtype, [&](auto type) {
        // A sum of two has the same bits in either order, and the GPU has only one NaN.
        combine([&](uint4 ours, uint4 theirs) {
          Floats<decltype(type)> total(ours);
          total.add(theirs);
          total.scale(exchange.factor);
          return total.packed();
        });
      });
    }
    other.store(round.target(0));
  }
};

// So that a failed collective cannot pass for a result.
template <class Rows>
WARPRING_FN void spoil(const Round& round, Rows rows) {
  WARPRING_NO_UNROLL
  for (u32 peer = 0; peer < round.exchange.size; peer++) {
    WARPRING_NO_UNROLL
    for (u32 at = threadIdx.x * UNIT; at < round.receives(peer); at += Team::size() * UNIT) {
      const Place place = rows.find(round.target(peer) + at, round.receives(peer) - at);
      store_unit(place.at, place.bytes, spoiled_unit());
    }
  }
}

// Lanes that start together would all send, and then all receive, and so leave each direction of PCIe idle half of the
// time. A team has the turn only while it sends, which waits for no peer.
struct SendingTurn {
  static WARPRING_FN u32* word() {
    __shared__ u32 is_taken;
    return &is_taken;
  }

  static WARPRING_FN void open() {
    if (threadIdx.x == 0) *word() = 0;
    __syncthreads();
  }

  static WARPRING_FN void take() {
    while (threadIdx.x == 0 && atomicExch(word(), 1)) __nanosleep(100);
    Team::all(true);
  }

  // After the stamps, whose fence has waited for the stores.
  static WARPRING_FN void pass() {
    __syncwarp();
    if (threadIdx.x == 0) atomicExch(word(), 0);
  }
};

template <class Mover, class Rows = AlignedRows>
WARPRING_FN void move_pieces(const Exchange& exchange, Rows rows = {}) {
  follow_last_kernel(exchange.overlaps);
  if (exchange.steps & UNLESS_DIRECT && __ldcg(&exchange.state->is_direct)) return;
  if (exchange.steps & IN_TURNS) SendingTurn::open();
  const Lane lane(exchange);
  log_arrival(exchange);
  bool ok = lane.is_sound() && (threadIdx.x != 0 || lane.has_sound_inputs());
  u64 counts = lane.before.rounds;
  WARPRING_NO_UNROLL
  for (u64 piece = exchange.first_piece + exchange.lane(); piece < exchange.end_piece; piece += exchange.lanes) {
    const Round round(exchange, piece, counts, Mover::may_use_outboxes && exchange.outbox_stride);
    const Mover mover(round, rows);
    const bool has_peer = threadIdx.x < exchange.size && round.meets(threadIdx.x);
    if (exchange.steps & SEND) {
      if (exchange.steps & IN_TURNS) SendingTurn::take();
      if (ok) mover.send();
      ok = Team::all(ok);
      if (ok && has_peer) stamp(round, threadIdx.x);
      if (exchange.steps & IN_TURNS) SendingTurn::pass();
    }
    if (!(exchange.steps & RECEIVE)) return;
    ok = Team::all(ok && (!has_peer || await_stamp(round, threadIdx.x)));
    ok ? mover.receive() : spoil(round, rows);
    counts = round.counts;
  }
  if (threadIdx.x == 0) lane.count_call(), lane.end({counts, lane.before.low_latency}, ok);
}

}  // namespace warpring::detail
