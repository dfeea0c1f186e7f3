//! Which threads are inside the CUDA driver.
//!
//! A thread that waits for a held stream makes no next call, while one that sleeps or computes will. Only its stack
//! tells them apart, and only the thread itself can copy that, so it is sent a signal.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicUsize};
use std::time::Duration;

use nix::libc;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use nix::unistd::{getpid, gettid};
use warpring::bindings::poll_until;

use super::stacks::Snapshot;
use crate::sync::lock;

pub type ThreadId = i32;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Thread {
    pub id: ThreadId,
    /// The number by which Python knows it.
    pub handle: usize,
}

impl Thread {
    pub fn current() -> Self {
        Self { id: gettid().as_raw(), handle: nix::sys::pthread::pthread_self() as usize }
    }

    pub fn is_main(self) -> bool {
        self.id == getpid().as_raw()
    }

    /// It runs `backward()` for another thread, and passes its exceptions on.
    pub fn is_autograd(self) -> bool {
        name_of(self.id).starts_with(AUTOGRAD)
    }
}

/// How PyTorch's names for those threads start.
pub const AUTOGRAD: &str = "pt_autograd";

/// It is ignored by default, so one that arrives late does no harm.
const QUESTION: Signal = Signal::SIGURG;
/// A thread that is waiting for a core takes a while.
const ANSWER_WITHIN: Duration = Duration::from_millis(100);

/// The thread that is to answer, which negates this once it has.
static ASKED: AtomicI32 = AtomicI32::new(0);
static HANDLE: AtomicUsize = AtomicUsize::new(0);
static STACK: Snapshot = Snapshot::new();

extern "C" fn answer(_: i32, _: *mut libc::siginfo_t, context: *mut c_void) {
    let Thread { id: me, handle } = Thread::current();
    if ASKED.load(Relaxed) == me {
        // SAFETY: it is this handler's context.
        unsafe { STACK.take(context.cast()) };
        HANDLE.store(handle, Relaxed);
        _ = ASKED.compare_exchange(me, -me, Release, Relaxed);
    }
}

fn driver_code() -> Vec<Range<usize>> {
    let range = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
    };
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    String::from_utf8_lossy(&maps).lines().filter(|line| line.contains("/libcuda.so")).filter_map(range).collect()
}

/// Those of `threads` that are in the driver now. It leaves out the caller, and any that does not answer.
pub fn in_driver(threads: impl IntoIterator<Item = ThreadId>) -> Vec<Thread> {
    static DRIVER: Mutex<Vec<Range<usize>>> = Mutex::new(Vec::new());
    let mut driver = lock(&DRIVER);
    if driver.is_empty() {
        *driver = driver_code();
    }
    let ours = SigAction::new(SigHandler::SigAction(answer), SaFlags::SA_RESTART, SigSet::empty());
    // SAFETY: the handler only reads its own stack and stores to atomics.
    let Ok(theirs) = (unsafe { sigaction(QUESTION, &ours) }) else { return Vec::new() };
    let is_in_driver = |&thread: &ThreadId| {
        ASKED.store(thread, Relaxed);
        // SAFETY: it takes no pointers.
        let is_sent = unsafe { libc::syscall(libc::SYS_tgkill, getpid().as_raw(), thread, QUESTION as i32) } == 0;
        let answered = || Ok((ASKED.load(Acquire) == -thread).then_some(()));
        is_sent
            && matches!(poll_until(ANSWER_WITHIN, answered), Ok(Some(())))
            && STACK.frames().iter().any(|frame| driver.iter().any(|code| code.contains(frame)))
    };
    let found = threads.into_iter().filter(|&thread| thread != gettid().as_raw()).filter(is_in_driver);
    let found = found.map(|id| Thread { id, handle: HANDLE.load(Relaxed) }).collect();
    // SAFETY: it was the handler before.
    _ = unsafe { sigaction(QUESTION, &theirs) };
    found
}

/// This process's threads whose names `wanted` accepts.
pub fn named(wanted: impl Fn(&str) -> bool) -> Vec<ThreadId> {
    let tasks = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let ids = tasks.filter_map(|task| task.file_name().to_str()?.parse().ok());
    ids.filter(|&thread| wanted(&name_of(thread))).collect()
}

fn name_of(thread: ThreadId) -> String {
    std::fs::read_to_string(format!("/proc/self/task/{thread}/comm")).unwrap_or_default()
}
