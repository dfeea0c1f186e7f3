//! Counts of this thread's driver calls, for tests of what a call costs.

use std::cell::Cell;

thread_local! {
    pub(crate) static LAUNCHES: Cell<u64> = const { Cell::new(0) };
    pub(crate) static READS: Cell<u64> = const { Cell::new(0) };
}

#[inline]
pub(super) fn count(calls: &'static std::thread::LocalKey<Cell<u64>>) {
    if cfg!(feature = "internals") {
        calls.set(calls.get() + 1);
    }
}
