// What every floor and peer needs.
#pragma once
#include <cuda_runtime.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>

using u32 = unsigned;
using u64 = unsigned long long;

// Ends the process unless `x` is zero, which is success for CUDA, NCCL and NVSHMEM alike.
#define CK(x)                           \
  do {                                  \
    int e = (int)(x);                   \
    if (e) {                            \
      printf("%s failed: %d\n", #x, e); \
      fflush(stdout);                   \
      _exit(1);                         \
    }                                   \
  } while (0)

inline double now_us() {
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

__device__ inline u64 clock_ns() {
  u64 t;
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(t));
  return t;
}

// What `work` puts on the stream, ready to replay.
template <class Work>
cudaGraphExec_t captured(cudaStream_t s, Work work) {
  cudaGraph_t graph;
  cudaGraphExec_t exec;
  CK(cudaStreamBeginCapture(s, cudaStreamCaptureModeThreadLocal));
  work();
  CK(cudaStreamEndCapture(s, &graph));
  CK(cudaGraphInstantiate(&exec, graph));
  CK(cudaGraphDestroy(graph));
  return exec;
}
