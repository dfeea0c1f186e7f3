// What a collective's kernel is given.
#pragma once
#include "page.cuh"

namespace warpring::detail {

constexpr u32 MOST_LANES = 128;
constexpr u32 SEND = 1, RECEIVE = 2;
// A section of an inbox starts with a stamp for each slot, this far apart.
constexpr u32 STAMP_BYTES = 256;

// Private to one rank, in its own GPU's memory.
struct GroupState {
  u64 failed, failures_seen, holder, spare[13];
  u64 rounds[MOST_LANES];   // a byte for each rank: the rounds that this lane has had with it, modulo 128;
                            // its own byte counts those with outboxes
  u64 passes[MOST_RANKS];   // the parks for each rank that the stream has passed
  u64 checked[MOST_RANKS];  // when the page was last read for news of each rank
};

// What moves between this rank and one other. Its own entry is its contribution, and where that goes.
// With outboxes, its own `outbound` is its outbox, and a peer's `source` is that peer's.
struct PeerPart {
  u8 *outbound, *inbound;  // this rank's section of the peer's inbox, and the peer's section of this rank's
  u8 *source, *target;
  u64 sends, receives;
  u64 call, expected;
};

// Mirrors `Arguments` in src/group/device/launch.rs.
struct Exchange {
  GroupState* state;
  GroupPage* page;
  u64 timeout_ns;
  u64 first_piece, end_piece;
  double factor;
  u32 piece_bytes, slot_stride, data_at;
  u32 rank, size;
  u32 op, dtype, item_bytes;
  u32 steps;  // a parked stream launches SEND, parks, and launches RECEIVE
  u32 overlaps;
  u32 hold;           // the mark of `hold_stream`
  u32 outbox_stride;  // zero unless each rank writes its source once, into its outbox
  PeerPart peers[MOST_RANKS];

  WARPRING_FN RankPage& own_page() const { return page->ranks[rank]; }
};

static_assert(sizeof(Exchange) == 608 && sizeof(GroupState) == 1280, "layout");

}  // namespace warpring::detail
