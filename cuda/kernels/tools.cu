// The kernels of the `warpring` command. They use only the public header, as a user's would.
#include "../warpring.cuh"

using namespace warpring;

// The same as src/cli/pattern.rs.
__device__ __forceinline__ u64 pattern(u64 seed, u64 word) { return ((seed << 32) + word + 1) * 0x9e3779b97f4a7c15; }

// `data` is aligned to 8 bytes. The caller is number `rank` of `size` threads.
__device__ __forceinline__ void fill_share(u8* data, u64 bytes, u64 seed, u64 rank, u64 size) {
  for (u64 word = rank; word < bytes / 8; word += size) ((u64*)data)[word] = pattern(seed, word);
  if (rank < bytes % 8) data[bytes / 8 * 8 + rank] = u8(pattern(seed, bytes / 8) >> rank * 8);
}

__device__ __forceinline__ void check_share(const u8* data, u64 bytes, u64 seed, u64 rank, u64 size, u64* wrong) {
  u64 count = rank < bytes % 8 && data[bytes / 8 * 8 + rank] != u8(pattern(seed, bytes / 8) >> rank * 8);
  for (u64 word = rank; word < bytes / 8; word += size) count += ((const u64*)data)[word] != pattern(seed, word);
  if (count) atomicAdd(wrong, count);
}

extern "C" __global__ void fill(u8* data, u64 bytes, u64 seed) {
  fill_share(data, bytes, seed, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
}

extern "C" __global__ void check(const u8* data, u64 bytes, u64 seed, u64* wrong) {
  check_share(data, bytes, seed, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x, wrong);
}

// Turns the cycles of each round into nanoseconds, since the nanosecond clock ticks coarsely.
struct Stopwatch {
  u64 started_ns = now_ns(), started_cycles = clock64();

  static __device__ __forceinline__ u64 now_ns() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
  }

  __device__ __forceinline__ void convert(u64* took, u64 rounds) const {
    const double scale = double(now_ns() - started_ns) / double(clock64() - started_cycles);
    for (u64 round = 0; round < rounds; round++) took[round] = u64(took[round] * scale + 0.5);
  }
};

// 8 bytes each way. The rounds' times add up to the whole run's.
extern "C" __global__ void __launch_bounds__(1)
    ping_word(RingConfig out, RingConfig in, u64 rounds, u64* took, u64* wrong) {
  Producer<Thread> tx(out);
  Consumer<Thread> rx(in);
  const Stopwatch stopwatch;
  u64 last = clock64(), bad = 0;
  for (u64 round = 0; round < rounds; round++) {
    const u64 sent = pattern(round, 0);
    u64 echo;
    if (tx.send(&sent, 8) != Status::Ok) return;
    const u64 now = clock64();
    took[round] = now - last;
    last = now;
    if (rx.recv(&echo, 8) != Status::Ok) return;
    bad += echo != sent;
  }
  *wrong += bad;
  stopwatch.convert(took, rounds);
}

extern "C" __global__ void __launch_bounds__(1) echo_word(RingConfig out, RingConfig in, u64 rounds) {
  Producer<Thread> tx(out);
  Consumer<Thread> rx(in);
  u64 word;
  for (u64 round = 0; round < rounds && rx.recv(&word, 8) == Status::Ok && tx.send(&word, 8) == Status::Ok; round++) {
  }
}

// Any length. Filling and checking are not timed.
extern "C" __global__ void __launch_bounds__(512)
    ping_bytes(RingConfig out, RingConfig in, u64 rounds, u64* took, u64* wrong, u8* sent, u8* echo, u64 bytes) {
  Producer<Block> tx(out);
  Consumer<Block> rx(in);
  const Stopwatch stopwatch;
  for (u64 round = 0; round < rounds; round++) {
    fill_share(sent, bytes, round, threadIdx.x, blockDim.x);
    __syncthreads();
    const u64 start = clock64();
    if (tx.send(sent, bytes) != Status::Ok || rx.recv(echo, bytes) != Status::Ok) return;
    if (threadIdx.x == 0) took[round] = clock64() - start;
    check_share(echo, bytes, round, threadIdx.x, blockDim.x, wrong);
  }
  if (threadIdx.x == 0) stopwatch.convert(took, rounds);
}

extern "C" __global__ void __launch_bounds__(512)
    echo_bytes(RingConfig out, RingConfig in, u64 rounds, u8* data, u64 bytes) {
  Producer<Block> tx(out);
  Consumer<Block> rx(in);
  for (u64 round = 0; round < rounds && rx.recv(data, bytes) == Status::Ok && tx.send(data, bytes) == Status::Ok;
       round++) {
  }
}

// One message, by as many threads as were launched: a thread, a warp or a block.
extern "C" __global__ void __launch_bounds__(512) send_one(RingConfig out, const u8* data, u64 bytes, u64 tag) {
  const Header header = tag ? Header::bytes(bytes).with_tag(tag) : Header::bytes(bytes);
  if (blockDim.x == 1)
    Producer<Thread>(out).send(data, header);
  else if (blockDim.x == 32)
    Producer<Warp>(out).send(data, header);
  else
    Producer<Block>(out).send(data, header);
}

extern "C" __global__ void __launch_bounds__(512) recv_one(RingConfig in, u8* data, u64 bytes) {
  if (blockDim.x == 1)
    Consumer<Thread>(in).recv(data, bytes);
  else if (blockDim.x == 32)
    Consumer<Warp>(in).recv(data, bytes);
  else
    Consumer<Block>(in).recv(data, bytes);
}
