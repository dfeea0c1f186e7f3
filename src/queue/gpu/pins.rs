//! Views that a GPU can upload from. A segment is pinned once, through a mapping of its own, for all its items.
//!
//! An upload may still be queued when its view is dropped, on any stream. So the view is kept until a *fence* has passed,
//! which follows all the work of the process's GPUs.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Once};

use crate::cuda::reclaim::{self, Until};
use crate::cuda::{Event, Pinned};
use crate::memory::Part;
use crate::os::fork::{ParentOnly, PerProcess};
use crate::os::{Mapping, lock};
use crate::queue::list::{List, Word};
use crate::queue::{Holder, Item, View};
use crate::{Gpu, Result};

/// With this many dropped views that have no fence yet, no more are pinned.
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

type Held = (View, Arc<Pin>);
type Fence = Vec<(Gpu, Event)>;

#[derive(Default)]
struct Dropped {
    unfenced: Vec<Held>,
    fenced: Vec<(Fence, Vec<Held>)>,
}

static DROPPED: PerProcess<Mutex<Dropped>> = PerProcess::new();

/// Its memory is reused only after it has been dropped, `fence_dropped_views` has been called, and the fence has passed.
pub struct PinnedView {
    /// Where it is.
    pub part: Part,
    held: ParentOnly<Option<Held>>,
}

impl Drop for PinnedView {
    fn drop(&mut self) {
        if !self.held.is_inherited() {
            lock(DROPPED.get()).unfenced.extend(self.held.take());
        }
    }
}

impl Holder {
    /// The same bytes, pinned for every GPU. The view comes back if they cannot be.
    pub fn pin(&self, item: &Item, view: View, gpu: Gpu) -> Result<PinnedView, View> {
        release_passed();
        if lock(DROPPED.get()).unfenced.len() >= MOST_UNFENCED {
            return Err(view);
        }
        match self.pin_segment(item, view.segment, view.part.len(), gpu) {
            Ok(Some(pin)) => {
                let part = Part::Host { address: pin.mapping.start() as usize, len: view.part.len() };
                Ok(PinnedView { part, held: ParentOnly::new(Some((view, pin))) })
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
        let _stale: Vec<_> = lock(&self.own.pins.0).extract_if(is_stale).collect();
        if self.own.has_viewed.load(Relaxed) {
            release_passed();
        }
    }
}

/// No thread of this process may be capturing a graph, since a fence would spoil it.
pub fn fence_dropped_views() {
    let mut views = std::mem::take(&mut lock(DROPPED.get()).unfenced);
    if !views.is_empty() {
        let follow = |gpu| Event::after_all_work(gpu).map(|event| (gpu, event));
        match Gpu::in_use().and_then(|gpus| gpus.into_iter().map(follow).collect()) {
            Ok(fence) => lock(DROPPED.get()).fenced.push((fence, views)),
            Err(_) => lock(DROPPED.get()).unfenced.append(&mut views),
        }
    }
    release_passed();
}

/// No later call may come for a queue that is closed, so there it waits for the fence, as unpinning does anyway.
fn release_passed() {
    let has_passed = |(gpu, event): &(Gpu, Event)| gpu.enter_aside().and_then(|_in| event.has_passed()).unwrap_or(true);
    let is_over = |(fence, views): &mut (Fence, Vec<Held>)| {
        fence.retain(|each| !has_passed(each));
        fence.is_empty() || views.iter().all(|(view, _)| view.is_of_closed_queue())
    };
    let over: Vec<_> = lock(DROPPED.get()).fenced.extract_if(.., is_over).collect();
    for (fence, views) in over {
        let views = Arc::new(views);
        for (gpu, event) in fence {
            let views = views.clone();
            reclaim::retire(gpu, Until::Passed(event), move || drop(views));
        }
    }
}
