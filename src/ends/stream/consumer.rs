use std::time::Duration;

use super::end::{IN_PLACE, ON_CPU, StreamEnd};
use super::readiness::Gathering;
use super::sharing::release_carrier;
use super::{StreamOptions, stream_end};
use crate::cuda::{OwnStream, argument};
use crate::ends::device::Handover;
use crate::ends::explain::Awaited;
use crate::ends::share::{Share, is_carrier};
use crate::layout::{Preview, UNKNOWN};
use crate::memory::{Glimpse, Part};
use crate::os::fork::ParentOnly;
use crate::protocol::{Reader, Stop, poll_slot, wait_until};
use crate::stream::Capture;
use crate::stream::header_of;
use crate::stream::sealed::{self, Phase};
use crate::stream::{AsStream, Target};
use crate::{Error, Gpu, Header, Result};

/// The receiving end of a ring, driven by CUDA streams. Each call enqueues its work.
///
/// Calls run in the order they were made, also across streams. A receive that is not being captured returns once the
/// producer has queued its message, so the end of the ring comes from the right call.
///
/// A receive can still fail on the GPU. That is final for this end, a mismatch included, and surfaces at the next call
/// or at [`synchronize`](Self::synchronize). So that no later work can use the buffer, the receive holds its stream
/// until a call has returned the error, or the end is dropped. So wait by `synchronize`, or let another thread
/// [`check`](Self::check). If neither happens within the call's timeout, or 10 s if that is longer, the process ends
/// and prints the cause.
///
/// Once its producer has [shared](crate::Producer::share) a value, each receive first waits on the CPU for its message.
pub struct StreamConsumer {
    pub(super) end: StreamEnd,
    /// The last message that `recv_parts` took was a share.
    pub(super) took_share: bool,
    /// The last wait for an announcement was short.
    pub(super) was_quick: bool,
    /// The slots below it have come.
    pub(super) seen: u64,
    pub(super) gathering: Option<Gathering>,
    pub(super) own_stream: Option<ParentOnly<OwnStream>>,
}

stream_end!(StreamConsumer, KernelConsumer);

impl StreamConsumer {
    pub(crate) fn new(handover: Handover, gpu: Gpu, options: StreamOptions) -> Result<Self> {
        let end = StreamEnd::new(handover, gpu, options)?;
        Ok(Self { end, took_share: false, was_quick: false, seen: 0, gathering: None, own_stream: None })
    }

    /// Makes a receive that fails hold its stream, even under `WARPRING_ON_FAILURE=fill`.
    pub fn hold_on_failure(&mut self) -> Result<()> {
        self.end.device.hold_on_failure()
    }

    /// Receives the next message, which must have `buffer`'s length and, if both have one, its
    /// element type.
    #[inline]
    pub fn recv_into(&mut self, stream: &impl AsStream, buffer: &mut impl Target) -> Result<()> {
        self.recv_with(stream, &header_of(buffer)?, &mut [buffer])
    }

    /// Receives the next message, which must match `expected`, spreading it over `parts` in order.
    pub fn recv_with(
        &mut self,
        stream: &impl AsStream,
        expected: &Header,
        parts: &mut [&mut dyn Target],
    ) -> Result<()> {
        expected.check_parts(parts.iter().map(|part| part.bytes()))?;
        let capture = self.end.order.check_buffers(stream, parts.iter().map(|part| part.context()))?;
        self.keep_pace(stream)?;
        self.when_coming(stream, self.timeout(), |this| this.queue_recv(stream, capture, expected, parts))
    }

    /// A call that is blocked in the driver could not let a held stream go.
    #[inline]
    fn keep_pace(&mut self, stream: &impl AsStream) -> Result<()> {
        if self.end.posts_ahead { Ok(()) } else { self.end.keep_pace(stream) }
    }

