// How values combine. src/group/engine/cpu/reduce.rs has the same rules.
#pragma once
#include "units.cuh"

namespace warpring::detail {

WARPRING_FN u32 word_of(uint4 unit, u32 at) { return at == 0 ? unit.x : at == 1 ? unit.y : at == 2 ? unit.z : unit.w; }

enum Op : u32 { SUM, PRE_MUL_SUM, AVERAGE, PRODUCT, MIN, MAX, AND, OR, XOR };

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
    const u32 bits = __float_as_uint(wide);
    Item item = wide != wide ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    asm("// sm_90: cvt.rn.bf16.f32 %0, %1;" : "+h"(item) : "f"(wide));
    return item;
  }
};

// The values of one unit, in their accumulators.
template <class Float>
struct Floats {
  using Item = typename Float::Item;
  using Wide = typename Float::Wide;
  static constexpr u32 COUNT = UNIT / sizeof(Item);
  union Packed {
    uint4 unit;
    Item items[COUNT];
  };
  Wide values[COUNT];

  template <class Change>
  WARPRING_FN void each(Change change) {
    WARPRING_UNROLL
    for (u32 k = 0; k < COUNT; k++) values[k] = change(values[k], k);
  }

  WARPRING_FN Floats(uint4 unit) {
    each([&](Wide, u32 k) { return Float::widen(unit, k); });
  }

  WARPRING_FN uint4 packed() const {
    Packed packed;
    WARPRING_UNROLL
    for (u32 k = 0; k < COUNT; k++) packed.items[k] = Float::narrow(values[k]);
    return packed.unit;
  }

  WARPRING_FN void add(const Floats& next) {
    each([&](Wide value, u32 k) { return value + next.values[k]; });
  }

  WARPRING_FN void scale(double factor) {
    each([&](Wide value, u32) { return times(value, Wide(factor)); });
  }

  static WARPRING_FN Wide fold(u32 op, Wide a, Wide b) {
    return op <= AVERAGE ? a + b : op == PRODUCT ? times(a, b) : a != a || (op == MIN ? a < b : a > b) ? a : b;
  }

  static WARPRING_FN uint4 reduce(const Exchange& exchange, const uint4* units) {
    const u32 op = exchange.op;
    Floats total(units[0]);
    WARPRING_NO_UNROLL
    for (u32 rank = 1; rank < exchange.size; rank++) {
      const Floats next(units[rank]);
      total.each([&](Wide a, u32 k) { return fold(op, a, next.values[k]); });
    }
    if (op == AVERAGE) total.each([&](Wide value, u32) { return value / Wide(exchange.size); });
    return total.packed();
  }

  // Never fused with an addition, which would round one rank's own values differently.
  static WARPRING_FN float times(float a, float b) { return __fmul_rn(a, b); }
  static WARPRING_FN double times(double a, double b) { return __dmul_rn(a, b); }
};

// The two floats of one byte, which accumulate in f32. src/group/engine/cpu/fp8.rs has the same steps.
struct ByteFloats {
  u32 fraction, bias;
  u32 beyond;  // the first code that is no finite number

  WARPRING_FN ByteFloats(bool is_e4m3)
      : fraction(is_e4m3 ? 3 : 2), bias(is_e4m3 ? 7 : 15), beyond(is_e4m3 ? 0x7f : 0x7c) {}

  static WARPRING_FN float two_to(int power) { return __uint_as_float(127 + power << 23); }

  WARPRING_FN float widen(u8 item) const {
    const u32 code = item & 0x7f;
    const u32 bits = code == 0x7c && code == beyond ? 0x7f800000
                     : code >= beyond               ? 0x7fc00000
                     : code >> fraction             ? code + (127 - bias << fraction) << 23 - fraction
                                                    : __float_as_uint(code * two_to(1 - int(bias + fraction)));
    return __uint_as_float(bits | u32(item >> 7) << 31);
  }

  WARPRING_FN u8 narrow(float wide) const {
    if (wide != wide) return 0x7f;
    const u32 bits = __float_as_uint(fabsf(wide)), cut = 23 - fraction;
    const u32 code = fabsf(wide) < two_to(1 - int(bias))
                         ? __float2uint_rn(fabsf(wide) * two_to(bias + fraction - 1))
                         : (bits + (1 << cut - 1) - 1 + (bits >> cut & 1) >> cut) - (127 - bias << fraction);
    return min(code, beyond) | __float_as_uint(wide) >> 31 << 7;
  }

  WARPRING_FN uint4 reduce(const Exchange& exchange, const uint4* units) const {
    u64 low = 0, high = 0;
    WARPRING_NO_UNROLL
    for (u32 at = 0; at < UNIT; at++) {
      const auto item_of = [&](u32 rank) { return widen(word_of(units[rank], at / 4) >> at % 4 * 8); };
      float total = item_of(0);
      WARPRING_NO_UNROLL
      for (u32 rank = 1; rank < exchange.size; rank++) total = Floats<F32>::fold(exchange.op, total, item_of(rank));
      const u64 bits = u64(narrow(exchange.op == AVERAGE ? total / exchange.size : total)) << at % 8 * 8;
      low |= at < 8 ? bits : 0;
      high |= at < 8 ? 0 : bits;
    }
    return unit_of(low, high);
  }
};

