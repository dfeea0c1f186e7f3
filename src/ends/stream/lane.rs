//! One end's work in order, across streams and graphs.

use std::any::Any;
use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::buffers::sealed::Stream;
use super::choice::Choice;
use super::park::ParkWatch;
use super::queue::{Launcher, Queue};
use super::{StreamOptions, Wait};
use crate::cuda::{Event, StreamHandle};
use crate::ends::device::{DeviceEnd, Handover};
use crate::layout::{Driver, RUNG};
use crate::memory::poll_gpu;
use crate::os::lock;
use crate::{Error, Gpu, Result};

/// `CU_STREAM_PER_THREAD`.
const PER_THREAD_STREAM: usize = 2;

struct Used {
    handle: StreamHandle,
    _alive: Option<Arc<dyn Any + Send + Sync>>,
}

pub(super) struct Lane {
    // Dropped before the stream that it may still enqueue on.
    pub end: DeviceEnd,
    launcher: Launcher,
    choice: Choice,
    /// Where queued work will leave the cursor. Graph replays move the real one unseen.
    cursor: u64,
    eager: Option<Used>,
    captured: Option<StreamHandle>,
    event: Event,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Capture {
    Allowed,
    Refused(&'static str),
}

pub(super) const IN_PLACE: &str = "a replay would reuse the same slot's address";

impl Lane {
    pub fn new(handover: Handover, gpu: Gpu, options: StreamOptions) -> Result<Self> {
        let (cursor, owner) = (handover.cursor, &handover.owner);
        let prepare = || {
            Ok((
                Launcher::new(gpu, owner.memory(), options.blocks)?,
                Choice::new(owner, options.wait)?,
                Event::new(gpu)?,
            ))
        };
        // The end is lost, and its peer must not take that for an orderly close.
        let (launcher, mut choice, event) = prepare().inspect_err(|_: &Error| owner.give_up())?;
        let mut end = DeviceEnd::new(handover, gpu, Driver::Stream)?;
        end.set_timeout(options.timeout);
        let owner = end.owner();
        choice.update(owner, gpu);
        if choice.may_park() {
            // A producer knows nothing of its credit yet, and a doorbell may be too high but never too low.
            if owner.end().is_producer() {
                owner.page().doorbell.store(RUNG, Relaxed);
            }
            end.keep(ParkWatch::start(owner.attachment.memory.clone(), owner.end()).inspect_err(|_| owner.give_up())?);
        }
        Ok(Self { end, launcher, choice, cursor, eager: None, captured: None, event })
    }

    pub fn wait_mode(&self) -> (Wait, &'static str) {
        let (sharing, _) = self.choice.survey(self.end.owner(), self.end.gpu);
        (if sharing.time_sliced { Wait::Park } else { Wait::Spin }, sharing.reason)
    }

    /// Refuses buffers that the library could not keep alive or reach. Says whether a graph may hold them.
    #[inline]
    pub fn check_buffers(
        &self,
        stream: &dyn Stream,
        contexts: impl Iterator<Item = Option<*mut c_void>>,
    ) -> Result<Capture> {
        let mut capture = Capture::Allowed;
        for context in contexts.flatten() {
            if stream.context().is_none() {
                return Err(Error::invalid("a cudarc buffer needs a cudarc stream, which keeps it alive"));
            }
            self.check_context("buffer", context)?;
            capture = Capture::Refused("a cudarc buffer can be freed while a graph still uses it; use a `RawBuffer`");
        }
        Ok(capture)
    }

    fn check_context(&self, what: &str, context: *mut c_void) -> Result<()> {
        if context == self.end.gpu.context().cast() {
            return Ok(());
        }
        Err(Error::invalid(format!("the {what} is not in the primary context of this end's {:?}", self.end.gpu)))
    }

    /// Runs `work`, which takes `slots`, after all of this end's earlier work.
    #[inline]
    pub fn enqueue(
        &mut self,
        stream: &dyn Stream,
        mut capture: Capture,
        slots: u64,
        work: impl FnOnce(&Queue) -> Result<()>,
    ) -> Result<()> {
        self.end.check()?;
        if let Some(context) = stream.context() {
            self.check_context("stream", context)?;
            capture = Capture::Refused("a graph can outlive this end; use a `RawStream`, whose contract covers that");
        }
        let _entered = self.end.gpu.enter()?;
        let handle = StreamHandle(stream.handle().cast());
        if handle.0 as usize == PER_THREAD_STREAM {
            return Err(Error::invalid(
                "the per-thread default stream differs from thread to thread; use one of your own",
            ));
        }
        let is_capturing = handle.is_capturing()?;
        if let (true, Capture::Refused(why)) = (is_capturing, capture) {
            return Err(Error::invalid(format!("this call cannot be captured: {why}")));
        }
        self.follow_earlier_work(handle, is_capturing)?;
        let owner = self.end.owner();
        let goes_quiet = !self.choice.is_settled() && self.choice.update(owner, self.end.gpu) && !is_capturing;
        let parked = self.choice.parks_next(is_capturing).into();
        let mut activity = lock(self.end.activity());
        if is_capturing {
            (activity.untracked, self.captured) = (true, Some(handle));
        } else {
            if activity.stream.replace(handle) != Some(handle) {
                self.eager = Some(Used { handle, _alive: stream.keep_alive() });
            }
            self.captured = None;
        }
        let (geometry, config) = (&owner.memory().info.geometry, self.end.current_config());
        let queue = Queue { launcher: self.launcher, geometry, stream: handle, config, parked };
        let queued = if goes_quiet { queue.go_quiet() } else { Ok(()) }.and_then(|()| work(&queue));
        drop(activity);
        if is_capturing {
            return queued;
        }
        // Part of a message may be queued, so nothing can follow a failure.
        queued.inspect_err(|error| self.end.break_with(error))?;
        self.cursor += slots;
        self.end.owner().attachment.cursor.store(self.cursor, Relaxed);
        Ok(())
    }

    #[inline]
    fn follow_earlier_work(&self, stream: StreamHandle, is_capturing: bool) -> Result<()> {
        // An event cannot cross the edge of a capture; `RawStream` leaves that order to the caller.
        let earlier = if is_capturing { self.captured } else { self.eager.as_ref().map(|used| used.handle) };
        let Some(earlier) = earlier.filter(|&earlier| earlier != stream) else { return Ok(()) };
        match (earlier.is_capturing()?, is_capturing) {
            (true, false) => Err(Error::invalid("this end's last stream is being captured, so no other can follow it")),
            (false, true) => Ok(()),
            _ => self.event.chain(earlier, stream),
        }
    }

    /// The position of the next message. After graphs, only the GPU knows it, so that waits for `stream`.
    pub fn position(&mut self, stream: &dyn Stream, why: &'static str) -> Result<u64> {
        self.enqueue(stream, Capture::Refused(why), 0, |_| Ok(()))?;
        if lock(self.end.activity()).untracked {
            self.synchronize()?;
            self.cursor = self.end.read_state()?.cursor;
        }
        Ok(self.cursor)
    }

    pub fn slot_address(&self, position: u64) -> u64 {
        let config = &self.end.config;
        config.data + position % u64::from(config.capacity) * config.slot_stride
    }

    /// Waits for the eager work. Every wait in it has a deadline.
    pub fn synchronize(&self) -> Result<()> {
        self.end.owner().refuse_forked()?;
        if let Some(used) = &self.eager {
            let _entered = self.end.gpu.enter()?;
            poll_gpu(|| used.handle.is_done())?;
        }
        self.end.check()
    }
}
