// The value formats. Four lanes share a row, and `add` puts one lane's quarter of it into that lane's sums.
// Rows are summed before their Hadamard transform, which `softmax.rs` applies once at the end.

constexpr u32 QUARTERS = HEAD_DIM / BLOCK_DIM;

__device__ inline u32 quarter() { return lane() % QUARTERS; }

struct Sums {
  float values[BLOCK_DIM];
  float residual;
};

template <u32 RowBytes, u32 Levels>
struct PackedValues {
  static constexpr u32 ROW_BYTES = RowBytes;
  Tile<RowBytes> tiles[WARPS];
  float levels[Levels];

  __device__ void load_levels(const float* from) {
    if (threadIdx.x < Levels) levels[threadIdx.x] = from[threadIdx.x];
  }

  __device__ void fetch(const u8* rows, u32 count) { tiles[warp()].load(rows, count); }

  // Where this lane's sum `j` lies in the row.
  __device__ static u32 column(u32 j) { return BLOCK_DIM * quarter() + j; }
};

struct TbqValues : PackedValues<56, 8> {
  __device__ void add(const u8*, u32 row, float weight, Sums& sums) const {
    const auto block = tiles[warp()].read<14>(ROW_BYTES * row + 14 * quarter());
    weight *= block.half(0);
#pragma unroll
    for (u32 j = 0; j < BLOCK_DIM; ++j) sums.values[j] += weight * levels[block.bits(2, 3 * j, 3)];
  }
};

struct PolarValues : PackedValues<82, 16> {
  __device__ void add(const u8*, u32 row, float weight, Sums& sums) const {
    const auto& tile = tiles[warp()];
    const auto codes = tile.read<16>(ROW_BYTES * row + 2 + 16 * quarter());
    weight *= tile.read<2>(ROW_BYTES * row).half(0);
    sums.residual += tile.read<2>(ROW_BYTES * row + 66).bits(0, 0, 1) ? weight : -weight;
#pragma unroll
    for (u32 j = 0; j < BLOCK_DIM; ++j) sums.values[j] += weight * levels[codes.bits(0, 4 * j, 4)];
  }
};

// A lane takes every fourth 16-byte unit, so that neighbours' loads are adjacent.
struct Fp16Values {
  static constexpr u32 ROW_BYTES = 2 * HEAD_DIM;

  __device__ void load_levels(const float*) {}
  __device__ void fetch(const u8*, u32) {}
  __device__ static u32 column(u32 j) { return 8 * (QUARTERS * (j / 8) + quarter()) + j % 8; }

  __device__ void add(const u8* rows, u32 row, float weight, Sums& sums) const {
#pragma unroll
    for (u32 unit = 0; unit < BLOCK_DIM / 8; ++unit) {
      float values[8];
      widen_eight(__ldg(reinterpret_cast<const uint4*>(rows + ROW_BYTES * row) + QUARTERS * unit + quarter()), values);
#pragma unroll
      for (u32 j = 0; j < 8; ++j) sums.values[8 * unit + j] += weight * values[j];
    }
  }
};
