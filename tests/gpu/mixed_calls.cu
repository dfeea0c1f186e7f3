// Works out what a collective should have given, from every rank's input, for tests/gpu/mixed_calls.rs.
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

constexpr u8 BLANK = 0x5a;
constexpr long long GUARD = 32;
enum Combine : u64 { COPY, SUM_F32, SUM_BF16, SUM_U64, XOR_U8 };

#define EACH(at, begin, end)                                                                    \
  for (long long at = (begin) + (long long)(blockIdx.x * blockDim.x + threadIdx.x); at < (end); \
       at += gridDim.x * blockDim.x)

extern "C" __global__ void place(u8* to, const u8* from, long long bytes) { EACH(at, 0, bytes) to[at] = from[at]; }

__device__ u8 reduced(u64 combine, const u8* from, u64 rank_stride, u64 ranks, long long at) {
  const u32 item = combine == SUM_U64 ? 8 : combine == SUM_F32 ? 4 : combine == SUM_BF16 ? 2 : 1;
  u64 bits = 0;
  float sum = 0;
  for (u64 rank = 0; rank < ranks; rank++) {
    const u8* value = from + rank * rank_stride + (at & -(long long)item);
    if (combine == SUM_U64) bits += *(const u64*)value;
    if (combine == XOR_U8) bits ^= *value;
    if (combine != SUM_F32 && combine != SUM_BF16) continue;
    const float next = __uint_as_float(combine == SUM_F32 ? *(const u32*)value : u32(*(const u16*)value) << 16);
    sum = rank ? sum + next : next;
    bits = __float_as_uint(sum);
  }
  if (combine == SUM_BF16) bits = sum != sum ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return bits >> (at & (item - 1)) * 8;
}

// A copy has a part from each of `ranks`, `bytes` apart, and part r is shortened by the r-th byte of `shifts`.
// All else must be blank, and the output is blank afterwards.
extern "C" __global__ void check(u8* output, const u8* from, u64 rank_stride, u64 ranks, long long bytes, u64 shifts,
                                 u64 combine, u64 number, u64* first_wrong) {
  const long long end = combine == COPY ? ranks * bytes : bytes;
  EACH(at, -GUARD, end + GUARD) {
    u8 expected = BLANK;
    if (at >= 0 && at < end) {
      const u32 part = u32(at) / u32(bytes), within = u32(at) % u32(bytes);
      if (combine != COPY)
        expected = reduced(combine, from, rank_stride, ranks, at);
      else if (within < bytes >> u8(shifts >> 8 * part))
        expected = from[part * rank_stride + within];
    }
    if (output[at] != expected) atomicMin(first_wrong, number);
    output[at] = BLANK;
  }
}
