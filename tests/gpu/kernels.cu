// A user's kernels, for the GPU tests. The toolchain tests compile them with nvcc too.
#include "warpring.cuh"

using namespace warpring;

__device__ void dawdle(u64 nanoseconds) {
  for (u64 slept = 0; slept < nanoseconds; slept += 10000) __nanosleep(10000);
}

extern "C" __global__ void delay(u64 nanoseconds) { dawdle(nanoseconds); }

// One message of `count` floats that the blocks write together, doubled on the way in. Block 0 is late.
extern "C" __global__ void scale_into_ring(RingConfig ring, const float* from, u64 count, u64 late_ns) {
  const u64 first = load_cursor(ring), bytes = count * 4, slots = (bytes + ring.slot_bytes - 1) / ring.slot_bytes;
  const auto twice = [](void* to, const float* from, u64 bytes) {
    for (u32 at = threadIdx.x; at < bytes / 4; at += blockDim.x) ((float*)to)[at] = 2 * from[at];
  };
  for (u64 slot = blockIdx.x; slot < slots; slot += gridDim.x) {
    if (wait_for_credit<Block>(ring, first + slot) != Status::Ok) return;
    if (blockIdx.x == 0) dawdle(late_ns);
    const u64 at = slot * ring.slot_bytes;
    copy_into_slot<Block>(make_slot_view(ring, first + slot), from + at / 4, min(ring.slot_bytes, bytes - at), twice);
    publish_slot<Block>(ring, first + slot, Header::bytes(bytes).with_dtype(DType::F32), first);
  }
}

// Adds a message of `slots` slots to `sums`, a warp for each slot, so that slots are released out of order.
extern "C" __global__ void add_from_ring(RingConfig ring, float* sums, u64 slots) {
  const u64 first = load_cursor(ring);
  const auto add = [](float* to, const void* from, u64 bytes) {
    for (u32 at = Warp::rank(); at < bytes / 4; at += 32) to[at] += ((const float*)from)[at];
  };
  for (u64 slot = threadIdx.x / 32; slot < slots; slot += blockDim.x / 32) {
    Header header;
    u64 bytes;
    if (wait_for_slot<Warp>(ring, first + slot, header, bytes) != Status::Ok) return;
    if (threadIdx.x < 32) dawdle(200000);
    copy_from_slot<Warp>(make_slot_view(ring, first + slot), sums + slot * ring.slot_bytes / 4, bytes, add);
    if (release_slot<Warp>(ring, first + slot) != Status::Ok) return;
  }
  __syncthreads();
  if (threadIdx.x == 0) store_cursor(ring, first + slots);
}

// Mostly packets of every length; one in 16 takes a slot, and one in 1024 several.
__device__ u32 soak_length(u64 number) {
  const u32 hash = u32(number * 0x9e3779b97f4a7c15 >> 40);
  return hash % 1024 == 0 ? 65 + (hash >> 10) % 600 : hash % 16 == 0 ? 17 + (hash >> 10) % 48 : (hash >> 10) % 17;
}

__device__ u64 soak_word(u64 number, u32 word) { return (number * 97 + word + 1) * 0xd6e8feb86659fd93; }

extern "C" __global__ void soak_send(RingConfig ring, u64 count) {
  __shared__ u64 words[96];
  Producer<Thread> tx(ring);
  for (u64 number = 0; number < count; number++) {
    const u32 length = soak_length(number);
    for (u32 word = 0; word * 8 < length; word++) words[word] = soak_word(number, word);
    if (tx.send(words, length) != Status::Ok) return;
  }
  tx.close();
}

// results: messages received, messages that were wrong, and the status that ended the loop.
extern "C" __global__ void soak_recv(RingConfig ring, u64* results) {
  __shared__ u64 words[96];
  Consumer<Thread> rx(ring);
  u64 number = 0, wrong = 0;
  Header header;
  Status status;
  for (; (status = rx.recv(words, sizeof words, header)) == Status::Ok; number++) {
    const u32 length = soak_length(number);
    u64 differs = header.length ^ length;
    for (u32 word = 0; word * 8 < length; word++)
      differs |= (words[word] ^ soak_word(number, word)) << (word * 8 + 8 > length ? 64 - length % 8 * 8 : 0);
    wrong += differs != 0;
  }
  results[0] = number, results[1] = wrong, results[2] = u64(status);
}
