// The ranks' sum is added to a residual, and each row of that is normalised.
// A row is cut into strips, which have a unit for each thread of a warp. Its squares are summed in one order whatever
// the grid: within each strip, then over every 32nd strip, and then over those 32 sums.
#pragma once
#include "numbers.cuh"
#include "low_latency.cuh"

namespace warpring::detail {

// Mirrors `NormArguments` in src/group/engine/kernel/arguments.rs.
struct Norm {
  u8 *input, *output, *residual, *weight;
  Pair* squares;  // one for each strip, private to this rank
  u64 rows, row_bytes;
  u32 strips;  // in a row
  u32 dtype;
  float eps;
  float per_value;  // one over the length of a row
};

static_assert(sizeof(Norm) == 72, "layout");

WARPRING_FN float sum_over_warp(float value) {
  WARPRING_UNROLL
  for (u32 distance = WARP / 2; distance; distance /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, distance);
  return value;
}

// One thread's unit of a strip.
struct NormUnit {
  const Norm& norm;
  u64 column, offset;
  u32 left;

  WARPRING_FN NormUnit(const Norm& norm, u64 row, u32 strip)
      : norm(norm),
        column(u64(strip) * STRIP + threadIdx.x % WARP * UNIT),
        offset(row * norm.row_bytes + column),
        left(row < norm.rows && column < norm.row_bytes ? min(norm.row_bytes - column, u64(UNIT)) : 0) {}

  WARPRING_FN uint4 load(const u8* rows) const { return left ? load_unit(rows + offset, left) : uint4{}; }
  WARPRING_FN uint4 weight() const { return left ? load_unit(norm.weight + column, left) : uint4{}; }

  WARPRING_FN void store(u8* rows, uint4 unit) const {
    if (left) store_unit(rows + offset, left, unit);
  }

  // The whole warp calls it, and gets the strip's squares.
  template <class Sum>
  WARPRING_FN float add_to_residual(uint4& residual, Sum sum_as) const {
    float squares = 0;
    residual = for_short_float(norm.dtype, [&](auto type) {
      using Values = Floats<decltype(type)>;
      Values total(residual);
      total.add(sum_as(type));
      const uint4 rounded = total.packed();
      Values(rounded).each([&](float value, u32) { return squares = __fmaf_rn(value, value, squares); });
      return rounded;
    });
    store(norm.residual, residual);
    return sum_over_warp(squares);
  }

  WARPRING_FN void normalise(uint4 residual, uint4 weight, float row_squares) const {
    const float scale = rsqrtf(__fmaf_rn(row_squares, norm.per_value, norm.eps));
    store(norm.output, for_short_float(norm.dtype, [&](auto type) {
            Floats<decltype(type)> values(residual), weights(weight);
            values.each([&](float value, u32 k) { return __fmul_rn(__fmul_rn(value, scale), weights.values[k]); });
            return values.packed();
          }));
  }
};

// The output holds the ranks' sum. A block takes a row at a time, and has a power of two of warps.
WARPRING_FN void normalise_rows(const Norm& norm) {
  __shared__ float sums[WARP];
  const u32 warp = threadIdx.x / WARP, warps = blockDim.x / WARP;
  follow_last_kernel(false);
  WARPRING_NO_UNROLL
  for (u64 row = blockIdx.x; row < norm.rows; row += gridDim.x) {
    if (warp == 0) sums[threadIdx.x] = 0;
    __syncthreads();
    WARPRING_NO_UNROLL
    for (u32 strip = warp; strip < norm.strips; strip += warps) {
      const NormUnit unit(norm, row, strip);
      const uint4 sum = unit.load(norm.output);
      uint4 residual = unit.load(norm.residual);
      const float squares = unit.add_to_residual(residual, [&](auto) { return sum; });
      if (threadIdx.x % WARP == 0) sums[strip % WARP] += squares;
    }
    __syncthreads();
    const float squares = sum_over_warp(sums[threadIdx.x % WARP]);
    WARPRING_NO_UNROLL
    for (u32 strip = warp; strip < norm.strips; strip += warps) {
      const NormUnit unit(norm, row, strip);
      unit.normalise(unit.load(norm.residual), unit.weight(), squares);
    }
    __syncthreads();
  }
}

// A row may be spread over blocks, so a strip's squares go through memory. Each word has the number of the call
// above its half of them.
struct StripSquares {
  static WARPRING_FN void publish(Pair* words, u64 number, float squares) {
    const u32 bits = __float_as_uint(squares);
    store_pair_relaxed(&words->first, number << 16 | bits >> 16, number << 16 | (bits & 0xffff));
  }

  static WARPRING_FN bool are_of(Pair seen, u64 number) {
    return ((seen.first ^ number << 16) | (seen.second ^ number << 16)) >> 16 == 0;
  }

  static WARPRING_FN float await(const Exchange& exchange, const Pair* words, u64 number, bool& ok) {
    constexpr u32 QUICK_POLLS = 256;
    Pair seen;
    WARPRING_NO_UNROLL
    for (u32 polls = 0; !are_of(seen = load_pair_relaxed(&words->first), number); polls++)
      if (polls >= QUICK_POLLS && !(ok = ok && await_patiently(exchange, words, number))) return __uint_as_float(~0u);
    return __uint_as_float(u32(seen.first) << 16 | (u32(seen.second) & 0xffff));
  }