// Integers of any width. Each accumulates in 64 bits.
struct Integers {
  using Wide = long long;

  static WARPRING_FN Wide item_of(const Exchange& exchange, uint4 unit, u32 at) {
    const u32 spare = 64 - 8 * exchange.item_bytes;
    const u64 at_top = (at < 8 ? words_of(unit).first : words_of(unit).second) >> at % 8 * 8 << spare;
    return exchange.dtype <= u32(DType::I64) ? Wide(at_top) >> spare : Wide(at_top >> spare);
  }

  static WARPRING_FN Wide fold(const Exchange& exchange, Wide total, Wide next) {
    const u64 a = total, b = next;
    const bool is_less = exchange.dtype == u32(DType::U64) ? a < b : total < next;
    const u32 op = exchange.op;
    return op <= AVERAGE   ? a + b
           : op == PRODUCT ? a * b
           : op <= MAX     ? (is_less == (op == MIN) ? a : b)
           : op == AND     ? a & b
           : op == OR      ? a | b
                           : a ^ b;
  }

  static WARPRING_FN uint4 reduce(const Exchange& exchange, const uint4* units) {
    const u32 spare = 64 - 8 * exchange.item_bytes;
    u64 low = 0, high = 0;
    WARPRING_NO_UNROLL
    for (u32 at = 0; at < UNIT; at += exchange.item_bytes) {
      Wide total = item_of(exchange, units[0], at);
      WARPRING_NO_UNROLL
      for (u32 rank = 1; rank < exchange.size; rank++)
        total = fold(exchange, total, item_of(exchange, units[rank], at));
      if (exchange.op == AVERAGE)
        total = exchange.dtype == u32(DType::U64) ? Wide(u64(total) / exchange.size) : total / Wide(exchange.size);
      const u64 bits = u64(total) << spare >> spare << at % 8 * 8;
      low |= at < 8 ? bits : 0;
      high |= at < 8 ? 0 : bits;
    }
    return unit_of(low, high);
  }
};

// The types that are summed as f32.
template <class Work>
WARPRING_FN auto for_short_float(u32 dtype, Work work) {
  return WARPRING_LIKELY(dtype == u32(DType::BF16)) ? work(BF16{})
         : dtype == u32(DType::F16)                 ? work(F16{})
                                                    : work(F32{});
}

template <class Work>
WARPRING_FN uint4 for_float(u32 dtype, Work work) {
  return WARPRING_LIKELY(dtype != u32(DType::F64)) ? for_short_float(dtype, work) : work(F64{});
}

WARPRING_FN double factor_of(const Exchange& exchange) {
  const void* at = exchange.factor_at;
  if (!at) return exchange.factor;
  if (exchange.factor_dtype == u32(DType::F64)) return __ldca((const double*)at);
  if (exchange.factor_dtype == u32(DType::F32)) return __ldca((const float*)at);
  const uint4 unit = {__ldca((const unsigned short*)at)};
  return exchange.factor_dtype == u32(DType::F16) ? F16::widen(unit, 0) : BF16::widen(unit, 0);
}

// What a rank puts into the reduction.
WARPRING_FN uint4 contribution(const Exchange& exchange, uint4 unit) {
  if (WARPRING_LIKELY(exchange.op != PRE_MUL_SUM)) return unit;
  const double factor = factor_of(exchange);
  return for_float(exchange.dtype, [&](auto type) {
    Floats<decltype(type)> values(unit);
    values.scale(factor);
    return values.packed();
  });
}

// The group has more than N / 2 ranks.
template <class Float, u32 N>
WARPRING_FN Floats<Float> sum_in_rank_order(const Exchange& exchange, const uint4 (&units)[N]) {
  Floats<Float> total(units[0]);
  WARPRING_UNROLL
  for (u32 rank = 1; rank < N && (rank <= N / 2 || WARPRING_LIKELY(rank < exchange.size)); rank++)
    total.add(units[rank]);
  return total;
}

// The common case: a sum of floats, or a mean that `factor` gives exactly.
struct FloatSum {
  template <u32 N>
  static WARPRING_FN uint4 reduce(const Exchange& exchange, const uint4 (&units)[N]) {
    return for_float(exchange.dtype, [&](auto type) {
      auto total = sum_in_rank_order<decltype(type)>(exchange, units);
      if (WARPRING_UNLIKELY(exchange.op == AVERAGE)) total.scale(exchange.factor);
      return total.packed();
    });
  }
};

// Where both apply, it gives the same bits.
struct AnyReduction {
  static __device__ __noinline__ uint4 reduce(const Exchange& exchange, const uint4* units) {
    if (exchange.dtype > u32(DType::F8E5M2)) return Integers::reduce(exchange, units);
    if (exchange.dtype > u32(DType::BF16))
      return ByteFloats(exchange.dtype == u32(DType::F8E4M3)).reduce(exchange, units);
    return for_float(exchange.dtype, [&](auto type) { return Floats<decltype(type)>::reduce(exchange, units); });
  }
};

}  // namespace warpring::detail
