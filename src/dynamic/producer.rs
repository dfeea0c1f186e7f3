use std::time::Duration;

use super::drive::{Drive, Driven, Slot, dynamic_end};
use crate::ends::longest_carrier;
use crate::memory::Part;
use crate::message::Outgoing;
use crate::{Gpu, Header, KernelProducer, Loan, RawStream, Result, StreamProducer};

/// An end on the CPU ignores every `stream`.
pub type Producer = Driven<crate::Producer, StreamProducer, KernelProducer>;

dynamic_end!(Producer);

impl Producer {
    /// Waits for what the end has queued, and refuses if kernels on `gpu` could not go on from there.
    pub fn prepare_for_kernels(&mut self, gpu: Gpu) -> Result<()> {
        match self {
            Self::Cpu(end) => end.await_tail(Duration::MAX),
            other => other.stream()?.prepare_for_kernels(gpu),
        }
    }

    pub fn consumers(&self) -> usize {
        self.core().consumers()
    }

    pub fn wait_for_consumers(&mut self, count: usize, timeout: Duration) -> Result<()> {
        self.core().wait_for_consumers(count, timeout)
    }

    /// # Safety
    /// Host parts must be readable during the call, and device parts as for a `RawBuffer`.
    #[inline]
    pub unsafe fn send(&mut self, stream: &RawStream, message: &Outgoing, timeout: Duration) -> Result<()> {
        message.check_fits(self.info())?;
        match self {
            // SAFETY: the caller's promise.
            Self::Cpu(end) => unsafe { end.send_parts(&message.header, &message.parts, timeout) },
            // SAFETY: the caller's promise.
            other => unsafe { other.stream()?.send_parts(stream, &message.header, &message.parts) },
        }
    }

    #[inline]
    pub fn has_room(&mut self, len: usize) -> Result<bool> {
        match self {
            Self::Cpu(end) => end.has_room(len),
            other => other.stream()?.has_room(len),
        }
    }

    /// Whether a flush would not wait.
    pub fn is_drained(&mut self) -> Result<bool> {
        Ok(self.has_room(self.info().capacity_bytes())? && self.core().has_receipt()?)
    }

    /// Sends all of `message` without waiting for the consumer, or else nothing, and says which.
    ///
    /// # Safety
    /// As for `send`.
    #[inline]
    pub unsafe fn send_if_room(&mut self, stream: &RawStream, message: &Outgoing) -> Result<bool> {
        message.check_fits(self.info())?;
        let (len, room) = (message.header.len(), self.info().capacity_bytes());
        if !self.has_room(len)? {
            return Ok(false);
        }
        match self {
            // SAFETY: the caller's promise.
            Self::Cpu(end) if len > room => unsafe { end.send_in_background(&message.header, &message.parts) },
            // SAFETY: the caller's promise.
            other => unsafe { other.send(stream, message, Duration::ZERO) },
        }?;
        Ok(true)
    }

    /// As `has_room`, for sharing `message`.
    pub fn room_to_share(&self, message: &Outgoing) -> usize {
        match self {
            Self::Cpu(end) => end.room_to_share(&message.header, &message.parts),
            _ => longest_carrier(message.parts.len(), self.info()),
        }
    }

    /// `owner` is kept until the loan ends.
    ///
    /// # Safety
    /// As for `send`.
    pub unsafe fn share(
        &mut self,
        stream: &RawStream,
        message: &Outgoing,
        owner: Box<dyn Send>,
        timeout: Duration,
    ) -> Result<Loan> {
        match self {
            // SAFETY: the caller's promise.
            Self::Cpu(end) => unsafe { end.share_parts(&message.header, &message.parts, owner, timeout) },
            // SAFETY: the caller's promise.
            other => unsafe { other.stream()?.share_parts(stream, &message.header, &message.parts, owner) },
        }
    }

    /// Nothing but `publish` may follow, if anything is sent. On the CPU, the ring must be in host memory.
    pub fn reserve(&mut self, stream: &RawStream, header: &Header, timeout: Duration) -> Result<Slot> {
        let len = header.len();
        if let Self::Cpu(end) = self {
            let part = Part::Host { address: end.reserve(*header, timeout)?.as_mut_ptr() as usize, len };
            return Ok(Slot { part, guard: end.core().memory().mapping.clone(), lease: None });
        }
        let (address, guard) = self.stream()?.reserve_open(stream, header)?;
        Ok(Slot { part: Part::Device { address, len }, guard, lease: None })
    }

    pub fn publish(&mut self, stream: &RawStream, header: &Header) -> Result<()> {
        match self {
            // The credit is still ours, so this is the same slot.
            Self::Cpu(end) => end.reserve(*header, Duration::ZERO)?.publish(),
            other => other.stream()?.publish_open(stream, header),
        }
    }

    pub fn flush(&mut self, timeout: Duration) -> Result<()> {
        match self {
            Self::Cpu(end) => end.flush(timeout),
            other => other.stream()?.flush(timeout),
        }
    }

    pub fn close(self, timeout: Duration) -> Result<()> {
        match self {
            Self::Cpu(end) => end.close(timeout),
            Self::Stream(end) => end.close(timeout),
            Self::Kernel(end) => end.close(timeout),
        }
    }

    pub fn abort(self) {
        self.core().give_up();
    }
}