  // The other block waits for a peer, and knows better who is at fault. So this one is given longer.
  static __device__ __noinline__ bool await_patiently(const Exchange& exchange, const Pair* words, u64 number) {
    Status status;
    WARPRING_NO_UNROLL
    for (u32 waits = 0; waits <= exchange.size; waits++) {
      status = wait_for_peer(exchange, exchange.rank, [&] { return are_of(load_pair_relaxed(&words->first), number); });
      if (status != Status::TimedOut) break;
    }
    if (status != Status::Ok) fail_group(exchange, status, exchange.rank, 0);
    return status == Status::Ok;
  }
};

// All of it in one low-latency round, in which each row is padded to whole strips. A failure spreads as NaN.
template <u32 N>
struct NormMover : LowLatency<N> {
  using LowLatency<N>::exchange, LowLatency<N>::ok;
  const Norm& norm;
  u64 number;

  struct Piece {
    u32 index, row, strip;
    NormUnit unit;
  };

  WARPRING_FN NormMover(const Exchange& exchange, const Norm& norm) : LowLatency<N>(exchange), norm(norm) {}

  WARPRING_FN Piece piece_at(u32 index) const {
    const u32 strip = this->offset_of(index) / STRIP, row = strip / norm.strips;
    return {index, row, strip, NormUnit(norm, row, strip - row * norm.strips)};
  }

  template <class Work>
  WARPRING_FN void each_piece(u32 first, Work work) {
    WARPRING_NO_UNROLL
    for (u32 index = first; WARPRING_UNLIKELY(index < u32(exchange.end_piece)); index++) work(piece_at(index));
  }

  WARPRING_FN void send(const Piece& piece, uint4 own) {
    if (ok && piece.unit.left) this->post_to_all(this->place_of(piece.index), own);
  }

  WARPRING_FN void collect(const Piece& piece, uint4 own, uint4 (&units)[N]) {
    LowLatency<N>::collect(ok && piece.unit.left ? exchange.all_peers : 0, this->place_of(piece.index), own, units);
  }

  WARPRING_FN void add(const Piece& piece, uint4 own, uint4& residual) {
    uint4 units[N];
    collect(piece, own, units);
    const float squares = piece.unit.add_to_residual(
        residual, [&](auto type) { return sum_in_rank_order<decltype(type)>(exchange, units).packed(); });
    if (threadIdx.x % WARP == 0)
      StripSquares::publish(norm.squares + piece.strip, number, ok ? squares : __uint_as_float(~0u));
  }

  WARPRING_FN void normalise(const Piece& piece, uint4 residual, uint4 weight) {
    if (piece.row >= norm.rows) return;
    float squares = 0;
    WARPRING_NO_UNROLL
    for (u32 strip = threadIdx.x % WARP; strip < norm.strips; strip += WARP)
      squares += StripSquares::await(exchange, norm.squares + (piece.row * norm.strips + strip), number, ok);
    piece.unit.normalise(residual, weight, sum_over_warp(squares));
  }

  // For blocks that are not all resident, and so cannot wait for each other's squares.
  WARPRING_FN void sum() {
    follow_last_kernel(false);
    this->start();
    each_piece(0, [&](const Piece& piece) { send(piece, piece.unit.load(norm.input)); });
    each_piece(0, [&](const Piece& piece) {
      uint4 units[N];
      collect(piece, piece.unit.load(norm.input), units);
      piece.unit.store(norm.output, FloatSum::reduce(exchange, units));
    });
    if (!all_agree(exchange, ok))
      each_piece(0, [&](const Piece& piece) { piece.unit.store(norm.output, spoiled_unit()); });
  }

  // The first piece, which is often the only one, stays in registers.
  WARPRING_FN void move() {
    const Piece first = piece_at(0);
    follow_last_kernel(exchange.overlaps);
    const uint4 own = first.unit.load(norm.input);
    number = __ldcg(&exchange.state->norms[blockIdx.x]) + 1;
    this->start();
    send(first, own);
    each_piece(1, [&](const Piece& piece) { send(piece, piece.unit.load(norm.input)); });
    uint4 residual = first.unit.load(norm.residual);
    add(first, own, residual);
    each_piece(1, [&](const Piece& piece) {
      uint4 residual = piece.unit.load(norm.residual);
      add(piece, piece.unit.load(norm.input), residual);
    });
    normalise(first, residual, first.unit.weight());
    each_piece(1, [&](const Piece& piece) { normalise(piece, piece.unit.load(norm.residual), piece.unit.weight()); });
    if (!WARPRING_LIKELY(all_agree(exchange, ok))) {
      each_piece(0, [&](const Piece& piece) {
        piece.unit.store(norm.residual, spoiled_unit());
        piece.unit.store(norm.output, spoiled_unit());
      });
    }
    // Every entry is kept up, since the next call may have more blocks. No other block of this one reads these.
    WARPRING_NO_UNROLL
    for (u32 entry = blockIdx.x + threadIdx.x * gridDim.x; entry < MOST_LANES; entry += exchange.movers * gridDim.x)
      __stcg(&exchange.state->norms[entry], number);
  }
};

template <u32 N>
WARPRING_FN void reduce_and_normalise(const Exchange& exchange, const Norm& norm) {
  if (WARPRING_UNLIKELY(!is_mover(exchange))) return keep_books(exchange);
  NormMover<N> mover(exchange, norm);
  WARPRING_UNLIKELY(exchange.steps & SUMS_ONLY) ? mover.sum() : mover.move();
}

}  // namespace warpring::detail
