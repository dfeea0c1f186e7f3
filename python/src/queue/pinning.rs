//! Batches that a DataLoader's pinning thread finds pinned already.

use std::cell::Cell;
use std::sync::Arc;

use pyo3::prelude::*;
use warpring::Gpu;
use warpring::bindings::{Item, MappingGuard, Part, QueueHandle, View};

use crate::errors::Outcome;
use crate::frameworks::helper;

thread_local!(static PINS_FOR: Cell<Option<Option<Gpu>>> = const { Cell::new(None) });

/// The GPU for which this thread pins batches, if it does.
fn gpu_of_thread(py: Python) -> Outcome<Option<Gpu>> {
    if let Some(known) = PINS_FOR.get() {
        return Ok(known);
    }
    let found: Option<usize> = helper!(py, "pinning", "of_this_thread").call0()?.extract()?;
    let gpu = found.map(|ordinal| py.detach(|| Gpu::new(ordinal))).and_then(Result::ok);
    PINS_FOR.set(Some(gpu));
    Ok(gpu)
}

/// Where a view lies, and what keeps it.
pub fn pinned_if_wanted(py: Python, queue: &QueueHandle, item: &Item, view: View) -> Outcome<(Part, MappingGuard)> {
    let pinned = match gpu_of_thread(py)? {
        Some(gpu) => py.detach(|| queue.pin(item, view, gpu)),
        None => Err(view),
    };
    Ok(match pinned {
        Ok(pinned) => (pinned.part, Arc::new(pinned)),
        Err(view) => (view.part, Arc::new(view)),
    })
}
