//! The stream rings of a route that carries GPU memory. The receiver makes two: one for eager messages, which the CPUs
//! match, and one for captured messages, which go in order.

use std::sync::Arc;
use std::time::Duration;

use super::copier::{Copier, Location};
use super::gpu_watch::GpuWatch;
use super::peers::Peers;
use super::record::GPU_PIECE_BYTES;
use super::transfer::Transfer;
use crate::cuda::topology::sharing;
use crate::cuda::{OwnStream, Scratch, reclaim};
use crate::layout::Identity;
use crate::stream::FailureHold;
use crate::{Gpu, RawBuffer, RawStream, Result, RingSpec, StreamConsumer, StreamOptions, StreamProducer, Wait};

/// It bounds the pieces that a receiver has queued, which must fit the driver's queue.
const EAGER_SLOTS: usize = 64;
const CAPTURED_SLOTS: usize = 512;
const CAPTURED_SLOT_BYTES: usize = 16 << 10;
const MOST_CAPTURED_BLOCKS: u32 = 32;
/// From this size a send that crosses a link goes beside its caller's stream.
const OVERLAPS_FROM: usize = 256 << 10;
/// A longer receive goes beside its caller's stream, whose later work could keep it from making room for its sender.
const INLINE_UP_TO: usize = 4 << 20;

/// Captured messages wait in their kernels, so every rank's must fit one GPU.
pub(super) fn captured_blocks(peers: &Peers, gpu: Gpu) -> Result<u32> {
    Ok((gpu.multiprocessors()? / peers.member().size as u32).clamp(1, MOST_CAPTURED_BLOCKS))
}

/// Their kernels never wait, so on a ring in their own GPU they may take all of that.
fn eager_options(gpu: Gpu, is_near: bool) -> Result<StreamOptions> {
    let options = StreamOptions::new().wait(Wait::Spin);
    Ok(if is_near { options.blocks(gpu.multiprocessors()?) } else { options })
}

fn captured_options(peers: &Peers, gpu: Gpu, takes_turns: bool) -> Result<StreamOptions> {
    let options = StreamOptions::new();
    Ok(if takes_turns || gpu.has_watchdog() {
        options.wait(Wait::Park)
    } else {
        options.wait(Wait::Spin).blocks(captured_blocks(peers, gpu)?)
    })
}

/// One direction's two ends in this rank.
pub(super) struct GpuRoute<End> {
    eager: End,
    pub captured: End,
    /// Dropped after the ends. No caller's later work lies before what is queued on it.
    stream: OwnStream,
    /// The two ranks share a GPU in time slices. A stream that waits for another would keep its slice, so the CPU waits.
    takes_turns: bool,
    /// For pieces that cannot go straight to their place.
    scratch: Option<Scratch>,
}

pub(super) type Outbound = GpuRoute<StreamProducer>;
pub(super) type Inbound = GpuRoute<StreamConsumer>;

impl<End> GpuRoute<End> {
    pub fn gpu(&self) -> Gpu {
        self.stream.gpu
    }

    /// Makes the transfer's first piece on `stream` follow its caller's work, unless that must be waited for here.
    fn follow(&self, transfer: &Transfer, offset: usize, stream: &RawStream) -> Result<bool> {
        match transfer.buffer.marked()? {
            Some(mark) if offset == 0 && self.takes_turns => Ok(mark.has_passed()),
            Some(_) if offset == 0 => transfer.buffer.precede(stream).map(|()| true),
            _ => Ok(true),
        }
    }

    fn own_stream(&self) -> RawStream {
        // SAFETY: it outlives the ends.
        unsafe { RawStream::short_lived(self.stream.handle.0.cast()) }
    }
}

impl Outbound {
    /// Comes after the peer has made its offers, or has chosen not to. `None` if there are none.
    pub fn open(peers: &Peers, peer: usize, gpu: Gpu) -> Result<Option<Self>> {
        let _entered = gpu.enter_aside()?;
        reclaim::put_off(|| {
            let [eager, captured] = [(); 2].map(|()| peers.open_gpu_ring(peer));
            let (Some(eager), Some(captured)) = (eager?, captured?) else { return Ok(None) };
            let receiver = eager.core().memory().page(crate::layout::End::CONSUMER).identity();
            let takes_turns = sharing(&gpu.identity(), receiver.as_ref()).time_sliced;
            let is_near = eager.info().gpu_uuid() == Some(gpu.uuid());
            let mut eager = eager.for_streams_with(&gpu, eager_options(gpu, is_near)?)?;
            eager.use_reports();
            let captured = captured.for_streams_with(&gpu, captured_options(peers, gpu, takes_turns)?)?;
            Ok(Some(Self { eager, captured, stream: OwnStream::new(gpu)?, takes_turns, scratch: None }))
        })
    }

