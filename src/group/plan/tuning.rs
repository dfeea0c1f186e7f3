//! The sizes at which one algorithm gives way to another, and how a grid shares an exchange out.

use super::topology::MOST_TEAMS;
use super::{Exchange, Kind, LOW_LATENCY_SLOT, MOST_LANES, Topology, Transport, Way};
use crate::cuda::Grid;
use crate::stream::Footprint;

/// What a thread moves at once.
pub(crate) const UNIT: usize = 16;
pub(crate) const WARP: usize = 32;
/// A norm's rows are cut into strips.
pub(crate) const STRIP: usize = WARP * UNIT;
pub(crate) const MOST_THREADS: usize = 512;
/// The launch bounds in cuda/kernels/group.cu say why.
pub(crate) const MOST_NORM_MOVERS: usize = 256;
/// What a warp has in flight in a pipeline.
const CHUNK: usize = 4 << 10;
/// A thread holds this much of a two-rank reduction in its registers while it waits.
const HELD_BYTES: usize = 4 * UNIT;
/// `benches/all_reduce.py` set it.
const TWO_SHOT_ON_CPUS_FROM: usize = 32 << 10;
const TWO_SHOT_THROUGH_HOST_FROM: usize = 64 << 10;
/// Of all the ranks' inputs together.
const TWO_SHOT_FROM: usize = 1 << 20;
/// Below this, the two rounds of a call in the ranks' own buffers cost more than the copies that they save.
const DIRECT_FROM: usize = 1 << 20;
/// What a rank may take from its peers in a norm's own kernel.
const MOST_WITH_NORM: usize = 1 << 20;
/// Fewer to a block only add blocks to launch.
const LEAST_UNITS: usize = 128;
/// For each pair and direction, of a call that the copy engines move.
pub(crate) const COPIED_SLOTS: usize = 4;
/// Of all of a rank's peers together.
const COPIED_ROUND: usize = 4 << 20;
/// Each copy costs some microseconds.
const LEAST_COPIED: usize = 256 << 10;
/// The first piece and the last keep only one direction of a link busy.
const COPIED_PIECES: usize = 16;

/// How a pipeline between GPUs shares its work out.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Shape {
    blocks: usize,
    teams: usize,
    most_piece: usize,
}

const fn shape(blocks: usize, teams: usize, kibibytes: usize) -> Shape {
    Shape { blocks, teams, most_piece: kibibytes << 10 }
}

/// From what fills a link of one's own, to what suits one that eight ranks share. Tuning chooses among them.
const SHAPES_THROUGH_HOST: &[Shape] = &[shape(8, 2, 64), shape(4, 4, 64), shape(2, 4, 32), shape(2, 4, 8)];
const SHAPES_BETWEEN_GPUS: &[Shape] = &[shape(32, 4, 64)];

/// One low-latency round, in which a piece is a unit for every mover of the grid. Only the blocks must be the same in
/// every rank.
#[derive(Debug, Clone, Copy)]
pub(crate) struct LowLatency {
    pub blocks: usize,
    /// The threads of a block that move data.
    pub movers: usize,
    /// It may be resident beside the grid before it.
    pub starts_early: bool,
    /// The next grid may be resident beside it.
    pub overlaps: bool,
}

impl LowLatency {
    /// It moves nothing, and shows that every rank has come.
    pub const ENTRY_BARRIER: Self = Self { blocks: 1, movers: WARP, starts_early: true, overlaps: false };

    /// One more warp keeps the stamps, and another the log.
    pub fn grid(&self) -> Grid {
        Grid { blocks: self.blocks as u32, teams: 1, threads: (self.movers + 2 * WARP) as u32 }
    }

    #[inline]
    pub fn footprint(&self) -> Footprint {
        Footprint {
            blocks: self.blocks as u32,
            starts_early: self.starts_early,
            overlaps: self.overlaps,
            is_brief: false,
        }
    }

    pub fn pieces(&self, len: usize) -> usize {
        len.div_ceil(self.blocks * self.movers * UNIT).max(1)
    }
}

/// Rounds with a fence, in which a piece is what one lane moves for one peer.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Pipeline {
    blocks: usize,
    teams: usize,
    threads: usize,
    pub piece_bytes: usize,
    pub uses_outboxes: bool,
    pub sends_in_turns: bool,
    /// Its grid is so wide that it may start only behind an entry barrier.
    follows_barrier: bool,
}

impl Pipeline {
    pub fn lanes(&self) -> usize {
        self.blocks * self.teams
    }

