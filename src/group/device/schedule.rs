//! How GPU ranks share out an exchange. Every rank works it out from the same facts, so all agree.

use bytemuck::{Pod, Zeroable};

use crate::cuda::topology::sharing;
use crate::group::exchange::Exchange;
use crate::layout::Identity;

/// A lane is one block of each rank, with two slots for each peer to itself.
pub(super) const MOST_LANES: usize = 128;
const MOST_THREADS: usize = 512;
const SMALLEST_PIECE: usize = 4 << 10;
/// What a block holds in its registers while it waits. The `all-reduce` benchmark set these.
const SPINNING_PIECE: usize = 32 << 10;
/// A piece for every lane is a window, and each window needs every rank to be scheduled. The peers share this
/// much of an inbox's lane, and it is all of an outbox's.
pub(super) const PARKED_PIECE: usize = 256 << 10;
const LANES_BETWEEN_GPUS: usize = 32;
const LANES_THROUGH_HOST: usize = 16;
const HALVE_FROM: usize = 256 << 10;

/// What a rank tells the others.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Facts {
    pub identity: Identity,
    pub multiprocessors: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Schedule {
    pub parks: bool,
    /// The inboxes are in host memory.
    pub through_host: bool,
    pub reason: &'static str,
    pub lanes: usize,
    /// This many may spin while a rank on the same GPU still has other kernels to run.
    few_lanes: usize,
    pub slot_bytes: usize,
    /// More than two ranks take turns on one GPU, where a peer's memory is as near as one's own.
    pub has_outboxes: bool,
}

pub(super) struct Shape {
    pub lanes: usize,
    pub piece_bytes: usize,
    pub threads: usize,
    /// The grid fills the GPU, so one block must first see that every rank has come.
    pub is_large: bool,
    pub uses_outboxes: bool,
}

fn power_of_two_within(most: usize) -> usize {
    1 << most.clamp(1, MOST_LANES).ilog2()
}

impl Schedule {
    pub fn new(ranks: &[Facts], through_host: bool) -> Self {
        let others = |rank: usize| ranks.iter().enumerate().filter(move |&(other, _)| other != rank);
        let pairs = (0..ranks.len()).flat_map(|rank| others(rank).map(move |(_, other)| (&ranks[rank], other)));
        let worst =
            pairs.map(|(one, other)| sharing(&one.identity, Some(&other.identity))).max_by_key(|pair| pair.time_sliced);
        let parks = worst.is_some_and(|pair| pair.time_sliced);
        let beside =
            |rank: usize| others(rank).filter(|(_, other)| other.identity.gpu == ranks[rank].identity.gpu).count();
        let neighbours = (0..ranks.len()).map(beside).max().unwrap_or(0);
        let multiprocessors = ranks.iter().map(|rank| rank.multiprocessors as usize).min().unwrap_or(1);
        let (lanes, few_lanes) = match neighbours {
            _ if parks => (MOST_LANES, MOST_LANES),
            0 => (LANES_BETWEEN_GPUS.min(multiprocessors), MOST_LANES),
            // The ranks that wait must leave the last one some empty SMs.
            _ => (multiprocessors.saturating_sub(2) / neighbours, multiprocessors / 4 / neighbours),
        };
        let lanes = power_of_two_within(if through_host { lanes.min(LANES_THROUGH_HOST) } else { lanes });
        let reason = match (through_host, parks, neighbours) {
            (true, ..) => "some rank cannot reach another's GPU, so the buffers are in host memory",
            (_, true, _) => "some ranks share a GPU without MPS",
            (.., 0) => "each rank has a GPU of its own",
            _ => "the ranks that share a GPU run together",
        };
        let slot_bytes = match (parks, through_host) {
            (true, true) => PARKED_PIECE,
            (true, false) => PARKED_PIECE / (ranks.len() - 1).next_power_of_two(),
            (false, _) => SPINNING_PIECE,
        };
        let is_one_gpu = ranks.iter().all(|rank| rank.identity.gpu == ranks[0].identity.gpu);
        let has_outboxes = parks && !through_host && is_one_gpu && ranks.len() > 2;
        let few_lanes = power_of_two_within(few_lanes).min(lanes);
        Self { parks, through_host, reason, lanes, few_lanes, slot_bytes, has_outboxes }
    }

