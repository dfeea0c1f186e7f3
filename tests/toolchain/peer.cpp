// The CUDA header as plain C++: one side of a ring whose other side is the Rust end.
#include <vector>

#include "warpring.cuh"

using namespace warpring;

// As `filled` in the tests.
static std::vector<u8> filled(u64 length, u64 seed) {
  std::vector<u8> data(length);
  for (u64 at = 0; at < length; at++) data[at] = u8(((seed << 32) + at / 8 + 1) * 0x9e3779b97f4a7c15 >> at % 8 * 8);
  return data;
}

// Message n has lengths[n], and every fifth is tagged with n. Both return the status that ended them.
extern "C" u32 send_all(RingConfig ring, const u64* lengths, u64 count) {
  Producer<> tx(ring);
  for (u64 n = 0; n < count; n++) {
    const Header plain = Header::bytes(lengths[n]);
    if (const Status status = tx.send(filled(lengths[n], n).data(), n % 5 ? plain : plain.with_tag(n));
        status != Status::Ok)
      return u32(status);
  }
  tx.close();
  return 0;
}

extern "C" u32 recv_all(RingConfig ring, const u64* lengths, u64 count) {
  Consumer<> rx(ring);
  for (u64 n = 0;; n++) {
    std::vector<u8> data(n < count ? lengths[n] + (n % 5 ? 0 : 9) : 8);
    Header header = Header::bytes(data.size());
    const Status status = n % 5 ? rx.recv(data.data(), data.size()) : rx.recv(data.data(), data.size(), header);
    if (status != Status::Ok) return n == count ? u32(status) : 100 + u32(status);
    data.resize(header.length);
    if (data != filled(lengths[n], n) || (n % 5 == 0 && (!header.has_tag() || header.tag != n))) return 99;
  }
}

// Forwards slot by slot with the low-level calls, until a wait fails.
extern "C" u32 relay_slots(RingConfig in, RingConfig out) {
  for (u64 position = load_cursor(in), first = position, sent = 0;; position++) {
    Header header;
    u64 bytes;
    if (const Status status = wait_for_slot(in, position, header, bytes); status != Status::Ok) return u32(status);
    if (const Status status = wait_for_credit(out, position); status != Status::Ok) return u32(status);
    copy_into_slot(make_slot_view(out, position), make_slot_view(in, position).data, bytes);
    publish_slot(out, position, header, first);
    if (release_slot(in, position) != Status::Ok) return 99;
    if ((sent += bytes) == header.length) first = position + 1, sent = 0;
  }
}
