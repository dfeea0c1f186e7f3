// A round with no fence: the receiver polls the payload itself. src/group/engine/model/ checks it with loom.
// An empty word of a slot is zero, and whoever reads a word empties it. A value travels xored with `KEY`, so only `KEY`
// itself looks empty. For that one the sender also sets the word's escape byte, which a receiver tries once it has
// waited. A lane has one such round in a kernel. So a kernel's end lies between the emptying and the next stamp, and
// another between reading that stamp and filling the slot again.
#pragma once
#include "lane.cuh"
#include "units.cuh"

namespace warpring::detail {

// Any value would do that data seldom has. tests/gpu/mixed_calls.rs sends it.
constexpr u64 KEY = 0xfff7a5c3ffd96e1bull;

// A column has a unit for each thread of a warp, and then their escape bytes.
WARPRING_FN volatile u8* escapes_of(u8* words_at) { return words_at + WARP * UNIT - threadIdx.x % WARP * (UNIT - 2); }

// Ends when each word from the `wanted` ranks has come or is escaped.
__device__ __noinline__ bool await_words(const Exchange& exchange, u32 wanted, u32 place) {
  WARPRING_NO_UNROLL
  for (; wanted; wanted &= wanted - 1) {
    const u32 peer = lowest_bit(wanted);
    u8* words_at = exchange.inbound(peer) + place;
    volatile u8* escapes = escapes_of(words_at);
    const Status status = wait_for_peer(exchange, peer, [&] {
      const Pair words = load_pair_relaxed((u64*)words_at);
      return (words.first || escapes[0]) && (words.second || escapes[1]);
    });
    if (status != Status::Ok) return fail_group(exchange, status, peer, 0), false;
    escapes[0] = 0;
    escapes[1] = 0;
  }
  return true;
}

// These keep a poll to one trip to memory. With `if` and `&&`, the compiler has some loads wait for earlier ones.
WARPRING_FN u32 zero_if_empty(u32 least, u64 word) {
  asm("min.u32 %0, %0, %1;" : "+r"(least) : "r"(u32(word) | u32(word >> 32)));
  return least;
}

WARPRING_FN void load_pair_if(u32 is_wanted, const u8* from, Pair& words) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2]; }"
               : "+l"(words.first), "+l"(words.second)
               : "l"(__cvta_generic_to_global(from)), "r"(is_wanted)
               : "memory");
}

WARPRING_FN void store_pair_if(u32 is_wanted, u8* to, Pair words) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.relaxed.sys.global.v2.u64 [%2], {%0, %1}; }" ::"l"(words.first),
      "l"(words.second), "l"(__cvta_generic_to_global(to)), "r"(is_wanted)
      : "memory");
}

WARPRING_FN Pair encoded(uint4 unit) { return {words_of(unit).first ^ KEY, words_of(unit).second ^ KEY}; }

// `words` has two bits for each rank.
__device__ __noinline__ void post_escapes(const Exchange& exchange, u32 peers, u32 words, u32 place) {
  WARPRING_NO_UNROLL
  for (u32 word = 0; word < 2 * MOST_RANKS; word++)
    if (words >> word & peers >> word / 2 & 1) escapes_of(exchange.peers[word / 2].outbound + place)[word % 2] = 1;
}

// Before a wait starts to keep its deadline.
constexpr u32 QUICK_POLLS = 128;

// A mover's part in a low-latency round, in a group of up to N ranks. It keeps to the same places in every step.
// Warps are dealt to the lanes in turn, so a unit's lane and place do not depend on how many movers a rank has.
template <u32 N>
struct LowLatency {
  const Exchange& exchange;
  u32 first_offset, first_place;
  bool ok;

  WARPRING_FN LowLatency(const Exchange& exchange) : exchange(exchange) {
    const u32 warp = threadIdx.x / WARP, in_warp = threadIdx.x % WARP * UNIT;
    first_offset = (warp * exchange.lanes + exchange.block()) * WARP * UNIT + in_warp;
    first_place =
        exchange.low_latency_at + warp * exchange.slot_stride + 2 * exchange.block() * exchange.row_bytes + in_warp;
  }

  // Comes before any post. Loads that come before it are on their way meanwhile.
  WARPRING_FN void start() {
    const u32 failed = __ldcg((const u32*)&exchange.state->failed);
    first_place += __ldcg((const u32*)&exchange.state->lanes[exchange.block()].low_latency) % 2 * exchange.row_bytes;
    ok = !failed;
  }

  // Where this thread's unit of a piece lies in the message, and where in a column.
  WARPRING_FN u32 offset_of(u32 piece) const { return first_offset + piece * exchange.movers * exchange.lanes * UNIT; }
  WARPRING_FN u32 place_of(u32 piece) const {
    return first_place + piece * (exchange.movers / WARP) * exchange.slot_stride;
  }