    /// It leaves out only lanes that get no piece, so each piece keeps its lane.
    pub fn grid(&self, pieces: usize) -> Grid {
        let blocks = self.blocks.min(pieces);
        let teams = self.teams.min(pieces.div_ceil(blocks));
        Grid { blocks: blocks as u32, teams: teams as u32, threads: self.threads as u32 }
    }

    pub fn holds_a_piece(&self) -> bool {
        self.piece_bytes <= self.threads * HELD_BYTES
    }
}

impl Topology {
    /// From this many bytes an all-reduce scatters and then gathers.
    pub fn two_shot_from(&self) -> usize {
        match (self.parks, self.outbox_slot_bytes > 0) {
            _ if !self.is_on_gpus => TWO_SHOT_ON_CPUS_FROM,
            // A second exchange pays only if it saves a window.
            (true, true) => usize::MAX,
            (true, false) => 2 * self.lanes * self.slot_bytes,
            _ if self.through_host => TWO_SHOT_THROUGH_HOST_FROM,
            _ => TWO_SHOT_FROM / self.size.next_power_of_two(),
        }
    }

    pub fn can_relay(&self) -> bool {
        self.size > 2 && self.is_tuned()
    }

    /// Whether the other ranks usually share a root's work on that many bytes, so that its own link carries them only once.
    pub fn relays(&self, len: usize) -> bool {
        self.can_relay() && len > self.low_latency_capacity()
    }

