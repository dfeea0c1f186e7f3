use std::time::Duration;

use super::end::{IN_PLACE, ON_CPU, StreamEnd};
use super::{StreamOptions, stream_end};
use crate::cuda::argument;
use crate::ends::device::Handover;
use crate::layout::{Driver, End};
use crate::protocol::Writer;
use crate::stream::Capture;
use crate::stream::header_of;
use crate::stream::sealed::{self, Phase};
use crate::stream::{AsStream, Source};
use crate::{Gpu, Header, Result};

/// The sending end of a ring, driven by CUDA streams. Each call enqueues its work and returns.
///
/// Calls run in the order they were made, also across streams. A failure is final for this end, and surfaces at the
/// next call or at [`synchronize`](Self::synchronize). A send that was queued behind a failed receive or collective
/// fails too. Dropping the end lets sends that have room finish and fails the
/// rest; [`close`](Self::close) waits for all of them.
pub struct StreamProducer {
    pub(super) end: StreamEnd,
    /// The credit that the CPU has seen.
    pub(super) scout: Writer,
}

stream_end!(StreamProducer, KernelProducer);

impl StreamProducer {
    pub(crate) fn new(handover: Handover, gpu: Gpu, options: StreamOptions) -> Result<Self> {
        Ok(Self { scout: Writer::new(handover.cursor), end: StreamEnd::new(handover, gpu, options)? })
    }

    /// Sends `buffer` as one message, with its element type if it has one.
    #[inline]
    pub fn send(&mut self, stream: &impl AsStream, buffer: &impl Source) -> Result<()> {
        self.send_with(stream, &header_of(buffer)?, &[buffer])
    }

    /// Sends `parts`, back to back, as one message that `header` describes.
    pub fn send_with(&mut self, stream: &impl AsStream, header: &Header, parts: &[&dyn Source]) -> Result<()> {
        header.check_parts(parts.iter().map(|part| part.bytes()))?;
        let capture = self.end.order.check_buffers(stream, parts.iter().map(|part| part.context()))?;
        self.check_both()?;
        let slots = self.info().geometry.slots_for(header.len());
        self.end.enqueue(stream, capture, slots, |context| {
            let spans = parts.iter().map(|part| (part.read_on(stream, Phase::Before), part.bytes()));
            // SAFETY: the lengths were checked. A raw buffer's maker vouches for it, and cudarc frees
            // its own only after the use recorded below.
            let queued = unsafe { context.transfer(header, spans, &[]) };
            parts.iter().for_each(|part| _ = part.read_on(stream, Phase::After));
            queued
        })
    }

    /// Enqueues a wait for a free slot, and gives its address for the caller's kernels on `stream` to
    /// write. `header` may be a plain length, and must fit one slot.
    ///
    /// It cannot be captured, and once this end has been captured it waits for `stream` first.
    pub fn reserve<'a>(
        &'a mut self,
        stream: &'a impl AsStream,
        header: impl Into<Header>,
    ) -> Result<StreamReservation<'a>> {
        let header = header.into();
        self.info().geometry.check_fits_slot(header.len(), "send")?;
        self.check_both()?;
        let position = self.end.position(stream, IN_PLACE)?;
        self.await_cpu_readers(position)?;
        self.end.enqueue(stream, Capture::Refused(IN_PLACE), 0, |context| {
            context.park(1)?;
            // SAFETY: that is the kernel's parameter.
            unsafe { context.launch_thread(context.launcher.kernels.reserve, &[argument(&position)]) }
        })?;
        Ok(StreamReservation { address: self.end.device.slot_address(position), end: &mut self.end, stream, header })
    }

    /// The caller's kernel writes the slot even if the wait for it fails. A GPU that is still reading there is held for
    /// that, but a CPU with a lease could not be stopped. So on a host ring that a CPU may read, the wait is made here.
    #[inline]
    fn await_cpu_readers(&self, position: u64) -> Result<()> {
        let (device, memory) = (&self.end.device, self.end.device.core().memory());
        let is_on_gpu = || !memory.info.is_broadcast() && memory.page(End::CONSUMER).driver() > Some(Driver::Cpu);
        if memory.device.is_some() || is_on_gpu() {
            return Ok(());
        }
        let waited = device.core().wait_for_room(position, 0, Duration::from_nanos(device.config.timeout_ns));
        self.check().and(waited)
    }

    /// How many consumers will see the next message.
    pub fn consumers(&self) -> usize {
        self.end.device.core().consumers()
    }

    /// Waits on the CPU until at least `count` consumers will see the next message.
    pub fn wait_for_consumers(&mut self, count: usize, timeout: Duration) -> Result<()> {
        self.end.device.core().wait_for_consumers(count, timeout)
    }

    /// Waits on the CPU until a send of `len` bytes would not hold its stream up, which matters on a stream
    /// that others share. A timeout here is not final. It waits for `stream` only once this end has been captured.
    pub fn wait_for_room(&mut self, stream: &impl AsStream, len: usize, timeout: Duration) -> Result<()> {
        let cursor = self.end.position(stream, ON_CPU)?;
        let waited = self.end.device.core().wait_for_room(cursor, len, timeout);
        // The cursor means nothing after a failure of queued work.
        self.check().and(waited)
    }

    /// Synchronises, then waits on the CPU until everything sent has been received and released.
    pub fn flush(&mut self, timeout: Duration) -> Result<()> {
        self.synchronize()?;
        self.end.device.core().flush(self.end.device.read_state()?.cursor, timeout)
    }

    /// Synchronises, then does as [`Producer::close`](crate::Producer::close).
    pub fn close(mut self, timeout: Duration) -> Result<()> {
        self.synchronize()?;
        self.end.device.core().close(self.end.device.read_state()?.cursor, timeout)
    }

    /// Ends the ring as a failure: the consumer gets [`Error::PeerDied`](crate::Error::PeerDied)
    /// after the messages that are whole by then.
    pub fn abort(self) {
        self.end.device.core().give_up();
    }

    #[inline]
    pub(super) fn check_both(&self) -> Result<()> {
        self.check()?;
        self.end.device.core().check_peer()
    }
}

/// A slot that the stream may write. Dropped without [`publish`](Self::publish), it sends nothing.
#[must_use = "nothing is sent until `publish`"]
pub struct StreamReservation<'a> {
    end: &'a mut StreamEnd,
    stream: &'a dyn sealed::Stream,
    header: Header,
    address: u64,
}

impl StreamReservation<'_> {
    /// The slot's device address, aligned to 256 bytes. It is for work enqueued before `publish`.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Sends the slot as one message, after the work enqueued on the stream so far.
    pub fn publish(self) -> Result<()> {
        publish(self.end, self.stream, &self.header)
    }
}

pub(super) fn publish(end: &mut StreamEnd, stream: &dyn sealed::Stream, header: &Header) -> Result<()> {
    end.enqueue(stream, Capture::Refused(IN_PLACE), 1, |context| {
        // SAFETY: that is the kernel's parameter.
        unsafe { context.launch_thread(context.launcher.kernels.publish, &[argument(header.label())]) }
    })
}

impl std::fmt::Debug for StreamReservation<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "StreamReservation for {}", self.header)
    }
}
