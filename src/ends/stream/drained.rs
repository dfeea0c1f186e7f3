//! Lets a producer's CPU see that there is room with no read of GPU memory, so that its sends need never wait on the GPU.

use std::sync::atomic::Ordering::Acquire;

use super::{StreamConsumer, StreamProducer};
use crate::layout::End;

impl StreamConsumer {
    /// From now on its stream says in the host page how far it has received.
    pub(crate) fn report_drained(&mut self) {
        self.end.reports_drained = true;
    }
}

impl StreamProducer {
    /// For a ring that starts at 0, whose consumer reports, and whose sends are all eager.
    #[inline]
    pub(crate) fn has_reported_room(&self, len: usize) -> bool {
        let (memory, geometry) = (self.end.device.core().memory(), &self.info().geometry);
        let drained = memory.page(End::CONSUMER).drained.load(Acquire);
        self.end.cursor + geometry.slots_for(len) <= drained.saturating_add(geometry.capacity)
    }
}
