//! What the ranks' hardware allows a group. Every rank works it out from the same facts, so all agree.

use bytemuck::{Pod, Zeroable};

use super::Choices;
use crate::cuda::topology::{WATCHDOG, sharing};
use crate::group::MOST_RANKS;
use crate::layout::Identity;
use crate::stream::budget;
use crate::{Error, Handles, Result};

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
/// More would only poll more, over the same link.
const LOW_LATENCY_LANES_THROUGH_HOST: usize = 4;

/// What the user has asked for. Of the ranks' wishes the highest counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Path {
    Best,
    Peer,
    Host,
}

impl Path {
    pub fn of_process() -> Result<Self> {
        match std::env::var_os("WARPRING_PATH").unwrap_or_default() {
            path if path.is_empty() || path == "auto" => Ok(Self::Best),
            path if path == "peer" => Ok(Self::Peer),
            path if path == "host" => Ok(Self::Host),
            path => {
                Err(Error::invalid(format!("WARPRING_PATH must be 'auto', 'peer' or 'host', not '{}'", path.display())))
            }
        }
    }

    pub fn of_ranks(ranks: &[RankInfo]) -> Self {
        let wish = ranks.iter().map(|rank| rank.path).max().unwrap_or(0);
        [Self::Host, Self::Peer].into_iter().find(|&path| path as u64 == wish).unwrap_or(Self::Best)
    }
}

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
    /// A `Path`.
    pub path: u64,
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
    /// The same, if they need not be a power of two.
    pub most_overlapping_blocks: usize,
    pub slot_bytes: usize,
    /// Zero where no two peers could share a load of it.
    pub outbox_slot_bytes: usize,
    /// The copy engines may move a call's bytes.
    pub can_copy: bool,
    /// Some rank is under MPS, whose clients take turns on the copy engines. A graph then waits half a millisecond for each piece.
    pub shares_copy_engines: bool,
    /// By rank, a bit for each rank whose GPU it can copy to.
    pub links: [u8; MOST_RANKS],
    /// Some pair of ranks has no NVLink.
    pub crosses_pcie: bool,
    pub choices: Choices,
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
        let any_two = |are: &dyn Fn(&RankInfo, &RankInfo) -> bool| {
            (0..size).any(|rank| others(rank).any(|(_, other)| are(&ranks[rank], other)))
        };
        let takes_turns = any_two(&|one, other| sharing(&one.identity, Some(&other.identity)).time_sliced);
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
        let share_of_budget = budget(multiprocessors as u32) as usize / neighbours.max(1);
        let room_for_long_waits = power_of_two_within(share_of_budget);
        let blocks = match (parks, through_host, neighbours) {
            (true, true, _) => BLOCKS_THROUGH_HOST,
            (true, ..) => MOST_LANES,
            (_, true, _) => (BLOCKS_THROUGH_HOST / 2).min(room_for_long_waits),
            (.., 0) => BLOCKS_BETWEEN_GPUS.min(budget(multiprocessors as u32).max(1) as usize),
            _ => room,
        };
        let has_low_latency = !parks;
        let low_latency_lanes = if has_low_latency {
            let most = if through_host {
                LOW_LATENCY_LANES_THROUGH_HOST
            } else {
                MOST_LANES / size.next_power_of_two().max(2)
            };
            room.min(room_for_long_waits).min(most)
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
        let is_on_one_gpu = neighbours == size - 1;
        let has_outboxes = size > 2 && (!parks || is_on_one_gpu && !through_host);
        // A call's copies can fill the driver's queue, and the thread that waits there may be another rank's too.
        let shares_a_process = any_two(&|one, other| one.identity.process == other.identity.process);
        let has_entry_barrier = has_low_latency && !through_host && neighbours > 0;
        Self {
            size,
            is_on_gpus: true,
            has_pools: false,
            parks,
            takes_turns,
            is_on_one_gpu,
            through_host,
            handles: None,
            has_entry_barrier,
            forks_graphs: neighbours > 0 && !parks && !any_two(&is_beside_in_process),
            reason,
            blocks,
            root_blocks: if neighbours > 1 && has_entry_barrier { power_of_two_within(left_for_root) } else { 0 },
            lanes: match (parks, through_host) {
                (true, _) => blocks,
                (_, true) => BLOCKS_THROUGH_HOST,
                _ => MOST_LANES.min(MOST_TEAMS * blocks),
            },
            low_latency_lanes,
            overlapping_blocks: if has_low_latency { (room_for_long_waits / 2).min(low_latency_lanes) } else { blocks },
            most_overlapping_blocks: (share_of_budget / 2).min(low_latency_lanes),
            slot_bytes,
            outbox_slot_bytes: usize::from(has_outboxes) * if parks { PARKED_SLOT } else { SPINNING_SLOT },
            can_copy: !parks && size > 1 && (through_host || !is_on_one_gpu) && !shares_a_process,
            shares_copy_engines: ranks.iter().any(|rank| rank.identity.mps != 0),
            links: [0; _],
            crosses_pcie: through_host,
            choices: Choices::default(),
        }
    }

    /// Whether its calls cross links, whose speed only timing can tell.
    pub fn is_tuned(&self) -> bool {
        self.is_on_gpus && !self.parks && self.size > 1 && (self.through_host || !self.is_on_one_gpu)
    }

    pub fn is_linked(&self, from: usize, to: usize) -> bool {
        self.links[from] >> to & 1 == 1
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
            path: 0,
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
    fn of_ranks_that_take_turns_only_those_on_one_gpu_read_each_other_s_memory() {
        let has_outboxes = |gpus: &[u8], mps| topology(gpus, mps, false).outbox_slot_bytes > 0;
        assert!(has_outboxes(&[1, 1, 1], 0) && has_outboxes(&[1, 1, 1], 1));
        assert!(!has_outboxes(&[1, 1, 2], 0) && has_outboxes(&[1, 2, 3], 0));
    }

    #[test]
    fn ranks_that_spin_on_one_gpu_leave_room_for_the_last() {
        for (size, through_host) in (2..=8).flat_map(|size| [(size, false), (size, true)]) {
            let Topology { blocks, low_latency_lanes, overlapping_blocks, most_overlapping_blocks, .. } =
                topology(&vec![1; size], 1, through_host);
            for resident in [blocks, low_latency_lanes, 2 * overlapping_blocks, 2 * most_overlapping_blocks] {
                assert!((size - 1) * resident < 132 && size * resident <= 2 * 132, "{size} ranks of {resident} blocks");
            }
        }
    }
}
