// How packed rows get from the slot into registers. `gpu.rs` joins the four .cu files, this one first.

using u8 = unsigned char;
using u32 = unsigned;

constexpr u32 LANES = 32, WARPS = 8, THREADS = LANES * WARPS, ALL_LANES = ~0u;
constexpr u32 HEAD_DIM = 128, BLOCK_DIM = 32;

__device__ inline u32 lane() { return threadIdx.x % LANES; }
__device__ inline u32 warp() { return threadIdx.x / LANES; }

// Adds across the lanes that differ only in the bits from `Low` up to, but without, `High`.
template <u32 Low, u32 High>
__device__ inline float sum_lanes(float value) {
#pragma unroll
  for (u32 bit = Low; bit < High; bit *= 2) value += __shfl_xor_sync(ALL_LANES, value, bit);
  return value;
}

// The fp16 in the low 16 bits.
__device__ inline float widen(u32 half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<unsigned short>(half)));
  return value;
}

__device__ inline void widen_eight(uint4 unit, float (&values)[8]) {
  const u32 pairs[] = {unit.x, unit.y, unit.z, unit.w};
#pragma unroll
  for (u32 i = 0; i < 8; ++i) values[i] = widen(pairs[i / 2] >> 16 * (i % 2));
}

// Bytes in registers. They stay there only if every position is a constant once loops are unrolled.
template <u32 Bytes>
struct Packed {
  static constexpr u32 WORDS = (Bytes + 3) / 4;
  u32 words[WORDS];

  __device__ u32 bits(u32 byte, u32 bit, u32 width) const {
    const u32 word = (8 * byte + bit) / 32, shift = (8 * byte + bit) % 32;
    const u32 field = shift + width <= 32 ? words[word] >> shift : __funnelshift_r(words[word], words[word + 1], shift);
    return field & ((1u << width) - 1);
  }

  __device__ float half(u32 byte) const { return widen(bits(byte, 0, 16)); }
};

// One warp's 32 rows in shared memory. A row is only 2-byte aligned, but 32 of them are whole 16-byte units.
template <u32 RowBytes>
struct Tile {
  static constexpr u32 UNITS = LANES * RowBytes / 16, ROUNDS = (UNITS + LANES - 1) / LANES;
  // `read` looks one word past the last row.
  uint4 units[UNITS + 1];

  // It rounds up to a whole unit, which the message's padding allows.
  __device__ void load(const u8* rows, u32 count) {
    const u32 last = (count * RowBytes - 1) / 16;
    uint4 loaded[ROUNDS];
#pragma unroll
    for (u32 i = 0; i < ROUNDS; ++i)
      loaded[i] = __ldg(reinterpret_cast<const uint4*>(rows) + min(LANES * i + lane(), last));
#pragma unroll
    for (u32 i = 0; i < ROUNDS; ++i)
      if (LANES * i + lane() < UNITS) units[LANES * i + lane()] = loaded[i];
  }

  template <u32 Bytes, bool WordAligned = false>
  __device__ Packed<Bytes> read(u32 offset) const {
    const u32* from = reinterpret_cast<const u32*>(units) + offset / 4;
    Packed<Bytes> packed;
#pragma unroll
    for (u32 i = 0; i < Packed<Bytes>::WORDS; ++i)
      packed.words[i] = WordAligned ? from[i] : __funnelshift_r(from[i], from[i + 1], 8 * (offset % 4));
    return packed;
  }
};
