//! Lets the Python package end a long wait, for Ctrl-C or for a close on another thread.

use std::cell::Cell;
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use crate::Error;

/// A wait was told to end.
pub(crate) struct Interrupted;

impl From<Interrupted> for Error {
    fn from(_: Interrupted) -> Self {
        Self::Interrupted
    }
}

/// Well inside the 200 ms in which Ctrl-C must end a wait, and far under 1% of a core.
const ASK_EVERY: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
struct Scope {
    should_stop: NonNull<dyn Fn() -> bool>,
    asked: Option<Instant>,
    deadline: Option<Instant>,
}

thread_local!(static SCOPE: Cell<Option<Scope>> = const { Cell::new(None) });

/// Every sleep goes through this first. It says how long that sleep may last.
pub(crate) fn allow(nap: Duration) -> Result<Duration, Interrupted> {
    let Some(mut scope) = SCOPE.get() else { return Ok(nap) };
    let now = Instant::now();
    // Asking can cost the interpreter's lock, so a short wait never does.
    if now - *scope.asked.get_or_insert(now) >= ASK_EVERY / 2 {
        scope.asked = Some(now);
        // SAFETY: `interruptible` takes the scope away before the closure goes.
        if unsafe { scope.should_stop.as_ref() }() {
            return Err(Interrupted);
        }
    }
    SCOPE.set(Some(scope));
    match scope.deadline.map_or(ASK_EVERY, |deadline| deadline.saturating_duration_since(now)) {
        Duration::ZERO => Err(Interrupted),
        left => Ok(nap.min(left).min(ASK_EVERY)),
    }
}

/// For work that took long without sleeping, before its last step.
pub(crate) fn ask() -> Result<(), Interrupted> {
    // SAFETY: as in `allow`.
    if SCOPE.get().is_some_and(|scope| unsafe { scope.should_stop.as_ref() }()) { Err(Interrupted) } else { Ok(()) }
}

/// Runs `work`. A wait in it ends with `Error::Interrupted` soon after `should_stop` says so.
pub fn interruptible<T>(should_stop: &dyn Fn() -> bool, work: impl FnOnce() -> T) -> T {
    // SAFETY: only the lifetime changes, and `Restore` ends the pointer's use within it.
    let should_stop: &'static dyn Fn() -> bool = unsafe { std::mem::transmute(should_stop) };
    let _outer = Restore(SCOPE.replace(Some(Scope { should_stop: should_stop.into(), asked: None, deadline: None })));
    work()
}

/// Inside `interruptible`, also ends `work`'s waits once `timeout` has passed.
pub fn interrupt_after<T>(timeout: Duration, work: impl FnOnce() -> T) -> T {
    let deadline = Instant::now().checked_add(timeout);
    let _outer = Restore(SCOPE.replace(SCOPE.get().map(|scope| Scope { deadline, ..scope })));
    work()
}

/// Runs `work` with nothing able to end its waits.
#[inline]
pub(crate) fn uninterrupted<T>(work: impl FnOnce() -> T) -> T {
    let _outer = Restore(SCOPE.take());
    work()
}

struct Restore(Option<Scope>);

impl Drop for Restore {
    fn drop(&mut self) {
        SCOPE.set(self.0);
    }
}
