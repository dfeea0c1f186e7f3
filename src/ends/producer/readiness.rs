//! A producer in an event loop.

use std::time::Duration;

use super::Producer;
use crate::ends::cpu::check_host_parts;
use crate::ends::explain::Awaited;
use crate::ends::message::Buffer;
use crate::ends::obstacle::Lack;
use crate::ends::tail::Tail;
use crate::memory::Part;
use crate::protocol::{Memory, Stop, Writer};
use crate::{Header, Readiness, Result};

impl Producer {
    /// The descriptor that goes with [`has_room`](Self::has_room).
    pub fn readiness(&mut self) -> Result<Readiness> {
        self.core().readiness()
    }

    /// Whether a send of `len` bytes would find room. One that is larger than the ring needs a slot to start, and then
    /// waits for the consumer to make room for the rest.
    #[inline]
    pub fn has_room(&mut self, len: usize) -> Result<bool> {
        let found = self.cpu.enter().and_then(|()| match &self.tail {
            Some(tail) if !tail.progress.is_done() => Ok(Some(Lack::Tail(tail.progress.clone()))),
            _ => self.await_tail(Duration::ZERO).and_then(|()| self.cpu.core.lack_of_room(&mut self.writer, len)),
        });
        self.core().show(found)
    }

    /// Copies a message, which a thread then sends. The next call waits for that, and reports its failure.
    ///
    /// # Safety
    /// As for `send_parts`.
    pub(crate) unsafe fn send_in_background(&mut self, header: &Header, parts: &[Part]) -> Result<()> {
        self.cpu
            .enter()
            .and_then(|()| self.await_tail(Duration::ZERO))
            .and_then(|()| check_host_parts(header, parts))?;
        let (mut payload, mut start) = (Buffer::try_zeroed(header.len())?, 0);
        for part in parts {
            if let Part::Host { address, len: len @ 1.. } = *part {
                // SAFETY: the caller's promise, and the parts add up to the payload.
                unsafe { payload[start..].as_mut_ptr().copy_from_nonoverlapping(address as *const u8, len) };
            }
            start += part.len();
        }
        self.tail = Some(Tail::start(self.core(), self.writer.cursor, *header, payload)?);
        // It has no credit, so every send takes the way that waits for the tail.
        self.writer = Writer::new(self.writer.cursor + self.memory().geometry().slots_for(header.len()));
        self.cpu.messages += 1;
        Ok(())
    }

    /// A timeout is not final.
    #[inline]
    pub(crate) fn await_tail(&mut self, timeout: Duration) -> Result<()> {
        let Some(tail) = &self.tail else { return Ok(()) };
        let waited = tail.wait(timeout);
        let awaited = Awaited::Room { number: self.cpu.messages - 1, blocked_at: tail.blocked_at() };
        let is_over = !matches!(waited, Err(Stop::TimedOut | Stop::Interrupted));
        self.tail.take_if(|_| is_over);
        waited.map_err(|stop| self.cpu.fail(stop, is_over, timeout, awaited))
    }
}
