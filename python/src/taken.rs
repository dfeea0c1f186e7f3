//! The steps between taking a message and returning it. Some of them run Python code, where a signal handler may raise.

use std::ffi::{c_int, c_void};

use pyo3::prelude::*;

/// More than one signal may come.
const ATTEMPTS: usize = 4;

/// Runs `step` until it succeeds, so it must be harmless to repeat. An exception that does not come again was a
/// handler's. It is raised once the call has returned, as if its signal had come a moment later.
#[inline]
pub fn persist<T>(py: Python, step: impl Fn() -> PyResult<T>) -> PyResult<T> {
    step().or_else(|first| match (1..ATTEMPTS).find_map(|_| step().ok()) {
        Some(done) => Ok((raise_later(py, first), done).1),
        None => Err(first),
    })
}

#[cold]
fn raise_later(py: Python, error: PyErr) {
    extern "C" fn raise(error: *mut c_void) -> c_int {
        // SAFETY: it is the reference from below.
        Python::attach(|py| PyErr::from_value(unsafe { Bound::from_owned_ptr(py, error.cast()) }).restore(py));
        -1
    }
    // Only the main thread runs handlers. Elsewhere it was a failure that has passed.
    if nix::unistd::gettid() == nix::unistd::getpid() {
        // SAFETY: the interpreter is running, and `raise` takes over the reference.
        unsafe { pyo3::ffi::Py_AddPendingCall(Some(raise), error.into_value(py).into_ptr().cast()) };
    }
}
