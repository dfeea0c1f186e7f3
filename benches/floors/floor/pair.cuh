// The two processes: what they share, and how each sets up its side.
#pragma once
#include <cuda.h>
#include <dlfcn.h>

#include <atomic>

#include "../../common.cuh"

// A function of the driver. It is looked up at run time, so that the program links where there is no driver.
// The second macro sees the name once cuda.h has added its version.
#define DRIVER(name) VERSIONED(name)
#define VERSIONED(name) ((decltype(&name))driver_symbol(#name))

static void* driver_symbol(const char* name) {
  void* symbol = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  CK(symbol == nullptr);
  return symbol;
}

struct Shared {
  cudaIpcMemHandle_t handle;
  std::atomic<int> arrived;
  alignas(4096) volatile u64 words[1024];
};

static Shared* shared;

static void barrier() {
  static int n = 0;
  n += 2;
  shared->arrived++;
  while (shared->arrived < n) {
  }
}

static void* zeroed(size_t bytes) {
  void* p;
  CK(cudaMalloc(&p, bytes));
  CK(cudaMemset(p, 0, bytes));
  CK(cudaDeviceSynchronize());
  return p;
}

static cudaStream_t new_stream() {
  cudaStream_t s;
  CK(cudaStreamCreateWithFlags(&s, cudaStreamNonBlocking));
  return s;
}

static u64* mapped_words() {
  void* p;
  CK(cudaHostRegister((void*)shared->words, sizeof shared->words, cudaHostRegisterMapped));
  CK(cudaHostGetDevicePointer(&p, (void*)shared->words, 0));
  return (u64*)p;
}

static void* share(int side, size_t bytes) {
  void* p = nullptr;
  if (side == 0) {
    p = zeroed(bytes);
    CK(cudaIpcGetMemHandle(&shared->handle, p));
  }
  barrier();
  if (side == 1) CK(cudaIpcOpenMemHandle(&p, shared->handle, cudaIpcMemLazyEnablePeerAccess));
  return p;
}
