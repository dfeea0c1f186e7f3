// Writes each pixel's nine neighbours as one row of the column buffer. The host defines SIDE and CHANNELS.
constexpr u32 TAPS = 9, VECTORS = CHANNELS / 8;

// A thread has 16 bytes of a pixel, and its nine loads are in flight together.
extern "C" __global__ void im2col(const uint4* __restrict__ input, uint4* __restrict__ columns,
                                  const __grid_constant__ Errand errand) {
  if (blockIdx.x == 0) return release_and_wait(errand);
  const u32 at = (blockIdx.x - 1) * blockDim.x + threadIdx.x, pixel = at / VECTORS;
  uint4 neighbours[TAPS];
#pragma unroll
  for (int tap = 0; tap < TAPS; tap++) {
    const int down = tap / 3 - 1, across = tap % 3 - 1;
    const bool is_inside = pixel / SIDE % SIDE + down < SIDE && pixel % SIDE + across < SIDE;
    neighbours[tap] = is_inside ? input[at + (down * SIDE + across) * VECTORS] : uint4{};
  }
#pragma unroll
  for (int tap = 0; tap < TAPS; tap++) columns[(pixel * TAPS + tap) * VECTORS + at % VECTORS] = neighbours[tap];
}
