// The kernels behind a stream end. `scripts/kernels` builds them.
#define WARPRING_MOST_TEAMS 8
#include "stream/batch.cuh"
#include "stream/boxes.cuh"
#include "stream/copy.cuh"

using namespace warpring;
using namespace warpring::detail;

// Two blocks fit an SM, so a grid of one block for each SM leaves room for the peer's.
#define GRID_KERNEL extern "C" __global__ void __launch_bounds__(512, 2)
#define THREAD_KERNEL extern "C" __global__ void __launch_bounds__(1)
#define IN const __grid_constant__

GRID_KERNEL warpring_send_lean(IN RingConfig ring, IN LeanSpan spans, IN Transfer transfer) {
  send_range(ring, transfer, spans);
}
GRID_KERNEL warpring_send(IN RingConfig ring, IN OneSpan spans, IN Transfer transfer) {
  send_range(ring, transfer, spans);
}
GRID_KERNEL warpring_gather(IN RingConfig ring, IN ManySpans spans, IN Transfer transfer) {
  send_range(ring, transfer, spans);
}
GRID_KERNEL warpring_recv_lean(IN RingConfig ring, IN LeanSpan spans, IN Transfer transfer) {
  hold_unless(recv_range(ring, transfer, spans), ring);
}
GRID_KERNEL warpring_recv(IN RingConfig ring, IN OneSpan spans, IN Transfer transfer) {
  hold_unless(recv_range(ring, transfer, spans), ring);
}
GRID_KERNEL warpring_scatter(IN RingConfig ring, IN ManySpans spans, IN Transfer transfer) {
  hold_unless(recv_range(ring, transfer, spans), ring);
}
GRID_KERNEL warpring_batch(IN MessageBatch batch) { move_batch(batch); }
GRID_KERNEL warpring_copy(IN CopyList list) { copy_listed(list); }
extern "C" __global__ void __launch_bounds__(BoxList::THREADS, 4) warpring_copy_boxes(IN BoxList list) {
  copy_boxes(list);
}

THREAD_KERNEL warpring_send_small(IN RingConfig ring, const u8* from, u32 length, u32 parked, const u64* failures) {
  follow_last_kernel();
  struct SmallProducer : Producer<Thread> {
    using Producer::Producer, Producer::send_small;
  };
  // Read before the state, so that the two loads overlap.
  const Inputs inputs(ring, failures);
  const Packet packet = pack(from, length);
  if (parked) pass_park(ring);
  if (SmallProducer producer(for_handle(ring));
      inputs.are_spoiled(ring) || producer.send_small(packet, Header::bytes(length)) != Status::Ok)
    return;
  if (ring.flags & PREVIEWS) {
    const u64 low = u64(packet.data[1]) << 32 | packet.data[0], high = u64(packet.data[3]) << 32 | packet.data[2];
    write_preview<Thread>(ring, load_cursor(ring) - 1, Header::bytes(length), nullptr,
                          [=](u32 at) { return at ? high : low; });
  }
  if (parked) rearm_producer(ring, load_cursor(ring));
}

THREAD_KERNEL warpring_recv_small(IN RingConfig ring, u8* to, u32 length, u32 parked) {
  follow_last_kernel();
  if (parked) pass_park(ring);
  const Status status = Consumer<Thread>(for_handle(ring)).recv(to, min(length, PACKET_BYTES));
  if (status == Status::Ok && parked) rearm_consumer(ring, load_cursor(ring));
  hold_unless(status == Status::Ok, ring);
}

THREAD_KERNEL warpring_reserve(IN RingConfig ring, u64 position, u32 parked) {
  follow_last_kernel();
  const EndState state = load_state(ring);
  if (parked) pass_park(ring);
  if (!state.failed && fail(ring, await_credit(ring, position), position, state.messages) == Status::Ok) return;
  // The caller's kernel will write the slot all the same. A reader that is still there must find out.
  if (!has_credit(ring, position)) store_relaxed(make_slot_view(ring, position).sequence, SPOILED);
  fence();
}

THREAD_KERNEL warpring_publish(IN RingConfig ring, IN Label label, u32 parked, const u64* failures) {
  follow_last_kernel();
  const Inputs inputs(ring, failures);
  const EndState state = load_state(ring);
  if (state.failed || inputs.are_spoiled(ring)) return;
  copy_label(cell_of(ring, state.cursor)->label, label.header, label.shape);
  stamp_slot(ring, state.cursor, state.cursor, label.header);
  if (ring.flags & PREVIEWS) preview_slot<Thread>(ring, state.cursor, label);
  ring.state->cursor = state.cursor + 1;
  ring.state->messages = state.messages + 1;
  notify(ring);
  if (parked) rearm_producer(ring, state.cursor + 1);
}

THREAD_KERNEL warpring_borrow(IN RingConfig ring, IN Label expected, u32 parked) {
  follow_last_kernel();
  const EndState state = load_state(ring);
  if (parked) pass_park(ring);
  Arrival arrival;
  if (state.failed || fail(ring, await_slot(ring, state.cursor, arrival), state.cursor, state.messages) != Status::Ok)
    return hold_unless(false, ring);
  if (arrival.is_packet)
    spill_packet(ring, state.cursor, arrival.packet);
  else if (cell_of(ring, state.cursor)->first != state.cursor)
    return fail(ring, Status::Corrupt, state.cursor, state.messages), hold_unless(false, ring);
  const Header found = header_of(ring, state.cursor, arrival);
  hold_unless(check_label(ring, state.cursor, state.messages, expected, found) == Status::Ok, ring);
}

THREAD_KERNEL warpring_release(IN RingConfig ring, u32 parked) {
  follow_last_kernel();
  const EndState state = load_state(ring);
  if (state.failed || fail(ring, drain_slot(ring, state.cursor), state.cursor, state.messages) != Status::Ok)
    return hold_unless(false, ring);
  ring.state->cursor = state.cursor + 1;
  ring.state->messages = state.messages + 1;
  notify(ring);
  if (parked) rearm_consumer(ring, state.cursor + 1);
}

// A node for a branch of a graph.
THREAD_KERNEL warpring_nothing() {}

THREAD_KERNEL warpring_leave(IN RingConfig ring, u64 state) { leave(ring, state); }

// Proves that a GPU's stores and loads reach memory on another: `*to = *from + addend`.
THREAD_KERNEL warpring_relay(u64* to, const u64* from, u64 addend) {
  store_release_u64(to, load_acquire_u64(from) + addend);
}
