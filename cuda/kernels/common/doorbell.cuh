// The owner's half of a doorbell, for kernels that run behind a park.
#pragma once
#include "../../warpring.cuh"

namespace warpring::detail {

// Tells the monitor that the stream has passed its park, so that the park's deadline stops running.
WARPRING_FN void pass_park(const RingConfig& ring) { store_relaxed(&own_page(ring)->park, ++ring.state->passes << 32); }

// Sets the doorbell to what is known to be there, and rings it again if more has come meanwhile.
// A level may be too high, which costs a spin. It is never too low: slot `level` was seen not ready.
template <class Ready>
WARPRING_FN void rearm(u64* doorbell, u64 level, Ready more) {
  store_relaxed(doorbell, level);
  // WAKE: either this recheck sees the peer's news, or its ring comes after our store.
  fence<WAKE>();
  if (more()) store_relaxed(doorbell, RUNG);
}

WARPRING_FN void rearm_consumer(const RingConfig& ring, u64 cursor) {
  Arrival arrival;
  rearm(&own_page(ring)->doorbell, 0, [&] { return poll_slot(ring, cursor, arrival); });
}

// It goes by the gates alone: nobody rings for a stamp that one of our own teams has yet to store.
WARPRING_FN void rearm_producer(const RingConfig& ring, u64 cursor) {
  // Usually only the last few slots are taken, so the search starts from there.
  u32 free = 0, taken = ring.capacity;
  for (u32 step = 1; step <= taken && free == 0; step *= 2) {
    if (are_gates_open(ring, cursor + taken - step))
      free = taken - step + 1;
    else
      taken -= step;
  }
  while (free < taken) {
    const u32 middle = (free + taken) / 2;
    if (are_gates_open(ring, cursor + middle))
      free = middle + 1;
    else
      taken = middle;
  }
  rearm(&own_page(ring)->doorbell, free, [&] { return free < ring.capacity && are_gates_open(ring, cursor + free); });
}

}  // namespace warpring::detail
