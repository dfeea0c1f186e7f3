//! Keeps the calls of one end or group in order, across streams and graphs.
//!
//! A stream that lives on is asked only once another has to follow it. A *short-lived* one gets an event after each call,
//! and is never used again.

use std::any::Any;
use std::ffi::c_void;
use std::sync::{Arc, Mutex, MutexGuard};

use super::FailureHold;
use super::buffers::sealed::Stream;
use super::hold::await_stream;
use crate::cuda::reclaim::{Activity, Work};
use crate::cuda::{Event, RecordNode, StreamHandle};
use crate::os::lock;
use crate::{Error, Gpu, Result};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Capture {
    Allowed,
    Refused(&'static str),
}

/// Where the last call went.
struct Used {
    /// Of a stream that may have gone, it is only a name.
    handle: StreamHandle,
    /// Of a short-lived stream outside a capture, where a new one can have an old one's handle.
    id: Option<u64>,
    work: Work,
    _alive: Option<Arc<dyn Any + Send + Sync>>,
}

pub(crate) struct Order {
    pub gpu: Gpu,
    eager: Option<Used>,
    /// With the id of its capture.
    captured: Option<(u64, Used)>,
    event: Event,
    /// What follows each call on a short-lived stream: an eager one, and a captured one.
    marks: [Option<Arc<Event>>; 2],
    /// Replays wait for the eager mark and record it, so that the caller need not order them. Every stream must be
    /// short-lived.
    pub orders_replays: bool,
    /// That of the last such capture.
    replay_end: Option<RecordNode>,
}

/// A stream on which work may now be queued.
pub(crate) struct Turn {
    pub stream: StreamHandle,
    pub is_capturing: bool,
    /// For a short-lived stream.
    mark: Option<Arc<Event>>,
    /// The stream before, which the ends' records name until `note` has been called.
    _replaced: Option<Used>,
}

impl Turn {
    /// Keeps frees from waiting behind this work. Hold the result until `finish`.
    #[inline]
    pub fn note<'a>(&self, activity: &'a Mutex<Activity>) -> MutexGuard<'a, Activity> {
        let mut activity = lock(activity);
        if self.is_capturing {
            activity.untracked = true;
        } else {
            activity.last = Some(self.work());
        }
        activity
    }

    /// Comes after the work, even if only part of that has been queued.
    #[inline]
    pub fn finish(&self) -> Result<()> {
        self.mark.as_ref().map_or(Ok(()), |mark| mark.record(self.stream))
    }

    #[inline]
    pub fn is_short_lived(&self) -> bool {
        self.mark.is_some()
    }

    #[inline]
    fn work(&self) -> Work {
        self.mark.clone().map_or(Work::On(self.stream), Work::Before)
    }
}

impl Order {
    pub fn new(gpu: Gpu) -> Result<Self> {
        let (eager, captured, marks, orders_replays, replay_end) = Default::default();
        Ok(Self { gpu, eager, captured, event: Event::new(gpu)?, marks, orders_replays, replay_end })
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
        if context == self.gpu.context().cast() {
            return Ok(());
        }
        Err(Error::invalid(format!("the {what} is not in the primary context of this end's {:?}", self.gpu)))
    }

    /// Refuses a stream that is not this GPU's, or that is capturing what it must not. Says whether it is capturing.
    #[inline]
    pub fn check_stream(&self, stream: &dyn Stream, mut capture: Capture) -> Result<bool> {
        if let Some(context) = stream.context() {
            self.check_context("stream", context)?;
            capture = Capture::Refused("a graph can outlive this end; use a `RawStream`, whose contract covers that");
        }
        match (StreamHandle(stream.handle().cast()).is_capturing()?, capture) {
            (true, Capture::Refused(why)) => Err(Error::invalid(format!("this call cannot be captured: {why}"))),
            (is_capturing, _) => Ok(is_capturing),
        }
    }

