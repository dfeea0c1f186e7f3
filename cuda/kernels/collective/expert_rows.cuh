// What a dispatch and a combine do with their rows, however those travel.
// A dispatch is an all-gather of the ranks' rows and a combine a reduce-scatter, both with holes: a row has its place
// in a slot whether or not it goes to that rank. So no place in a slot rests on a count.
#pragma once
#include "numbers.cuh"
#include "routing.cuh"

namespace warpring::detail {

template <class Work>
WARPRING_FN auto for_row_type(u32 dtype, Work work) {
  return dtype == u32(DType::BF16) ? work(BF16{}) : dtype == u32(DType::F16) ? work(F16{}) : work(F32{});
}

// Adding it changes no bit.
WARPRING_FN uint4 negative_zeros(bool is_f32) {
  const u32 word = is_f32 ? 0x80000000 : 0x80008000;
  return {word, word, word, word};
}

template <u32 STRIPS>
struct Held {
  uint4 units[STRIPS];
};

template <class Float, u32 STRIPS>
struct Sum {
  struct Part {
    Floats<Float> floats = negative_zeros(sizeof(typename Float::Item) == 4);
  } parts[STRIPS];

  // Adds `load(at)` for each bit of `terms`, in order.
  template <u32 IN_FLIGHT, class Load>
  WARPRING_FN void add(u32 terms, Load load) {
    WARPRING_NO_UNROLL
    while (terms) {
      Held<STRIPS> held[IN_FLIGHT];
      const u32 count = __popc(terms);
      each_of<IN_FLIGHT>(~0u, [&](u32 k) {
        if (k == 0 || k < count) held[k] = load(first_of(terms)), terms &= terms - 1;
      });
      each_of<IN_FLIGHT>(~0u, [&](u32 k) {
        if (k == 0 || k < count) each_of<STRIPS>(~0u, [&](u32 at) { parts[at].floats.add(held[k].units[at]); });
      });
    }
  }

  WARPRING_FN Held<STRIPS> packed() const {
    Held<STRIPS> held;
    each_of<STRIPS>(~0u, [&](u32 at) { held.units[at] = parts[at].floats.packed(); });
    return held;
  }
};

// What one warp moves of each rank's row with one index: `STRIPS` units for each thread, or one weight.
// With `ALIGNED`, every row and every row of scales is whole aligned units.
template <u32 STRIPS, bool ALIGNED>
struct Stretch {
  u32 row;
  bool is_weights;
  // Where this thread starts in the rank's own row and in the first place, and the bytes of the row from there on.
  u8 *own, *placed;
  int left;
  u32 step;

  WARPRING_FN Stretch(const Experts& experts, u32 index) : row(experts.stretches.into(index)) {
    const u32 in_row = index - row * experts.stretches.by;
    is_weights = in_row >= experts.parts[Experts::WEIGHTS].first_stretch;
    const RowPart& part = experts.parts[is_weights + (in_row >= experts.parts[1].first_stretch)];
    const u32 in_part = in_row - part.first_stretch;
    const u32 at = is_weights ? 4 * (in_part * WARP + in_warp()) : in_part * STRIPS * STRIP + in_warp() * UNIT;
    step = part.bytes, left = step - at;
    own = part.own + u64(row) * step + at, placed = part.placed + at;
  }

  WARPRING_FN u32 pick() const { return (step - left) / 4; }
  WARPRING_FN u8* at_place(u32 place) const { return placed + u64(place) * step; }

  // For a thread that has some bytes left.
  WARPRING_FN uint4 load_first(const u8* from) const {
    return ALIGNED ? __ldcg((const uint4*)from) : load_unit(from, left);
  }

  template <class Access = ThroughL2>
  WARPRING_FN Held<STRIPS> load(const u8* from) const {
    Held<STRIPS> held = {};
    each_of<STRIPS>(~0u, [&](u32 k) {
      if (left <= int(k * STRIP)) return;
      held.units[k] =
          ALIGNED ? Access::load((const uint4*)from + k * WARP) : load_unit(from + k * STRIP, left - k * STRIP);
    });
    return held;
  }

  template <class Access = ThroughL2>
  WARPRING_FN void store(u8* to, const Held<STRIPS>& held) const {
    each_of<STRIPS>(~0u, [&](u32 k) {
      if (left <= int(k * STRIP)) return;
      ALIGNED ? Access::store((uint4*)to + k * WARP, held.units[k])
              : store_unit(to + k * STRIP, left - k * STRIP, held.units[k]);
    });
  }

  // In these two, each thread has one of the row's places, and `threads` has a bit for each whose place is one.
  template <class Access = ThroughL2>
  WARPRING_FN void scatter(u32 threads, u32 place, const Held<STRIPS>& held) const {
    WARPRING_NO_UNROLL
    for (; threads; threads &= threads - 1)
      store<Access>(at_place(__shfl_sync(WHOLE_WARP, place, first_of(threads))), held);
  }