    /// Time-sliced, a second exchange pays only if it saves a window.
    pub fn halve_from(&self) -> usize {
        match (self.has_outboxes, self.parks) {
            (true, _) => usize::MAX,
            (_, true) => 2 * self.lanes * self.slot_bytes,
            _ => HALVE_FROM,
        }
    }

    #[inline]
    pub fn shape(&self, exchange: &Exchange) -> Shape {
        let is_large = self.lanes > self.few_lanes
            && exchange.longest.is_some_and(|len| len > 2 * self.few_lanes * self.slot_bytes);
        let lanes = if is_large { self.lanes } else { self.few_lanes };
        let share = exchange.longest.map_or(self.slot_bytes, |len| len.div_ceil(lanes).next_power_of_two());
        let uses_outboxes = self.has_outboxes && exchange.sends_all_the_same;
        let piece_bytes = share.clamp(SMALLEST_PIECE, if uses_outboxes { PARKED_PIECE } else { self.slot_bytes });
        let threads = piece_bytes.min(exchange.longest.unwrap_or(piece_bytes)).div_ceil(16).next_multiple_of(32);
        Shape { lanes, piece_bytes, threads: threads.clamp(32, MOST_THREADS), is_large, uses_outboxes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::group::{Collective, Kind, Span};

    fn schedule(gpus: &[u8], mps: u64, through_host: bool) -> Schedule {
        let facts = |(process, &gpu): (usize, &u8)| Facts {
            identity: Identity { process: process as u64, mps, gpu: [gpu; 16] },
            multiprocessors: 132,
        };
        Schedule::new(&gpus.iter().enumerate().map(facts).collect::<Vec<_>>(), through_host)
    }

    #[test]
    fn a_group_parks_if_any_two_ranks_take_turns() {
        assert!(schedule(&[1, 2, 3, 1], 0, false).parks);
        assert!(!schedule(&[1, 2, 3, 1], 1, false).parks);
        assert!(!schedule(&[1, 2, 3, 4], 0, false).parks);
        assert!(!schedule(&[1], 0, false).parks);
        assert!(schedule(&[1, 2], 0, true).reason.contains("host memory"));
    }

    #[test]
    fn ranks_that_take_turns_on_one_gpu_meet_once_for_a_bucket_of_gradients() {
        let bucket = [Span { address: 256, len: 30 << 20 }];
        let call = Collective { kind: Kind::AllReduce, inputs: &bucket, outputs: &bucket, ..Collective::BARRIER };
        for size in 2..=8 {
            let schedule = schedule(&vec![1; size], 0, false);
            let (exchange, second) = call.plan(0, size, schedule.halve_from()).unwrap();
            let shape = schedule.shape(&exchange);
            assert!(second.is_none() && exchange.pieces(shape.piece_bytes) <= shape.lanes, "{size} ranks");
        }
        assert!(!schedule(&[1, 1, 2], 0, false).has_outboxes && !schedule(&[1, 1, 1], 1, false).has_outboxes);
    }

    #[test]
    fn ranks_that_spin_on_one_gpu_leave_room_for_the_last() {
        for size in 2..=8 {
            let Schedule { lanes, few_lanes, .. } = schedule(&vec![1; size], 1, false);
            assert!((size - 1) * lanes < 132 && size * lanes <= 2 * 132, "{size} ranks of {lanes} lanes");
            assert!((size - 1) * 2 * few_lanes <= 66, "{size} ranks of two overlapping grids of {few_lanes}");
        }
    }
}
