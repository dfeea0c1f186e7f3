// The ranks' sum is added to a residual, and each row of that is normalised.
// A row is cut into strips, which have a unit for each thread of a warp. Its squares are summed in one order whatever
// the grid: within each strip, then over every 32nd strip, and then over those 32 sums.
#pragma once
#include "numbers.cuh"
#include "packets.cuh"

namespace warpring::detail {

constexpr u32 STRIP = WARP * UNIT;

// Mirrors `NormArguments` in src/group/device/arguments.rs.
struct Norm {
  u8 *input, *output, *residual, *weight;
  Pair* squares;  // one for each strip, private to this rank
  u64 rows, row_bytes;
  u32 strips;  // in a row
  float eps;
};

static_assert(sizeof(Norm) == 64, "layout");

WARPRING_FN float sum_over_warp(float value) {
  WARPRING_UNROLL
  for (u32 distance = WARP / 2; distance; distance /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, distance);
  return value;
}

// One thread's unit of a strip.
template <class Float>
struct NormUnit {
  using Values = Floats<Float>;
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

  // The whole warp calls it, and gets the strip's squares.
  WARPRING_FN float add_to_residual(uint4 residual, uint4 sum) const {
    float squares = 0;
    if (left) {
      Values total(residual);
      total.add(sum);
      const uint4 rounded = total.packed();
      store_unit(norm.residual + offset, left, rounded);
      Values(rounded).each([&](float value, u32) { return squares = __fmaf_rn(value, value, squares); });
    }
    return sum_over_warp(squares);
  }

  WARPRING_FN void normalise(uint4 residual, uint4 weight, float row_squares) const {
    const float mean = __fdiv_rn(row_squares, float(norm.row_bytes / sizeof(typename Float::Item)));
    const float scale = __frcp_rn(__fsqrt_rn(mean + norm.eps));
    Values values(residual);
    const Values weights(weight);
    values.each([&](float value, u32 k) { return __fmul_rn(__fmul_rn(value, scale), weights.values[k]); });
    if (left) store_unit(norm.output + offset, left, values.packed());
  }
};

// The output holds the ranks' sum. A block takes a row at a time, and has a power of two of warps.
template <class Float>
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
      const NormUnit<Float> unit(norm, row, strip);
      const float squares = unit.add_to_residual(unit.load(norm.residual), unit.load(norm.output));
      if (threadIdx.x % WARP == 0) sums[strip % WARP] += squares;
    }
    __syncthreads();
    const float squares = sum_over_warp(sums[threadIdx.x % WARP]);
    WARPRING_NO_UNROLL
    for (u32 strip = warp; strip < norm.strips; strip += warps) {
      const NormUnit<Float> unit(norm, row, strip);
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

  static WARPRING_FN bool are_of(Pair seen, u64 number) { return ((seen.first ^ number << 16) | (seen.second ^ number << 16)) >> 16 == 0; }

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

// All of it in one round of packets, in which each row is padded to whole strips. A failure spreads as NaN.
template <class Float>
WARPRING_FN void reduce_and_normalise(const Exchange& exchange, const Norm& norm) {
  const Lane lane(exchange);
  const u64 number = __ldcg(&exchange.state->norms[blockIdx.x]) + 1;
  const u32 pieces = exchange.end_piece;
  const auto strip_of = [](u32 piece) { return Packets::offset_of(piece) / STRIP; };
  const auto row_of = [&](u32 piece) { return strip_of(piece) / norm.strips; };
  const auto unit_in = [&](u32 piece) { return NormUnit<Float>(norm, row_of(piece), strip_of(piece) % norm.strips); };
  uint4 outgoing = unit_in(0).load(norm.input);
  Packets packets(lane);
  WARPRING_NO_UNROLL
  for (u32 piece = 0; packets.ok;) {
    if (unit_in(piece).left) packets.post_to_all(packets.place_of(piece), outgoing);
    if (++piece == pieces) break;
    outgoing = unit_in(piece).load(norm.input);
  }
  WARPRING_NO_UNROLL
  for (u32 piece = 0; piece < pieces; piece++) {
    const auto unit = unit_in(piece);
    const uint4 own = unit.load(norm.input), residual = unit.load(norm.residual);
    Units units;
    packets.collect(unit.left ? packets.all_peers() : 0, packets.place_of(piece), units, piece == 0);
    const uint4 sum = packets.ok ? Floats<Float>::sum(exchange, units, own).packed() : unit_of(~0ull, ~0ull);
    const float squares = unit.add_to_residual(residual, sum);
    if (threadIdx.x % WARP == 0) StripSquares::publish(norm.squares + strip_of(piece), number, squares);
  }
  WARPRING_NO_UNROLL
  for (u32 piece = 0; piece < pieces && row_of(piece) < norm.rows; piece++) {
    const auto unit = unit_in(piece);
    const uint4 residual = unit.load(norm.residual), weight = unit.weight();
    float squares = 0;
    WARPRING_NO_UNROLL
    for (u32 strip = threadIdx.x % WARP; strip < norm.strips; strip += WARP)
      squares += StripSquares::await(exchange, norm.squares + row_of(piece) * norm.strips + strip, number, packets.ok);
    unit.normalise(residual, weight, sum_over_warp(squares));
  }
  packets.end([] {});
  // Every entry is kept up, since the next call may have more blocks. No other block of this one reads these.
  WARPRING_NO_UNROLL
  for (u32 entry = blockIdx.x + threadIdx.x * gridDim.x; entry < MOST_LANES; entry += blockDim.x * gridDim.x)
    __stcg(&exchange.state->norms[entry], number);
}

}  // namespace warpring::detail
