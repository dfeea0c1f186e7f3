// How values combine. src/group/reduce.rs has the same rules.
#pragma once
#include "units.cuh"

namespace warpring::detail {

enum Op : u32 { SUM, PRE_MUL_SUM, AVERAGE, PRODUCT, MIN, MAX, AND, OR, XOR };

struct F64 {
  using Item = double;
  using Wide = double;
  static WARPRING_FN Wide widen(Item item) { return item; }
  static WARPRING_FN Item narrow(Wide wide) { return wide; }
};

struct F32 {
  using Item = float;
  using Wide = float;
  static WARPRING_FN Wide widen(Item item) { return item; }
  static WARPRING_FN Item narrow(Wide wide) { return wide; }
};

struct F16 {
  using Item = unsigned short;
  using Wide = float;
  static WARPRING_FN Wide widen(Item item) {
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
  static WARPRING_FN Wide widen(Item item) { return __uint_as_float(u32(item) << 16); }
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
  static constexpr bool reduces = true;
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
    const Packed packed = {unit};
    each([&](Wide, u32 k) { return Float::widen(packed.items[k]); });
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

  // What a rank puts into the reduction.
  static WARPRING_FN uint4 contribution(const Exchange& exchange, uint4 unit) {
    if (WARPRING_LIKELY(exchange.op != PRE_MUL_SUM)) return unit;
    Floats scaled(unit);
    scaled.each([&](Wide value, u32) { return times(value, Wide(exchange.factor)); });
    return scaled.packed();
  }

  // In rank order, with `own` in this rank's place.
  static WARPRING_FN Floats sum(const Exchange& exchange, const Units& units, uint4 own) {
    Floats total(exchange.rank == 0 ? own : uint4(units[0]));
    WARPRING_UNROLL
    for (u32 rank = 1; rank < MOST_RANKS; rank++) {
      if (rank >= exchange.size) break;
      uint4 next = units[rank];
      if (rank == exchange.rank) next = own;
      total.add(next);
    }
    return total;
  }

  static WARPRING_FN uint4 reduce(const Exchange& exchange, const Units& units, uint4 own) {
    // Of two, four or eight, the mean by a product has the same bits as by a division.
    const bool is_quick_mean = exchange.op == AVERAGE && (exchange.size & exchange.size - 1) == 0;
    if (!WARPRING_LIKELY(exchange.op < AVERAGE || is_quick_mean))
      return reduce_in_memory(exchange, UnitsInMemory(exchange, units).units, own);
    Floats total = sum(exchange, units, own);
    if (is_quick_mean) total.each([&](Wide value, u32) { return times(value, Wide(exchange.factor)); });
    return total.packed();
  }

  static __device__ __noinline__ uint4 reduce_in_memory(const Exchange& exchange, uint4* units, uint4 own) {
    const u32 op = exchange.op;
    units[exchange.rank] = own;
    Floats total(units[0]);
    WARPRING_NO_UNROLL
    for (u32 rank = 1; rank < exchange.size; rank++) {
      const Floats next(units[rank]);
      total.each([&](Wide a, u32 k) {
        const Wide b = next.values[k];
        return op == AVERAGE ? a + b : op == PRODUCT ? times(a, b) : a != a || (op == MIN ? a < b : a > b) ? a : b;
      });
    }
    if (op == AVERAGE) total.each([&](Wide value, u32) { return value / Wide(exchange.size); });
    return total.packed();
  }

  // Never fused with an addition, which would round one rank's own values differently.
  static WARPRING_FN float times(float a, float b) { return __fmul_rn(a, b); }
  static WARPRING_FN double times(double a, double b) { return __dmul_rn(a, b); }
};

// Integers of any width. Each accumulates in 64 bits.
struct Integers {
  using Wide = long long;
  static constexpr bool reduces = true;

  static WARPRING_FN uint4 contribution(const Exchange&, uint4 unit) { return unit; }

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

  static WARPRING_FN uint4 reduce(const Exchange& exchange, const Units& units, uint4 own) {
    return reduce_in_memory(exchange, UnitsInMemory(exchange, units).units, own);
  }

  static __device__ __noinline__ uint4 reduce_in_memory(const Exchange& exchange, uint4* units, uint4 own) {
    const u32 spare = 64 - 8 * exchange.item_bytes;
    units[exchange.rank] = own;
    u64 low = 0, high = 0;
    WARPRING_NO_UNROLL
    for (u32 at = 0; at < UNIT; at += exchange.item_bytes) {
      Wide total = item_of(exchange, units[0], at);
      WARPRING_NO_UNROLL
      for (u32 rank = 1; rank < exchange.size; rank++) total = fold(exchange, total, item_of(exchange, units[rank], at));
      if (exchange.op == AVERAGE)
        total = exchange.dtype == u32(DType::U64) ? Wide(u64(total) / exchange.size) : total / Wide(exchange.size);
      const u64 bits = u64(total) << spare >> spare << at % 8 * 8;
      low |= at < 8 ? bits : 0;
      high |= at < 8 ? 0 : bits;
    }
    return unit_of(low, high);
  }
};

// For a call that only moves data.
struct Bytes {
  static constexpr bool reduces = false;
  static WARPRING_FN uint4 contribution(const Exchange&, uint4 unit) { return unit; }
};

}  // namespace warpring::detail
