//! The memory that a rank's kernels touch.
//!
//! A rank's *inbox* is one region on its own GPU. The peers store into it and the rank polls it, so a link between two
//! GPUs carries only stores. It starts with *rows* that have a column for each sender, so that a small call touches
//! little of it: a row of stamps for each lane, and then the low-latency rows. Then comes a *section* of slots for each
//! peer's pipelined pieces, and then the rank's *outbox*, if it has one. One in host memory ends with the slots
//! that the rank's copy engines fill.

use crate::cuda::{Pinned, Scratch};
use crate::group::MOST_RANKS;
use crate::group::control::{Mesh, section_of};
use crate::group::plan::{COPIED_SLOTS, LOW_LATENCY_SLOT, MOST_LANES, RELAY_BYTES, STRIP, Topology};
use crate::memory::GpuView;
use crate::{Gpu, Result};

/// `GroupState` in cuda/kernels/collective/exchange.cuh, which starts as zeros.
const STATE_BYTES: usize = (24 + 3 * MOST_LANES + 2 * MOST_RANKS) * 8 + CALL_LOG_BYTES;
/// `CallLog`, which ends it.
const CALL_LOG_BYTES: usize = 128 + 8 * MOST_RANKS + 256 * 32;
const BEGUN_WORD: usize = 5 + 2 * MOST_RANKS;
const HOST_LOG_WORD: usize = BEGUN_WORD + 1;
/// `COLUMN` there. It takes two stamps, or a strip of low-latency words and their escape bytes.
const COLUMN: usize = 640;

#[derive(Clone, Copy)]
pub(super) struct InboxLayout {
    pub row_bytes: usize,
    /// From the first row.
    pub low_latency_at: usize,
    /// A lane's low-latency slots have one row in this many bytes.
    pub low_latency_stride: usize,
    sections_at: usize,
    section_bytes: usize,
    outbox_at: usize,
    host_slots_at: usize,
    pub bytes: usize,
}

impl InboxLayout {
    pub fn new(topology: &Topology) -> Self {
        let row_bytes = topology.size * COLUMN;
        let (low_latency_at, low_latency_stride) =
            (topology.lanes * row_bytes, 2 * topology.low_latency_lanes * row_bytes);
        let sections_at = (low_latency_at + LOW_LATENCY_SLOT / STRIP * low_latency_stride).next_multiple_of(4096);
        let section_bytes = 2 * topology.lanes * topology.slot_bytes;
        let outbox_at = sections_at + (topology.size - 1) * section_bytes;
        let host_slots_at = outbox_at + 2 * topology.lanes * topology.outbox_slot_bytes;
        let bytes = host_slots_at
            + usize::from(topology.through_host) * (topology.size - 1) * COPIED_SLOTS * topology.copied_slot_bytes();
        Self {
            row_bytes,
            low_latency_at,
            low_latency_stride,
            sections_at,
            section_bytes,
            outbox_at,
            host_slots_at,
            bytes,
        }
    }

    /// From the column of `sender` in the inbox of `owner` to its section there.
    pub fn slots_at(&self, sender: usize, owner: usize) -> usize {
        self.sections_at + section_of(sender, owner) * self.section_bytes - sender * COLUMN
    }
}

/// Where the copy engines put the pieces for each rank's GPU.
pub(super) enum Landings {
    None,
    /// No other rank can reach this one's.
    Private(Scratch),
    /// By rank, those that this one can reach.
    Shared(Vec<Option<GpuView>>),
}

/// Its holder drops it only when no queued work can touch it.
pub(super) struct GroupMemory {
    pub layout: InboxLayout,
    pub failures_address: u64,
    /// After `GroupState` come two words for each strip of a norm.
    state: Scratch,
    page: Pinned,
    _log: Pinned,
    /// By rank, this one's too.
    inboxes: Vec<GpuView>,
    landings: Landings,
    /// For the sums that a relayed reduction passes on.
    relay: Option<Scratch>,
}

impl GroupMemory {
    pub fn new(mesh: &Mesh, gpu: Gpu, topology: &Topology, inboxes: Vec<GpuView>, landings: Landings) -> Result<Self> {
        let page = Pinned::new(gpu, mesh.roster().mapping.clone())?;
        let (log, start) = mesh.log().for_gpu();
        let log = Pinned::new(gpu, log)?;
        let squares_bytes = topology.low_latency_lanes * LOW_LATENCY_SLOT / STRIP * 16;
        let mut first_words = [0; HOST_LOG_WORD + 1];
        (first_words[1], first_words[HOST_LOG_WORD]) = (gpu.failures()?, log.address + start);
        let state = Scratch::new(gpu, STATE_BYTES + squares_bytes, bytemuck::bytes_of(&first_words))?;
        let relay = topology.can_relay().then(|| Scratch::blank(gpu, RELAY_BYTES)).transpose()?;
        Ok(Self {
            layout: InboxLayout::new(topology),
            failures_address: gpu.kernels()?.failures,
            state,
            page,
            _log: log,
            inboxes,
            landings,
            relay,
        })
    }

    /// Zero if the topology relays nothing.
    pub fn relay_address(&self) -> u64 {
        self.relay.as_ref().map_or(0, |relay| relay.address)
    }

    pub fn state_address(&self) -> u64 {
        self.state.address
    }

    /// `begun` and `failed` of the state, as they are now.
    pub fn progress(&self) -> Result<(u64, bool)> {
        let mut words = [0u64; BEGUN_WORD + 1];
        // SAFETY: the state is longer.
        unsafe { self.state.gpu.read(self.state.address, bytemuck::bytes_of_mut(&mut words)) }?;
        Ok((words[BEGUN_WORD], words[0] != 0))
    }

    pub fn squares_address(&self) -> u64 {
        self.state.address + STATE_BYTES as u64
    }

    pub fn page_address(&self) -> u64 {
        self.page.address
    }

    /// Of one that this rank can reach.
    pub fn landing_address(&self, owner: usize) -> u64 {
        match &self.landings {
            Landings::None => 0,
            Landings::Private(own) => own.address,
            Landings::Shared(views) => views[owner].as_ref().map_or(0, |view| view.address),
        }
    }

    pub fn host_slots_address(&self, owner: usize) -> u64 {
        self.column_address(0, owner) + self.layout.host_slots_at as u64
    }

    pub fn outbox_address(&self, owner: usize) -> u64 {
        self.column_address(0, owner) + self.layout.outbox_at as u64
    }

    /// The column that `sender` fills in the inbox of `owner`.
    pub fn column_address(&self, sender: usize, owner: usize) -> u64 {
        self.inboxes[owner].address + (sender * COLUMN) as u64
    }
}
