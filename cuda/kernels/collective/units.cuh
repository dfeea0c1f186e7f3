// A unit is the 16 bytes that a thread moves at once. A user's buffer may be unaligned, and may end within one.
#pragma once
#include "../common/floats.cuh"
#include "exchange.cuh"

namespace warpring::detail {

constexpr u32 UNIT = sizeof(uint4), WARP = 32, WHOLE_WARP = ~0u;
// A unit for each thread of a warp.
constexpr u32 STRIP = WARP * UNIT;

WARPRING_FN uint4 unit_of(u64 low, u64 high) { return {u32(low), u32(low >> 32), u32(high), u32(high >> 32)}; }
WARPRING_FN Pair words_of(uint4 unit) { return {u64(unit.y) << 32 | unit.x, u64(unit.w) << 32 | unit.z}; }

template <u32 most>
struct AtMost {
  static constexpr u32 ranks = most;
};

template <class Work>
WARPRING_FN void for_size(const Exchange& exchange, Work work) {
  exchange.size <= 2 ? work(AtMost<2>{}) : exchange.size <= 4 ? work(AtMost<4>{}) : work(AtMost<MOST_RANKS>{});
}

// Unrolled, so that `work` can index registers.
template <u32 N, class Work>
WARPRING_FN void each_of(u32 ranks, Work work) {
  WARPRING_UNROLL
  for (u32 rank = 0; rank < N; rank++)
    if (ranks >> rank & 1) work(rank);
}

// `units[at] = unit`, which would move them all from registers into memory.
template <u32 N>
WARPRING_FN void put(uint4 (&units)[N], u32 at, uint4 unit) {
  each_of<N>(~0u, [&](u32 rank) {
    const uint4 other = units[rank];
    const bool is_it = rank == at;
    units[rank] = {is_it ? unit.x : other.x, is_it ? unit.y : other.y, is_it ? unit.z : other.z,
                   is_it ? unit.w : other.w};
  });
}

__device__ __noinline__ uint4 load_ragged(const u8* from, u32 bytes) {
  if (bytes >= UNIT && (u64)from % 4 == 0) {
    const u32* words = (const u32*)from;
    return {__ldca(words), __ldca(words + 1), __ldca(words + 2), __ldca(words + 3)};
  }
  if (bytes >= UNIT && (u64)from % 2 == 0) {
    const u32* words = (const u32*)(from + 2);
    const u32 first = __ldca((const unsigned short*)from), last = __ldca((const unsigned short*)(from + UNIT - 2));
    const u32 a = __ldca(words), b = __ldca(words + 1), c = __ldca(words + 2);
    return {first | a << 16, a >> 16 | b << 16, b >> 16 | c << 16, c >> 16 | last << 16};
  }
  u32 words[4] = {};
  WARPRING_UNROLL
  for (u32 at = 0; at < UNIT; at++)
    if (at < bytes) words[at / 4] |= u32(__ldca(from + at)) << at % 4 * 8;
  return {words[0], words[1], words[2], words[3]};
}

__device__ __noinline__ void store_ragged(u8* to, u32 bytes, uint4 unit) {
  const u32 words[4] = {unit.x, unit.y, unit.z, unit.w};
  if (bytes >= UNIT && (u64)to % 4 == 0) {
    WARPRING_UNROLL
    for (u32 at = 0; at < 4; at++) __stcg((u32*)to + at, words[at]);
    return;
  }
  if (bytes >= UNIT && (u64)to % 2 == 0) {
    __stcg((unsigned short*)to, (unsigned short)words[0]);
    WARPRING_UNROLL
    for (u32 at = 0; at < 3; at++) __stcg((u32*)(to + 2) + at, words[at] >> 16 | words[at + 1] << 16);
    return __stcg((unsigned short*)(to + UNIT - 2), (unsigned short)(words[3] >> 16));
  }
  WARPRING_UNROLL
  for (u32 at = 0; at < UNIT; at++)
    if (at < bytes) __stcg(to + at, u8(words[at / 4] >> at % 4 * 8));
}

// For a buffer that is about to be used again.
struct ThroughL2 {
  static WARPRING_FN uint4 load(const uint4* from) { return __ldcg(from); }
  static WARPRING_FN void store(uint4* to, uint4 unit) { __stcg(to, unit); }
};

// `bytes` are left in the buffer from there on. What lies past them reads as zeros.
template <class Access = ThroughL2>
WARPRING_FN uint4 load_unit(const u8* from, u32 bytes) {
  if (WARPRING_LIKELY(bytes >= UNIT && (u64)from % UNIT == 0)) return Access::load((const uint4*)from);
  return load_ragged(from, bytes);
}

template <class Access = ThroughL2>
WARPRING_FN void store_unit(u8* to, u32 bytes, uint4 unit) {
  if (WARPRING_LIKELY(bytes >= UNIT && (u64)to % UNIT == 0)) return Access::store((uint4*)to, unit);
  store_ragged(to, bytes, unit);
}

WARPRING_FN uint4 spoiled_unit() { return unit_of(~0ull, ~0ull); }

}  // namespace warpring::detail
