// Round trips with a kernel for each send and receive.
#pragma once
#include <algorithm>

#include "pair.cuh"
#include "words.cuh"

__global__ void send_word(u64* cursor, u64* to) { put<Packet>(to, ++*cursor); }

__global__ void recv_word(u64* cursor, u64* from) { await<Packet>(from, ++*cursor, clock_ns() + 10'000'000'000); }

// Times `once` launched eagerly, then replayed from a graph.
template <typename F>
static void eager_and_graph(int side, cudaStream_t s, int rounds, F once) {
  auto all = [&] {
    for (int i = 0; i < rounds; i++) once();
  };
  auto time = [&](auto work) {
    work();
    CK(cudaStreamSynchronize(s));
    barrier();
    double t = now_us();
    work();
    CK(cudaStreamSynchronize(s));
    return (now_us() - t) / rounds;
  };
  double eager = time(all);
  cudaGraphExec_t exec = captured(s, all);
  double replay = time([&] { CK(cudaGraphLaunch(exec, s)); });
  if (side == 0) printf("eager %.2f, graph %.2f us/round trip\n", eager, replay);
}

static void launches(int side, int rounds) {
  u64 *mem = (u64*)share(side, 2 << 20), *cursors = (u64*)zeroed(4096);
  cudaStream_t s = new_stream();
  cudaFuncAttributes loaded;
  CK(cudaFuncGetAttributes(&loaded, send_word));
  CK(cudaFuncGetAttributes(&loaded, recv_word));
  eager_and_graph(side, s, rounds, [&] {
    for (int step = 0; step < 2; step++)
      (step == side ? send_word : recv_word)<<<1, 1, 0, s>>>(cursors + step * 16, mem + step * 64);
  });
}

// One slot per block and direction. A doorbell is a hint in host memory; the stamp in device memory is the truth.
__global__ void __launch_bounds__(256)
    stream_step(u64* cursors, u64* stamps, uint4* slots, uint4* user, int vecs, bool sending, u64* doorbell) {
  u64 *stamp = stamps + blockIdx.x * 16, n = cursors[blockIdx.x] + 1;
  uint4 *slot = slots + (size_t)blockIdx.x * vecs, *mine = user + (size_t)blockIdx.x * vecs;
  if (!sending && threadIdx.x == 0) await<Sys>(stamp, n, clock_ns() + 10'000'000'000);
  __syncthreads();
  for (int i = threadIdx.x; i < vecs; i += 256) {
    uint4 v = sending ? mine[i] : __ldcg(slot + i);
    v.x += !sending;
    (sending ? slot : mine)[i] = v;
  }
  __syncthreads();
  if (threadIdx.x) return;
  cursors[blockIdx.x] = n;
  if (sending) put<Sys>(stamp, n);
  if (!doorbell || blockIdx.x) return;
  if (!sending) put<Packet>(doorbell, 0);
  asm volatile("fence.sc.sys;" ::: "memory");
  if (sending || get<Packet>(stamp) > n) put<Packet>(doorbell, 1);
}

static void stream(int side, bool park, size_t bytes, int rounds) {
  int blocks = std::min<size_t>(std::max<size_t>(bytes >> 12, 1), 256), vecs = bytes / 16 / blocks;
  char* mem = (char*)share(side, (2 << 20) + 2 * bytes);
  u64 *cursors = (u64*)zeroed(8192), *doorbells = mapped_words();
  uint4 *user = (uint4*)zeroed(bytes), last;
  cudaStream_t s = new_stream();
  cudaFuncAttributes loaded;
  CK(cudaFuncGetAttributes(&loaded, stream_step));
  auto wait_for_value = DRIVER(cuStreamWaitValue64);
  eager_and_graph(side, s, rounds, [&] {
    for (int step = 0; step < 2; step++) {
      u64* doorbell = park ? doorbells + step * 64 : nullptr;
      if (park && step != side) CK(wait_for_value(s, (CUdeviceptr)doorbell, 1, CU_STREAM_WAIT_VALUE_GEQ));
      stream_step<<<blocks, 256, 0, s>>>(cursors + step * 256, (u64*)mem + step * 4096,
                                         (uint4*)(mem + (2 << 20) + step * bytes), user, vecs, step == side, doorbell);
    }
  });
  CK(cudaMemcpy(&last, user + bytes / 16 - 1, 16, cudaMemcpyDeviceToHost));
  if (side == 0 && last.x != 8u * rounds) puts("WRONG DATA");
}

__global__ void touch_and_publish(u64* p, u64* flag, u64 v) {
  *p = v;
  put<Sys>(flag, v);
}

static void hostwait(int side, int rounds) {
  u64 *mem = (u64*)share(side, 2 << 20), *flags = mapped_words();
  cudaStream_t s = new_stream();
  touch_and_publish<<<1, 1, 0, s>>>(mem, flags + 512, 0);
  CK(cudaDeviceSynchronize());
  barrier();
  double start = now_us();
  for (u64 i = 1; i <= (u64)rounds; i++)
    for (int step = 0; step < 2; step++)
      if (step == side)
        touch_and_publish<<<1, 1, 0, s>>>(mem + 64 * side, flags + step * 64, i);
      else
        while (shared->words[step * 64] < i) {
        }
  if (side == 0) printf("%.2f us/round trip\n", (now_us() - start) / rounds);
  CK(cudaDeviceSynchronize());
}
