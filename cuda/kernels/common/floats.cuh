// The types of floats: `widen` takes one from 16 bytes, and `narrow` rounds one.
#pragma once
#include "../../warpring.cuh"

namespace warpring::detail {

WARPRING_FN u32 word_of(uint4 unit, u32 at) { return at == 0 ? unit.x : at == 1 ? unit.y : at == 2 ? unit.z : unit.w; }

struct F64 {
  using Item = double;
  using Wide = double;
  static WARPRING_FN Wide widen(uint4 unit, u32 k) {
    return __hiloint2double(word_of(unit, 2 * k + 1), word_of(unit, 2 * k));
  }
  static WARPRING_FN Item narrow(Wide wide) { return wide; }
};

struct F32 {
  using Item = float;
  using Wide = float;
  static WARPRING_FN Wide widen(uint4 unit, u32 k) { return __uint_as_float(word_of(unit, k)); }
  static WARPRING_FN Item narrow(Wide wide) { return wide; }
};

struct F16 {
  using Item = unsigned short;
  using Wide = float;
  static WARPRING_FN Wide widen(uint4 unit, u32 k) {
    const Item item = word_of(unit, k / 2) >> k % 2 * 16;
    Wide wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(item));
    return wide;
  }
  static WARPRING_FN Item narrow(Wide wide) {
    Item item;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(item) : "f"(wide));
    return item;
  }
};

struct BF16 {
  using Item = unsigned short;
  using Wide = float;
  static WARPRING_FN Wide widen(uint4 unit, u32 k) {
    return __uint_as_float(k % 2 ? word_of(unit, k / 2) & 0xffff0000 : word_of(unit, k / 2) << 16);
  }
  // To nearest even. sm_70 has no instruction for it.
  static WARPRING_FN Item narrow(Wide wide) {
#if __CUDA_ARCH__ >= 800
    Item item;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(item) : "f"(wide));
    return item;
#else
    const u32 bits = __float_as_uint(wide);
    return wide != wide ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
  }
};

// The two floats of one byte. src/fp8.rs gives the same bits.
struct ByteFloat {
  u32 fraction, bias;
  u32 beyond;  // the first code that is no finite number

  WARPRING_FN ByteFloat(bool is_e4m3)
      : fraction(is_e4m3 ? 3 : 2), bias(is_e4m3 ? 7 : 15), beyond(is_e4m3 ? 0x7f : 0x7c) {}

  static WARPRING_FN float two_to(int power) { return __uint_as_float(127 + power << 23); }

  // Both fit an f16 as they are, apart from the bias and the NaN of e4m3.
  WARPRING_FN float widen(u8 item) const {
    const u32 code = item & 0x7f;
    const float wide = F16::widen({(item & 0x80u) << 8 | code << 10 - fraction}, 0) * two_to(15 - bias);
    return code == 0x7f ? __uint_as_float(0x7fc00000) : wide;
  }

  WARPRING_FN u8 narrow(float wide) const {
    if (wide != wide) return 0x7f;
    const u32 bits = __float_as_uint(fabsf(wide)), cut = 23 - fraction;
    const u32 code = fabsf(wide) < two_to(1 - int(bias))
                         ? __float2uint_rn(fabsf(wide) * two_to(bias + fraction - 1))
                         : (bits + (1 << cut - 1) - 1 + (bits >> cut & 1) >> cut) - (127 - bias << fraction);
    return min(code, beyond) | __float_as_uint(wide) >> 31 << 7;
  }
};

}  // namespace warpring::detail