    /// Empty unless it is tuned.
    pub fn shapes(&self) -> &'static [Shape] {
        match self.through_host {
            _ if !self.is_tuned() || self.has_entry_barrier => &[],
            true => SHAPES_THROUGH_HOST,
            false => SHAPES_BETWEEN_GPUS,
        }
    }

    pub fn copied_slot_bytes(&self) -> usize {
        usize::from(self.can_copy) * COPIED_ROUND / self.size.next_power_of_two()
    }

    pub fn copied_piece_bytes(&self, exchange: &Exchange) -> usize {
        let share = exchange.longest.map_or(LEAST_COPIED * 2, |len| (len / COPIED_PIECES).next_power_of_two());
        share.max(LEAST_COPIED).min(self.copied_slot_bytes())
    }

    /// Whether a collective can work in the ranks' own buffers.
    pub fn can_use_pools(&self) -> bool {
        !(self.parks || self.through_host)
    }

    /// Whether a call looks for a way to work in the ranks' own buffers. `len` is its larger one.
    #[inline]
    pub fn tries_pools(&self, kind: Kind, len: usize, fits_low_latency: bool) -> bool {
        // Only an all-reduce of more than two ranks makes more copies in a low-latency round than there.
        let is_worth = !fits_low_latency || kind == Kind::AllReduce && self.size > 2;
        self.has_pools && self.size > 1 && len >= DIRECT_FROM && is_worth
    }

    /// For `len` bytes of this rank's part. Its blocks do not wait, so they need not all be resident.
    pub fn direct_grid(&self, len: usize, most_blocks: u32) -> Grid {
        let blocks = len.div_ceil(MOST_THREADS * UNIT).clamp(1, (2 * self.blocks).min(MOST_LANES));
        Grid { blocks: most_blocks.min(blocks as u32), teams: 1, threads: MOST_THREADS as u32 }
    }

    /// The longest part that a low-latency round can take.
    pub fn low_latency_capacity(&self) -> usize {
        self.low_latency_lanes * LOW_LATENCY_SLOT
    }

    /// `None` unless the slots can take `steps` parts of `longest` bytes.
    #[inline]
    pub fn low_latency(&self, longest: usize, steps: usize) -> Option<LowLatency> {
        let fits = self.low_latency_lanes > 0 && longest * steps <= self.low_latency_capacity();
        fits.then(|| self.low_latency_within(longest, MOST_THREADS))
    }

    /// `None` unless a norm's rows, padded to `len` bytes in all, go in the all-reduce's own kernel.
    pub fn low_latency_with_norm(&self, len: usize) -> Option<LowLatency> {
        let pays = self.size > 1 && (self.size - 1) * len <= MOST_WITH_NORM;
        self.low_latency(len, 1).filter(|_| pays).map(|_| self.low_latency_within(len, MOST_NORM_MOVERS))
    }

    /// For `len` bytes of a dispatch or a combine. Their kernels are long, and gain from fewer blocks, and from overlapping
    /// even at the cost of a second piece.
    pub fn low_latency_for_rows(&self, len: usize) -> Option<LowLatency> {
        let (strips, overlapping) = (len.div_ceil(STRIP), self.most_overlapping_blocks.max(1));
        let (full, few) = (strips.div_ceil(MOST_THREADS / WARP), if overlapping < 32 { 4 } else { 16 });
        let blocks = match full > 2 * overlapping {
            true => self.low_latency_lanes,
            false => strips.div_ceil(2).min(few).max(full).next_power_of_two().min(overlapping),
        };
        self.low_latency(len, 1).map(|_| {
            let (movers, overlaps) = (strips.div_ceil(blocks) * WARP, blocks <= self.most_overlapping_blocks);
            LowLatency { blocks, movers: movers.clamp(WARP, MOST_THREADS), starts_early: overlaps, overlaps }
        })
    }

    /// Where only the two ranks of a pair know its lengths, a part has a low-latency round if it is no longer than this.
    pub fn uneven_capacity(&self) -> usize {
        self.overlapping_blocks.max(1) * LOW_LATENCY_SLOT
    }

    /// `longest` is this rank's own. If a pipeline follows, this round is its entry barrier.
    pub fn uneven_low_latency(&self, longest: usize, is_entry_barrier: bool) -> LowLatency {
        let shape = self.spread(longest, self.uneven_capacity() / LOW_LATENCY_SLOT, MOST_THREADS);
        LowLatency { overlaps: shape.overlaps && !(is_entry_barrier && self.has_entry_barrier), ..shape }
    }

    /// It keeps to a grid that can overlap its neighbours, as long as that needs only one piece.
    #[inline]
    fn low_latency_within(&self, len: usize, most_movers: usize) -> LowLatency {
        let units = len.div_ceil(UNIT).next_power_of_two();
        let most_blocks = if units <= self.overlapping_blocks * most_movers {
            self.overlapping_blocks
        } else {
            self.low_latency_lanes
        };
        self.spread(len, (units / LEAST_UNITS).clamp(1, most_blocks), most_movers)
    }

    #[inline]
    fn spread(&self, len: usize, blocks: usize, most_movers: usize) -> LowLatency {
        let movers = (len.div_ceil(UNIT).next_power_of_two() / blocks).clamp(WARP, most_movers);
        // Under MPS, a block that finds no room holds up every rank's later launches.
        let overlaps = blocks <= self.overlapping_blocks;
        LowLatency { blocks, movers, starts_early: overlaps, overlaps }
    }

    /// Blocks, teams in each, and the most in a piece, where the ranks run together. All slots in use should stay in L2.
    fn spinning_pipeline(&self, exchange: &Exchange, uses_outboxes: bool) -> (usize, usize, usize) {
        let reduces = exchange.reduction.is_some();
        if self.size == 2 && reduces && exchange.root.is_none() && self.blocks == MOST_LANES {
            return (self.blocks, 1, MOST_THREADS * HELD_BYTES);
        }
        let (teams, most) = match (exchange.root.is_some(), uses_outboxes, reduces) {
            (true, true, true) => (MOST_TEAMS, 32 << 10),
            (true, ..) => (MOST_TEAMS, 64 << 10),
            (_, true, _) => (2, 32 << 10),
            (.., true) => (if self.size > 4 { MOST_TEAMS } else { 2 }, 16 << 10),
            _ => (2, (64 << 10) / self.size.next_power_of_two().max(4)),
        };
        let blocks = self.blocks.min(MOST_LANES / 2);
        let lanes = blocks * teams.min(self.lanes / blocks);
        // A root that moves as much as all the others spreads the same lanes over more blocks.
        let is_busy = exchange.root == Some(exchange.rank) && (reduces || !uses_outboxes);
        let blocks = if is_busy { self.root_blocks.clamp(blocks, lanes) } else { blocks };
        (blocks, lanes / blocks, most)
    }

    #[inline]
    pub fn pipeline(&self, exchange: &Exchange, way: Way) -> Pipeline {
        let uses_outboxes =
            way.transport == Transport::Pulled && self.outbox_slot_bytes > 0 && exchange.has_one_payload;
        let room = if uses_outboxes { self.outbox_slot_bytes } else { self.slot_bytes };
        let shape = self.shapes().get(usize::from(way.shape));
        let (blocks, teams, most) = match shape {
            Some(shape) => (shape.blocks.min(self.blocks), shape.teams, shape.most_piece),
            None if self.parks => (self.blocks, 1, room),
            None => self.spinning_pipeline(exchange, uses_outboxes),
        };
        // A block that waits counts as a whole SM, so it may as well use one.
        let most_threads = if shape.is_some() { 2 * MOST_THREADS } else { MOST_THREADS };
        let most = most.min(room);
        let share = exchange.longest.map_or(most, |len| len.div_ceil(blocks * teams).next_power_of_two());
        let piece_bytes = share.clamp(CHUNK.min(most), most);
        let threads = match teams {
            1 => (exchange.longest.unwrap_or(most).min(piece_bytes).div_ceil(UNIT).next_multiple_of(WARP))
                .clamp(WARP, most_threads),
            _ => most_threads / teams,
        };
        let sends_in_turns = teams > 1 && self.through_host;
        Pipeline {
            blocks,
            teams,
            threads,
            piece_bytes,
            uses_outboxes,
            sends_in_turns,
            follows_barrier: self.has_entry_barrier,
        }
    }

    /// For a dispatch or a combine. Where ranks spin on one GPU it keeps to the blocks that may wait long, and fills their SMs.
    /// So it needs no entry barrier.
    pub fn expert_pipeline(&self, exchange: &Exchange, way: Way) -> Pipeline {
        let usual = self.pipeline(exchange, way);
        if !self.has_entry_barrier {
            return usual;
        }
        let blocks = self.low_latency_lanes;
        let teams = MOST_TEAMS.min(self.lanes / blocks);
        // All slots in use should stay in L2.
        let most = if self.size == 2 { self.slot_bytes } else { 16 << 10 };
        let piece_bytes = exchange.longest_here().div_ceil(blocks * teams).next_power_of_two().clamp(CHUNK, most);
        Pipeline { blocks, teams, threads: 2 * MOST_THREADS / teams, piece_bytes, follows_barrier: false, ..usual }
    }

    /// Of a pipelined launch.
    #[inline]
    pub fn footprint_of(&self, pipeline: &Pipeline, pieces: usize) -> Footprint {
        let (blocks, is_brief) = (pipeline.grid(pieces).blocks, pipeline.follows_barrier);
        let overlaps = !self.parks && !self.has_entry_barrier;
        Footprint { blocks, starts_early: overlaps || is_brief, overlaps, is_brief }
    }
}

