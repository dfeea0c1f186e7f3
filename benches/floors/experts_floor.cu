// The least that a dispatch and a combine can cost among processes that share GPU 0 under MPS.
//   benches/with-mps experts_floor 2|4|8
// A row is 7,168 bf16 and picks 8 of 256 experts. It is stored once in each rank that has one of them, and its source
// then reads and sums those copies where they lie. Every place is known beforehand, and no weights travel.
// Built with -DPEER and the sources of flashinfer-python 0.7.8, it also times FlashInfer's one-sided kernels. All their
// blocks wait, so they get only the sizes at which every rank's grid fits.
// Each figure is the median of 7 graph replays, and every result is checked.
#include <cuda_bf16.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "ranks.cuh"
#ifdef PEER
#include "tensorrt_llm/kernels/moe/communication/moeAlltoAllKernels.h"
#endif

constexpr u32 WIDTH = 7168, UNITS = WIDTH / 8, EXPERTS = 256, PICKS = 8, MOST_ROWS = 4096, THREADS = 512;

// Of all ranks, for FlashInfer's grids to fit.
constexpr u32 MOST_PEER_ROWS = 256;

// What a rank's peers map.
struct Window {
  u32 flags[2][128][8];
  u32 peer_words[6][2048];
  int peer_picks[8 * MOST_ROWS * PICKS];
  uint4 rows[8 * MOST_ROWS * UNITS];
  uint4 peer_results[MOST_PEER_ROWS * UNITS];
};

struct Call {
  Window* windows[8];
  uint4 *input, *output;
  int* places;  // of each row in each rank, or -1
  u32* rounds;
  u32 rank, rows;
};

