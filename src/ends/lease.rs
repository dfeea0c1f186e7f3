use std::fmt;
use std::ops::{Deref, Range};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Duration;

use super::explain::{Awaited, explain};
use super::message::Buffer;
use super::share::Share;
use crate::memory::Part;
use crate::protocol::{Arrival, Memory, notify, release_slot};
use crate::rendezvous::Shared;
use crate::{Error, Header, Result};

/// A message read in place, aligned to 16 bytes or as its sender had it in a pool. Dropping it releases its slot.
///
/// Leases may be held together, sent to other threads and dropped in any order, and they outlive
/// their consumer. The producer stalls when it comes round to a held slot. On a GPU ring a lease
/// holds a host copy. Reading one in a forked child panics.
pub struct Lease {
    /// `None` once released.
    reading: Option<Reading>,
    slots: Range<u64>,
    header: Header,
    place: Place,
}

/// While it lives the producer knows that this end may be reading, even if the end has closed.
pub(super) struct Reading {
    attachment: Shared,
    slots: u64,
}

impl Reading {
    pub fn begin(attachment: &Shared, slots: u64) -> Self {
        attachment.memory.page(attachment.end).held.fetch_add(slots, Relaxed);
        Self { attachment: attachment.clone(), slots }
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        if !self.attachment.is_inherited() {
            // DRAINED: the reads come before it.
            self.attachment.memory.page(self.attachment.end).held.fetch_sub(self.slots, Release);
        }
    }
}

pub(super) enum Place {
    Slot,
    /// An address in a pool on the host, and what keeps it mapped.
    Pool(usize, #[expect(dead_code, reason = "it is only kept")] Arc<Share>),
    Copy(Buffer),
}

impl Place {
    /// A share that is not in one piece of host memory is copied.
    pub fn of_share(share: &Arc<Share>) -> Result<Self> {
        if let Some(Part::Host { address, .. }) = share.locate(0, share.header.len()) {
            return Ok(Self::Pool(address, share.clone()));
        }
        let mut copy = Buffer::try_zeroed(share.header.len())?;
        share.read(0, &mut copy).map(|()| Self::Copy(copy))
    }
}

impl Lease {
    /// The message at `position` fits one slot.
    pub(super) fn new(attachment: &Shared, position: u64, arrival: &Arrival, header: Header) -> Self {
        let memory = &*attachment.memory;
        let mut copy = Buffer::zeroed(if memory.device.is_some() { header.len() } else { 0 });
        match (arrival, memory.device.is_some()) {
            // A ring with packets has one consumer, and the slot is that consumer's until it releases it.
            (Arrival::Packet(packet), false) => memory.write_payload(position, 0, packet.payload()),
            (Arrival::Packet(packet), true) => copy.copy_from_slice(packet.payload()),
            (Arrival::Slot { .. }, true) => memory.read_payload(position, 0, &mut copy),
            (Arrival::Slot { .. }, false) => {}
        }
        let place = if memory.device.is_some() { Place::Copy(copy) } else { Place::Slot };
        Self::of(attachment, position..position + 1, header, place)
    }

    pub(super) fn of(attachment: &Shared, slots: Range<u64>, header: Header, place: Place) -> Self {
        Self { reading: Some(Reading::begin(attachment, slots.end - slots.start)), slots, header, place }
    }

    /// Its length, tag, element type and shape.
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// Releases the slot, as dropping does, and reports a failure to.
    pub fn release(mut self) -> Result<()> {
        self.finish()
    }

    fn finish(&mut self) -> Result<()> {
        let Some(Reading { attachment, .. }) = &self.reading.take() else { return Ok(()) };
        if attachment.is_inherited() {
            return Err(Error::Forked);
        }
        let (memory, end) = (&*attachment.memory, attachment.end);
        let released = self.slots.clone().map(|position| release_slot(memory, end, position)).fold(Ok(()), Result::and);
        notify(memory, end);
        released.map_err(|stop| explain(memory, end, stop, Duration::ZERO, Awaited::Nothing))
    }
}

impl Deref for Lease {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let attachment = self.reading.as_ref().map(|it| &it.attachment).filter(|attachment| !attachment.is_inherited());
        let memory = &attachment.expect("a forked child has no mapping of the ring").memory;
        let start = match &self.place {
            Place::Slot => memory.host_slot(self.slots.start).expect("the ring is in host memory"),
            Place::Pool(address, _) => *address as *mut u8,
            Place::Copy(copy) => return copy,
        };
        // SAFETY: the length fits the slot or the region, which the producer leaves alone until the release.
        unsafe { std::slice::from_raw_parts(start, self.header.len()) }
    }
}

impl AsRef<[u8]> for Lease {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        _ = self.finish();
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lease on {}", self.header)
    }
}
