// The ring's work, done by a spare block beside a message's kernel. It comes before each of the other sources.
//
// Stream order does the rest: the kernel before has finished with its slot, and the next starts after this wait.
// A failure is final for its end, and the host finds it with `check`.
#include "warpring.cuh"

using warpring::u32;
using warpring::u64;

constexpr u64 NO_POSITION = ~0ull;

// As in errand.rs.
struct Errand {
  warpring::RingConfig ring;
  u64 finished, next, message_bytes;
};

// Here and below, two warps take the two steps at once.
__device__ __forceinline__ void release_and_wait(const Errand& errand) {
  if (threadIdx.x == 0 && errand.finished != NO_POSITION) {
    warpring::release_slot(errand.ring, errand.finished);
    warpring::store_cursor(errand.ring, errand.finished + 1);
  }
  warpring::Header header;
  u64 bytes;
  if (threadIdx.x == 32 && errand.next != NO_POSITION) warpring::wait_for_slot(errand.ring, errand.next, header, bytes);
}

__device__ __forceinline__ void publish_and_wait(const Errand& errand) {
  // This wait returns at once. It only tells whether the earlier one for the same slot failed.
  if (threadIdx.x == 0 && errand.finished != NO_POSITION &&
      warpring::wait_for_credit(errand.ring, errand.finished) == warpring::Status::Ok) {
    const auto header = warpring::Header::bytes(errand.message_bytes).with_dtype(warpring::DType::F16);
    warpring::publish_slot(errand.ring, errand.finished, header.with_tag(errand.finished));
    warpring::store_cursor(errand.ring, errand.finished + 1);
  }
  if (threadIdx.x == 32 && errand.next != NO_POSITION) warpring::wait_for_credit(errand.ring, errand.next);
}

#ifdef ALONE
extern "C" __global__ void errand_alone(const __grid_constant__ Errand errand) { ALONE(errand); }
#endif
