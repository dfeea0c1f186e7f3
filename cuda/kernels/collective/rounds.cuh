// How a group's kernels meet. A lane is one block of each rank, with two slots of every ring to itself.
// In a round, each pair's blocks fill a slot for each other, stamp it, and wait for the other's stamp.
// A stamp also frees the slot of the round before, which its sender has finished reading, so there is
// no gating. src/group/model.rs checks that with loom.
#pragma once
#include "../common/doorbell.cuh"

namespace warpring::detail {

constexpr u32 MOST_RANKS = 8, MOST_LANES = 128;
constexpr u32 SEND = 1, RECEIVE = 2;

// Private to one rank.
struct GroupState {
  u64 failed, spare[15];
  u64 rounds[MOST_LANES];  // a byte for each rank: the rounds that this lane has had with it, modulo 128
  struct {
    RingConfig inbound, outbound;
  } rings[MOST_RANKS];
};

// What moves between this rank and one other. Its own entry is its contribution, and where that goes.
struct PeerPart {
  u8 *outbound, *inbound;  // the rings' bodies
  u8 *source, *target;
  u64 sends, receives;
  u64 call, expected;
};

// Mirrors src/group/device_links.rs.
struct Exchange {
  GroupState* state;
  u64 timeout_ns;
  u64 first_piece, end_piece;
  double factor;
  u32 piece_bytes, slot_stride, data_at;
  u32 rank, size;
  u32 op, dtype, item_bytes;
  u32 steps;  // a parked stream launches SEND, parks, and launches RECEIVE
  u32 overlaps;
  PeerPart peers[MOST_RANKS];
};

static_assert(sizeof(Exchange) == 592 && sizeof(GroupState) == 2432, "layout");

// One piece of an exchange, in one lane.
struct Round {
  const Exchange& exchange;
  u64 at;
  u64 counts;  // `GroupState::rounds` with this round counted

  WARPRING_FN Round(const Exchange& exchange, u64 piece, u64 before)
      : exchange(exchange), at(piece * exchange.piece_bytes), counts(before) {
    WARPRING_NO_UNROLL
    for (u32 peer = 0; peer < exchange.size; peer++) counts += u64(meets(peer)) << 8 * peer;
    counts &= 0x7f7f7f7f7f7f7f7full;
  }

  // Every pair meets in the first piece, to compare calls.
  WARPRING_FN bool meets(u32 peer) const {
    const PeerPart& part = exchange.peers[peer];
    return peer != exchange.rank && (at == 0 || at < part.sends || at < part.receives);
  }

  WARPRING_FN u32 bytes_of(u64 length) const { return at < length ? min(length - at, u64(exchange.piece_bytes)) : 0; }
  WARPRING_FN u32 sends(u32 peer) const { return bytes_of(exchange.peers[peer].sends); }
  WARPRING_FN u32 receives(u32 peer) const { return bytes_of(exchange.peers[peer].receives); }
  WARPRING_FN u8* source(u32 peer) const { return exchange.peers[peer].source + at; }
  WARPRING_FN u8* target(u32 peer) const { return exchange.peers[peer].target + at; }

