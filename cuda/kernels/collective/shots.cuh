// Small and medium calls, as one low-latency round. A medium all-reduce has two steps: each rank reduces its share, and
// sends the result to all the others through the second half of their slots.
#pragma once
#include "listed.cuh"
#include "numbers.cuh"
#include "low_latency.cuh"

namespace warpring::detail {

// Every part is whole aligned units, and travels as it is. `bytes` are left in the part from there on.
struct Plain : FloatSum {
  static WARPRING_FN uint4 load(const Exchange&, const u8* from, u32) { return __ldcg((const uint4*)from); }
  static WARPRING_FN void store(u8* to, u32, uint4 unit) { __stcg((uint4*)to, unit); }
};

__device__ __noinline__ uint4 load_contribution(const Exchange& exchange, const u8* from, u32 bytes) {
  return contribution(exchange, load_unit(from, bytes));
}

// Any other call. Its words are the same, so the ranks of a call need not choose alike.
template <class Memory>
struct General : AnyReduction {
  Memory memory;

  WARPRING_FN uint4 load(const Exchange& exchange, const u8* from, u32 bytes) const {
    const Place place = memory.find(from, bytes);
    return load_contribution(exchange, place.at, place.bytes);
  }

  WARPRING_FN void store(u8* to, u32 bytes, uint4 unit) const {
    const Place place = memory.find(to, bytes);
    store_unit(place.at, place.bytes, unit);
  }
};

template <u32 N, class Way>
struct ShotMover : LowLatency<N> {
  using LowLatency<N>::exchange, LowLatency<N>::ok, LowLatency<N>::offset_of, LowLatency<N>::place_of;
  const PeerPart own_part;
  const u32 own_bytes;
  const Way way;

  WARPRING_FN ShotMover(const Exchange& exchange, Way way)
      : LowLatency<N>(exchange),
        own_part(exchange.peers[exchange.rank]),
        own_bytes(exchange.reduces || own_part.source != own_part.target ? own_part.receives : 0),
        way(way) {}

  WARPRING_FN uint4 load(const PeerPart& part, u32 offset) const {
    return way.load(exchange, part.source + offset, u32(part.sends) - offset);
  }

  WARPRING_FN void store(const PeerPart& part, u32 offset, uint4 unit) const {
    way.store(part.target + offset, u32(part.receives) - offset, unit);
  }

  WARPRING_FN u32 peers_that_reach(u32 offset, u64 PeerPart::* length) const {
    u32 ranks = 0;
    each_of<N>(~0u, [&](u32 peer) { ranks |= u32(offset < u32(exchange.peers[peer].*length)) << peer; });
    return ranks & exchange.all_peers;
  }

  // The first piece is on its way while the lane's state is loaded.
  template <class Load, class Post>
  WARPRING_FN void send(Load load, Post post) {
    load(0);
    this->start();
    if (!ok) return;
    WARPRING_NO_UNROLL
    for (u32 piece = 0; post(piece), ++piece < u32(exchange.end_piece);) load(piece);
  }

  WARPRING_FN void send_one_source() {
    const auto has = [&](u32 piece) { return offset_of(piece) < u32(exchange.peers[0].sends); };
    uint4 unit = {};
    send(
        [&](u32 piece) {
          if (has(piece)) unit = load(exchange.peers[0], offset_of(piece));
        },
        [&](u32 piece) {
          if (has(piece)) this->post_to_all(place_of(piece), unit);
        });
  }

  WARPRING_FN void send_parts() {
    uint4 units[N] = {};
    u32 peers = 0;
    const auto load_parts = [&](u32 piece) {
      peers = peers_that_reach(offset_of(piece), &PeerPart::sends);
      each_of<N>(peers, [&](u32 peer) { units[peer] = load(exchange.peers[peer], offset_of(piece)); });
    };
    send(load_parts, [&](u32 piece) { this->post(peers, place_of(piece), [&](u32 peer) { return units[peer]; }); });
  }

  // This rank's own unit, if it is reduced or has to move.
  WARPRING_FN bool uses_own(u32 piece) const { return offset_of(piece) < own_bytes; }
  WARPRING_FN uint4 load_own(u32 piece) const { return uses_own(piece) ? load(own_part, offset_of(piece)) : uint4{}; }

  // Each own unit is loaded a piece ahead.
  template <class Work>
  WARPRING_FN void each_piece(uint4 own, Work work) {
    WARPRING_NO_UNROLL
    for (u32 piece = 0; ok;) {
      const uint4 next = load_own(piece + 1);
      work(piece, own);
      if (WARPRING_LIKELY(++piece == u32(exchange.end_piece))) break;
      own = next;
    }
  }

  WARPRING_FN void reduce(u32 piece, uint4 own) {
    if (!uses_own(piece)) return;
    uint4 units[N];
    this->collect(exchange.all_peers, place_of(piece), own, units);
    const uint4 result = Way::reduce(exchange, units);
    store(own_part, offset_of(piece), result);
    if (WARPRING_UNLIKELY(exchange.steps & GATHER) && ok)
      this->post_to_all(place_of(piece) + exchange.piece_bytes, result);
  }

  WARPRING_FN void receive(u32 piece, u32 place) {
    const u32 offset = offset_of(piece), peers = peers_that_reach(offset, &PeerPart::receives);
    uint4 units[N];
    this->collect(peers, place, {}, units);
    each_of<N>(peers, [&](u32 peer) { store(exchange.peers[peer], offset, units[peer]); });
  }

  // So that a failed collective cannot pass for a result.
  WARPRING_FN void spoil() const {
    WARPRING_NO_UNROLL
    for (u32 rank = 0; rank < exchange.size; rank++) {
      WARPRING_NO_UNROLL
      for (u32 piece = 0; offset_of(piece) < exchange.peers[rank].receives; piece++)
        store(exchange.peers[rank], offset_of(piece), spoiled_unit());
    }
  }

  WARPRING_FN void move() {
    follow_last_kernel(exchange.overlaps);
    const uint4 first = load_own(0);
    WARPRING_LIKELY(exchange.has_one_source) ? send_one_source() : send_parts();
    if (WARPRING_LIKELY(exchange.reduces)) each_piece(first, [&](u32 piece, uint4 own) { reduce(piece, own); });
    if (!exchange.reduces) {
      each_piece(first, [&](u32 piece, uint4 own) {
        if (uses_own(piece)) store(own_part, offset_of(piece), own);
        receive(piece, place_of(piece));
      });
    } else if (WARPRING_UNLIKELY(exchange.steps & GATHER)) {
      WARPRING_NO_UNROLL
      for (u32 piece = 0; piece < u32(exchange.end_piece) && ok; piece++)
        receive(piece, place_of(piece) + exchange.piece_bytes);
    }
    if (!WARPRING_LIKELY(all_agree(exchange, ok))) spoil();
  }
};

template <u32 N, class Way>
WARPRING_FN void move_in_shots(const Exchange& exchange, Way way = {}) {
  WARPRING_LIKELY(is_mover(exchange)) ? ShotMover<N, Way>(exchange, way).move() : keep_books(exchange);
}

}  // namespace warpring::detail