  template <class Access = ThroughL2>
  WARPRING_FN Held<STRIPS> load_place(u32 thread, u32 place) const {
    return load<Access>(at_place(__shfl_sync(WHOLE_WARP, place, thread)));
  }

  WARPRING_FN u32* weight_at(const Experts& experts, u32 place) const {
    return (u32*)(experts.is_flat() ? at_place(place) : experts.parts[Experts::WEIGHTS].placed + 4ull * place);
  }

  // A weight travels with its expert's id.
  WARPRING_FN void store_weight(const Exchange& exchange, const Experts& experts, u32 place, uint4 unit) const {
    const u32 expert = unit.y - exchange.rank * experts.local.by;
    const bool is_here = expert < experts.local.by;
    *weight_at(experts, place) = is_here ? unit.x : 0;
    if (experts.placed_picks) experts.placed_picks[u64(place) * experts.picks.by + pick()] = is_here ? int(expert) : -1;
  }
};

// A place beyond the room is none, so even a table that was never filled leads nowhere.
WARPRING_FN u32 threads_with_places(const Experts& experts, u32 place) {
  return __ballot_sync(WHOLE_WARP, place < experts.room);
}

WARPRING_FN bool has_room(const Exchange& exchange, const Experts& experts, u32 total) {
  if (WARPRING_LIKELY(total <= experts.room)) return true;
  return fail_group(exchange, NO_ROOM, exchange.rank, u64(total) << 32 | experts.room), false;
}

// `warp` is one of `warps` in all of the call's lanes.
__device__ __noinline__ void clear_rows(const Experts& experts, u32* words, u32 warp, u32 warps) {
  const Table table = {experts, words};
  const u32 total = words[Table::TOTAL], in_gap = max(experts.alignment, 1u) - 1, gaps = experts.local.by * in_gap;
  WARPRING_NO_UNROLL
  for (u32 at = warp; at < gaps + (experts.clears ? experts.room - total : 0); at += warps) {
    u32 row = total + (at - gaps);
    if (at < gaps) {
      const u32 expert = at / in_gap;
      row = (expert ? table.ends()[expert - 1] : 0) + table.counts()[expert] + at % in_gap;
      if (row >= min(table.ends()[expert], experts.room)) continue;
      if (u32* weights = (u32*)experts.parts[Experts::WEIGHTS].placed) weights[row] = 0;
    }
    WARPRING_NO_UNROLL
    for (const RowPart* part = experts.parts; part < experts.parts + Experts::WEIGHTS; part++) {
      WARPRING_NO_UNROLL
      for (u32 offset = in_warp() * UNIT; offset < part->bytes; offset += STRIP)
        store_unit(part->placed + u64(row) * part->bytes + offset, part->bytes - offset, {});
    }
  }
}

// What a dispatch leaves between the experts' rows, and after the last. `thread` is one of `threads` in all its lanes.
WARPRING_FN void clear_unused(Table table, u32 total, u32 thread, u32 threads) {
  const Experts& experts = table.experts;
  const u32 of_row = experts.is_flat() ? experts.picks.by : 1;
  u32* weights = (u32*)experts.parts[Experts::WEIGHTS].placed;
  WARPRING_NO_UNROLL
  for (u64 at = u64(total) * of_row + thread; weights && at < u64(experts.room) * of_row; at += threads) {
    weights[at] = 0;
    if (experts.placed_picks) experts.placed_picks[at] = -1;
  }
  if (experts.clears || experts.alignment > 1) clear_rows(experts, table.words, thread / WARP, threads / WARP);
}

WARPRING_FN void spoil_bytes(void* to, u64 bytes, u32 threads) {
  WARPRING_NO_UNROLL
  for (u64 at = threadIdx.x * UNIT; to && at < bytes; at += threads * UNIT)
    store_unit((u8*)to + at, min(bytes - at, u64(UNIT)), spoiled_unit());
}

// So that a failed call cannot pass for a result.
__device__ __noinline__ void spoil_rows(const Experts& experts, bool is_combine, u32 threads) {
  WARPRING_NO_UNROLL
  for (u32 at = 0; at <= Experts::WEIGHTS; at++) {
    const RowPart& part = experts.parts[at];
    const u64 placed = at == Experts::WEIGHTS && !experts.is_flat() ? 4 : part.bytes;
    spoil_bytes(is_combine ? part.own : part.placed,
                is_combine ? u64(experts.rows) * part.bytes : experts.room * placed, threads);
  }
  spoil_bytes(experts.placed_picks, 8ull * experts.room * experts.picks.by, threads);
}

}  // namespace warpring::detail
