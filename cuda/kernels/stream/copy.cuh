// Copies a list of stretches, with a block for each chunk. Mirrors src/cuda/copy.rs.
#pragma once
#include "../common/team.cuh"

namespace warpring::detail {

struct CopyList {
  static constexpr u32 LISTED = 126, CHUNK = 32 << 10;
  struct Entry {
    u8* to;
    const u8* from;
    u64 bytes, end_block;
  } entries[LISTED];
};

static_assert(sizeof(CopyList) == 4032, "layout");

// Both sides are touched once, so neither should stay in L2.
struct Streaming {
  template <class Unit>
  static WARPRING_FN Unit load(const Unit* from) {
    return __ldcs(from);
  }
  template <class Unit>
  static WARPRING_FN void store(Unit* to, Unit value) {
    __stcs(to, value);
  }
};

// Each entry has the blocks up to its `end_block`.
template <class Entry, u32 LISTED>
WARPRING_FN u32 entry_of_block(const Entry (&entries)[LISTED]) {
  u32 index = 0;
  for (u32 past = LISTED - 1; index < past;) {
    const u32 middle = (index + past) / 2;
    if (entries[middle].end_block <= blockIdx.x)
      index = middle + 1;
    else
      past = middle;
  }
  return index;
}

WARPRING_FN void copy_listed(const CopyList& list) {
  const u32 index = entry_of_block(list.entries);
  const CopyList::Entry& entry = list.entries[index];
  const u64 at = (blockIdx.x - (index ? list.entries[index - 1].end_block : 0)) * CopyList::CHUNK;
  copy_bytes<Team, Streaming>(entry.to + at, entry.from + at, min(entry.bytes - at, u64(CopyList::CHUNK)));
}

}  // namespace warpring::detail
