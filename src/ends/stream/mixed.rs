//! Stream ends for a caller that has no CUDA of its own. A message may have parts in host memory, a
//! guard need not borrow its end, and no call blocks in the driver, where nothing can interrupt it.

use std::sync::Arc;
use std::time::Duration;

use super::end::StreamEnd;
use super::{StreamConsumer, StreamProducer, consumer, producer};
use crate::cuda::reclaim::{self, Until};
use crate::cuda::{Scratch, call};
use crate::ends::MappingGuard;
use crate::memory::Part;
use crate::os::fork::ParentOnly;
use crate::protocol::is_released;
use crate::stream::Capture;
use crate::stream::{Pacer, RawBuffer, RawStream, Source, Target};
use crate::{Gpu, Header, Result};

const HAS_HOST_PARTS: Capture = Capture::Refused("part of the message is in host memory");
/// The driver takes a copy this small without waiting for the stream.
const INLINE_BYTES: usize = 32 << 10;
const KEPT_STAGING_BYTES: usize = 16 << 20;
/// A stream end, with what it needs for host parts.
pub struct Mixed<T> {
    pub end: T,
    aids: ParentOnly<Aids>,
}

struct Aids {
    gpu: Gpu,
    staging: (Scratch, usize),
    pacer: Pacer,
    keeper: MappingGuard,
}

/// Kernels that the library did not launch may still use a view when it goes.
struct UntilIdle(Gpu, Option<Arc<dyn Send + Sync>>);

impl Drop for UntilIdle {
    fn drop(&mut self) {
        let mapped = self.1.take();
        reclaim::retire(self.0, Until::GpuIdle, move || drop(mapped));
    }
}

impl Aids {
    fn new(end: &StreamEnd) -> Result<ParentOnly<Self>> {
        let gpu = end.device.gpu;
        let staging = (Scratch::new(gpu, INLINE_BYTES, &[])?, INLINE_BYTES);
        Ok(ParentOnly::new(Self { gpu, staging, pacer: Pacer::new(gpu)?, keeper: Arc::new(()) }))
    }

    fn keeper(&mut self, end: &StreamEnd) -> MappingGuard {
        if self.keeper.is::<()>() {
            self.keeper = Arc::new(ParentOnly::new(UntilIdle(self.gpu, Some(end.device.mapped()))));
        }
        self.keeper.clone()
    }

    #[inline]
    fn keep_pace(&mut self, end: &mut StreamEnd, stream: &RawStream) -> Result<()> {
        self.pacer
            .admit(stream, |event| end.enqueue(stream, Capture::Allowed, 0, |context| event.record(context.stream)))
    }

    /// Where each part lies on the GPU. A staged one is as far from a multiple of 16 as in the message.
    fn place(&mut self, end: &mut StreamEnd, stream: &RawStream, parts: &[Part]) -> Result<Vec<(u64, usize)>> {
        let staged = parts.iter().filter(|part| !matches!(part, Part::Device { .. }));
        let needed: usize = staged.map(|part| part.len() + 16).sum();
        if needed > self.staging.1 || needed.max(KEPT_STAGING_BYTES) < self.staging.1 / 2 {
            end.enqueue(stream, HAS_HOST_PARTS, 0, |_| Ok(()))?;
            end.synchronize()?;
            let bytes = needed.max(INLINE_BYTES);
            self.staging = (Scratch::new(self.gpu, bytes, &[])?, bytes);
        }
        let (mut offset, mut free) = (0u64, self.staging.0.address);
        let place = |part: &Part| {
            let address = if let Part::Device { address, .. } = part {
                *address
            } else {
                let address = free + offset.wrapping_sub(free) % 16;
                free = address + part.len() as u64;
                address
            };
            offset += part.len() as u64;
            (address, part.len())
        };
        Ok(parts.iter().map(place).collect())
    }
}

fn host_parts(parts: &[Part], placed: &[(u64, usize)]) -> impl Iterator<Item = (*mut u8, u64, usize)> {
    parts.iter().zip(placed).filter_map(|(part, &(staged, len))| match *part {
        Part::Host { address, .. } if len > 0 => Some((address as *mut u8, staged, len)),
        _ => None,
    })
}

fn raw(&(address, len): &(u64, usize)) -> RawBuffer {
    // SAFETY: each caller's own caller vouches for device parts, and staging outlives the work on it.
    unsafe { RawBuffer::new(address, len) }
}

impl Mixed<StreamProducer> {
    pub fn producer(end: StreamProducer) -> Result<Self> {
        match Aids::new(&end.end) {
            Ok(aids) => Ok(Self { end, aids }),
            Err(error) => Err(error).inspect_err(|_| end.abort()),
        }
    }

