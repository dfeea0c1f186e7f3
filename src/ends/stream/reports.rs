//! Ends whose kernels never wait, so that they may take every SM.
//!
//! Each end's stream *reports* in the host page how far it has come. A send is queued only once its room has been reported,
//! and a receive's stream parks until all of its message has been. All calls are eager, and the ring starts at 0.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use super::end::StreamEnd;
use super::launch::LaunchContext;
use super::{StreamConsumer, StreamProducer};
use crate::Result;
use crate::layout::End;
use crate::memory::RingMemory;
use crate::protocol::is_released;
use crate::stream::{ParkSite, ParkWatch, ParkWords};

/// A report costs as much as a launch, so a consumer of short messages makes one only at each multiple of this.
const REPORTED_EVERY: u64 = 8;
/// What the monitor makes the producer's report, once it will not come.
const BEYOND_ALL: u64 = 1 << 62;

/// Where a consumer's stream parks.
struct AwaitedReport((Arc<RingMemory>, End));

impl ParkSite for AwaitedReport {
    fn words(&self) -> ParkWords<'_> {
        ParkWords { doorbell: &self.0.0.page(End::PRODUCER).reported, rung: BEYOND_ALL, ..self.0.words() }
    }

    fn is_over(&self) -> bool {
        self.0.is_over()
    }
}

impl StreamEnd {
    #[inline]
    fn peer_report(&self) -> u64 {
        let core = self.device.core();
        core.memory().page(core.end().peer()).reported.load(Acquire)
    }

    /// What a call of that many slots must await, and then report.
    #[inline]
    pub(super) fn reports_for(&self, slots: u64) -> Reports {
        let end = Some(self.cursor + slots).filter(|_| self.reports && slots > 0);
        match end {
            Some(position) if !self.device.core().end().is_producer() => Reports {
                awaited: end.filter(|_| self.peer_report() < position),
                made: end.filter(|_| slots > 1 || position.is_multiple_of(REPORTED_EVERY)),
            },
            _ => Reports { awaited: None, made: end },
        }
    }
}

pub(super) struct Reports {
    awaited: Option<u64>,
    made: Option<u64>,
}

impl Reports {
    #[inline]
    pub fn around(
        self,
        context: &mut LaunchContext,
        work: impl FnOnce(&mut LaunchContext) -> Result<()>,
    ) -> Result<()> {
        self.awaited.map_or(Ok(()), |position| context.await_report(position))?;
        work(context)?;
        self.made.map_or(Ok(()), |position| context.report(position))
    }
}

impl StreamConsumer {
    /// It must spin, and have had no call.
    pub(crate) fn use_reports(&mut self) -> Result<()> {
        let core = self.end.device.core();
        let watch = ParkWatch::start([AwaitedReport((core.attachment.memory.clone(), core.end()))])?;
        self.end.device.keep(watch);
        (self.end.reports, self.end.posts_ahead) = (true, true);
        Ok(())
    }

    /// Whether the next message, of `len` bytes, is there. If not, the producer must be.
    #[inline]
    pub(crate) fn has_reported_message(&self, len: usize) -> Result<bool> {
        let (core, end) = (self.end.device.core(), self.end.cursor + self.info().geometry.slots_for(len));
        let standing = self.end.device.check().and_then(|()| core.check_peer());
        let has_come = match self.end.peer_report() {
            BEYOND_ALL => core.memory().has_begun(core.end(), self.end.cursor),
            reported => reported >= end,
        };
        if has_come { Ok(true) } else { standing.map(|()| false) }
    }
}

impl StreamProducer {
    /// It must spin, and have had no call.
    pub(crate) fn use_reports(&mut self) {
        self.end.reports = true;
    }

    #[inline]
    pub(crate) fn has_reported_room(&self, len: usize) -> bool {
        let (memory, geometry) = (self.end.device.core().memory(), &self.info().geometry);
        let credit = self.end.peer_report().saturating_add(geometry.capacity);
        let unreported = credit..self.end.cursor + geometry.slots_for(len);
        unreported.end < credit.saturating_add(REPORTED_EVERY)
            && unreported.rev().all(|position| is_released(memory, End::CONSUMER.seat(), position))
    }
}
