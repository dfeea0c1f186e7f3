// The protocol for one slot, with the same steps and names as src/protocol. Positions count slots
// and never reset. Different groups may work on different positions at once, and finish in any order.
#ifndef WARPRING_SLOT_CUH
#define WARPRING_SLOT_CUH

namespace warpring {
namespace detail {

WARPRING_FN bool is_released(const RingConfig& ring, u32 seat, u64 position) {
  // DRAINED: once the last use is released, its reader is done with the payload.
  return load_acquire_u64<DRAINED>(gating_of(ring, seat, position)) + ring.capacity > position;
}

// The credit of a ring with one consumer, from one load that covers `position` and its neighbour.
WARPRING_FN u64 credit_from(const RingConfig& ring, u64 position) {
  // DRAINED, as above. With one slot, the second word is the row's padding and gives no credit.
  const Pair gates = load_pair_acquire<DRAINED>(gating_of(ring, 0, position & ~1ull));
  const bool is_odd = position & 1, has_even = gates.first + ring.capacity > position;
  const bool has_odd = gates.second + ring.capacity > (position | 1);
  return (is_odd | has_even) & has_odd ? (position | 1) + 1 : position + (has_even & !is_odd);
}

WARPRING_FN bool are_gates_open(const RingConfig& ring, u64 position) {
  // UNSEATED: a consumer whose seat is gone has stopped reading.
  u64 seats = ring.flags & BROADCAST ? load_acquire_u64<UNSEATED>(seats_word(ring, position)) : 1;
  for (; seats; seats &= seats - 1)
    if (!is_released(ring, lowest_bit(seats), position)) return false;
  return true;
}

WARPRING_FN bool has_credit(const RingConfig& ring, u64 position) {
  if (!(ring.flags & BROADCAST)) return is_released(ring, 0, position);
  if ((load_acquire_u64(&cell_of(ring, position)->sequence) & STAMP_MASK) + ring.capacity <= position) return false;
  // SEATED: either we see a new seat, or its consumer sees that stamp and starts after it.
  fence<SEATED>();
  return are_gates_open(ring, position);
}

WARPRING_FN Status await_credit(const RingConfig& ring, u64 position) {
  return wait_until(ring, position, [&] { return has_credit(ring, position); });
}

WARPRING_FN void label_slot(const RingConfig& ring, u64 position, u64 first, Header header) {
  Cell* cell = cell_of(ring, position);
  cell->first = first;
  cell->label.header = header;
  if (is_scrub_lap(ring, position))
    for (u64& word : cell->packet) store_relaxed(&word, packet_word(position, 0));
}

WARPRING_FN u64 stamp_of(const RingConfig& ring, u64 position, u64 first, Header header) {
  return (position + 1) | ((position - first + 1) * ring.slot_bytes < header.length ? CONTINUES : 0);
}

WARPRING_FN void stamp_slot(const RingConfig& ring, u64 position, u64 first, Header header) {
  label_slot(ring, position, first, header);
  // FILLED: the payload is written before the stamp moves.
  store_release_u64<FILLED>(&cell_of(ring, position)->sequence, stamp_of(ring, position, first, header));
}

struct Arrival {
  bool is_packet;
  Packet packet;
};

// One load covers a packet of up to 8 bytes: over PCIe, two loads from one line run one after the other.
WARPRING_FN bool poll_slot(const RingConfig& ring, u64 position, Arrival& arrival) {
  const Cell* cell = cell_of(ring, position);
  const u32 stamp = u32(position + 1);
  // FILLED: once the stamp is ours, so is the payload.
  const Pair head = load_pair_acquire<FILLED>(&cell->sequence);
  arrival.is_packet = head.first & IS_PACKET;
  if (!arrival.is_packet) return (head.first & STAMP_MASK) == position + 1;
  if ((u32(head.first >> 32) ^ stamp) & SHORT_STAMP_MASK || u32(head.second >> 32) != stamp) return false;
  arrival.packet = {{u32(head.first), u32(head.second), 0, 0}, u32(head.first >> 56) & 0x7f};
  if (arrival.packet.length <= 8) return true;
  const Pair tail = load_pair_relaxed(cell->packet + 1);
  arrival.packet.data[2] = u32(tail.first);
  arrival.packet.data[3] = u32(tail.second);
  return u32(tail.first >> 32) == stamp && u32(tail.second >> 32) == stamp;
}

WARPRING_FN Status await_slot(const RingConfig& ring, u64 position, Arrival& arrival) {
  const Status status = wait_until(ring, position, [&] { return poll_slot(ring, position, arrival); });
  return status == Status::Ok && arrival.is_packet && arrival.packet.length > PACKET_BYTES ? Status::Corrupt : status;
}

// A ring with packets has one consumer, and the slot is that consumer's until it releases it.
WARPRING_FN void spill_packet(const RingConfig& ring, u64 position, const Packet& packet) {
  unpack(packet, make_slot_view(ring, position).data);
}

WARPRING_FN Header header_of(const RingConfig& ring, u64 position, const Arrival& arrival) {
  return arrival.is_packet ? Header::bytes(arrival.packet.length) : cell_of(ring, position)->label.header;
}

// Fails if a producer whose in-place reservation timed out has written over what was just read.
WARPRING_FN Status check_unspoiled(const RingConfig& ring, u64 position) {
  return load_relaxed(&cell_of(ring, position)->sequence) == SPOILED ? Status::PeerDied : Status::Ok;
}

WARPRING_FN void open_gate(const RingConfig& ring, u64 position) {
  // DRAINED: the payload is read before the gate opens.
  store_release_u64<DRAINED>(make_slot_view(ring, position).gating, position + 1);
}

WARPRING_FN Status drain_slot(const RingConfig& ring, u64 position) {
  const Status status = check_unspoiled(ring, position);
  open_gate(ring, position);
  return status;
}

// No ordering: the packet's words were all seen, and nothing else was read.
WARPRING_FN void drain_packet(const RingConfig& ring, u64 position) {
  store_relaxed(make_slot_view(ring, position).gating, position + 1);
}

template <class Group, class Step>
WARPRING_FN Status lead(Step step) {
  Status status = Status::Ok;
  if (Group::rank() == 0) status = step();
  return Status(Group::share(u64(status)));
}

}  // namespace detail

// The next position this end will use. A kernel that picks positions itself stores the cursor once
// all its blocks have read it.
WARPRING_FN u64 load_cursor(const RingConfig& ring) { return ring.state->cursor; }
WARPRING_FN void store_cursor(const RingConfig& ring, u64 position) { ring.state->cursor = position; }

// Waits until the slot for `position` may be written.
template <class Group = Thread>
WARPRING_FN Status wait_for_credit(const RingConfig& ring, u64 position) {
  return detail::lead<Group>([&] {
    const Status status = detail::standing(ring);
    return status != Status::Ok ? status : detail::fail(ring, detail::await_credit(ring, position), position);
  });
}

// Publishes one slot of the message that starts at position `first`. Every slot of a message
// carries the whole message's header, and all but the last are full.
template <class Group = Thread>
WARPRING_FN void publish_slot(const RingConfig& ring, u64 position, Header header, u64 first) {
  Group::sync();
  if (Group::rank() != 0) return;
  detail::stamp_slot(ring, position, first, header);
  detail::notify(ring);
}

// Publishes a message that fits one slot.
template <class Group = Thread>
WARPRING_FN void publish_slot(const RingConfig& ring, u64 position, Header header) {
  publish_slot<Group>(ring, position, header, position);
}

// Waits until `position` is published. Then its slot holds `bytes` bytes of the message that
// `header` describes; `bytes` never exceeds `slot_bytes`.
template <class Group = Thread>
WARPRING_FN Status wait_for_slot(const RingConfig& ring, u64 position, Header& header, u64& bytes) {
  header = Header::bytes(0);
  bytes = 0;
  const Status status = detail::lead<Group>([&] {
    if (const Status status = detail::standing(ring); status != Status::Ok) return status;
    detail::Arrival arrival;
    if (const Status status = detail::await_slot(ring, position, arrival); status != Status::Ok)
      return detail::fail(ring, status, position);
    if (arrival.is_packet) detail::spill_packet(ring, position, arrival.packet);
    header = detail::header_of(ring, position, arrival);
    const u64 before = arrival.is_packet ? 0 : (position - detail::cell_of(ring, position)->first) * ring.slot_bytes;
    if (before > header.length || header.dims() > MAX_DIMS) return detail::fail(ring, Status::Corrupt, position);
    bytes = header.length - before < ring.slot_bytes ? header.length - before : ring.slot_bytes;
    return Status::Ok;
  });
  header = {Group::share(header.length), Group::share(header.form), Group::share(header.tag)};
  bytes = Group::share(bytes);
  return status;
}

// Gives the slot back. Any status but Ok means that what was read from it cannot be trusted.
template <class Group = Thread>
WARPRING_FN Status release_slot(const RingConfig& ring, u64 position) {
  Group::sync();
  return detail::lead<Group>([&] {
    const Status status = detail::drain_slot(ring, position);
    detail::notify(ring);
    return detail::fail(ring, status, position);
  });
}

}  // namespace warpring
#endif
