// Waiting, giving up, and telling the peer. One thread runs each of these.
#ifndef WARPRING_WAIT_CUH
#define WARPRING_WAIT_CUH

namespace warpring {

// The progress of one wait. Start each wait with a fresh one.
struct Spin {
  u32 polls = 0;
  bool late = false;
  u64 started = 0, checked = 0;
};

namespace detail {

// A look at the host page takes several PCIe round trips, so short waits never pay for one.
constexpr u32 CHECK_EVERY_NS = 500000;
constexpr u32 POLLS_PER_CLOCK = 64;

// The peer of a plain ring's end, or of any consumer.
WARPRING_FN EndPage* peer_page(const RingConfig& ring) { return ring.page->ends + (ring.end == 0); }
WARPRING_FN bool has_many_peers(const RingConfig& ring) { return ring.end == 0 && (ring.flags & BROADCAST); }

WARPRING_FN Status peer_status(const RingConfig& ring) {
  if (has_many_peers(ring)) return Status::Ok;
  // GONE, then CLOSED: a peer that closed and then exited reads as closed.
  const u64 gone = load_acquire_u64<GONE>(&own_page(ring)->peer_gone);
  const u64 state = load_acquire_u64<CLOSED>(&peer_page(ring)->state);
  if (state == STATE_CLOSED) return Status::Closed;
  return gone || state ? Status::PeerDied : Status::Ok;
}

// Reads of one host line queue up, so of all the groups that wait on an end, one looks at a time.
// The others hear of its failure.
WARPRING_FN Status reason_to_stop(const RingConfig& ring, u64 position, u64 now) {
  if (const u64 failed = load_acquire_u64(&ring.state->failed)) return Status(failed);
  const u64 last = load_relaxed(&ring.state->checked);
  if (now - last < CHECK_EVERY_NS || !replace(&ring.state->checked, last, now)) return Status::Ok;
  store_relaxed(&own_page(ring)->waiting, position + 1);
  if (const Status status = peer_status(ring); status != Status::Ok) return status;
  const Pair alarms = load_pair_acquire(&own_page(ring)->abort);
  return alarms.first ? Status::Aborted : alarms.second ? Status::TimedOut : Status::Ok;
}

}  // namespace detail

// Call it after each failed poll for `position`. Any status but Ok ends the wait; poll once more
// before believing it, because what the peer published before it left still counts.
WARPRING_FN Status busy_spin_with_hint(const RingConfig& ring, Spin& spin, u64 position) {
  if (spin.late) detail::back_off();
  if (++spin.polls % detail::POLLS_PER_CLOCK != 0) return Status::Ok;
  const u64 now = detail::clock_ns();
  if (spin.started == 0) spin.started = spin.checked = now;
  if (now - spin.checked < detail::CHECK_EVERY_NS) return Status::Ok;
  spin.late = true;
  spin.checked = now;
  if (const Status status = detail::reason_to_stop(ring, position, now); status != Status::Ok) return status;
  // The clock can be set back.
  return now > spin.started && now - spin.started > ring.timeout_ns ? Status::TimedOut : Status::Ok;
}

namespace detail {

template <class Ready>
WARPRING_FN Status wait_until(const RingConfig& ring, u64 position, Ready ready) {
  Spin spin;
  Status status = Status::Ok;
  while (!ready()) {
    if (status != Status::Ok) return status;
    status = busy_spin_with_hint(ring, spin, position);
  }
  return Status::Ok;
}

// Lets a parked peer go on. Returns true if the peer is known never to park.
WARPRING_FN bool ring_doorbell(const RingConfig& ring) {
  if ((ring.flags & PEER_QUIET) || load_relaxed(&ring.state->peer_quiet)) return true;
  // WAKE: either the peer's recheck sees our news, or our ring comes after it lowered its doorbell.
  fence<WAKE>();
  if (!has_many_peers(ring)) return store_relaxed(&peer_page(ring)->doorbell, RUNG), false;
  for (u64 seats = load_relaxed(seats_word(ring, clock_ns() >> 5)); seats; seats &= seats - 1)
    store_relaxed(&ring.page->ends[1 + lowest_bit(seats)].doorbell, RUNG);
  return false;
}

// The same, and finds out whether the peer has promised by now never to park.
WARPRING_FN bool notify(const RingConfig& ring) {
  if (ring_doorbell(ring)) return true;
  if (has_many_peers(ring) || !load_relaxed(&peer_page(ring)->quiet)) return false;
  store_relaxed(&ring.state->peer_quiet, 1);
  return true;
}

WARPRING_FN void leave(const RingConfig& ring, u64 state) {
  if (load_relaxed(&own_page(ring)->state)) return;
  // CLOSED: every stamp and release of this end comes before it.
  store_release_u64<CLOSED>(&own_page(ring)->state, state);
  notify(ring);
}

// Makes `status` final for this end. The first failure is kept, and `describe` adds to its record.
template <class Describe>
WARPRING_FN Status fail(const RingConfig& ring, Status status, u64 position, u64 message, Describe describe) {
  if (!replace(&ring.state->failed, 0, u64(status))) return status;
  Failure* failure = &own_page(ring)->failure;
  failure->position = position;
  failure->message = message;
  failure->timeout_ns = ring.timeout_ns;
  describe(*failure);
  store_release_u64(&failure->status, u64(status));
  store_relaxed(&own_page(ring)->doorbell, RUNG);
  // A consumer that is dropped while it waits has cut nothing short.
  const bool orderly = status == Status::Closed || (status == Status::Aborted && ring.end != 0);
  leave(ring, orderly ? STATE_CLOSED : STATE_GAVE_UP);
  return status;
}

WARPRING_FN Status fail(const RingConfig& ring, Status status, u64 position, u64 message = UNKNOWN) {
  return status == Status::Ok ? status : fail(ring, status, position, message, [](Failure&) {});
}

WARPRING_FN void copy_label(Label& to, Header header, const u64* shape) {
  to.header = header;
  WARPRING_NO_UNROLL
  for (u32 dim = 0; dim < header.dims() && dim < MAX_DIMS; dim++) to.shape[dim] = shape[dim];
}

// What an end's next call must answer before it touches the ring.
WARPRING_FN Status standing(const RingConfig& ring) {
  return ring.layout_version == LAYOUT_VERSION ? Status(ring.state->failed) : Status::LayoutMismatch;
}

}  // namespace detail
}  // namespace warpring
#endif
