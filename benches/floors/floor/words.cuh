// One word, written and awaited with each strength of ordering.
#pragma once
#include "../../common.cuh"

enum Proto { Fenced, Sys, Gpu, Packet };

template <Proto P>
__device__ void put(u64* p, u64 v) {
  if (P == Fenced) {
    __threadfence_system();
    *(volatile u64*)p = v;
  }
  if (P == Sys) asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(p), "l"(v) : "memory");
  if (P == Gpu) asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(p), "l"(v) : "memory");
  if (P == Packet) asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(p), "l"(v) : "memory");
}

template <Proto P>
__device__ u64 get(const u64* p) {
  u64 v;
  if (P == Fenced) {
    v = *(const volatile u64*)p;
    __threadfence_system();
  }
  if (P == Sys) asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(v) : "l"(p) : "memory");
  if (P == Gpu) asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(v) : "l"(p) : "memory");
  if (P == Packet) asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(v) : "l"(p) : "memory");
  return v;
}

template <Proto P>
__device__ bool await(const u64* p, u64 want, u64 deadline) {
  for (unsigned spin = 1; get<P>(p) < want; spin++) {
    if (P == Fenced) __nanosleep(100);
    if (spin % 4096 == 0 && clock_ns() > deadline) return false;
  }
  return true;
}
