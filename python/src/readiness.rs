//! What the calls of an event loop share. Each is an *attempt*, which does all of its work or none, and never waits.

use std::os::fd::{AsRawFd, RawFd};

use pyo3::exceptions::{PyBlockingIOError, PyTimeoutError};
use pyo3::prelude::*;
use warpring::Readiness;
use warpring::bindings::raise_readiness;

use crate::errors::{Failure, Outcome};
use crate::guarded::Guarded;

/// A value with a descriptor.
pub trait Watched: Send {
    fn readiness(&mut self) -> warpring::Result<Readiness>;

    /// Makes the descriptor say whether the usual call would wait. An error only raises it.
    fn refresh(&mut self);
}

/// What an attempt gives if it must be made again once the descriptor is readable. No message is this object.
pub fn not_yet(py: Python) -> Bound<PyAny> {
    py.Ellipsis().into_bound(py)
}

/// Nothing announces the end of another thread's call, so the loop tries again after a pause.
pub fn unless_busy<T>(py: Python, outcome: Outcome<T>) -> Outcome<T> {
    outcome.map_err(|Failure(error)| match error.is_instance_of::<PyTimeoutError>(py) {
        true => PyBlockingIOError::new_err("another thread is in a call on it").into(),
        false => Failure(error),
    })
}

impl<T: Watched> Guarded<T> {
    /// Any call may disarm the descriptor. So after each, one that `is_public` is refreshed. The package's own waits
    /// ask again by themselves, and are only woken.
    pub fn descriptor(&self, py: Python, is_public: bool) -> Outcome<RawFd> {
        let number = self.attempt(py, |value| {
            let number = value.readiness()?.as_raw_fd();
            if is_public {
                value.refresh();
            }
            Ok(number)
        })?;
        self.after_each_call(|known| match is_public {
            true => T::refresh,
            false => known.unwrap_or(|value| _ = value.readiness().inspect(raise_readiness)),
        });
        Ok(number)
    }

    /// Runs `work` if no other thread is in a call, and leaves the descriptor as `work` left it.
    #[inline]
    pub fn attempt<R: Send>(&self, py: Python, work: impl FnOnce(&mut T) -> Outcome<R> + Send) -> Outcome<R> {
        unless_busy(py, self.turn(py, Default::default()))?.with_nothing_after().run(work)
    }
}
