// NCCL between processes that share GPU 0. Needs a release with NCCL_MULTI_RANK_GPU_ENABLE (2.32.3 has it).
//   nccl_peer ROUNDS      send/recv round trip and float all-reduce, launched eagerly and from a graph
#include <nccl.h>
#include <sys/wait.h>

#include <algorithm>
#include <cstdlib>

#include "../common.cuh"

int main(int argc, char** argv) {
  if (argc != 2) return puts("usage: nccl_peer ROUNDS"), 2;
  setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 0);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_NVLS_ENABLE", "0", 0);
  int ends[2];
  CK(pipe(ends));
  int rank = fork() == 0, peer = 1 - rank, rounds = atoi(argv[1]);
  ncclUniqueId id;
  ncclComm_t comm;
  cudaStream_t s;
  float *a, *b;
  if (rank == 0) {
    CK(ncclGetUniqueId(&id));
    CK(write(ends[1], &id, sizeof id) != sizeof id);
  } else
    CK(read(ends[0], &id, sizeof id) != sizeof id);
  CK(cudaSetDevice(0));
  CK(cudaStreamCreate(&s));
  CK(cudaMalloc(&a, 256 << 20));
  CK(cudaMalloc(&b, 256 << 20));
  CK(cudaMemset(a, 0x3c, 256 << 20));
  CK(ncclCommInitRank(&comm, 2, id, rank));
  for (bool reduce : {false, true})
    for (size_t bytes : {8ul, 4096ul, 65536ul, 1ul << 20, 16ul << 20, 256ul << 20}) {
      auto once = [&] {
        if (reduce) {
          CK(ncclAllReduce(a, b, bytes / 4, ncclFloat, ncclSum, comm, s));
          return;
        }
        for (int step = 0; step < 2; step++)
          CK(step == rank ? ncclSend(rank ? b : a, bytes, ncclChar, peer, comm, s)
                          : ncclRecv(b, bytes, ncclChar, peer, comm, s));
      };
      int n = bytes > 1 << 20 ? std::max(rounds / 20, 1) : rounds;
      auto time = [&](auto work) {
        work();
        CK(cudaStreamSynchronize(s));
        double t = now_us();
        work();
        CK(cudaStreamSynchronize(s));
        return (now_us() - t) / n;
      };
      auto all = [&] {
        for (int i = 0; i < n; i++) once();
      };
      double eager = time(all);
      cudaGraphExec_t exec = captured(s, all);
      double replay = time([&] { CK(cudaGraphLaunch(exec, s)); });
      CK(cudaGraphExecDestroy(exec));
      float sent, got;
      CK(cudaMemcpy(&sent, a, 4, cudaMemcpyDefault));
      CK(cudaMemcpy(&got, b + bytes / 4 - 1, 4, cudaMemcpyDefault));
      if (rank == 0)
        printf("nccl %s %zu B: eager %.1f us, graph %.1f us, %s\n", reduce ? "all-reduce" : "round trip", bytes, eager,
               replay, got == sent * (1 + reduce) ? "ok" : "WRONG DATA"),
            fflush(stdout);
    }
  CK(ncclCommDestroy(comm));
  if (rank == 0) wait(nullptr);
}
