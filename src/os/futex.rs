//! Futexes on words that are shared between processes.

use std::sync::atomic::AtomicU32;
use std::time::Duration;

use nix::libc;
use nix::sys::time::TimeSpec;

/// Sleeps while `word` holds `value`. It may return early, on a signal for one.
pub(crate) fn wait(word: &AtomicU32, value: u32, limit: Duration) {
    let limit = TimeSpec::from(limit);
    // SAFETY: both pointers outlive the call.
    unsafe {
        libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, value, limit.as_ref() as *const libc::timespec)
    };
}

pub(crate) fn wake(word: &AtomicU32) {
    // SAFETY: the pointer outlives the call.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
}
