//! Who makes a route's steps: a caller that waits for one of its transfers, or else the route's own thread.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::posted::Route;
use super::record::SLOTS;
use super::shared::Shared;
use super::transfer::Transfer;
use crate::os::{Bell, UntilRung, lock, spawn};
use crate::wait::interrupt::uninterrupted;
use crate::wait::{self, Interrupted, Sleeper};
use crate::{Error, RawStream, Result};

/// The longest that a step waits, and so how soon a route notices that it has been closed.
pub(super) const PATIENCE: Duration = Duration::from_millis(25);
/// While short receives are being posted, the thread looks this often for one that nobody waits for.
/// Waking it for each would cost more than the message does.
const TICK: Duration = Duration::from_millis(1);
/// It goes on for this many after the last, since a pipeline's receives are several ticks apart.
const LINGERING_TICKS: u32 = 32;
/// A caller that has more to queue on a GPU polls this long, since the GPU may run dry while it is being woken.
const POLLS_FOR: Duration = Duration::from_millis(5);

/// A thread that is posting this send or waiting for this receive, and its stream.
#[derive(Clone, Copy)]
pub(super) struct Caller<'a>(&'a Transfer, &'a RawStream);

impl<'a> Caller<'a> {
    pub fn stream_for(caller: Option<Self>, transfer: &Transfer) -> Option<&'a RawStream> {
        caller.filter(|caller| std::ptr::eq(caller.0, transfer)).map(|caller| caller.1)
    }
}

pub(super) trait Mover: Send {
    /// Moves at most one piece, and says whether it got anywhere within `patience`. An error ends the route.
    fn step(&mut self, shared: &Arc<Shared>, patience: Duration, caller: Option<Caller>) -> Result<bool>;

    /// Leaves the rings, and fails the transfer that it holds. The peer hears of a failure unless `is_orderly`.
    fn stop(&mut self, shared: &Shared, error: &Error, is_orderly: bool);
}

pub(super) struct Driver {
    route: Route,
    mover: Mutex<Box<dyn Mover>>,
    /// Started when the route first needs it.
    thread: Mutex<Option<JoinHandle<()>>>,
    bell: Bell,
    ticks_left: AtomicU32,
    /// The thread will look again within a `TICK`.
    is_ticking: AtomicBool,
    /// Somebody needs the mover to rest for a moment.
    is_paused: AtomicBool,
}

impl Driver {
    pub fn new(route: Route, mover: impl Mover + 'static) -> Self {
        let (thread, bell, ticks_left, is_ticking, is_paused) = Default::default();
        Self { route, mover: Mutex::new(Box::new(mover)), thread, bell, ticks_left, is_ticking, is_paused }
    }

    /// Makes steps on this thread for as long as `transfer` needs them, up to `budget`, unless another thread
    /// is making them. Whatever is left goes to the route's thread.
    #[inline]
    pub fn help(&self, shared: &Arc<Shared>, transfer: &Transfer, budget: Duration, stream: Option<&RawStream>) {
        let Some(mut mover) = self.try_take() else { return };
        self.steps_for(shared, &mut **mover, transfer, budget, stream);
        drop(mover);
        if self.has_work(shared) {
            self.wake(shared);
        }
    }

    /// Lists a send on this route. If it `is_short`, this thread makes the steps that need no wait.
    #[inline]
    pub fn post(&self, shared: &Arc<Shared>, to: usize, send: &Arc<Transfer>, is_short: bool) -> Result<()> {
        let mut mover = is_short.then(|| self.try_take()).flatten();
        if mover.is_none() {
            send.buffer.marked()?;
        }
        let posted = lock(&shared.posted).post_send(to, send);
        match (posted, &mut mover) {
            (Err(error), _) => send.finish(Err(error)),
            (Ok(is_first), Some(mover)) => {
                if is_first {
                    self.steps_for(shared, &mut ***mover, send, Duration::ZERO, Some(&send.buffer.stream));
                }
                send.buffer.marked().inspect_err(|error| self.stop_held(shared, &mut ***mover, error, false))?;
            }
            (Ok(_), None) => {}
        }
        drop(mover);
        if self.has_work(shared) {
            self.wake(shared);
        }
        Ok(())
    }

    #[inline]
    fn steps_for(
        &self,
        shared: &Arc<Shared>,
        mover: &mut dyn Mover,
        transfer: &Transfer,
        budget: Duration,
        stream: Option<&RawStream>,
    ) {
        // What the ring holds already is worth taking even with no time left.
        let (started, mut steps_overdue, caller) = (Instant::now(), 0, stream.map(|stream| Caller(transfer, stream)));
        // A signal handler may close the group, so none may run while this thread holds the mover.
        uninterrupted(|| {
            while transfer.needs_its_route() && steps_overdue < SLOTS && self.has_work(shared) {
                let waited = started.elapsed();
                let (left, polls) = (budget.saturating_sub(waited), caller.is_some() && waited < budget.min(POLLS_FOR));
                steps_overdue += usize::from(left.is_zero());
                match self.step(shared, mover, if polls { Duration::ZERO } else { left }, caller) {
                    true => {}
                    false if polls => std::thread::yield_now(),
                    false => break,
                }
            }
        });
    }

