mod readiness;

use std::time::Duration;
use std::{fmt, slice};

use super::cpu::{CpuEnd, check_host_parts};
use super::device::{DeviceEnd, Handover};
use super::explain::Awaited;
use super::share::{Carrier, Loan, longest_carrier};
use super::tail::Tail;
use crate::layout::{Driver, End};
use crate::memory::{Part, RingMemory};
use crate::protocol::{Memory, Run, Stop, Writer, notify, peer_status};
use crate::rendezvous::{self, Role, Shared};
use crate::{
    Error, Gpu, Header, KernelProducer, Reservation, Result, RingInfo, RingSpec, StreamOptions, StreamProducer,
};

/// The sending end of a ring, driven by a CPU thread.
///
/// A `timeout` bounds each wait for the consumer. A call that times out has sent nothing and may be
/// repeated, except with a message larger than the ring: stopping inside one ends the producer.
///
/// Dropping it closes the ring without waiting. Use [`close`](Self::close) if the consumer may not
/// have come yet.
pub struct Producer {
    // Dropped first, so that no stamp follows the close.
    tail: Option<Tail>,
    cpu: CpuEnd,
    writer: Writer,
}

impl Producer {
    /// Creates a ring under `name` and takes its sending end. It does not wait for a consumer.
    pub fn create(name: &str, spec: RingSpec) -> Result<Self> {
        rendezvous::create(name, &spec, End::PRODUCER).map(Self::new)
    }

    /// Takes the sending end of the ring that a consumer creates under `name`, waiting for it to appear.
    pub fn open(name: &str, timeout: Duration) -> Result<Self> {
        rendezvous::open(name, Role::Producer, timeout).map(Self::new)
    }

    pub(crate) fn new(attachment: Shared) -> Self {
        Self { tail: None, writer: Writer::new(attachment.memory.start), cpu: CpuEnd::new(attachment) }
    }

    /// The ring's name, geometry and memory.
    pub fn info(&self) -> &RingInfo {
        &self.memory().info
    }

    /// Sends `payload` as one message, of any length.
    #[inline(always)]
    pub fn send(&mut self, payload: &[u8], timeout: Duration) -> Result<()> {
        self.cpu.enter()?;
        let memory = self.cpu.core.memory();
        // On a GPU ring an access can fail, which only the longer way checks.
        if memory.device.is_none()
            && peer_status(memory, End::PRODUCER).is_ok()
            && self.writer.send_packet(memory, payload)
        {
            self.cpu.messages += 1;
        } else {
            self.write_bytes(payload, timeout)?;
        }
        notify(self.memory(), End::PRODUCER);
        Ok(())
    }

    /// Sends `parts`, back to back, as one message that `header` describes.
    pub fn send_with(&mut self, header: &Header, parts: &[&[u8]], timeout: Duration) -> Result<()> {
        header.check_parts(parts.iter().map(|part| part.len()))?;
        self.send_runs(header, parts.iter().copied().map(Run::Bytes), timeout)
    }

    /// # Safety
    /// Host parts must be readable during the call.
    pub(crate) unsafe fn send_parts(&mut self, header: &Header, parts: &[Part], timeout: Duration) -> Result<()> {
        check_host_parts(header, parts)?;
        let runs = parts.iter().map(|part| match *part {
            // SAFETY: the caller's promise.
            Part::Host { address, len: len @ 1.. } => Run::Bytes(unsafe { slice::from_raw_parts(address as _, len) }),
            _ => Run::Gap(part.len()),
        });
        self.send_runs(header, runs, timeout)
    }

