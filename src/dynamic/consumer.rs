use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::drive::{Drive, Driven, Slot, dynamic_end};
use crate::assembly::Supplier;
use crate::ends::Share;
use crate::memory::{Part, shield};
use crate::message::{Incoming, Leaf};
use crate::{Gpu, Header, KernelConsumer, Lease, RawStream, Result, StreamConsumer};

/// An end on the CPU ignores every `stream`.
pub type Consumer = Driven<crate::Consumer, StreamConsumer, KernelConsumer>;

dynamic_end!(Consumer);

impl Consumer {
    /// It means nothing to an end on the CPU.
    pub fn set_post_ahead(&mut self, posts_ahead: bool) {
        if let Self::Stream(end) = self {
            end.set_post_ahead(posts_ahead);
        }
    }

    /// Waits for what the end has queued, and refuses if kernels on `gpu` could not go on from there.
    pub fn prepare_for_kernels(&mut self, gpu: Gpu) -> Result<()> {
        self.core().refuse_gathering()?;
        if let Self::Stream(end) = self {
            end.prepare_for_kernels(gpu)?;
        }
        self.core().go_blind()
    }

    /// Whether a process of another user may have sent the next message.
    pub fn has_foreign_peer(&self) -> bool {
        self.core().memory().has_foreign_peer.load(SeqCst)
    }

    #[inline]
    pub fn is_ready(&mut self) -> Result<bool> {
        match self {
            Self::Cpu(end) => end.is_ready(),
            other => other.stream()?.is_ready(),
        }
    }

    #[inline]
    pub fn peek(&mut self, stream: &RawStream, timeout: Duration) -> Result<Header> {
        match self {
            Self::Cpu(end) => end.peek(timeout),
            other => other.stream()?.peek(stream, timeout),
        }
    }

    /// As `peek`, and refuses a message that does not match.
    pub fn expect(&mut self, stream: &RawStream, expected: &Header, timeout: Duration) -> Result<()> {
        self.peek(stream, timeout)?.require(expected, self.info())
    }

    /// What the message that `peek` has found holds. It stays in the ring.
    #[inline]
    pub fn describe(&mut self, stream: &RawStream, header: Header, timeout: Duration) -> Result<Incoming> {
        match self {
            Self::Cpu(end) => end.describe(header, timeout),
            other => other.stream()?.describe(stream, header, timeout),
        }
    }

    pub fn as_supplier<'a>(&'a mut self, stream: &'a RawStream) -> Result<Supplier<'a>> {
        match self {
            Self::Cpu(end) => Ok(Supplier::Cpu(end)),
            other => other.stream().map(|end| Supplier::Stream(end, stream)),
        }
    }

    /// On a stream it returns at once, unless it has host parts.
    ///
    /// # Safety
    /// Host parts must be writable during the call, and device parts as for a `RawBuffer`.
    #[inline]
    pub unsafe fn recv(
        &mut self,
        stream: &RawStream,
        expected: &Header,
        parts: &[Part],
        timeout: Duration,
    ) -> Result<()> {
        match self {
            // SAFETY: the caller's promise.
            Self::Cpu(end) => unsafe { end.recv_parts(expected, parts, timeout) },
            // SAFETY: the caller's promise.
            other => unsafe { other.stream()?.recv_parts(stream, expected, parts, timeout) },
        }
    }

    /// After `recv` of a message that `peek` had found, waits until none of it can fail to come.
    #[inline]
    pub fn await_whole(&mut self, header: &Header) -> Result<()> {
        if let Self::Stream(end) = self { end.await_whole(header) } else { Ok(()) }
    }

    /// The message that `peek` has found, where a write harms no other consumer. It is `None`, and takes nothing, if
    /// only a copy would do. On a stream nothing but `release` may follow.
    pub fn borrow(&mut self, stream: &RawStream, len: usize) -> Result<Option<Slot>> {
        let memory = self.core().attachment.memory.clone();
        if let Self::Cpu(end) = self {
            if memory.device.is_some() {
                return Ok(None);
            }
            let lease = end.borrow(Duration::ZERO)?;
            let (part, guard) = match &memory.broadcast_file {
                Some(file) => shield(&lease, file, lease.as_ptr().addr().wrapping_sub(memory.mapping.start().addr()))?,
                None => (Part::of(&lease), memory.mapping.clone() as _),
            };
            return Ok(Some(Slot { part, guard, lease: Some(lease) }));
        }
        let end = self.stream()?;
        let shift = if memory.info.is_broadcast() { end.read_only_shift()? } else { Some(0) };
        let Some(shift) = shift else { return Ok(None) };
        let (address, guard) = end.borrow_open(stream, len)?;
        Ok(Some(Slot { part: Part::Device { address: address.wrapping_add(shift), len }, guard, lease: None }))
    }

    pub fn sees_a_share(&self) -> bool {
        self.seen_share().is_some()
    }

    /// As `borrow`, for the share that `describe` has found. It gives where each leaf lies.
    pub fn borrow_share(&mut self, incoming: &Incoming) -> Result<Option<(Vec<Slot>, Option<Lease>)>> {
        let (Some(share), is_on_cpu) = (self.seen_share(), matches!(self, Self::Cpu(_))) else { return Ok(None) };
        let nothing = if is_on_cpu { Part::of(&[]) } else { Part::Device { address: 0, len: 0 } };
        let slot = |(offset, leaf): (usize, &Leaf)| {
            let found = match share.locate(offset, leaf.len) {
                _ if leaf.len == 0 => Some((nothing, share.clone() as _)),
                Some(Part::Device { .. }) if is_on_cpu => None,
                _ => share.shield(offset, leaf.len)?,
            };
            Ok(found.map(|(part, guard)| Slot { part, guard, lease: None }))
        };
        let Some(slots) = incoming.places().map(slot).collect::<Result<_>>()? else { return Ok(None) };
        Ok(Some(match self {
            Self::Cpu(end) => (slots, Some(end.hold_seen_share())),
            other => (slots, other.stream().map(|end| end.hold_share()).map(|()| None)?),
        }))
    }

    fn seen_share(&self) -> Option<Arc<Share>> {
        match self {
            Self::Cpu(end) => end.seen_share(),
            Self::Stream(end) => end.seen_share(),
            Self::Kernel(_) => None,
        }
    }

    /// Gives back the slot that a stream has borrowed.
    pub fn release(&mut self, stream: &RawStream) -> Result<()> {
        self.stream()?.release_open(stream)
    }

    pub fn skip_to_newest(&mut self, stream: &RawStream) -> Result<u64> {
        match self {
            Self::Cpu(end) => end.skip_to_newest(),
            other => other.stream()?.skip_to_newest(stream),
        }
    }
}
