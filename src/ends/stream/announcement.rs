//! A receive that is queued for a message that never comes fails on the GPU, and the work behind it runs on a stale
//! buffer. The usual end of a loop must not do that. So a producer's CPU *announces* each send as it queues it, and an
//! eager receive returns only once its message has been announced. Neither CPU waits for a GPU.
//!
//! A graph and a user's kernel announce nothing, and a CPU producer need not. There the receive waits for the stamp.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use super::StreamConsumer;
use super::end::{ON_CPU, StreamEnd};
use crate::cuda::StreamHandle;
use crate::ends::end_core::EndCore;
use crate::ends::failure::is_harmless;
use crate::layout::End;
use crate::protocol::{Memory, Stop, is_released, peer_status, poll_slot, wait_at_pace, wake_sleepers};
use crate::stream::AsStream;
use crate::wait::{self, back_off};
use crate::{Error, Result};

/// After a wait that was shorter, the next receive is queued first, so that the two processes launch at the same time.
/// The `tensors` benchmark set it.
const QUICK: Duration = Duration::from_micros(100);
/// A receive that has been queued cannot be taken back, so one whose caller may want to try again always waits first.
const LEAST_FINAL_TIMEOUT: Duration = Duration::from_secs(10);
/// Some 10 µs, in which a peer that answers at once needs no system call.
const SPINS: u32 = 256;
/// A failure of the end's own kernels wakes nobody.
const LONGEST_NAP: Duration = Duration::from_millis(50);

impl EndCore {
    /// The sends below `position` are queued, or about to be.
    #[inline]
    pub fn announce(&self, position: u64) {
        self.page().announced.store(position + 1, Release);
        wake_sleepers(self.memory(), self.end());
    }

    pub fn stop_announcing(&self) {
        if self.page().announced.swap(0, SeqCst) != 0 {
            wake_sleepers(self.memory(), self.end());
        }
    }

    /// Whether the message at `position` is on its way, or has been.
    #[inline]
    fn is_coming(&self, position: u64) -> bool {
        let (memory, producer) = (self.memory(), self.memory().page(End::PRODUCER));
        match producer.announced.load(Acquire) {
            0 if producer.driver().is_none() => false,
            // A producer that has left may not have sent all that it announced.
            announced @ 1.. if peer_status(memory, self.end()).is_ok() => announced > position + 1,
            _ => {
                !matches!(poll_slot(memory, position), Ok(None))
                    || is_released(memory, self.end().seat(), position + memory.info.geometry.capacity)
            }
        }
    }

    /// It also ends, with no error, once a kernel of this end has failed.
    fn await_coming(&self, position: u64, timeout: Duration) -> Result<(), Stop> {
        let (memory, producer) = (self.memory(), self.memory().page(End::PRODUCER));
        let will_wake = || producer.announced.load(Relaxed) != 0 || memory.will_wake(self.end());
        // As long as a wait that nobody wakes, since the CPUs of a parked exchange keep its pace.
        let pace = |waited| back_off(waited, false).map(|nap| if will_wake() { LONGEST_NAP } else { nap });
        let spins = if producer.announced.load(Relaxed) == 0 { memory.spins() } else { SPINS };
        let poll = || Ok((self.is_coming(position) || self.page().failure().is_some()).then_some(()));
        wait_at_pace(memory, (self.end(), position), timeout, spins, pace, poll)
    }
}

impl StreamEnd {
    /// The same outcome whether or not the receive that met the ring's end had been queued: a close is no failure, and a
    /// death is one.
    #[inline]
    pub fn after_ending(&self, checked: Result<()>) -> Result<()> {
        match checked {
            Err(error) if is_harmless(self.device.core().memory(), self.device.core().end(), &error) => Ok(()),
            _ => checked.and_then(|()| self.death.as_deref().cloned().map_or(Ok(()), Err)),
        }
    }
}

impl StreamConsumer {
    /// With `true`, a receive returns at once, even if its message has not been sent. The work behind it then runs on a
    /// stale buffer if the ring ends first, so [`Error::Closed`] no longer says that all that was computed is right.
    pub fn set_post_ahead(&mut self, posts_ahead: bool) {
        self.end.posts_ahead = posts_ahead;
    }

    /// Runs `queue`, which queues one receive, and returns once its message is on its way.
    #[inline]
    pub(super) fn when_coming<T>(
        &mut self,
        stream: &impl AsStream,
        timeout: Duration,
        queue: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let (end, core) = (&self.end, self.end.device.core());
        core.refuse_forked()?;
        let (position, is_eager) = (end.cursor, !end.is_in_graph);
        if end.posts_ahead || self.gathering.is_some() || is_eager && (end.has_seen_next() || core.is_coming(position))
        {
            return queue(self);
        }
        if is_eager && self.was_quick && timeout >= LEAST_FINAL_TIMEOUT {
            let queued = queue(self)?;
            if !self.end.is_in_graph {
                // The kernel has the deadline.
                self.await_coming(position, Duration::MAX, true).or_else(|error| self.end_queued_receive(error))?;
            }
            return Ok(queued);
        }
        if !end.device.gpu.enter().and_then(|_entered| StreamHandle(stream.handle().cast()).is_capturing())? {
            let position =
                if is_eager { self.end.device.check().map(|()| position) } else { self.end.position(stream, ON_CPU) }?;
            self.await_coming(position, timeout, false)?;
        }
        queue(self)
    }

    fn await_coming(&mut self, position: u64, timeout: Duration, is_queued: bool) -> Result<()> {
        let (core, started) = (self.end.device.core(), Instant::now());
        let waited = core.await_coming(position, timeout);
        self.was_quick = waited.is_ok() && started.elapsed() < QUICK;
        let has_failed_here = |failure: crate::layout::Failure| failure.position >= position;
        if is_queued && matches!(waited, Ok(()) | Err(Stop::Closed | Stop::PeerDied)) {
            if waited.is_err() {
                // The kernel finds out for itself that the ring has ended.
                wait::for_gpu(|| Ok::<_, Error>(core.page().failure().is_some()))?;
            }
            if core.page().failure().is_some_and(has_failed_here) {
                core.page().fails_harmlessly.store(1, SeqCst);
            }
        } else if waited == Err(Stop::PeerDied) {
            // It may have died before sending what it had announced, and that failure must be the one that is heard.
            self.end.synchronize()?;
        }
        let waited = waited.map_err(|stop| self.explain(stop, timeout)).and_then(|()| self.end.device.check());
        if let Err(death @ Error::PeerDied { .. }) = &waited {
            self.end.death = Some(death.clone().into());
        }
        waited
    }

    /// Its caller is told that it has failed, so it must not take a message later.
    #[cold]
    fn end_queued_receive(&mut self, error: Error) -> Result<()> {
        if self.end.device.core().page().failure().is_none() {
            self.end.device.break_with(&error);
            self.end.device.stop_waiting();
        }
        Err(error)
    }
}
