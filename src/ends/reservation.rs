use std::ops::{Deref, DerefMut};

use super::message::Buffer;
use crate::{Header, Producer, Result};

/// A slot to write in place. It starts with whatever the slot last held, and is aligned to 16 bytes.
/// Dropped without [`publish`](Self::publish), it sends nothing.
///
/// On a GPU ring it is a host buffer that `publish` copies in. Reading or writing one in a forked
/// child panics.
#[must_use = "nothing is sent until `publish`"]
#[derive(Debug)]
pub struct Reservation<'a> {
    producer: &'a mut Producer,
    header: Header,
    staged: Buffer,
}

impl<'a> Reservation<'a> {
    pub(super) fn new(producer: &'a mut Producer, header: Header) -> Self {
        let staged = Buffer::zeroed(if producer.info().gpu_uuid().is_some() { header.len() } else { 0 });
        Self { producer, header, staged }
    }

    /// Sends the slot as one message. It never waits, and fails only if the ring is over.
    pub fn publish(self) -> Result<()> {
        self.producer.publish_reserved(&self.header, &self.staged)
    }

    fn slot(&self) -> Option<*mut u8> {
        self.producer.reserved_slot().expect("a forked child has no mapping of the ring")
    }
}

impl Deref for Reservation<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the length fits the slot, and credit makes the slot ours until it is published.
        self.slot().map_or(&self.staged, |slot| unsafe { std::slice::from_raw_parts(slot, self.header.len()) })
    }
}

impl DerefMut for Reservation<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        match self.slot() {
            // SAFETY: as in `deref`, and this guard borrows the only producer.
            Some(slot) => unsafe { std::slice::from_raw_parts_mut(slot, self.header.len()) },
            None => &mut self.staged,
        }
    }
}
