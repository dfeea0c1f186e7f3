// Round trips of kernels that keep running.
#pragma once
#include <string>

#include "pair.cuh"
#include "words.cuh"

// Each direction has a flag and, 128 bytes on, a payload word. A packet carries both in one word.
template <Proto P>
__global__ void pingpong(u64* mem, int side, int rounds, u64* result) {
  u64 *out = mem + side * 64, *in = mem + (1 - side) * 64, deadline = clock_ns() + 10'000'000'000, start = 0, wrong = 0;
  for (u64 i = 1; i <= rounds + 1; i++) {
    if (i == 2) start = clock_ns();
    for (int step = 0; step < 2; step++) {
      if (step == side) {
        if (P != Packet) out[16] = i;
        put<P>(out, i);
        continue;
      }
      if (!await<P>(in, i, deadline)) {
        result[1] = ~0ull;
        return;
      }
      if (P != Packet) wrong += *(volatile u64*)(in + 16) != i;
    }
  }
  result[0] = clock_ns() - start;
  result[1] = wrong;
}

static void launch_pingpong(const std::string& proto, cudaStream_t s, u64* mem, int side, int rounds, u64* result) {
  auto kernel = proto == "fenced" ? pingpong<Fenced>
                : proto == "sys"  ? pingpong<Sys>
                : proto == "gpu"  ? pingpong<Gpu>
                                  : pingpong<Packet>;
  kernel<<<1, 1, 0, s>>>(mem, side, rounds, result);
  CK(cudaGetLastError());
}

static void spin(int side, bool procs, const std::string& proto, int rounds) {
  u64 *mem = (u64*)(procs ? share(side, 2 << 20) : zeroed(2 << 20)), *result = (u64*)zeroed(64), r[2];
  cudaStream_t a = new_stream(), b = new_stream();
  if (procs) barrier();
  launch_pingpong(proto, a, mem, side, rounds, result);
  if (!procs) launch_pingpong(proto, b, mem, 1, rounds, result + 2);
  CK(cudaDeviceSynchronize());
  CK(cudaMemcpy(r, result, 16, cudaMemcpyDeviceToHost));
  if (side == 0)
    printf("%.3f us/round trip, %s\n", r[0] / 1e3 / rounds, r[1] == ~0ull ? "TIMED OUT" : r[1] ? "WRONG DATA" : "ok");
}

static void cpu(int side, const std::string& proto, int rounds) {
  if (side == 1) {
    u64* w = mapped_words();
    launch_pingpong(proto, new_stream(), w, 1, rounds, (u64*)zeroed(64));
    CK(cudaDeviceSynchronize());
    return;
  }
  double start = 0;
  for (u64 i = 1; i <= (u64)rounds + 1; i++) {
    if (i == 2) start = now_us();
    shared->words[16] = i;
    shared->words[0] = i;
    while (shared->words[64] < i) {
    }
  }
  printf("%.2f us/round trip\n", (now_us() - start) / rounds);
}