    #[inline]
    fn queue_recv(
        &mut self,
        stream: &impl AsStream,
        capture: Capture,
        expected: &Header,
        parts: &mut [&mut dyn Target],
    ) -> Result<()> {
        if let Some(share) = self.next_share(stream, expected, self.timeout())? {
            let place = |part: &mut &mut dyn Target| Part::Device {
                address: part.write_on(stream, Phase::Before),
                len: part.bytes(),
            };
            // SAFETY: as below.
            let queued = unsafe { self.take_share(stream, &share, &Vec::from_iter(parts.iter_mut().map(place))) };
            parts.iter_mut().for_each(|part| _ = part.write_on(stream, Phase::After));
            return queued;
        }
        let slots = self.info().geometry.slots_for(expected.len());
        self.end.enqueue(stream, capture, slots, |context| {
            let spans = parts.iter_mut().map(|part| (part.write_on(stream, Phase::Before), part.bytes()));
            // SAFETY: the lengths were checked. A raw buffer's maker vouches for it, and cudarc frees
            // its own only after the use recorded below.
            let queued = unsafe { context.transfer(expected, spans, &[]) };
            parts.iter_mut().for_each(|part| _ = part.write_on(stream, Phase::After));
            queued
        })
    }

    /// Waits on the CPU for the message that the next call would receive, and describes it. A timeout
    /// here is not final. It waits for `stream` only once this end has been captured.
    pub fn peek(&mut self, stream: &impl AsStream, timeout: Duration) -> Result<Header> {
        self.look(stream, timeout).map(|(header, _)| header)
    }

    /// As `peek`, with the message's preview if it has one.
    pub(super) fn look(&mut self, stream: &impl AsStream, timeout: Duration) -> Result<(Header, Option<Preview>)> {
        if let Some(header) = self.await_gathered(timeout)? {
            return Ok((header, None));
        }
        let reader = self.reader(stream)?;
        let (header, preview) = self.look_at(&reader, timeout)?;
        if !is_carrier(&header) {
            self.end.share = None;
            return Ok((header, preview));
        }
        let share = self.end.seen_share().map_or_else(
            || {
                let (core, gpu) = (self.end.device.core(), Some(self.end.device.gpu));
                let peek = |to: &mut [u8]| self.peek_in_ring(&reader, (&header, &preview), to, timeout);
                Share::open(core, (reader.cursor, header), gpu, peek)
            },
            Ok,
        )?;
        Ok((self.end.share.insert(share).header, None))
    }

    pub(super) fn look_at(&mut self, reader: &Reader, timeout: Duration) -> Result<(Header, Option<Preview>)> {
        if let Some((_, header, preview)) = self.end.arrived.filter(|(position, ..)| *position == reader.cursor) {
            return Ok((header, preview));
        }
        let memory = self.end.device.core().memory();
        let poll = || match memory.glimpse(reader.end, reader.cursor) {
            Glimpse::Arrived(preview) => {
                // SAFETY: the producer leaves it alone until this end releases the slot.
                let preview = unsafe { preview.read() };
                Ok(Some((Header::from_label(&preview.label).map_err(Stop::Corrupt)?, Some(preview))))
            }
            Glimpse::NotYet => Ok(None),
            Glimpse::Unknown => {
                let header = poll_slot(memory, reader.cursor)?.map(|arrival| reader.header(memory, &arrival));
                Ok(header.transpose()?.map(|header| (header, None)))
            }
        };
        let found =
            wait_until(memory, reader.end, reader.cursor, timeout, poll).map_err(|stop| self.explain(stop, timeout))?;
        *self.end.arrived = Some((reader.cursor, found.0, found.1));
        Ok(found)
    }

    /// Drops every message behind which a newer one is all there, and says how many. It does not wait for one.
    pub fn skip_to_newest(&mut self, stream: &impl AsStream) -> Result<u64> {
        let had_gathered = self.gathering.is_some();
        if !self.skip_gathered()? {
            return Ok(0);
        }
        let mut reader = self.reader(stream)?;
        // One lap at most, or a fast producer could keep us here for ever.
        let (lap_end, mut skipped) = (reader.cursor + self.info().geometry.capacity, had_gathered.into());
        while reader.cursor < lap_end {
            let memory = self.end.device.core().memory();
            let stale = reader.superseded(memory).and_then(|slots| {
                let header = |_| reader.header(memory, &reader.wait_for_slot(memory, reader.cursor, Duration::ZERO)?);
                Ok(slots.zip(slots.map(header).transpose()?))
            });
            let Some((slots, header)) = stale.map_err(|stop| self.explain(stop, Duration::ZERO))? else { break };
            // SAFETY: address 0 drops the message.
            let discard = |context: &mut super::launch::LaunchContext| unsafe {
                context.transfer(&header, [(0, header.len())].into_iter(), &[])
            };
            self.end.enqueue(stream, Capture::Refused(ON_CPU), slots, discard)?;
            reader.cursor += slots;
            skipped += 1;
        }
        Ok(skipped)
    }

