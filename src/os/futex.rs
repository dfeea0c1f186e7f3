//! Futexes on words that are shared between processes.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use nix::errno::Errno;
use nix::libc;
use nix::sys::time::TimeSpec;
use nix::time::ClockId;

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

/// A word and the value at which to sleep, as `futex_waitv` takes them. A word that has gone only ends the sleep.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Awaited {
    value: u64,
    address: u64,
    flags: u32,
    reserved: u32,
}

impl Awaited {
    pub fn new(word: &AtomicU32, value: u32) -> Self {
        const FUTEX2_SIZE_U32: u32 = 2;
        Self { value: value.into(), address: word.as_ptr() as u64, flags: FUTEX2_SIZE_U32, reserved: 0 }
    }
}

/// How many words `wait_for_any` takes: one before Linux 5.16.
pub(crate) fn most_awaited() -> usize {
    static MOST: LazyLock<usize> = LazyLock::new(|| {
        // SAFETY: an empty list is refused unread.
        let refused = Errno::result(unsafe { libc::syscall(libc::SYS_futex_waitv, 0usize, 0, 0, 0usize, 0) });
        if refused == Err(Errno::EINVAL) { 128 } else { 1 }
    });
    *MOST
}

/// Sleeps while every word holds its value. It may return early.
pub(crate) fn wait_for_any(words: &[Awaited], limit: Duration) {
    let limit = TimeSpec::from(limit.min(Duration::from_secs(3600)));
    if let [Awaited { value, address, .. }] = *words {
        // SAFETY: the kernel checks the address, and the limit outlives the call.
        unsafe { libc::syscall(libc::SYS_futex, address, libc::FUTEX_WAIT, value as u32, &raw const limit) };
    } else if let Ok(now) = ClockId::CLOCK_MONOTONIC.now() {
        let (deadline, clock) = (now + limit, libc::CLOCK_MONOTONIC);
        // SAFETY: as above.
        unsafe { libc::syscall(libc::SYS_futex_waitv, words.as_ptr(), words.len(), 0, &raw const deadline, clock) };
    }
}
