//! Telling a Python program that a call has failed on the GPU, and only then letting the held stream go.
//!
//! A thread that makes a call is told by its exception. One that is blocked on the stream makes none, so the
//! exception is made ready for it first. The main thread then gets it too, since it could read the output next.

mod raising;
mod stacks;
mod threads;

use std::collections::HashMap;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::unistd::getpid;
use pyo3::prelude::*;
use threads::{Thread, ThreadId};
use warpring::Error;
use warpring::bindings::{FailureHold, Notifier, Release};

use crate::exceptions::exception_of;
use crate::frameworks::{current_stream, stream_of};
use crate::sync::lock;

/// A thread that only launches kernels is not found in the driver this often in a row.
const LOOKS_WHILE_BLOCKED: u32 = 4;
const LONGER_THAN_A_LAUNCH: Duration = Duration::from_millis(1);
/// The interpreter's lock changes hands every 5 ms, unless its holder is in native code.
const LOCK_WITHIN: Duration = Duration::from_millis(100);
/// A long wait of the library's own reports every 50 ms.
const STILL_WAITING: Duration = Duration::from_millis(75);

/// When each thread last waited in a call that a held stream could keep from ending.
static WAITING: Mutex<Vec<(Thread, Instant)>> = Mutex::new(Vec::new());

/// From now on the streams of this process are let go by telling Python's threads.
pub fn install() {
    Release::ByBinding(|| Box::<Watcher>::default()).use_in_this_process();
}

pub fn note_waiting() {
    let (mut waiting, me) = (lock(&WAITING), Thread::current());
    waiting.retain(|&(thread, when)| thread != me && when.elapsed() < STILL_WAITING);
    waiting.push((me, Instant::now()));
}

fn reported_by(error: &Error, is_to_main: impl Fn() -> bool) -> Vec<Arc<FailureHold>> {
    FailureHold::all().into_iter().filter(|hold| hold.is_reported_by(error, &is_to_main)).collect()
}

/// The exception for an error that this thread is about to raise. It lets the streams go that the error reports.
pub fn raise(error: Error) -> PyErr {
    let error = first_cause(error);
    note_raised(&error);
    exception_of(error)
}

/// A call that failed behind another raises that one's error, if this thread is about to get it anyway.
fn first_cause(error: Error) -> Error {
    let may_follow = matches!(error, Error::PeerDied { .. }) && Thread::current().is_main();
    may_follow.then(|| Python::try_attach(raising::take_from_main)).flatten().flatten().unwrap_or(error)
}

/// This thread is about to raise `error`.
pub fn note_raised(error: &Error) {
    let is_to_main = || Thread::current().is_main() || Thread::current().is_autograd();
    let holds = reported_by(error, is_to_main);
    if holds.is_empty() {
        return;
    }
    Python::try_attach(|py| {
        // The backend's own threads only store an error, and the program may not ask for it in time.
        if !is_to_main() && raising::is_own_thread(py).unwrap_or(false) {
            return;
        }
        if is_to_main() {
            raising::cancel_in_main();
        }
        if holds.iter().any(|hold| hold.is_stalled()) {
            _ = tell_other_threads(py, error, is_to_main());
        }
        FailureHold::free_told(&holds);
        for (hold, gpu) in FailureHold::all().iter().filter_map(|hold| Some((hold, hold.replayed_on()?))) {
            let Ok((stream, _owner)) = current_stream(py, gpu) else { continue };
            // A context that refuses this runs no replay either.
            _ = py.detach(|| hold.catch_up(&stream_of(stream)));
        }
    });
}

/// For a hold that is about to go with its group, though the program has not heard of its failure.
pub fn tell_everyone(hold: &FailureHold) {
    let Some(cause) = hold.stalled_by() else { return };
    Python::try_attach(|py| {
        _ = tell_other_threads(py, &cause, true);
        raising::in_main(&cause, Vec::new());
        FailureHold::free_told(&reported_by(&cause, || true));
    });
}

