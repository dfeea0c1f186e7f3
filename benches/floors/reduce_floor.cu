// What a bf16 all-reduce can cost among processes that share GPU 0 under MPS, with no library in the way.
//   benches/with-mps reduce_floor 2|4|8
//   one-shot  every rank stores its values at every peer, and polls the values themselves: no flag and no fence
//   two-shot  the same twice: scatter and reduce, then gather
//   fused     one-shot, then residual add and RMSNorm on rows of 8192, a cluster of blocks to a row
//   unfused   one-shot, and that epilogue as a second kernel
//   shared    inputs and outputs are mapped by every rank, so nothing is staged: two barriers, one pass
// Built with -DPEER and the headers of flashinfer-python 0.7.8, it also times FlashInfer's one-shot kernels.
// Those spin with no deadline, so they get only sizes at which every rank's grid fits.
// Each figure is the median of 7 graph replays. Every result is checked, and every spin gives up after 5 s.
#include <algorithm>
#include <cmath>

#include "ranks.cuh"
#include "reduce_floor/kernels.cuh"
#ifdef PEER
#include <flashinfer/comm/trtllm_allreduce_fusion.cuh>
#endif

__host__ __device__ float value(u32 at, int rank, int seed) { return float((at * 2654435761u >> 29) + rank + seed); }

__global__ void fill(__nv_bfloat16* p, u32 count, int rank, int seed) { EACH(i, count) p[i] = value(i, rank, seed); }

#ifdef PEER
namespace peer = flashinfer::trtllm_allreduce_fusion;

template <class T>
static T* uploaded(std::vector<T> values) {
  T* p;
  CK(cudaMalloc(&p, values.size() * sizeof(T)));
  CK(cudaMemcpy(p, values.data(), values.size() * sizeof(T), cudaMemcpyDefault));
  return p;
}

// Its three buffers borrow the end of each rank's input, which no size that it runs reaches.
static peer::AllReduceFusionParams<__nv_bfloat16> peer_arguments(const Args& a, cudaStream_t s) {
  constexpr int BUFFER = 4 << 20;
  std::vector<void*> workspace(3 * ranks + 1);
  for (int r = 0; r < ranks; r++) workspace[2 * ranks + r] = (char*)a.in[r] + MOST - 3 * BUFFER;
  workspace.back() = uploaded<int>({0, 0, 0, BUFFER, 0});
  CK(cudaMemcpy(workspace[2 * ranks + a.rank], std::vector<float>(3 * BUFFER / 4, -0.0f).data(), 3 * BUFFER,
                cudaMemcpyDefault));
  peer::AllReduceFusionParams<__nv_bfloat16> p{};
  p.nranks = ranks, p.rank = a.rank, p.hidden_dim = 8192, p.workspace = uploaded(workspace), p.stream = s,
  p.use_oneshot = true, p.rms_eps = 1e-6f;
  p.allreduce_in = a.in[a.rank], p.allreduce_out = p.norm_out = a.out[a.rank], p.residual_in = a.residual,
  p.residual_out = a.residual + (1 << 16);
  p.rms_gamma = uploaded(std::vector<__nv_bfloat16>(8192, 1.0f));
  CK(cudaDeviceSynchronize());
  return p;
}
#endif

