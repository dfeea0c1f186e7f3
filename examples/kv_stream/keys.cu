// The key formats. Each lives in shared memory, and its `score` gives every lane of a warp the score of one row.
// Lanes from `count` up get rubbish. `tables.rs` makes the tables.

// All lanes look up the same position at once, in 16 entries or fewer, so the banks never conflict.
template <u32 RowBytes, u32 TableLen>
struct PackedKeys {
  static constexpr u32 ROW_BYTES = RowBytes;
  Tile<RowBytes> tiles[WARPS];
  float table[TableLen];

  __device__ void load_tables(const float* tables, u32 head, const float*) {
    for (u32 i = threadIdx.x; i < TableLen; i += THREADS) table[i] = tables[head * TableLen + i];
  }

  __device__ void fetch(const u8* rows, u32 count) { tiles[warp()].load(rows, count); }

  __device__ Packed<RowBytes> own_row() const {
    return tiles[warp()].template read<RowBytes, RowBytes % 4 == 0>(lane() * RowBytes);
  }
};

// In four chains, since one would wait on every addition.
template <u32 Terms, class Term>
__device__ inline float sum(Term term) {
  float chains[4] = {};
#pragma unroll
  for (u32 i = 0; i < Terms; ++i) chains[i % 4] += term(i);
  return (chains[0] + chains[1]) + (chains[2] + chains[3]);
}

struct Turbo3Keys : PackedKeys<56, 8 * HEAD_DIM> {
  __device__ float score(const u8*, u32) const {
    const auto row = own_row();
    return sum<4>([&](u32 block) {
      return row.half(14 * block) * sum<BLOCK_DIM>([&](u32 j) {
               const u32 code = row.bits(14 * block + 2, 2 * j, 2) | row.bits(14 * block + 10, j, 1) << 2;
               return table[8 * (BLOCK_DIM * block + j) + code];
             });
    });
  }
};

struct Turbo4Keys : PackedKeys<72, 16 * HEAD_DIM> {
  __device__ float score(const u8*, u32) const {
    const auto row = own_row();
    return sum<4>([&](u32 block) {
      return row.half(18 * block) * sum<BLOCK_DIM>([&](u32 j) {
               return table[16 * (BLOCK_DIM * block + j) + row.bits(18 * block + 2 + j % 16, 4 * (j / 16), 4)];
             });
    });
  }
};

struct Turbo3TcqKeys : PackedKeys<52, HEAD_DIM> {
  // Lanes index the codebook at random. With this many interleaved copies, at most two meet in a bank.
  static constexpr u32 COPIES = 16, ENTRIES = 512;
  float codebook[ENTRIES * COPIES];

  __device__ void load_tables(const float* tables, u32 head, const float* levels) {
    PackedKeys::load_tables(tables, head, levels);
#pragma unroll 16
    for (u32 i = threadIdx.x; i < ENTRIES * COPIES; i += THREADS) codebook[i] = __ldg(levels + i / COPIES);
  }

  __device__ float score(const u8*, u32) const {
    const auto row = own_row();
    const float* copy = codebook + lane() % COPIES;
    return row.half(0) * sum<HEAD_DIM>([&](u32 i) { return table[i] * copy[COPIES * row.bits(2, 3 * i, 9)]; });
  }
};

struct QjlKeys : PackedKeys<34, 16 * 64> {
  __device__ float score(const u8*, u32) const {
    const auto row = own_row();
    const float norm = __uint_as_float(row.bits(32, 0, 16) << 16);
    return norm * sum<64>([&](u32 i) { return table[16 * i + row.bits(0, 4 * i, 4)]; });
  }
};

struct PolarKeys : PackedKeys<82, 16 * HEAD_DIM + 1> {
  __device__ float score(const u8*, u32) const {
    const auto row = own_row();
    const float residual = row.bits(66, 0, 1) ? table[16 * HEAD_DIM] : -table[16 * HEAD_DIM];
    return row.half(0) * (residual + sum<HEAD_DIM>([&](u32 i) { return table[16 * i + row.bits(2, 4 * i, 4)]; }));
  }
};

// These rows are aligned, so they skip shared memory: 16 lanes read one row together, 16 bytes each.
struct Fp16Keys {
  static constexpr u32 ROW_BYTES = 2 * HEAD_DIM, TEAM = ROW_BYTES / 16;
  alignas(16) float query[HEAD_DIM];

  __device__ void load_tables(const float* tables, u32 head, const float*) {
    if (threadIdx.x < HEAD_DIM) query[threadIdx.x] = tables[head * HEAD_DIM + threadIdx.x];
  }

  __device__ void fetch(const u8*, u32) {}

  __device__ float score(const u8* rows, u32 count) const {
    const u32 member = lane() % TEAM, first_row = lane() - member;
    uint4 units[TEAM];
#pragma unroll
    for (u32 i = 0; i < TEAM; ++i)
      units[i] = __ldg(reinterpret_cast<const uint4*>(rows) + TEAM * min(first_row + i, count - 1) + member);
    float dots[TEAM];
#pragma unroll
    for (u32 i = 0; i < TEAM; ++i) {
      float values[8];
      widen_eight(units[i], values);
      dots[i] = sum<8>([&](u32 j) { return query[8 * member + j] * values[j]; });
    }
    float own = 0;
#pragma unroll
    for (u32 i = 0; i < TEAM; ++i) {
      const float whole = sum_lanes<1, TEAM>(dots[i]);
      if (i == member) own = whole;
    }
    return own;
  }
};
