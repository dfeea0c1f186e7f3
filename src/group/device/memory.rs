//! The memory that a rank's kernels touch.
//!
//! A rank's *inbox* is one region on its own GPU. The peers store into it and the rank polls it, so a link between two
//! GPUs carries only stores. It starts with *rows* that have a column for each sender, so that a small call touches
//! little of it: a row of stamps for each lane, and then the rows for packets. Then comes a *section* of slots for each
//! peer's bulk, and last the rank's *outbox*, if it has one.

use std::time::Duration;

use super::arguments::STRIP;
use super::schedule::{MOST_LANES, PACKET_SLOT, Schedule};
use crate::cuda::{Pinned, Scratch};
use crate::group::MOST_RANKS;
use crate::group::member::section_of;
use crate::group::mesh::Mesh;
use crate::memory::{GpuView, Region};
use crate::{Gpu, Result};

/// `GroupState` in cuda/kernels/collective/exchange.cuh, which starts as zeros.
const STATE_BYTES: usize = (16 + 3 * MOST_LANES + 2 * MOST_RANKS) * 8;
/// `COLUMN` there. It takes two stamps, or a strip of packets and their escape bytes.
const COLUMN: usize = 640;
/// An inbox starts with a word for each rank, to prove that its stores arrive.
const PROOF_BYTES: usize = 4096;

#[derive(Clone, Copy)]
pub(super) struct InboxLayout {
    pub row_bytes: usize,
    /// From the first row.
    pub packets_at: usize,
    /// A lane's slots for packets have one row in this many bytes.
    pub packet_stride: usize,
    sections_at: usize,
    section_bytes: usize,
}

impl InboxLayout {
    fn new(schedule: &Schedule) -> Self {
        let row_bytes = schedule.size * COLUMN;
        let (packets_at, packet_stride) = (schedule.lanes * row_bytes, 2 * schedule.packet_lanes * row_bytes);
        let sections_at = (packets_at + PACKET_SLOT / STRIP * packet_stride).next_multiple_of(4096);
        Self {
            row_bytes,
            packets_at,
            packet_stride,
            sections_at,
            section_bytes: 2 * schedule.lanes * schedule.slot_bytes,
        }
    }

    fn section_at(&self, section: usize) -> usize {
        self.sections_at + section * self.section_bytes
    }

    /// From the column of `sender` in the inbox of `owner` to its section there.
    pub fn slots_at(&self, sender: usize, owner: usize) -> usize {
        self.section_at(section_of(sender, owner)) - sender * COLUMN
    }
}

/// Its holder drops it only when no queued work can touch it.
pub(super) struct GroupMemory {
    pub layout: InboxLayout,
    /// After `GroupState` come two words for each strip of a norm.
    state: Scratch,
    page: Pinned,
    /// By rank, this one's too.
    inboxes: Vec<(GpuView, Region)>,
}

impl GroupMemory {
    /// Every rank calls it. It frees nothing and, with all ranks on one GPU, launches no kernel: either would
    /// stall behind another group's pending wait.
    pub fn share(mesh: &Mesh, gpu: Gpu, schedule: &Schedule, timeout: Duration) -> Result<Self> {
        let (member, layout) = (mesh.member(), InboxLayout::new(schedule));
        let bytes = PROOF_BYTES + layout.section_at(member.size - 1) + 2 * schedule.lanes * schedule.outbox_slot_bytes;
        let (own, offer) =
            if schedule.through_host { Region::on_host(bytes) } else { Region::on_gpu(gpu, None, bytes) }?;
        let view = |region: Option<Region>| {
            let region = region.unwrap_or_else(|| own.clone());
            Ok((GpuView::new(&member.name, &region, gpu, member.rank * 8)?, region))
        };
        let inboxes = mesh.share_inbox(offer, bytes, timeout)?.0.into_iter().map(view).collect::<Result<_>>()?;
        let page = Pinned::new(gpu, mesh.roster().mapping.clone())?;
        let squares_bytes = schedule.packet_lanes * PACKET_SLOT / STRIP * 16;
        Ok(Self { layout, state: Scratch::new(gpu, STATE_BYTES + squares_bytes, &[])?, page, inboxes })
    }

    pub fn state_address(&self) -> u64 {
        self.state.address
    }

    pub fn squares_address(&self) -> u64 {
        self.state.address + STATE_BYTES as u64
    }

    pub fn page_address(&self) -> u64 {
        self.page.address
    }

    pub fn outbox_address(&self, owner: usize) -> u64 {
        self.column_address(0, owner) + self.layout.section_at(self.inboxes.len() - 1) as u64
    }

    /// The column that `sender` fills in the inbox of `owner`.
    pub fn column_address(&self, sender: usize, owner: usize) -> u64 {
        self.inboxes[owner].0.address() + (PROOF_BYTES + sender * COLUMN) as u64
    }
}
