// Whole messages of any length, for one thread, warp or block. A handle keeps the end's cursor in
// registers and writes it back when it goes out of scope, so an end has one live handle at a time.
#ifndef WARPRING_MESSAGE_CUH
#define WARPRING_MESSAGE_CUH

namespace warpring {
namespace detail {

template <class Group>
class Handle {
 protected:
  WARPRING_FN explicit Handle(const RingConfig& config) : ring(config) {
    Group::sync();
    cursor = ring.state->cursor;
    credit = ring.state->credit;
    messages = ring.state->messages;
    if (ring.state->peer_quiet) ring.flags |= PEER_QUIET;
    status = Status(Group::share(u64(standing(ring))));
  }

  WARPRING_FN ~Handle() {
    if (Group::rank() != 0 || status == Status::LayoutMismatch) return;
    ring.state->cursor = cursor;
    ring.state->credit = credit;
    ring.state->messages = messages;
  }

  Handle(const Handle&) = delete;

  template <class Step>
  WARPRING_FN bool run(Step step) {
    status = lead<Group>([&] { return fail(ring, step(), cursor, messages); });
    return status == Status::Ok;
  }

  WARPRING_FN void tell_peer() {
    if (notify(ring)) ring.flags |= PEER_QUIET;
  }

  // Nothing stands between this end and a bare packet: no failure, no doorbell and no broadcast.
  WARPRING_FN bool is_clear() const { return Group::is_alone & (status == Status::Ok) & (ring.flags == PEER_QUIET); }

  WARPRING_FN Status finish_message() {
    messages++;
    return Status::Ok;
  }

  WARPRING_FN u64 part(u64 length, u64 done) const {
    return length - done < ring.slot_bytes ? length - done : ring.slot_bytes;
  }

  RingConfig ring;
  u64 cursor, credit, messages;
  Status status;
};

}  // namespace detail

template <class Group = Thread>
class Producer : detail::Handle<Group> {
  using Base = detail::Handle<Group>;
  using Base::credit, Base::cursor, Base::ring, Base::status;

 public:
  WARPRING_FN explicit Producer(const RingConfig& config) : Base(config) { aim(); }

  template <class T>
  WARPRING_FN Status send(const T* from, u64 length) {
    return send(from, Header::bytes(length));
  }

  // Sends `header.length` bytes. `from` may be reused on return.
  template <class T>
  WARPRING_FN Status send(const T* from, Header header) {
    header.form &= ~0xff00ull;  // a forwarded header arrives here without its shape
    Group::sync();
    if (header.length <= PACKET_BYTES) return send_small(detail::pack(from, u32(header.length)), header);
    send_slots((const u8*)from, header);
    return aim();
  }

  // The consumer gets Closed after the last message.
  WARPRING_FN void close() {
    if (status == Status::Ok && Group::rank() == 0) {
      detail::leave(ring, detail::STATE_CLOSED);
      ring.state->failed = u64(Status::Closed);
    }
    if (status == Status::Ok) status = Status::Closed;
    aim();
  }

 protected:
  // Decides now whether the next packet can go with one store, so that its send need not.
  WARPRING_FN Status aim() {
    next_cell = this->is_clear() & (cursor < credit) & !detail::is_scrub_lap(ring, cursor)
                    ? detail::cell_of(ring, cursor)
                    : nullptr;
    return status;
  }

  WARPRING_FN Status take_credit() { return cursor < credit ? Status::Ok : detail::await_credit(ring, cursor); }

  // Runs while the peer reacts, so that the next send need not look at the gate.
  WARPRING_FN void after_stamp() {
    this->tell_peer();
    if (credit <= cursor + 1 && !(ring.flags & detail::BROADCAST) && detail::has_credit(ring, cursor + 1))
      credit = cursor + 2;
  }

  WARPRING_FN Status send_small(const detail::Packet& packet, Header header) {
    if (WARPRING_LIKELY(Group::is_alone && next_cell && header.form == 0)) {
      detail::stamp_packet(next_cell, cursor++, packet);
      if (credit == cursor) credit = detail::credit_from(ring, cursor);
      this->finish_message();
      return aim();
    }
    const bool sent = status == Status::Ok && this->run([&] {
      if (const Status waited = take_credit(); waited != Status::Ok) return waited;
      if (header.form == 0 && detail::may_pack(ring, cursor)) {
        detail::stamp_packet(detail::cell_of(ring, cursor), cursor, packet);
      } else {
        detail::spill_packet(ring, cursor, packet);
        detail::stamp_slot(ring, cursor, cursor, header);
      }
      after_stamp();
      return Status::Ok;
    });
    if (sent) cursor++, this->finish_message();
    return aim();
  }

