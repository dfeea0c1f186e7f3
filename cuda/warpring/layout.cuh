// The ABI: what both processes and both languages agree on. src/layout asserts the same offsets.
#ifndef WARPRING_LAYOUT_CUH
#define WARPRING_LAYOUT_CUH

namespace warpring {

constexpr u32 LAYOUT_VERSION = 1;
constexpr u32 MAX_DIMS = 16;
// An untyped, untagged message up to this long travels without a fence.
constexpr u32 PACKET_BYTES = 16;

// Any value but Ok is final for its end, and the host sees it in `check`.
enum class Status : u32 {
  Ok,
  Closed,          // the peer closed, and everything it published has been received
  PeerDied,        // the peer died, or gave up in the middle of its work
  TimedOut,        // one wait outlasted the end's timeout
  Aborted,         // this end was dropped on the host
  Mismatch,        // the message is not what the receiver expects
  Corrupt,         // shared memory holds something the protocol never writes
  LayoutMismatch,  // this header and the library have different layout versions
};

enum class DType : u8 {
  None,
  F64,
  F32,
  F16,
  BF16,
  F8E4M3,
  F8E5M2,
  I8,
  I16,
  I32,
  I64,
  U8,
  U16,
  U32,
  U64,
  Bool,
  C64,
  C128
};

// What a message says about itself. Its shape, if it has one, is in `SlotView::shape`.
struct Header {
  u64 length;
  u64 form;  // bits 0-7: dtype; 8-15: number of dimensions plus one, or zero; 16: tagged; 24-31: Python's kind
  u64 tag;

