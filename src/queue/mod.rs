//! What lies behind Python's `Queue`: any process may put, and any may get. docs/protocol.md says how.

mod bell;
mod file;
mod get;
mod gpu;
mod list;
#[cfg(test)]
mod model;
mod put;
mod record;
mod segments;
mod view;

use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

pub use file::QueueFile;
pub use get::Item;
pub use gpu::{GpuInbox, GpuOutbox, Mailbox};
use list::{List, Word};
pub use put::{ItemFlags, Room};
pub use view::View;

use crate::memory::Part;
use crate::os::fork::ParentOnly;
use crate::os::{Presence, lock};
use crate::{Error, Result};

const NAME: &str = "queue";
/// The number whose presence every getter shares.
const GETTERS: u64 = 0;

/// One process's hold on a queue. Its threads share it.
pub struct Queue {
    file: Arc<QueueFile>,
    own: ParentOnly<Own>,
}

struct Own {
    number: u64,
    _presence: Presence,
    as_getter: OnceLock<Presence>,
    /// Those that no put is using.
    cursors: Mutex<Vec<put::Cursor>>,
    /// Each `Room` that no put has had yet, with its segment.
    rooms: Mutex<Vec<(Part, usize)>>,
    reader: Mutex<Weak<view::Reader>>,
    has_viewed: AtomicBool,
    is_closed: AtomicBool,
}

#[allow(clippy::len_without_is_empty)]
impl Queue {
    /// A forked child makes its own from the same file.
    pub fn new(file: Arc<QueueFile>) -> Result<Self> {
        let number = file.new_number();
        let _presence = Presence::of_process(file.as_fd(), number)?;
        let (as_getter, cursors, rooms, reader, has_viewed, is_closed) = Default::default();
        let own = Own { number, _presence, as_getter, cursors, rooms, reader, has_viewed, is_closed };
        Ok(Self { file, own: ParentOnly::new(own) })
    }

    #[inline]
    fn file(&self) -> Result<&QueueFile> {
        if self.own.is_inherited() { Err(Error::Forked) } else { Ok(&self.file) }
    }

    /// The items that wait. It is never too high, so a lone getter can count on that many.
    pub fn len(&self) -> Result<u64> {
        Ok(self.file.last()?.1.saturating_sub(self.file.taken()?))
    }

    /// Counts one item as dealt with. False if every item that was ever put has been counted.
    pub fn finish_task(&self) -> Result<bool> {
        let (page, put) = (self.file.page(), self.file.last()?.1);
        let is_counted = page.finished.0.fetch_update(SeqCst, SeqCst, |done| (done < put).then_some(done + 1)).is_ok();
        page.task_done.ring();
        Ok(is_counted)
    }

    /// Waits until `finish_task` has counted every item.
    pub fn await_tasks(&self) -> Result<()> {
        let page = self.file.page();
        let all_done = || Ok((page.finished.0.get() >= self.file.last()?.1).then_some(()));
        page.task_done.wait(Duration::MAX, all_done).map(drop)
    }

    /// Gives back all the memory that is not in use, since a view may keep the file for long after.
    ///
    /// Items are lent to one getter alone, so that one also drops those that still wait.
    pub fn close(&self) {
        let Ok(file) = self.file() else { return };
        self.own.is_closed.store(true, Relaxed);
        while self.own.has_viewed.load(Relaxed)
            && let Ok(Some(item)) = self.oldest()
            && item.flags.is_lent
        {
            file.take(item.front);
        }
        lock(&self.own.cursors).drain(..).for_each(|cursor| file.table()[cursor.segment].writer.set(0));
        _ = file.sweep(self.own.number, |_| true);
    }
}
