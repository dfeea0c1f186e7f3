//! Messages whose parts may lie in host memory too. No call here blocks in the driver, where nothing could
//! interrupt it.

use std::slice::{from_raw_parts, from_raw_parts_mut};
use std::time::Duration;

use super::end::StreamEnd;
use super::spans::{CARRIED_BYTES, Span};
use super::staging::{QUICK_COPY_BYTES, upload};
use super::{StreamConsumer, StreamProducer};
use crate::cuda::call;
use crate::layout::{PREVIEW_BYTES, Preview};
use crate::memory::Part;
use crate::protocol::Reader;
use crate::stream::{AsStream, Capture};
use crate::{Gpu, Header, Result, RingInfo};

const HAS_HOST_PARTS: Capture = Capture::Refused("part of the message is in host memory");

/// A host part, and its place in the staging memory.
struct Staged {
    host: usize,
    device: u64,
    len: usize,
}

/// Where the kernel finds each part. `shortcut` is given each host part's address, length and offset in the
/// message, and may answer with a span's address. The other host parts are staged.
fn place(
    end: &mut StreamEnd,
    parts: &[Part],
    mut shortcut: impl FnMut(usize, usize, usize) -> Option<u64>,
) -> Result<(Vec<Span>, Vec<Staged>)> {
    let (mut spans, mut staged) = (Vec::with_capacity(parts.len()), Vec::new());
    let (mut offset, mut staged_bytes) = (0, 0);
    for &part in parts {
        let address = match part {
            Part::Device { address, .. } => address,
            Part::Host { address, len: len @ 1.. } => shortcut(address, len, offset).unwrap_or_else(|| {
                // Copies are widest between addresses that are equally far from a multiple of 16.
                let at = staged_bytes + offset.wrapping_sub(staged_bytes) % 16;
                staged.push((spans.len(), Staged { host: address, device: at as u64, len }));
                staged_bytes = at + len;
                0
            }),
            _ => 0,
        };
        spans.push((address, part.len()));
        offset += part.len();
    }
    let base = if staged.is_empty() { 0 } else { end.host_parts.reserve(end.device.gpu, staged_bytes)? };
    let settle = |(index, part): (usize, Staged)| {
        spans[index].0 = base + part.device;
        Staged { device: base + part.device, ..part }
    };
    let staged = staged.into_iter().map(settle).collect();
    Ok((spans, staged))
}

fn has_host_parts(parts: &[Part]) -> bool {
    parts.iter().any(|part| matches!(part, Part::Host { .. }))
}

/// The driver reads pinned memory later, when the caller may have changed it.
fn is_pinned(gpu: Gpu, address: usize) -> Result<bool> {
    let (_entered, mut flags) = (gpu.enter_aside()?, 0);
    // SAFETY: `flags` outlives the call, and the address is only looked up.
    Ok(unsafe { call!(cuMemHostGetFlags(&mut flags, address as *mut _)) }.is_ok())
}

/// The bytes of a preview that are the message's.
fn previewed<'a>(preview: &'a Option<Preview>, header: &Header, ring: &RingInfo) -> &'a [u8] {
    preview.as_ref().map_or(&[], |preview| &preview.start[..header.len().min(ring.slot_bytes()).min(PREVIEW_BYTES)])
}

impl StreamProducer {
    /// # Safety
    /// Host parts must be readable during the call, and device parts as for a `RawBuffer`.
    pub(crate) unsafe fn send_parts(&mut self, stream: &impl AsStream, header: &Header, parts: &[Part]) -> Result<()> {
        header.check_parts(parts.iter().map(Part::len))?;
        self.check_both()?;
        let (slots, end) = (self.info().geometry.slots_for(header.len()), &mut self.end);
        end.keep_pace(stream)?;
        if let [Part::Device { address, len }] = *parts {
            // SAFETY: the caller's promise.
            return end.enqueue(stream, Capture::Allowed, slots, |context| unsafe {
                context.transfer(header, [(address, len)].into_iter(), &[])
            });
        }
        let mut carried = Vec::new();
        let (spans, staged) = place(end, parts, |address, len, _| {
            let at = carried.len();
            (at + len <= CARRIED_BYTES).then(|| {
                // SAFETY: the caller's promise.
                carried.extend_from_slice(unsafe { from_raw_parts(address as *const u8, len) });
                at as u64 + 1
            })
        })?;
        for Staged { host, device, len } in staged {
            let must_wait = len > QUICK_COPY_BYTES || is_pinned(end.device.gpu, host)?;
            if must_wait {
                end.enqueue(stream, HAS_HOST_PARTS, 0, |_| Ok(()))?;
                end.synchronize()?;
            }
            end.enqueue(stream, HAS_HOST_PARTS, 0, |context| {
                // SAFETY: the caller's promise, the staging holds that range, and pinned memory is waited for.
                unsafe { upload(context.stream, device, from_raw_parts(host as *const u8, len)) }?;
                if must_wait { context.stream.synchronize() } else { Ok(()) }
            })?;
        }
        let capture = if has_host_parts(parts) { HAS_HOST_PARTS } else { Capture::Allowed };
        // SAFETY: the caller's promise, and the staging outlives the work on it.
        end.enqueue(stream, capture, slots, |context| unsafe { context.transfer(header, spans.into_iter(), &carried) })
    }
}

