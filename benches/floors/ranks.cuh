// The processes of a floor's ranks, which share GPU 0 and map each other's memory.
#pragma once
#include <sys/mman.h>
#include <sys/wait.h>

#include <atomic>
#include <cstdlib>
#include <vector>

#include "../common.cuh"

struct Shared {
  cudaIpcMemHandle_t handles[8];
  std::atomic<int> arrived;
};

static Shared* shared;
static int ranks;

static void barrier() {
  static int n = 0;
  n += ranks, shared->arrived++;
  for (double begun = now_us(); shared->arrived < n;) CK(now_us() - begun > 20e6);
}

// The only argument is their number. Each gets its rank.
static int fork_ranks(int argc, char** argv) {
  ranks = argc == 2 ? atoi(argv[1]) : 0;
  if (ranks != 2 && ranks != 4 && ranks != 8) printf("usage: %s 2|4|8\n", argv[0]), exit(2);
  shared = (Shared*)mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  for (int rank = 1; rank < ranks; rank++)
    if (fork() == 0) return rank;
  return 0;
}

// Every rank's allocation, once all have filled theirs.
static std::vector<char*> map_all(int rank, char* own) {
  CK(cudaDeviceSynchronize());
  CK(cudaIpcGetMemHandle(&shared->handles[rank], own));
  barrier();
  std::vector<char*> all(ranks, own);
  for (int r = 0; r < ranks; r++)
    if (r != rank) CK(cudaIpcOpenMemHandle((void**)&all[r], shared->handles[r], cudaIpcMemLazyEnablePeerAccess));
  return all;
}

static void join_ranks() {
  barrier();
  while (wait(nullptr) > 0) {
  }
}
