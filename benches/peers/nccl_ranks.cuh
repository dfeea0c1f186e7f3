// Processes that share GPU 0 as NCCL's ranks.
#pragma once
#include <nccl.h>
#include <sys/mman.h>
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <string>

#include "../common.cuh"

static struct Shared {
  ncclUniqueId id;
  std::atomic<int> arrived;
}* shared;
static int ranks, rank;

static void barrier() {
  static int n = 0;
  n += ranks, shared->arrived++;
  for (double begun = now_us(); shared->arrived < n;) CK(now_us() - begun > 30e6);
}

// Forks until there are `ranks`.
static void start_ranks() {
  // Every rank's grid must be resident at once, and graph mixing slows NCCL's replayed calls.
  setenv("NCCL_MAX_CTAS", std::to_string(std::min(32, 128 / ranks)).c_str(), 0),
      setenv("NCCL_GRAPH_MIXING_SUPPORT", "0", 0);
  setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 0), setenv("NCCL_NVLS_ENABLE", "0", 0),
      setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  shared = (Shared*)mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  for (int r = 1; r < ranks && !rank; r++)
    if (fork() == 0) rank = r;
}
