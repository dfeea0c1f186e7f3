// The implicit GEMM for any GPU from sm_75 on, kept plain. The host defines SIDE and CHANNELS.
//
// A warp computes 64 pixels by 32 output channels, loading its operands straight into registers. A sum does not
// depend on the order of its terms, so each thread takes 8 adjacent input channels and feeds them to four products.

constexpr int WARPS = 4, ROW_GROUPS = 8, COLUMN_GROUPS = 4, TAPS = 9, VECTORS = CHANNELS / 8;

__device__ __forceinline__ void multiply_add(float2& upper, float2& lower, u32 upper_pixel, u32 lower_pixel,
                                             u32 weight) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+f"(upper.x), "+f"(upper.y), "+f"(lower.x), "+f"(lower.y)
      : "r"(upper_pixel), "r"(lower_pixel), "r"(weight));
}

__device__ __forceinline__ u32 two_halves(float2 pair) {
  u32 both;
  asm("{.reg .f16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high};}"
      : "=r"(both)
      : "f"(pair.x), "f"(pair.y));
  return both;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    convolve(const uint4* input, const uint4* weights, u32* output, const __grid_constant__ Errand errand) {
  // The grid's first layer is spare.
  if (blockIdx.z == 0) {
    if (blockIdx.x + blockIdx.y == 0) release_and_wait(errand);
    return;
  }
  const int row = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4, first_channel = blockIdx.x * COLUMN_GROUPS * 8;
  const int first_pixel = (blockIdx.y * WARPS + threadIdx.x / 32) * ROW_GROUPS * 8 + row;
  const u64 frame_start = u64(blockIdx.z - 1) * SIDE * SIDE;
  input += frame_start * VECTORS;
  float2 sums[ROW_GROUPS][COLUMN_GROUPS] = {};

#pragma unroll 1
  for (int tap = 0; tap < TAPS; tap++)
#pragma unroll 1
    for (int vector = quarter; vector < VECTORS; vector += 4) {
      uint4 pixels[ROW_GROUPS];
#pragma unroll
      for (int group = 0; group < ROW_GROUPS; group++) {
        const u32 pixel = first_pixel + 8 * group, y = pixel / SIDE + tap / 3 - 1, x = pixel % SIDE + tap % 3 - 1;
        pixels[group] = y < SIDE && x < SIDE ? input[(y * SIDE + x) * VECTORS + vector] : uint4{};
      }
#pragma unroll
      for (int column = 0; column < COLUMN_GROUPS; column++) {
        const uint4 weight = weights[((first_channel + 8 * column + row) * TAPS + tap) * VECTORS + vector];
#pragma unroll
        for (int group = 0; group < ROW_GROUPS; group += 2) {
          float2 &upper = sums[group][column], &lower = sums[group + 1][column];
          multiply_add(upper, lower, pixels[group].x, pixels[group + 1].x, weight.x);
          multiply_add(upper, lower, pixels[group].y, pixels[group + 1].y, weight.y);
          multiply_add(upper, lower, pixels[group].z, pixels[group + 1].z, weight.z);
          multiply_add(upper, lower, pixels[group].w, pixels[group + 1].w, weight.w);
        }
      }
    }

  output += ((frame_start + first_pixel) * CHANNELS + first_channel) / 2 + quarter;
#pragma unroll
  for (int group = 0; group < ROW_GROUPS; group++)
#pragma unroll
    for (int column = 0; column < COLUMN_GROUPS; column++)
      output[(8 * group * CHANNELS + 8 * column) / 2] = two_halves(sums[group][column]);
}