    /// # Safety
    /// Host parts must be readable during the call, and device parts as for a `RawBuffer`.
    pub unsafe fn send(&mut self, stream: &RawStream, header: &Header, parts: &[Part]) -> Result<()> {
        let end = &mut self.end.end;
        self.aids.keep_pace(end, stream)?;
        if let [Part::Device { address, len }] = *parts {
            return self.end.send_with(stream, header, &[&raw(&(address, len))]);
        }
        let placed = self.aids.place(end, stream, parts)?;
        for (from, staged, len) in host_parts(parts, &placed) {
            let must_wait = len > INLINE_BYTES || is_pinned(self.aids.gpu, from)?;
            if must_wait {
                end.enqueue(stream, HAS_HOST_PARTS, 0, |_| Ok(()))?;
                end.synchronize()?;
            }
            end.enqueue(stream, HAS_HOST_PARTS, 0, |context| {
                // SAFETY: the caller's promise. The driver takes pageable memory before it returns.
                unsafe { call!(cuMemcpyHtoDAsync_v2(staged, from.cast(), len, context.stream.0)) }?;
                if must_wait { context.stream.synchronize() } else { Ok(()) }
            })?;
        }
        let buffers: Vec<_> = placed.iter().map(raw).collect();
        self.end.send_with(stream, header, &buffers.iter().map(|buffer| buffer as &dyn Source).collect::<Vec<_>>())
    }

    /// The slot's address, and what keeps it mapped. Nothing but `publish` may follow, if anything is sent.
    pub fn reserve(&mut self, stream: &RawStream, header: &Header) -> Result<(u64, MappingGuard)> {
        self.aids.keep_pace(&mut self.end.end, stream)?;
        Ok((self.end.reserve(stream, *header)?.address(), self.aids.keeper(&self.end.end)))
    }

    pub fn publish(&mut self, stream: &RawStream, header: &Header) -> Result<()> {
        producer::publish(&mut self.end.end, stream, header)
    }

    /// Whether a send would wait for nothing that the consumer has not begun.
    pub(crate) fn has_room(&mut self, stream: &RawStream, len: usize) -> Result<bool> {
        let cursor = self.end.end.position(stream, "it reads the ring from the CPU")?;
        let memory = self.end.end.device.core().memory();
        let slots = memory.info.geometry.slots_for(len);
        Ok(slots <= memory.info.geometry.capacity && is_released(memory, 0, cursor + slots - 1))
    }
}

/// The driver reads pinned memory later, when the caller may have changed it.
fn is_pinned(gpu: Gpu, address: *mut u8) -> Result<bool> {
    let (_entered, mut flags) = (gpu.enter_aside()?, 0);
    // SAFETY: `flags` outlives the call, and the address is only looked up.
    Ok(unsafe { call!(cuMemHostGetFlags(&mut flags, address.cast())) }.is_ok())
}

impl Mixed<StreamConsumer> {
    pub fn consumer(end: StreamConsumer) -> Result<Self> {
        Ok(Self { aids: Aids::new(&end.end)?, end })
    }

    /// With host parts, it waits on the CPU for `timeout`, and those parts are filled on return.
    ///
    /// # Safety
    /// Host parts must be writable during the call, and device parts as for a `RawBuffer`.
    pub unsafe fn recv(
        &mut self,
        stream: &RawStream,
        expected: &Header,
        parts: &[Part],
        timeout: Duration,
    ) -> Result<()> {
        self.aids.keep_pace(&mut self.end.end, stream)?;
        if let [Part::Device { address, len }] = *parts {
            return self.end.recv_with(stream, expected, &mut [&mut raw(&(address, len))]);
        }
        let placed = self.aids.place(&mut self.end.end, stream, parts)?;
        let waits = parts.iter().any(|part| matches!(part, Part::Host { .. }));
        if waits {
            // Up to here a timeout, a signal or a mismatch leaves the message in the ring.
            self.end.peek(stream, timeout)?.require(expected, self.end.info())?;
        }
        let mut buffers: Vec<_> = placed.iter().map(raw).collect();
        let mut targets: Vec<_> = buffers.iter_mut().map(|buffer| buffer as &mut dyn Target).collect();
        self.end.recv_with(stream, expected, &mut targets)?;
        if !waits {
            return Ok(());
        }
        // SAFETY: the caller's promise, and the staging holds that range.
        let copy_out =
            |(to, staged, len)| unsafe { self.aids.gpu.read(staged, std::slice::from_raw_parts_mut(to, len)) };
        let copied = self.end.synchronize().and_then(|()| host_parts(parts, &placed).try_for_each(copy_out));
        // The message is taken but not delivered, and no later one may stand in for it.
        copied.inspect_err(|error| self.end.end.device.break_with(error))
    }

    pub fn peek_payload(&mut self, stream: &RawStream, to: &mut [u8], timeout: Duration) -> Result<()> {
        let peeked = self.end.reader(stream)?.peek_payload(self.end.end.device.core().memory(), to, timeout);
        peeked.map_err(|stop| self.end.explain(stop, timeout))
    }

    /// The slot's address, and what keeps it mapped. Nothing but `release` may follow.
    pub fn borrow(&mut self, stream: &RawStream, len: usize) -> Result<(u64, MappingGuard)> {
        let address = std::mem::ManuallyDrop::new(self.end.borrow(stream, len)?).address();
        Ok((address, self.aids.keeper(&self.end.end)))
    }

    pub fn release(&mut self, stream: &RawStream) -> Result<()> {
        consumer::release(&mut self.end.end, stream)
    }
}