template <int N>
static void sweep(Args a) {
  cudaStream_t s;
  CK(cudaStreamCreateWithFlags(&s, cudaStreamNonBlocking));
  auto launch = [&](auto kernel, u32 blocks, u32 threads, bool early) {
    cudaLaunchAttribute overlap{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
    overlap.val.programmaticStreamSerializationAllowed = early;
    cudaLaunchConfig_t config{dim3(blocks), dim3(threads), 0, s, &overlap, 1};
    CK(cudaLaunchKernelEx(&config, kernel, a));
  };
  auto time = [&](const char* name, bool normed, auto once) {
    int calls = std::clamp<int>((64 << 20) / 16 / a.count, 4, 200) / 2 * 2;
    cudaGraphExec_t exec = captured(s, [&] {
      for (int i = 0; i < calls; i++) once();
    });
    std::vector<double> times;
    for (int seed = 0; seed < 7; seed++) {
      fill<<<32, 512, 0, s>>>((__nv_bfloat16*)a.in[a.rank], a.count * 8, a.rank, seed);
      CK(cudaMemsetAsync(a.out[a.rank], 0, a.count * 16ul, s));
      CK(cudaStreamSynchronize(s));
      barrier();
      double begun = now_us();
      CK(cudaGraphLaunch(exec, s));
      CK(cudaStreamSynchronize(s));
      times.push_back((now_us() - begun) / calls);
    }
    u32 first = a.count * 8 - std::min(a.count * 8, 1u << 18), failed, wrong = 0;
    std::vector<__nv_bfloat16> got(a.count * 8 - first);
    CK(cudaMemcpy(got.data(), a.out[a.rank] + first / 8, got.size() * 2, cudaMemcpyDefault));
    CK(cudaMemcpy(&failed, a.failed, 4, cudaMemcpyDefault));
    auto total = [&](u32 at) { return value(first + at, 0, 6) * N + N * (N - 1) / 2; };
    for (u32 row = 0; row < got.size(); row += 8192) {
      double squares = 0;
      for (u32 i = row; i < row + 8192; i++) squares += total(i) * total(i);
      for (u32 i = row; i < row + 8192; i++)
        wrong += normed ? !(std::abs(float(got[i]) - total(i) / std::sqrt(squares / 8192)) < 0.01)
                        : float(got[i]) != total(i);
    }
    std::sort(times.begin(), times.end());
    if (a.rank == 0 || wrong)
      printf("floor %s %d ranks %zu B: %.2f us, %s\n", name, N, a.count * 16ul, times[3],
             failed  ? "TIMED OUT"
             : wrong ? "WRONG DATA"
                     : "ok"),
          fflush(stdout);
    CK(failed);
    CK(cudaGraphExecDestroy(exec));
    barrier();
  };
#ifdef PEER
  auto p = peer_arguments(a, s);
#endif
  for (size_t bytes : {16ul << 10, 128ul << 10, 512ul << 10, 2ul << 20, 16ul << 20, MOST}) {
    a.count = bytes / 16;
    // Every rank's grid must be resident at once, and a small one's successor too.
    auto spread = [&](auto kernel, u32 items) {
      u32 threads = items <= 128 * 64 / N ? 128 : 512, blocks = std::clamp<u32>(items / threads, 1, 128 / N);
      return [=] { launch(kernel, blocks, threads, threads == 128); };
    };
    u32 rows = std::min<u32>(a.count / ROW, 64 / N);
    if (bytes <= 2 << 20) time("one-shot", false, spread(one_shot<N>, a.count));
    if (bytes <= 2 << 20) time("two-shot", false, spread(two_shot<N>, a.count / N));
    if (bytes <= 512 << 10) {
      time("fused", true, [&] { launch(norm<N, true>, rows * CLUSTER, ROW / CLUSTER, rows == 1); });
      time("unfused", true, [&] {
        spread(one_shot<N>, a.count)();
        launch(norm<N, false>, rows * CLUSTER, ROW / CLUSTER, rows == 1);
      });
    }
#ifdef PEER
    p.size = a.count * 8, p.trigger_completion_at_end = a.count / ROW * N > 16;
    if (a.count / ROW * N <= (N == 2 ? 64 : 32)) {
      using enum peer::AllReduceFusionPattern;
      time("flashinfer", false,
           [&] { CK((peer::allreduce_fusion_kernel_launcher<kAllReduce, __nv_bfloat16, N, true>(p, true))); });
      time("flashinfer-fused", true,
           [&] { CK((peer::allreduce_fusion_kernel_launcher<kARResidualRMSNorm, __nv_bfloat16, N, true>(p, true))); });
    }
#endif
    time("shared", false, [&] {
      launch(shared_buffers<N>, std::clamp<u32>(a.count / N / 512, 1, (bytes > 2 << 20 ? 256 : 128) / N), 512,
             bytes <= 128 << 10);
    });
  }
}

int main(int argc, char** argv) {
  Args a{};
  a.rank = fork_ranks(argc, argv);
  constexpr size_t BOX = 4 * 8 * AREA * 16, SMALL = 4 << 20;
  char* own;
  CK(cudaMalloc(&own, BOX + 2 * MOST + 2 * SMALL));
  CK(cudaMemset(own, 0xff, BOX));
  CK(cudaMemset(own + BOX, 0, 2 * MOST + 2 * SMALL));
  const std::vector<char*> bases = map_all(a.rank, own);
  for (int r = 0; r < ranks; r++) {
    char* base = bases[r];
    a.box[r] = (uint4*)base, a.in[r] = (uint4*)(base + BOX), a.out[r] = (uint4*)(base + BOX + MOST),
    a.flags[r] = (u32*)(base + BOX + 2 * MOST);
  }
  a.rounds = a.flags[a.rank] + (1 << 18), a.failed = a.rounds + 4096,
  a.residual = (uint4*)(own + BOX + 2 * MOST + SMALL);
  ranks == 2 ? sweep<2>(a) : ranks == 4 ? sweep<4>(a) : sweep<8>(a);
  join_ranks();
}
