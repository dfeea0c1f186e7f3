//! Which way an exchange goes, and how its grid shares it out. The two ranks of a pair must choose alike, so a choice
//! rests only on the schedule and on what their calls prove equal.

use super::schedule::{PACKET_SLOT, Schedule, tune};
use crate::cuda::Grid;
use crate::group::exchange::Exchange;

/// What a thread moves at once.
pub(super) const UNIT: usize = 16;
pub(super) const WARP: usize = 32;
const MOST_THREADS: usize = 512;
/// What a warp has in flight, in bulk.
const CHUNK: usize = 4 << 10;
/// A thread holds this much of a two-rank reduction in its registers while it waits.
const HELD_BYTES: usize = 4 * UNIT;
const HALVE_THROUGH_HOST_FROM: usize = 256 << 10;

/// One round of packets, in which a piece is a unit for every thread of the grid.
#[derive(Debug, Clone, Copy)]
pub(super) struct Packets {
    pub blocks: usize,
    pub threads: usize,
    pub overlaps: bool,
}

impl Packets {
    /// It moves nothing, and shows that every rank has come.
    pub const GATE: Self = Self { blocks: 1, threads: WARP, overlaps: false };

    pub fn grid(&self) -> Grid {
        Grid { blocks: self.blocks as u32, teams: 1, threads: self.threads as u32 }
    }

    pub fn pieces(&self, len: usize) -> usize {
        len.div_ceil(self.blocks * self.threads * UNIT).max(1)
    }

    /// The longest part that fits.
    pub fn capacity(&self) -> usize {
        self.blocks * PACKET_SLOT
    }
}

/// Rounds with a fence, in which a piece is what one lane moves for one peer.
#[derive(Debug, Clone, Copy)]
pub(super) struct Bulk {
    blocks: usize,
    teams: usize,
    threads: usize,
    pub piece_bytes: usize,
    pub uses_outboxes: bool,
    pub overlaps: bool,
}

impl Bulk {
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

impl Schedule {
    /// From this many bytes an all-reduce scatters and then gathers.
    pub fn halve_from(&self) -> usize {
        match (self.parks, self.outbox_slot_bytes > 0) {
            // A second exchange pays only if it saves a window.
            (true, true) => usize::MAX,
            (true, false) => 2 * self.lanes * self.slot_bytes,
            _ if self.through_host => HALVE_THROUGH_HOST_FROM,
            _ => tune(0, 512 << 10) / self.size,
        }
    }

    /// Whether a broadcast is worth passing on from rank to rank, so that it leaves the root only once.
    pub fn relays(&self, len: usize) -> bool {
        let least = if self.packet_lanes > 0 { self.packet_lanes * PACKET_SLOT + 1 } else { self.halve_from() };
        self.size > 2 && self.outbox_slot_bytes == 0 && len >= least
    }

    /// `None` unless a slot can take `steps` parts of `longest` bytes.
    #[inline]
    pub fn packets(&self, longest: usize, steps: usize) -> Option<Packets> {
        if self.packet_lanes == 0 || longest * steps > tune(1, self.packet_lanes * PACKET_SLOT).min(self.packet_lanes * PACKET_SLOT) {
            return None;
        }
        let units = longest.div_ceil(UNIT).next_power_of_two();
        let overlapping = tune(2, self.overlapping_blocks).min(self.packet_lanes);
        let overlaps = units <= overlapping * tune(3, 512) && longest * steps <= overlapping * PACKET_SLOT;
        let most_blocks = if overlaps { overlapping } else { self.packet_lanes };
        let blocks = (units / tune(4, 128)).clamp(1, most_blocks);
        Some(Packets { blocks, threads: (units / blocks).clamp(WARP, tune(5, MOST_THREADS)), overlaps })
    }

    /// For a call in which only the two ranks of a pair know its lengths.
    pub fn packets_of_any_length(&self) -> Option<Packets> {
        let blocks = tune(6, self.overlapping_blocks.max(1)).min(self.packet_lanes);
        (blocks > 0).then_some(Packets { blocks, threads: tune(7, 256), overlaps: blocks <= self.overlapping_blocks })
    }

    /// Whether a norm's rows, padded to `len` bytes in all, go in the all-reduce's own kernel.
    pub fn packets_with_norm(&self, len: usize) -> Option<Packets> {
        self.packets(len, 1).filter(|_| (self.size - 1) * len <= tune(8, 2 << 20))
    }

    #[inline]
    pub fn bulk(&self, exchange: &Exchange) -> Bulk {
        let uses_outboxes = self.outbox_slot_bytes > 0 && exchange.sends_all_the_same && tune(9, 1) == 1;
        let mut most = if uses_outboxes { self.outbox_slot_bytes } else { self.slot_bytes };
        let (mut blocks, mut teams) = (self.blocks, 1);
        if self.packet_lanes > 0 {
            blocks = tune(10, blocks);
            teams = tune(11, self.size.next_power_of_two() / 2).clamp(1, self.lanes / blocks);
            // All the slots in use should stay in L2.
            most = most.min(tune(12, (64 << 10) / self.size.next_power_of_two()));
        }
        let share = exchange.longest.map_or(most, |len| len.div_ceil(blocks * teams).next_power_of_two());
        let piece_bytes = share.clamp(CHUNK.min(most), most);
        let threads = match teams {
            1 => (exchange.longest.unwrap_or(most).min(piece_bytes).div_ceil(UNIT).next_multiple_of(WARP))
                .clamp(WARP, MOST_THREADS),
            _ => MOST_THREADS / teams,
        };
        let overlaps = !self.parks && (self.packet_lanes == 0 || !self.has_gate);
        Bulk { blocks, teams, threads, piece_bytes, uses_outboxes, overlaps }
    }
}

#[cfg(test)]
mod tests {
    use super::super::schedule::tests::schedule;
    use super::*;
    use crate::group::{Collective, Kind, Span};

    #[test]
    fn ranks_that_take_turns_on_one_gpu_meet_once_for_a_bucket_of_gradients() {
        let bucket = [Span { address: 256, len: 30 << 20 }];
        let call = Collective { kind: Kind::AllReduce, inputs: &bucket, outputs: &bucket, ..Collective::BARRIER };
        for size in 2..=8 {
            let schedule = schedule(&vec![1; size], 0, false);
            let (exchange, second) = call.plan(0, size, schedule.halve_from()).unwrap();
            let bulk = schedule.bulk(&exchange);
            assert!(second.is_none() && exchange.pieces(bulk.piece_bytes) <= bulk.lanes(), "{size} ranks");
        }
    }

    #[test]
    fn packets_stay_within_their_lanes_and_slots() {
        let lengths = (0..23).flat_map(|bits| [(1 << bits) - 1, 1 << bits, (1 << bits) + 1, 3 << bits]);
        for (size, len) in (1..=8).flat_map(|size| lengths.clone().map(move |len| (size, len))) {
            for (gpus, steps) in [(vec![1; size], 1), (vec![1; size], 2), ((0..size as u8).collect(), 2)] {
                let schedule = schedule(&gpus, 1, false);
                let Some(packets) = schedule.packets(len, steps) else {
                    assert!(len * steps > 512 << 10);
                    continue;
                };
                assert!(packets.blocks <= schedule.packet_lanes && packets.threads.is_multiple_of(WARP));
                assert!(steps * packets.pieces(len) * packets.threads * UNIT <= PACKET_SLOT, "{len} bytes: {packets:?}");
            }
        }
    }
}
