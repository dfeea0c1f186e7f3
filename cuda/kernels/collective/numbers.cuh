// How values combine. src/group/reduce.rs has the same rules.
#pragma once
#include "rounds.cuh"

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
    return wide != wide ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

// `COUNT` values in their accumulators. They come from a `Unit` of memory, and go back to one.
template <class Float, class UnitType>
struct Floats {
  using Unit = UnitType;
  using Item = typename Float::Item;
  using Wide = typename Float::Wide;
  static constexpr u32 COUNT = sizeof(Unit) / sizeof(Item);
  union Packed {
    Unit unit;
    Item items[COUNT];
  };
  Wide values[COUNT];

  static WARPRING_FN u32 bytes(const Exchange&) { return sizeof(Unit); }
  static WARPRING_FN Unit load(const Exchange&, const u8* from) { return __ldcg((const Unit*)from); }
  static WARPRING_FN void store(const Exchange&, u8* to, Unit unit) { __stcg((Unit*)to, unit); }

  template <class Change>
  WARPRING_FN void each(Change change) {
    WARPRING_UNROLL
    for (u32 k = 0; k < COUNT; k++) values[k] = change(values[k], k);
  }

  WARPRING_FN Floats(const Exchange&, Unit unit) {
    const Packed packed = {unit};
    each([&](Wide, u32 k) { return Float::widen(packed.items[k]); });
  }

  WARPRING_FN Unit packed() const {
    Packed packed;
    WARPRING_UNROLL
    for (u32 k = 0; k < COUNT; k++) packed.items[k] = Float::narrow(values[k]);
    return packed.unit;
  }

  // What a rank puts into the reduction.
  static WARPRING_FN Unit contribution(const Exchange& exchange, Unit unit) {
    if (exchange.op != PRE_MUL_SUM) return unit;
    Floats scaled(exchange, unit);
    scaled.each([&](Wide value, u32) { return times(value, Wide(exchange.factor)); });
    return scaled.packed();
  }

  WARPRING_FN void fold(const Exchange& exchange, Unit unit) {
    const Floats next(exchange, unit);
    const u32 op = exchange.op;
    if (op <= AVERAGE) return each([&](Wide a, u32 k) { return a + next.values[k]; });
    each([&](Wide a, u32 k) {
      const Wide b = next.values[k];
      return op == PRODUCT ? times(a, b) : a != a || (op == MIN ? a < b : a > b) ? a : b;
    });
  }

  WARPRING_FN Unit result(const Exchange& exchange) {
    if (exchange.op == AVERAGE) each([&](Wide value, u32) { return value / Wide(exchange.size); });
    return packed();
  }

  // Never fused with an addition, which would round one rank's own values differently.
  static WARPRING_FN float times(float a, float b) { return __fmul_rn(a, b); }
  static WARPRING_FN double times(double a, double b) { return __dmul_rn(a, b); }
};

// One integer of any width.
struct Integer {
  using Unit = long long;
  Unit value;

  static WARPRING_FN u32 bytes(const Exchange& exchange) { return exchange.item_bytes; }

  static WARPRING_FN Unit load(const Exchange& exchange, const u8* from) {
    const u32 spare = 64 - 8 * bytes(exchange);
    const u64 bits = spare == 0    ? __ldcg((const u64*)from)
                     : spare == 32 ? __ldcg((const u32*)from)
                     : spare == 48 ? __ldcg((const unsigned short*)from)
                                   : __ldcg(from);
    return exchange.dtype <= u32(DType::I64) ? Unit(bits << spare) >> spare : Unit(bits);
  }

  static WARPRING_FN void store(const Exchange& exchange, u8* to, Unit unit) {
    if (bytes(exchange) == 8) *(u64*)to = unit;
    if (bytes(exchange) == 4) *(u32*)to = unit;
    if (bytes(exchange) == 2) *(unsigned short*)to = unit;
    if (bytes(exchange) == 1) *to = unit;
  }

  WARPRING_FN Integer(const Exchange&, Unit unit) : value(unit) {}
  static WARPRING_FN Unit contribution(const Exchange&, Unit unit) { return unit; }

  WARPRING_FN void fold(const Exchange& exchange, Unit next) {
    const u64 a = value, b = next;
    const bool is_less = exchange.dtype == u32(DType::U64) ? a < b : value < next;
    const u32 op = exchange.op;
    value = op <= AVERAGE   ? a + b
            : op == PRODUCT ? a * b
            : op <= MAX     ? (is_less == (op == MIN) ? a : b)
            : op == AND     ? a & b
            : op == OR      ? a | b
                            : a ^ b;
  }

  WARPRING_FN Unit result(const Exchange& exchange) const {
    if (exchange.op != AVERAGE) return value;
    return exchange.dtype == u32(DType::U64) ? Unit(u64(value) / exchange.size) : value / Unit(exchange.size);
  }
};

}  // namespace warpring::detail
