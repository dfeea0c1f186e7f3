//! One process's rings into a mailbox: one in host memory, and one on each GPU that its items use.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::Mailbox;
use crate::memory::Part;
use crate::message::{Outgoing, lay_out};
use crate::{Error, Gpu, Header, Producer, RawStream, Result, RingInfo, RingSpec, StreamOptions, StreamProducer};
use crate::{Wait, limits};

pub struct Outbox {
    mailbox: Arc<Mailbox>,
    host: Option<Producer>,
    /// By ordinal, each with its number in the mailbox.
    devices: HashMap<usize, (u64, StreamProducer)>,
}

/// A ring for an item of `len` bytes that `full` has no room for.
fn larger(full: Option<&RingInfo>, len: usize, least_slot_bytes: usize) -> RingSpec {
    let (slots, slot_bytes) = match full {
        Some(full) if full.capacity_bytes() >= 2 * len => (2 * full.slots(), full.slot_bytes()),
        _ => {
            let slot_bytes = len.next_power_of_two().clamp(least_slot_bytes, 16 << 10).max(len >> 14);
            ((2 * len).div_ceil(slot_bytes).next_power_of_two().max(128), slot_bytes)
        }
    };
    RingSpec::new().slots(slots.min(limits::SLOTS.most as usize)).slot_bytes(slot_bytes)
}

impl Outbox {
    pub fn new(mailbox: Arc<Mailbox>) -> Self {
        Self { mailbox, host: None, devices: HashMap::new() }
    }

    /// Sends an item that has its place. With the getter gone it goes nowhere, as into any queue.
    ///
    /// # Safety
    /// The parts must be readable host memory.
    pub unsafe fn send(&mut self, message: &Outgoing, timeout: Duration) -> Result<()> {
        let Outgoing { header, parts, .. } = message;
        let room = self.host.as_mut().map_or(Err(Error::Full), |ring| ring.require_room(header.len()));
        let ring = match (room, &mut self.host) {
            (Ok(()), Some(ring)) => ring,
            (Err(Error::Full), ring) if !self.mailbox.getter_has_gone() => {
                let spec = larger(ring.as_ref().map(Producer::info), header.len(), 256);
                ring.insert(self.mailbox.post(&spec, timeout)?.1)
            }
            (Err(Error::Forked), _) => return Err(Error::Forked),
            _ => return Ok(()),
        };
        // SAFETY: the caller's promise.
        unsafe { ring.send_parts(&header.with_tag(self.mailbox.ticket()), parts, Duration::ZERO) }.or_else(unless_gone)
    }

    /// Sends an item's GPU parts ahead of it, and waits until they are in the ring, where they outlive
    /// this process. Returns that ring's number.
    ///
    /// # Safety
    /// The parts must be readable on `gpu` until the work on `stream` is done.
    pub unsafe fn send_device(
        &mut self,
        gpu: Gpu,
        stream: &RawStream,
        tag: u64,
        parts: &[Part],
        timeout: Duration,
    ) -> Result<u64> {
        let (header, parts) = device_message(tag, parts);
        // It is put back only after a success, so that no later item can be paired with this message.
        let mut old = self.devices.remove(&gpu.ordinal());
        let has_room = old.as_mut().map_or(Ok(false), |(_, ring)| ring.has_room(stream, header.len()))?;
        let (number, mut ring) = match old {
            Some(old) if has_room => old,
            _ if self.mailbox.getter_has_gone() => return Ok(0),
            full => {
                let spec = larger(full.as_ref().map(|(_, ring)| ring.info()), header.len(), 16 << 10);
                let (number, end) = self.mailbox.post(&spec.gpu(gpu.ordinal()), timeout)?;
                (number, end.for_streams_with(&gpu, never_waiting())?)
            }
        };
        // SAFETY: the caller's promise.
        unsafe { ring.send_parts(stream, &header, &parts) }.and_then(|()| ring.synchronize()).or_else(unless_gone)?;
        self.devices.insert(gpu.ordinal(), (number, ring));
        Ok(number)
    }

    /// For a put that failed after its GPU parts were sent.
    pub fn abandon_device_rings(&mut self) {
        self.devices.clear();
    }
}

/// An item's parts on one GPU. Its host message says what they are, and has their tag.
pub(super) fn device_message(tag: u64, parts: &[Part]) -> (Header, Vec<Part>) {
    let (parts, len) = lay_out(Part::Gap(0), parts.iter().copied());
    (Header::bytes(len).with_tag(tag), parts)
}

/// Room and messages are always there before a queue's kernels start.
pub(super) fn never_waiting() -> StreamOptions {
    StreamOptions::new().wait(Wait::Spin)
}

fn unless_gone(error: Error) -> Result<()> {
    if matches!(error, Error::Closed { .. } | Error::PeerDied { .. }) { Ok(()) } else { Err(error) }
}
