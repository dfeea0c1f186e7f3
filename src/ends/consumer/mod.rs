mod readiness;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fmt, slice};

use super::cpu::{CpuEnd, check_host_parts};
use super::device::{DeviceEnd, Handover};
use super::explain::{Awaited, explain};
use super::gathering::Gathering;
use super::lease::Place;
use super::message::Buffer;
use super::share::{Share, is_carrier};
use crate::layout::{Driver, End};
use crate::memory::{Part, RingMemory};
use crate::protocol::{Arrival, Memory, Reader, Run, Stop, is_spoiled, notify, peer_status, poll_slot};
use crate::rendezvous::{self, Role, Shared};
use crate::wait::interrupt;
use crate::{
    Error, Gpu, Header, KernelConsumer, Lease, Message, Result, RingInfo, RingSpec, StreamConsumer, StreamOptions,
};

/// Copying this much takes long enough for a Ctrl-C to come meanwhile, which then leaves the message where it is.
const INTERRUPTIBLE_COPY_BYTES: usize = 16 << 20;

/// The receiving end of a ring, driven by a CPU thread.
///
/// A `timeout` bounds each wait for the producer. A call that times out or meets a mismatch leaves
/// the message in the ring and may be repeated, except with a message larger than the ring: stopping
/// inside one ends the consumer. After a failed call the destination's contents are unspecified.
pub struct Consumer {
    cpu: CpuEnd,
    reader: Reader,
    /// What the message at the cursor stands for, once it is known to be a carrier.
    share: Option<Arc<Share>>,
    /// It stays until `share` has been taken.
    gathering: Option<Box<Gathering>>,
    /// The slots below it have come.
    seen: u64,
}

impl Consumer {
    /// Creates a ring under `name` and takes its receiving end. It does not wait for a producer.
    pub fn create(name: &str, spec: RingSpec) -> Result<Self> {
        rendezvous::create(name, &spec, End::CONSUMER).map(Self::new)
    }

    /// Takes a receiving end of the ring that a producer creates under `name`, waiting for it to
    /// appear. On a broadcast ring it starts at the next message to begin.
    pub fn open(name: &str, timeout: Duration) -> Result<Self> {
        let attachment = rendezvous::open(name, Role::Consumer, timeout)?;
        let (memory, end) = (&*attachment.memory, attachment.end);
        if memory.info.is_broadcast() {
            let reader = Reader::join(memory, end, memory.start, timeout)
                .map_err(|stop| explain(memory, end, stop, timeout, Awaited::Boundary))?;
            attachment.cursor.store(reader.cursor, Relaxed);
        }
        Ok(Self::new(attachment))
    }

    pub(crate) fn new(attachment: Shared) -> Self {
        let reader = Reader { end: attachment.end, cursor: attachment.cursor.load(Relaxed) };
        Self { cpu: CpuEnd::new(attachment), reader, share: None, gathering: None, seen: 0 }
    }

    /// The ring's name, geometry and memory.
    pub fn info(&self) -> &RingInfo {
        &self.memory().info
    }

    /// Receives the next message into a new buffer.
    pub fn recv(&mut self, timeout: Duration) -> Result<Message> {
        let (arrival, header) = self.arrive(timeout)?;
        let mut payload = Buffer::try_zeroed(header.len())?;
        self.copy_out(&arrival, header.len(), [Run::Bytes(&mut *payload)], timeout)?;
        self.announce();
        Ok(Message { header, payload })
    }

    /// Receives the next message, which must be exactly as long as `buffer`.
    #[inline(always)]
    pub fn recv_into(&mut self, buffer: &mut [u8], timeout: Duration) -> Result<Header> {
        self.cpu.enter()?;
        let memory = self.cpu.core.memory();
        // On a GPU ring an access can fail, which only the longer way checks.
        if timeout.is_zero()
            || memory.device.is_some()
            || self.gathering.is_some()
            || !self.reader.recv_packet(memory, buffer)
        {
            return self.recv_with(&Header::bytes(buffer.len()), &mut [buffer], timeout);
        }
        self.cpu.messages += 1;
        self.announce();
        Ok(Header::bytes(buffer.len()))
    }

