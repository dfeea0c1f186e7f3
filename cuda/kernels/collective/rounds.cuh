// The rounds of a group's kernels. A lane is one team of each rank, with two slots for every peer to itself.
// In a round, each pair's blocks fill a slot for each other, stamp it, and wait for the other's stamp.
// A stamp also frees the slot of the round before, which its sender has finished reading, so there is
// no gating. src/group/engine/model/ checks that with loom.
// Where all peers get the same bytes, a rank may instead fill a slot of its own outbox, which they all read.
// Every pair meets in such a round, so the stamps of the next such round free that slot.
#pragma once
#include "../common/doorbell.cuh"
#include "wait.cuh"

namespace warpring::detail {

// One piece of an exchange, in one lane.
struct Round {
  static constexpr u64 COUNTS = 0x7f7f7f7f7f7f7f7full;
  static constexpr u32 STAMP_BYTES = 256;
  const Exchange& exchange;
  u64 at;
  u64 counts;  // `LaneState::rounds` with this round counted
  bool uses_outboxes;

  WARPRING_FN Round(const Exchange& exchange, u64 piece, u64 before, bool uses_outboxes)
      : exchange(exchange), at(piece * exchange.piece_bytes), counts(before), uses_outboxes(uses_outboxes) {
    if (uses_outboxes) counts += 1ull << 8 * exchange.rank;
    WARPRING_NO_UNROLL
    for (u32 peer = 0; peer < exchange.size; peer++) counts += u64(meets(peer)) << 8 * peer;
    counts &= COUNTS;
  }

  // A low-latency round, in which every pair meets.
  WARPRING_FN Round(const Exchange& exchange, u64 before) : exchange(exchange), at(0), uses_outboxes(false) {
    const u64 ranks = 0x0101010101010101ull >> 8 * (MOST_RANKS - exchange.size);
    counts = (before + (ranks ^ 1ull << 8 * exchange.rank)) & COUNTS;
  }

  WARPRING_FN bool meets(u32 peer) const {
    const PeerPart& part = exchange.peers[peer];
    const bool is_for_all = uses_outboxes || (at == 0 && exchange.compares);
    return peer != exchange.rank && (is_for_all || at < part.sends || at < part.receives);
  }

  WARPRING_FN u32 bytes_of(u64 length) const { return at < length ? min(length - at, u64(exchange.piece_bytes)) : 0; }
  WARPRING_FN u32 sends(u32 peer) const { return bytes_of(exchange.peers[peer].sends); }
  WARPRING_FN u32 receives(u32 peer) const { return bytes_of(exchange.peers[peer].receives); }
  WARPRING_FN u8* source(u32 peer) const { return exchange.peers[peer].source + at; }
  WARPRING_FN u8* target(u32 peer) const { return exchange.peers[peer].target + at; }

