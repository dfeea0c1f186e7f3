//! What each side's CPU can see of the other's GPU with few reads of GPU memory, for callers that decide there when a
//! call may be queued. All calls on such a ring are eager, and it starts at 0.

use std::sync::atomic::Ordering::Acquire;

use super::{StreamConsumer, StreamProducer};
use crate::Result;
use crate::layout::End;
use crate::protocol::is_released;

/// A report costs as much as a launch, so short messages make one only at each multiple of this many slots.
pub(super) const REPORTED_EVERY: u64 = 8;

impl StreamConsumer {
    /// From now on its stream says in the host page how far it has received.
    pub(crate) fn report_drained(&mut self) {
        self.end.reports_drained = true;
    }

    /// Whether the next message's first slot is there. If not, the producer must be.
    #[inline]
    pub(crate) fn has_next_begun(&self) -> Result<bool> {
        let core = self.end.device.core();
        let standing = self.end.device.check().and_then(|()| core.check_peer());
        if core.memory().has_begun(core.end(), self.end.cursor) { Ok(true) } else { standing.map(|()| false) }
    }
}

impl StreamProducer {
    /// Its consumer must report.
    #[inline]
    pub(crate) fn has_reported_room(&self, len: usize) -> bool {
        let (memory, geometry) = (self.end.device.core().memory(), &self.info().geometry);
        let credit = memory.page(End::CONSUMER).drained.load(Acquire).saturating_add(geometry.capacity);
        let unreported = credit..self.end.cursor + geometry.slots_for(len);
        unreported.end < credit.saturating_add(REPORTED_EVERY)
            && unreported.rev().all(|position| is_released(memory, End::CONSUMER.seat(), position))
    }
}