    /// Receives the next message, which must match `expected`, spreading it over `parts` in order.
    pub fn recv_with(&mut self, expected: &Header, parts: &mut [&mut [u8]], timeout: Duration) -> Result<Header> {
        expected.check_parts(parts.iter().map(|part| part.len()))?;
        self.recv_runs(expected, parts.iter_mut().map(|part| Run::Bytes(&mut **part)), timeout)
    }

    /// # Safety
    /// Host parts must be writable during the call. They may overlap, and then the last one wins.
    pub(crate) unsafe fn recv_parts(&mut self, expected: &Header, parts: &[Part], timeout: Duration) -> Result<()> {
        check_host_parts(expected, parts)?;
        let runs = parts.iter().map(|part| match *part {
            Part::Host { address, len: len @ 1.. } => {
                // SAFETY: the caller's promise, and the reader is done with each run before it takes the next.
                Run::Bytes(unsafe { slice::from_raw_parts_mut(address as _, len) })
            }
            _ => Run::Gap(part.len()),
        });
        self.recv_runs(expected, runs, timeout).map(drop)
    }

    #[inline]
    fn recv_runs<'a>(
        &mut self,
        expected: &Header,
        runs: impl Iterator<Item = Run<&'a mut [u8]>>,
        timeout: Duration,
    ) -> Result<Header> {
        let (arrival, header) = self.arrive(timeout)?;
        header.require(expected, self.info())?;
        self.copy_out(&arrival, header.len(), runs, timeout)?;
        self.announce();
        Ok(header)
    }

    /// Receives the next message if all of it is there now, and is [`Error::Empty`] otherwise.
    pub fn try_recv(&mut self) -> Result<Message> {
        self.require_message()?;
        self.recv(Duration::ZERO)
    }

    /// Waits for one message, then takes those that are there already, up to `most` in all, and
    /// wakes the producer once. `visit` sees each in turn. Returns how many there were.
    pub fn recv_batch(
        &mut self,
        most: usize,
        timeout: Duration,
        mut visit: impl FnMut(&Header, &[u8]),
    ) -> Result<usize> {
        // Wakes the producer even if `visit` panics.
        struct Batch<'a>(&'a mut Consumer);
        impl Drop for Batch<'_> {
            fn drop(&mut self) {
                self.0.announce();
            }
        }
        self.cpu.enter()?;
        let (batch, mut payload) = (Batch(self), Buffer::zeroed(0));
        for count in 0..most {
            if count > 0 && !matches!(batch.0.reader.whole_message(batch.0.memory()), Ok(Some(_))) {
                return Ok(count);
            }
            let received = batch.0.arrive(timeout).and_then(|(arrival, header)| {
                if payload.len() < header.len() {
                    payload = Buffer::try_zeroed(header.len())?;
                }
                batch
                    .0
                    .copy_out(&arrival, header.len(), [Run::Bytes(&mut payload[..header.len()])], timeout)
                    .map(|()| header)
            });
            match received {
                Ok(header) => visit(&header, &payload[..header.len()]),
                Err(error) if count == 0 => return Err(error),
                // It will come again on the next call.
                Err(_) => return Ok(count),
            }
        }
        Ok(most)
    }

    /// Receives the newest message that is all there, or else the next, and says how many older ones it dropped.
    pub fn recv_newest(&mut self, timeout: Duration) -> Result<(Message, u64)> {
        let skipped = self.skip_to_newest()?;
        Ok((self.recv(timeout)?, skipped))
    }

    /// Drops every message behind which a newer one is all there, and says how many. Any receive may follow.
    pub fn skip_to_newest(&mut self) -> Result<u64> {
        self.cpu.enter()?;
        let mut skipped = 0;
        if self.gathering.is_some() {
            if self.share.is_none() || !matches!(self.reader.whole_message(self.memory()), Ok(Some(_))) {
                return Ok(0);
            }
            drop(self.hold_seen_share());
            skipped += 1;
        }
        // One lap at most, or a fast producer could keep us here for ever.
        let lap_end = self.reader.cursor + self.memory().geometry().capacity;
        while self.reader.cursor < lap_end {
            let superseded = self.reader.superseded(self.memory());
            let Some(slots) = superseded.map_err(|stop| self.fail(stop, false, Duration::ZERO))? else { break };
            self.reader.discard(self.cpu.core.memory(), slots);
            self.share = None;
            self.cpu.messages += 1;
            skipped += 1;
        }
        self.publish_cursor();
        Ok(skipped)
    }

    /// Waits for the next message and describes it without taking it.
    pub fn peek(&mut self, timeout: Duration) -> Result<Header> {
        self.arrive(timeout).map(|(_, header)| header)
    }

    /// Takes the next message without copying it. It must fit one slot, unless it was shared.
    pub fn borrow(&mut self, timeout: Duration) -> Result<Lease> {
        let (arrival, header) = self.arrive(timeout)?;
        if let Some(share) = &self.share {
            let place = Place::of_share(share)?;
            return Ok(self.hold_share(place));
        }
        self.memory().geometry().check_fits_slot(header.len(), "recv")?;
        let lease = Lease::new(&self.cpu.core.attachment, self.reader.cursor, &arrival, header);
        if self.memory().is_faulty() {
            return Err(self.fail(Stop::Fault, true, timeout));
        }
        // On a GPU ring the lease has a copy, which a producer whose `reserve` has failed may have torn.
        if self.memory().device.is_some() && is_spoiled(self.memory(), self.reader.cursor) {
            return Err(self.fail(Stop::PeerDied, true, timeout));
        }
        self.reader.cursor += 1;
        self.cpu.messages += 1;
        self.publish_cursor();
        Ok(lease)
    }

    /// As [`borrow`](Self::borrow) if a message is there now, and [`Error::Empty`] otherwise.
    pub fn try_borrow(&mut self) -> Result<Lease> {
        self.require_message()?;
        self.borrow(Duration::ZERO)
    }

    /// Hands this end to CUDA streams on `gpu`.
    pub fn for_streams(self, gpu: &Gpu) -> Result<StreamConsumer> {
        self.for_streams_with(gpu, StreamOptions::new())
    }

    /// Hands this end to CUDA streams on `gpu`, with options.
    pub fn for_streams_with(self, gpu: &Gpu, options: StreamOptions) -> Result<StreamConsumer> {
        StreamConsumer::new(self.hand_over()?, *gpu, options)
    }

    /// Hands this end to the caller's own kernels on `gpu`.
    pub fn for_kernels(self, gpu: &Gpu) -> Result<KernelConsumer> {
        self.cpu.check().and_then(|()| self.core().go_blind().inspect_err(|_| self.core().give_up()))?;
        DeviceEnd::new(self.hand_over()?, *gpu, Driver::Kernel).map(KernelConsumer::new)
    }

    pub(crate) fn peek_payload(&mut self, to: &mut [u8], timeout: Duration) -> Result<()> {
        self.cpu.enter()?;
        if let Some(share) = &self.share {
            return share.read(0, to);
        }
        self.reader.peek_payload(self.memory(), to, timeout).map_err(|stop| self.fail(stop, false, timeout))
    }

    /// The share that `peek` has found.
    pub(crate) fn seen_share(&self) -> Option<Arc<Share>> {
        self.share.clone()
    }

    /// Takes that share. The lease has no bytes, for a caller that finds them itself.
    pub(crate) fn hold_seen_share(&mut self) -> Lease {
        self.hold_share(Place::Copy(Buffer::zeroed(0)))
    }

    fn hold_share(&mut self, place: Place) -> Lease {
        let share = self.share.take().expect("the caller has seen it");
        let slots = share.carrier.map_or(0, |carrier| self.memory().geometry().slots_for(carrier.len()));
        self.set_gathering(None);
        let lease = Lease::of(&self.cpu.core.attachment, share.position..share.position + slots, share.header, place);
        self.reader.cursor += slots;
        self.cpu.messages += 1;
        self.publish_cursor();
        lease
    }

    #[inline]
    pub(crate) fn core(&self) -> &super::end_core::EndCore {
        &self.cpu.core
    }

    pub(crate) fn hand_over(self) -> Result<Handover> {
        self.cpu.check()?;
        self.core().refuse_gathering().inspect_err(|_| self.core().give_up())?;
        Ok(Handover { cursor: self.reader.cursor, messages: self.cpu.messages, core: self.cpu.core })
    }

    #[inline]
    fn memory(&self) -> &RingMemory {
        self.cpu.core.memory()
    }

    #[cold]
    fn fail(&mut self, stop: Stop, mid_message: bool, timeout: Duration) -> Error {
        self.cpu.fail(stop, mid_message, timeout, Awaited::Message { number: self.cpu.messages })
    }

    #[inline]
    fn header(&mut self, arrival: &Arrival) -> Result<Header> {
        self.reader.header(self.memory(), arrival).map_err(|stop| self.fail(stop, false, Duration::ZERO))
    }

    #[inline]
    fn arrive(&mut self, timeout: Duration) -> Result<(Arrival, Header)> {
        self.cpu.enter()?;
        if self.gathering.is_some() {
            return self.await_gathered(timeout).map(|header| (Arrival::Slot { continues: false }, header));
        }
        let arrival = self.reader.wait_for_slot(self.memory(), self.reader.cursor, timeout);
        let arrival = arrival.map_err(|stop| self.fail(stop, false, timeout))?;
        let header = self.header(&arrival)?;
        Ok((arrival, if is_carrier(&header) { self.open_share(header, timeout)? } else { header }))
    }

    #[cold]
    fn open_share(&mut self, carrier: Header, timeout: Duration) -> Result<Header> {
        if self.share.is_none() {
            let (core, reader) = (&self.cpu.core, &self.reader);
            let explain = |stop| core.explain(stop, timeout, Awaited::Message { number: self.cpu.messages });
            let peek = |to: &mut [u8]| reader.peek_payload(core.memory(), to, timeout).map_err(explain);
            self.share = Some(Share::open(core, (reader.cursor, carrier), None, peek)?);
        }
        Ok(self.share.as_ref().map_or(carrier, |share| share.header))
    }

    #[cold]
    fn copy_out_of<'a>(&mut self, share: &Share, runs: impl IntoIterator<Item = Run<&'a mut [u8]>>) -> Result<()> {
        let mut start = 0;
        for run in runs {
            start += match run {
                Run::Bytes(to) => share.read(start, to).map(|()| to.len())?,
                Run::Gap(len) => len,
            };
        }
        if start >= INTERRUPTIBLE_COPY_BYTES {
            interrupt::ask()?;
        }
        self.hold_seen_share().release()
    }

    #[inline]
    fn copy_out<'a>(
        &mut self,
        arrival: &Arrival,
        length: usize,
        runs: impl IntoIterator<Item = Run<&'a mut [u8]>>,
        timeout: Duration,
    ) -> Result<()> {
        if let Some(share) = self.share.clone() {
            return self.copy_out_of(&share, runs);
        }
        let first = self.reader.cursor;
        let received = self.reader.recv(self.cpu.core.memory(), arrival, length, runs, timeout);
        received.map_err(|stop| self.fail(stop, self.reader.cursor != first, timeout))?;
        self.cpu.messages += 1;
        Ok(())
    }

    #[inline]
    fn publish_cursor(&self) {
        self.cpu.core.attachment.cursor.store(self.reader.cursor, Relaxed);
    }

    #[inline]
    fn announce(&self) {
        self.publish_cursor();
        notify(self.memory(), self.reader.end);
    }

    pub(crate) fn require_message(&mut self) -> Result<()> {
        self.cpu.enter()?;
        if self.gathering.is_some() {
            return self.lack()?.map_or(Ok(()), |_| Err(Error::Empty));
        }
        let status = peer_status(self.memory(), self.reader.end);
        match self
            .reader
            .whole_message(self.memory())
            .and_then(|whole| if whole.is_some() { Ok(true) } else { status.map(|()| false) })
        {
            Ok(true) => Ok(()),
            Ok(false) => {
                if let Ok(Some(arrival)) = poll_slot(self.memory(), self.reader.cursor) {
                    let length = self.header(&arrival)?.len();
                    self.cpu.check_fits_ring(length, "recv")?;
                }
                Err(Error::Empty)
            }
            Err(stop) => Err(self.fail(stop, false, Duration::ZERO)),
        }
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Consumer of {}", self.info())
    }
}