    #[inline]
    fn send_runs<'a>(
        &mut self,
        header: &Header,
        runs: impl Iterator<Item = Run<&'a [u8]>>,
        timeout: Duration,
    ) -> Result<()> {
        self.write(timeout, |writer, memory| writer.send(memory, header, runs, timeout))?;
        notify(self.memory(), End::PRODUCER);
        Ok(())
    }

    /// Sends `parts` as one message without copying them, if they lie in a [`MemoryPool`](crate::MemoryPool). A part that
    /// does not is copied into one. Do not write the others until the loan has ended.
    ///
    /// The consumer receives it as any other message. It gets all of it or none, even if this process dies, and can
    /// borrow it whatever its length.
    pub fn share(&mut self, header: &Header, parts: &[&[u8]], timeout: Duration) -> Result<Loan> {
        // SAFETY: the parts are borrowed.
        unsafe { self.share_parts(header, &Vec::from_iter(parts.iter().copied().map(Part::of)), Box::new(()), timeout) }
    }

    /// `owner` is kept until the loan ends.
    ///
    /// # Safety
    /// As for `send_parts`.
    pub(crate) unsafe fn share_parts(
        &mut self,
        header: &Header,
        parts: &[Part],
        owner: Box<dyn Send>,
        timeout: Duration,
    ) -> Result<Loan> {
        self.cpu.enter().and_then(|()| check_host_parts(header, parts))?;
        // SAFETY: the caller's promise.
        let carrier = unsafe { Carrier::new(self.core(), self.writer.cursor, header, parts, None) }?;
        match &carrier {
            Some(carrier) => self.send_with(&carrier.header, &[&carrier.payload], timeout),
            // A copy with no time for its rest would end the ring.
            None if timeout.is_zero() && header.len() > self.info().capacity_bytes() => {
                // SAFETY: the caller's promise.
                self.require_room(self.info().capacity_bytes())
                    .and_then(|()| unsafe { self.send_in_background(header, parts) })
            }
            // SAFETY: the caller's promise.
            None => unsafe { self.send_parts(header, parts, timeout) },
        }?;
        Ok(Carrier::into_loan(carrier, self.core(), self.writer.cursor, owner))
    }

    /// The length for which there must be room, if a share of these is not to wait.
    pub(crate) fn room_to_share(&self, header: &Header, parts: &[Part]) -> usize {
        if self.core().may_share_at(self.writer.cursor) {
            longest_carrier(parts.len(), self.info())
        } else {
            header.len()
        }
    }

    /// Sends `payload` if there is room for all of it now, and is [`Error::Full`] otherwise.
    pub fn try_send(&mut self, payload: &[u8]) -> Result<()> {
        self.cpu.check_fits_ring(payload.len(), "send")?;
        self.require_room(payload.len())?;
        self.send(payload, Duration::ZERO)
    }

    /// Sends the first payload as [`send`](Self::send) does, then as many more as fit without
    /// waiting, and wakes the consumer once. Returns how many were sent.
    pub fn send_batch(&mut self, payloads: &[impl AsRef<[u8]>], timeout: Duration) -> Result<usize> {
        let mut sent = 0;
        for payload in payloads.iter().map(AsRef::as_ref) {
            if sent > 0 && self.require_room(payload.len()).is_err() {
                break;
            }
            match self.write_bytes(payload, timeout) {
                Ok(()) => sent += 1,
                Err(error) if sent == 0 => return Err(error),
                // It will come again on the next call.
                Err(_) => break,
            }
        }
        if sent > 0 {
            notify(self.memory(), End::PRODUCER);
        }
        Ok(sent)
    }

    /// Waits for a slot to write in place. `header` may be a plain length, and must fit one slot.
    pub fn reserve(&mut self, header: impl Into<Header>, timeout: Duration) -> Result<Reservation<'_>> {
        let header = header.into();
        self.memory().geometry().check_fits_slot(header.len(), "send")?;
        self.attempt(timeout, |writer, memory| writer.wait_for_credit(memory, 1, timeout))?;
        Ok(Reservation::new(self, header))
    }

    /// As [`reserve`](Self::reserve) if a slot is free now, and [`Error::Full`] otherwise.
    pub fn try_reserve(&mut self, header: impl Into<Header>) -> Result<Reservation<'_>> {
        self.require_room(0)?;
        self.reserve(header, Duration::ZERO)
    }

    /// Waits until everything sent so far has been received and released.
    pub fn flush(&mut self, timeout: Duration) -> Result<()> {
        self.cpu.enter().and_then(|()| self.await_tail(timeout))?;
        self.cpu.core.flush(self.writer.cursor, timeout)
    }

    /// How many consumers will see the next message.
    pub fn consumers(&self) -> usize {
        self.cpu.core.consumers()
    }

    /// Waits until at least `count` consumers will see the next message.
    pub fn wait_for_consumers(&mut self, count: usize, timeout: Duration) -> Result<()> {
        self.cpu.core.wait_for_consumers(count, timeout)
    }

    /// Closes the ring, so that the consumer gets [`Error::Closed`] after the last message. It waits
    /// for a consumer that has not come yet, and fails if one has left with messages unread.
    /// The creator of a legacy IPC ring also waits for it to drain.
    pub fn close(mut self, timeout: Duration) -> Result<()> {
        self.cpu.check().and_then(|()| self.await_tail(timeout))?;
        self.cpu.core.close(self.writer.cursor, timeout)
    }

    /// Ends the ring as a failure: the consumer gets [`Error::PeerDied`] after the last message.
    /// Dropping a producer during a panic does the same.
    pub fn abort(self) {
        self.cpu.core.give_up();
    }

    /// Hands this end to CUDA streams on `gpu`.
    pub fn for_streams(self, gpu: &Gpu) -> Result<StreamProducer> {
        self.for_streams_with(gpu, StreamOptions::new())
    }

    /// Hands this end to CUDA streams on `gpu`, with options.
    pub fn for_streams_with(self, gpu: &Gpu, options: StreamOptions) -> Result<StreamProducer> {
        StreamProducer::new(self.hand_over()?, *gpu, options)
    }

    /// Hands this end to the caller's own kernels on `gpu`.
    pub fn for_kernels(self, gpu: &Gpu) -> Result<KernelProducer> {
        DeviceEnd::new(self.hand_over()?, *gpu, Driver::Kernel).map(KernelProducer::new)
    }

    #[inline]
    pub(crate) fn core(&self) -> &super::end_core::EndCore {
        &self.cpu.core
    }

    pub(crate) fn hand_over(mut self) -> Result<Handover> {
        self.cpu.check().and_then(|()| self.await_tail(Duration::ZERO))?;
        Ok(Handover { cursor: self.writer.cursor, messages: self.cpu.messages, core: self.cpu.core })
    }

    #[inline]
    fn memory(&self) -> &RingMemory {
        self.cpu.core.memory()
    }

    pub(crate) fn require_room(&mut self, length: usize) -> Result<()> {
        self.cpu.enter()?;
        self.cpu.core.check_peer()?;
        let memory = self.cpu.core.memory();
        let slots = memory.geometry().slots_for(length);
        if slots <= memory.geometry().capacity && self.writer.has_credit(memory, slots) {
            Ok(())
        } else {
            Err(Error::Full)
        }
    }

    #[inline]
    fn attempt(
        &mut self,
        timeout: Duration,
        step: impl FnOnce(&mut Writer, &RingMemory) -> Result<(), Stop>,
    ) -> Result<()> {
        self.cpu.enter().and_then(|()| self.await_tail(timeout))?;
        self.cpu.core.check_peer()?;
        let (memory, first) = (self.cpu.core.memory(), self.writer.cursor);
        let stop = match step(&mut self.writer, memory) {
            Ok(()) if !memory.is_faulty() => return Ok(()),
            Ok(()) => Stop::Fault,
            Err(stop) => stop,
        };
        let awaited = Awaited::Room { number: self.cpu.messages, blocked_at: self.writer.blocked_at() };
        Err(self.cpu.fail(stop, self.writer.cursor != first, timeout, awaited))
    }

    #[inline]
    fn write(
        &mut self,
        timeout: Duration,
        step: impl FnOnce(&mut Writer, &RingMemory) -> Result<(), Stop>,
    ) -> Result<()> {
        self.attempt(timeout, step)?;
        self.cpu.messages += 1;
        Ok(())
    }

    #[inline(never)]
    fn write_bytes(&mut self, payload: &[u8], timeout: Duration) -> Result<()> {
        self.write(timeout, |writer, memory| writer.send_bytes(memory, payload, timeout))
    }

    /// The reserved slot, if the CPU can reach it.
    pub(super) fn reserved_slot(&self) -> Result<Option<*mut u8>> {
        self.cpu.core.refuse_forked()?;
        Ok(self.memory().host_slot(self.writer.cursor))
    }

    pub(super) fn publish_reserved(&mut self, header: &Header, staged: &[u8]) -> Result<()> {
        self.write(Duration::ZERO, |writer, memory| {
            if !staged.is_empty() {
                memory.write_payload(writer.cursor, 0, staged);
            }
            writer.publish_slot(memory, header, writer.cursor);
            Ok(())
        })?;
        notify(self.memory(), End::PRODUCER);
        Ok(())
    }
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Producer of {}", self.info())
    }
}
