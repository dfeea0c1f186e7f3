// How values combine. src/group/engine/cpu/reduce.rs has the same rules.
#pragma once
#include "units.cuh"

namespace warpring::detail {

enum Op : u32 { SUM, PRE_MUL_SUM, AVERAGE, PRODUCT, MIN, MAX, AND, OR, XOR };

// What a function that is not inlined needs of an exchange. Through a reference, each use would be a trip to memory.
struct Recipe {
  u8 op, dtype, item_bytes, size;
};

// One from each rank, in registers.
template <u32 N>
struct Units {
  uint4 of[N];

  // A loop cannot index registers, so they move down instead.
  template <class Work>
  WARPRING_FN void each_after_first(Recipe recipe, Work work) {
    WARPRING_NO_UNROLL
    for (u32 rank = 1; rank < min(u32(recipe.size), N); rank++) {
      work(of[1]);
      WARPRING_UNROLL
      for (u32 at = 1; at + 1 < N; at++) of[at] = of[at + 1];
    }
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

  template <u32 N>
  static WARPRING_FN uint4 reduce(Recipe recipe, Units<N> units) {
    Floats total(units.of[0]);
    units.each_after_first(recipe, [&](uint4 unit) {
      const Floats next(unit);
      recipe.op <= AVERAGE ? total.add(next)
                           : total.each([&](Wide a, u32 k) { return fold(recipe.op, a, next.values[k]); });
    });
    if (recipe.op == AVERAGE) total.each([&](Wide value, u32) { return value / Wide(recipe.size); });
    return total.packed();
  }

  // Never fused with an addition, which would round one rank's own values differently.
  static WARPRING_FN float times(float a, float b) { return __fmul_rn(a, b); }
  static WARPRING_FN double times(double a, double b) { return __dmul_rn(a, b); }
};

// They accumulate in f32.
struct ByteFloats : ByteFloat {
  using ByteFloat::ByteFloat;

