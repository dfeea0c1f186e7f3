// The implicit GEMM for Hopper. The host defines SIDE, CHANNELS, TILES, WORKERS, TILE_CHANNELS, STAGES and SPLIT.
//
// A tile is 16 x 16 pixels by TILE_CHANNELS output channels. A stage holds 16 input channels of those pixels
// and their border, as two planes of 16 bytes a pixel. Eight neighbours in a row then form one of wgmma's core
// matrices wherever they start, so the nine taps are nine addresses in the same patch.

constexpr int THREADS = 256, TILE_SIDE = 16, PATCH_SIDE = TILE_SIDE + 2, TAPS = 9, CHUNK_CHANNELS = 16;
constexpr int CHUNKS = CHANNELS / CHUNK_CHANNELS, TILES_ACROSS = SIDE / TILE_SIDE;
constexpr int CHANNEL_TILES = CHANNELS / TILE_CHANNELS;
constexpr int PLANE_BYTES = PATCH_SIDE * PATCH_SIDE * 16, PATCH_COPIES = 2 * PATCH_SIDE * PATCH_SIDE;
constexpr int TAP_BYTES = TILE_CHANNELS * CHUNK_CHANNELS * 2, WEIGHT_BYTES = TAPS * TAP_BYTES;
constexpr int STAGE_BYTES = WEIGHT_BYTES + 2 * PLANE_BYTES;
constexpr int COPIES_EACH = (PATCH_COPIES + THREADS - 1) / THREADS, OUTSIDE = -1;
// A thread's sums for one 8 x 8 square of pixels. Its warpgroup has two squares, side by side.
constexpr int SUMS = TILE_CHANNELS / 2;
// A piece is 8 adjacent channels of one pixel, all in one thread.
constexpr int PIECES = 2 * SUMS / 8;

#define INLINE __device__ __forceinline__

// This block's share of a tile's input channels.
INLINE u32 first_chunk() { return blockIdx.x % SPLIT * CHUNKS / SPLIT; }
INLINE u32 end_chunk() { return (blockIdx.x % SPLIT + 1) * CHUNKS / SPLIT; }

// Steps count the chunks of all the block's tiles.
INLINE u32 stage_of(u32 stages, u32 step) { return stages + step % STAGES * STAGE_BYTES; }
INLINE u32 barrier_of(u32 stages, u32 step) { return stages + STAGES * STAGE_BYTES + step % STAGES * 8; }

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
#define EIGHTY THIRTY "," TEN(3) "," TEN(4) "," TEN(5) "," TEN(6) "," TEN(7)

