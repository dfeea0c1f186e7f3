// The kernels of each way to all-reduce. reduce_floor.cu names the ways.
#pragma once
#include <cooperative_groups.h>
#include <cuda_bf16.h>

#include "../packets.cuh"

constexpr u32 ROW = 8192 / 8, CLUSTER = 8;
constexpr size_t AREA = (4 << 20) / 16, MOST = 128 << 20;

struct Args {
  uint4 *box[8], *in[8], *out[8], *residual;
  u32 *flags[8], *rounds, *failed;
  u32 rank, count;
};

__device__ void follow() { asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory"); }

// A sender turns `EMPTY` into another NaN, so -0.0 survives.
__device__ uint4 legal(uint4 v) {
  return {v.x - (v.x == EMPTY), v.y - (v.y == EMPTY), v.z - (v.z == EMPTY), v.w - (v.w == EMPTY)};
}

__device__ bool late(const Args& a, u32 spin, u64& since) {
  if (spin % 1024) return false;
  if (!since) since = clock_ns();
  if (clock_ns() - since > 5'000'000'000) *a.failed = 1;
  return *(volatile u32*)a.failed;
}

struct Sum {
  float f[8] = {};

  __device__ void add(uint4 v) {
    for (int k = 0; k < 4; k++) {
      u32 w = (&v.x)[k];
      f[2 * k] += __uint_as_float(w << 16);
      f[2 * k + 1] += __uint_as_float(w & 0xffff0000);
    }
  }

  __device__ uint4 packed() const {
    uint4 v;
    for (int k = 0; k < 4; k++) {
      auto h = __floats2bfloat162_rn(f[2 * k], f[2 * k + 1]);
      (&v.x)[k] = *(u32*)&h;
    }
    return v;
  }
};

// Two areas alternate. A reader empties what it has read, and the kernel's end orders that before its next send.
__device__ uint4* area(const Args& a, int owner, u32 round, int half) {
  return a.box[owner] + ((round & 1) * 2 + half) * 8 * AREA;
}

template <int N>
__device__ void collect(const Args& a, uint4* from, u32 stride, uint4 (&v)[N]) {
  u64 since = 0;
  for (u32 spin = 1;; spin++) {
    bool all = true;
    for (int r = 0; r < N; r++)
      if (r != a.rank) v[r] = peek(from + r * stride);
    for (int r = 0; r < N; r++) all &= r == a.rank || whole(v[r]);
    if (all || late(a, spin, since)) break;
  }
  for (int r = 0; r < N; r++)
    if (r != a.rank) from[r * stride] = {EMPTY, EMPTY, EMPTY, EMPTY};
}

template <int N>
__device__ Sum reduce_at(const Args& a, u32 round, u32 at, u32 stride, uint4 own) {
  uint4 v[N];
  collect<N>(a, area(a, a.rank, round, 0) + at, stride, v);
  Sum sum;
  for (int r = 0; r < N; r++) sum.add(r == a.rank ? own : v[r]);
  return sum;
}

__device__ u32 begin(const Args& a) {
  follow();
  return a.rounds[blockIdx.x] + 1;
}

__device__ void end(const Args& a, u32 round) {
  __syncthreads();
  if (threadIdx.x == 0) a.rounds[blockIdx.x] = round;
}

#define EACH(i, n) for (u32 i = blockIdx.x * blockDim.x + threadIdx.x; i < (n); i += gridDim.x * blockDim.x)

template <int N>
__device__ void offer(const Args& a, u32 round) {
  EACH(i, a.count) {
    uint4 v = legal(a.in[a.rank][i]);
    for (int r = 0; r < N; r++)
      if (r != a.rank) poke(area(a, r, round, 0) + a.rank * a.count + i, v);
  }
}

template <int N>
__global__ void one_shot(const __grid_constant__ Args a) {
  u32 round = begin(a);
  offer<N>(a, round);
  EACH(i, a.count) a.out[a.rank][i] = reduce_at<N>(a, round, i, a.count, a.in[a.rank][i]).packed();
  end(a, round);
}

template <int N>
__global__ void two_shot(const __grid_constant__ Args a) {
  u32 round = begin(a), share = a.count / N;
  EACH(i, share) {
    uint4 v[N];
    for (int r = 0; r < N; r++) v[r] = a.in[a.rank][r * share + i];
    for (int r = 0; r < N; r++)
      if (r != a.rank) poke(area(a, r, round, 0) + a.rank * share + i, legal(v[r]));
  }
  EACH(i, share) {
    uint4 v = legal(reduce_at<N>(a, round, i, share, a.in[a.rank][a.rank * share + i]).packed());
    for (int r = 0; r < N; r++)
      r == a.rank ? void(a.out[r][r * share + i] = v) : poke(area(a, r, round, 1) + a.rank * share + i, v);
  }
  EACH(i, share) {
    uint4 v[N];
    collect<N>(a, area(a, a.rank, round, 1) + i, share, v);
    for (int r = 0; r < N; r++)
      if (r != a.rank) a.out[a.rank][r * share + i] = v[r];
  }
  end(a, round);
}

// The new residual goes to a second buffer, so that every replay computes the same thing. The weight is all ones.
template <int N, bool REDUCE>
__global__ void __cluster_dims__(CLUSTER, 1, 1) norm(const __grid_constant__ Args a) {
  __shared__ float parts[ROW / 32];
  auto cluster = cooperative_groups::this_cluster();
  u32 round = begin(a);
  auto started = cluster.barrier_arrive();
  if (REDUCE) offer<N>(a, round);
  cluster.barrier_wait(std::move(started));
  EACH(i, a.count) {
    Sum sum;
    uint4 residual = a.residual[i];
    if (REDUCE)
      sum = reduce_at<N>(a, round, i, a.count, a.in[a.rank][i]);
    else
      sum.add(a.out[a.rank][i]);
    sum.add(residual);
    a.residual[(1 << 16) + i] = sum.packed();
    float squares = 0;
    for (float f : sum.f) squares += f * f;
    for (int k = 16; k; k /= 2) squares += __shfl_xor_sync(~0u, squares, k);
    if (threadIdx.x % 32 < CLUSTER) cluster.map_shared_rank(parts, threadIdx.x % 32)[i % ROW / 32] = squares;
    cluster.sync();
    squares = parts[threadIdx.x % 32];
    for (int k = 16; k; k /= 2) squares += __shfl_xor_sync(~0u, squares, k);
    for (float& f : sum.f) f *= rsqrtf(squares / 8192 + 1e-6f);
    a.out[a.rank][i] = sum.packed();
    if (i + gridDim.x * blockDim.x < a.count) cluster.sync();
  }
  if (REDUCE) end(a, round);
}

template <int N>
__device__ void meet(const Args& a, u32 stamp) {
  __syncthreads();
  if (threadIdx.x < N) {
    asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(a.flags[threadIdx.x] + blockIdx.x * 32 + a.rank),
                 "r"(stamp)
                 : "memory");
    u64 since = 0;
    for (u32 spin = 1, seen;; spin++) {
      asm volatile("ld.acquire.sys.global.u32 %0, [%1];"
                   : "=r"(seen)
                   : "l"(a.flags[a.rank] + blockIdx.x * 32 + threadIdx.x)
                   : "memory");
      if (seen >= stamp || late(a, spin, since)) break;
    }
  }
  __syncthreads();
}

template <int N>
__global__ void __launch_bounds__(512, 2) shared_buffers(const __grid_constant__ Args a) {
  constexpr int DEEP = 8 / N;
  u32 round = begin(a), share = a.count / N, step = gridDim.x * blockDim.x;
  meet<N>(a, 2 * round);
  for (u32 i = blockIdx.x * blockDim.x + threadIdx.x; i < share; i += DEEP * step) {
    uint4 v[DEEP][N];
    for (int k = 0; k < DEEP; k++)
      for (int r = 0; r < N; r++)
        if (i + k * step < share) v[k][r] = __ldcg(a.in[r] + a.rank * share + i + k * step);
    for (int k = 0; k < DEEP; k++)
      if (i + k * step < share) {
        Sum sum;
        for (int r = 0; r < N; r++) sum.add(v[k][r]);
        for (int r = 0; r < N; r++) __stcg(a.out[r] + a.rank * share + i + k * step, sum.packed());
      }
  }
  meet<N>(a, 2 * round + 1);
  end(a, round);
}