/// Those that are blocked.
fn tell_other_threads(py: Python, error: &Error, main_knows: bool) -> PyResult<()> {
    let mut blocked = threads::in_driver(raising::python_threads(py)?);
    if !blocked.is_empty() {
        std::thread::sleep(LONGER_THAN_A_LAUNCH);
        blocked = threads::in_driver(blocked.iter().map(|thread| thread.id));
    }
    if !main_knows && blocked.iter().any(|thread| thread.is_main()) {
        raising::in_main(error, Vec::new());
    }
    raising::in_threads(py, error, &blocked)
}

/// Runs `job` on a thread of its own, which may wait for the interpreter's lock for ever.
pub fn with_interpreter<T: Send + 'static>(job: impl FnOnce(Python) -> PyResult<T> + Send + 'static) -> Receiver<T> {
    let (done, result) = mpsc::channel();
    let run = move || Python::try_attach(|py| job(py).ok()).flatten().map(|value| done.send(value).is_ok());
    _ = std::thread::Builder::new().name("warpring tell".into()).spawn(run);
    result
}

/// Looks for threads that are blocked, while one stream is held.
#[derive(Default)]
struct Watcher {
    python_threads: Vec<ThreadId>,
    /// A request for those that has not been answered.
    census: Option<Receiver<Vec<ThreadId>>>,
    looks_while_blocked: HashMap<Thread, u32>,
}

impl Watcher {
    /// Says whether the interpreter's lock could be had.
    fn take_census(&mut self) -> bool {
        let patience = if self.census.is_some() { Duration::ZERO } else { LOCK_WITHIN };
        let census = self.census.get_or_insert_with(|| with_interpreter(raising::python_threads));
        match census.recv_timeout(patience) {
            Err(mpsc::RecvTimeoutError::Timeout) => false,
            answer => {
                self.census = None;
                answer.map(|found| self.python_threads = found).is_ok()
            }
        }
    }

    fn find_blocked(&mut self) -> Vec<Thread> {
        let mut candidates = [
            vec![getpid().as_raw()],
            self.python_threads.clone(),
            threads::named(|name| name.starts_with(threads::AUTOGRAD)),
        ]
        .concat();
        candidates.sort_unstable();
        candidates.dedup();
        let mut found = threads::in_driver(candidates);
        found.extend(
            lock(&WAITING).iter().filter(|(_, when)| when.elapsed() < STILL_WAITING).map(|&(thread, _)| thread),
        );
        let count = |thread| (thread, self.looks_while_blocked.get(&thread).map_or(1, |looks| looks + 1));
        self.looks_while_blocked = found.into_iter().map(count).collect();
        let blocked = self.looks_while_blocked.iter().filter(|&(_, &looks)| looks >= LOOKS_WHILE_BLOCKED);
        blocked.map(|(&thread, _)| thread).collect()
    }
}

impl Notifier for Watcher {
    fn tell(&mut self, cause: &Error, is_overdue: bool) -> bool {
        let (has_lock, blocked) = (self.take_census(), self.find_blocked());
        if blocked.is_empty() && !is_overdue {
            return false;
        }
        let holds = reported_by(cause, || true);
        if !has_lock {
            // Only the main thread can be told without it. The census has asked that thread to give the lock up,
            // which before Python 3.13 is what makes it look for the exception.
            let is_told = blocked.iter().any(|thread| thread.is_main())
                && raising::in_main(cause, threads::in_driver(threads::named(|name| !name.starts_with("warpring"))));
            FailureHold::free_told(if is_told { &holds } else { &[] });
            return is_told;
        }
        // Also those that have only just blocked.
        let (cause, blocked): (_, Vec<_>) = (cause.clone(), self.looks_while_blocked.keys().copied().collect());
        let told = with_interpreter(move |py| {
            if !holds.iter().any(|hold| hold.is_stalled()) {
                return Ok(true);
            }
            raising::in_threads(py, &cause, &blocked)?;
            let is_told = raising::in_main(&cause, Vec::new());
            FailureHold::free_told(if is_told { &holds } else { &[] });
            Ok(is_told)
        });
        told.recv_timeout(10 * LOCK_WITHIN).unwrap_or(false)
    }
}

/// For the end of the program, when nothing is left to read an output.
#[pyfunction]
pub fn free_held_streams() {
    FailureHold::free_told(&FailureHold::all());
}