  WARPRING_FN Status send_slots(const u8* from, Header header) {
    if (status != Status::Ok) return status;
    for (u64 first = cursor, done = 0; done < header.length; done += ring.slot_bytes, cursor++) {
      if (!this->run([&] { return take_credit(); })) return status;
      copy_into_slot<Group>(make_slot_view(ring, cursor), from + done, this->part(header.length, done));
      if (Group::rank() != 0) continue;
      detail::stamp_slot(ring, cursor, first, header);
      after_stamp();
    }
    return this->finish_message();
  }

  detail::Cell* next_cell;
};

template <class Group = Thread>
class Consumer : detail::Handle<Group> {
  using Base = detail::Handle<Group>;
  using Base::cursor, Base::messages, Base::ring, Base::status;

 public:
  WARPRING_FN explicit Consumer(const RingConfig& config) : Base(config) {}

  // Receives a message of exactly `length` bytes.
  template <class T>
  WARPRING_FN Status recv(T* to, u64 length) {
    detail::Packet packet;
    if (WARPRING_LIKELY(this->is_clear() && length <= 8 && detail::catch_packet(ring, cursor, u32(length), packet))) {
      detail::drain_packet(ring, cursor++);
      detail::unpack(packet, to);
      return this->finish_message();
    }
    Header header;
    return receive(to, length, length, header);
  }

  // Receives a message of up to `room` bytes, and describes it in `header`.
  template <class T>
  WARPRING_FN Status recv(T* to, u64 room, Header& header) {
    return receive(to, 0, room, header);
  }

 private:
  template <class T>
  WARPRING_FN Status receive(T* to, u64 least, u64 room, Header& header) {
    header = Header::bytes(0);
    if (status != Status::Ok) return status;
    Group::sync();
    if (!this->run([&] { return start(to, least, room, header); })) return status;
    header = {Group::share(header.length), Group::share(header.form), Group::share(header.tag)};
    // With a constant `room` of a packet or less, this branch goes and `to` can live in registers.
    if (room > PACKET_BYTES && header.length > PACKET_BYTES) {
      if (!recv_slots((u8*)to, header.length)) return status;
    } else {
      cursor++;
    }
    return this->finish_message();
  }

  // Waits for the first slot, checks its header, and finishes a message of a packet or less.
  template <class T>
  WARPRING_FN Status start(T* to, u64 least, u64 room, Header& header) {
    detail::Arrival arrival;
    if (const Status waited = detail::await_slot(ring, cursor, arrival); waited != Status::Ok) return waited;
    header = detail::header_of(ring, cursor, arrival);
    if (!arrival.is_packet && detail::cell_of(ring, cursor)->first != cursor) return Status::Corrupt;
    if (header.length < least || header.length > room) {
      return detail::fail(ring, Status::Mismatch, cursor, messages, [&](detail::Failure& failure) {
        failure.expected.header = Header::bytes(room);
        detail::copy_label(failure.found, header, make_slot_view(ring, cursor).shape);
      });
    }
    if (header.length > PACKET_BYTES) return Status::Ok;
    Status drained = Status::Ok;
    if (arrival.is_packet) {
      detail::drain_packet(ring, cursor);
    } else {
      arrival.packet = detail::pack(make_slot_view(ring, cursor).data, u32(header.length));
      drained = detail::drain_slot(ring, cursor);
    }
    arrival.packet.length = u32(least == room ? room : header.length);
    detail::unpack(arrival.packet, to);
    this->tell_peer();
    return drained;
  }

  WARPRING_FN bool recv_slots(u8* to, u64 length) {
    for (u64 first = cursor, done = 0; done < length; done += ring.slot_bytes, cursor++) {
      const auto next_slot = [&] {
        detail::Arrival arrival;
        const Status waited = detail::await_slot(ring, cursor, arrival);
        // A close inside a message is no orderly end.
        if (waited != Status::Ok) return waited == Status::Closed ? Status::PeerDied : waited;
        return arrival.is_packet || detail::cell_of(ring, cursor)->first != first ? Status::Corrupt : Status::Ok;
      };
      const auto drain = [&] {
        const Status drained = detail::drain_slot(ring, cursor);
        this->tell_peer();
        return drained;
      };
      if (done && !this->run(next_slot)) return false;
      copy_from_slot<Group>(make_slot_view(ring, cursor), to + done, this->part(length, done));
      if (!this->run(drain)) return false;
    }
    return true;
  }
};

}  // namespace warpring
#endif