    /// For work that its poster is likely to do itself. The thread takes it on within a `TICK` otherwise.
    #[inline]
    pub fn mention(&self, shared: &Arc<Shared>) {
        self.ticks_left.store(LINGERING_TICKS, Relaxed);
        // The table's lock orders this with the thread: either it sees the work, or we see that it sleeps.
        if !self.is_ticking.load(SeqCst) {
            self.wake(shared);
        }
    }

    pub fn wake(&self, shared: &Arc<Shared>) {
        let mut thread = lock(&self.thread);
        if thread.is_none() && !lock(&shared.posted).is_stopped {
            let (kept, route) = (shared.clone(), self.route);
            match spawn("warpring tagged", move || kept.driver(route).serve(&kept)) {
                Ok(started) => *thread = Some(started),
                Err(error) => self.stop(shared, &error, false),
            }
        }
        self.bell.ring();
    }

    /// Runs `action` while no step is in progress. Only one thread may do so at a time.
    pub fn between_steps(&self, shared: &Arc<Shared>, action: impl FnOnce()) {
        self.is_paused.store(true, SeqCst);
        let mover = lock(&self.mover);
        action();
        self.is_paused.store(false, SeqCst);
        drop(mover);
        self.wake(shared);
    }

    /// Waits for a step in progress. Then no transfer is left on the route.
    pub fn stop(&self, shared: &Shared, error: &Error, is_orderly: bool) {
        self.stop_held(shared, &mut **lock(&self.mover), error, is_orderly);
    }

    /// Comes after the table has been stopped.
    pub fn join(&self) {
        self.bell.ring();
        let thread = lock(&self.thread).take();
        thread.into_iter().for_each(|thread| _ = thread.join());
    }

    fn serve(&self, shared: &Arc<Shared>) {
        loop {
            let mut idle = Idle { driver: self, until_rung: self.bell.sleeper() };
            let taken = wait::until(&mut idle, Duration::MAX, |_| {
                if lock(&shared.posted).is_stopped {
                    return Err(Interrupted);
                }
                // A caller that holds the mover wakes this thread if it leaves any work.
                Ok(self.has_work(shared).then(|| self.try_take()).flatten())
            });
            let Ok(Some(mut mover)) = taken else { return };
            while self.has_work(shared) {
                self.step(shared, &mut **mover, PATIENCE, None);
            }
        }
    }

    #[inline]
    fn step(&self, shared: &Arc<Shared>, mover: &mut dyn Mover, patience: Duration, caller: Option<Caller>) -> bool {
        mover.step(shared, patience, caller).unwrap_or_else(|error| {
            let why_stopped = lock(&shared.posted).why_stopped();
            let error = match (why_stopped, self.route) {
                // The ring's error only follows from it.
                (Some(cause), _) => cause,
                (None, Route::To(peer) | Route::From(peer)) => shared.peers.explain(peer, error),
                (None, Route::Unexpected) => error,
            };
            self.stop_held(shared, mover, &error, matches!(error, Error::Closed { .. }));
            false
        })
    }

    fn stop_held(&self, shared: &Shared, mover: &mut dyn Mover, error: &Error, is_orderly: bool) {
        mover.stop(shared, error, is_orderly);
        lock(&shared.posted).end(self.route, error);
    }

    #[inline]
    fn has_work(&self, shared: &Shared) -> bool {
        !self.is_paused.load(SeqCst) && lock(&shared.posted).has_work(self.route)
    }

    #[inline]
    fn try_take(&self) -> Option<MutexGuard<'_, Box<dyn Mover>>> {
        match self.mover.try_lock() {
            Ok(mover) => Some(mover),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

/// A route's thread with nothing to do. It never polls, since the caller may need the core.
struct Idle<'a> {
    driver: &'a Driver,
    until_rung: UntilRung<'a>,
}

impl Sleeper for Idle<'_> {
    fn pace(&mut self, _: Duration) -> Option<Duration> {
        if self.driver.is_ticking.load(Relaxed) { Some(TICK) } else { self.until_rung.pace(Duration::MAX) }
    }

    fn arm(&mut self) {
        self.until_rung.arm();
        let ticks = self.driver.ticks_left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
        self.driver.is_ticking.store(ticks.is_ok(), SeqCst);
    }

    fn sleep(&mut self, limit: Duration) {
        self.until_rung.sleep(limit);
    }
}

/// `None` if the wait only ran out, which leaves a ring as it was.
#[inline]
pub(super) fn in_time<T>(result: Result<T>) -> Result<Option<T>> {
    if matches!(result, Err(Error::TimedOut { .. })) { Ok(None) } else { result.map(Some) }
}
