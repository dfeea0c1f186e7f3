//! The memory that a rank's kernels touch.
//!
//! A rank's *inbox* is one region on its own GPU, with a section for each peer. The peer stores into that
//! section and the rank polls it, so a link between two GPUs carries only stores. If the ranks have
//! *outboxes*, each follows its rank's last section.

use std::time::Duration;

use super::schedule::{MOST_LANES, PARKED_PIECE, Schedule};
use crate::cuda::{Pinned, Scratch};
use crate::group::MOST_RANKS;
use crate::group::member::section_of;
use crate::group::mesh::Mesh;
use crate::memory::{GpuView, Region};
use crate::{Gpu, Result};

/// `GroupState` in cuda/kernels/collective/exchange.cuh, which starts as zeros.
const STATE_BYTES: usize = (16 + MOST_LANES + 2 * MOST_RANKS) * 8;
/// `STAMP_BYTES` there.
const STAMP_BYTES: usize = 256;
/// An inbox starts with a word for each rank, to prove that its stores arrive.
const PROOF_BYTES: usize = 4096;

/// A section has a stamp for each slot, and then the slots: two for each lane.
#[derive(Clone, Copy)]
pub(super) struct InboxLayout {
    pub slots_at: usize,
    section_bytes: usize,
}

impl InboxLayout {
    pub fn new(schedule: &Schedule) -> Self {
        let slots_at = (2 * schedule.lanes * STAMP_BYTES).next_multiple_of(4096);
        Self { slots_at, section_bytes: slots_at + 2 * schedule.lanes * schedule.slot_bytes }
    }

    fn section_at(&self, section: usize) -> usize {
        PROOF_BYTES + section * self.section_bytes
    }
}

/// Its holder drops it only when no queued work can touch it.
pub(super) struct GroupMemory {
    layout: InboxLayout,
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
        let outbox_bytes = if schedule.has_outboxes { 2 * schedule.lanes * PARKED_PIECE } else { 0 };
        let bytes = layout.section_at(member.size - 1) + outbox_bytes;
        let (own, offer) =
            if schedule.through_host { Region::on_host(bytes) } else { Region::on_gpu(gpu, None, bytes) }?;
        let view = |region: Option<Region>| {
            let region = region.unwrap_or_else(|| own.clone());
            Ok((GpuView::new(&member.name, &region, gpu, member.rank * 8)?, region))
        };
        let inboxes = mesh.share_inbox(offer, bytes, timeout)?.0.into_iter().map(view).collect::<Result<_>>()?;
        let page = Pinned::new(gpu, mesh.roster().mapping.clone())?;
        Ok(Self { layout, state: Scratch::new(gpu, STATE_BYTES, &[])?, page, inboxes })
    }

    pub fn state_address(&self) -> u64 {
        self.state.address
    }

    pub fn page_address(&self) -> u64 {
        self.page.address
    }

    pub fn outbox_address(&self, owner: usize) -> u64 {
        self.inboxes[owner].0.address() + self.layout.section_at(self.inboxes.len() - 1) as u64
    }

    /// The section that `sender` fills in the inbox of `owner`.
    pub fn section_address(&self, sender: usize, owner: usize) -> u64 {
        self.inboxes[owner].0.address() + self.layout.section_at(section_of(sender, owner)) as u64
    }
}
