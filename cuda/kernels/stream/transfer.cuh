// A grid copies a range of one message into or out of the ring. The range is cut into pieces, none
// of which crosses a slot, and team t takes pieces t, t + teams, and so on.
#pragma once
#include "../common/launch.cuh"
#include "../common/team.cuh"

namespace warpring::detail {

// Mirrors src/ends/stream/plan.rs.
struct Transfer {
  u64 begin, end;  // the bytes of the message that this launch moves
  u64 first_slot;  // the slot that holds `begin`, counted from the message's first
  u64 advance;     // the message's slots if this launch ends it, else zero
  u64 resume;      // the slot at which the next launch starts
  const u64* failures;
  u32 first_piece, pieces, pieces_per_slot, piece_bytes;
  u32 parked, overlaps;
  Label label;
};

struct Piece {
  u64 slot;    // counted from the message's first
  u64 at;      // offset in the message
  u32 offset;  // in the slot
  u32 bytes;
  u32 slot_fill;  // bytes of the message in this slot
};

// One buffer. A null address drops the message.
struct OneSpan {
  static constexpr bool is_lean = false;
  u8* address;

  WARPRING_FN u8* start_of(const Piece& piece) const { return address + piece.at; }
  // How much of the piece may go as whole vectors.
  WARPRING_FN u32 aligned_bytes(const Piece& piece) const {
    return address && ((u64)start_of(piece) | piece.offset) % 16 == 0 ? piece.bytes : 0;
  }

  template <class Direction>
  WARPRING_FN void move(u8* slot, u64 at, u32 bytes) const {
    if (address && bytes) Direction::copy(slot, address + at, bytes);
  }
};

// The usual short message: one launch that does not park, a team for each piece, a batch that covers
// the piece, and all of it aligned to 16 bytes. It takes a third of the instructions.
struct LeanSpan : OneSpan {
  static constexpr bool is_lean = true;

  WARPRING_FN u32 aligned_bytes(const Piece& piece) const { return piece.bytes; }
  template <class Direction>
  WARPRING_FN void move(u8*, u64, u32) const {}
};

struct Span {
  u64 address;  // zero for a gap; up to the size of `ManySpans::carried`, one more than an offset there
  u64 end;      // the offset in the message just past this span
};

// Mirrors src/ends/stream/spans.rs.
struct ManySpans {
  static constexpr bool is_lean = false;
  u64 begin, count;
  const Span* table;  // for more spans than `listed` holds
  Span listed[160];
  u8 carried[1024];  // a send's small host parts, which so need no copy of their own

  WARPRING_FN u8* start_of(const Piece&) const { return nullptr; }
  WARPRING_FN u32 aligned_bytes(const Piece&) const { return 0; }

