// How values combine. src/group/engine/cpu/reduce.rs has the same rules.
#pragma once
#include "units.cuh"

namespace warpring::detail {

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
      op <= AVERAGE ? total.add(next) : total.each([&](Wide a, u32 k) { return fold(op, a, next.values[k]); });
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

// Integers of one width. Only a mean needs a wider accumulator, since all else wraps alike.
template <class Item>
struct Integers {
  static constexpr u32 COUNT = UNIT / sizeof(Item);
  static constexpr Item SIGN = Item(1) << (8 * sizeof(Item) - 1);
  union Packed {
    uint4 unit;
    Item items[COUNT];
  };

  template <class Fold>
  static WARPRING_FN uint4 fold(const Exchange& exchange, const uint4* units, Fold fold) {
    Packed total = {units[0]};
    WARPRING_NO_UNROLL
    for (u32 rank = 1; rank < exchange.size; rank++) {
      const Packed next = {units[rank]};
      WARPRING_UNROLL
      for (u32 k = 0; k < COUNT; k++) total.items[k] = fold(total.items[k], next.items[k]);
    }
    return total.unit;
  }

  static WARPRING_FN uint4 mean(const Exchange& exchange, const uint4* units, Item sign) {
    Packed means;
    WARPRING_NO_UNROLL
    for (u32 k = 0; k < COUNT; k++) {
      u64 total = 0;
      WARPRING_NO_UNROLL
      for (u32 rank = 0; rank < exchange.size; rank++) total += u64(Item(((const Item*)&units[rank])[k] ^ sign)) - sign;
      const bool is_negative = sign && total >> 63;
      const u64 size = is_negative ? -total : total;
      const u64 mean = sizeof(Item) < 4 ? u32(size) / exchange.size : size / exchange.size;
      means.items[k] = is_negative ? -mean : mean;
    }
    return means.unit;
  }

  static WARPRING_FN uint4 reduce(const Exchange& exchange, const uint4* units) {
    const Item sign = exchange.dtype <= u32(DType::I64) ? SIGN : 0;
    // It turns either order into that of unsigned numbers.
    const Item key = exchange.op == MIN ? sign : ~sign;
    switch (exchange.op) {
      case AVERAGE:
        return mean(exchange, units, sign);
      case PRODUCT:
        return fold(exchange, units, [](Item a, Item b) { return 1u * a * b; });
      case MIN:
      case MAX:
        return fold(exchange, units, [&](Item a, Item b) { return Item(a ^ key) < Item(b ^ key) ? a : b; });
      default:
        return fold(exchange, units, [](Item a, Item b) { return a + b; });
    }
  }
};

WARPRING_FN uint4 reduce_integers(const Exchange& exchange, const uint4* units) {
  const u32 op = exchange.op, bytes = exchange.item_bytes;
  const auto bitwise = [&](u32 a, u32 b) { return op == AND ? a & b : op == OR ? a | b : a ^ b; };
  return op >= AND    ? Integers<u32>::fold(exchange, units, bitwise)
         : bytes == 8 ? Integers<u64>::reduce(exchange, units)
         : bytes == 4 ? Integers<u32>::reduce(exchange, units)
         : bytes == 2 ? Integers<unsigned short>::reduce(exchange, units)
                      : Integers<u8>::reduce(exchange, units);
}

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

__device__ __noinline__ uint4 scaled(const Exchange& exchange, uint4 unit) {
  const double factor = factor_of(exchange);
  return for_float(exchange.dtype, [&](auto type) {
    Floats<decltype(type)> values(unit);
    values.scale(factor);
    return values.packed();
  });
}

// What a rank puts into the reduction.
WARPRING_FN uint4 contribution(const Exchange& exchange, uint4 unit) {
  return WARPRING_LIKELY(exchange.op != PRE_MUL_SUM) ? unit : scaled(exchange, unit);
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
  static constexpr bool is_general = false;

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
  static constexpr bool is_general = true;

  static __device__ __noinline__ uint4 reduce(const Exchange& exchange, const uint4* units) {
    if (exchange.dtype > u32(DType::F8E5M2)) return reduce_integers(exchange, units);
    if (exchange.dtype > u32(DType::BF16))
      return ByteFloats(exchange.dtype == u32(DType::F8E4M3)).reduce(exchange, units);
    return for_float(exchange.dtype, [&](auto type) { return Floats<decltype(type)>::reduce(exchange, units); });
  }
};

}  // namespace warpring::detail
