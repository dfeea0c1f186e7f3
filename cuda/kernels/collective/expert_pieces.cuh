// A large dispatch or combine, and any of ranks that take turns, piece by piece.
#pragma once
#include "expert_rows.cuh"
#include "pipelined.cuh"

namespace warpring::detail {

// A thread has this many units in flight. src/group/plan/experts.rs keeps to it.
constexpr u32 STRIPS_OF_STRETCH = 4, STRETCH = STRIPS_OF_STRETCH * STRIP;

// Each warp takes whole stretches. Its threads look up one slot or one place each, and tell each other.
template <bool ALIGNED>
struct ExpertPiece {
  using Part = Stretch<STRIPS_OF_STRETCH, ALIGNED>;
  using Units = Held<STRIPS_OF_STRETCH>;
  const Round& round;
  const Exchange& exchange;
  const Experts& experts;
  const Table table = {experts, experts.table};

  // `work` gets a stretch of each of the first `rows` rows, its mask, and a way to find it in a rank's slot.
  template <class Work>
  WARPRING_FN void each_stretch(u32 rows, bool sends, Work work) const {
    const u32 rank = in_warp() < exchange.size ? in_warp() : exchange.rank;
    const u64 slot = u64(sends ? round.outbound(rank) : round.inbound(rank));
    WARPRING_NO_UNROLL
    for (u32 at = threadIdx.x / WARP * STRETCH; at < exchange.piece_bytes; at += Team::size() / WARP * STRETCH) {
      const Part part(experts, (round.at + at) / STRETCH);
      if (part.row >= rows) break;
      // This brings the row's places into L1 too.
      const u32 word = table.mask(part.row)[min(in_warp(), experts.record_len - 1)];
      work(
          part, [&] { return __shfl_sync(WHOLE_WARP, word, 0); },
          [&](u32 rank) { return (u8*)__shfl_sync(WHOLE_WARP, slot, rank) + (at + in_warp() * UNIT); });
    }
  }

  template <class Work>
  static WARPRING_FN void each_rank(u32 ranks, Work work) {
    WARPRING_NO_UNROLL
    for (; ranks; ranks &= ranks - 1) work(first_of(ranks));
  }

  // What has been read of `peers`' slots need not be written back to memory, or keep other lines out of L2.
  template <class Slot>
  WARPRING_FN void discard(u32 peers, Slot slot_of) const {
#if __CUDA_ARCH__ >= 800
    constexpr u32 LINE = 128;
    if (round.uses_outboxes || !(exchange.steps & DISCARDS)) return;
    __syncwarp();
    each_rank(peers, [&](u32 peer) {
      const u8* line = slot_of(peer) + in_warp() * (LINE - UNIT);
      if (in_warp() < STRETCH / LINE)
        asm volatile("discard.global.L2 [%0], 128;" ::"l"(__cvta_generic_to_global(line)) : "memory");
    });
#endif
  }

  WARPRING_FN u32 place_at(const Part& part, u32 source, u32 pick) const {
    return pick < experts.places_of_row ? table.places(source, part.row)[pick] : Table::NOWHERE;
  }

  // Gives `work` a place of the row for each thread, until it has had them all.
  template <class Work>
  WARPRING_FN void each_place(const Part& part, u32 source, Work work) const {
    WARPRING_NO_UNROLL
    for (u32 first = 0; first < experts.places_of_row; first += WARP) {
      const u32 place = place_at(part, source, first + in_warp());
      work(threads_with_places(experts, place), place);
    }
  }

  WARPRING_FN u32 place_of_weight(const Part& part, u32 source) const {
    return part.left > 0 ? place_at(part, source, experts.is_flat() ? 0 : part.pick()) : Table::NOWHERE;
  }
};

template <bool ALIGNED>
struct DispatchedPiece : ExpertPiece<ALIGNED> {
  using Piece = ExpertPiece<ALIGNED>;
  using Part = typename Piece::Part;
  using Units = typename Piece::Units;
  using Piece::round, Piece::exchange, Piece::experts, Piece::table;
  static constexpr bool is_combine = false;

