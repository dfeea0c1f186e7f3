// Who takes part in a call, and how they copy together. Every member of the group makes the call
// with the same arguments, and all get the same result.
#ifndef WARPRING_GROUP_CUH
#define WARPRING_GROUP_CUH

namespace warpring {

struct Thread {
  static constexpr bool is_alone = true;
  static WARPRING_FN u32 rank() { return 0; }
  static WARPRING_FN u32 size() { return 1; }
  static WARPRING_FN void sync() {}
  // Syncs, and gives everyone the value of rank 0.
  static WARPRING_FN u64 share(u64 value) { return value; }
};

#ifdef __CUDACC__

struct Block {
  static constexpr bool is_alone = false;
  static WARPRING_FN u32 rank() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
  static WARPRING_FN u32 size() { return blockDim.x * blockDim.y * blockDim.z; }
  static WARPRING_FN void sync() { __syncthreads(); }
  static WARPRING_FN u64 share(u64 value) {
    __shared__ u64 shared;
    if (rank() == 0) shared = value;
    sync();
    value = shared;
    sync();
    return value;
  }
};

// All 32 lanes of one warp.
struct Warp {
  static constexpr bool is_alone = false;
  static WARPRING_FN u32 rank() { return Block::rank() % 32; }
  static WARPRING_FN u32 size() { return 32; }
  static WARPRING_FN void sync() { __syncwarp(); }
  static WARPRING_FN u64 share(u64 value) {
    sync();
    return __shfl_sync(~0u, value, 0);
  }
};

#endif

namespace detail {

#ifdef __CUDACC__

struct PlainAccess {
  template <class Unit>
  static WARPRING_FN Unit load(const Unit* from) {
    return *from;
  }
  template <class Unit>
  static WARPRING_FN void store(Unit* to, Unit value) {
    *to = value;
  }
};

// Loads in flight for each thread. The `bandwidth` benchmark set it.
constexpr u32 DEPTH = 4;

template <class Unit, class Group, class Access>
WARPRING_FN void copy_units(u8* to, const u8* from, u32 bytes) {
  // Both sides are equally far from a Unit boundary; single bytes cover what lies outside whole units.
  const u32 head = min(bytes, u32(-(u64)to % sizeof(Unit))), count = (bytes - head) / sizeof(Unit);
  const u32 body = count * sizeof(Unit), step = Group::size();
  const Unit* source = (const Unit*)(from + head);
  Unit* target = (Unit*)(to + head);
  u32 at = Group::rank();
  WARPRING_NO_UNROLL
  for (; at + (DEPTH - 1) * step < count; at += DEPTH * step) {
    Unit held[DEPTH];
    WARPRING_UNROLL
    for (u32 k = 0; k < DEPTH; k++) held[k] = Access::load(source + (at + k * step));
    WARPRING_UNROLL
    for (u32 k = 0; k < DEPTH; k++) Access::store(target + (at + k * step), held[k]);
  }
  WARPRING_NO_UNROLL
  for (; at < count; at += step) Access::store(target + at, Access::load(source + at));
  WARPRING_NO_UNROLL
  for (at = Group::rank(); at < bytes - body; at += step) {
    const u32 outside = at < head ? at : at + body;
    to[outside] = from[outside];
  }
}

template <class Group, class Access = PlainAccess>
WARPRING_FN void copy_bytes(u8* to, const u8* from, u32 bytes) {
  const u32 skew = u32((u64)to ^ (u64)from);
  if (skew % 16 == 0)
    copy_units<uint4, Group, Access>(to, from, bytes);
  else if (skew % 4 == 0)
    copy_units<u32, Group, Access>(to, from, bytes);
  else if (skew % 2 == 0)
    copy_units<unsigned short, Group, Access>(to, from, bytes);
  else
    copy_units<u8, Group, Access>(to, from, bytes);
}

#else

template <class Group>
inline void copy_bytes(u8* to, const u8* from, u32 bytes) {
  if (bytes) __builtin_memcpy(to, from, bytes);
}

#endif

}  // namespace detail

// The default copy function: the widest accesses that the two addresses allow.
template <class Group>
struct CopyBytes {
  WARPRING_FN void operator()(void* to, const void* from, u64 bytes) const {
    detail::copy_bytes<Group>((u8*)to, (const u8*)from, u32(bytes));
  }
};

// Every member calls `copy(to, from, bytes)` and does its share. `bytes` counts the slot's side, so
// `copy` may cast, scale or accumulate. The copy is complete for the whole group on return.
template <class Group = Thread, class Source, class Copy = CopyBytes<Group>>
WARPRING_FN void copy_into_slot(const SlotView& slot, const Source* from, u64 bytes, Copy copy = Copy()) {
  copy(slot.data, from, bytes);
  Group::sync();
}

template <class Group = Thread, class Target, class Copy = CopyBytes<Group>>
WARPRING_FN void copy_from_slot(const SlotView& slot, Target* to, u64 bytes, Copy copy = Copy()) {
  copy(to, (const u8*)slot.data, bytes);
  Group::sync();
}

}  // namespace warpring
#endif
