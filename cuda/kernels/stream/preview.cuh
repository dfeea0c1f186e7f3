// A copy of a message's header and first bytes in host memory, where a consumer's CPU can poll it.
#pragma once
#include "../../warpring.cuh"

namespace warpring::detail {

// A flag of `RingConfig` that only stream producers get.
constexpr u32 PREVIEWS = 4;

// Mirrors src/layout/preview.rs. One for each slot follows the host page.
struct Preview {
  u64 stamp;
  Label label;
  u64 start[44];
};

constexpr u32 PAGE_BYTES = 64 << 10;
static_assert(sizeof(Preview) == 512, "layout");

// Every member calls it once the message's first slot is stamped. `word(k)` gives the payload's word k.
template <class Group, class Word>
WARPRING_FN void write_preview(const RingConfig& ring, u64 position, Header header, const u64* shape, Word word) {
  Preview* preview = (Preview*)((u8*)ring.page + PAGE_BYTES) + slot_of(ring, position);
  const u32 bytes = min(min(header.length, ring.slot_bytes), u64(sizeof preview->start));
  if (Group::rank() == 0) preview->label.header = header;
  WARPRING_NO_UNROLL
  for (u32 dim = Group::rank(); dim < header.dims(); dim += Group::size()) preview->label.shape[dim] = shape[dim];
  WARPRING_NO_UNROLL
  for (u32 at = Group::rank(); at * 8 < bytes; at += Group::size()) preview->start[at] = word(at);
  Group::sync();
  // FILLED: the preview, and the slot's own stamp, are written before this one moves.
  if (Group::rank() == 0) store_release_u64<FILLED>(&preview->stamp, position + 1);
}

template <class Group>
WARPRING_FN void preview_slot(const RingConfig& ring, u64 position, const Label& label) {
  const u64* payload = (const u64*)make_slot_view(ring, position).data;
  write_preview<Group>(ring, position, label.header, label.shape, [=](u32 at) { return __ldcg(payload + at); });
}

}  // namespace warpring::detail