  WARPRING_FN u32 count(u32 peer) const { return u8(counts >> 8 * peer); }
  WARPRING_FN u32 slot(u32 count) const { return 2 * exchange.lane() + count % 2; }
  WARPRING_FN u64* stamp_in(u8* column, u32 count) const {
    return (u64*)(column + (exchange.lane() * exchange.row_bytes + count % 2 * STAMP_BYTES));
  }
  WARPRING_FN u8* slot_to(u32 peer) const {
    const PeerPart& part = exchange.peers[peer];
    return part.outbound + (part.slots_out + slot(count(peer)) * exchange.slot_stride);
  }
  WARPRING_FN u8* slot_from(u32 peer) const {
    return exchange.inbound(peer) + (exchange.peers[peer].slots_in + slot(count(peer)) * exchange.slot_stride);
  }
  WARPRING_FN u8* slot_in_outbox(u8* outbox) const {
    return outbox + slot(count(exchange.rank)) * exchange.outbox_stride;
  }
  // Whether this rank writes `outbound(peer)`.
  WARPRING_FN bool fills(u32 peer) const { return (peer == exchange.rank) == uses_outboxes; }
  WARPRING_FN u8* outbound(u32 peer) const {
    return uses_outboxes ? slot_in_outbox(exchange.peers[peer].outbound) : slot_to(peer);
  }
  // What `peer` contributes.
  WARPRING_FN u8* inbound(u32 peer) const {
    if (peer == exchange.rank) return source(peer);
    return uses_outboxes ? slot_in_outbox(exchange.peers[peer].source) : slot_from(peer);
  }
};

// A stamp is two words, each with half of the call above the count, since only each word is atomic.
WARPRING_FN bool is_stamped(Pair stamp, u32 count) { return u32(stamp.first) == count && u32(stamp.second) == count; }

template <int edge>
WARPRING_FN void store_pair_release(u64* words, u64 first, u64 second) {
  asm volatile("st.release.sys.global.v2.u64 [%0], {%1, %2}; // edge %3" ::"l"(__cvta_generic_to_global(words)),
               "l"(first), "l"(second), "n"(edge)
               : "memory");
}

// Ends when the stamp is there, or says why it never will be.
__device__ __noinline__ Status wait_patiently(const Exchange& exchange, u32 peer, const u64* stamp, u32 count) {
  const u64 began = clock_ns();
  bool was_late = false;
  const auto has_come = [&] { return is_stamped(load_pair_acquire<FILLED>(stamp), count); };
  const Status status = wait_for_peer(exchange, peer, has_come, [&](u64 waited) {
    // A crowded peer may have started its first lanes and not its last.
    if (waited < LONG_WAIT_NS || (Team::index() != 0 && Team::index() != Team::count() - 1)) return;
    if (!was_late) flush_log_alone(exchange);
    // Again and again, since the other lane may take it back.
    note_late(exchange, peer, was_late = true);
  });
  // After a failure it stays, for the error.
  if (was_late && status == Status::Ok) note_late(exchange, peer, false);
  if (const u64 waited = time_since(began); exchange.lane() == 0) log_wait(exchange, peer, waited, waited);
  return status;
}

// Only the first lane's waits are timed, and from sooner.
WARPRING_FN u32 quick_polls(const Exchange& exchange) { return exchange.lane() == 0 ? 24 : 256; }

// A parked stream cannot tell when each peer comes, so those that have not come yet share its wait.
__device__ __noinline__ void log_parking(const Exchange& exchange, u32 peer, const u64* stamp, u32 count) {
  const bool is_late = !is_stamped(load_pair_relaxed(stamp), count);
  exchange.state->log.parked_at[peer] = is_late ? clock_ns() : 0;
  if (is_late) note_late(exchange, peer, true);
}

// `peers` has a bit for each that it has parked for.
__device__ __noinline__ void log_parked(const Exchange& exchange, u32 peer, u32 peers) {
  const u64* parked_at = exchange.state->log.parked_at;
  if (!parked_at[peer]) return;
  u32 among = 0;
  WARPRING_NO_UNROLL
  for (; peers; peers &= peers - 1) among += parked_at[lowest_bit(peers)] != 0;
  note_late(exchange, peer, false);
  const u64 waited = time_since(parked_at[peer]);
  log_wait(exchange, peer, waited, __fdividef(waited, among));
}

WARPRING_FN Pair stamp_of(u64 call, u32 count) { return {call >> 32 << 32 | count, call << 32 | count}; }
WARPRING_FN u64 call_in(Pair stamp) { return stamp.first >> 32 << 32 | stamp.second >> 32; }

// For a rank that spins, and has just run a fence of its own.
WARPRING_FN void stamp_behind_fence(const Round& round, u32 peer) {
  const Pair words = stamp_of(round.exchange.peers[peer].call, round.count(peer));
  store_pair_relaxed(round.stamp_in(round.exchange.peers[peer].outbound, round.count(peer)), words.first, words.second);
}

// One thread for each peer runs these two, after a barrier. `salt` is the part of the call that only the GPU knows.
WARPRING_FN void stamp(const Round& round, u32 peer, u32 salt = 0) {
  const Exchange& exchange = round.exchange;
  const Pair words = stamp_of(exchange.peers[peer].call ^ salt, round.count(peer));
  // FILLED and DRAINED: this round's payload, and the reads of the last, come before the stamp.
  u64* where = round.stamp_in(exchange.peers[peer].outbound, round.count(peer));
  store_pair_release<FILLED>(where, words.first, words.second);
  if (exchange.does_only(SEND) && blockIdx.x == 0) {
    const u64 timeout_ms = min(exchange.timeout_ns / 1000000 + 1, 0xffffffffull);
    store_relaxed(&exchange.own_page().peers[peer].park, exchange.state->passes[peer] << 32 | timeout_ms);
    // WAKE: either the peer's recheck sees the stamp, or this ring comes after it lowered its doorbell.
    fence<WAKE>();
    store_relaxed(&exchange.page->ranks[peer].peers[exchange.rank].doorbell, RUNG);
    log_parking(exchange, peer, round.stamp_in(exchange.inbound(peer), round.count(peer)), round.count(peer));
  }
}

// Its error shows the calls before.
__device__ __noinline__ void fail_on_mismatch(const Exchange& exchange, u32 peer, u64 found) {
  flush_log_alone(exchange);
  fail_group(exchange, Status::Mismatch, peer, found);
}

WARPRING_FN bool await_stamp(const Round& round, u32 peer, u32 salt = 0) {
  const Exchange& exchange = round.exchange;
  const PeerPart& part = exchange.peers[peer];
  const u32 count = round.count(peer);
  const u64* stamp = round.stamp_in(exchange.inbound(peer), count);
  const bool owns_doorbell = exchange.does_only(RECEIVE) && blockIdx.x == 0;
  // Tells the monitor that the stream has passed its park, so that the park's deadline stops running.
  if (owns_doorbell) store_relaxed(&exchange.own_page().peers[peer].park, ++exchange.state->passes[peer] << 32);
  Pair seen;
  WARPRING_NO_UNROLL
  for (u32 polls = 0; !is_stamped(seen = load_pair_acquire<FILLED>(stamp), count); polls++) {
    if (polls < quick_polls(exchange)) continue;
    const Status status = wait_patiently(exchange, peer, stamp, count);
    if (status != Status::Ok) return fail_group(exchange, status, peer, 0), false;
  }
  if (const u64 found = call_in(seen) ^ salt; found != part.expected)
    return fail_on_mismatch(exchange, peer, found), false;
  if (owns_doorbell) {
    const u32 next = (count + 1) % 128;
    rearm(&exchange.own_page().peers[peer].doorbell, 0,
          [&] { return is_stamped(load_pair_relaxed(round.stamp_in(exchange.inbound(peer), next)), next); });
    u32 peers = 0;
    WARPRING_NO_UNROLL
    for (u32 other = 0; other < exchange.size; other++) peers |= u32(round.meets(other)) << other;
    log_parked(exchange, peer, peers);
  }
  return true;
}

}  // namespace warpring::detail
