// The kernels behind a group's collectives. `scripts/ptx` turns them into cuda/ptx/group.ptx.
#include "collective/bulk.cuh"
#include "collective/rms_norm.cuh"
#include "collective/small.cuh"

using namespace warpring;
using namespace warpring::detail;

// Two blocks fit an SM, so two ranks can each have one on every SM.
#define KERNEL(name) extern "C" __global__ void __launch_bounds__(512, 2) warpring_##name
#define EXCHANGE const __grid_constant__ Exchange exchange
#define NORM const __grid_constant__ Norm norm

#define BOTH_SIZES(name, Mover, Values)                               \
  KERNEL(group_bulk_##name)(EXCHANGE) { move_pieces<Mover>(exchange); } \
  KERNEL(group_packets_##name)(EXCHANGE) { move_packets<Values>(exchange); }

#define COMMON_FLOAT(name, Float)                                                                \
  BOTH_SIZES(name, Reducer<Floats<Float>>, Floats<Float>)                                        \
  KERNEL(group_pair_##name)(EXCHANGE) { move_pieces<PairReducer<Float>>(exchange); }             \
  KERNEL(group_packets_norm_##name)(EXCHANGE, NORM) { reduce_and_normalise<Float>(exchange, norm); } \
  KERNEL(norm_##name)(NORM) { normalise_rows<Float>(norm); }

BOTH_SIZES(copy, Copier, Bytes)
BOTH_SIZES(integers, Reducer<Integers>, Integers)
BOTH_SIZES(f64, Reducer<Floats<F64>>, Floats<F64>)
COMMON_FLOAT(f32, F32)
COMMON_FLOAT(f16, F16)
COMMON_FLOAT(bf16, BF16)