__device__ void follow() { asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory"); }

// With the same block of every rank. Giving up leaves a wrong result.
template <int N>
__device__ void meet(const Call& call, int step) {
  __syncthreads();
  u32& rounds = call.rounds[step * 128 + blockIdx.x];
  const u32 round = rounds + 1;
  if (threadIdx.x < N) {
    if (step == 0) __threadfence_system();
    *(volatile u32*)&call.windows[threadIdx.x]->flags[step][blockIdx.x][call.rank] = round;
    const u32* flag = &call.windows[call.rank]->flags[step][blockIdx.x][threadIdx.x];
    for (u32 seen = 0, polls = 0; seen < round && polls < 1 << 22; polls++)
      asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");
  }
  __syncthreads();
  if (threadIdx.x == 0) rounds = round;
}

template <int N>
__device__ uint4* copy_in(const Call& call, int rank, u32 unit) {
  const int place = __ldg(call.places + unit / UNITS * N + rank);
  return place < 0 ? nullptr : call.windows[rank]->rows + (call.rank * call.rows + place) * UNITS + unit % UNITS;
}

#define EACH(at, count) for (u32 at = blockIdx.x * blockDim.x + threadIdx.x; at < (count); at += gridDim.x * blockDim.x)

template <int N>
__global__ void only_meet(const __grid_constant__ Call call, int step) {
  follow(), meet<N>(call, step);
}

template <int N>
__global__ void dispatch(const __grid_constant__ Call call, int meets) {
  follow();
  EACH(at, call.rows * UNITS) {
    const uint4 unit = call.input[at];
    for (int rank = 0; rank < N; rank++)
      if (uint4* to = copy_in<N>(call, rank, at)) __stcg(to, unit);
  }
  if (meets) meet<N>(call, 0);
}

template <int N>
__global__ void combine(const __grid_constant__ Call call, int meets) {
  follow();
  if (meets) meet<N>(call, 1);
  EACH(at, call.rows * UNITS) {
    uint4 terms[N] = {}, sum;
    for (int rank = 0; rank < N; rank++)
      if (const uint4* from = copy_in<N>(call, rank, at)) terms[rank] = __ldcg(from);
    for (int word = 0; word < 4; word++) {
      float low = 0, high = 0;
      for (const uint4& term : terms)
        low += __uint_as_float((&term.x)[word] << 16), high += __uint_as_float((&term.x)[word] & 0xffff0000);
      ((__nv_bfloat162*)&sum)[word] = __floats2bfloat162_rn(low, high);
    }
    call.output[at] = sum;
  }
}

__host__ __device__ float value(u32 at, int seed) { return float((at * 2654435761u >> 29) + seed); }

__global__ void fill(__nv_bfloat16* to, u32 count, int seed) { EACH(at, count) to[at] = value(at, seed); }

template <class T>
static T* uploaded(const std::vector<T>& values) {
  T* on_gpu;
  CK(cudaMalloc(&on_gpu, values.size() * sizeof(T)));
  CK(cudaMemcpy(on_gpu, values.data(), values.size() * sizeof(T), cudaMemcpyDefault));
  CK(cudaDeviceSynchronize());
  return on_gpu;
}

#ifdef PEER
// Unless the experts write their results into its workspace, it `copies` them there.
static auto flashinfer(const Call& call, int* picks, bool copies, cudaStream_t s) {
  using namespace tensorrt_llm::kernels::moe_comm;
  MoeA2ADispatchParams there{};
  MoeA2ACombineParams back{};
  Window* own = call.windows[call.rank];
  const auto describe = [&](auto& p) {
    p.ep_size = ranks, p.ep_rank = call.rank, p.top_k = PICKS, p.local_num_tokens = p.max_tokens_per_rank = call.rows;
    p.flag_val = own->peer_words[0], p.stream = s, p.timeout_cycles = 3 * kAssumedClockHz;
    p.topk_target_ranks = (int*)own->peer_words[1], p.topk_target_indices = (int*)own->peer_words[2];
    p.enable_pdl = call.rows * ranks <= 64;
  };
  describe(there), describe(back);
  there.num_experts = EXPERTS, there.token_selected_experts = picks, there.num_payloads = 2;
  there.payloads[0] = {call.input, 2, WIDTH}, there.payloads[1] = {picks, 4, PICKS};
  there.local_token_counter = (int*)own->peer_words[0] + 64, there.send_counters = (int*)own->peer_words[0] + 128;
  for (int rank = 0; rank < ranks; rank++) {
    Window* its = call.windows[rank];
    there.recv_counters[rank] = (int*)its->peer_words[3];
    there.completion_flags[rank] = its->peer_words[4], back.completion_flags[rank] = its->peer_words[5];
    there.recv_buffers[rank][0] = (uint8_t*)its->rows;
    back.combine_input_buffers[rank] = (uint8_t*)(copies ? its->peer_results : its->rows);
    there.recv_buffers[rank][1] = its->peer_picks;
  }
  back.recv_counters = there.recv_counters[call.rank], back.source_payload = own->rows, back.output_data = call.output;
  back.prepare_num_tokens = copies * ranks * call.rows;
  back.source_stride_per_token = back.workspace_stride_per_token = 2 * WIDTH;
  back.wire_bytes_per_token = back.reduce_stride_per_token = 2 * WIDTH;
  back.elements_per_token = WIDTH, back.dtype = tensorrt_llm::DataType::kBF16;
  return [=] {
    moe_a2a_prepare_dispatch_launch(there), moe_a2a_dispatch_launch(there);
    moe_a2a_prepare_combine_launch(back), moe_a2a_combine_launch(back);
  };
}
#endif

template <int N>
static void measure(Call call, cudaStream_t s) {
  std::mt19937 random(call.rank);
  std::vector<int> picks, places(call.rows * N, -1), copies(call.rows), filled(N), experts(EXPERTS);
  std::iota(experts.begin(), experts.end(), 0);
  for (u32 row = 0; row < call.rows; row++) {
    std::shuffle(experts.begin(), experts.end(), random);
    for (u32 pick = 0; pick < PICKS; pick++) {
      picks.push_back(experts[pick]);
      const int rank = experts[pick] * N / EXPERTS;
      if (places[row * N + rank] < 0) places[row * N + rank] = filled[rank]++, copies[row]++;
    }
  }
  call.places = uploaded(places);
  const auto time = [&](const char* name, auto once) {
    const int calls = call.rows == MOST_ROWS ? 2 : 50;
    const cudaGraphExec_t graph = captured(s, [&] {
      for (int at = 0; at < calls; at++) once();
    });
    std::vector<double> times;
    for (int seed = 0; seed < 7; seed++) {
      fill<<<16, THREADS, 0, s>>>((__nv_bfloat16*)call.input, call.rows * WIDTH, seed);
      CK(cudaMemsetAsync(call.output, 0, call.rows * WIDTH * 2, s));
      CK(cudaStreamSynchronize(s));
      barrier();
      const double begun = now_us();
      CK(cudaGraphLaunch(graph, s));
      CK(cudaStreamSynchronize(s));
      barrier();
      times.push_back((now_us() - begun) / calls);
    }
    std::vector<__nv_bfloat16> found(call.rows * WIDTH);
    CK(cudaMemcpy(found.data(), call.output, found.size() * 2, cudaMemcpyDefault));
    bool is_wrong = false;
    for (u32 at = 0; at < found.size(); at += 7) is_wrong |= float(found[at]) != value(at, 6) * copies[at / WIDTH];
    std::sort(times.begin(), times.end());
    if (call.rank == 0 || is_wrong)
      printf("floor %s %d ranks %u rows: %.2f us, %s\n", name, N, call.rows, times[3], is_wrong ? "WRONG DATA" : "ok");
    fflush(stdout);
  };
  const auto launch = [&](auto kernel, u32 blocks, int argument, bool is_early = false) {
    cudaLaunchAttribute overlap{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
    overlap.val.programmaticStreamSerializationAllowed = is_early;
    const cudaLaunchConfig_t config{dim3(blocks), dim3(THREADS), 0, s, &overlap, 1};
    CK(cudaLaunchKernelEx(&config, kernel, call, argument));
  };
  const u32 needed = (call.rows * UNITS + THREADS - 1) / THREADS;
  time("met-inside", [&] {
    for (auto kernel : {dispatch<N>, combine<N>}) launch(kernel, std::min(needed, 128u / N), 1, needed * N <= 32);
  });
  time("met-between", [&] {
    launch(dispatch<N>, std::min(needed, 1024u), 0);
    launch(only_meet<N>, 1, 0), launch(only_meet<N>, 1, 1);
    launch(combine<N>, std::min(needed, 1024u), 0);
  });
#ifdef PEER
  if (call.rows * N > MOST_PEER_ROWS) return;
  time("flashinfer", flashinfer(call, uploaded(picks), false, s));
  time("flashinfer-copying", flashinfer(call, uploaded(picks), true, s));
#endif
}

int main(int argc, char** argv) {
  Call call{};
  call.rank = fork_ranks(argc, argv);
  Window* own;
  CK(cudaMalloc(&own, sizeof(Window)));
  CK(cudaMemset(own, 0, sizeof(Window)));
  CK(cudaMemset(own->peer_words[3], 0xff, sizeof own->peer_words[3]));
  CK(cudaMalloc(&call.input, MOST_ROWS * UNITS * sizeof(uint4)));
  CK(cudaMalloc(&call.output, MOST_ROWS * UNITS * sizeof(uint4)));
  call.rounds = uploaded(std::vector<u32>(2 * 128));
  std::ranges::transform(map_all(call.rank, (char*)own), call.windows, [](char* start) { return (Window*)start; });
  cudaStream_t s;
  CK(cudaStreamCreateWithFlags(&s, cudaStreamNonBlocking));
  for (u32 rows : {1u, 8u, 32u, 128u, MOST_ROWS})
    call.rows = rows, (ranks == 2 ? measure<2> : ranks == 4 ? measure<4> : measure<8>)(call, s);
  join_ranks();
}
