//! What every exported function begins and ends with.

use std::cell::Cell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use warpring::Error;
use warpring::bindings::PerProcess;
use warpring::bindings::nccl::*;

thread_local!(static IS_INSIDE: Cell<bool> = const { Cell::new(false) });

static FAILURE: PerProcess<Mutex<Option<&'static CString>>> = PerProcess::new();

#[inline]
pub fn real() -> &'static Nccl {
    static REAL: LazyLock<Nccl> = LazyLock::new(|| {
        Nccl::open(NEXT.as_ref()).unwrap_or_else(|_| {
            say_once("this library works only under `warpring run`");
            std::process::abort()
        })
    });
    &REAL
}

/// NCCL calls some of its own functions, and the loader sends those here too. They get `untouched`.
#[inline]
pub fn enter(untouched: impl FnOnce() -> Status, body: impl FnOnce() -> Status) -> Status {
    if IS_INSIDE.replace(true) {
        return untouched();
    }
    let status = catch_unwind(AssertUnwindSafe(body)).unwrap_or(INTERNAL_ERROR);
    IS_INSIDE.set(false);
    status
}

/// For a thread of our own.
pub fn stay_inside() {
    IS_INSIDE.set(true);
}

#[inline]
pub fn is_failure(status: Status) -> bool {
    status != SUCCESS && status != IN_PROGRESS
}

/// NCCL's codes name no cause, so this says it too.
#[cold]
pub fn status_of(error: Error) -> Status {
    say_once(&error);
    let (text, last) = (CString::new(error.to_string()).unwrap_or_default(), &mut *lock(FAILURE.get()));
    // A caller may keep the text for any time.
    if *last != Some(&text) {
        *last = Some(Box::leak(Box::new(text)));
    }
    match error {
        Error::Cuda { .. } => CUDA_ERROR,
        Error::Disagreement { .. } | Error::Invalid { .. } | Error::Forked => INVALID_USAGE,
        _ => REMOTE_ERROR,
    }
}

/// NCCL's own failure is the last from now on.
#[inline]
pub fn from_real(status: Status) -> Status {
    if is_failure(status) {
        *lock(FAILURE.get()) = None;
    }
    status
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_: Comm) -> *const c_char {
    lock(FAILURE.get()).map_or_else(|| real().last_error(), |text| text.as_ptr())
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
