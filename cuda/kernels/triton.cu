// The header's steps for one Triton program. These are never launched: `warpring.triton` pastes each one's PTX into the
// user's kernel, and puts Triton's registers where the comments `operand` and `result` stand.
//
// They use no shared memory, which would move Triton's own off the alignment that it counts on.
#include "../warpring.cuh"

using namespace warpring;
using namespace warpring::detail;

#define STEP extern "C" __global__ void

template <int index>
WARPRING_FN u64 operand() {
  u64 value;
  asm volatile("mov.b64 %0, 0; // operand %1" : "=l"(value) : "n"(index));
  return value;
}

template <int index>
WARPRING_FN void give(u64 value) {
  asm volatile("// result %1 %0" ::"l"(value), "n"(index));
}

// `_BIAS` in python/warpring/triton.py.
constexpr u64 BIAS = (1ull << 62) + 1;

template <int index>
WARPRING_FN u64 config_word() {
  return operand<index>() - BIAS;
}

// The operands are the config's ten words, a position and two more.
WARPRING_FN RingConfig config() {
  const u64 first = config_word<0>(), last = config_word<9>();
  return {u32(first),
          u32(first >> 32),
          config_word<1>(),
          config_word<2>(),
          (u64*)config_word<3>(),
          (u64*)config_word<4>(),
          (u8*)config_word<5>(),
          (EndState*)config_word<6>(),
          (Page*)config_word<7>(),
          config_word<8>(),
          u32(last),
          u32(last >> 32)};
}

WARPRING_FN bool leads() { return threadIdx.x == 0; }
WARPRING_FN bool all_ok(Status status) { return __syncthreads_and(status == Status::Ok); }

WARPRING_FN Status refuse(const RingConfig& ring, u64 position, u64 expected, u64 found) {
  return fail(ring, Status::Mismatch, position, UNKNOWN, [&](Failure& failure) {
    failure.expected.header = Header::bytes(expected);
    failure.found.header = Header::bytes(found);
  });
}

STEP step_load_cursor() { give<0>(load_cursor(config())); }

// The last program to come moves it, so the others have read it by then.
STEP step_advance_cursor() {
  const RingConfig ring = config();
  u64* programs_done = ring.state->spare;
  __syncthreads();
  if (leads()) {
    __threadfence();
    if (atomicAdd(programs_done, 1) + 1 == u64(gridDim.x) * gridDim.y * gridDim.z) {
      *programs_done = 0;
      store_cursor(ring, load_cursor(ring) + operand<10>());
    }
  }
}

STEP step_wait_for_credit() {
  const RingConfig ring = config();
  const u64 position = operand<10>();
  give<0>(all_ok(leads() ? wait_for_credit(ring, position) : Status::Ok));
  give<1>(u64(make_slot_view(ring, position).data));
}

// Its last operand is the tag, and the top bit of the length says whether there is one.
STEP step_publish_slot() {
  const RingConfig ring = config();
  const u64 position = operand<10>(), length = operand<11>() << 1 >> 1;
  const Header header = operand<11>() >> 63 ? Header::bytes(length).with_tag(operand<12>()) : Header::bytes(length);
  const bool publishes = leads() && standing(ring) == Status::Ok;
  __syncthreads();
  if (publishes && length > ring.slot_bytes)
    refuse(ring, position, ring.slot_bytes, length);
  else if (publishes)
    publish_slot(ring, position, header);
}

// One thread waits. Then all of them ask, and get the answer at once.
STEP step_wait_for_slot() {
  const RingConfig ring = config();
  const u64 position = operand<10>();
  Header header = Header::bytes(0);
  u64 bytes = 0;
  bool ok = true;
  WARPRING_NO_UNROLL
  for (u32 pass = 0; pass < 2 && ok; pass++)
    ok = all_ok(leads() || pass ? wait_for_slot(ring, position, header, bytes) : Status::Ok);
  give<0>(ok);
  give<1>(u64(make_slot_view(ring, position).data));
  give<2>(ok ? bytes : 0);
  give<3>(ok && header.has_tag() ? header.tag : 0);
}

STEP step_release_slot() {
  const RingConfig ring = config();
  const bool may = leads() && standing(ring) == Status::Ok;
  __syncthreads();
  give<0>(all_ok(may ? release_slot(ring, operand<10>()) : leads() ? Status::Aborted : Status::Ok));
}

STEP step_send_word() {
  const RingConfig ring = config();
  const u64 position = operand<10>(), word = operand<11>();
  Status status = Status::Ok;
  if (leads()) {
    // The two loads overlap.
    status = standing(ring);
    if (!WARPRING_LIKELY(has_credit(ring, position)) && status == Status::Ok) status = wait_for_credit(ring, position);
    if (WARPRING_LIKELY(status == Status::Ok && may_pack(ring, position))) {
      stamp_packet(cell_of(ring, position), position, pack(&word, 8));
      notify(ring);
    } else if (status == Status::Ok) {
      spill_packet(ring, position, pack(&word, 8));
      publish_slot(ring, position, Header::bytes(8));
    }
  }
  give<0>(all_ok(status));
}

// Every thread polls, so the word needs no passing round.
STEP step_recv_word() {
  const RingConfig ring = config();
  const u64 position = operand<10>();
  Arrival arrival = {true, {}};
  Status status = standing(ring);
  if (status == Status::Ok && !WARPRING_LIKELY(catch_packet(ring, position, 8, arrival.packet))) {
    status = fail(ring, await_slot(ring, position, arrival), position);
    const u64 length = status == Status::Ok ? header_of(ring, position, arrival).length : 8;
    if (length != 8) status = refuse(ring, position, 8, length);
    if (status == Status::Ok && !arrival.is_packet) arrival.packet = pack((u64*)make_slot_view(ring, position).data, 8);
  }
  bool ok = all_ok(status);
  if (WARPRING_LIKELY(ok && arrival.is_packet)) {
    if (leads()) drain_packet(ring, position), notify(ring);
  } else if (ok) {
    ok = all_ok(leads() ? release_slot(ring, position) : Status::Ok);
  }
  give<0>(ok);
  give<1>(ok ? u64(arrival.packet.data[1]) << 32 | arrival.packet.data[0] : 0);
}
