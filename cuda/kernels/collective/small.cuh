// Small and medium calls, as one round of packets. A medium all-reduce has two steps: each rank reduces its share, and
// sends the result to all the others through the second half of their slots.
#pragma once
#include "numbers.cuh"
#include "packets.cuh"

namespace warpring::detail {

WARPRING_FN u32 left_of(u64 length, u32 offset) { return u32(length) - min(u32(length), offset); }

template <class Values>
__device__ __noinline__ uint4 contribute_ragged(const Exchange& exchange, const u8* from, u32 bytes) {
  return Values::contribution(exchange, load_unit(from, bytes));
}

// What a thread sends of one piece: a unit for each turn, or the first for all.
template <class Values>
struct Outgoing {
  const Exchange& exchange;
  Units units;

  // Otherwise each unit is loaded as it is posted.
  WARPRING_FN bool is_plain() const { return !exchange.is_ragged && exchange.op != PRE_MUL_SUM; }

  WARPRING_FN Outgoing(const Exchange& exchange, u32 piece) : exchange(exchange), units{} {
    const u32 offset = Packets::offset_of(piece);
    WARPRING_UNROLL
    for (u32 turn = 0; turn + 1 < MOST_RANKS; turn++) {
      if (turn + 1 >= exchange.size || !is_plain()) break;
      const PeerPart& part = exchange.peers[exchange.in_turn(turn)];
      if (offset < u32(part.sends)) units[turn] = __ldcg((const uint4*)(part.source + offset));
      if (exchange.has_one_source) break;
    }
  }

  WARPRING_FN void post(const Packets& packets, u32 piece) const {
    const u32 offset = Packets::offset_of(piece);
    const Place place = packets.place_of(piece);
    if (!WARPRING_LIKELY(is_plain())) {
      uint4 unit = {};
      WARPRING_NO_UNROLL
      for (u32 turn = 0; turn + 1 < exchange.size; turn++) {
        const PeerPart& part = exchange.peers[exchange.in_turn(turn)];
        const u32 left = left_of(part.sends, offset);
        if (left && (turn == 0 || !exchange.has_one_source)) unit = contribute_ragged<Values>(exchange, part.source + offset, left);
        if (left) packets.post(exchange.in_turn(turn), place, unit);
      }
    } else if (exchange.has_one_source) {
      if (offset < u32(exchange.peers[0].sends)) packets.post_to_all(place, units[0]);
    } else {
      WARPRING_UNROLL
      for (u32 turn = 0; turn + 1 < MOST_RANKS; turn++) {
        if (turn + 1 >= exchange.size) break;
        const u32 peer = exchange.in_turn(turn);
        if (offset < u32(exchange.peers[peer].sends)) packets.post(peer, place, units[turn]);
      }
    }
  }
};

template <class Values>
WARPRING_FN void reduce_packets(Packets& packets, u32 piece) {
  const Exchange& exchange = packets.exchange;
  const PeerPart& own = exchange.peers[exchange.rank];
  const u32 offset = Packets::offset_of(piece), left = left_of(own.receives, offset);
  const uint4 loaded = left ? load_unit(own.source + offset, left) : uint4{};
  Units units;
  packets.collect(left ? packets.all_peers() : 0, packets.place_of(piece), units, piece == 0);
  if (!left || !packets.ok) return;
  const uint4 result = Values::reduce(exchange, units, Values::contribution(exchange, loaded));
  if (exchange.steps & GATHER) packets.post_to_all(packets.place_of(piece, true), result);
  store_unit(own.target + offset, left, result);
}

__device__ __noinline__ void store_ragged_parts(const Exchange& exchange, u32 wanted, u32 offset, const uint4* units) {
  WARPRING_NO_UNROLL
  for (u32 peer = 0; peer < exchange.size; peer++) {
    const PeerPart& part = exchange.peers[peer];
    if (wanted >> peer & 1) store_unit(part.target + offset, u32(part.receives) - offset, units[peer]);
  }
}

// Into the targets, from the peers. In the first step, also from this rank's own part.
template <bool is_first_step>
WARPRING_FN void copy_packets(Packets& packets, u32 piece) {
  const Exchange& exchange = packets.exchange;
  const PeerPart& own = exchange.peers[exchange.rank];
  const u32 offset = Packets::offset_of(piece);
  const u32 own_left = is_first_step && own.source != own.target ? left_of(own.receives, offset) : 0;
  const uint4 loaded = own_left ? load_unit(own.source + offset, own_left) : uint4{};
  u32 wanted = 0;
  each_rank(exchange, [&](u32 peer) { wanted |= u32(offset < u32(exchange.peers[peer].receives)) << peer; });
  wanted &= packets.all_peers();
  Units units;
  packets.collect(wanted, packets.place_of(piece, !is_first_step), units, is_first_step && piece == 0);
  if (!packets.ok) return;
  if (WARPRING_LIKELY(!exchange.is_ragged)) {
    each_rank(exchange, [&](u32 peer) {
      if (wanted >> peer & 1) __stcg((uint4*)(exchange.peers[peer].target + offset), units[peer]);
    });
  } else {
    store_ragged_parts(exchange, wanted, offset, UnitsInMemory(exchange, units).units);
  }
  if (own_left) store_unit(own.target + offset, own_left, loaded);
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
  // Loaded while the lane's state is on its way.
  const Outgoing<Values> first(exchange, 0);
  Packets packets(lane);
  if (packets.ok) {
    first.post(packets, 0);
    WARPRING_NO_UNROLL
    for (u32 piece = 1; piece < pieces; piece++) Outgoing<Values>(exchange, piece).post(packets, piece);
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
  packets.end([&] { spoil_packets(exchange); });
}

}  // namespace warpring::detail
