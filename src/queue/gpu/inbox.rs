//! The getter's side of every putter's rings.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use super::mailbox::Posted;
use super::{Mailbox, is_gone, message, never_waiting};
use crate::memory::{Part, gpu_of};
use crate::os::Presence;
use crate::os::fork::ParentOnly;
use crate::queue::list::Word;
use crate::queue::{NAME, Queue};
use crate::{Error, Gpu, RawStream, Result, StreamConsumer};

/// A queue has one at a time.
pub struct GpuInbox {
    mailbox: Arc<Mailbox>,
    posted: Vec<Posted>,
    rings: HashMap<u64, (Gpu, StreamConsumer)>,
    _presence: ParentOnly<Presence>,
}

impl GpuInbox {
    /// It is refused while another lives.
    pub fn new(queue: &Queue, mailbox: Arc<Mailbox>) -> Result<Self> {
        let file = queue.file()?;
        let (getter, number) = (&file.page().gpu_getter, file.new_number());
        let (_presence, last) = (ParentOnly::new(Presence::of_process(file.as_fd(), number)?), getter.get());
        if last != 0 && file.is_present(last) || !getter.replace(last, number) {
            let reason = "the next item has CUDA tensors, and another process is the one getter of those";
            return Err(Error::Refused { ring: NAME.into(), reason });
        }
        Ok(Self { mailbox, posted: Vec::new(), rings: HashMap::new(), _presence })
    }

    /// Opens the ring with this number, and gives its GPU. `None` if an earlier getter had it.
    pub fn open(&mut self, number: u64) -> Result<Option<Gpu>> {
        while !self.rings.contains_key(&number) {
            if let Some(index) = self.posted.iter().position(|posted| posted.number == number) {
                let end = self.posted[index].attach()?;
                self.posted.swap_remove(index);
                let gpu = gpu_of(end.info())?.ok_or(Error::Empty)?;
                let ring = end.for_streams_with(&gpu, never_waiting())?;
                self.rings.retain(|_, (_, ring)| !is_spent(ring));
                self.rings.insert(number, (gpu, ring));
            } else if let Some(posted) = self.mailbox.collect()? {
                self.posted.push(posted);
            } else {
                break;
            }
        }
        Ok(self.rings.get(&number).map(|(gpu, _)| *gpu))
    }

    /// Receives the parts of an item that has been taken, from a ring that is open.
    ///
    /// # Safety
    /// The parts must be writable on that ring's GPU until the work on `stream` is done.
    pub unsafe fn take(&mut self, number: u64, stream: &RawStream, tag: u64, parts: &[Part]) -> Result<()> {
        let (_, ring) = self.rings.get_mut(&number).ok_or(Error::Empty)?;
        let (expected, parts) = message(tag, parts);
        // A `get` that was interrupted has left its parts behind.
        while let Some(stale) = Some(ring.peek(stream, Duration::ZERO)?).filter(|next| next.tag() < expected.tag()) {
            // SAFETY: a gap is no memory.
            unsafe { ring.recv_parts(stream, &stale, &[Part::Gap(stale.len())], Duration::ZERO) }?;
        }
        // SAFETY: the caller's promise.
        unsafe { ring.recv_parts(stream, &expected, &parts, Duration::ZERO) }
    }
}

fn is_spent(ring: &mut StreamConsumer) -> bool {
    // SAFETY: the default stream always exists.
    let stream = unsafe { RawStream::new(std::ptr::null_mut()) };
    ring.peek(&stream, Duration::ZERO).is_err_and(|error| is_gone(&error))
}