INLINE void multiply_add(float (&sums)[SUMS], u64 pixels, u64 weights) {
#if TILE_CHANNELS == 160
  asm volatile("wgmma.mma_async.sync.aligned.m64n160k16.f32.f16.f16 {" EIGHTY "}, %80, %81, 1, 1, 1, 0, 0;"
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

// Keeps the compiler from moving a use of the sums in among the products.
INLINE void pin(float (&sums)[2][SUMS]) {
#pragma unroll
  for (int at = 0; at < 2 * SUMS; at++) asm volatile("" : "+f"(sums[at / SUMS][at % SUMS])::"memory");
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

// Where a tile lies. Neighbours in the count share their pixels, which are then still in L2.
struct Tile {
  int channel_tile, top, left, frame_start;

  INLINE explicit Tile(u32 number)
      : channel_tile(number % CHANNEL_TILES),
        top(number / (CHANNEL_TILES * TILES_ACROSS) % TILES_ACROSS * TILE_SIDE),
        left(number / CHANNEL_TILES % TILES_ACROSS * TILE_SIDE),
        frame_start(number / (CHANNEL_TILES * TILES_ACROSS * TILES_ACROSS) * SIDE * SIDE * CHANNELS) {}
};

// Starts the copies that fill a stage. It runs ahead of the products, into the block's next tile too.
struct Loader {
  const unsigned short* input;
  const char* packed_weights;
  u32 tile, chunk = first_chunk();
  int sources[COPIES_EACH];

  INLINE void find_sources() {
    const Tile at(tile);
#pragma unroll
    for (int copy = 0; copy < COPIES_EACH; copy++) {
      const int pixel = (copy * THREADS + threadIdx.x) / 2, first_value = at.frame_start + threadIdx.x % 2 * 8;
      const u32 y = at.top + pixel / PATCH_SIDE - 1, x = at.left + pixel % PATCH_SIDE - 1;
      sources[copy] = y < SIDE && x < SIDE ? first_value + int(y * SIDE + x) * CHANNELS : OUTSIDE;
    }
  }

  INLINE void start_copies(u32 stage, u32 barrier) {
    if (threadIdx.x == 0)
      asm volatile(
          "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %3;"
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];" ::"r"(barrier),
          "r"(stage), "l"(packed_weights + (tile % CHANNEL_TILES * CHUNKS + chunk) * WEIGHT_BYTES), "n"(WEIGHT_BYTES)
          : "memory");
    const u32 target = stage + WEIGHT_BYTES + threadIdx.x % 2 * PLANE_BYTES + threadIdx.x / 2 * 16;
#pragma unroll
    for (int copy = 0; copy < COPIES_EACH; copy++)
      if (copy * THREADS + threadIdx.x < PATCH_COPIES)
        // A copy of no bytes writes zeros, which is the padding.
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target + copy * THREADS / 2 * 16),
                     "l"(input + (max(sources[copy], 0) + chunk * CHUNK_CHANNELS)),
                     "r"(sources[copy] == OUTSIDE ? 0 : 16)
                     : "memory");
  }

  INLINE void fill(u32 stages, u32 step) {
    if (tile < TILES) {
      if (chunk == first_chunk()) find_sources();
      start_copies(stage_of(stages, step), barrier_of(stages, step));
      if (++chunk == end_chunk()) chunk = first_chunk(), tile += WORKERS;
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }
};

#if SPLIT > 1
#define CLUSTERED __cluster_dims__(SPLIT, 1, 1)
#else
#define CLUSTERED
#endif

// The grid is WORKERS clusters and one more for the errand. With a split, each worker has one tile.
extern "C" __global__ void __launch_bounds__(THREADS) CLUSTERED
    convolve(const unsigned short* input, const char* packed_weights, unsigned short* output,
             const __grid_constant__ Errand errand) {
  if (blockIdx.x >= WORKERS * SPLIT) {
    if (blockIdx.x % SPLIT == 0) release_and_wait(errand);
    return;
  }
  extern __shared__ __align__(128) float4 shared[];
  const u32 stages = __cvta_generic_to_shared(shared);
  if (threadIdx.x == 0) {
    for (int step = 0; step < STAGES; step++)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier_of(stages, step)) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  Loader loader{input, packed_weights, blockIdx.x / SPLIT};
  for (int step = 0; step < STAGES - 1; step++) loader.fill(stages, step);

#pragma unroll 1
  for (u32 tile = blockIdx.x / SPLIT, step = 0; tile < TILES; tile += WORKERS) {
    float sums[2][SUMS] = {};
    pin(sums);
#pragma unroll 1
    for (u32 chunk = first_chunk(); chunk < end_chunk(); chunk++, step++) {
      asm volatile("cp.async.wait_group %0; fence.proxy.async.shared::cta;" ::"n"(STAGES - 2) : "memory");
      __syncthreads();
      wait_for_barrier(barrier_of(stages, step), step / STAGES % 2);
      // The first taps keep the tensor cores busy while the last step's stage is handed over.
      multiply_taps(sums, stage_of(stages, step), 0, 3);
      asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
      __syncthreads();
      loader.fill(stages, step + STAGES - 1);
      multiply_taps(sums, stage_of(stages, step), 3, TAPS);
    }
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin(sums);

    const Tile at(tile);
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, pixel = (at.top + 2 * warp) * SIDE + at.left + lane / 4;
    unsigned short* first_piece =
        output + (at.frame_start + pixel * CHANNELS + at.channel_tile * TILE_CHANNELS + lane % 4 * 8);
    if constexpr (SPLIT > 1) {
      return total_and_store(sums, shared, first_piece);
    } else {
#pragma unroll
      for (int piece = 0; piece < PIECES; piece++)
        store_piece(first_piece, piece, half_of_piece(sums, piece, 0), half_of_piece(sums, piece, 1));
    }
  }
}