  static WARPRING_FN Header bytes(u64 length) { return {length, 0, 0}; }
  WARPRING_FN Header with_tag(u64 value) const { return {length, form | 1u << 16, value}; }
  WARPRING_FN Header with_dtype(DType type) const { return {length, (form & ~0xffull) | u8(type), tag}; }
  WARPRING_FN bool has_tag() const { return form >> 16 & 1; }
  WARPRING_FN DType dtype() const { return DType(u8(form)); }
  WARPRING_FN bool has_shape() const { return u8(form >> 8) != 0; }
  WARPRING_FN u32 dims() const { return has_shape() ? u8(form >> 8) - 1u : 0u; }
};

namespace detail {

struct Label {
  Header header;
  u64 shape[MAX_DIMS];
};

// One for each slot. The producer alone writes it.
struct Cell {
  u64 sequence;
  u64 packet[3];
  u64 first;  // the position at which this slot's message starts
  Label label;
  u64 spare[8];
};

// A sequence word is `position + 1` under these flags, or a packet's first word.
constexpr u64 STAMP_MASK = (1ull << 56) - 1;
constexpr u64 IS_PACKET = 1ull << 63;
constexpr u64 CONTINUES = 1ull << 62;
constexpr u64 SPOILED = 1ull << 61;
constexpr u32 SHORT_STAMP_MASK = (1u << 24) - 1;
constexpr u64 SCRUB_PERIOD = 1ull << 31;

constexpr u64 STATE_CLOSED = 1, STATE_GAVE_UP = 2;
// A parked stream goes on when its doorbell is at least the number of slots it needs.
constexpr u64 RUNG = 1ull << 32;
constexpr u64 UNKNOWN = ~0ull;

struct Failure {
  u64 status;  // stored last
  u64 position;
  u64 message;
  u64 timeout_ns;
  Label expected, found;
};

struct HoldWords {
  u64 told, caught_up, held;
};

// One end's part of the host page. src/layout/page.rs says who writes each word.
struct EndPage {
  u64 asleep, doorbell, spare0[14];
  u64 state, peer_gone, abort, overdue, quiet, joined, identity[10];
  u64 waiting, park, held;
  HoldWords hold;
  u64 blind_until, fails_harmlessly, spare1[8];
  Failure failure;
  u64 spare2[6];
};

constexpr u32 SEAT_COPIES = 64;

struct Page {
  u64 description[16];
  u64 seats[SEAT_COPIES][16];  // the same word in many lines, since reads of one line queue up
  EndPage ends[65];            // the producer, then one for each seat
};

// Private to one end, in its own GPU's memory.
struct alignas(16) EndState {
  u64 cursor;
  u64 credit;  // may lag the consumers, which only makes the ring look fuller than it is
  u64 messages;
  u64 failed;
  u64 peer_quiet;
  u64 arrivals;
  u64 passes;
  u64 checked;  // when the host page was last read
  u64 holder;
  u64 failures_seen;
  u64 spare[6];
};

constexpr u32 BROADCAST = 1, PEER_QUIET = 2;

}  // namespace detail

// One end of a ring. Get it from the host and pass it to a kernel by value.
struct RingConfig {
  u32 layout_version;
  u32 capacity;  // slots, a power of two
  u64 slot_bytes;
  u64 slot_stride;
  u64* sequence;  // one word every 256 bytes
  u64* gating;    // a row of words for each seat
  u8* data;
  // The rest is the library's.
  detail::EndState* state;
  detail::Page* page;
  u64 timeout_ns;
  u32 end;
  u32 flags;
};

// Where one position's slot lies.
struct SlotView {
  u64* sequence;
  u64* gating;  // a consumer's own word; for a producer, the first seat's
  u64* shape;
  u8* data;  // aligned to 256 bytes
};

namespace detail {

WARPRING_FN u32 slot_of(const RingConfig& ring, u64 position) { return u32(position) & (ring.capacity - 1); }
WARPRING_FN Cell* cell_of(const RingConfig& ring, u64 position) {
  return (Cell*)ring.sequence + slot_of(ring, position);
}
WARPRING_FN EndPage* own_page(const RingConfig& ring) { return ring.page->ends + ring.end; }
WARPRING_FN u64* seats_word(const RingConfig& ring, u64 any) { return ring.page->seats[any % SEAT_COPIES]; }

// Rows are padded so that two consumers never share a cache line.
WARPRING_FN u64* gating_of(const RingConfig& ring, u32 seat, u64 position) {
  return ring.gating + seat * (ring.capacity < 16 ? 16 : ring.capacity) + slot_of(ring, position);
}

}  // namespace detail

WARPRING_FN SlotView make_slot_view(const RingConfig& ring, u64 position) {
  detail::Cell* cell = detail::cell_of(ring, position);
  return {&cell->sequence, detail::gating_of(ring, ring.end ? ring.end - 1 : 0, position), cell->label.shape,
          ring.data + detail::slot_of(ring, position) * ring.slot_stride};
}

static_assert(sizeof(RingConfig) == 80 && sizeof(detail::Label) == 152, "layout");
static_assert(sizeof(detail::Cell) == 256 && sizeof(detail::EndPage) == 768 && sizeof(detail::EndState) == 128,
              "layout");
#ifndef __CUDACC_RTC__  // NVRTC has no offsetof
#define WARPRING_AT(type, field, offset) static_assert(__builtin_offsetof(type, field) == offset, "layout")
WARPRING_AT(RingConfig, sequence, 24);
WARPRING_AT(RingConfig, state, 48);
WARPRING_AT(RingConfig, timeout_ns, 64);
WARPRING_AT(detail::Cell, first, 32);
WARPRING_AT(detail::Cell, label, 40);
WARPRING_AT(detail::EndPage, doorbell, 8);
WARPRING_AT(detail::EndPage, state, 128);
WARPRING_AT(detail::EndPage, quiet, 160);
WARPRING_AT(detail::EndPage, waiting, 256);
WARPRING_AT(detail::EndPage, hold, 280);
WARPRING_AT(detail::EndPage, fails_harmlessly, 312);
WARPRING_AT(detail::EndPage, failure, 384);
WARPRING_AT(detail::Page, seats, 128);
WARPRING_AT(detail::Page, ends, 8320);
#undef WARPRING_AT
#endif

}  // namespace warpring
#endif