  // Sends `unit_for(peer)` to each rank that has a bit in `peers`.
  template <class Source>
  WARPRING_FN void post(u32 peers, u32 place, Source unit_for) const {
    u32 escaped = 0;
    each_of<N>(~0u, [&](u32 peer) {
      store_pair_if(peers & 1 << peer, exchange.peers[peer].outbound + place, encoded(unit_for(peer)));
    });
    each_of<N>(~0u, [&](u32 peer) {
      const Pair words = encoded(unit_for(peer));
      escaped |= ((words.first ? 0 : 1) | (words.second ? 0 : 2)) << 2 * peer;
    });
    if (WARPRING_UNLIKELY(escaped)) post_escapes(exchange, peers, escaped, place);
  }

  WARPRING_FN void post_to_all(u32 place, uint4 unit) const {
    post(exchange.all_peers, place, [&](u32) { return unit; });
  }

  // Takes a unit from each rank that has a bit in `wanted`. The others get `own`.
  WARPRING_FN void collect(u32 wanted, u32 place, uint4 own, uint4 (&units)[N]) {
    u8* row = exchange.inbox + place;
    Pair words[N];
    each_of<N>(~0u, [&](u32 peer) { words[peer] = encoded(own); });
    WARPRING_NO_UNROLL
    for (u32 polls = 0;; polls++) {
      u32 least = ~0u;
      each_of<N>(~0u, [&](u32 peer) { load_pair_if(wanted & 1 << peer, row + peer * COLUMN, words[peer]); });
      each_of<N>(~0u,
                 [&](u32 peer) { least = zero_if_empty(zero_if_empty(least, words[peer].first), words[peer].second); });
      if (WARPRING_LIKELY(least != 0 | polls > QUICK_POLLS)) break;
      if (!WARPRING_LIKELY(polls < QUICK_POLLS)) ok &= await_words(exchange, wanted, place);
    }
    each_of<N>(~0u, [&](u32 peer) { store_pair_if(wanted & 1 << peer, row + peer * COLUMN, {}); });
    each_of<N>(~0u, [&](u32 peer) { units[peer] = unit_of(words[peer].first ^ KEY, words[peer].second ^ KEY); });
  }
};

// A barrier of the movers and the warp that keeps the stamps, which reach it in different places.
WARPRING_FN bool all_agree(const Exchange& exchange, bool ok) { return Team::all_at(0, ok, exchange.movers + WARP); }

WARPRING_FN bool is_mover(const Exchange& exchange) { return threadIdx.x < exchange.movers; }

// A call with no salt passes none, which saves its kernel a register.
template <class... Salt>
__device__ __noinline__ bool await_late_stamp(const Exchange& exchange, u64 rounds, u32 peer, Salt... salt) {
  return await_stamp(Round(exchange, rounds), peer, salt...);
}

// The stamps compare the calls and free the slots.
// It meets the movers at one barrier, after which they spoil their results unless all went well.
WARPRING_FN void keep_stamps(const Exchange& exchange, const u32* salt_at) {
  // `await_stamp` goes on with them, and times the wait.
  constexpr u32 FIRST_POLLS = 16;
  const u32 peer = threadIdx.x % WARP;
  const PeerPart& part = exchange.peers[peer % MOST_RANKS];
  follow_last_kernel(exchange.overlaps);
  const Lane lane(exchange);
  u8* outbound = part.outbound;
  const u32 salt = salt_at ? __ldcg(salt_at) : 0;
  u64 call = part.call, expected = part.expected;
  // Each thread reads another line of the parameters. That is slow, so it is done while the lane's state is on its way.
  asm volatile("" : "+l"(outbound), "+l"(call), "+l"(expected));
  const Round round(exchange, lane.before.rounds);
  bool ok = __all_sync(WHOLE_WARP, lane.has_sound_inputs() && lane.is_sound());
  if (ok && exchange.all_peers >> peer & 1) {
    const u32 count = round.count(peer);
    const Pair own = stamp_of(call ^ salt, count), awaited = stamp_of(expected ^ salt, count);
    store_pair_relaxed(round.stamp_in(outbound, count), own.first, own.second);
    WARPRING_NO_UNROLL
    for (u32 polls = 0;; polls++) {
      const Pair seen = load_pair_relaxed(round.stamp_in(exchange.inbound(peer), count));
      if (WARPRING_LIKELY(seen.first == awaited.first & seen.second == awaited.second)) break;
      if (WARPRING_LIKELY(polls < FIRST_POLLS)) continue;
      ok = salt_at ? await_late_stamp(exchange, lane.before.rounds, peer, salt)
                   : await_late_stamp(exchange, lane.before.rounds, peer);
      break;
    }
  }
  // By a thread that has no peer to wait for.
  if (peer == WARP - 1) lane.count_call();
  ok = all_agree(exchange, ok);
  if (peer == 0) lane.end({round.counts, lane.before.low_latency + 1}, ok);
}

// Out of line, so that the call's own instructions stay near the kernel's start.
__device__ __noinline__ void keep_log(const Exchange& exchange) {
  follow_last_kernel(exchange.overlaps);
  add_to_log<8>(exchange);
}

// The warp after the movers keeps the stamps. The call waits for that one, so the log has a further warp.
WARPRING_FN void keep_books(const Exchange& exchange, const u32* salt_at = nullptr) {
  if (threadIdx.x < exchange.movers + WARP) return keep_stamps(exchange, salt_at);
  if (logs_arrival(exchange)) keep_log(exchange);
}

}  // namespace warpring::detail
