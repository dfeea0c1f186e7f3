// A round with no fence: the receiver polls the payload itself. src/group/model/ checks it with loom.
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

// A place in one of a lane's slots, from the start of any section. A slot's escape bytes follow its packets.
struct Place {
  u32 packet, escapes;
};

// Ends when the stamp has come, if this thread `compares`, and each word from the `wanted` ranks has come or is escaped.
__device__ __noinline__ bool await_packets(const Exchange& exchange, u64 rounds, bool compares, u32 wanted, Place place) {
  if (compares && !await_stamp(Round(exchange, rounds), threadIdx.x)) return false;
  WARPRING_NO_UNROLL
  for (; wanted; wanted &= wanted - 1) {
    const u32 peer = lowest_bit(wanted);
    u8* section = exchange.peers[peer].inbound;
    volatile u8* escapes = section + place.escapes;
    const Status status = wait_for_peer(exchange, peer, [&] {
      const Pair words = load_pair_relaxed((u64*)(section + place.packet));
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
  const Exchange& exchange;
  const Lane& lane;
  bool ok;

  // It sends the stamps, which here only compare the calls and free the slots.
  WARPRING_FN Packets(const Lane& lane) : exchange(lane.exchange), lane(lane), ok(__all_sync(WHOLE_WARP, lane.may_start())) {
    if (!ok || !has_peer()) return;
    const u32 peer = threadIdx.x;
    const Pair words = stamp_for(round(), peer);
    store_pair_relaxed(Round::stamp_in(exchange.peers[peer].outbound, round().count(peer)), words.first, words.second);
  }

  // Where this thread's unit of a piece lies in the message.
  static WARPRING_FN u32 offset_of(u32 piece) { return ((piece * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x) * UNIT; }

  // A second step has the second half of the slot.
  WARPRING_FN Place place_of(u32 piece, bool is_second_step = false) const {
    const u32 slot = exchange.data_at + (2 * blockIdx.x + u32(lane.before.packets) % 2) * exchange.slot_stride;
    const u32 at = (piece * blockDim.x + threadIdx.x) * UNIT + (is_second_step ? exchange.piece_bytes / 2 : 0);
    return {slot + at, slot + exchange.piece_bytes + at / 8};
  }

  WARPRING_FN Round round() const { return Round(exchange, lane.before.rounds); }
  WARPRING_FN bool has_peer() const { return threadIdx.x < exchange.size && threadIdx.x != exchange.rank; }
  WARPRING_FN u32 all_peers() const { return (1 << exchange.size) - 1 - (1 << exchange.rank); }

  WARPRING_FN void post(u32 peer, Place place, uint4 unit) const {
    u8* section = exchange.peers[peer].outbound;
    const Pair words = {words_of(unit).first ^ KEY, words_of(unit).second ^ KEY};
    store_pair_relaxed((u64*)(section + place.packet), words.first, words.second);
    if (WARPRING_LIKELY(words.first && words.second)) return;
    volatile u8* escapes = section + place.escapes;
    if (!words.first) escapes[0] = 1;
    if (!words.second) escapes[1] = 1;
  }

  WARPRING_FN void post_to_all(Place place, uint4 unit) const {
    WARPRING_NO_UNROLL
    for (u32 turn = 0; turn + 1 < exchange.size; turn++) post(exchange.in_turn(turn), place, unit);
  }

  // Takes a unit from each rank that has a bit in `wanted`. The whole block makes the first call, which also waits for
  // the stamps: nothing is used before the calls have been compared.
  WARPRING_FN void collect(u32 wanted, Place place, Units& units, bool is_first) {
    constexpr u32 QUICK_POLLS = 128;
    const auto packet = [&](u32 peer) { return (u64*)(exchange.peers[peer].inbound + place.packet); };
    bool compares = is_first && has_peer();
    Pair words[MOST_RANKS];
    // Each poll loads everything again, so that no registers are kept over the long wait.
    WARPRING_NO_UNROLL
    for (u32 polls = 0;; polls++) {
      WARPRING_UNROLL
      for (u32 peer = 0; peer < MOST_RANKS; peer++) words[peer] = {KEY, KEY};
      each_rank(exchange, [&](u32 peer) {
        if (wanted >> peer & 1) words[peer] = load_pair_relaxed(packet(peer));
      });
      if (compares) compares = !is_agreed(threadIdx.x);
      bool has_all = !compares;
      each_rank(exchange, [&](u32 peer) { has_all &= words[peer].first != 0 & words[peer].second != 0; });
      if (has_all || !ok || polls > QUICK_POLLS) break;
      if (polls == QUICK_POLLS) ok = await_packets(exchange, lane.before.rounds, compares, wanted, place);
    }
    if (is_first) ok = __syncthreads_and(ok);
    each_rank(exchange, [&](u32 peer) {
      if (wanted >> peer & 1) store_pair_relaxed(packet(peer), 0, 0);
    });
    WARPRING_UNROLL
    for (u32 peer = 0; peer < MOST_RANKS; peer++) units[peer] = unit_of(words[peer].first ^ KEY, words[peer].second ^ KEY);
  }

  WARPRING_FN bool is_agreed(u32 peer) const {
    const u32 count = round().count(peer);
    const Pair stamp = load_pair_relaxed(Round::stamp_in(exchange.peers[peer].inbound, count));
    return is_stamped(stamp, count) && call_in(stamp) == exchange.peers[peer].expected;
  }

  // The whole block calls it.
  template <class Spoil>
  WARPRING_FN void end(Spoil spoil) const {
    const bool is_sound = __syncthreads_and(ok);
    if (!WARPRING_LIKELY(is_sound)) spoil();
    lane.end({round().counts, lane.before.packets + 1}, is_sound);
  }
};

}  // namespace warpring::detail
