// Messages on several rings, which must all move at once. Each ring has a row of the grid, and takes its own in order.
#pragma once
#include "recv.cuh"
#include "send.cuh"

namespace warpring::detail {

// Mirrors src/ends/stream/batch.rs.
struct MessageBatch {
  const u64* failures;
  struct Row {
    RingConfig ring;
    u32 first, end;
  } rows[14];
  struct Message {
    u8* address;
    Header header;
  } messages[512];
};

static_assert(sizeof(MessageBatch) == 17624, "layout");

// The next message starts at the cursor that this one leaves, so the row's teams meet between the two.
WARPRING_FN bool row_meets(const RingConfig& ring, bool ok) {
  if (!Team::all(ok)) return false;
  if (Team::rank() == 0) {
    u64 *arrivals = &ring.state->spare[0], *meetings = &ring.state->spare[1];
    const u64 before = load_relaxed(meetings), started = clock_ns();
    __threadfence();
    if (atomicInc((u32*)arrivals, Team::count() - 1) == Team::count() - 1) __threadfence(), atomicAdd(meetings, 1);
    while (load_relaxed(meetings) == before && (ok = !load_relaxed(&ring.state->failed))) {
      __nanosleep(100);
      // The others' waits have deadlines, but a team may never get an SM. The clock can be set back.
      if (const u64 now = clock_ns(); now > started && (now - started) / 2 > ring.timeout_ns)
        fail(ring, Status::TimedOut, load_relaxed(&ring.state->cursor));
    }
    __threadfence();
  }
  return Team::all(ok);
}

// A piece is a slot.
WARPRING_FN void move_batch(const MessageBatch& batch) {
  const MessageBatch::Row& row = batch.rows[blockIdx.y];
  const RingConfig& ring = row.ring;
  follow_last_kernel(false);
  bool ok = true;
  WARPRING_NO_UNROLL
  for (u32 index = row.first; index < row.end && (index == row.first || (ok = row_meets(ring, ok))); index++) {
    const auto& [address, header] = batch.messages[index];
    const u32 slot_bytes = ring.slot_bytes, slots = max((header.length + slot_bytes - 1) / slot_bytes, 1ull);
    const Transfer transfer = {0, header.length, 0, slots, slots,   batch.failures, 0, slots,
                               1, slot_bytes,    0, 0,     {header}};
    if (ring.end == 0)
      send_range(ring, transfer, OneSpan{address});
    else
      ok = recv_range(ring, transfer, OneSpan{address});
  }
  if (ring.end != 0) hold_unless(ok, ring);
}

}  // namespace warpring::detail