#[cfg(test)]
mod tests {
    use super::super::topology::tests::topology;
    use super::*;
    use crate::group::{Collective, Span};

    #[test]
    fn ranks_that_take_turns_on_one_gpu_meet_once_for_a_bucket_of_gradients() {
        let bucket = [Span { address: 256, len: 30 << 20 }];
        let call = Collective { kind: Kind::AllReduce, inputs: &bucket, outputs: &bucket, ..Collective::BARRIER };
        for size in 2..=8 {
            let topology = topology(&vec![1; size], 0, false);
            let (exchange, second) = call.exchanges(0, size, topology.two_shot_from()).unwrap();
            let pipeline = topology.pipeline(&exchange, topology.bulk_way(Kind::AllReduce, 30 << 20, true));
            assert!(second.is_none() && exchange.pieces(pipeline.piece_bytes) <= pipeline.lanes(), "{size} ranks");
        }
    }

    #[test]
    fn any_two_grids_that_may_be_resident_together_leave_room_for_a_late_rank() {
        for size in 2..=8 {
            let topology = topology(&vec![1; size], 1, false);
            let routes = |len| {
                [
                    topology.low_latency(len, 1),
                    topology.low_latency_with_norm(len),
                    Some(topology.uneven_low_latency(len, false)),
                ]
            };
            let grids: Vec<_> = (0..23).flat_map(|bits| routes(1 << bits)).flatten().collect();
            let most =
                |may: fn(&LowLatency) -> bool| grids.iter().filter(|grid| may(grid)).map(|grid| grid.blocks).max();
            let resident = most(|grid| grid.overlaps).unwrap() + most(|grid| grid.starts_early).unwrap();
            assert!((size - 1) * resident <= 116, "{size} ranks of {resident} blocks");
        }
    }

    #[test]
    fn low_latency_rounds_stay_within_their_lanes_and_slots() {
        let lengths = (0..23).flat_map(|bits| [(1 << bits) - 1, 1 << bits, (1 << bits) + 1, 3 << bits]);
        for (size, len) in (1..=8).flat_map(|size| lengths.clone().map(move |len| (size, len))) {
            for (gpus, steps) in [(vec![1; size], 1), (vec![1; size], 2), ((0..size as u8).collect(), 2)] {
                let topology = topology(&gpus, 1, false);
                let Some(shape) = topology.low_latency(len, steps) else {
                    assert!(len * steps > 512 << 10);
                    continue;
                };
                assert!(shape.blocks <= topology.low_latency_lanes && shape.movers.is_multiple_of(WARP));
                assert!(steps * shape.pieces(len) * shape.movers * UNIT <= LOW_LATENCY_SLOT, "{len} bytes: {shape:?}");
            }
        }
    }
}