  WARPRING_FN u32 count(u32 peer) const { return u8(counts >> 8 * peer); }
  static WARPRING_FN u32 slot(u32 count) { return 2 * blockIdx.x + count % 2; }
  static WARPRING_FN u64* stamp_in(u8* body, u32 count) { return (u64*)((Cell*)body + slot(count)); }
  WARPRING_FN u8* slot_in(u8* body, u32 peer) const {
    return body + (exchange.data_at + slot(count(peer)) * exchange.slot_stride);
  }
  WARPRING_FN u8* outbound(u32 peer) const { return slot_in(exchange.peers[peer].outbound, peer); }
  // What `peer` contributes.
  WARPRING_FN u8* inbound(u32 peer) const {
    return peer == exchange.rank ? source(peer) : slot_in(exchange.peers[peer].inbound, peer);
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

// Ends the group. src/group/fault.rs reads the record.
__device__ __noinline__ void fail_group(const Exchange& exchange, Status status, u32 culprit, u64 found) {
  if (!replace(&exchange.state->failed, 0, u64(status))) return;
  WARPRING_NO_UNROLL
  for (u32 peer = 0; peer < exchange.size; peer++) {
    if (peer == exchange.rank) continue;
    EndPage *inbound = own_page(exchange.state->rings[peer].inbound),
            *outbound = own_page(exchange.state->rings[peer].outbound);
    Failure& failure = outbound->failure;
    failure.position = culprit;
    failure.timeout_ns = exchange.timeout_ns;
    failure.expected.header.tag = exchange.peers[culprit].expected;
    failure.found.header.tag = found;
    store_release_u64(&failure.status, u64(status));
    // CLOSED: the record comes before it.
    store_release_u64<CLOSED>(&outbound->state, STATE_GAVE_UP);
    store_relaxed(&inbound->state, STATE_GAVE_UP);
    store_relaxed(&inbound->doorbell, RUNG);
  }
}

// Ends when the stamp is there, or says why it never will be.
__device__ __noinline__ Status wait_patiently(const Exchange& exchange, u32 peer, const u64* stamp, u32 count) {
  RingConfig ring = exchange.state->rings[peer].inbound;
  ring.timeout_ns = exchange.timeout_ns;
  Spin spin;
  Status status = Status::Ok;
  while (!is_stamped(load_pair_acquire<FILLED>(stamp), count)) {
    if (status != Status::Ok) return status;
    status = busy_spin_with_hint(ring, spin, 0);
    if (spin.late && status == Status::Ok) status = Status(load_relaxed(&exchange.state->failed));
  }
  return Status::Ok;
}

// One thread for each peer runs these two, after a barrier.
WARPRING_FN void stamp(const Round& round, u32 peer) {
  const Exchange& exchange = round.exchange;
  const PeerPart& part = exchange.peers[peer];
  const u32 count = round.count(peer);
  // FILLED and DRAINED: this round's payload, and the reads of the last, come before the stamp.
  store_pair_release<FILLED>(Round::stamp_in(part.outbound, count), part.call >> 32 << 32 | count,
                             part.call << 32 | count);
  if (exchange.steps == SEND && blockIdx.x == 0) {
    const auto& rings = exchange.state->rings[peer];
    const u64 timeout_ms = min(exchange.timeout_ns / 1000000 + 1, 0xffffffffull);
    store_relaxed(&own_page(rings.inbound)->park, rings.inbound.state->passes << 32 | timeout_ms);
    // WAKE: either the peer's recheck sees the stamp, or this ring comes after it lowered its doorbell.
    fence<WAKE>();
    store_relaxed(&peer_page(rings.outbound)->doorbell, RUNG);
  }
}

WARPRING_FN bool await_stamp(const Round& round, u32 peer) {
  constexpr u32 QUICK_POLLS = 256;
  const Exchange& exchange = round.exchange;
  const PeerPart& part = exchange.peers[peer];
  const u32 count = round.count(peer);
  const u64* stamp = Round::stamp_in(part.inbound, count);
  const bool owns_doorbell = exchange.steps == RECEIVE && blockIdx.x == 0;
  if (owns_doorbell) pass_park(exchange.state->rings[peer].inbound);
  Pair seen;
  WARPRING_NO_UNROLL
  for (u32 polls = 0; !is_stamped(seen = load_pair_acquire<FILLED>(stamp), count); polls++) {
    if (polls < QUICK_POLLS) continue;
    const Status status = wait_patiently(exchange, peer, stamp, count);
    if (status != Status::Ok) return fail_group(exchange, status, peer, 0), false;
  }
  const u64 call = seen.first >> 32 << 32 | seen.second >> 32;
  if (call != part.expected) return fail_group(exchange, Status::Mismatch, peer, call), false;
  if (owns_doorbell) {
    const u32 next = (count + 1) % 128;
    rearm(exchange.state->rings[peer].inbound, 0,
          [&] { return is_stamped(load_pair_relaxed(Round::stamp_in(part.inbound, next)), next); });
  }
  return true;
}

}  // namespace warpring::detail
