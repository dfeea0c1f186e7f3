//! One process's hold on a queue.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use super::claims::Claims;
use super::gpu::{FdStore, Pins, Slabs};
use super::list::{List, Word};
use super::segments::{Segment, is_due};
use super::{QueueFile, put, view};
use crate::memory::Part;
use crate::os::chores::Chore;
use crate::os::fork::ParentOnly;
use crate::os::{Presence, lock};
use crate::{Error, Readiness, Result};

/// The threads of a process share it.
pub struct QueueHandle {
    pub(super) file: Arc<QueueFile>,
    /// `None` in a queue that carries nothing on a GPU.
    pub(super) fd_store: Option<Arc<FdStore>>,
    pub(super) own: ParentOnly<Own>,
}

#[derive(Default)]
pub(super) struct Own {
    pub number: u64,
    pub presence: Option<Arc<Presence>>,
    pub as_getter: OnceLock<Presence>,
    /// Those that no put is using.
    pub cursors: Mutex<Vec<put::Cursor>>,
    /// Each `Room` that no put has had yet, with its segment.
    pub rooms: Mutex<Vec<(Part, usize)>>,
    pub reader: Mutex<Weak<view::Reader>>,
    pub readiness: OnceLock<Readiness>,
    pub claims: Claims,
    pub slabs: Slabs,
    pub pins: Pins,
    pub lends: AtomicBool,
    pub has_viewed: AtomicBool,
    pub is_closed: AtomicBool,
    tidied_at: AtomicU64,
    tidying: Chore,
}

#[allow(clippy::len_without_is_empty)]
impl QueueHandle {
    /// A forked child makes its own from the same files.
    pub fn new(file: Arc<QueueFile>, fd_store: Option<Arc<FdStore>>) -> Result<Self> {
        let number = file.new_number();
        let presence = Some(Presence::of_process(file.as_fd(), number)?.into());
        Ok(Self { file, fd_store, own: ParentOnly::new(Own { number, presence, ..Own::default() }) })
    }

    #[inline]
    pub(super) fn file(&self) -> Result<&QueueFile> {
        if self.own.is_inherited() { Err(Error::Forked) } else { Ok(&self.file) }
    }

    /// The items that wait. It is never too high, so a lone getter can count on that many.
    pub fn len(&self) -> Result<u64> {
        Ok(self.file.last()?.1.saturating_sub(self.file.taken()?))
    }

    /// From now on, getters may keep the large parts of this holder's items where they lie.
    pub fn start_lending(&self) {
        self.own.lends.store(true, Relaxed);
    }

    /// Counts one item as dealt with. False if every item that was ever put has been counted.
    pub fn finish_task(&self) -> Result<bool> {
        let (page, put) = (self.file.page(), self.file.last()?.1);
        let is_counted = page.finished.0.fetch_update(SeqCst, SeqCst, |done| (done < put).then_some(done + 1)).is_ok();
        page.task_done.0.ring();
        Ok(is_counted)
    }

    /// Waits until `finish_task` has counted every item.
    pub fn await_tasks(&self) -> Result<()> {
        let page = self.file.page();
        let all_done = || Ok((page.finished.0.get() >= self.file.last()?.1).then_some(()));
        page.task_done.0.wait(Duration::MAX, all_done).map(drop)
    }

    /// Once in a while, frees what the dead held and gives idle memory back.
    #[inline]
    pub(super) fn tidy_if_due(&self) -> Result<()> {
        if is_due(&self.own.tidied_at) { self.tidy() } else { Ok(()) }
    }

    /// Has memory come back even if this process makes no more calls.
    #[inline]
    pub(super) fn keep_tidying(self: &Arc<Self>) {
        let tidy = |queue: Arc<Self>| {
            queue.file.sweep_if_due(queue.own.number)?;
            queue.tidy_slabs();
            let taken = queue.file.taken()?;
            let is_spare = |segment: &Segment| segment.has_pages() && segment.is_free(taken);
            Ok::<_, Error>(!queue.own.slabs.is_empty() || queue.file.table().iter().any(is_spare))
        };
        self.own.tidying.request(|| {
            let queue = Arc::downgrade(self);
            move || queue.upgrade().is_some_and(|queue| tidy(queue).unwrap_or(false))
        });
    }

    #[cold]
    fn tidy(&self) -> Result<()> {
        self.file.sweep_if_due(self.own.number)?;
        self.tidy_slabs();
        self.tidy_pins();
        Ok(())
    }

    /// Gives back all the memory that is not in use, since a view may keep the file for long after.
    ///
    /// Items are lent to one getter alone, so that one also drops those that still wait.
    pub fn close(&self) {
        let Ok(file) = self.file() else { return };
        self.own.is_closed.store(true, Relaxed);
        self.own.readiness.get().inspect(|readiness| readiness.raise());
        while self.own.has_viewed.load(Relaxed)
            && let Ok(Some(item)) = self.oldest()
            && item.is_lent
        {
            file.take(item.front);
        }
        lock(&self.own.cursors).drain(..).for_each(|cursor| file.table()[cursor.segment].writer.set(0));
        _ = file.sweep(self.own.number, |_| true);
        self.tidy_slabs();
        self.tidy_pins();
    }
}
