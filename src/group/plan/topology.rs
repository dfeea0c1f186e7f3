//! What the ranks' hardware allows a group. Every rank works it out from the same facts, so all agree.

use bytemuck::{Pod, Zeroable};

use crate::Handles;
use crate::cuda::topology::{WATCHDOG, sharing};
use crate::layout::Identity;
use crate::stream::budget;

/// A lane is one team of threads in each rank, with two slots for each peer to itself.
pub(crate) const MOST_LANES: usize = 128;
/// What a lane can take from one peer in a low-latency round.
pub(crate) const LOW_LATENCY_SLOT: usize = 32 << 10;
pub(crate) const MOST_TEAMS: usize = 4;
const SPINNING_SLOT: usize = 64 << 10;
/// A piece for every lane is a window, and each window needs every rank to be scheduled. The peers share this
/// much of an inbox's lane, and it is all of an outbox's.
const PARKED_SLOT: usize = 256 << 10;
const BLOCKS_BETWEEN_GPUS: usize = 32;
const BLOCKS_THROUGH_HOST: usize = 16;

/// What a rank tells the others.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct RankInfo {
    pub identity: Identity,
    /// Random. The first rank's tells the group from the machine's others.
    pub number: u32,
    pub multiprocessors: u16,
    /// How many of the widest blocks that wait for each other fit one.
    pub occupancy: u8,
    pub has_watchdog: u8,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Topology {
    pub size: usize,
    /// Otherwise all the rest is zero.
    pub is_on_gpus: bool,
    /// Some rank has registered memory.
    pub has_pools: bool,
    pub parks: bool,
    /// Some ranks share a GPU in time slices.
    pub takes_turns: bool,
    pub is_on_one_gpu: bool,
    /// The inboxes are in host memory.
    pub through_host: bool,
    /// Of the inboxes on GPUs, if the best would not do.
    pub handles: Option<Handles>,
    /// Some ranks spin on one GPU, so a grid that fills it must wait until they have all come.
    pub has_entry_barrier: bool,
    /// It gains only where ranks run together on a GPU. It puts a graph on further hardware queues, where it could hold up a
    /// rank of the same process.
    pub forks_graphs: bool,
    pub reason: &'static str,
    /// Of a pipelined launch.
    pub blocks: usize,
    /// What a root may have in their place, where the other ranks leave it room on its GPU.
    pub root_blocks: usize,
    pub lanes: usize,
    /// Zero where low-latency rounds would not pay.
    pub low_latency_lanes: usize,
    /// A grid of this many blocks may be resident beside the one before it.
    pub overlapping_blocks: usize,
    pub slot_bytes: usize,
    /// Zero unless more than two ranks share one GPU, where a peer's memory is as near as one's own.
    pub outbox_slot_bytes: usize,
}

fn power_of_two_within(most: usize) -> usize {
    1 << most.clamp(1, MOST_LANES).ilog2()
}

impl Topology {
    pub fn of_cpus(size: usize) -> Self {
        Self { size, ..Self::default() }
    }

