//! A putter's rings, one on each GPU that its items use. A full one is replaced by a larger, so a put never waits.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Mailbox, is_gone, message, never_waiting};
use crate::memory::Part;
use crate::queue::Queue;
use crate::queue::list::Word;
use crate::{Gpu, RawStream, Result, RingInfo, RingSpec, StreamProducer, limits};

const SLOT_BYTES: usize = 16 << 10;

/// Its items must join the queue in the order in which their parts were sent.
pub struct GpuOutbox {
    queue: Arc<Queue>,
    mailbox: Arc<Mailbox>,
    /// By ordinal, each with its number in the mailbox.
    rings: HashMap<usize, (u64, StreamProducer)>,
    /// Its number and whether it was alive, at the last send.
    getter: (u64, bool),
    last_tag: u64,
}

/// A ring for a message of `len` bytes that `full` has no room for.
fn larger(full: Option<&RingInfo>, len: usize) -> RingSpec {
    let (slots, slot_bytes) = match full {
        Some(full) if full.capacity_bytes() >= 2 * len => (2 * full.slots(), full.slot_bytes()),
        _ => {
            let slot_bytes = SLOT_BYTES.max(len >> 14);
            ((2 * len).div_ceil(slot_bytes).next_power_of_two().max(128), slot_bytes)
        }
    };
    RingSpec::new().slots(slots.min(limits::SLOTS.most as usize)).slot_bytes(slot_bytes)
}

impl GpuOutbox {
    /// It has no rings until it sends.
    pub fn new(queue: Arc<Queue>, mailbox: Arc<Mailbox>) -> Self {
        Self { queue, mailbox, rings: HashMap::new(), getter: (0, false), last_tag: 0 }
    }

    /// Waits until the parts are in a ring, where they outlive this process. Returns that ring's number, and their tag.
    ///
    /// # Safety
    /// The parts must be readable on `gpu` until the work on `stream` is done.
    pub unsafe fn send(&mut self, gpu: Gpu, stream: &RawStream, parts: &[Part]) -> Result<(u64, u64)> {
        let file = self.queue.file()?;
        let number = file.page().gpu_getter.get();
        let getter = (number, number != 0 && file.is_present(number));
        // A ring that an earlier getter has opened can reach no other.
        if std::mem::replace(&mut self.getter, getter) != getter {
            self.rings.clear();
        }
        self.last_tag += 1;
        let (header, parts) = message(self.last_tag, parts);
        // It is put back only after a success.
        let mut old = self.rings.remove(&gpu.ordinal());
        let has_room = old.as_mut().map_or(Ok(false), |(_, ring)| ring.has_room(stream, header.len()))?;
        let (number, mut ring) = match old {
            Some(old) if has_room => old,
            full => {
                let spec = larger(full.as_ref().map(|(_, ring)| ring.info()), header.len());
                let (number, end) = self.mailbox.post(&self.queue, &spec.gpu(gpu.ordinal()))?;
                (number, end.for_streams_with(&gpu, never_waiting())?)
            }
        };
        // SAFETY: the caller's promise.
        match unsafe { ring.send_parts(stream, &header, &parts) }.and_then(|()| ring.synchronize()) {
            Ok(()) => _ = self.rings.insert(gpu.ordinal(), (number, ring)),
            // The next getter is told that these parts went with the last.
            Err(error) if is_gone(&error) => {}
            Err(error) => return Err(error),
        }
        Ok((number, self.last_tag))
    }
}