    /// Puts `stream` behind all earlier work. The GPU's context must be current, as for `check_stream`.
    #[inline]
    pub fn take_turn(&mut self, stream: &dyn Stream, capture: Capture) -> Result<Turn> {
        let (handle, is_capturing) = (StreamHandle(stream.handle().cast()), self.check_stream(stream, capture)?);
        let capture_id = is_capturing.then(|| handle.capture().map(|capture| capture.id)).transpose()?;
        // An event cannot cross the edge of a capture; `RawStream` leaves that order to the caller.
        let earlier = match capture_id {
            Some(id) => self.captured.as_ref().filter(|(earlier, _)| *earlier == id).map(|(_, used)| used),
            None => self.eager.as_ref(),
        };
        let is_short_lived = stream.is_short_lived() || handle.is_per_thread();
        let id = (is_short_lived && !is_capturing).then(|| handle.id()).transpose()?;
        match earlier.filter(|earlier| id.is_none() || earlier.id != id) {
            None if is_capturing && self.orders_replays => {
                self.replay_end = Some(self.own_mark(false)?.join_replays(handle)?);
            }
            _ if !is_capturing && self.replay_end.is_some() => self.own_mark(false)?.precede(handle)?,
            Some(earlier) => self.follow(earlier, handle, is_capturing)?,
            None => {}
        }
        let mark = match stream.mark() {
            _ if !is_short_lived => None,
            Some(mark) => Some(mark.event().clone()),
            None => Some(self.own_mark(is_capturing)?.clone()),
        };
        let mut turn = Turn { stream: handle, is_capturing, mark, _replaced: None };
        let is_same =
            |used: &Used| matches!(used.work, Work::On(earlier) if earlier == handle && !turn.is_short_lived());
        let used = || Used { handle, id, work: turn.work(), _alive: stream.keep_alive() };
        if let Some(id) = capture_id {
            self.captured = Some((id, used()));
        } else if !self.eager.as_ref().is_some_and(is_same) {
            turn._replaced = self.eager.replace(used());
        }
        Ok(turn)
    }

    #[inline]
    fn own_mark(&mut self, is_capturing: bool) -> Result<&Arc<Event>> {
        match &mut self.marks[usize::from(is_capturing)] {
            Some(mark) => Ok(mark),
            none => Ok(none.insert(Event::new(self.gpu)?.into())),
        }
    }

    /// Comes after a captured call.
    pub fn end_captured(&mut self, turn: &Turn) -> Result<()> {
        self.replay_end.as_mut().map_or(Ok(()), |end| end.follow(turn.stream))
    }

    #[inline]
    fn follow(&self, earlier: &Used, stream: StreamHandle, is_capturing: bool) -> Result<()> {
        match &earlier.work {
            Work::On(earlier) if *earlier == stream => Ok(()),
            Work::On(earlier) if !is_capturing && earlier.is_capturing()? => {
                Err(Error::invalid("this end's last stream is being captured, so no other can follow it"))
            }
            Work::On(earlier) => self.event.chain(*earlier, stream),
            // A second edge would only slow the graph.
            Work::Before(_) if is_capturing && earlier.handle == stream && !stream.is_per_thread() => Ok(()),
            Work::Before(mark) => mark.precede(stream),
        }
    }

    /// Whether the eager work has run.
    pub fn is_done(&self) -> Result<bool> {
        let Some(used) = &self.eager else { return Ok(true) };
        let _entered = self.gpu.enter()?;
        match &used.work {
            Work::On(stream) => stream.is_done(),
            Work::Before(mark) => mark.has_passed(),
        }
    }

    /// Waits for the eager work. Every wait in it has a deadline. The caller then checks for a failure.
    pub fn synchronize(&self, hold: Option<&Arc<FailureHold>>) -> Result<()> {
        self.eager.as_ref().map_or(Ok(()), |used| await_stream(used.handle, hold, || self.is_done()))
    }
}
