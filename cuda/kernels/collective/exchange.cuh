// What a collective's kernel is given.
#pragma once
#include "../common/team.cuh"
#include "page.cuh"

#define WARPRING_UNLIKELY(condition) (!WARPRING_LIKELY(!(condition)))

namespace warpring::detail {

constexpr u32 MOST_LANES = 128;
constexpr u32 SEND = 1, RECEIVE = 2;
// In a low-latency round, each rank then sends what it has reduced to all the others.
constexpr u32 GATHER = 4;
// The kernel does nothing if the call has been made in the ranks' own buffers.
constexpr u32 UNLESS_DIRECT = 8;
// It is the first kernel of its collective to end a round.
constexpr u32 BEGINS = 16;
// A norm's kernel leaves the ranks' sum in the output, for another to normalise.
constexpr u32 SUMS_ONLY = 32;
// Of a call whose bytes the copy engines move: a reduction of this rank's own memory, and the last round.
constexpr u32 LOCAL = 64, CLOSES = 128;
// A block's teams send one at a time.
constexpr u32 IN_TURNS = 256;
// It is the first kernel of its collective, and logs that.
constexpr u32 ARRIVES = 512;
// The inbox is in the GPU's own memory, and its slots are dropped from L2 once they have been read.
constexpr u32 DISCARDS = 1024;
// An inbox starts with rows that have a column for each sender. src/group/engine/kernel/memory.rs has the layout.
constexpr u32 COLUMN = 640;

struct alignas(16) LaneState {
  u64 rounds;       // a byte for each rank: the rounds that this lane has had with it, modulo 128;
                    // its own byte counts those with outboxes
  u64 low_latency;  // its low-latency rounds
};

constexpr u32 KEPT = 256;

// What has yet to go to the host's `GpuLog`.
struct CallLog {
  Totals totals;
  u64 parked_at[MOST_RANKS];  // zero for a rank that had come by then
  GpuCall calls[KEPT];
};

// Private to one rank, in its own GPU's memory.
struct GroupState {
  u64 failed, failures_seen, holder;
  u64 is_direct, finished_blocks;  // of the call in hand, as is `buffers`
  u8* buffers[2 * MOST_RANKS];
  u64 begun;  // the collectives that began before any had failed
  GpuLog* host_log;
  u64 spare;
  LaneState lanes[MOST_LANES];
  u64 passes[MOST_RANKS];   // the parks for each rank that the stream has passed
  u64 checked[MOST_RANKS];  // when the page was last read for news of each rank
  u64 norms[MOST_LANES];    // how many fused norms have run, the same in every entry
  CallLog log;
};

// What moves between this rank and one other. Its own entry is its contribution, and where that goes.
// With outboxes, its own `outbound` is its outbox, and a peer's `source` is that peer's.
struct PeerPart {
  u8* outbound;             // this rank's column of the peer's inbox
  u32 slots_out, slots_in;  // from that column, and from the peer's column here, to their pipelined slots
  u8 *source, *target;
  u64 sends, receives;
  u64 call, expected;
};

// Mirrors `Arguments` in src/group/engine/kernel/arguments.rs.
struct Exchange {
  GroupState* state;
  GroupPage* page;
  u8* inbox;
  u64 timeout_ns;
  u64 first_piece, end_piece;  // in a low-latency round, a piece is a unit for every mover of the grid
  double factor;
  u32 piece_bytes;  // in a low-latency round, from a place in the first step to the same in the second
  u32 slot_stride;  // in a low-latency round, from one warp's row to the next in the same slot
  u32 row_bytes, low_latency_at;
  u32 rank, size;
  u32 all_peers;  // a bit for each
  u32 op, dtype, item_bytes;
  u32 steps;  // a parked stream launches SEND, parks, and launches RECEIVE
  u32 overlaps;
  u32 hold;            // the mark of `hold_stream`
  u32 outbox_stride;   // zero unless each rank writes its source once, into its outbox
  u32 compares;        // no kernel before it has compared the ranks' calls
  u32 has_one_source;  // every peer gets the same bytes
  u32 reduces;
  u32 movers;             // in a low-latency round, the threads of a block that move data
  u32 first_lane, lanes;  // a crowded GPU runs a call's lanes in several launches, lowest first
  PeerPart peers[MOST_RANKS];
  u64* failures;          // `warpring_failures` of the stream kernels
  const void* factor_at;  // unless null, it takes the place of `factor`
  u32 factor_dtype;
  u32 ticket;  // these three are for the log
  u64 call, bytes;

  WARPRING_FN u32 lane() const { return first_lane + Team::index(); }
  // The same where a block is one team.
  WARPRING_FN u32 block() const { return first_lane + blockIdx.x; }
  WARPRING_FN bool does_only(u32 step) const { return (steps & (SEND | RECEIVE)) == step; }
  WARPRING_FN RankPage& own_page() const { return page->ranks[rank]; }
  WARPRING_FN u8* inbound(u32 peer) const { return inbox + peer * COLUMN; }
  // Each rank starts at its own neighbour, or all would store over the link to rank 0 at once. Its last turn is its
  // own.
  WARPRING_FN u32 in_turn(u32 turn) const { return rank + 1 + turn - (rank + 1 + turn < size ? 0 : size); }
};

static_assert(sizeof(Exchange) == 688 && sizeof(GroupState) == 11776, "layout");

}  // namespace warpring::detail
