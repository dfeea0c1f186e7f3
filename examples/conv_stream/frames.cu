// The same as `two_values` in frames.rs.
__device__ __forceinline__ unsigned two_values(unsigned seed, unsigned word) {
  const unsigned spread = word * 0x9e3779b1u ^ seed, mixed = (spread ^ spread >> 15) * 0x85ebca6bu;
  return ((mixed ^ mixed >> 13) & 0x83ff83ffu) | 0x38003800u;
}

extern "C" __global__ void paint(uint4* frames, unsigned vectors, unsigned seed) {
#pragma unroll 2
  for (unsigned at = blockIdx.x * blockDim.x + threadIdx.x; at < vectors; at += gridDim.x * blockDim.x)
    frames[at] = {two_values(seed, 4 * at), two_values(seed, 4 * at + 1), two_values(seed, 4 * at + 2),
                  two_values(seed, 4 * at + 3)};
}