  template <class Direction>
  WARPRING_FN void move(u8* slot, u64 at, u32 bytes) const {
    const Span* spans = table ? table : listed;
    u32 index = 0;
    for (u32 past = count - 1; index < past;) {
      const u32 middle = (index + past) / 2;
      if (spans[middle].end <= at)
        index = middle + 1;
      else
        past = middle;
    }
    for (; bytes; index++) {
      const u64 start = index ? spans[index - 1].end : begin;
      const u32 part = min(u64(bytes), spans[index].end - at);
      const u64 address = spans[index].address;
      if (address > sizeof carried) {
        Direction::copy(slot, (u8*)address + (at - start), part);
      } else if (Direction::is_send && address) {
        WARPRING_NO_UNROLL
        for (u32 k = Team::rank(); k < part; k += Team::size()) slot[k] = carried[address - 1 + (at - start) + k];
      }
      slot += part, at += part, bytes -= part;
    }
  }
};

static_assert(sizeof(Transfer) == 224 && sizeof(LeanSpan) == 8 && sizeof(ManySpans) == 3608, "layout");

template <class Spans>
WARPRING_FN Piece piece_of(const RingConfig& ring, const Transfer& transfer, u32 index) {
  if constexpr (Spans::is_lean) {
    // Here a slot holds a power of two of whole pieces, and the message is under 4 GiB.
    const u32 length = transfer.label.header.length, at = index * transfer.piece_bytes;
    const u32 slot = index >> (31 - __clz(transfer.pieces_per_slot)), slot_start = slot * u32(ring.slot_bytes);
    return {slot, at, at - slot_start, min(transfer.piece_bytes, length - at),
            min(u32(ring.slot_bytes), length - slot_start)};
  } else {
    index += transfer.first_piece;
    const u32 slots = transfer.pieces_per_slot == 1 ? index : index / transfer.pieces_per_slot;
    const u64 slot = transfer.first_slot + slots, slot_start = slot * ring.slot_bytes;
    const u64 slot_end = min(slot_start + ring.slot_bytes, transfer.label.header.length);
    const u64 start = slot_start + u64(index - slots * transfer.pieces_per_slot) * transfer.piece_bytes;
    const u64 at = max(start, transfer.begin), end = min(min(start + transfer.piece_bytes, slot_end), transfer.end);
    return {slot, at, u32(at - slot_start), u32(end - at), u32(slot_end - slot_start)};
  }
}

// True for the piece that finishes its slot. That team has then seen every other piece's accesses.
WARPRING_FN bool completes_slot(const RingConfig& ring, u64 position, const Piece& piece) {
  if (piece.bytes == piece.slot_fill) return true;
  u64 *moved = (u64*)(ring.state + 1) + slot_of(ring, position), before;
  asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], %2;"
               : "=l"(before)
               : "l"(__cvta_generic_to_global(moved)), "l"(u64(piece.bytes))
               : "memory");
  if (before + piece.bytes != piece.slot_fill) return false;
  store_relaxed(moved, 0);
  return true;
}

// Another team can fail while this one starts, so threads may disagree on `failed`.
WARPRING_FN EndState load_state(const RingConfig& ring) {
  const ulonglong2 low = __ldcg((const ulonglong2*)ring.state), high = __ldcg((const ulonglong2*)ring.state + 1);
  return {low.x, low.y, high.x, high.y};
}

template <class Wait>
WARPRING_FN bool team_waits(const RingConfig& ring, const EndState& state, u64 position, Wait wait) {
  bool ok = !state.failed;
  if (ok && Team::rank() == 0) ok = fail(ring, wait(), position, state.messages) == Status::Ok;
  return Team::all(ok);
}

WARPRING_FN u32 last_team(const Transfer& transfer) { return min(Team::count(), transfer.pieces) - 1; }

// Every thread calls it once its team has used the end's state. The last team to do so moves the
// cursor, and the result is true in that team's bookkeeping warp.
WARPRING_FN bool advance(const RingConfig& ring, const Transfer& transfer, const EndState& before) {
  if (!Team::is_bookkeeper()) return false;
  const u32 others = last_team(transfer);
  if (others && !Warp::share(Team::rank() == 32 && atomicInc((u32*)&ring.state->arrivals, others) == others))
    return false;
  if (Team::rank() == 32) {
    ring.state->cursor = before.cursor + transfer.advance;
    ring.state->messages = before.messages + (transfer.advance != 0);
  }
  return true;
}

// One team finds out whether the peer has gone quiet; that read would queue up if all made it. The
// peer of an end that parks is not likely to.
WARPRING_FN void ring_last(const RingConfig& ring, const Transfer& transfer) {
  if (Team::index() == 0 && !transfer.parked)
    notify(ring);
  else
    ring_doorbell(ring);
}

// The one thread of a launch that minds the doorbell. Its team has the fewest pieces.
template <class Spans>
WARPRING_FN bool owns_doorbell(const Transfer& transfer) {
  return !Spans::is_lean && transfer.parked && Team::index() == last_team(transfer) && Team::rank() == 32;
}

}  // namespace warpring::detail
