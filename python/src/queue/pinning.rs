//! Batches that a DataLoader's pinning thread finds pinned already.

use std::cell::Cell;
use std::sync::{Arc, OnceLock};

use pyo3::prelude::*;
use warpring::Gpu;
use warpring::bindings::{Holder, Item, MappingGuard, Part, PinnedView, View, fence_dropped_views, fork_generation};

use crate::errors::Outcome;
use crate::values::helper;

thread_local!(static PINS_FOR: Cell<Option<Option<Gpu>>> = const { Cell::new(None) });

/// PyTorch's test for a capture on this thread's stream. It is native, so no signal handler runs in it.
static IS_CAPTURING: OnceLock<(u64, Py<PyAny>)> = OnceLock::new();

/// The GPU for which this thread pins batches, if it does.
fn gpu_of_thread(py: Python) -> Outcome<Option<Gpu>> {
    if let Some(known) = PINS_FOR.get() {
        return Ok(known);
    }
    let found: Option<(usize, Py<PyAny>)> = helper!(py, "pinning", "of_this_thread").call0()?.extract()?;
    let gpu = found.as_ref().map(|&(ordinal, _)| py.detach(|| Gpu::new(ordinal))).and_then(Result::ok);
    if let Some((_, is_capturing)) = found {
        _ = IS_CAPTURING.set((fork_generation(), is_capturing));
    }
    PINS_FOR.set(Some(gpu));
    Ok(gpu)
}

/// Where a view lies, and what keeps it.
pub fn pinned_if_wanted(py: Python, queue: &Holder, item: &Item, view: View) -> Outcome<(Part, MappingGuard)> {
    let pinned = match gpu_of_thread(py)? {
        Some(gpu) => py.detach(|| queue.pin(item, view, gpu)),
        None => Err(view),
    };
    Ok(match pinned {
        Ok(pinned) => (pinned.part, Arc::new(Fencing(Some(pinned)))),
        Err(view) => (view.part, Arc::new(view)),
    })
}

struct Fencing(Option<PinnedView>);

impl Drop for Fencing {
    fn drop(&mut self) {
        self.0 = None;
        Python::try_attach(fence_unless_capturing);
    }
}

/// A pinning thread cannot tell whether the trainer is capturing, so it leaves the fence to the trainer's next drop.
pub fn fence_unless_capturing(py: Python) {
    let Some((generation, is_capturing)) = IS_CAPTURING.get() else { return };
    if *generation != fork_generation() || PINS_FOR.get().flatten().is_some() {
        return;
    }
    // A tensor may be dropped while an exception is on its way.
    let pending = PyErr::take(py);
    if is_capturing.call0(py).and_then(|answer| answer.is_truthy(py)).is_ok_and(|is_capturing| !is_capturing) {
        py.detach(fence_dropped_views);
    }
    if let Some(pending) = pending {
        pending.restore(py);
    }
}