  WARPRING_FN void place(const Part& part, u32 source, const Units& held) const {
    this->each_place(part, source,
                     [&](u32 threads, u32 place) { part.template scatter<OutOfRing>(threads, place, held); });
  }

  WARPRING_FN void place_weight(const Part& part, u32 source, uint4 unit) const {
    const u32 place = this->place_of_weight(part, source);
    if (place < experts.room) part.store_weight(exchange, experts, place, unit);
  }

  // This rank's own rows go to their places as the others are sent.
  WARPRING_FN void send() const {
    this->each_stretch(experts.rows, true, [&](const Part& part, auto mask, auto slot_of) {
      const auto slots = [&] {
        const u32 peers = mask() & exchange.all_peers;
        return peers && round.uses_outboxes ? 1 << exchange.rank : peers;
      };
      if (WARPRING_UNLIKELY(part.is_weights)) {
        uint4 unit = {};
        if (part.left > 0) unit = {__ldcg((const u32*)part.own), table.ids(exchange.rank, part.row)[part.pick()]};
        Piece::each_rank(slots(), [&](u32 rank) {
          if (uint4* to = (uint4*)slot_of(rank); part.left > 0) __stcg(to, unit);
        });
        return place_weight(part, exchange.rank, unit);
      }
      const Units held = part.template load<IntoRing>(part.own);
      Piece::each_rank(slots(), [&](u32 rank) { part.store(slot_of(rank), held); });
      place(part, exchange.rank, held);
    });
  }

  WARPRING_FN void receive() const {
    this->each_stretch(experts.most_rows.by, false, [&](const Part& part, auto mask, auto slot_of) {
      Piece::each_rank(mask() >> 8 & exchange.all_peers, [&](u32 source) {
        const u8* from = slot_of(source);
        if (WARPRING_LIKELY(!part.is_weights)) return place(part, source, part.load(from));
        if (part.left > 0) place_weight(part, source, __ldcg((const uint4*)from));
      });
      if (!part.is_weights) this->discard(mask() >> 8 & exchange.all_peers, slot_of);
    });
  }
};

template <bool ALIGNED>
struct CombinedPiece : ExpertPiece<ALIGNED> {
  using Piece = ExpertPiece<ALIGNED>;
  using Part = typename Piece::Part;
  using Units = typename Piece::Units;
  using Piece::round, Piece::exchange, Piece::experts, Piece::table;
  static constexpr bool is_combine = true;

  // A row's experts on this rank, in the order of its picks.
  WARPRING_FN Units sum_places(const Part& part, u32 source) const {
    const u32 place = this->place_at(part, source, in_warp()), threads = threads_with_places(experts, place);
    if (__popc(threads) == 1 && experts.places_of_row <= WARP)
      return part.template load_place<IntoRing>(first_of(threads), place);
    return for_row_type(exchange.dtype, [&](auto type) {
      Sum<decltype(type), STRIPS_OF_STRETCH> sum;
      this->each_place(part, source, [&](u32 threads, u32 place) {
        sum.template add<1>(threads, [&](u32 thread) { return part.template load_place<IntoRing>(thread, place); });
      });
      return sum.packed();
    });
  }

  WARPRING_FN u32 load_weight(const Part& part, u32 source) const {
    const u32 place = this->place_of_weight(part, source);
    return place < experts.room ? __ldcg(part.weight_at(experts, place)) : 0;
  }

  // In the expert-major layout, what this rank has for its own row waits in the output.
  WARPRING_FN void send() const {
    this->each_stretch(experts.most_rows.by, true, [&](const Part& part, auto mask, auto slot_of) {
      const bool sums_own = !experts.is_flat() && !part.is_weights && part.row < experts.rows;
      Piece::each_rank(mask() >> 8 & (exchange.all_peers | sums_own << exchange.rank), [&](u32 source) {
        if (WARPRING_UNLIKELY(part.is_weights)) {
          if (u32* to = (u32*)slot_of(source); part.left > 0) __stcg(to, load_weight(part, source));
          return;
        }
        const Units held = sum_places(part, source);
        part.store(source == exchange.rank ? part.own : slot_of(source), held);
      });
    });
  }

