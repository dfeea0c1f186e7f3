//! Views that a GPU can upload from. A segment is pinned once, through a mapping of its own, for all its items.
//!
//! An upload may still be queued when its view is dropped, on any stream. So the view is kept until all the work
//! that the process's GPUs then had has passed.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Once};

use crate::cuda::{Event, Pinned, reclaim};
use crate::memory::Part;
use crate::os::fork::ParentOnly;
use crate::os::{Mapping, lock};
use crate::queue::list::{List, Word};
use crate::queue::{Item, QueueHandle, View};
use crate::{Gpu, Result};

/// With this many dropped views that wait for a capture to end, no more are pinned.
const MOST_UNFENCED: usize = 64;

/// By segment.
#[derive(Default)]
pub(in crate::queue) struct Pins(Mutex<HashMap<usize, Arc<Pin>>>);

struct Pin {
    /// A segment that has been given back has other pages.
    version: u64,
    mapping: Arc<Mapping>,
    _pinned: Pinned,
}

type KeepAlive = (View, Arc<Pin>);

/// Its memory is reused only after the GPUs have done what was queued when it was dropped.
pub struct PinnedView {
    /// Where it is.
    pub part: Part,
    held: ParentOnly<Option<Arc<KeepAlive>>>,
}

impl Drop for PinnedView {
    fn drop(&mut self) {
        if self.held.is_inherited() {
            return;
        }
        let Some(held) = self.held.take() else { return };
        let is_last_chance = held.0.is_of_closed_queue();
        Gpu::in_use().unwrap_or_default().into_iter().for_each(|gpu| reclaim::defer(gpu, held.clone()));
        drop(held);
        // No later call may come to unpin it.
        if is_last_chance {
            reclaim::drain();
        }
    }
}

impl QueueHandle {
    /// The same bytes, pinned for every GPU. The view comes back if they cannot be.
    pub fn pin(&self, item: &Item, view: View, gpu: Gpu) -> Result<PinnedView, View> {
        if reclaim::unfenced() >= MOST_UNFENCED {
            return Err(view);
        }
        match self.pin_segment(item, view.segment, view.part.len(), gpu) {
            Ok(Some(pin)) => {
                let part = Part::Host { address: pin.mapping.start() as usize, len: view.part.len() };
                Ok(PinnedView { part, held: ParentOnly::new(Some((view, pin).into())) })
            }
            Ok(None) => Err(view),
            Err(error) => {
                static WARNING: Once = Once::new();
                WARNING.call_once(|| {
                    tracing::warn!("a batch is copied, since it cannot be pinned where it lies: {error}")
                });
                Err(view)
            }
        }
    }

    /// `None` if the item has been taken meanwhile.
    fn pin_segment(&self, item: &Item, index: usize, len: usize, gpu: Gpu) -> Result<Option<Arc<Pin>>> {
        let (file, pins) = (self.file()?, &self.own.pins.0);
        let (segment, version) = (&file.table()[index], file.table()[index].version.get());
        if let Some(pin) = lock(pins).get(&index).filter(|pin| pin.version == version && pin.mapping.len() >= len) {
            return Ok(Some(pin.clone()));
        }
        Event::check_can_follow_all_work()?;
        // Somewhat more, so that batches of varying size are not pinned again and again.
        let bytes = len.next_multiple_of(1 << (len.ilog2() - 3)).min(segment.bytes());
        let range = file.commit_range(segment, bytes)?;
        let mapping = Arc::new(Mapping::of_range(file.as_fd(), range, bytes)?);
        mapping.pass_to_children()?;
        let pin = Arc::new(Pin { version, _pinned: Pinned::for_copies(gpu, mapping.clone())?, mapping });
        if !file.is_front(item.front) {
            return Ok(None);
        }
        let _replaced = lock(pins).insert(index, pin.clone());
        Ok(Some(pin))
    }

    /// Unpins the segments that have been given back, or all of them after `close`.
    pub(in crate::queue) fn tidy_pins(&self) {
        let is_closed = self.own.is_closed.load(Relaxed);
        let is_stale =
            |index: &usize, pin: &mut Arc<Pin>| is_closed || self.file.table()[*index].version.get() != pin.version;
        let stale: Vec<_> = lock(&self.own.pins.0).extract_if(is_stale).collect();
        if !stale.is_empty() {
            drop(stale);
            reclaim::drain();
        }
    }
}