    pub fn of_gpus(ranks: &[RankInfo], through_host: bool) -> Self {
        let size = ranks.len();
        let others = |rank: usize| ranks.iter().enumerate().filter(move |&(other, _)| other != rank);
        let mut pairs = (0..size).flat_map(|rank| others(rank).map(move |(_, other)| (&ranks[rank], other)));
        let takes_turns = pairs.any(|(one, other)| sharing(&one.identity, Some(&other.identity)).time_sliced);
        let parks = takes_turns || size > 1 && ranks.iter().any(|rank| rank.has_watchdog != 0);
        let beside =
            |rank: usize| others(rank).filter(|(_, other)| other.identity.gpu == ranks[rank].identity.gpu).count();
        let is_beside_in_process = |one: &RankInfo, other: &RankInfo| {
            (one.identity.gpu, one.identity.process) == (other.identity.gpu, other.identity.process)
        };
        let neighbours = (0..size).map(beside).max().unwrap_or(0);
        let multiprocessors = ranks.iter().map(|rank| rank.multiprocessors as usize).min().unwrap_or(1);
        // The ranks that wait must leave the last one some empty SMs.
        let capacity = ranks.iter().map(|rank| usize::from(rank.multiprocessors) * usize::from(rank.occupancy)).min();
        let capacity = capacity.unwrap_or(1);
        let room = power_of_two_within(
            (multiprocessors.saturating_sub(2) / neighbours.max(1)).min(capacity / (neighbours + 1)),
        );
        let room_for_long_waits = power_of_two_within(budget(multiprocessors as u32) as usize / neighbours.max(1));
        let blocks = match (parks, through_host, neighbours) {
            (true, true, _) => BLOCKS_THROUGH_HOST,
            (true, ..) => MOST_LANES,
            (_, true, _) => BLOCKS_THROUGH_HOST.min(room.div_ceil(4)),
            (.., 0) => BLOCKS_BETWEEN_GPUS.min(room),
            _ => room,
        };
        let has_low_latency = !parks && !through_host;
        let low_latency_lanes = if has_low_latency {
            room.min(room_for_long_waits).min(MOST_LANES / size.next_power_of_two().max(2))
        } else {
            0
        };
        let reason = match (parks, neighbours) {
            _ if takes_turns => "some ranks share a GPU without MPS",
            (true, _) => WATCHDOG,
            (_, 0) => "each rank has a GPU of its own",
            _ => "the ranks that share a GPU run together",
        };
        let slot_bytes = match (parks, through_host) {
            (true, true) => PARKED_SLOT,
            (true, false) => PARKED_SLOT / (size - 1).next_power_of_two(),
            (false, true) => SPINNING_SLOT,
            (false, false) => SPINNING_SLOT / (size.next_power_of_two() / 2).max(1),
        };
        let left_for_root = capacity.saturating_sub(neighbours * blocks + 2);
        let has_outboxes = !through_host && size > 2 && neighbours == size - 1;
        Self {
            size,
            is_on_gpus: true,
            has_pools: false,
            parks,
            takes_turns,
            is_on_one_gpu: neighbours == size - 1,
            through_host,
            handles: None,
            has_entry_barrier: has_low_latency && neighbours > 0,
            forks_graphs: neighbours > 0
                && !parks
                && !(0..size).any(|rank| others(rank).any(|(_, other)| is_beside_in_process(&ranks[rank], other))),
            reason,
            blocks,
            root_blocks: if neighbours > 1 && has_low_latency { power_of_two_within(left_for_root) } else { 0 },
            lanes: if has_low_latency { MOST_LANES.min(MOST_TEAMS * blocks) } else { blocks },
            low_latency_lanes,
            overlapping_blocks: if has_low_latency { (room_for_long_waits / 2).min(low_latency_lanes) } else { blocks },
            slot_bytes,
            outbox_slot_bytes: usize::from(has_outboxes) * if parks { PARKED_SLOT } else { SPINNING_SLOT },
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn topology(gpus: &[u8], mps: u64, through_host: bool) -> Topology {
        let facts = |(process, &gpu): (usize, &u8)| RankInfo {
            identity: Identity { process: process as u64, mps, gpu: [gpu; 16] },
            number: 0,
            multiprocessors: 132,
            occupancy: 2,
            has_watchdog: 0,
        };
        Topology::of_gpus(&gpus.iter().enumerate().map(facts).collect::<Vec<_>>(), through_host)
    }

    #[test]
    fn a_group_parks_if_any_two_ranks_take_turns() {
        assert!(topology(&[1, 2, 3, 1], 0, false).parks);
        assert!(!topology(&[1, 2, 3, 1], 1, false).parks);
        assert!(!topology(&[1, 2, 3, 4], 0, false).parks);
        assert!(!topology(&[1], 0, false).parks);
    }

    #[test]
    fn only_ranks_on_one_gpu_read_each_other_s_memory() {
        let has_outboxes = |gpus: &[u8], mps| topology(gpus, mps, false).outbox_slot_bytes > 0;
        assert!(has_outboxes(&[1, 1, 1], 0) && has_outboxes(&[1, 1, 1], 1));
        assert!(!has_outboxes(&[1, 1, 2], 0) && !has_outboxes(&[1, 2, 3], 0));
    }

    #[test]
    fn ranks_that_spin_on_one_gpu_leave_room_for_the_last() {
        for (size, through_host) in (2..=8).flat_map(|size| [(size, false), (size, true)]) {
            let Topology { blocks, low_latency_lanes, overlapping_blocks, .. } =
                topology(&vec![1; size], 1, through_host);
            for resident in [blocks, low_latency_lanes, 2 * overlapping_blocks] {
                assert!((size - 1) * resident < 132 && size * resident <= 2 * 132, "{size} ranks of {resident} blocks");
            }
        }
    }
}
