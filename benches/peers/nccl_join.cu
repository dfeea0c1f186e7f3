// What communicators cost, one after another: the time until each has done a large all-reduce, and its GPU memory.
//   nccl_join RANKS      under MPS
#include <sys/wait.h>

#include "nccl_ranks.cuh"

int main(int count, char** words) {
  if (count < 2) return puts("usage: nccl_join RANKS"), 2;
  ranks = atoi(words[1]);
  start_ranks();
  constexpr size_t BYTES = 64 << 20;
  void* values;
  CK(cudaMalloc(&values, BYTES));
  ncclComm_t comms[6];
  for (ncclComm_t& comm : comms) {
    size_t before, after, total;
    if (rank == 0) CK(ncclGetUniqueId(&shared->id));
    barrier();
    CK(cudaMemGetInfo(&before, &total));
    barrier();
    const double begun = now_us();
    CK(ncclCommInitRank(&comm, ranks, shared->id, rank));
    CK(ncclAllReduce(values, values, BYTES / 4, ncclFloat, ncclMax, comm, 0));
    CK(cudaDeviceSynchronize());
    barrier();
    const double ms = (now_us() - begun) / 1e3;
    CK(cudaMemGetInfo(&after, &total));
    if (rank == 0) printf("join: %.1f ms, %.1f MiB a rank\n", ms, double(before - after) / ranks / (1 << 20));
  }
  for (ncclComm_t comm : comms) CK(ncclCommDestroy(comm));
  if (rank == 0)
    while (wait(nullptr) > 0) {
    }
}
