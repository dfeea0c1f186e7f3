// A round with no fence: the receiver polls the payload itself. src/group/model.rs checks it with loom.
// An empty word of a slot is zero, and whoever reads a word empties it. A value travels xored with `KEY`, so only `KEY`
// itself looks empty. For that one the sender also sets the word's escape byte, which a receiver tries once it has waited.
// A lane has one such round in a kernel. So a kernel's end lies between the emptying and the next stamp, and another
// between reading that stamp and filling the slot again.
#pragma once
#include "lane.cuh"
#include "units.cuh"

namespace warpring::detail {

// Any value would do that data seldom has. tests/gpu/mixed_calls.rs sends it.
constexpr u64 KEY = 0xfff7a5c3ffd96e1bull;

// A slot's escape bytes follow its packets.
WARPRING_FN volatile u8* escapes_of(const Exchange& exchange, u8* slot, u32 place) {
  return slot + exchange.piece_bytes + place / 8;
}

__device__ __noinline__ void escape(volatile u8* escapes, Pair words) {
  if (!words.first) escapes[0] = 1;
  if (!words.second) escapes[1] = 1;
}

// Until both words of each missing packet have come, or are escaped.
__device__ __noinline__ bool await_packets(const Exchange& exchange, u64 counts_before, u32 missing, u32 place) {
  const Round round(exchange, counts_before);
  WARPRING_NO_UNROLL
  for (; missing; missing &= missing - 1) {
    const u32 peer = lowest_bit(missing);
    u8* slot = round.slot_in(exchange.peers[peer].inbound, peer);
    volatile u8* escapes = escapes_of(exchange, slot, place);
    const Status status = wait_for_peer(exchange, peer, [&] {
      const Pair words = load_pair_relaxed((u64*)(slot + place));
      return (words.first || escapes[0]) && (words.second || escapes[1]);
    });
    if (status != Status::Ok) return fail_group(exchange, status, peer, 0), false;
    escapes[0] = 0;
    escapes[1] = 0;
  }
  return true;
}

// One thread's part in a round of packets. It keeps to the same places of its lane's slots in every step.
struct Packets {
  const Lane& lane;
  const Round round;
  bool ok;

  // It sends the stamps, which here only compare the calls and free the slots.
  WARPRING_FN Packets(const Lane& lane)
      : lane(lane), round(lane.exchange, lane.counts), ok(__all_sync(WHOLE_WARP, lane.may_start())) {
    if (!ok || !has_peer()) return;
    const u32 peer = threadIdx.x;
    const Pair words = stamp_for(round, peer);
    store_pair_relaxed(Round::stamp_in(round.exchange.peers[peer].outbound, round.count(peer)), words.first, words.second);
  }

  // Where this thread's unit of a piece lies, in the message and in the slot.
  static WARPRING_FN u32 offset_of(u32 piece) { return ((piece * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x) * UNIT; }
  static WARPRING_FN u32 place_of(u32 piece) { return (piece * blockDim.x + threadIdx.x) * UNIT; }

  WARPRING_FN bool has_peer() const { return threadIdx.x < round.exchange.size && threadIdx.x != round.exchange.rank; }
  WARPRING_FN u32 all_peers() const { return (1 << round.exchange.size) - 1 - (1 << round.exchange.rank); }

  WARPRING_FN void post(u32 peer, u32 place, uint4 unit) const {
    u8* slot = round.slot_in(round.exchange.peers[peer].outbound, peer);
    const Pair words = {words_of(unit).first ^ KEY, words_of(unit).second ^ KEY};
    store_pair_relaxed((u64*)(slot + place), words.first, words.second);
    if (!WARPRING_LIKELY(words.first && words.second)) escape(escapes_of(round.exchange, slot, place), words);
  }

  WARPRING_FN void post_to_all(u32 place, uint4 unit) const {
    WARPRING_NO_UNROLL
    for (u32 turn = 0; turn + 1 < round.exchange.size; turn++) post(round.exchange.in_turn(turn), place, unit);
  }

  // Takes a unit from each rank that has a bit in `wanted`. The whole block makes the first call, which also waits for
  // the stamps: nothing is used before the calls have been compared.
  WARPRING_FN void collect(u32 wanted, u32 place, Units& units, bool is_first) {
    constexpr u32 QUICK_POLLS = 32;
    const Exchange& exchange = round.exchange;
    const auto packet = [&](u32 peer) { return (u64*)(round.slot_in(exchange.peers[peer].inbound, peer) + place); };
    Pair words[MOST_RANKS] = {};
    u32 missing = ok ? wanted : 0;
    const auto look = [&] {
      each_rank([&](u32 peer) {
        if (missing >> peer & 1) words[peer] = load_pair_relaxed(packet(peer));
      });
      each_rank([&](u32 peer) { missing &= ~(u32(words[peer].first && words[peer].second) << peer); });
    };
    if (is_first) {
      const u32 peer = threadIdx.x;
      const bool compares = ok && has_peer();
      Pair stamp = {~0ull, ~0ull};
      WARPRING_NO_UNROLL
      for (u32 polls = 0; missing && polls < QUICK_POLLS; polls++) {
        if (compares) stamp = load_pair_relaxed(Round::stamp_in(exchange.peers[peer].inbound, round.count(peer)));
        look();
      }
      if (compares) ok = is_stamped(stamp, round.count(peer)) ? calls_agree(exchange, peer, stamp) : await_stamp(round, peer);
      ok = Team::all(ok);
    }
    WARPRING_NO_UNROLL
    for (u32 polls = 0; ok && missing && polls <= QUICK_POLLS; polls++) {
      if (polls == QUICK_POLLS) ok = await_packets(exchange, lane.counts, missing, place);
      look();
    }
    each_rank([&](u32 peer) {
      if (wanted >> peer & 1) store_pair_relaxed(packet(peer), 0, 0);
      units[peer] = unit_of(words[peer].first ^ KEY, words[peer].second ^ KEY);
    });
  }

  template <class Work>
  WARPRING_FN void each_rank(Work work) const {
    WARPRING_UNROLL
    for (u32 rank = 0; rank < MOST_RANKS; rank++) {
      if (rank >= 2 && rank % 2 == 0 && rank >= round.exchange.size) break;
      work(rank);
    }
  }
};

}  // namespace warpring::detail
