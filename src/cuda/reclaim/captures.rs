//! A *fence* is an event behind all the work of a GPU's context. Recording one spoils a capture in any thread, and the
//! driver cannot be asked whether there is one. A binding can tell us, if its framework makes the captures.

use std::sync::Mutex;

use crate::os::fork::PerProcess;
use crate::os::lock;

/// How many are under way, or `None` if nobody says.
static CAPTURES: PerProcess<Mutex<Option<usize>>> = PerProcess::new();

/// From now on the caller reports this process's captures.
pub fn watch_captures() {
    lock(CAPTURES.get()).get_or_insert(0);
}

/// It comes before a capture begins, and after it has ended.
pub fn note_capture(begins: bool) {
    let mut captures = lock(CAPTURES.get());
    *captures = Some(captures.unwrap_or(0).saturating_add_signed(if begins { 1 } else { -1 }));
}

pub(crate) fn are_watched() -> bool {
    lock(CAPTURES.get()).is_some()
}

/// Runs `work` unless a capture is under way, and lets none begin meanwhile. If nobody says, it goes by
/// `presumes_none`.
pub(crate) fn outside<T>(presumes_none: bool, work: impl FnOnce() -> T) -> Option<T> {
    let captures = lock(CAPTURES.get());
    captures.map_or(presumes_none, |count| count == 0).then(work)
}
