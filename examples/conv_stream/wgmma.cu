// The implicit GEMM for Hopper. The host defines SIDE, CHANNELS, TILE_CHANNELS, STAGES and SPLIT.
//
// A block computes 16 x 16 pixels by TILE_CHANNELS output channels. A stage holds 16 input channels of those pixels
// and their border, as two planes of 16 bytes a pixel. Eight neighbours in a row then form one of wgmma's core
// matrices wherever they start, so the nine taps are nine addresses in the same patch.
using u32 = unsigned;
using u64 = unsigned long long;

constexpr int THREADS = 256, TILE_SIDE = 16, PATCH_SIDE = TILE_SIDE + 2, TAPS = 9, CHUNK_CHANNELS = 16;
constexpr int CHUNKS = CHANNELS / CHUNK_CHANNELS, TILES_ACROSS = SIDE / TILE_SIDE;
constexpr int PLANE_BYTES = PATCH_SIDE * PATCH_SIDE * 16, PATCH_COPIES = 2 * PATCH_SIDE * PATCH_SIDE;
constexpr int TAP_BYTES = TILE_CHANNELS * CHUNK_CHANNELS * 2, WEIGHT_BYTES = TAPS * TAP_BYTES;
constexpr int STAGE_BYTES = WEIGHT_BYTES + 2 * PLANE_BYTES;
constexpr int COPIES_EACH = (PATCH_COPIES + THREADS - 1) / THREADS, OUTSIDE = -1;
// A thread's sums for one 8 x 8 square of pixels. Its warpgroup has two squares, side by side.
constexpr int SUMS = TILE_CHANNELS / 2;
// A piece is 8 adjacent channels of one pixel, all in one thread.
constexpr int PIECES = 2 * SUMS / 8;

#define INLINE __device__ __forceinline__

// For an operand without swizzling. The strides lie between core matrices.
INLINE u64 descriptor(u32 address, u32 depth_stride, u32 row_stride) {
  return (address & 0x3ffff) >> 4 | depth_stride >> 4 << 16 | u64(row_stride >> 4) << 32;
}

#define FOUR(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
#define SIXTEEN(at) FOUR(at), FOUR(at + 4), FOUR(at + 8), FOUR(at + 12)
#define TEN(tens)                                                                                           \
  "%" #tens "0,%" #tens "1,%" #tens "2,%" #tens "3,%" #tens "4,%" #tens "5,%" #tens "6,%" #tens "7,%" #tens \
  "8,%" #tens "9"
#define THIRTY TEN() "," TEN(1) "," TEN(2)

INLINE void multiply_add(float (&sums)[SUMS], u64 pixels, u64 weights) {
#if TILE_CHANNELS == 160
  asm volatile("wgmma.mma_async.sync.aligned.m64n160k16.f32.f16.f16 {" THIRTY
               "," TEN(3) "," TEN(4) "," TEN(5) "," TEN(6) "," TEN(7) "}, %80, %81, 1, 1, 1, 0, 0;"
               : SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48), SIXTEEN(64)
               : "l"(pixels), "l"(weights));
#elif TILE_CHANNELS == 64
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" THIRTY ",%30,%31}, %32, %33, 1, 1, 1, 0, 0;"
               : SIXTEEN(0), SIXTEEN(16)
               : "l"(pixels), "l"(weights));
#endif
}

INLINE void multiply_taps(float (&sums)[2][SUMS], u32 stage, int from, int to) {
  const u32 corner = stage + WEIGHT_BYTES + threadIdx.x / 128 * 8 * PATCH_SIDE * 16;
  const u64 pixels = descriptor(corner, PLANE_BYTES, PATCH_SIDE * 16), weights = descriptor(stage, TAP_BYTES / 2, 128);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int tap = from; tap < to; tap++)
#pragma unroll
    for (int square = 0; square < 2; square++)
      multiply_add(sums[square], pixels + tap / 3 * PATCH_SIDE + tap % 3 + 8 * square, weights + tap * TAP_BYTES / 16);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

INLINE void wait_for_barrier(u32 barrier, u32 parity) {
  for (u32 is_done = 0; !is_done;)
    asm volatile("{.reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2; selp.u32 %0, 1, 0, done;}"
                 : "=r"(is_done)
                 : "r"(barrier), "r"(parity)
                 : "memory");
}

INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

INLINE u32 two_halves(float low, float high) {
  u32 both;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}

// The host orders the weights' columns so that these four sums and the next four are adjacent channels.
INLINE float4 half_of_piece(const float (&sums)[2][SUMS], int piece, int half) {
  const float* at = sums[piece / 2 % 2] + piece / 4 * 16 + half * 8 + piece % 2 * 2;
  return {at[0], at[1], at[4], at[5]};
}

INLINE void store_piece(unsigned short* first_piece, int piece, float4 low, float4 high) {
  const int pixel = piece % 2 * SIDE + piece / 2 % 2 * 8;
  *(uint4*)(first_piece + pixel * CHANNELS + piece / 4 * 32) = {two_halves(low.x, low.y), two_halves(low.z, low.w),
                                                                two_halves(high.x, high.y), two_halves(high.z, high.w)};
}