  WARPRING_FN void receive() const {
    this->each_stretch(experts.rows, false, [&](const Part& part, auto mask, auto slot_of) {
      if (WARPRING_UNLIKELY(part.is_weights)) {
        const u32 owner = part.left > 0 ? experts.local.into(table.ids(exchange.rank, part.row)[part.pick()]) : 0;
        const u32* from = (const u32*)slot_of(owner % WARP);
        if (part.left > 0)
          *(u32*)part.own = exchange.all_peers >> owner & 1 ? __ldcg(from) : load_weight(part, exchange.rank);
        return;
      }
      const u32 place = experts.is_flat() ? this->place_at(part, exchange.rank, 0) : 0;
      const u8* own = experts.is_flat() ? part.at_place(place) : part.own;
      const u32 ranks = mask() & (exchange.all_peers | (place < experts.room) << exchange.rank);
      part.template store<OutOfRing>(part.own, for_row_type(exchange.dtype, [&](auto type) {
                                       Sum<decltype(type), STRIPS_OF_STRETCH> sum;
                                       sum.template add<1>(ranks, [&](u32 rank) {
                                         return part.load(rank == exchange.rank ? own : slot_of(rank));
                                       });
                                       return sum.packed();
                                     }));
      this->discard(ranks & exchange.all_peers, slot_of);
    });
  }
};

// As `move_pieces`. A rank that spins leaves out the pieces beyond every rank's last row.
template <class Piece>
WARPRING_FN void switch_in_pieces(const Exchange& exchange, const Experts& experts) {
  follow_last_kernel(exchange.overlaps);
  if (exchange.steps & IN_TURNS) SendingTurn::open();
  const Lane lane(exchange);
  const u32 salt = experts.table[Table::SALT], total = experts.table[Table::TOTAL];
  const u64 used = max(u64(experts.table[Table::MOST_ROWS]) * experts.stretches.by * STRETCH, 1ull);
  const bool spins = exchange.steps & SEND && exchange.steps & RECEIVE;
  log_arrival(exchange);
  bool ok =
      Team::all(lane.is_sound() && (threadIdx.x != 0 || lane.has_sound_inputs() && has_room(exchange, experts, total)));
  if (!Piece::is_combine && ok && exchange.steps & RECEIVE && exchange.first_piece == 0)
    clear_unused({experts, experts.table}, total, exchange.lane() * Team::size() + threadIdx.x,
                 exchange.lanes * Team::size());
  u64 counts = lane.before.rounds;
  WARPRING_NO_UNROLL
  for (u64 piece = exchange.first_piece + exchange.lane(); ok && piece < exchange.end_piece; piece += exchange.lanes) {
    const Round round(exchange, piece, counts, !Piece::is_combine && exchange.outbox_stride);
    if (spins && round.at >= used) break;
    const bool has_peer = threadIdx.x < exchange.size && round.meets(threadIdx.x);
    if (exchange.steps & SEND) {
      if (exchange.steps & IN_TURNS) SendingTurn::take();
      Piece{{round, exchange, experts}}.send();
      Team::all(true);
      if (has_peer) stamp(round, threadIdx.x, salt);
      if (exchange.steps & IN_TURNS) SendingTurn::pass();
    }
    if (!(exchange.steps & RECEIVE)) return;
    ok = Team::all(!has_peer || await_stamp(round, threadIdx.x, salt));
    if (ok) Piece{{round, exchange, experts}}.receive();
    counts = round.counts;
  }
  if (!(exchange.steps & RECEIVE)) return;
  if (!ok) spoil_rows(experts, Piece::is_combine, Team::size());
  if (threadIdx.x == 0) lane.count_call(), lane.end({counts, lane.before.low_latency}, ok);
}

}  // namespace warpring::detail
