//! Keeps a caller from running so far ahead of the GPU that a launch blocks in the driver, where nothing
//! can interrupt it.

use std::sync::Arc;

use super::FailureHold;
use super::hold::await_stream;
use super::sealed::Stream;
use crate::cuda::{Event, StreamHandle};
use crate::{Gpu, Result};

/// A caller stays at most twice this many calls ahead.
const CALLS_PER_EVENT: u64 = 64;

pub(crate) struct Pacer {
    gpu: Gpu,
    /// Recorded `CALLS_PER_EVENT` calls before it is waited for.
    event: Event,
    calls: u64,
}

impl Pacer {
    pub fn new(gpu: Gpu) -> Result<Self> {
        Ok(Self { gpu, event: Event::new(gpu)?, calls: 0 })
    }

    /// Comes before each call, and may wait for an earlier one. `mark` checks for a failure, and
    /// records the event behind all calls so far.
    #[inline]
    pub fn admit(
        &mut self,
        stream: &dyn Stream,
        hold: Option<&Arc<FailureHold>>,
        mark: impl FnOnce(&Event) -> Result<()>,
    ) -> Result<()> {
        if self.calls % CALLS_PER_EVENT == CALLS_PER_EVENT - 1 {
            let (_entered, stream) = (self.gpu.enter_aside()?, StreamHandle(stream.handle().cast()));
            if stream.is_capturing()? {
                return Ok(());
            }
            await_stream(stream, hold, || self.event.has_passed())?;
            mark(&self.event)?;
        }
        self.calls += 1;
        Ok(())
    }
}
