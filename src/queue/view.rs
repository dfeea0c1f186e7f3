//! A getter's hold on a part that it has not copied.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::QueueHandle;
use super::list::{List, Word};
use crate::Result;
use crate::memory::Part;
use crate::os::{Presence, fork, lock};

/// The views that a process has made since it last forked. A child inherits its presence with them.
pub(super) struct Reader {
    number: u64,
    forks: u64,
    _presence: Presence,
}

/// Memory in a queue that nobody reuses while this lives, here or in a forked child.
pub struct View {
    queue: Arc<QueueHandle>,
    reader: Arc<Reader>,
    pub(super) segment: usize,
    /// Where it is.
    pub part: Part,
}

impl View {
    /// `None` if another getter is trying for the same item.
    pub(super) fn new(queue: &Arc<QueueHandle>, segment: usize, len: usize) -> Result<Option<Self>> {
        let (file, forks) = (queue.file()?, fork::count());
        let part = Part::Host { address: file.bytes(segment, 0, len)? as usize, len };
        let mut latest = lock(&queue.own.reader);
        let reader = match latest.upgrade().filter(|reader| reader.forks == forks) {
            Some(reader) => reader,
            None => {
                let number = file.new_number();
                Arc::new(Reader { number, forks, _presence: Presence::inherited(file.as_fd(), number)? })
            }
        };
        *latest = Arc::downgrade(&reader);
        queue.own.has_viewed.store(true, Relaxed);
        let is_held = file.table()[segment].reader.replace(0, reader.number);
        Ok(is_held.then(|| Self { queue: queue.clone(), reader, segment, part }))
    }

    pub(super) fn is_of_closed_queue(&self) -> bool {
        self.queue.own.is_closed.load(Relaxed)
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // After a fork, another process may have this view too. A sweep frees it once the reader has gone everywhere.
        if self.reader.forks != fork::count() {
            return;
        }
        let QueueHandle { file, own, .. } = &*self.queue;
        let segment = &file.table()[self.segment];
        segment.touch();
        segment.reader.set(0);
        if own.is_closed.load(Relaxed)
            && let Ok(taken) = file.taken()
        {
            file.give_back(segment, own.number, taken);
        } else {
            self.queue.keep_tidying();
        }
    }
}