  // Four at a time, which leaves registers for the units.
  template <u32 N>
  WARPRING_FN uint4 reduce(Recipe recipe, Units<N> units) const {
    uint4 result = {};
    WARPRING_NO_UNROLL
    for (u32 at = 0; at < 4; at++) {
      const auto widened = [&](uint4 unit, u32 k) { return widen(word_of(unit, at) >> 8 * k); };
      Floats<F32> total(uint4{});
      total.each([&](float, u32 k) { return widened(units.of[0], k); });
      Units<N>(units).each_after_first(recipe, [&](uint4 unit) {
        total.each([&](float a, u32 k) { return total.fold(recipe.op, a, widened(unit, k)); });
      });
      u32 word = 0;
      WARPRING_UNROLL
      for (u32 k = 0; k < 4; k++)
        word |= narrow(recipe.op == AVERAGE ? total.values[k] / recipe.size : total.values[k]) << 8 * k;
      result = {result.y, result.z, result.w, word};
    }
    return result;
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
  static WARPRING_FN uint4 each(uint4 one, uint4 other, Fold fold) {
    Packed total = {one}, next = {other};
    WARPRING_UNROLL
    for (u32 k = 0; k < COUNT; k++) total.items[k] = fold(total.items[k], next.items[k]);
    return total.unit;
  }

  static WARPRING_FN uint4 fold(Recipe recipe, uint4 one, uint4 other) {
    // It turns either order into that of unsigned numbers.
    const Item key = (recipe.dtype <= u32(DType::I64) ? SIGN : 0) ^ (recipe.op == MIN ? 0 : ~Item(0));
    return recipe.op == SUM ? each(one, other, [](Item a, Item b) { return a + b; })
           : recipe.op == PRODUCT
               ? each(one, other, [](Item a, Item b) { return 1u * a * b; })
               : each(one, other, [&](Item a, Item b) { return Item(a ^ key) < Item(b ^ key) ? a : b; });
  }
};

__device__ __noinline__ uint4 fold_integers(Recipe recipe, uint4 one, uint4 other) {
  const u32 op = recipe.op, bytes = recipe.item_bytes;
  const auto bitwise = [&](u32 a, u32 b) { return op == AND ? a & b : op == OR ? a | b : a ^ b; };
  return op >= AND    ? Integers<u32>::each(one, other, bitwise)
         : bytes == 8 ? Integers<u64>::fold(recipe, one, other)
         : bytes == 4 ? Integers<u32>::fold(recipe, one, other)
         : bytes == 2 ? Integers<unsigned short>::fold(recipe, one, other)
                      : Integers<u8>::fold(recipe, one, other);
}

// It rounds towards zero.
template <u32 N>
WARPRING_FN uint4 mean_of_integers(Recipe recipe, Units<N> units) {
  const u32 spare = 64 - 8 * recipe.item_bytes;
  const bool is_signed = recipe.dtype <= u32(DType::I64);
  u64 low = 0, high = 0;
  WARPRING_NO_UNROLL
  for (u32 at = 0; at < UNIT; at += recipe.item_bytes) {
    const auto item_of = [&](uint4 unit) {
      const u64 at_top = (at < 8 ? words_of(unit).first : words_of(unit).second) >> at % 8 * 8 << spare;
      return is_signed ? u64((long long)at_top >> spare) : at_top >> spare;
    };
    u64 total = item_of(units.of[0]);
    Units<N>(units).each_after_first(recipe, [&](uint4 unit) { total += item_of(unit); });
    const bool is_negative = is_signed && total >> 63;
    const u64 mean = (is_negative ? -total : total) / recipe.size;
    const u64 bits = (is_negative ? -mean : mean) << spare >> spare << at % 8 * 8;
    low |= at < 8 ? bits : 0;
    high |= at < 8 ? 0 : bits;
  }
  return unit_of(low, high);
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

__device__ __noinline__ uint4 scaled(u32 dtype, double factor, uint4 unit) {
  return for_float(dtype, [&](auto type) {
    Floats<decltype(type)> values(unit);
    values.scale(factor);
    return values.packed();
  });
}

// What a rank puts into the reduction.
WARPRING_FN uint4 contribution(const Exchange& exchange, uint4 unit) {
  return WARPRING_LIKELY(exchange.op != PRE_MUL_SUM) ? unit : scaled(exchange.dtype, factor_of(exchange), unit);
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

template <u32 N>
__device__ __noinline__ uint4 reduce_floats(Recipe recipe, Units<N> units) {
  return for_float(recipe.dtype, [&](auto type) { return Floats<decltype(type)>::reduce(recipe, units); });
}

// These need a wider accumulator for each of many items.
template <u32 N>
__device__ __noinline__ uint4 reduce_by_item(Recipe recipe, Units<N> units) {
  if (recipe.dtype > u32(DType::F8E5M2)) return mean_of_integers(recipe, units);
  return ByteFloats(recipe.dtype == u32(DType::F8E4M3)).reduce(recipe, units);
}

// Where both apply, it gives the same bits.
struct AnyReduction {
  static constexpr bool is_general = true;

  template <u32 N>
  static WARPRING_FN uint4 reduce(const Exchange& exchange, const uint4 (&from)[N]) {
    const Recipe recipe = {u8(exchange.op), u8(exchange.dtype), u8(exchange.item_bytes), u8(exchange.size)};
    Units<N> units;
    each_of<N>(~0u, [&](u32 rank) { units.of[rank] = from[rank]; });
    if (recipe.dtype <= u32(DType::BF16)) return reduce_floats(recipe, units);
    if (recipe.dtype <= u32(DType::F8E5M2) || recipe.op == AVERAGE) return reduce_by_item(recipe, units);
    uint4 total = from[0];
    each_of<N>((1 << recipe.size) - 2, [&](u32 rank) { total = fold_integers(recipe, total, from[rank]); });
    return total;
  }
};

}  // namespace warpring::detail
