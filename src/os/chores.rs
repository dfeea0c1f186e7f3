//! What an idle process must still do, such as giving memory back. The thread lives only while there is some of that.

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Once};
use std::time::Duration;

use super::fork::PerProcess;
use super::{lock, spawn};

const PAUSE: Duration = Duration::from_millis(100);

/// With the flag of its `Chore`.
type Job = (Arc<AtomicBool>, Box<dyn Fn() -> bool + Send>);

#[derive(Default)]
struct Chores {
    /// `None` while there is no thread.
    jobs: Mutex<Option<Vec<Job>>>,
    /// Locked during a round.
    is_exiting: Mutex<bool>,
}

static CHORES: PerProcess<Chores> = PerProcess::new();
thread_local!(static IS_THEIR_THREAD: Cell<bool> = const { Cell::new(false) });

/// One kind of work, which is listed once however often it is asked for. A forked child needs its own.
#[derive(Default)]
pub struct Chore(Arc<AtomicBool>);

impl Chore {
    /// Has the job that `make` gives run soon, and again for as long as it returns true. It must not wait.
    #[inline]
    pub fn request<J: Fn() -> bool + Send + 'static>(&self, make: impl FnOnce() -> J) {
        if !self.0.load(SeqCst) && !self.0.swap(true, SeqCst) {
            list((self.0.clone(), Box::new(make())));
        }
    }
}

pub(crate) fn is_this_thread() -> bool {
    IS_THEIR_THREAD.get()
}

#[cold]
fn list(job: Job) {
    /// It is registered after the driver's own handler, and so runs before that takes CUDA down.
    extern "C" fn stop() {
        if !is_this_thread() {
            *lock(&CHORES.get().is_exiting) = true;
        }
    }
    static AT_EXIT: Once = Once::new();
    // SAFETY: the handler only takes a lock.
    AT_EXIT.call_once(|| _ = unsafe { nix::libc::atexit(stop) });
    let mut jobs = lock(&CHORES.get().jobs);
    if jobs.is_some() || spawn("warpring chores", run).is_ok() {
        jobs.get_or_insert_default().push(job);
    } else {
        job.0.store(false, SeqCst);
    }
}

fn run() {
    IS_THEIR_THREAD.set(true);
    let chores = CHORES.get();
    loop {
        std::thread::sleep(PAUSE);
        let mut jobs = lock(&chores.jobs);
        let Some(due) = jobs.take().filter(|due| !due.is_empty()) else { return };
        *jobs = Some(Vec::new());
        drop(jobs);
        let is_exiting = lock(&chores.is_exiting);
        if *is_exiting {
            return;
        }
        for (is_listed, job) in due {
            // First, so that a request during the job is not lost.
            is_listed.store(false, SeqCst);
            if job() && !is_listed.swap(true, SeqCst) {
                list((is_listed, job));
            }
        }
    }
}
