//! In-place calls for a caller that cannot hold a guard which borrows its end.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::end::StreamEnd;
use super::{StreamConsumer, StreamProducer, consumer, producer};
use crate::cuda::reclaim::{self, Until};
use crate::memory::MappingGuard;
use crate::os::fork::ParentOnly;
use crate::{AsStream, Gpu, Header, Result};

/// Kernels that the library did not launch may still use a view when it goes.
struct UntilIdle(Gpu, Option<MappingGuard>);

impl Drop for UntilIdle {
    fn drop(&mut self) {
        reclaim::retire(self.0, Until::AllWork, self.1.take());
    }
}

fn guard_of(end: &mut StreamEnd) -> MappingGuard {
    let until_idle = || UntilIdle(end.device.gpu, Some(end.device.mapped()));
    end.guard.get_or_insert_with(|| Arc::new(ParentOnly::new(until_idle()))).clone()
}

impl StreamProducer {
    /// The slot's address, and what keeps it mapped. Nothing but `publish_open` may follow, if anything is sent.
    pub(crate) fn reserve_open(&mut self, stream: &impl AsStream, header: &Header) -> Result<(u64, MappingGuard)> {
        self.end.keep_pace(stream)?;
        Ok((self.reserve(stream, *header)?.address(), guard_of(&mut self.end)))
    }

    pub(crate) fn publish_open(&mut self, stream: &impl AsStream, header: &Header) -> Result<()> {
        producer::publish(&mut self.end, stream, header)
    }
}

impl StreamConsumer {
    /// The slot's address, and what keeps it mapped. Nothing but `release_open` may follow.
    pub(crate) fn borrow_open(&mut self, stream: &impl AsStream, len: usize) -> Result<(u64, MappingGuard)> {
        let address = ManuallyDrop::new(self.borrow(stream, len)?).address();
        Ok((address, guard_of(&mut self.end)))
    }

    /// Where the GPU sees the ring's slots read-only, less where it sees them otherwise. `None` if it cannot.
    pub(crate) fn read_only_shift(&self) -> Result<Option<u64>> {
        let device = &self.end.device;
        device.core().memory().gpu_region().map_or(Ok(None), |region| region.read_only_shift(device.gpu))
    }

    pub(crate) fn release_open(&mut self, stream: &impl AsStream) -> Result<()> {
        consumer::release(&mut self.end, stream)
    }
}