impl StreamConsumer {
    /// With host parts it waits on the CPU: for `timeout` until the message begins, and then until they are filled.
    ///
    /// # Safety
    /// Host parts must be writable during the call, and device parts as for a `RawBuffer`.
    pub(crate) unsafe fn recv_parts(
        &mut self,
        stream: &impl AsStream,
        expected: &Header,
        parts: &[Part],
        timeout: Duration,
    ) -> Result<()> {
        expected.check_parts(parts.iter().map(Part::len))?;
        self.end.keep_pace(stream)?;
        // SAFETY: the caller's promise.
        let queue = |this: &mut Self| unsafe { this.queue_parts(stream, expected, parts, timeout) };
        if has_host_parts(parts) { queue(self) } else { self.when_coming(stream, timeout, queue) }
    }

    /// # Safety
    /// As for `recv_parts`.
    #[inline]
    unsafe fn queue_parts(
        &mut self,
        stream: &impl AsStream,
        expected: &Header,
        parts: &[Part],
        timeout: Duration,
    ) -> Result<()> {
        let slots = self.info().geometry.slots_for(expected.len());
        let share = self.next_share(stream, expected, timeout)?;
        self.took_share = share.is_some();
        if let Some(share) = share {
            // SAFETY: the caller's promise.
            return unsafe { self.take_share(stream, &share, parts) };
        }
        let mut preview = None;
        if has_host_parts(parts) {
            // Up to here a timeout, a signal or a mismatch leaves the message in the ring.
            let header;
            (header, preview) = self.look(stream, timeout)?;
            header.require(expected, self.info())?;
        }
        let (known, end) = (previewed(&preview, expected, self.info()), &mut self.end);
        let staged = if let [Part::Device { address, len }] = *parts {
            // SAFETY: the caller's promise.
            end.enqueue(stream, Capture::Allowed, slots, |context| unsafe {
                context.transfer(expected, [(address, len)].into_iter(), &[])
            })?;
            Vec::new()
        } else {
            let (spans, staged) = place(end, parts, |address, len, offset| {
                let bytes = known.get(offset..offset + len)?;
                // SAFETY: the caller's promise.
                unsafe { bytes.as_ptr().copy_to_nonoverlapping(address as *mut u8, len) };
                Some(0)
            })?;
            // SAFETY: the caller's promise, and the staging outlives the work on it.
            end.enqueue(stream, Capture::Allowed, slots, |context| unsafe {
                context.transfer(expected, spans.into_iter(), &[])
            })?;
            staged
        };
        if staged.is_empty() {
            return if has_host_parts(parts) { self.await_whole(expected) } else { Ok(()) };
        }
        let gpu = end.device.gpu;
        // SAFETY: the caller's promise, and the staging holds that range.
        let copy_out = |Staged { host, device, len }| unsafe { gpu.read(device, from_raw_parts_mut(host as _, len)) };
        let delivered = end.synchronize().and_then(|()| staged.into_iter().try_for_each(copy_out));
        // The message is taken but not delivered, and no later one may stand in for it.
        delivered.inspect_err(|error| end.device.break_with(error))
    }

    /// After `recv_parts` of a message whose start had arrived, waits until none of it can fail to come.
    #[inline]
    pub(crate) fn await_whole(&mut self, header: &Header) -> Result<()> {
        // The producer can die only between slots.
        if self.info().geometry.slots_for(header.len()) == 1 || self.took_share || self.seen >= self.end.cursor {
            return Ok(());
        }
        self.end.synchronize().inspect_err(|error| self.end.device.break_with(error))
    }

    /// The start of the next message, which stays in the ring. `to` must fit the message and the ring.
    pub(crate) fn peek_payload(&mut self, stream: &impl AsStream, to: &mut [u8], timeout: Duration) -> Result<()> {
        let (header, preview) = self.look(stream, timeout)?;
        if let Some(share) = self.seen_share() {
            return share.read(0, to);
        }
        let reader = self.reader(stream)?;
        self.peek_in_ring(&reader, (&header, &preview), to, timeout)
    }

    pub(super) fn peek_in_ring(
        &self,
        reader: &Reader,
        (header, preview): (&Header, &Option<Preview>),
        to: &mut [u8],
        timeout: Duration,
    ) -> Result<()> {
        if let Some(known) = previewed(preview, header, self.info()).get(..to.len()) {
            to.copy_from_slice(known);
            return Ok(());
        }
        reader.peek_payload(self.end.device.core().memory(), to, timeout).map_err(|stop| self.explain(stop, timeout))
    }
}
