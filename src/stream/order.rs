//! Keeps the calls of one end or group in order, across streams and graphs.

use std::any::Any;
use std::ffi::c_void;
use std::sync::{Arc, Mutex, MutexGuard};

use super::FailureHold;
use super::buffers::sealed::Stream;
use super::hold::await_stream;
use crate::cuda::reclaim::Activity;
use crate::cuda::{Event, StreamHandle};
use crate::os::lock;
use crate::{Error, Gpu, Result};

/// `CU_STREAM_PER_THREAD`.
const PER_THREAD_STREAM: usize = 2;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Capture {
    Allowed,
    Refused(&'static str),
}

struct Used {
    handle: StreamHandle,
    _alive: Option<Arc<dyn Any + Send + Sync>>,
}

pub(crate) struct Order {
    pub gpu: Gpu,
    eager: Option<Used>,
    captured: Option<StreamHandle>,
    event: Event,
}

/// A stream on which work may now be queued.
pub(crate) struct Turn {
    pub stream: StreamHandle,
    pub is_capturing: bool,
    /// The stream before, which the ends' records name until `note` has been called.
    _replaced: Option<Used>,
}

impl Turn {
    /// Keeps frees from waiting behind this work. FailureHold the result while it is queued.
    #[inline]
    pub fn note<'a>(&self, activity: &'a Mutex<Activity>) -> MutexGuard<'a, Activity> {
        let mut activity = lock(activity);
        if self.is_capturing {
            activity.untracked = true;
        } else {
            activity.stream = Some(self.stream);
        }
        activity
    }
}

impl Order {
    pub fn new(gpu: Gpu) -> Result<Self> {
        Ok(Self { gpu, eager: None, captured: None, event: Event::new(gpu)? })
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

    /// Puts `stream` behind all earlier work. The GPU's context must be current.
    #[inline]
    pub fn take_turn(&mut self, stream: &dyn Stream, mut capture: Capture) -> Result<Turn> {
        if let Some(context) = stream.context() {
            self.check_context("stream", context)?;
            capture = Capture::Refused("a graph can outlive this end; use a `RawStream`, whose contract covers that");
        }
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
        self.captured = is_capturing.then_some(handle);
        let is_new = !is_capturing && self.eager.as_ref().is_none_or(|used| used.handle != handle);
        let replaced = is_new.then(|| self.eager.replace(Used { handle, _alive: stream.keep_alive() })).flatten();
        Ok(Turn { stream: handle, is_capturing, _replaced: replaced })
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

    /// Whether the eager work has run.
    pub fn is_done(&self) -> Result<bool> {
        let Some(used) = &self.eager else { return Ok(true) };
        self.gpu.enter().and_then(|_entered| used.handle.is_done())
    }

    /// Waits for the eager work. Every wait in it has a deadline. The caller then checks for a failure.
    pub fn synchronize(&self, hold: Option<&Arc<FailureHold>>) -> Result<()> {
        self.eager.as_ref().map_or(Ok(()), |used| await_stream(used.handle, hold, || self.is_done()))
    }
}