    /// Queues a piece if there is room for it. `posting` is the stream of a caller that is posting this send.
    #[inline]
    pub fn try_send(
        &mut self,
        send: &Transfer,
        offset: usize,
        len: usize,
        posting: Option<&RawStream>,
    ) -> Result<bool> {
        let is_brief = || send.buffer.len < OVERLAPS_FROM || self.eager.info().gpu_uuid() == Some(self.gpu().uuid());
        let inline = posting.filter(|_| is_brief());
        let stream = inline.copied().unwrap_or(self.own_stream());
        if !(self.eager.has_reported_room(len) && (inline.is_some() || self.follow(send, offset, &stream)?)) {
            return Ok(false);
        }
        // SAFETY: the piece lies inside the send, whose memory is kept until its mark has passed.
        let piece = unsafe { RawBuffer::new(send.buffer.start.address + offset as u64, len) };
        send.queue(&stream, |stream| self.eager.send(stream, &piece)).map(|()| true)
    }

    pub fn is_done(&self) -> Result<bool> {
        self.eager.is_done()
    }

    /// The eager sends that are queued have room, so they may still arrive.
    pub fn watch(&self, watch: &GpuWatch, peer: usize) {
        watch.add(peer, &self.eager.device().core().attachment, false);
        watch.add(peer, &self.captured.device().core().attachment, true);
    }
}

impl Inbound {
    /// Makes the rings for what `peer` sends from its GPU, and offers them.
    pub fn offer(peers: &Peers, peer: usize, sender: &Identity, gpu: Gpu, is_in_host_memory: bool) -> Result<Self> {
        let (_entered, takes_turns) = (gpu.enter_aside()?, sharing(&gpu.identity(), Some(sender)).time_sliced);
        let ring = |slots, slot_bytes, options| {
            let mut spec = RingSpec::new().slots(slots).slot_bytes(slot_bytes);
            spec.gpu = (!is_in_host_memory).then(|| gpu.ordinal());
            peers.create_gpu_ring(peer, &spec)?.for_streams_with(&gpu, options)
        };
        reclaim::put_off(|| {
            let options = eager_options(gpu, !is_in_host_memory)?;
            let mut eager = ring(EAGER_SLOTS, 2 * GPU_PIECE_BYTES / EAGER_SLOTS, options)?;
            eager.use_reports()?;
            let captured = ring(CAPTURED_SLOTS, CAPTURED_SLOT_BYTES, captured_options(peers, gpu, takes_turns)?)?;
            Ok(Self { eager, captured, stream: OwnStream::new(gpu)?, takes_turns, scratch: None })
        })
    }

    /// Queues the receive of a piece that has been announced. Unless it `may_wait` on the GPU, for that long, the piece
    /// must have arrived. The receive is on this GPU. `waiting` is the stream of a caller that waits for it and no other.
    #[inline]
    pub fn try_recv(
        &mut self,
        receive: &Transfer,
        (offset, len): (usize, usize),
        may_wait: Option<Duration>,
        waiting: Option<&RawStream>,
    ) -> Result<bool> {
        let may_wait = may_wait.filter(|_| !self.takes_turns);
        let inline = waiting.filter(|_| receive.buffer.len <= INLINE_UP_TO);
        let stream = inline.copied().unwrap_or(self.own_stream());
        let follow = || {
            inline.map_or_else(
                || self.follow(receive, offset, &stream),
                |_| receive.buffer.precede(&stream).map(|()| true),
            )
        };
        if !((may_wait.is_some() || self.eager.has_reported_message(len)?) && follow()?) {
            return Ok(false);
        }
        may_wait.inspect(|&timeout| self.eager.set_timeout(timeout));
        // SAFETY: the piece lies inside the receive, whose memory is kept until its mark has passed.
        let mut piece = unsafe { RawBuffer::new(receive.buffer.start.address + offset as u64, len) };
        receive.queue(&stream, |stream| self.eager.recv_into(stream, &mut piece)).map(|()| true)
    }

    /// Copies a piece out if it has arrived, and returns once that is done.
    ///
    /// # Safety
    /// `to` must be writable for `len` bytes, which are at most a piece.
    pub unsafe fn try_copy_out(&mut self, copier: &mut Copier, to: Location, len: usize) -> Result<bool> {
        if !(self.eager.has_reported_message(len)? && self.eager.is_done()?) {
            return Ok(false);
        }
        let (gpu, stream) = (self.gpu(), self.own_stream());
        let scratch =
            self.scratch.take().map_or_else(|| reclaim::put_off(|| Scratch::blank(gpu, GPU_PIECE_BYTES)), Ok)?;
        let from = Location { address: self.scratch.insert(scratch).address, gpu: Some(gpu) };
        // SAFETY: the scratch memory has room for a piece, and the receive has run before it goes.
        self.eager.recv_into(&stream, &mut unsafe { RawBuffer::new(from.address, len) })?;
        let _entered = gpu.enter_aside()?;
        crate::wait::interrupt::uninterrupted(|| self.eager.synchronize())?;
        // SAFETY: the caller's promise.
        unsafe { copier.copy(from.gpu, to, from, len) }.map(|()| true)
    }

    pub fn is_done(&self) -> Result<bool> {
        self.eager.is_done()
    }

    pub fn watch(&self, watch: &GpuWatch, peer: usize) {
        [&self.eager, &self.captured].iter().for_each(|end| watch.add(peer, &end.device().core().attachment, true));
    }

    pub fn holds(&self) -> impl Iterator<Item = Arc<FailureHold>> {
        [&self.eager, &self.captured].into_iter().filter_map(|end| end.device().holding.as_deref().cloned())
    }
}
