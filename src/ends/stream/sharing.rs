//! Shares on streams: the sender's stream only publishes a carrier, and the receiver's makes the one copy.

use std::slice::{from_raw_parts, from_raw_parts_mut};
use std::sync::Arc;
use std::time::Duration;

use super::end::StreamEnd;
use super::staging::upload;
use super::{StreamConsumer, StreamProducer};
use crate::cuda::{StreamHandle, Stretch, copy_stretches};
use crate::ends::share::{Carrier, Share};
use crate::memory::{Part, RingMemory};
use crate::stream::sealed::{self, Phase};
use crate::stream::{AsStream, Capture, Source};
use crate::{Error, Gpu, Header, Loan, Result};

const SHARED: &str = "a share needs the CPU on both sides";

impl StreamProducer {
    /// As [`Producer::share`](crate::Producer::share), for what the work on `stream` so far leaves in `parts`.
    ///
    /// It does not hold the stream for a late receiver, unless the ring is full. It cannot be captured.
    pub fn share(&mut self, stream: &impl AsStream, header: &Header, parts: &[&dyn Source]) -> Result<Loan> {
        self.check_buffers(stream, parts.iter().map(|part| part.context()))?;
        let place =
            |part: &&dyn Source| Part::Device { address: part.read_on(stream, Phase::Before), len: part.bytes() };
        // SAFETY: a raw buffer's maker vouches for it, and cudarc frees its own only after the use recorded below.
        let loan = unsafe { self.share_parts(stream, header, &Vec::from_iter(parts.iter().map(place)), Box::new(())) };
        parts.iter().for_each(|part| _ = part.read_on(stream, Phase::After));
        loan
    }

    /// `owner` is kept until the loan ends.
    ///
    /// # Safety
    /// As for `send_parts`.
    pub(crate) unsafe fn share_parts(
        &mut self,
        stream: &impl AsStream,
        header: &Header,
        parts: &[Part],
        owner: Box<dyn Send>,
    ) -> Result<Loan> {
        self.check_both()?;
        let (position, gpu) = (self.end.position(stream, SHARED)?, self.end.device.gpu);
        // SAFETY: the caller's promise.
        let carrier = unsafe { Carrier::new(self.end.device.core(), position, header, parts, Some(gpu)) }?;
        let own_parts = carrier.as_ref().map(|carrier| [carrier.part()]);
        let (header, parts) = carrier
            .as_ref()
            .zip(own_parts.as_ref())
            .map_or((header, parts), |(carrier, parts)| (&carrier.header, parts));
        if let Some(copies) = carrier.as_ref().map(|carrier| &carrier.gpu_copies).filter(|copies| !copies.is_empty()) {
            self.end.keep_pace(stream)?;
            // SAFETY: the caller vouches for their sources, and their blocks are freed only behind this work.
            self.end.enqueue(stream, Capture::Refused(SHARED), 0, |context| unsafe {
                copy_stretches(gpu, context.stream, copies)
            })?;
        }
        // SAFETY: the caller's promise, and the carrier lives through the call.
        unsafe { self.send_parts(stream, header, parts) }?;
        let end = position + self.info().geometry.slots_for(header.len());
        Ok(Carrier::into_loan(carrier, self.end.device.core(), end, owner))
    }
}

impl StreamConsumer {
    /// The next message if it is a share, and matches. It waits on the CPU only if the producer has ever shared.
    #[inline]
    pub(super) fn next_share(
        &mut self,
        stream: &impl AsStream,
        expected: &Header,
        timeout: Duration,
    ) -> Result<Option<Arc<Share>>> {
        if self.gathering.is_none() && self.end.device.core().refuse_forked().is_ok() && self.end.may_be_blind() {
            return Ok(None);
        }
        self.look(stream, timeout)?.0.require(expected, self.info())?;
        Ok(self.end.seen_share())
    }

    /// The share that `peek` has found.
    pub(crate) fn seen_share(&self) -> Option<Arc<Share>> {
        self.end.seen_share()
    }