// Each block of the cluster has summed a share of the input channels. Now each totals a share of the pieces.
INLINE void total_and_store(const float (&sums)[2][SUMS], float4* shared, unsigned short* first_piece) {
  static_assert(2 * PIECES * THREADS * sizeof(float4) <= STAGES * STAGE_BYTES, "the sums reuse the stages");
  float4* own = shared + threadIdx.x;
  __syncthreads();
#pragma unroll
  for (int at = 0; at < 2 * PIECES; at++) own[at * THREADS] = half_of_piece(sums, at / 2, at % 2);
  sync_cluster();
#pragma unroll
  for (int turn = 0; turn < (PIECES + SPLIT - 1) / SPLIT; turn++) {
    const int piece = turn * SPLIT + blockIdx.x % SPLIT;
    if (piece >= PIECES) break;
    float4 totals[2] = {};
#pragma unroll
    for (int step = 0; step < SPLIT; step++) {
      const float4* theirs = (const float4*)__cluster_map_shared_rank(own, (blockIdx.x + step) % SPLIT);
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const float4 part = theirs[(2 * piece + half) * THREADS], so_far = totals[half];
        totals[half] = {so_far.x + part.x, so_far.y + part.y, so_far.z + part.z, so_far.w + part.w};
      }
    }
    store_piece(first_piece, piece, totals[0], totals[1]);
  }
  // A block's shared memory must outlive the others' reads.
  sync_cluster();
}

extern "C" __global__ void __launch_bounds__(THREADS)
#if SPLIT > 1
    __cluster_dims__(SPLIT, 1, 1)
#endif
        convolve(const unsigned short* input, const char* packed_weights, unsigned short* output) {
  extern __shared__ __align__(128) float4 shared[];
  const u32 stages = __cvta_generic_to_shared(shared), barriers = stages + STAGES * STAGE_BYTES;
  const int share = blockIdx.x % SPLIT, channel_tile = blockIdx.x / SPLIT;
  const int first_chunk = share * CHUNKS / SPLIT, chunks = (share + 1) * CHUNKS / SPLIT - first_chunk;
  const int top = blockIdx.y / TILES_ACROSS * TILE_SIDE, left = blockIdx.y % TILES_ACROSS * TILE_SIDE;
  const u64 frame_start = u64(blockIdx.z) * SIDE * SIDE * CHANNELS;
  input += frame_start + first_chunk * CHUNK_CHANNELS;
  packed_weights += u64(channel_tile * CHUNKS + first_chunk) * WEIGHT_BYTES;

  if (threadIdx.x == 0) {
    for (int stage = 0; stage < STAGES; stage++)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barriers + 8 * stage) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  int sources[COPIES_EACH];
#pragma unroll
  for (int copy = 0; copy < COPIES_EACH; copy++) {
    const int pixel = (copy * THREADS + threadIdx.x) / 2;
    const u32 y = top + pixel / PATCH_SIDE - 1, x = left + pixel % PATCH_SIDE - 1;
    sources[copy] = y < SIDE && x < SIDE ? int((y * SIDE + x) * CHANNELS + threadIdx.x % 2 * 8) : OUTSIDE;
  }

  const auto start_loading = [&](int chunk) {
    const u32 stage = stages + chunk % STAGES * STAGE_BYTES, barrier = barriers + chunk % STAGES * 8;
    if (chunk < chunks && threadIdx.x == 0)
      asm volatile(
          "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %3;"
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];" ::"r"(barrier),
          "r"(stage), "l"(packed_weights + chunk * WEIGHT_BYTES), "n"(WEIGHT_BYTES)
          : "memory");
    const u32 target = stage + WEIGHT_BYTES + threadIdx.x % 2 * PLANE_BYTES + threadIdx.x / 2 * 16;
#pragma unroll
    for (int copy = 0; copy < COPIES_EACH; copy++)
      if (chunk < chunks && copy * THREADS + threadIdx.x < PATCH_COPIES)
        // A copy of no bytes writes zeros, which is the padding.
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target + copy * THREADS / 2 * 16),
                     "l"(input + max(sources[copy], 0) + chunk * CHUNK_CHANNELS), "r"(sources[copy] == OUTSIDE ? 0 : 16)
                     : "memory");
    asm volatile("cp.async.commit_group;" ::: "memory");
  };

  for (int chunk = 0; chunk < STAGES - 1; chunk++) start_loading(chunk);
  float sums[2][SUMS] = {};
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; chunk++) {
    asm volatile("cp.async.wait_group %0; fence.proxy.async.shared::cta;" ::"n"(STAGES - 2) : "memory");
    __syncthreads();
    wait_for_barrier(barriers + chunk % STAGES * 8, chunk / STAGES % 2);
    // The first taps keep the tensor cores busy while the last chunk's stage is handed over.
    const u32 stage = stages + chunk % STAGES * STAGE_BYTES;
    multiply_taps(sums, stage, 0, 3);
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
    __syncthreads();
    start_loading(chunk + STAGES - 1);
    multiply_taps(sums, stage, 3, TAPS);
  }
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  // Keeps the compiler from reading a sum before that wait.
#pragma unroll
  for (int at = 0; at < 2 * SUMS; at++) asm volatile("" : "+f"(sums[at / SUMS][at % SUMS])::"memory");

  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, pixel = (top + 2 * warp) * SIDE + left + lane / 4;
  unsigned short* first_piece = output + frame_start + pixel * CHANNELS + channel_tile * TILE_CHANNELS + lane % 4 * 8;
  if constexpr (SPLIT > 1) {
    total_and_store(sums, shared, first_piece);
  } else {
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++)
      store_piece(first_piece, piece, half_of_piece(sums, piece, 0), half_of_piece(sums, piece, 1));
  }
}
