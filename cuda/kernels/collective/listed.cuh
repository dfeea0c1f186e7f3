// Where a user's bytes lie. A coalesced call is one exchange over made-up addresses, which its list turns into real
// ones.
#pragma once
#include "units.cuh"

namespace warpring::detail {

// `bytes` are left in the buffer from there on.
struct Place {
  u8* at;
  u32 bytes;
};

struct Flat {
  WARPRING_FN Place find(const u8* at, u32 bytes) const { return {(u8*)at, bytes}; }
};

// src/group/plan/listed.rs makes it, and the addresses.
struct List {
  u64 count;
  struct Entry {
    u8* sides[2];      // the input and the output
    u64 start, bytes;  // of one part. It starts on a unit
  } entries[256];
};

static_assert(sizeof(List) == 8200, "layout");

WARPRING_FN Place find_in(const List& list, u64 address, u32 bytes) {
  const u64 offset = address << 16 >> 16, part = address >> 48 & 0xff;
  u32 index = 0;
  WARPRING_NO_UNROLL
  for (u32 past = list.count; past - index > 1;) {
    const u32 middle = (index + past) / 2;
    if (list.entries[middle].start <= offset)
      index = middle;
    else
      past = middle;
  }
  const List::Entry& entry = list.entries[index];
  const u64 within = offset - entry.start;
  return {entry.sides[address >> 62 & 1] + part * entry.bytes + within, u32(min(u64(bytes), entry.bytes - within))};
}

struct Listed {
  const List& list;

  // `at` is the start of a unit.
  WARPRING_FN Place find(const u8* at, u32 bytes) const {
    return (u64)at >> 63 && bytes ? find_in(list, (u64)at, bytes) : Place{(u8*)at, bytes};
  }
};

}  // namespace warpring::detail
