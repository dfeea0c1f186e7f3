// A row is a unit for each thread of a warp. At any address it moves as aligned vectors, which the threads shift.
#pragma once
#include "listed.cuh"

namespace warpring::detail {

constexpr u32 ROW = STRIP;

// Bytes `skew` to `skew + 16` of the two.
WARPRING_FN uint4 shifted(uint4 low, uint4 high, u32 skew) {
  u32 words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  WARPRING_UNROLL
  for (u32 at = 0; at < 6; at++) words[at] = skew & 8 ? words[at + 2] : words[at];
  WARPRING_UNROLL
  for (u32 at = 0; at < 5; at++) words[at] = skew & 4 ? words[at + 1] : words[at];
  const auto word = [&](u32 at) { return __funnelshift_r(words[at], words[at + 1], skew * 8); };
  return {word(0), word(1), word(2), word(3)};
}

WARPRING_FN uint4 unit_from(u32 thread, uint4 unit) {
  const auto word = [&](u32 own) { return __shfl_sync(WHOLE_WARP, own, thread); };
  return {word(unit.x), word(unit.y), word(unit.z), word(unit.w)};
}

// For slots, and for parts that are whole aligned units.
struct AlignedRows : Flat {
  struct Loaded {
    uint4 held = {};
    WARPRING_FN uint4 unit() const { return held; }
  };

  template <class Access>
  WARPRING_FN Loaded load(const u8* from, u32 bytes) const {
    return bytes ? Loaded{Access::load((const uint4*)from)} : Loaded{};
  }

  template <class Access>
  WARPRING_FN void store(u8* to, u32 bytes, uint4 unit) const {
    if (bytes) Access::store((uint4*)to, unit);
  }
};

// The whole warp stores a whole row.
template <class Access>
WARPRING_FN void store_skewed(u8* to, uint4 unit) {
  const u32 skew = (u64)to % UNIT, thread = threadIdx.x % WARP;
  const uint4 vector = shifted(unit_from(thread - 1, unit), unit, UNIT - skew);
  if (thread != 0) Access::store((uint4*)(to - skew), vector);
  // The first thread's has the row's last bytes and then its first.
  const uint4 ends = unit_from(0, vector);
  u8* start = to - skew - thread * UNIT;
  if (thread < UNIT)
    Access::store(start + thread + (thread < skew ? ROW : 0), u8(word_of(ends, thread / 4) >> thread % 4 * 8));
}

template <class Memory>
struct AnyRows : Memory {
  // What lies past the buffer's end is unspecified. It shares a vector with the buffer, so reading it cannot fault.
  struct Loaded {
    uint4 low = {}, high = {};
    u32 skew = 0;
    WARPRING_FN uint4 unit() const { return shifted(low, high, skew); }
  };

  template <class Access>
  WARPRING_FN Loaded load(const u8* from, u32 bytes) const {
    const Place place = this->find(from, bytes);
    Loaded loaded = {{}, {}, u32((u64)place.at % UNIT)};
    const uint4* vectors = (const uint4*)(place.at - loaded.skew);
    if (place.bytes) loaded.low = Access::load(vectors);
    if (loaded.skew + min(place.bytes, UNIT) > UNIT) loaded.high = Access::load(vectors + 1);
    return loaded;
  }

  // The whole warp calls it.
  template <class Access>
  WARPRING_FN void store(u8* to, u32 bytes, uint4 unit) const {
    const Place place = this->find(to, bytes);
    if (__shfl_sync(WHOLE_WARP, (u64)place.at % UNIT != 0 && place.bytes >= ROW, 0))
      store_skewed<Access>(place.at, unit);
    else if (place.bytes)
      store_unit<Access>(place.at, place.bytes, unit);
  }
};

}  // namespace warpring::detail
