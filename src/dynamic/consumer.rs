use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::drive::{Drive, Driven, Slot, dynamic_end};
use crate::ends::Share;
use crate::memory::Part;
use crate::message::{Incoming, Leaf};
use crate::stream::Release;
use crate::{Gpu, Header, KernelConsumer, Lease, RawStream, Result, StreamConsumer};

/// An end on the CPU ignores every `stream`.
pub type Consumer = Driven<crate::Consumer, StreamConsumer, KernelConsumer>;

dynamic_end!(Consumer);

impl Consumer {
    /// For an end on streams.
    pub fn hold_on_failure(&mut self, release: Release) -> Result<()> {
        self.stream()?.hold(release)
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
        let memory = self.core().attachment.memory.clone();
        Incoming::read(header, memory.info.name(), memory.info.capacity_bytes(), |to| match &mut *self {
            Self::Cpu(end) => end.peek_payload(to, timeout),
            other => other.stream()?.peek_payload(stream, to, timeout),
        })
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

    /// The message that `peek` has found. On a stream nothing but `release` may follow. On the CPU, the ring must
    /// be in host memory.
    pub fn borrow(&mut self, stream: &RawStream, len: usize) -> Result<Slot> {
        if let Self::Cpu(end) = self {
            let lease = end.borrow(Duration::ZERO)?;
            let part = Part::Host { address: lease.as_ptr() as usize, len: lease.len() };
            return Ok(Slot { part, guard: end.core().memory().mapping.clone(), lease: Some(lease) });
        }
        let (address, guard) = self.stream()?.borrow_open(stream, len)?;
        Ok(Slot { part: Part::Device { address, len }, guard, lease: None })
    }

    pub fn sees_a_share(&self) -> bool {
        self.seen_share().is_some()
    }

    /// Borrows the share that `describe` has found, and gives where each leaf lies. On a stream nothing but `release` may
    /// follow. It is `None`, and takes nothing, if the CPU would have to see GPU memory or a leaf is in several places.
    pub fn borrow_share(&mut self, incoming: &Incoming) -> Result<Option<(Vec<Slot>, Option<Lease>)>> {
        let (Some(share), is_on_cpu) = (self.seen_share(), matches!(self, Self::Cpu(_))) else { return Ok(None) };
        let nothing = if is_on_cpu { Part::of(&[]) } else { Part::Device { address: 0, len: 0 } };
        let slot = |(offset, leaf): (usize, &Leaf)| {
            let part = if leaf.len == 0 { nothing } else { share.locate(offset, leaf.len)? };
            (!is_on_cpu || matches!(part, Part::Host { .. })).then(|| Slot { part, guard: share.clone(), lease: None })
        };
        let Some(slots) = incoming.places().map(slot).collect() else { return Ok(None) };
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
