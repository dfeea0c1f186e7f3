//! One call at a time on a Rust value, without the interpreter's lock, until Ctrl-C or a close.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};

use nix::unistd::{getpid, gettid};
use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use warpring::bindings::{fork_generation, interrupt_after, interruptible, poll_until};

use crate::errors::{Closed, Error, Failure, Outcome};

fn closed_here() -> PyErr {
    Closed::new_err("it was closed in this process")
}

/// Runs `work` with the interpreter's lock released. A signal handler's exception ends its waits.
pub fn waiting<R: Send>(py: Python, closing: &AtomicBool, work: impl FnOnce() -> Outcome<R> + Send) -> Outcome<R> {
    py.detach(|| {
        let raised = Cell::new(None);
        let should_stop = || {
            let reason = if closing.load(Relaxed) {
                Some(closed_here())
            } else {
                // Only the main thread runs handlers, and another must not take the lock while Python exits.
                (gettid() == getpid()).then(|| Python::attach(|py| py.check_signals().err())).flatten()
            };
            reason.map(|reason| raised.set(Some(reason))).is_some()
        };
        let outcome = interruptible(&should_stop, work);
        raised.take().map_or(outcome, |reason| Err(Failure(reason)))
    })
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

fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark) as usize)
}

pub struct Guarded<T> {
    value: Mutex<Option<T>>,
    /// The thread that holds `value`, which may come back through a signal handler.
    holder: AtomicUsize,
    closing: AtomicBool,
    generation: u64,
    /// Ends a value that a signal handler closed in the middle of a call.
    abandon: fn(T),
}

struct Held<'a, T>(MutexGuard<'a, Option<T>>, &'a AtomicUsize);

impl<T> Drop for Held<'_, T> {
    fn drop(&mut self) {
        self.1.store(0, Relaxed);
    }
}

impl<T: Send> Guarded<T> {
    pub fn new(value: T) -> Self {
        Self::abandoned_by(value, drop)
    }

    pub fn abandoned_by(value: T, abandon: fn(T)) -> Self {
        let (value, generation) = (Mutex::new(Some(value)), fork_generation());
        Self { value, holder: 0.into(), closing: false.into(), generation, abandon }
    }

    pub fn is_closed(&self) -> bool {
        self.closing.load(Relaxed)
    }

    pub fn refuse_forked(&self) -> Outcome {
        if self.generation == fork_generation() { Ok(()) } else { Err(warpring::Error::Forked.into()) }
    }

    /// `timeout` bounds the wait for another thread's call.
    #[inline]
    pub fn run<R: Send>(
        &self,
        py: Python,
        timeout: Duration,
        work: impl FnOnce(&mut T) -> Outcome<R> + Send,
    ) -> Outcome<R> {
        self.refuse_forked()?;
        waiting(py, &self.closing, || {
            let mut held = self.hold(timeout)?;
            let outcome = work(held.0.as_mut().filter(|_| !self.is_closed()).ok_or_else(closed_here)?);
            // A handler on this thread cannot take the value itself.
            if let Some(value) = held.0.take_if(|_| self.is_closed() && self.holder.load(Relaxed) == 0) {
                (self.abandon)(value);
            }
            outcome
        })
    }

    /// Ends any call in progress and gives the value to `finish`, unless it is closed already.
    pub fn close(&self, py: Python, finish: impl FnOnce(T) -> Outcome + Send) -> Outcome {
        if self.closing.swap(true, Relaxed) || self.refuse_forked().is_err() {
            return Ok(());
        }
        if self.holder.compare_exchange(this_thread(), 0, Relaxed, Relaxed).is_ok() {
            return Ok(());
        }
        waiting(py, &AtomicBool::new(false), || {
            let value = self.hold(Duration::MAX)?.0.take();
            value.map_or(Ok(()), finish)
        })
    }

    #[inline]
    fn hold(&self, timeout: Duration) -> Outcome<Held<'_, T>> {
        let try_lock = || match self.value.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        };
        let guard = match try_lock() {
            Some(guard) => guard,
            None if self.holder.load(Relaxed) == this_thread() => {
                return Err(Error::new_err("a signal handler cannot use the end whose call it interrupted").into());
            }
            None => poll_until(timeout, || Ok(try_lock()))?
                .ok_or_else(|| PyTimeoutError::new_err("timed out waiting for another thread's call"))?,
        };
        self.holder.store(this_thread(), Relaxed);
        Ok(Held(guard, &self.holder))
    }
}
