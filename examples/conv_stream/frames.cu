// The same as `two_values` in frames.rs.
__device__ __forceinline__ u32 two_values(u32 seed, u32 word) {
  const u32 spread = word * 0x9e3779b1u ^ seed, mixed = (spread ^ spread >> 15) * 0x85ebca6bu;
  return ((mixed ^ mixed >> 13) & 0x83ff83ffu) | 0x38003800u;
}

extern "C" __global__ void paint(uint4* frames, u32 vectors, u32 seed, const __grid_constant__ Errand errand) {
  if (blockIdx.x == 0) return publish_and_wait(errand);
#pragma unroll 2
  for (u32 at = (blockIdx.x - 1) * blockDim.x + threadIdx.x; at < vectors; at += (gridDim.x - 1) * blockDim.x)
    frames[at] = {two_values(seed, 4 * at), two_values(seed, 4 * at + 1), two_values(seed, 4 * at + 2),
                  two_values(seed, 4 * at + 3)};
}
