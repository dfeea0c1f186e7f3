// Loads, stores and fences at system scope: the only code that differs between CUDA and C++.
#ifndef WARPRING_ATOMICS_CUH
#define WARPRING_ATOMICS_CUH

#ifdef __CUDACC__
#define WARPRING_FN __device__ __forceinline__
#define WARPRING_UNROLL _Pragma("unroll")
#define WARPRING_NO_UNROLL _Pragma("unroll 1")
#else
#include <sched.h>
#include <time.h>
#define WARPRING_FN inline
#define WARPRING_UNROLL
#define WARPRING_NO_UNROLL
#endif

#define WARPRING_LIKELY(condition) __builtin_expect(!!(condition), 1)

namespace warpring {

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long long;

namespace detail {

// The happens-before edges of docs/protocol.md. The number reaches the PTX as a comment, where a
// test checks the instruction beside it.
enum Edge { UNNAMED, FILLED, DRAINED, CLOSED, GONE, WAKE, SEATED, UNSEATED };

struct Pair {
  u64 first, second;
};

}  // namespace detail

#ifdef __CUDACC__

#define WARPRING_GLOBAL(pointer) "l"(__cvta_generic_to_global(pointer))

template <int edge = detail::UNNAMED>
WARPRING_FN void store_release_u64(u64* word, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1; // edge %2" ::WARPRING_GLOBAL(word), "l"(value), "n"(edge)
               : "memory");
}

template <int edge = detail::UNNAMED>
WARPRING_FN u64 load_acquire_u64(const u64* word) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1]; // edge %2"
               : "=l"(value)
               : WARPRING_GLOBAL(word), "n"(edge)
               : "memory");
  return value;
}

namespace detail {

WARPRING_FN void store_relaxed(u64* word, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::WARPRING_GLOBAL(word), "l"(value) : "memory");
}

WARPRING_FN u64 load_relaxed(const u64* word) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : WARPRING_GLOBAL(word) : "memory");
  return value;
}

// One request for two words. Each word is atomic; the pair is not.
WARPRING_FN void store_pair_relaxed(u64* words, u64 first, u64 second) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::WARPRING_GLOBAL(words), "l"(first), "l"(second)
               : "memory");
}

WARPRING_FN Pair load_pair_relaxed(const u64* words) {
  Pair pair;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(pair.first), "=l"(pair.second)
               : WARPRING_GLOBAL(words)
               : "memory");
  return pair;
}

template <int edge = UNNAMED>
WARPRING_FN Pair load_pair_acquire(const u64* words) {
  Pair pair;
  asm volatile("ld.acquire.sys.global.v2.u64 {%0, %1}, [%2]; // edge %3"
               : "=l"(pair.first), "=l"(pair.second)
               : WARPRING_GLOBAL(words), "n"(edge)
               : "memory");
  return pair;
}

template <int edge = UNNAMED>
WARPRING_FN void fence() {
  asm volatile("fence.sc.sys; // edge %0" ::"n"(edge) : "memory");
}

// For an end's private state only: shared words take no read-modify-write.
WARPRING_FN bool replace(u64* word, u64 old, u64 value) { return atomicCAS(word, old, value) == old; }

WARPRING_FN u64 clock_ns() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

WARPRING_FN void back_off() { __nanosleep(250); }
WARPRING_FN u32 lowest_bit(u64 bits) { return __ffsll(bits) - 1; }

}  // namespace detail

#undef WARPRING_GLOBAL

#else

template <int edge = detail::UNNAMED>
inline void store_release_u64(u64* word, u64 value) {
  __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

template <int edge = detail::UNNAMED>
inline u64 load_acquire_u64(const u64* word) {
  return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

namespace detail {

inline void store_relaxed(u64* word, u64 value) { __atomic_store_n(word, value, __ATOMIC_RELAXED); }
inline u64 load_relaxed(const u64* word) { return __atomic_load_n(word, __ATOMIC_RELAXED); }

inline void store_pair_relaxed(u64* words, u64 first, u64 second) {
  store_relaxed(words, first);
  store_relaxed(words + 1, second);
}

inline Pair load_pair_relaxed(const u64* words) { return {load_relaxed(words), load_relaxed(words + 1)}; }

template <int edge = UNNAMED>
inline Pair load_pair_acquire(const u64* words) {
  return {load_acquire_u64(words), load_acquire_u64(words + 1)};
}

template <int edge = UNNAMED>
inline void fence() {
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

inline bool replace(u64* word, u64 old, u64 value) {
  return __atomic_compare_exchange_n(word, &old, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}

inline u64 clock_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return u64(now.tv_sec) * 1000000000 + u64(now.tv_nsec);
}

inline void back_off() { sched_yield(); }
inline u32 lowest_bit(u64 bits) { return u32(__builtin_ctzll(bits)); }

}  // namespace detail

#endif

}  // namespace warpring
#endif
