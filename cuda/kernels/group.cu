// The kernels behind a group's collectives. `scripts/ptx` turns them into cuda/ptx/group.ptx.
#include "collective/numbers.cuh"
#include "common/hold.cuh"
#include "common/launch.cuh"
#include "common/team.cuh"

using namespace warpring;
using namespace warpring::detail;

namespace {

// A source may be read again for the next rank, so it stays in L2 as the slots do.
struct ThroughL2 {
  template <class Unit>
  static WARPRING_FN Unit load(const Unit* from) {
    return __ldcg(from);
  }
  template <class Unit>
  static WARPRING_FN void store(Unit* to, Unit value) {
    __stcg(to, value);
  }
};

__device__ __noinline__ void copy_piece(u8* to, const u8* from, u32 bytes) {
  copy_bytes<Team, ThroughL2>(to, from, bytes);
}

// A mover makes one round's two copies: into the peers' slots, and out of its own.
struct Copier {
  static constexpr bool may_use_outboxes = true;
  const Round& round;

  WARPRING_FN Copier(const Round& round) : round(round) {}

  WARPRING_FN void send() const {
    WARPRING_NO_UNROLL
    for (u32 peer = 0; peer < round.exchange.size; peer++)
      if (round.fills(peer) && round.sends(peer))
        copy_piece(round.outbound(peer), round.source(peer), round.sends(peer));
  }

  WARPRING_FN void receive() const {
    WARPRING_NO_UNROLL
    for (u32 peer = 0; peer < round.exchange.size; peer++)
      if (round.receives(peer) && round.target(peer) != round.inbound(peer))
        copy_piece(round.target(peer), round.inbound(peer), round.receives(peer));
  }
};

// Bytes `begin` to `end` of the piece, from every rank in order.
template <class Values>
WARPRING_FN void reduce(const Round& round, u32 begin, u32 end) {
  const Exchange& exchange = round.exchange;
  const u32 unit = Values::bytes(exchange);
  const auto load = [&](u32 peer, u32 at) { return Values::load(exchange, round.inbound(peer) + at); };
  const auto scaled = [&](u32 peer, typename Values::Unit loaded) {
    return peer == exchange.rank ? Values::contribution(exchange, loaded) : loaded;
  };
  WARPRING_NO_UNROLL
  for (u32 at = begin + threadIdx.x * unit; at < end; at += blockDim.x * unit) {
    // The next rank's load is in flight while this one's is folded.
    auto first = load(0, at), next = load(exchange.size > 1, at);
    Values total(exchange, scaled(0, first));
    WARPRING_NO_UNROLL
    for (u32 peer = 1; peer < exchange.size; peer++) {
      const auto loaded = next;
      if (peer + 1 < exchange.size) next = load(peer + 1, at);
      total.fold(exchange, scaled(peer, loaded));
    }
    Values::store(exchange, round.target(exchange.rank) + at, total.result(exchange));
  }
}

struct IntegerReducer : Copier {
  using Copier::Copier;
  WARPRING_FN void receive() const { reduce<Integer>(round, 0, round.receives(round.exchange.rank)); }
};

template <class Float>
struct FloatReducer : Copier {
  using Copier::Copier;
  using Vector = Floats<Float, uint4>;
  using Scalar = Floats<Float, typename Float::Item>;

  WARPRING_FN void send() const {
    const Exchange& exchange = round.exchange;
    if (exchange.op != PRE_MUL_SUM) return Copier::send();
    WARPRING_NO_UNROLL
    for (u32 peer = 0; peer < exchange.size; peer++) {
      const u32 bytes = round.fills(peer) ? round.sends(peer) : 0, unit = Scalar::bytes(exchange);
      for (u32 at = threadIdx.x * unit; at < bytes; at += blockDim.x * unit) {
        const auto value = Scalar::load(exchange, round.source(peer) + at);
        Scalar::store(exchange, round.outbound(peer) + at, Scalar::contribution(exchange, value));
      }
    }
  }

  WARPRING_FN void receive() const {
    const u32 rank = round.exchange.rank, bytes = round.receives(rank);
    const u32 aligned = ((u64)round.source(rank) | (u64)round.target(rank)) % 16 ? 0 : bytes / 16 * 16;
    reduce<Vector>(round, 0, aligned);
    reduce<Scalar>(round, aligned, bytes);
  }
};

// Two ranks' all-reduce, in whole aligned vectors. Its own values stay in registers while it waits.
template <class Float>
struct PairReducer {
  static constexpr bool may_use_outboxes = false;
  using Vector = Floats<Float, uint4>;
  const Round& round;
  const Batch<IntoRing> own;

  WARPRING_FN PairReducer(const Round& round) : round(round), own(round.source(0), round.sends(0)) {}

