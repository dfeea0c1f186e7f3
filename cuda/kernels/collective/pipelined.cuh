// Large calls, and all calls of ranks that take turns: the payload is stored, fenced and stamped, a piece at a time.
#pragma once
#include "lane.cuh"
#include "numbers.cuh"

namespace warpring::detail {

// What a warp has in flight.
constexpr u32 CHUNK_UNITS = 8, CHUNK = CHUNK_UNITS * WARP * UNIT;

struct WarpOfTeam {
  static WARPRING_FN u32 rank() { return threadIdx.x % WARP; }
  static WARPRING_FN u32 size() { return WARP; }
};

template <class Direction>
__device__ __noinline__ void copy_ragged(u8* to, const u8* from, u32 bytes) {
  copy_bytes<WarpOfTeam, Direction>(to, from, bytes);
}

template <class Direction>
WARPRING_FN void copy_chunk(u8* to, const u8* from, u32 bytes) {
  if (!WARPRING_LIKELY(((u64)to | (u64)from | bytes) % UNIT == 0)) return copy_ragged<Direction>(to, from, bytes);
  const auto place = [](u32 k) { return WarpOfTeam::rank() + k * WARP; };
  uint4 held[CHUNK_UNITS] = {};
  WARPRING_UNROLL
  for (u32 k = 0; k < CHUNK_UNITS; k++)
    if (place(k) < bytes / UNIT) held[k] = Direction::load((const uint4*)from + place(k));
  WARPRING_UNROLL
  for (u32 k = 0; k < CHUNK_UNITS; k++)
    if (place(k) < bytes / UNIT) Direction::store((uint4*)to + place(k), held[k]);
}

// The chunks of all ranks' pieces are dealt out to the team's warps, so every link is in use at once.
template <class Direction>
WARPRING_FN void copy_pieces(const Round& round) {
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
      if (to != from)
        copy_chunk<Direction>(to + chunk * CHUNK, from + chunk * CHUNK, min(bytes - chunk * CHUNK, CHUNK));
    }
    chunk -= (bytes + CHUNK - 1) / CHUNK;
  }
}

// A mover makes one round's two copies: into the peers' slots, and out of its own.
struct Copier {
  static constexpr bool may_use_outboxes = true;
  const Round& round;

  WARPRING_FN Copier(const Round& round) : round(round) {}
  WARPRING_FN void send() const { copy_pieces<IntoRing>(round); }
  WARPRING_FN void receive() const { copy_pieces<OutOfRing>(round); }
};

template <class Reduction>
struct Reducer : Copier {
  using Copier::Copier;

  WARPRING_FN void send() const {
    const Exchange& exchange = round.exchange;
    if (WARPRING_LIKELY(exchange.op != PRE_MUL_SUM)) return Copier::send();
    WARPRING_NO_UNROLL
    for (u32 turn = 0; turn < exchange.size; turn++) {
      const u32 peer = exchange.in_turn(turn), bytes = round.fills(peer) ? round.sends(peer) : 0;
      WARPRING_NO_UNROLL
      for (u32 at = threadIdx.x * UNIT; at < bytes; at += Team::size() * UNIT) {
        const uint4 unit = load_unit<IntoRing>(round.source(peer) + at, bytes - at);
        IntoRing::store((uint4*)(round.outbound(peer) + at), contribution(exchange, unit));
      }
    }
  }

  WARPRING_FN void receive() const {
    for_size(round.exchange, [&](auto most) { receive_from<most.ranks>(); });
  }

  template <u32 N>
  WARPRING_FN void receive_from() const {
    const Exchange& exchange = round.exchange;
    const u32 rank = exchange.rank, bytes = round.receives(rank);
    WARPRING_NO_UNROLL
    for (u32 at = threadIdx.x * UNIT; at < bytes; at += Team::size() * UNIT) {
      const uint4 loaded = load_unit<IntoRing>(round.source(rank) + at, bytes - at);
      uint4 units[N] = {};
      each_of<N>(exchange.all_peers,
                 [&](u32 peer) { units[peer] = OutOfRing::load((const uint4*)(round.inbound(peer) + at)); });
      put(units, rank, contribution(exchange, loaded));
      store_unit<OutOfRing>(round.target(rank) + at, bytes - at, Reduction::reduce(exchange, units));
    }
  }
};

// Two ranks' all-reduce, in whole aligned units. Its own values stay in registers while it waits.
struct PairReducer {
  static constexpr bool may_use_outboxes = false;
  const Round& round;
  const Batch<IntoRing> own;

  WARPRING_FN PairReducer(const Round& round) : round(round), own(round.source(0), round.sends(0)) {}

  WARPRING_FN void send() const { own.store(round.outbound(1 - round.exchange.rank)); }

  WARPRING_FN void receive() const {
    const Exchange& exchange = round.exchange;
    const u32 peer = 1 - exchange.rank;
    Batch<OutOfRing> other(round.slot_from(peer), own.count * UNIT);
    for_short_float(exchange.dtype, [&](auto type) {
      WARPRING_UNROLL
      for (u32 k = 0; k < DEPTH && other.place(k) < other.count; k++) {
        // A sum of two has the same bits in either order, and the GPU has only one NaN.
        Floats<decltype(type)> total(own.held[k]);
        total.add(other.held[k]);
        total.scale(exchange.factor);
        other.held[k] = total.packed();
      }
    });
    other.store(round.target(0));
  }
};

// So that a failed collective cannot pass for a result.
WARPRING_FN void spoil(const Round& round) {
  WARPRING_NO_UNROLL
  for (u32 peer = 0; peer < round.exchange.size; peer++) {
    WARPRING_NO_UNROLL
    for (u32 at = threadIdx.x; at < round.receives(peer); at += Team::size()) round.target(peer)[at] = 0xff;
  }
}

template <class Mover>
WARPRING_FN void move_pieces(const Exchange& exchange) {
  follow_last_kernel(exchange.overlaps);
  if (exchange.steps & UNLESS_DIRECT && __ldcg(&exchange.state->is_direct)) return;
  const Lane lane(exchange);
  bool ok = lane.is_sound() && (threadIdx.x != 0 || lane.has_sound_inputs());
  u64 counts = lane.before.rounds;
  WARPRING_NO_UNROLL
  for (u64 piece = exchange.first_piece + Team::index(); piece < exchange.end_piece; piece += Team::count()) {
    const Round round(exchange, piece, counts, Mover::may_use_outboxes && exchange.outbox_stride);
    const Mover mover(round);
    const bool has_peer = threadIdx.x < exchange.size && round.meets(threadIdx.x);
    if (exchange.steps & SEND) {
      if (ok) mover.send();
      ok = Team::all(ok);
      if (ok && has_peer) stamp(round, threadIdx.x);
    }
    if (!(exchange.steps & RECEIVE)) return;
    ok = Team::all(ok && (!has_peer || await_stamp(round, threadIdx.x)));
    ok ? mover.receive() : spoil(round);
    counts = round.counts;
  }
  if (threadIdx.x == 0) lane.count_call(), lane.end({counts, lane.before.low_latency}, ok);
}

}  // namespace warpring::detail
