// An ordinary NCCL program: bf16 calls among processes that share GPU 0, through whichever libnccl.so.2 the loader
// finds.
//   nccl_ranks RANKS [CALL]...      under MPS
// THROUGH_HOST=1 sends NCCL's bytes through host memory, as on GPUs with no peer access. NCCL_P2P_DISABLE does not do
// that for ranks on one GPU, so this program hides legacy IPC from it. WINDOWS=1 registers the buffers, which allows
// its symmetric kernels. `shift` passes a buffer to the next rank, and it and `all_to_all` are grouped sends and
// receives. A size is the call's larger buffer, and BYTES gives one in place of the usual six. Each figure is the
// median of 5 passes, and every result is checked.
#include <cuda_bf16.h>
#include <dlfcn.h>
#include <sys/wait.h>
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "nccl_ranks.cuh"

using bf16 = __nv_bfloat16;

static int (*look_up)(const char*, void**, int, uint64_t, void*);
static int look_up_without_ipc(const char* name, void** found, int version, uint64_t flags, void* status) {
  const int error = look_up(name, found, version, flags, status);
  if (!strcmp(name, "cuIpcGetMemHandle")) *found = (void*)+[] { return int(cudaErrorNotSupported); };
  if (!strcmp(name, "cuGetProcAddress") && version >= 12000) *found = (void*)look_up_without_ipc;
  return error;
}
extern "C" void* dlsym(void* library, const char* name) noexcept {
  void* found = ((decltype(&dlsym))dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5"))(library, name);
  if (!found || !getenv("THROUGH_HOST") || strcmp(name, "cuGetProcAddress_v2")) return found;
  return look_up = (decltype(look_up))found, (void*)look_up_without_ipc;
}

__host__ __device__ float value(size_t at, int rank) { return float((unsigned(at) * 2654435761u >> 29) + rank); }
__global__ void fill(bf16* p, size_t count, int rank) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) p[i] = value(i, rank);
}

int main(int count, char** words) {
  if (count < 2) return puts("usage: nccl_ranks RANKS [CALL]..."), 2;
  ranks = atoi(words[1]);
  std::vector<std::string> calls(words + 2, words + count);
  if (calls.empty()) calls = {"all_reduce", "all_gather", "reduce_scatter", "broadcast", "shift", "all_to_all"};
  if (getenv("THROUGH_HOST")) setenv("NCCL_CUMEM_ENABLE", "0", 1);
  std::vector<size_t> sizes = {4 << 10, 16 << 10, 128 << 10, 512 << 10, 2 << 20, 32 << 20};
  if (const char* only = getenv("BYTES")) sizes = {strtoul(only, nullptr, 10)};
  const size_t most = sizes.back();
  start_ranks();
  bf16 *in, *out;
  cudaStream_t s;
  ncclComm_t comm;
  const bool has_windows = getenv("WINDOWS");
  CK(cudaStreamCreateWithFlags(&s, cudaStreamNonBlocking));
  for (bf16** buffer : {&in, &out})
    CK(has_windows ? (int)ncclMemAlloc((void**)buffer, most) : (int)cudaMalloc(buffer, most));
  fill<<<16, 512, 0, s>>>(in, most / 2, rank);
  CK(cudaStreamSynchronize(s));
  if (rank == 0) CK(ncclGetUniqueId(&shared->id));
  barrier();
  CK(ncclCommInitRank(&comm, ranks, shared->id, rank));
  ncclWindow_t window;
  for (bf16* buffer : {in, out})
    if (has_windows) CK(ncclCommWindowRegister(comm, buffer, most, &window, NCCL_WIN_COLL_SYMMETRIC));
  const int next = (rank + 1) % ranks, before = (rank + ranks - 1) % ranks;
  for (auto& call : calls)
    for (size_t bytes : sizes) {
      const size_t n = bytes / 2, part = n / ranks;
      auto swap = [&](size_t at, size_t length, int to, int from) {
        CK(ncclSend(in + at, length, ncclBfloat16, to, comm, s));
        CK(ncclRecv(out + at, length, ncclBfloat16, from, comm, s));
      };
      auto once = [&] {
        if (call == "all_reduce")
          CK(ncclAllReduce(in, out, n, ncclBfloat16, ncclSum, comm, s));
        else if (call == "all_gather")
          CK(ncclAllGather(in, out, part, ncclBfloat16, comm, s));
        else if (call == "reduce_scatter")
          CK(ncclReduceScatter(in, out, part, ncclBfloat16, ncclSum, comm, s));
        else if (call == "broadcast")
          CK(ncclBroadcast(in, out, n, ncclBfloat16, 0, comm, s));
        else {
          CK(ncclGroupStart());
          if (call == "shift")
            swap(0, n, next, before);
          else
            for (int r = 0; r < ranks; r++) swap(r * part, part, r, r);
          CK(ncclGroupEnd());
        }
      };
      auto right = [&](size_t i) {
        if (call == "all_reduce" || call == "reduce_scatter")
          return value(i + (call == "all_reduce" ? 0 : rank * part), 0) * ranks + ranks * (ranks - 1) / 2;
        return call == "broadcast" ? value(i, 0)
               : call == "shift"   ? value(i, before)
                                   : value(i % part + (call == "all_gather" ? 0 : rank * part), i / part);
      };
      const int repeats = std::clamp<int>((4 << 20) / bytes, 2, 100);
      auto loop = [&] {
        for (int i = 0; i < repeats; i++) once();
      };
      auto time = [&](auto pass) {
        std::vector<double> times;
        for (int i = 0; i < 5; i++) {
          CK(cudaMemsetAsync(out, 0, bytes, s));
          CK(cudaStreamSynchronize(s));
          barrier();
          double begun = now_us();
          pass();
          CK(cudaStreamSynchronize(s));
          barrier();
          times.push_back((now_us() - begun) / repeats);
        }
        std::sort(times.begin(), times.end());
        return times[2];
      };
      const double eager = time(loop);
      cudaGraphExec_t exec = captured(s, loop);
      const double replayed = time([&] { CK(cudaGraphLaunch(exec, s)); });
      std::vector<bf16> got(call == "reduce_scatter" ? part : n);
      CK(cudaMemcpy(got.data(), out, got.size() * 2, cudaMemcpyDefault));
      size_t wrong = 0;
      for (size_t i = 0; i < got.size(); i += 1 + 60 * (bytes > 2 << 20)) wrong += float(got[i]) != right(i);
      if (rank == 0 || wrong)
        printf("nccl %s %d ranks %zu B: eager %.2f us, graph %.2f us, %s\n", call.c_str(), ranks, bytes, eager,
               replayed, wrong ? "WRONG DATA" : "ok"),
            fflush(stdout);
      CK(cudaGraphExecDestroy(exec));
    }
  barrier();
  CK(ncclCommDestroy(comm));
  if (rank == 0)
    while (wait(nullptr) > 0) {
    }
}
