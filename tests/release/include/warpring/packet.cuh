// A small message with no fence: every word carries its own stamp. As src/protocol/packet.rs.
#ifndef WARPRING_PACKET_CUH
#define WARPRING_PACKET_CUH

namespace warpring {
namespace detail {

struct Packet {
  u32 data[PACKET_BYTES / 4];
  u32 length;
};

template <class T>
constexpr bool IS_WORD = sizeof(T) == 8;
template <>
inline constexpr bool IS_WORD<void> = false;

template <class To, class From>
WARPRING_FN To bits_as(From from) {
  union Both {
    From from;
    To to;
  };
  return Both{from}.to;
}

// A packet stays in registers: these loops unroll, and one 8-byte value is one move.
template <class T>
WARPRING_FN Packet pack(const T* from, u32 length) {
  Packet packet = {{}, length};
  if constexpr (IS_WORD<T>) {
    if (length == 8) {
      const u64 word = bits_as<u64>(*from);
      return {{u32(word), u32(word >> 32), 0, 0}, length};
    }
  }
  WARPRING_UNROLL
  for (u32 at = 0; at < PACKET_BYTES; at++)
    if (at < length) packet.data[at / 4] |= u32(((const u8*)from)[at]) << at % 4 * 8;
  return packet;
}

template <class T>
WARPRING_FN void unpack(const Packet& packet, T* to) {
  if constexpr (IS_WORD<T>) {
    if (packet.length == 8) return (void)(*to = bits_as<T>(u64(packet.data[1]) << 32 | packet.data[0]));
  }
  WARPRING_UNROLL
  for (u32 at = 0; at < PACKET_BYTES; at++)
    if (at < packet.length) ((u8*)to)[at] = u8(packet.data[at / 4] >> at % 4 * 8);
}

WARPRING_FN u64 packet_word(u64 position, u32 data) { return (position + 1) << 32 | data; }

// The high half of a packet's sequence word.
WARPRING_FN u32 packet_mark(u64 position, u32 length) {
  return u32(IS_PACKET >> 32) | length << 24 | (u32(position + 1) & SHORT_STAMP_MASK);
}

// The last lap of each period rewrites every packet word, so none lives to see its stamp come round.
WARPRING_FN bool is_scrub_lap(const RingConfig& ring, u64 position) {
  return (position + ring.capacity) % SCRUB_PERIOD < ring.capacity;
}

// A joiner needs whole stamps, so a broadcast ring carries no packets.
WARPRING_FN bool may_pack(const RingConfig& ring, u64 position) {
  return !(ring.flags & BROADCAST) && !is_scrub_lap(ring, position);
}

// No ordering: each word proves its own age.
WARPRING_FN void stamp_packet(Cell* cell, u64 position, const Packet& packet) {
  if (packet.length > 8)
    store_pair_relaxed(cell->packet + 1, packet_word(position, packet.data[2]), packet_word(position, packet.data[3]));
  const u64 head = u64(packet_mark(position, packet.length)) << 32 | packet.data[0];
  store_pair_relaxed(&cell->sequence, head, packet_word(position, packet.data[1]));
}

// A short wait for a packet of exactly `length` bytes, at most 8. A lone thread pays some 5 cycles an
// instruction and 30 a branch, so this loop does nothing else; `await_slot` deals with all the rest.
WARPRING_FN bool catch_packet(const RingConfig& ring, u64 position, u32 length, Packet& packet) {
  const u64* words = &cell_of(ring, position)->sequence;
  const u32 stamp = u32(position + 1), mark = packet_mark(position, length);
  WARPRING_NO_UNROLL
  for (u32 polls = POLLS_PER_CLOCK;;) {
    const Pair head = load_pair_relaxed(words);
    if (WARPRING_LIKELY((u32(head.first >> 32) == mark) & (u32(head.second >> 32) == stamp))) {
      packet = {{u32(head.first), u32(head.second), 0, 0}, length};
      return true;
    }
    if ((u32(head.first) == stamp) | (--polls == 0)) return false;
  }
}

}  // namespace detail
}  // namespace warpring
#endif
