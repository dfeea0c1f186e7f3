// Values that show by themselves that they have arrived, so that a reader can poll them.
#pragma once
#include "../common.cuh"

// A word of two NaNs stands for "not yet".
constexpr u32 EMPTY = 0xffffffff;

__device__ uint4 peek(const uint4* p) {
  uint4 v;
  asm volatile("ld.relaxed.sys.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(p)
               : "memory");
  return v;
}

__device__ void poke(uint4* p, uint4 v) {
  asm volatile("st.relaxed.sys.global.v4.u32 [%4], {%0,%1,%2,%3};" ::"r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "l"(p)
               : "memory");
}

__device__ bool whole(uint4 v) { return v.x != EMPTY && v.y != EMPTY && v.z != EMPTY && v.w != EMPTY; }
