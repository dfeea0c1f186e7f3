// A team is one row of a block: `blockDim.x` threads that move one piece at a time. A long message gives
// a block several teams, so that one copies while another waits for its fence.
// A team's first thread waits and stamps; its second warp keeps the books meanwhile.
#pragma once
#include "../../warpring.cuh"

namespace warpring::detail {

// In one block. src/ends/stream/plan.rs and src/group/plan/topology.rs keep to it.
constexpr u32 MOST_TEAMS = WARPRING_MOST_TEAMS;

struct Team {
  static WARPRING_FN u32 rank() { return threadIdx.x; }
  static WARPRING_FN u32 size() { return blockDim.x; }
  static WARPRING_FN u32 index() { return threadIdx.y * gridDim.x + blockIdx.x; }
  static WARPRING_FN u32 count() { return blockDim.y * gridDim.x; }
  static WARPRING_FN bool is_bookkeeper() { return rank() / 32 == 1; }

  // A barrier that tells every member whether `ok` holds for all. Whole warps call it.
  template <u32 id = 0>
  static WARPRING_FN bool all(bool ok) {
#ifdef WARPRING_FEW_BARRIERS
    // An id in a register is quicker, but reserves 16 barriers, and two such blocks would not fit an SM.
    if constexpr (id + 1 < MOST_TEAMS)
      if (!WARPRING_LIKELY(threadIdx.y == id)) return all<id + 1>(ok);
    return all_at(id, ok);
#else
    return all_at(threadIdx.y, ok);
#endif
  }

  // Before sm_90, a barrier that is not aligned reserves 16 too.
  static WARPRING_FN bool all_at(u32 id, bool ok, u32 threads = size()) {
    u32 result = ok;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; bar.red.and.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
                 : "+r"(result)
                 : "r"(id), "r"(threads)
                 : "memory");
    return result;
  }
};

// The user's side is touched once, and the ring's side should stay in L2.
struct IntoRing {
  static constexpr bool is_send = true;
  template <class Unit>
  static WARPRING_FN Unit load(const Unit* from) {
    return __ldcs(from);
  }
  template <class Unit>
  static WARPRING_FN void store(Unit* to, Unit value) {
    __stcg(to, value);
  }
  static WARPRING_FN void copy(u8* slot, u8* user, u32 bytes) { copy_bytes<Team, IntoRing>(slot, user, bytes); }
};

struct OutOfRing {
  static constexpr bool is_send = false;
  template <class Unit>
  static WARPRING_FN Unit load(const Unit* from) {
    return __ldcg(from);
  }
  template <class Unit>
  static WARPRING_FN void store(Unit* to, Unit value) {
    __stcs(to, value);
  }
  static WARPRING_FN void copy(u8* slot, u8* user, u32 bytes) { copy_bytes<Team, OutOfRing>(user, slot, bytes); }
};

// The start of a piece: up to DEPTH vectors for each thread, loaded now and stored later.
template <class Direction>
struct Batch {
  uint4 held[DEPTH] = {};
  u32 count;

  WARPRING_FN Batch(const u8* from, u32 bytes) : count(min(bytes / 16, DEPTH * Team::size())) {
    WARPRING_UNROLL
    for (u32 k = 0; k < DEPTH; k++)
      if (place(k) < count) held[k] = Direction::load((const uint4*)from + place(k));
  }

  // Returns the bytes that the team has stored.
  WARPRING_FN u32 store(u8* to) const {
    WARPRING_UNROLL
    for (u32 k = 0; k < DEPTH; k++)
      if (place(k) < count) Direction::store((uint4*)to + place(k), held[k]);
    return count * 16;
  }

  static WARPRING_FN u32 place(u32 k) { return Team::rank() + k * Team::size(); }
};

}  // namespace warpring::detail
