// What the experts' kernels are given, and a routing's table. src/group/plan/switch.rs has the table's layout.
#pragma once
#include "units.cuh"

namespace warpring::detail {

// A division takes as long as a fifth of a small call.
struct Divisor {
  u32 by, inverse;

  WARPRING_FN u32 into(u32 number) const {
    const u32 nearly = __umulhi(number, inverse);
    return nearly + (number - nearly * by >= by);
  }
};

// Rows, their scales or their weights: this rank's own, and those in their places at its experts.
struct RowPart {
  u8 *own, *placed;
  u32 bytes, first_stretch;
};

// Mirrors `ExpertArguments` in src/group/engine/kernel/arguments.rs.
struct Experts {
  static constexpr u32 WEIGHTS = 2;
  enum Step : u32 { ROUTE, DISPATCH, ROUTE_AND_DISPATCH, COMBINE };
  u32* table;
  const void* picked;
  RowPart parts[3];
  long long* placed_picks;
  Divisor stretches;  // of a row on its way
  Divisor most_rows, picks;
  Divisor local;  // experts on each rank
  u32 rows, room;
  u32 alignment;  // zero in the flat layout
  u32 places_of_row;
  u32 records_at, record_len, ids_at, ids_stride, tallies_at;
  u32 tile, share;  // the rows of all ranks that a block places, and the picks that one of its warps counts
  u32 step, has_wide_picks, clears;

  WARPRING_FN bool is_flat() const { return alignment == 0; }
  WARPRING_FN bool routes() const { return step % 2 == 0; }
};

static_assert(sizeof(Experts) == 184, "layout");

// In global or in shared memory.
struct Table {
  using Id = unsigned short;
  static constexpr u32 SALT = 0, TOTAL = 1, MOST_ROWS = 2, HEAD = 4;
  static constexpr u32 NO_ID = 0xffff, BAD_ID = 0xfffe, NOWHERE = ~0u;
  const Experts& experts;
  u32* words;

  WARPRING_FN u32* counts() const { return words + HEAD; }
  WARPRING_FN u32* ends() const { return counts() + experts.local.by; }
  // A byte with a bit for each rank that this one's row goes to, and then one for each whose row of that index comes.
  WARPRING_FN u32* mask(u32 row) const { return words + (experts.records_at + row * experts.record_len); }
  WARPRING_FN u32* places(u32 source, u32 row, u32 pick = 0) const {
    return words + (experts.records_at + row * experts.record_len + 1 + source * experts.places_of_row + pick);
  }
  WARPRING_FN Id* ids(u32 source, u32 row = 0) const {
    return (Id*)(words + experts.ids_at) + (source * experts.ids_stride + row * experts.picks.by);
  }
  WARPRING_FN u32* tally(u32 tile) const { return words + experts.tallies_at + tile * (experts.local.by + 1); }
};

WARPRING_FN u32 in_warp() { return threadIdx.x % WARP; }
WARPRING_FN u32 first_of(u32 bits) { return __ffs(bits) - 1; }

}  // namespace warpring::detail