    /// Host parts are filled now, and device parts in one launch.
    ///
    /// # Safety
    /// As for `recv_parts`.
    pub(super) unsafe fn take_share(&mut self, stream: &impl AsStream, share: &Share, parts: &[Part]) -> Result<()> {
        let (gpu, mut start, mut copies, mut uploads) = (self.end.device.gpu, 0, Vec::new(), Vec::new());
        for &part in parts {
            match part {
                Part::Host { address, len: len @ 1.. } => {
                    // SAFETY: the caller's promise.
                    share.read(start, unsafe { from_raw_parts_mut(address as _, len) })?
                }
                Part::Device { address: to, len } => {
                    for found in share.as_seen_by(self.info().name(), gpu, start, len) {
                        match found? {
                            (at, Part::Device { address: from, len }) => {
                                copies.push(Stretch { to: to + at as u64, from, len })
                            }
                            (at, Part::Host { address, len }) => uploads.push((to + at as u64, address, len)),
                            (_, Part::Gap(_)) => {}
                        }
                    }
                }
                _ => {}
            }
            start += part.len();
        }
        self.end.enqueue(stream, Capture::Refused(SHARED), 0, |context| {
            for (to, address, len) in uploads {
                // SAFETY: the caller vouches for `to`, and the rest is in the carrier's payload, which is not pinned.
                unsafe { upload(context.stream, to, from_raw_parts(address as *const u8, len)) }?;
            }
            // SAFETY: the caller vouches for the targets, and a lent region is unmapped only behind queued work.
            unsafe { copy_stretches(gpu, context.stream, &copies) }
        })?;
        self.drop_share(stream, share)
    }

    /// Copies those bytes to the GPU, for the `work` that it then queues. That is given their address.
    pub(crate) fn enqueue_with(
        &mut self,
        stream: &impl AsStream,
        bytes: &[u8],
        work: impl FnOnce(StreamHandle, u64) -> Result<()>,
    ) -> Result<()> {
        let staged =
            if bytes.is_empty() { 0 } else { self.end.host_parts.reserve(self.end.device.gpu, bytes.len())? };
        self.end.enqueue(stream, Capture::Refused(SHARED), 0, |context| {
            // SAFETY: the staging has room, and the caller's bytes are not pinned.
            (!bytes.is_empty()).then(|| unsafe { upload(context.stream, staged, bytes) }).transpose()?;
            work(context.stream, staged)
        })
    }

    /// Takes the share that `peek` has found, behind the work that reads it.
    pub(crate) fn drop_share(&mut self, stream: &impl AsStream, share: &Share) -> Result<()> {
        self.set_gathering(None);
        release_carrier(&mut self.end, stream, share)
    }

    pub(crate) fn ring_memory(&self) -> &Arc<RingMemory> {
        &self.end.device.core().attachment.memory
    }

    pub(crate) fn gpu(&self) -> Gpu {
        self.end.device.gpu
    }

    /// Where the GPU finds a share that is borrowed whole.
    pub(super) fn address_of(&self, share: &Share) -> Result<u64> {
        let len = share.header.len();
        match share.as_seen_by(self.info().name(), self.end.device.gpu, 0, len).next().transpose()? {
            Some((_, Part::Device { address, len: first })) if first == len => Ok(address),
            None => Ok(0),
            _ => Err(Error::invalid("the shared message does not lie in one buffer of a pool; use `recv_into`")),
        }
    }

    /// Borrows the share that `peek` has found. Nothing but `release_open` may follow.
    pub(crate) fn hold_share(&mut self) {
        self.end.borrowed_share = self.end.seen_share();
        self.set_gathering(None);
    }
}

/// Ends the loan, behind the work on `stream` so far.
pub(super) fn release_carrier(end: &mut StreamEnd, stream: &dyn sealed::Stream, share: &Share) -> Result<()> {
    end.share = None;
    let Some(carrier) = &share.carrier else { return end.enqueue(stream, Capture::Refused(SHARED), 0, |_| Ok(())) };
    let slots = end.device.core().memory().info.geometry.slots_for(carrier.len());
    // SAFETY: address 0 drops the message.
    end.enqueue(stream, Capture::Refused(SHARED), slots, |context| unsafe {
        context.transfer(carrier, [(0, carrier.len())].into_iter(), &[])
    })
}