  WARPRING_FN void send() const { own.store(round.outbound(1 - round.exchange.rank)); }

  WARPRING_FN void receive() const {
    const Exchange& exchange = round.exchange;
    Batch<OutOfRing> other(round.slot_in(exchange.peers[1 - exchange.rank].inbound, 1 - exchange.rank), own.count * 16);
    WARPRING_UNROLL
    for (u32 k = 0; k < DEPTH; k++) {
      if (other.place(k) >= other.count) break;
      // A sum of two has the same bits in either order, and the GPU has only one NaN.
      Vector total(exchange, own.held[k]);
      const Vector theirs(exchange, other.held[k]);
      total.each(
          [&](float value, u32 at) { return (value + theirs.values[at]) * (exchange.op == AVERAGE ? 0.5f : 1); });
      other.held[k] = total.packed();
    }
    other.store(round.target(0));
  }
};

// So that a failed collective cannot pass for a result.
WARPRING_FN void spoil(const Round& round) {
  WARPRING_NO_UNROLL
  for (u32 peer = 0; peer < round.exchange.size; peer++) {
    WARPRING_NO_UNROLL
    for (u32 at = threadIdx.x; at < round.receives(peer); at += blockDim.x) round.target(peer)[at] = 0xff;
  }
}

// Changes whenever a collective of any group fails on this GPU.
__device__ u64 failures;

// A call that was queued behind another group's failure may have spoiled inputs, which the other ranks would take
// for good ones. src/stream/hold/downstream.rs has the rest.
__device__ __noinline__ bool follows_failure(const Exchange& exchange, u64 failures_now) {
  const HoldWords* words = &exchange.own_page().hold;
  if (exchange.hold && load_relaxed(&words->told) != told_at_launch(words, exchange.hold))
    return fail_group(exchange, Status::Aborted, exchange.rank, 0), true;
  store_relaxed(&exchange.state->failures_seen, failures_now);
  return false;
}

template <class Mover>
WARPRING_FN void run(const Exchange& exchange) {
  follow_last_kernel(exchange.overlaps);
  u64 counts = __ldcg(&exchange.state->rounds[blockIdx.x]);
  // Another lane can fail while this one starts, so threads may disagree until the first barrier.
  const ulonglong2 failed_and_seen = __ldcg((const ulonglong2*)exchange.state);
  const u64 failures_now = __ldcg(&failures);
  bool ok = !failed_and_seen.x;
  if (!WARPRING_LIKELY(failures_now == failed_and_seen.y) && ok && threadIdx.x == 0)
    ok = !follows_failure(exchange, failures_now);
  WARPRING_NO_UNROLL
  for (u64 piece = exchange.first_piece + blockIdx.x; piece < exchange.end_piece; piece += gridDim.x) {
    const Round round(exchange, piece, counts, Mover::may_use_outboxes && exchange.outbox_stride);
    const Mover mover(round);
    const bool has_peer = threadIdx.x < exchange.size && round.meets(threadIdx.x);
    if (exchange.steps & SEND) {
      if (ok) mover.send();
      ok = __syncthreads_and(ok);
      if (ok && has_peer) stamp(round, threadIdx.x);
    }
    if (!(exchange.steps & RECEIVE)) return;
    ok = __syncthreads_and(ok && (!has_peer || await_stamp(round, threadIdx.x)));
    ok ? mover.receive() : spoil(round);
    counts = round.counts;
  }
  if (threadIdx.x != 0) return;
  exchange.state->rounds[blockIdx.x] = counts;
  if (WARPRING_LIKELY(ok)) return;
  hold_stream(&exchange.own_page().hold, &exchange.state->holder, exchange.hold, exchange.timeout_ns);
  atomicAdd(&failures, 1);
}

}  // namespace

// Two blocks fit an SM, so two ranks can each have one on every SM.
#define GROUP_KERNEL(name, ...)                                          \
  extern "C" __global__ void __launch_bounds__(512, 2)                   \
      warpring_group_##name(const __grid_constant__ Exchange exchange) { \
    run<__VA_ARGS__>(exchange);                                          \
  }

GROUP_KERNEL(copy, Copier)
GROUP_KERNEL(integers, IntegerReducer)
GROUP_KERNEL(f64, FloatReducer<F64>)
GROUP_KERNEL(f32, FloatReducer<F32>)
GROUP_KERNEL(f16, FloatReducer<F16>)
GROUP_KERNEL(bf16, FloatReducer<BF16>)
GROUP_KERNEL(pair_f32, PairReducer<F32>)
GROUP_KERNEL(pair_f16, PairReducer<F16>)
GROUP_KERNEL(pair_bf16, PairReducer<BF16>)
