// Copies a list of strided boxes, and casts their floats. Mirrors src/cuda/boxes.rs.
#pragma once
#include "../common/floats.cuh"
#include "copy.cuh"

namespace warpring::detail {

struct BoxList {
  static constexpr u32 LISTED = 160, THREADS = 256, DEPTH = 4, WIDE = 4;
  // The innermost axis comes first. An *item* is what a thread moves at once: `width` bytes, or that many floats.
  struct Box {
    u8* to;
    const u8* from;
    u64 to_steps[3], from_steps[3];
    u32 lengths[2], items, end_block, width;
    DType to_type, from_type;
  } boxes[LISTED];
};

static_assert(sizeof(BoxList::Box) == 88, "layout");

// One thread's items.
struct Places {
  u8* to[BoxList::DEPTH];
  const u8* from[BoxList::DEPTH];
  u32 count = 0;

  WARPRING_FN Places(const BoxList::Box& box, u32 block) {
    WARPRING_UNROLL
    for (u32 k = 0; k < BoxList::DEPTH; k++) {
      const u32 item = (block * BoxList::DEPTH + k) * BoxList::THREADS + threadIdx.x;
      const u32 row = item / box.lengths[0], x = item - row * box.lengths[0];
      const u32 z = row < box.lengths[1] ? 0 : row / box.lengths[1], y = row - z * box.lengths[1];
      to[k] = box.to + x * box.to_steps[0] + y * box.to_steps[1] + z * box.to_steps[2];
      from[k] = box.from + x * box.from_steps[0] + y * box.from_steps[1] + z * box.from_steps[2];
      count += item < box.items;
    }
  }

  template <class Work>
  WARPRING_FN void each(Work work) const {
    WARPRING_UNROLL
    for (u32 k = 0; k < BoxList::DEPTH; k++)
      if (k < count) work(k);
  }
};

// Both sides are touched once, so neither should stay in L2.
template <class Unit>
WARPRING_FN void copy_items(const Places& places) {
  Unit units[BoxList::DEPTH];
  places.each([&](u32 k) { units[k] = __ldcs((const Unit*)places.from[k]); });
  places.each([&](u32 k) { __stcs((Unit*)places.to[k], units[k]); });
}

template <class Item, u32 N>
struct alignas(sizeof(Item) * N < 16 ? sizeof(Item) * N : 16) Items {
  Item of[N];
};

// Every cast goes through f32, as PyTorch's do.
template <u32 N>
struct Cast {
  float values[BoxList::DEPTH][N];

  template <class Item, class Widen>
  WARPRING_FN void load(const Places& places, Widen widen) {
    Items<Item, N> items[BoxList::DEPTH];
    places.each([&](u32 k) { items[k] = *(const Items<Item, N>*)places.from[k]; });
    places.each([&](u32 k) {
      WARPRING_UNROLL
      for (u32 at = 0; at < N; at++) values[k][at] = widen(items[k].of[at]);
    });
  }

  template <class Item, class Narrow>
  WARPRING_FN void store(const Places& places, Narrow narrow) const {
    places.each([&](u32 k) {
      Items<Item, N> items;
      WARPRING_UNROLL
      for (u32 at = 0; at < N; at++) items.of[at] = narrow(values[k][at]);
      *(Items<Item, N>*)places.to[k] = items;
    });
  }

  WARPRING_FN void run(const Places& places, DType from, DType to) {
    using Half = unsigned short;
    switch (from) {
      case DType::F64:
        // One at a time, which leaves registers for the other types.
        if constexpr (N == 1) load<double>(places, [](double item) { return float(item); });
        break;
      case DType::F32:
        load<float>(places, [](float item) { return item; });
        break;
      case DType::F16:
        load<Half>(places, [](Half item) { return F16::widen({item}, 0); });
        break;
      case DType::BF16:
        load<Half>(places, [](Half item) { return BF16::widen({item}, 0); });
        break;
      default:
        load<u8>(places, [&](u8 item) { return ByteFloat(from == DType::F8E4M3).widen(item); });
    }
    switch (to) {
      case DType::F64:
        return store<double>(places, [](float value) { return double(value); });
      case DType::F32:
        return store<float>(places, [](float value) { return value; });
      case DType::F16:
        return store<Half>(places, [](float value) { return F16::narrow(value); });
      case DType::BF16:
        return store<Half>(places, [](float value) { return BF16::narrow(value); });
      default:
        return store<u8>(places, [&](float value) { return ByteFloat(to == DType::F8E4M3).narrow(value); });
    }
  }
};

WARPRING_FN void copy_boxes(const BoxList& list) {
  const u32 index = entry_of_block(list.boxes);
  const BoxList::Box& box = list.boxes[index];
  const Places places(box, blockIdx.x - (index ? list.boxes[index - 1].end_block : 0));
  if (box.from_type != DType::None)
    return box.width == 1 ? Cast<1>().run(places, box.from_type, box.to_type)
                          : Cast<BoxList::WIDE>().run(places, box.from_type, box.to_type);
  switch (box.width) {
    case 16:
      return copy_items<uint4>(places);
    case 8:
      return copy_items<u64>(places);
    case 4:
      return copy_items<u32>(places);
    case 2:
      return copy_items<unsigned short>(places);
    default:
      return copy_items<u8>(places);
  }
}

}  // namespace warpring::detail
