//! Frees that synchronise the GPU, put off until no end of this process can be waiting on it.
//! Otherwise dropping one ring would stall behind another's wait, and block the send that ends it.

use std::sync::{Arc, Mutex, Weak};

use super::{Event, Gpu, StreamHandle};
use crate::Error;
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

/// What must happen before a free.
pub(crate) enum Until {
    Now,
    /// Importers hold the other end of this socket.
    HangUp(Fd),
    Passed(Event),
    /// For work that the library did not launch.
    GpuIdle,
}

struct Retired {
    gpu: Gpu,
    until: Until,
    free: Box<dyn FnOnce() + Send>,
}

impl Retired {
    /// It waits for the GPU, which is safe only while no end is busy. It never waits for a peer.
    fn is_due(&self) -> bool {
        let _entered = self.gpu.enter_aside();
        let waited = match &self.until {
            Until::Now => Ok(()),
            Until::HangUp(socket) => return socket.wait_readable(Default::default()),
            Until::Passed(event) => event.synchronize(),
            Until::GpuIdle => self.gpu.synchronize(),
        };
        // The driver refuses to wait during a capture. After any other error nothing runs any more.
        !matches!(waited, Err(Error::Cuda { code: 900..=908, .. }))
    }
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

/// Runs `free` in `gpu`'s context after `until`: now if that is safe, else at a later
/// attach or drop.
pub(crate) fn retire(gpu: Gpu, until: Until, free: impl FnOnce() + Send + 'static) {
    lock(&RECLAIM.get().retired).push(Retired { gpu, until, free: Box::new(free) });
    collect();
}

pub(crate) fn collect() {
    let reclaim = RECLAIM.get();
    // Held already when one free retires another; the loop below then picks that one up.
    let Ok(mut ends) = reclaim.ends.try_lock() else { return };
    ends.retain(|end| end.strong_count() > 0);
    let live: Vec<_> = ends.iter().filter_map(Weak::upgrade).collect();
    let idle: Vec<_> = live.iter().map_while(|end| end.try_lock().ok().filter(|end| end.is_idle())).collect();
    if idle.len() < live.len() {
        return;
    }
    let mut kept = Vec::new();
    loop {
        let Some(item) = lock(&reclaim.retired).pop() else { break };
        if item.is_due() {
            let _entered = item.gpu.enter_aside();
            (item.free)();
        } else {
            kept.push(item);
        }
    }
    lock(&reclaim.retired).append(&mut kept);
}
