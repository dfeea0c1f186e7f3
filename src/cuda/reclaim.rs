//! Frees that synchronise the GPU, put off until no end of this process can be waiting on it.
//! Otherwise dropping one ring would stall behind another's wait, and block the send that ends it.

use std::sync::{Arc, Mutex, Weak};

use super::{Gpu, StreamHandle, call};
use crate::os::fork::PerProcess;
use crate::os::{Fd, lock};

/// What one device end may have queued. The end holds the lock while it enqueues.
pub(crate) struct Activity {
    pub gpu: Gpu,
    pub stream: Option<StreamHandle>,
    /// Work that the library does not launch itself: a graph, or the user's kernels.
    pub untracked: bool,
}

impl Activity {
    pub fn is_idle(&self) -> bool {
        !self.untracked && self.stream.is_none_or(|stream| self.gpu.enter_aside().is_ok_and(|_in| stream.is_idle()))
    }
}

struct Retired {
    gpu: Gpu,
    /// Importers hold the other end of it.
    until_hang_up: Option<Fd>,
    free: Box<dyn FnOnce() + Send>,
}

#[derive(Default)]
struct Reclaim {
    ends: Mutex<Vec<Weak<Mutex<Activity>>>>,
    retired: Mutex<Vec<Retired>>,
}

static RECLAIM: PerProcess<Reclaim> = PerProcess::new();

/// Frees wait for this end while the result lives.
pub(crate) fn track(activity: Activity) -> Arc<Mutex<Activity>> {
    collect();
    let activity = Arc::new(Mutex::new(activity));
    lock(&RECLAIM.get().ends).push(Arc::downgrade(&activity));
    activity
}

/// Runs `free` in `gpu`'s context once its queued work is done: now if that is safe, else at a later
/// attach or drop.
pub(crate) fn retire(gpu: Gpu, until_hang_up: Option<Fd>, free: impl FnOnce() + Send + 'static) {
    lock(&RECLAIM.get().retired).push(Retired { gpu, until_hang_up, free: Box::new(free) });
    collect();
}

pub(super) fn collect() {
    let reclaim = RECLAIM.get();
    // Held already when one free retires another; the loop below then picks that one up.
    let Ok(mut ends) = reclaim.ends.try_lock() else { return };
    ends.retain(|end| end.strong_count() > 0);
    let live: Vec<_> = ends.iter().filter_map(Weak::upgrade).collect();
    let idle: Vec<_> = live.iter().map_while(|end| end.try_lock().ok().filter(|end| end.is_idle())).collect();
    if idle.len() < live.len() {
        return;
    }
    let is_due = |item: &mut Retired| item.until_hang_up.as_ref().is_none_or(|fd| fd.wait_readable(Default::default()));
    loop {
        let due: Vec<_> = lock(&reclaim.retired).extract_if(.., is_due).collect();
        if due.is_empty() {
            return;
        }
        for item in due {
            let _entered = item.gpu.enter_aside();
            // SAFETY: it takes no arguments. A context that has failed runs nothing any more.
            _ = unsafe { call!(cuCtxSynchronize()) };
            (item.free)();
        }
    }
}