    /// Enqueues a wait for the next message, and gives its slot's address for the caller's kernels on
    /// `stream` to read. `expected` may be a plain length, and must fit one slot unless it was shared.
    ///
    /// It cannot be captured, and once this end has been captured it waits for `stream` first.
    pub fn borrow<'a>(&'a mut self, stream: &'a impl AsStream, expected: impl Into<Header>) -> Result<StreamLease<'a>> {
        let expected = expected.into();
        self.keep_pace(stream)?;
        let address = self.when_coming(stream, self.timeout(), |this| this.queue_borrow(stream, &expected))?;
        Ok(StreamLease { address, end: Some(&mut self.end), stream })
    }

    fn queue_borrow(&mut self, stream: &impl AsStream, expected: &Header) -> Result<u64> {
        if let Some(share) = self.next_share(stream, expected, self.timeout())? {
            return self.address_of(&share).inspect(|_| self.hold_share());
        }
        self.info().geometry.check_fits_slot(expected.len(), "recv_into")?;
        let position = self.end.position(stream, IN_PLACE)?;
        self.end.enqueue(stream, Capture::Refused(IN_PLACE), 0, |context| {
            context.park(1)?;
            // SAFETY: that is the kernel's parameter.
            unsafe { context.launch_thread(context.launcher.kernels.borrow, &[argument(expected.label())]) }
        })?;
        Ok(self.end.device.slot_address(position))
    }

    fn timeout(&self) -> Duration {
        Duration::from_nanos(self.end.device.config.timeout_ns)
    }

    pub(super) fn reader(&mut self, stream: &impl AsStream) -> Result<Reader> {
        Ok(Reader { cursor: self.end.position(stream, ON_CPU)?, end: self.end.device.core().end() })
    }

    /// A failure of queued work comes first, since the cursor means nothing after one.
    pub(super) fn explain(&self, stop: Stop, timeout: Duration) -> Error {
        let awaited = Awaited::Message { number: UNKNOWN };
        self.end.device.check().err().unwrap_or_else(|| self.end.device.core().explain(stop, timeout, awaited))
    }
}

/// A slot that the stream may read. Dropping it enqueues its release.
pub struct StreamLease<'a> {
    /// `None` once released.
    end: Option<&'a mut StreamEnd>,
    stream: &'a dyn sealed::Stream,
    address: u64,
}

impl StreamLease<'_> {
    /// The slot's device address, aligned to 256 bytes, or that of a shared buffer. It is for work enqueued before the
    /// release.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Frees the slot after the work enqueued on the stream so far.
    pub fn release(mut self) -> Result<()> {
        self.end.take().map_or(Ok(()), |end| release(end, self.stream))
    }
}

pub(super) fn release(end: &mut StreamEnd, stream: &dyn sealed::Stream) -> Result<()> {
    if let Some(share) = end.borrowed_share.take() {
        return release_carrier(end, stream, &share);
    }
    // SAFETY: the kernel has no parameter of its own.
    end.enqueue(stream, Capture::Refused(IN_PLACE), 1, |context| unsafe {
        context.launch_thread(context.launcher.kernels.release, &[])
    })
}

impl Drop for StreamLease<'_> {
    fn drop(&mut self) {
        let Some(end) = self.end.take() else { return };
        // Nobody hears of an error here, so it must not let a held stream go.
        let holding = end.device.holding.take();
        _ = release(end, self.stream);
        end.device.holding = holding;
    }
}

impl std::fmt::Debug for StreamLease<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "StreamLease at {:#x}", self.address)
    }
}
