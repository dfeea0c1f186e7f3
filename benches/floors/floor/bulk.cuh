// The bandwidth of a ring, and of plain copies.
#pragma once
#include <string>

#include "pair.cuh"
#include "words.cuh"

// One block per lane; each lane is a ring of its own.
template <Proto P>
__global__ void __launch_bounds__(512)
    ring_copy(char* ring, uint4* user, size_t chunks, int slot_vecs, int slots, int consumer, u64 base) {
  u64 *head = (u64*)(ring + blockIdx.x * 256), *gate = head + 16, deadline = clock_ns() + 10'000'000'000, seq = base;
  uint4* data = (uint4*)(ring + (1 << 20)) + (size_t)blockIdx.x * slots * slot_vecs;
  for (size_t c = blockIdx.x; c < chunks; c += gridDim.x, seq++) {
    bool ok = true;
    if (threadIdx.x == 0)
      ok = consumer ? await<P>(head, seq + 1, deadline) : seq < slots || await<P>(gate, seq + 1 - slots, deadline);
    if (!__syncthreads_and(ok)) return;
    uint4 *slot = data + (seq % slots) * slot_vecs, *mine = user + c * slot_vecs;
    for (int i = threadIdx.x; i < slot_vecs; i += 512 * 4) {
      uint4 v[4];
      for (int k = 0; k < 4; k++) v[k] = consumer ? __ldcg(slot + i + k * 512) : __ldcs(mine + i + k * 512);
      for (int k = 0; k < 4; k++)
        if (consumer)
          __stcs(mine + i + k * 512, v[k]);
        else
          __stcg(slot + i + k * 512, v[k]);
    }
    __syncthreads();
    if (threadIdx.x == 0) put<P>(consumer ? gate : head, seq + 1);
  }
}

__global__ void fill(unsigned* p, size_t n) {
  for (size_t i = blockIdx.x * 256 + threadIdx.x; i < n; i += gridDim.x * 256) p[i] = i * 2654435761u;
}

__global__ void check(unsigned* p, size_t n, u64* wrong) {
  for (size_t i = blockIdx.x * 256 + threadIdx.x; i < n; i += gridDim.x * 256)
    if (p[i] != (unsigned)(i * 2654435761u)) atomicAdd(wrong, 1);
}

__global__ void touch(u64* p, u64 v) { *p = v; }

static void ring(int side, bool procs, const std::string& scope, int lanes, int slot_kib, int slots) {
  size_t slot_bytes = (size_t)slot_kib << 10, chunks = (1ull << 30) / slot_bytes / lanes * lanes,
         bytes = chunks * slot_bytes;
  size_t ring_bytes = (1 << 20) + lanes * slots * slot_bytes;
  char* mem = (char*)(procs ? share(side, ring_bytes) : zeroed(ring_bytes));
  uint4 *src = (uint4*)zeroed(bytes), *dst = (uint4*)zeroed(bytes);
  u64 *wrong = (u64*)zeroed(8), count;
  fill<<<1024, 256>>>((unsigned*)src, bytes / 4);
  CK(cudaDeviceSynchronize());
  cudaStream_t a = new_stream(), b = new_stream();
  double start = 0;
  const int reps = 10;
  auto kernel = scope == "sys" ? ring_copy<Sys> : ring_copy<Gpu>;
  for (int r = 0; r <= reps; r++) {
    if (r <= 1) {
      CK(cudaDeviceSynchronize());
      if (procs) barrier();
      start = now_us();
    }
    if (!procs || side == 1)
      kernel<<<lanes, 512, 0, a>>>(mem, src, chunks, slot_bytes / 16, slots, 0, r * chunks / lanes);
    if (!procs || side == 0)
      kernel<<<lanes, 512, 0, b>>>(mem, dst, chunks, slot_bytes / 16, slots, 1, r * chunks / lanes);
  }
  CK(cudaDeviceSynchronize());
  double us = now_us() - start;
  if (side) return;
  check<<<1024, 256>>>((unsigned*)dst, bytes / 4, wrong);
  CK(cudaMemcpy(&count, wrong, 8, cudaMemcpyDeviceToHost));
  printf("%.0f GB/s of payload, ring %zu MiB, %s\n", reps * bytes / us / 1e3, ring_bytes >> 20,
         count ? "WRONG DATA" : "ok");
}

// Asks for a copy engine; a plain same-device memcpy runs on the SMs.
static void engine_copy(void* to, void* from, size_t bytes, cudaStream_t s) {
  CUdeviceptr dst = (CUdeviceptr)to, src = (CUdeviceptr)from;
  size_t first = 0;
  CUmemcpyAttributes how{};
  how.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
  how.flags = CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE;
  static auto copy_batch = DRIVER(cuMemcpyBatchAsync);
  CK(copy_batch(&dst, &src, &bytes, 1, &how, &first, 1, s));
}

static void copy() {
  size_t bytes = 1 << 30;
  void *a = zeroed(bytes), *b = zeroed(bytes), *h;
  CK(cudaMallocHost(&h, bytes));
  fill<<<1024, 256>>>((unsigned*)a, bytes / 4);
  auto time = [](int reps, auto work) {
    work();
    CK(cudaDeviceSynchronize());
    double t = now_us();
    for (int i = 0; i < reps; i++) work();
    CK(cudaDeviceSynchronize());
    return (now_us() - t) / reps;
  };
  printf("device copy %.0f GB/s of payload",
         bytes / 1e3 / time(10, [&] { cudaMemcpyAsync(b, a, bytes, cudaMemcpyDefault); }));
  cudaStream_t s = new_stream();
  printf(", by copy engine %.0f GB/s", bytes / 1e3 / time(10, [&] { engine_copy(b, a, bytes, s); }));
  printf(", to host %.1f GB/s", bytes / 1e3 / time(3, [&] { cudaMemcpyAsync(h, a, bytes, cudaMemcpyDefault); }));
  printf(", from host %.1f GB/s", bytes / 1e3 / time(3, [&] { cudaMemcpyAsync(a, h, bytes, cudaMemcpyDefault); }));
  printf(", launch %.2f us", time(5000, [&] { touch<<<1, 1>>>((u64*)b, 1); }));
  printf(", launch and sync %.2f us\n", time(5000, [&] {
           touch<<<1, 1>>>((u64*)b, 1);
           cudaDeviceSynchronize();
         }));
}
