//! One call at a time on a Rust value, without the interpreter's lock, until Ctrl-C or a close.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, Thread, ThreadId};
use std::time::{Duration, Instant};

use nix::unistd::{getpid, gettid};
use pyo3::exceptions::{PyKeyboardInterrupt, PyTimeoutError};
use pyo3::prelude::*;
use warpring::bindings::{explain_waits, fork_generation, interrupt_after, interruptible, park_until};

use crate::errors::{Failure, Outcome};
use crate::exceptions::{Closed, Error};
use crate::holds;
use crate::sync::lock;

pub fn closed_here() -> PyErr {
    Closed::new_err("it was closed in this process")
}

/// Runs `work` with the interpreter's lock released. A signal handler's exception ends its waits.
pub fn waiting<R: Send>(py: Python, closing: &AtomicBool, work: impl FnOnce() -> Outcome<R> + Send) -> Outcome<R> {
    waiting_on(py, false, closing, work)
}

/// The same. A held stream could keep work that `uses_gpu` from ending, so that counts as blocked on it.
pub fn waiting_on<R: Send>(
    py: Python,
    uses_gpu: bool,
    closing: &AtomicBool,
    work: impl FnOnce() -> Outcome<R> + Send,
) -> Outcome<R> {
    waiting_unless(py, uses_gpu, || closing.load(Relaxed), work)
}

#[inline]
fn waiting_unless<R: Send>(
    py: Python,
    uses_gpu: bool,
    is_closing: impl Fn() -> bool + Send,
    work: impl FnOnce() -> Outcome<R> + Send,
) -> Outcome<R> {
    py.detach(move || {
        let raised = Cell::new(None);
        let should_stop = || {
            if uses_gpu {
                holds::note_waiting();
            }
            let reason = if is_closing() {
                Some(closed_here())
            } else {
                // Only the main thread runs handlers, and another must not take the lock while Python exits.
                (gettid() == getpid()).then(|| Python::attach(raised_by_signal)).flatten()
            };
            reason.or_else(crate::watch::objection).map(|reason| raised.set(Some(reason))).is_some()
        };
        let outcome = interruptible(&should_stop, work);
        raised.take().map_or(outcome, |reason| Err(Failure(reason)))
    })
}

fn raised_by_signal(py: Python) -> Option<PyErr> {
    let raised = py.check_signals().err()?;
    // Now, while the wait that it ends is still in the log.
    if raised.is_instance_of::<PyKeyboardInterrupt>(py) {
        explain_waits();
    }
    Some(raised)
}

/// Ends `work`'s waits after `timeout`, for calls that take none of their own.
pub fn within(timeout: Duration, what: &str, work: impl FnOnce() -> warpring::Result<()>) -> Outcome {
    let started = Instant::now();
    match interrupt_after(timeout, work) {
        Err(warpring::Error::Interrupted) if started.elapsed() >= timeout => {
            Err(PyTimeoutError::new_err(format!("timed out after {timeout:?} waiting for {what}")).into())
        }
        done => Ok(done?),
    }
}

/// Threads take their turns in the order in which they came.
struct Turns<T> {
    holder: Option<ThreadId>,
    waiting: VecDeque<Thread>,
    /// A signal handler closed the value in the middle of its own thread's call.
    is_abandoned: bool,
    after_each_call: Option<fn(&mut T)>,
}

impl<T> Turns<T> {
    fn wake_next(&self) {
        self.waiting.front().inspect(|next| next.unpark());
    }
}

pub struct Guarded<T> {
    /// Locked only by the thread whose turn it is.
    value: Mutex<Option<T>>,
    turns: Mutex<Turns<T>>,
    closing: AtomicBool,
    generation: u64,
    abandon: fn(T),
    uses_gpu: bool,
}

/// One thread's hold on the value, for a call of several steps.
pub struct Turn<'a, T: Send> {
    guarded: &'a Guarded<T>,
    py: Python<'a>,
    after: Option<fn(&mut T)>,
}

impl<T: Send> Turn<'_, T> {
    pub fn with_nothing_after(mut self) -> Self {
        self.after = None;
        self
    }

    #[inline]
    pub fn run<R: Send>(&self, work: impl FnOnce(&mut T) -> Outcome<R> + Send) -> Outcome<R> {
        let guarded = self.guarded;
        waiting_on(self.py, guarded.uses_gpu, &guarded.closing, || {
            work(lock(&guarded.value).as_mut().filter(|_| !guarded.is_closed()).ok_or_else(closed_here)?)
        })
    }

    /// Gives the value to `work`. From then on it counts as closed.
    pub fn finish<R: Send>(self, work: impl FnOnce(T) -> Outcome<R> + Send) -> Outcome<R> {
        let guarded = self.guarded;
        if guarded.closing.swap(true, Relaxed) {
            return Err(closed_here().into());
        }
        waiting_on(self.py, guarded.uses_gpu, &false.into(), || {
            let value = lock(&guarded.value).take();
            work(value.ok_or_else(closed_here)?)
        })
    }
}

/// As `Turn::run`, on all of their values at once. There must be some.
pub fn run_all<T: Send, R: Send>(turns: &[Turn<T>], work: impl FnOnce(Vec<&mut T>) -> Outcome<R> + Send) -> Outcome<R> {
    let all = &Vec::from_iter(turns.iter().map(|turn| turn.guarded));
    let is_closing = || all.iter().any(|guarded| guarded.is_closed());
    waiting_unless(turns[0].py, all.iter().any(|guarded| guarded.uses_gpu), is_closing, || {
        let mut locked = Vec::from_iter(all.iter().map(|guarded| lock(&guarded.value)));
        let values = locked.iter_mut().map(|value| value.as_mut()).collect::<Option<_>>();
        work(values.filter(|_| !is_closing()).ok_or_else(closed_here)?)
    })
}

