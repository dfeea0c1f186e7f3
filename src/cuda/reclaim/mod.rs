//! Giving memory back without waiting for a peer, and without spoiling a capture.
//!
//! A value that queued work may touch is dropped once that work has passed: see `deferred`. A few of the driver's frees
//! also wait for the whole GPU, and block every launch meanwhile. Behind another end's wait they would block the send
//! that ends it, so they are put off until every end of this process is idle.

mod captures;
mod deferred;

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

pub(crate) use captures::{are_watched as are_captures_watched, outside as outside_captures};
pub use captures::{note_capture, watch_captures};
pub(crate) use deferred::{Until, put_off, unfenced};

use super::{Event, Gpu, OwnStream, StreamHandle};
use crate::os::fork::PerProcess;
use crate::os::{Fd, chores, lock};
use crate::{Error, Result, wait};

/// Beside a graph or a user's kernel nobody can know that the GPU will stay idle. So there the frees wait until they
/// are worth the risk. Each counts for at least a MiB.
const WORTH_A_STALL_BYTES: usize = 64 << 20;
const IDLE_WITHIN: Duration = Duration::from_millis(2);

/// What one device end may have queued. The end holds the lock while it enqueues.
pub(crate) struct Activity {
    pub gpu: Gpu,
    pub last: Option<Work>,
    /// Work that the library does not launch itself: a graph, or the user's kernels.
    pub untracked: bool,
}

/// The end of what has been queued.
pub(crate) enum Work {
    On(StreamHandle),
    /// Its stream may have gone.
    Before(Arc<Event>),
}

impl Activity {
    pub fn is_idle(&self) -> bool {
        !self.untracked && self.last.as_ref().is_none_or(|work| work.is_done(self.gpu))
    }
}

impl Work {
    pub fn is_done(&self, gpu: Gpu) -> bool {
        match self {
            Self::On(stream) => gpu.enter_aside().is_ok_and(|_entered| stream.is_idle()),
            Self::Before(event) => event.is_over(),
        }
    }

    /// Lets `queue` put more behind it, and gives an event that follows that.
    pub fn end_with(&self, gpu: Gpu, queue: impl FnOnce(StreamHandle) -> Result<()>) -> Result<Event> {
        let _entered = gpu.enter()?;
        let own;
        let stream = match self {
            Self::On(stream) if stream.is_capturing()? => return Err(Error::invalid("the stream is being captured")),
            Self::On(stream) => *stream,
            Self::Before(event) => {
                own = OwnStream::new(gpu)?;
                event.precede(own.handle).map(|()| own.handle)?
            }
        };
        queue(stream)?;
        let event = Event::new(gpu)?;
        event.record(stream).map(|()| event)
    }
}

/// A free that waits for the whole GPU.
struct Stall {
    gpu: Gpu,
    bytes: usize,
    /// Importers hold the other end of this socket.
    importers: Option<Fd>,
    free: Box<dyn FnOnce() + Send>,
}

#[derive(Default)]
struct Reclaim {
    ends: Mutex<Vec<Weak<Mutex<Activity>>>>,
    stalls: Mutex<Vec<Stall>>,
}

static RECLAIM: PerProcess<Reclaim> = PerProcess::new();

/// Frees wait for this end while the result lives.
pub(crate) fn track(activity: Activity) -> Arc<Mutex<Activity>> {
    before_allocating();
    let (activity, mut ends) = (Arc::new(Mutex::new(activity)), lock(&RECLAIM.get().ends));
    ends.retain(|end| end.strong_count() > 0);
    ends.push(Arc::downgrade(&activity));
    activity
}

/// Drops `value` after `until`. If every end is idle it waits for that, so the memory is back when it returns.
pub(crate) fn retire(gpu: Gpu, until: Until, value: impl Send + 'static) {
    deferred::add(gpu, until, Box::new(value));
    drain();
}

/// Drops `value` after all the work that is queued on `gpu`. It does not wait, if it can tell that nobody is capturing.
pub(crate) fn defer(gpu: Gpu, value: impl Send + 'static) {
    deferred::add(gpu, Until::AllWork, Box::new(value));
    if captures::are_watched() && Event::check_can_follow_all_work().is_ok() {
        _ = deferred::sweep(false)
    } else {
        drain()
    }
}

/// Runs `free` in `gpu`'s context once its importers have hung up: now if that is safe, else at a later attach or drop.
pub(super) fn free_when_idle(gpu: Gpu, bytes: usize, importers: Option<Fd>, free: impl FnOnce() + Send + 'static) {
    lock(&RECLAIM.get().stalls).push(Stall { gpu, bytes, importers, free: Box::new(free) });
    drain();
}

/// Frees all that it safely can, and waits for the GPU if every end is idle.
pub(crate) fn drain() {
    collect(false);
}

/// As `drain`, for a caller that would otherwise take new memory. That spoils other threads' captures anyway, so it may
/// fence. Says whether more will come back as the GPU goes on.
pub(crate) fn before_allocating() -> bool {
    if !lock(&RECLAIM.get().stalls).is_empty() || Event::check_can_follow_all_work().is_err() {
        collect(true);
    }
    deferred::sweep(true)
}

fn collect(is_allocating: bool) {
    let reclaim = RECLAIM.get();
    deferred::sweep(is_allocating);
    // A stall at a moment that the program has not chosen could block a launch which another library's kernel waits
    // for.
    if deferred::is_sweeping() || chores::is_this_thread() {
        return;
    }
    // Held already when one free brings another; the loop below then picks that one up.
    let Ok(ends) = reclaim.ends.try_lock() else { return };
    let live: Vec<_> = ends.iter().filter_map(Weak::upgrade).collect();
    let held: Vec<_> = live.iter().map_while(|end| end.try_lock().ok()).collect();
    let is_quiet = || held.len() == live.len() && held.iter().all(|end| end.untracked || end.is_idle());
    if captures::outside(true, is_quiet) != Some(true) {
        return;
    }
    if held.iter().any(|end| end.untracked) {
        let bytes: usize = lock(&reclaim.stalls).iter().map(|stall| stall.bytes.max(1 << 20)).sum();
        if bytes < WORTH_A_STALL_BYTES || !go_idle(is_allocating).unwrap_or(false) {
            return;
        }
    } else {
        deferred::await_all();
    }
    let has_hung_up =
        |stall: &mut Stall| stall.importers.as_ref().is_none_or(|socket| socket.wait_readable(Duration::ZERO));
    loop {
        let Some(stall) = lock(&reclaim.stalls).extract_if(.., has_hung_up).next() else { return };
        let _entered = stall.gpu.enter_aside();
        (stall.free)();
    }
}

/// Whether all of this process's GPUs run out of work in a moment.
fn go_idle(is_allocating: bool) -> Result<bool> {
    let fence = || Gpu::in_use()?.into_iter().map(Event::after_all_work).collect::<Result<Vec<_>>>();
    let Some(events) = captures::outside(is_allocating, fence).transpose()? else { return Ok(false) };
    Ok(wait::poll_until(IDLE_WITHIN, || Ok(events.iter().all(Event::is_over).then_some(())))?.is_some())
}
