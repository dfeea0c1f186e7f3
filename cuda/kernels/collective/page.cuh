// A group's control words, in host memory. src/group/control/page.rs asserts the same offsets, and says who writes
// each.
#pragma once
#include "../../warpring.cuh"

namespace warpring::detail {

constexpr u32 MOST_RANKS = 8;

struct FaultRecord {
  u64 kind;  // a Status, stored last
  u64 culprit, witness, expected, found, timeout_ns, spare[2];
};

struct PeerWords {
  u64 doorbell, park, overdue, gone, spare[12];
};

struct RankPage {
  u64 unused;
  HoldWords hold;
  u64 spare0[12];
  u64 has_left, abort, first_death, spare1[13];
  FaultRecord host_fault, device_fault;
  PeerWords peers[MOST_RANKS];
};

struct GroupPage {
  RankPage ranks[MOST_RANKS];
};

// src/group/log/page.rs asserts the same sizes for the rest, and says what each word means.
constexpr u32 LOGGED = 2048;

struct alignas(16) Totals {
  u64 count, came, flushed, waited_last, ticket, bytes, waited, spare, waited_for[MOST_RANKS];
};

struct alignas(16) GpuCall {
  u64 numbers, call, came, waited;
};

struct GpuLog {
  Totals totals;
  u64 late[MOST_RANKS], has_failed, spare[7];
  GpuCall calls[LOGGED];
};

static_assert(sizeof(Totals) == 128 && sizeof(GpuLog) == 256 + 32 * LOGGED, "layout");
static_assert(sizeof(FaultRecord) == 64 && sizeof(PeerWords) == 128 && sizeof(RankPage) == 1408, "layout");

}  // namespace warpring::detail
