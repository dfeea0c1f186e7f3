// Small and medium calls, as one round of packets. A medium all-reduce has two steps: each rank reduces its share, and
// sends the result to all the others through the second half of their slots.
#pragma once
#include "numbers.cuh"
#include "packets.cuh"

namespace warpring::detail {

WARPRING_FN u32 left_of(u64 length, u32 offset) { return u32(length) - min(u32(length), offset); }

// What a thread sends of one piece: a unit for each turn, or the first for all.
struct Outgoing {
  Units units;

  WARPRING_FN void load(const Exchange& exchange, u32 piece) {
    const u32 offset = Packets::offset_of(piece);
    WARPRING_UNROLL
    for (u32 turn = 0; turn + 1 < MOST_RANKS; turn++) {
      if (turn + 1 >= exchange.size) break;
      const PeerPart& part = exchange.peers[exchange.in_turn(turn)];
      if (const u32 left = left_of(part.sends, offset)) units[turn] = load_unit(part.source + offset, left);
      if (exchange.has_one_source) break;
    }
  }

  template <class Values>
  WARPRING_FN void post(const Packets& packets, u32 piece) const {
    const Exchange& exchange = packets.round.exchange;
    const u32 offset = Packets::offset_of(piece), place = Packets::place_of(piece);
    if (exchange.has_one_source) {
      if (offset < u32(exchange.peers[exchange.in_turn(0)].sends))
        packets.post_to_all(place, Values::contribution(exchange, units[0]));
      return;
    }
    WARPRING_UNROLL
    for (u32 turn = 0; turn + 1 < MOST_RANKS; turn++) {
      if (turn + 1 >= exchange.size) break;
      const u32 peer = exchange.in_turn(turn);
      if (offset < u32(exchange.peers[peer].sends)) packets.post(peer, place, Values::contribution(exchange, units[turn]));
    }
  }
};

template <class Values>
WARPRING_FN void reduce_packets(Packets& packets, u32 piece) {
  const Exchange& exchange = packets.round.exchange;
  const PeerPart& own = exchange.peers[exchange.rank];
  const u32 offset = Packets::offset_of(piece), place = Packets::place_of(piece), left = left_of(own.receives, offset);
  const uint4 loaded = left ? load_unit(own.source + offset, left) : uint4{};
  Units units = {};
  packets.collect(left ? packets.all_peers() : 0, place, units, piece == 0);
  if (!left || !packets.ok) return;
  place_own(exchange, units, Values::contribution(exchange, loaded));
  const uint4 result = Values::reduce(exchange, units);
  if (exchange.steps & GATHER) packets.post_to_all(place + exchange.piece_bytes / 2, result);
  store_unit(own.target + offset, left, result);
}

// Into the targets, from the peers. In the first step, also from this rank's own part.
template <bool is_first_step>
WARPRING_FN void copy_packets(Packets& packets, u32 piece) {
  const Exchange& exchange = packets.round.exchange;
  const PeerPart& own = exchange.peers[exchange.rank];
  const u32 offset = Packets::offset_of(piece), own_left = is_first_step ? left_of(own.receives, offset) : 0;
  const uint4 loaded = own_left ? load_unit(own.source + offset, own_left) : uint4{};
  u32 wanted = 0;
  packets.each_rank([&](u32 peer) { wanted |= u32(offset < u32(exchange.peers[peer].receives)) << peer; });
  wanted &= packets.all_peers();
  Units units = {};
  const u32 place = Packets::place_of(piece) + (is_first_step ? 0 : exchange.piece_bytes / 2);
  packets.collect(wanted, place, units, is_first_step && piece == 0);
  if (!packets.ok) return;
  if (own_left) store_unit(own.target + offset, own_left, loaded);
  packets.each_rank([&](u32 peer) {
    const PeerPart& part = exchange.peers[peer];
    if (wanted >> peer & 1) store_unit(part.target + offset, u32(part.receives) - offset, units[peer]);
  });
}

// So that a failed collective cannot pass for a result.
__device__ __noinline__ void spoil_packets(const Exchange& exchange) {
  WARPRING_NO_UNROLL
  for (u32 peer = 0; peer < exchange.size; peer++) {
    const PeerPart& part = exchange.peers[peer];
    WARPRING_NO_UNROLL
    for (u32 piece = 0, offset; (offset = Packets::offset_of(piece)) < part.receives; piece++)
      store_ragged(part.target + offset, part.receives - offset, unit_of(~0ull, ~0ull));
  }
}

template <class Values>
WARPRING_FN void move_packets(const Exchange& exchange) {
  const Lane lane(exchange);
  const u32 pieces = exchange.end_piece;
  Outgoing outgoing = {};
  outgoing.load(exchange, 0);
  Packets packets(lane);
  WARPRING_NO_UNROLL
  for (u32 piece = 0; packets.ok;) {
    outgoing.post<Values>(packets, piece);
    if (++piece == pieces) break;
    outgoing.load(exchange, piece);
  }
  WARPRING_NO_UNROLL
  for (u32 piece = 0; piece < pieces; piece++) {
    if constexpr (Values::reduces)
      reduce_packets<Values>(packets, piece);
    else
      copy_packets<true>(packets, piece);
  }
  if (Values::reduces && exchange.steps & GATHER) {
    WARPRING_NO_UNROLL
    for (u32 piece = 0; piece < pieces; piece++) copy_packets<false>(packets, piece);
  }
  const bool ok = Team::all(packets.ok);
  if (!WARPRING_LIKELY(ok)) spoil_packets(exchange);
  lane.end(packets.round.counts, ok);
}

}  // namespace warpring::detail
