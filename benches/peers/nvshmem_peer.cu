// NVSHMEM kernel-to-kernel round trip (8-byte put with signal) between two processes that share GPU 0 under MPS.
//   CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=50 nvshmem_peer ROUNDS
#include <nvshmem.h>
#include <nvshmemx.h>
#include <sys/wait.h>

#include "../common.cuh"

// With `signal`, a payload and then its signal; without, one word that is both.
__global__ void pingpong(uint64_t* mem, int rank, uint64_t first, int rounds, bool signal) {
  for (uint64_t i = first; i < first + rounds; i++)
    for (int step = 0; step < 2; step++) {
      if (step != rank) {
        nvshmem_signal_wait_until(mem, NVSHMEM_CMP_GE, i);
        continue;
      }
      if (signal)
        nvshmem_uint64_put_signal(mem + 16, mem + 32, 1, mem, i, NVSHMEM_SIGNAL_SET, 1 - rank);
      else
        nvshmem_uint64_p(mem, i, 1 - rank);
    }
}

int main(int argc, char** argv) {
  if (argc != 2) return puts("usage: nvshmem_peer ROUNDS"), 2;
  setenv("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "lo", 1);
  setenv("NVSHMEM_REMOTE_TRANSPORT", "none", 1);
  setenv("NVSHMEM_DISABLE_NCCL", "1", 1);
  int ends[2];
  CK(pipe(ends));
  int rank = fork() == 0, rounds = atoi(argv[1]);
  nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
  nvshmemx_init_attr_t attr = NVSHMEMX_INIT_ATTR_INITIALIZER;
  CK(cudaSetDevice(0));
  if (rank == 0) {
    CK(nvshmemx_get_uniqueid(&id));
    CK(write(ends[1], &id, sizeof id) != sizeof id);
  } else
    CK(read(ends[0], &id, sizeof id) != sizeof id);
  CK(nvshmemx_set_attr_uniqueid_args(rank, 2, &id, &attr));
  CK(nvshmemx_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attr));
  uint64_t *mem = (uint64_t*)nvshmem_calloc(64, 8), first = 1;
  for (int pass = 0; pass < 3; pass++, first += rounds) {
    auto start = std::chrono::steady_clock::now();
    pingpong<<<1, 1>>>(mem, rank, first, rounds, pass < 2);
    CK(cudaDeviceSynchronize());
    double us = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() / rounds;
    if (rank == 0 && pass)
      printf("nvshmem %s: %.3f us/round trip\n", pass == 1 ? "put with signal" : "one word", us), fflush(stdout);
  }
  nvshmem_free(mem);
  nvshmem_finalize();
  if (rank == 0) wait(nullptr);
}
