//! How a call ends: a status code, a text for its thread, and never a panic.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use warpring::Error;

/// WARPRING_OK, or why a call failed. Later releases may add codes.
pub type warpring_status = i32;

pub const WARPRING_OK: warpring_status = 0;
/// The library panicked. Free the handles that the call was given.
pub const WARPRING_PANIC: warpring_status = 1;
/// A failure that has no code of its own.
pub const WARPRING_OTHER: warpring_status = 2;
/// The peer closed its end. A consumer has by then received every message.
pub const WARPRING_CLOSED: warpring_status = 3;
/// The peer exited without closing, or gave up.
pub const WARPRING_PEER_DIED: warpring_status = 4;
/// A wait outlasted its timeout.
pub const WARPRING_TIMED_OUT: warpring_status = 5;
/// A call that never waits found no room.
pub const WARPRING_FULL: warpring_status = 6;
/// A call that never waits found no message.
pub const WARPRING_EMPTY: warpring_status = 7;
/// The next message is not the one that was asked for, or the ranks of a group called different collectives.
pub const WARPRING_MISMATCH: warpring_status = 8;
/// A live process holds the name.
pub const WARPRING_NAME_IN_USE: warpring_status = 9;
/// The ring's creator turned this process away.
pub const WARPRING_REFUSED: warpring_status = 10;
/// The two sides were built with different layouts.
pub const WARPRING_LAYOUT_VERSION: warpring_status = 11;
/// The peer broke the protocol.
pub const WARPRING_CORRUPT: warpring_status = 12;
/// A bad argument, or a call that the end cannot take in its present state.
pub const WARPRING_INVALID: warpring_status = 13;
/// A request past one of the library's limits.
pub const WARPRING_LIMIT: warpring_status = 14;
/// There is no memory for the ring.
pub const WARPRING_OUT_OF_MEMORY: warpring_status = 15;
/// The handle was made before a fork.
pub const WARPRING_FORKED: warpring_status = 16;
/// The driver, the GPU or the link between two GPUs is missing.
pub const WARPRING_NO_GPU: warpring_status = 17;
/// The CUDA driver reported an error.
pub const WARPRING_CUDA: warpring_status = 18;
/// The operating system reported an error.
pub const WARPRING_OS: warpring_status = 19;

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

pub(crate) struct Failure {
    status: warpring_status,
    text: String,
    rank: Option<usize>,
}

#[cold]
pub(crate) fn invalid(text: impl Into<String>) -> Failure {
    Failure { status: WARPRING_INVALID, text: text.into(), rank: None }
}

#[cold]
pub(crate) fn past_limit(what: &str, found: usize, limit: usize) -> Failure {
    Failure { status: WARPRING_LIMIT, text: format!("{what} is {found}, above the limit of {limit}"), rank: None }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Closed { .. } => WARPRING_CLOSED,
            Error::PeerDied { .. } => WARPRING_PEER_DIED,
            Error::TimedOut { .. } => WARPRING_TIMED_OUT,
            Error::Full => WARPRING_FULL,
            Error::Empty => WARPRING_EMPTY,
            Error::Mismatch { .. } | Error::Disagreement { .. } => WARPRING_MISMATCH,
            Error::NameInUse { .. } => WARPRING_NAME_IN_USE,
            Error::Refused { .. } => WARPRING_REFUSED,
            Error::LayoutVersion { .. } => WARPRING_LAYOUT_VERSION,
            Error::Corrupt { .. } => WARPRING_CORRUPT,
            Error::Invalid { .. } => WARPRING_INVALID,
            Error::Limit { .. } => WARPRING_LIMIT,
            Error::OutOfMemory { .. } => WARPRING_OUT_OF_MEMORY,
            Error::Forked => WARPRING_FORKED,
            Error::NoGpu { .. } => WARPRING_NO_GPU,
            Error::Cuda { .. } => WARPRING_CUDA,
            Error::Os { .. } => WARPRING_OS,
            _ => WARPRING_OTHER,
        };
        let rank = if let Error::PeerDied { rank, .. } = error { rank } else { None };
        Self { status, text: error.to_string(), rank }
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
    static LAST_RANK: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Runs the body of an exported function.
#[inline]
pub(crate) fn guard(body: impl FnOnce() -> Result) -> warpring_status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => WARPRING_OK,
        Ok(Err(failure)) => record(failure),
        Err(payload) => record(panicked(&*payload)),
    }
}

/// Runs the body of a `_free` function.
pub(crate) fn free<T>(handle: Option<Box<T>>) {
    guard(|| {
        drop(handle);
        Ok(())
    });
}

#[cold]
fn panicked(payload: &(dyn Any + Send)) -> Failure {
    let text = payload.downcast_ref::<String>().map(String::as_str).or_else(|| payload.downcast_ref::<&str>().copied());
    Failure {
        status: WARPRING_PANIC,
        text: format!("warpring panicked: {}", text.unwrap_or("no reason was given")),
        rank: None,
    }
}

#[cold]
fn record(failure: Failure) -> warpring_status {
    let text = CString::new(failure.text.replace('\0', " ")).unwrap_or_default();
    // The slot is gone by the time an `atexit` handler calls.
    _ = LAST_ERROR.try_with(|last| last.replace(text));
    LAST_RANK.set(failure.rank);
    failure.status
}

/// Why this thread's latest failed call failed, in UTF-8, or "" if none has. The text is valid until
/// the thread's next call into the library.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The rank that this thread's latest failed call blamed, if that gave WARPRING_PEER_DIED in a group. Otherwise -1.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_last_error_rank() -> i32 {
    LAST_RANK.get().map_or(-1, |rank| rank as i32)
}