impl<T: Send> Drop for Turn<'_, T> {
    #[inline]
    fn drop(&mut self) {
        let guarded = self.guarded;
        if let Some(after) = self.after {
            self.py.detach(|| lock(&guarded.value).as_mut().map(after));
        }
        let mut turns = lock(&guarded.turns);
        turns.holder = None;
        turns.wake_next();
        if turns.is_abandoned {
            drop(turns);
            self.py.detach(|| lock(&guarded.value).take().map(guarded.abandon));
        }
    }
}

impl<T: Send> Guarded<T> {
    pub fn new(value: T) -> Self {
        Self::abandoned_by(value, drop)
    }

    /// `abandon` ends a value that a signal handler closes in the middle of a call.
    pub fn abandoned_by(value: T, abandon: fn(T)) -> Self {
        let (value, generation) = (Mutex::new(Some(value)), fork_generation());
        let turns = Turns { holder: None, waiting: VecDeque::new(), is_abandoned: false, after_each_call: None };
        Self { value, turns: turns.into(), closing: false.into(), generation, abandon, uses_gpu: false }
    }

    pub fn on(self, gpu: Option<warpring::Gpu>) -> Self {
        Self { uses_gpu: gpu.is_some(), ..self }
    }

    /// `choose` is given the step so far, and gives the one that ends every call from now on.
    pub fn after_each_call(&self, choose: impl FnOnce(Option<fn(&mut T)>) -> fn(&mut T)) {
        let step = &mut lock(&self.turns).after_each_call;
        *step = Some(choose(*step));
    }

    pub fn is_closed(&self) -> bool {
        self.closing.load(Relaxed)
    }

    pub fn refuse_forked(&self) -> Outcome {
        if self.generation == fork_generation() { Ok(()) } else { Err(warpring::Error::Forked.into()) }
    }

    /// `timeout` bounds the wait for other threads' calls.
    #[inline]
    pub fn turn<'a>(&'a self, py: Python<'a>, timeout: Duration) -> Outcome<Turn<'a, T>> {
        self.refuse_forked()?;
        let (me, mut turns) = (thread::current(), lock(&self.turns));
        if turns.holder.is_none() && turns.waiting.is_empty() {
            turns.holder = Some(me.id());
            return Ok(Turn { guarded: self, py, after: turns.after_each_call });
        }
        if turns.holder == Some(me.id()) || turns.waiting.iter().any(|thread| thread.id() == me.id()) {
            return Err(Error::new_err("a signal handler cannot use the end whose call it interrupted").into());
        }
        turns.waiting.push_back(me);
        drop(turns);
        self.await_turn(py, &self.closing, timeout)
    }

    /// Every thread takes them in the order of their addresses, so that no two wait for each other.
    pub fn turns<'a>(all: &[&'a Self], py: Python<'a>, timeout: Duration) -> Outcome<Vec<Turn<'a, T>>> {
        let mut order = Vec::from_iter(0..all.len());
        order.sort_by_key(|&at| std::ptr::from_ref(all[at]));
        let taken = order.into_iter().map(|at| Ok((at, all[at].turn(py, timeout)?)));
        Ok(taken.collect::<Outcome<BTreeMap<_, _>>>()?.into_values().collect())
    }

    /// This thread is in the line.
    #[cold]
    fn await_turn<'a>(&'a self, py: Python<'a>, closing: &AtomicBool, timeout: Duration) -> Outcome<Turn<'a, T>> {
        let me = thread::current().id();
        let take = || {
            let mut turns = lock(&self.turns);
            let is_next = turns.holder.is_none() && turns.waiting.front().is_some_and(|next| next.id() == me);
            is_next.then(|| turns.holder = Some(me))
        };
        let taken = waiting(py, closing, || Ok(park_until(timeout, take)?));
        let mut turns = lock(&self.turns);
        if let Some(place) = turns.waiting.iter().position(|thread| thread.id() == me) {
            turns.waiting.remove(place);
        }
        turns.wake_next();
        let after = turns.after_each_call;
        drop(turns);
        taken?.ok_or_else(|| PyTimeoutError::new_err("timed out waiting for another thread's call"))?;
        Ok(Turn { guarded: self, py, after })
    }

    /// A call of one step.
    #[inline]
    pub fn run<R: Send>(
        &self,
        py: Python,
        timeout: Duration,
        work: impl FnOnce(&mut T) -> Outcome<R> + Send,
    ) -> Outcome<R> {
        self.turn(py, timeout)?.run(work)
    }

    /// Ends any call in progress and gives the value to `finish`, unless it is closed already.
    pub fn close(&self, py: Python, finish: impl FnOnce(T) -> Outcome + Send) -> Outcome {
        if self.closing.swap(true, Relaxed) || self.refuse_forked().is_err() {
            return Ok(());
        }
        let (me, mut turns, never) = (thread::current(), lock(&self.turns), AtomicBool::new(false));
        if turns.holder == Some(me.id()) {
            turns.is_abandoned = true;
            return Ok(());
        }
        turns.waiting.push_front(me);
        drop(turns);
        // A second close does nothing, so if this one is interrupted the holder must end the value.
        let _turn =
            self.await_turn(py, &never, Duration::MAX).inspect_err(|_| lock(&self.turns).is_abandoned = true)?;
        waiting_on(py, self.uses_gpu, &never, || {
            let value = lock(&self.value).take();
            value.map_or(Ok(()), finish)
        })
    }
}
