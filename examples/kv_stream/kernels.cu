// One launch scores one message in its slot. A row of the grid serves one query head, and each warp takes 32 tokens
// at a time.

// As in `gpu.rs`.
struct Message {
  const u8* slot;
  u32 key_stride, values_at, value_stride;
  u32 first_token, visible, all_tokens, heads_per_kv_head;
  float softmax_scale;
};

// As in `softmax.rs`: the values, the residual and the total, all weighted by exp(logit - max).
struct Partial {
  static constexpr u32 RESIDUAL = HEAD_DIM, TOTAL = HEAD_DIM + 1, SUMS = HEAD_DIM + 2;
  float sums[SUMS];
  float max;
};

// Finite, because a warp with no tokens subtracts it from itself.
constexpr float LOWEST = -3.402823466e38f;

__device__ inline u32 first_tile() { return THREADS * blockIdx.x + LANES * warp(); }

template <class Keys>
__device__ void score(const Message& message, const float* tables, const float* levels, float* scores) {
  __shared__ Keys keys;
  const u32 head = blockIdx.y, kv_head = head / message.heads_per_kv_head;
  keys.load_tables(tables, head, levels);
  __syncthreads();

  scores += static_cast<unsigned long long>(head) * message.all_tokens + message.first_token;
  for (u32 token = first_tile(); token < message.visible; token += THREADS * gridDim.x) {
    const u32 count = min(LANES, message.visible - token);
    const u8* rows = message.slot + kv_head * message.key_stride + token * Keys::ROW_BYTES;
    keys.fetch(rows, count);
    __syncwarp();
    const float own = keys.score(rows, count);
    if (lane() < count) scores[token + lane()] = own;
    __syncwarp();
  }
}

// Folds the warps' results into what this block kept from earlier messages.
__device__ inline void merge(const Partial (&warps)[WARPS], bool is_first_message, Partial& kept) {
  const float kept_max = is_first_message ? LOWEST : kept.max;
  // The warps' results are whole after this, and nobody reads `kept.max` again.
  __syncthreads();
  if (threadIdx.x >= Partial::SUMS) return;
  float max = kept_max;
  for (const Partial& partial : warps) max = fmaxf(max, partial.max);
  float merged = is_first_message ? 0 : kept.sums[threadIdx.x] * __expf(kept_max - max);
  for (const Partial& partial : warps) merged += partial.sums[threadIdx.x] * __expf(partial.max - max);
  kept.sums[threadIdx.x] = merged;
  if (threadIdx.x == 0) kept.max = max;
}

template <class Keys, class Values>
__device__ void attend(const Message& message, const float* tables, const float* levels, Partial* kept) {
  __shared__ Keys keys;
  __shared__ Values values;
  __shared__ Partial warps[WARPS];
  const u32 head = blockIdx.y, kv_head = head / message.heads_per_kv_head;
  keys.load_tables(tables, head, levels);
  values.load_levels(levels);
  __syncthreads();

  Sums sums = {};
  float total = 0, max = LOWEST;
  for (u32 token = first_tile(); token < message.visible; token += THREADS * gridDim.x) {
    const u32 count = min(LANES, message.visible - token);
    const u8* key_rows = message.slot + kv_head * message.key_stride + token * Keys::ROW_BYTES;
    const u8* value_rows =
        message.slot + message.values_at + kv_head * message.value_stride + token * Values::ROW_BYTES;
    keys.fetch(key_rows, count);
    values.fetch(value_rows, count);
    __syncwarp();

    const float logit = message.softmax_scale * keys.score(key_rows, count);
    float raised = lane() < count ? fmaxf(max, logit) : max;
#pragma unroll
    for (u32 bit = 1; bit < LANES; bit *= 2) raised = fmaxf(raised, __shfl_xor_sync(ALL_LANES, raised, bit));
    const float decay = __expf(max - raised), weight = lane() < count ? __expf(logit - raised) : 0;
    max = raised;
    total = total * decay + weight;
    sums.residual *= decay;
#pragma unroll
    for (float& value : sums.values) value *= decay;

#pragma unroll
    for (u32 round = 0; round < QUARTERS; ++round) {
      const u32 row = (LANES * round + lane()) / QUARTERS;
      // A row past the end weighs nothing, but its bytes might be NaN, so the last real row stands in.
      values.add(value_rows, min(row, count - 1), __shfl_sync(ALL_LANES, weight, row), sums);
    }
    __syncwarp();
  }

  Partial& own = warps[warp()];
#pragma unroll
  for (u32 j = 0; j < BLOCK_DIM; ++j) {
    const float value = sum_lanes<QUARTERS, LANES>(sums.values[j]);
    if (lane() < QUARTERS) own.sums[Values::column(j)] = value;
  }
  const float residual = sum_lanes<QUARTERS, LANES>(sums.residual);
  total = sum_lanes<1, LANES>(total);
  if (lane() == 0) {
    own.sums[Partial::RESIDUAL] = residual;
    own.sums[Partial::TOTAL] = total;
    own.max = max;
  }
  merge(warps, message.first_token == 0, kept[head * gridDim.x + blockIdx.x]);
}

#define KERNEL(name, blocks_per_sm, Output, ...)                                        \
  extern "C" __global__ void __launch_bounds__(THREADS, blocks_per_sm)                  \
      name(Message message, const float* tables, const float* levels, Output* output) { \
    __VA_ARGS__(message, tables, levels, output);                                       \
  }

KERNEL(score_turbo3, 4, float, score<Turbo3Keys>)
KERNEL(score_turbo4, 4, float, score<Turbo4Keys>)
KERNEL(score_turbo3_tcq, 4, float, score<Turbo3TcqKeys>)
KERNEL(score_qjl, 4, float, score<QjlKeys>)
KERNEL(score_polar, 4, float, score<PolarKeys>)
KERNEL(score_fp16, 4, float, score<Fp16Keys>)
KERNEL(attend_qjl_tbq, 4, Partial, attend<QjlKeys, TbqValues>)
KERNEL(attend_qjl_polar, 4, Partial, attend<QjlKeys, PolarValues>)
KERNEL(attend_fp16_fp16, 2, Partial, attend<Fp16Keys, Fp16Values>)
