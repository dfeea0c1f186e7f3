//! Exchanges between GPUs: one kernel sends, waits and reduces. cuda/kernels/collective/rounds.cuh has the protocol,
//! which uses the rings' memory and host pages but not their cursors.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys;

use super::MOST_RANKS;
use super::exchange::{Collective, Exchange};
use super::fault::Fault;
use super::host_links::HostLinks;
use super::mesh::{ByPeer, Member};
use super::schedule::{Facts, MOST_LANES, Schedule, Shape};
use crate::cuda::{Grid, GroupKernels, Kernel, Scratch, StreamHandle, argument, call};
use crate::ends::DeviceEnd;
use crate::layout::{Driver, End, EndPage};
use crate::memory::{FORCE_HOST_PATH, RingMemory};
use crate::os::fork::ParentOnly;
use crate::stream::{Capture, Order, ParkWatch, sealed};
use crate::{Channel, DType, Error, Gpu, Op, Result, RingConfig, RingSpec, Wait};

const DIRECT_SLOTS: usize = 512;
const DIRECT_SLOT_BYTES: usize = 16 << 10;
const SEND: u32 = 1;
const RECEIVE: u32 = 2;

/// `GroupState` in the kernel is this many zeros, and then each rank's two configs.
const STATE_BYTES: usize = (16 + MOST_LANES) * 8;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PeerPart {
    outbound: u64,
    inbound: u64,
    source: u64,
    target: u64,
    sends: u64,
    receives: u64,
    call: u64,
    expected: u64,
}

/// `Exchange` in the kernel.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Arguments {
    state: u64,
    timeout_ns: u64,
    first_piece: u64,
    end_piece: u64,
    factor: f64,
    piece_bytes: u32,
    slot_stride: u32,
    data_at: u32,
    rank: u32,
    size: u32,
    op: u32,
    dtype: u32,
    item_bytes: u32,
    steps: u32,
    overlaps: u32,
    peers: [PeerPart; MOST_RANKS],
}

const _: () = assert!(size_of::<Arguments>() == 592);

struct Link {
    from: DeviceEnd,
    to: DeviceEnd,
}

#[allow(missing_docs)]
pub struct DeviceLinks {
    // Dropped before the stream that they may still enqueue on.
    links: ByPeer<Link>,
    pub(super) order: Order,
    pub(super) member: Member,
    schedule: Schedule,
    kernels: &'static GroupKernels,
    /// What every launch has in common.
    common: Arguments,
    state: Arc<ParentOnly<Scratch>>,
    broken: Option<Error>,
}

#[allow(missing_docs)]
impl DeviceLinks {
    /// A collective on `host`. Returns each pair's own channel too.
    pub fn join(host: &mut HostLinks, gpu: Gpu, timeout: Duration) -> Result<(Self, Vec<Option<Channel>>)> {
        let (member, kernels) = (host.member.clone(), gpu.group_kernels()?);
        let ranks = host
            .all_gather(Facts { identity: gpu.identity(), multiprocessors: gpu.multiprocessors()?.into() }, timeout)?;
        let reaches_all = !FORCE_HOST_PATH.load(Relaxed) && ranks.iter().all(|rank| gpu.reaches(&rank.identity.gpu));
        let through_host = host.all_gather(u8::from(reaches_all), timeout)?.contains(&0);
        let schedule = Schedule::new(&ranks, through_host);
        if through_host {
            tracing::warn!(group = member.name, "{}", schedule.reason);
        }
        let place = if through_host { RingSpec::new() } else { RingSpec::new().gpu(gpu.ordinal()) };
        let channels =
            member.connect("all-gpu", place.slots(2 * schedule.lanes).slot_bytes(schedule.slot_bytes), timeout)?;
        let direct = member.connect("direct-gpu", place.slots(DIRECT_SLOTS).slot_bytes(DIRECT_SLOT_BYTES), timeout)?;
        let mut links = channels.try_map(|channel| {
            let (to, from) = channel.split();
            let to = DeviceEnd::new(to.hand_over()?, gpu, Driver::Stream)?;
            Ok(Link { from: DeviceEnd::new(from.hand_over()?, gpu, Driver::Stream)?, to })
        })?;
        let (common, state) = prepare(&member, &schedule, &links, gpu)?;
        let inbound = links.iter().map(|link| link.from.core().attachment.memory.clone()).collect();
        let watch = Arc::new(schedule.parks.then(|| ParkWatch::start(inbound, End::CONSUMER)).transpose()?);
        for link in links.0.iter_mut().flatten() {
            [&mut link.from, &mut link.to].into_iter().for_each(|end| end.keep((state.clone(), watch.clone())));
        }
        let mut joined =
            Self { links, order: Order::new(gpu)?, member, schedule, kernels, common, state, broken: None };
        joined.set_timeout(timeout);
        // A rank that is still setting up would stall behind a first wait in the same process.
        host.all_gather(0u8, timeout).map(|_| (joined, direct.0))
    }

    pub fn wait_mode(&self) -> (Wait, &'static str) {
        (if self.schedule.parks { Wait::Park } else { Wait::Spin }, self.schedule.reason)
    }

    pub fn set_timeout(&mut self, timeout: Duration) {
        self.common.timeout_ns = timeout.as_nanos().try_into().unwrap_or(u64::MAX);
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.state.is_inherited() {
            return Err(Error::Forked);
        }
        let inbound = |rank: usize| Some(self.links.0.get(rank)?.as_ref()?.from.core().memory());
        let fault = || Some(Fault::read(self.links.iter().next()?.to.core().page())?.explain(&self.member, inbound));
        self.broken.clone().or_else(fault).map_or(Ok(()), Err)
    }

    pub fn synchronize(&self) -> Result<()> {
        if !self.state.is_inherited() {
            self.order.synchronize()?;
        }
        self.check()
    }

    pub fn abort(&mut self) {
        self.links.iter().for_each(|link| [&link.to, &link.from].into_iter().for_each(|end| end.core().give_up()));
    }

    /// # Safety
    /// The spans must be valid on this rank's GPU until the work has run, graph replays included.
    pub unsafe fn run(&mut self, stream: &crate::RawStream, collective: &Collective) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.enqueue(stream, Capture::Allowed, collective) }
    }

    /// # Safety
    /// As for `run`.
    pub(super) unsafe fn enqueue(
        &mut self,
        stream: &dyn sealed::Stream,
        capture: Capture,
        collective: &Collective,
    ) -> Result<()> {
        self.check()?;
        let (first, second) = collective.plan(self.member.rank, self.member.size, self.schedule.halve_from())?;
        let _entered = self.order.gpu.enter()?;
        let turn = self.order.take_turn(stream, capture)?;
        let busy: Vec<_> =
            self.links.iter().flat_map(|link| [&link.from, &link.to]).map(|end| turn.note(end.activity())).collect();
        // SAFETY: the caller's promise.
        let queued = [&first]
            .into_iter()
            .chain(&second)
            .try_for_each(|exchange| unsafe { self.exchange(turn.stream, exchange) });
        drop(busy);
        if let (Err(error), false) = (&queued, turn.is_capturing) {
            // Part of it may be queued, so nothing can follow.
            self.broken = Some(error.clone());
            self.abort();
        }
        queued
    }

    unsafe fn exchange(&self, stream: StreamHandle, exchange: &Exchange) -> Result<()> {
        let shape = self.schedule.shape(exchange);
        let (kernel, mut arguments) = self.describe(exchange, &shape);
        let pieces = exchange.pieces(shape.piece_bytes);
        let grid = |blocks: usize, threads: usize| Grid { blocks: blocks as u32, teams: 1, threads: threads as u32 };
        let launch =
            |kernel: Kernel, grid, arguments: &Arguments| match self.kernels.can_overlap && !self.schedule.parks {
                // SAFETY: that is its parameter, it begins with `follow_last_kernel`, and the caller vouches for the spans.
                true => unsafe { kernel.launch_early(stream, grid, &[argument(arguments)]) },
                // SAFETY: as above.
                false => unsafe { kernel.launch(stream, grid, &[argument(arguments)]) },
            };
        if !self.schedule.parks {
            if shape.is_large {
                let peers = arguments.peers.map(|peer| PeerPart { sends: 0, receives: 0, ..peer });
                launch(self.kernels.copy, grid(1, 32), &Arguments { end_piece: 1, peers, ..arguments })?;
            }
            (arguments.end_piece, arguments.overlaps) = (pieces as u64, (!shape.is_large).into());
            return launch(kernel, grid(shape.lanes.min(pieces), shape.threads), &arguments);
        }
        for first in (0..pieces).step_by(shape.lanes) {
            let end = pieces.min(first + shape.lanes);
            (arguments.first_piece, arguments.end_piece) = (first as u64, end as u64);
            launch(kernel, grid(end - first, shape.threads), &Arguments { steps: SEND, ..arguments })?;
            for peer in exchange.peers().filter(|&peer| first < exchange.pieces_with(peer, shape.piece_bytes)) {
                self.park(stream, peer)?;
            }
            launch(kernel, grid(end - first, shape.threads), &Arguments { steps: RECEIVE, ..arguments })?;
        }
        Ok(())
    }

    #[inline]
    fn describe(&self, exchange: &Exchange, shape: &Shape) -> (Kernel, Arguments) {
        let mut arguments = Arguments { piece_bytes: shape.piece_bytes as u32, ..self.common };
        for (rank, peer) in arguments.peers[..exchange.size].iter_mut().enumerate() {
            let (source, target) = (exchange.sends[rank], exchange.receives[rank]);
            (peer.source, peer.sends, peer.call) = (source.address, source.len as u64, exchange.calls[rank].0);
            (peer.target, peer.receives, peer.expected) =
                (target.address, target.len as u64, exchange.expected[rank].0);
        }
        let Some(reduction) = exchange.reduction else { return (self.kernels.copy, arguments) };
        (arguments.op, arguments.dtype) = (reduction.op.code().into(), reduction.dtype as u32);
        (arguments.item_bytes, arguments.factor) = (reduction.dtype.size() as u32, reduction.factor().unwrap_or(1.0));
        // The terms of `PairReducer` in the kernel.
        let (source, target) = (exchange.sends[0], exchange.receives[0]);
        let is_pair = exchange.size == 2
            && matches!(reduction.op, Op::Sum | Op::Average)
            && !self.schedule.parks
            && (source, source.len) == (exchange.sends[1], target.len)
            && (source.address | target.address | source.len as u64).is_multiple_of(16);
        let kernel = match reduction.dtype {
            DType::F32 if is_pair => self.kernels.pair_f32,
            DType::F16 if is_pair => self.kernels.pair_f16,
            DType::BF16 if is_pair => self.kernels.pair_bf16,
            DType::F64 => self.kernels.reduce_f64,
            DType::F32 => self.kernels.reduce_f32,
            DType::F16 => self.kernels.reduce_f16,
            DType::BF16 => self.kernels.reduce_bf16,
            _ => self.kernels.reduce_integers,
        };
        (kernel, arguments)
    }

    /// Holds the stream until `peer` has rung.
    fn park(&self, stream: StreamHandle, peer: usize) -> Result<()> {
        let Some(link) = &self.links.0[peer] else { return Ok(()) };
        let doorbell =
            link.from.config.page + (RingMemory::page_offset(End::CONSUMER) + offset_of!(EndPage, doorbell)) as u64;
        let at_least = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
        // SAFETY: the page stays pinned until queued work is done.
        unsafe { call!(cuStreamWaitValue64_v2(stream.0, doorbell, 1, at_least)) }
    }
}

/// The arguments that never change, and the state that they point to.
fn prepare(
    member: &Member,
    schedule: &Schedule,
    links: &ByPeer<Link>,
    gpu: Gpu,
) -> Result<(Arguments, Arc<ParentOnly<Scratch>>)> {
    let (rank, size) = (member.rank as u32, member.size as u32);
    let mut common = Arguments { rank, size, steps: SEND | RECEIVE, ..Arguments::zeroed() };
    let mut start = vec![0; STATE_BYTES];
    for (peer, link) in links.0.iter().enumerate() {
        let Some(Link { from, to }) = link else {
            start.extend([0; 2 * size_of::<RingConfig>()]);
            continue;
        };
        let (inbound, outbound) = (from.config, to.config);
        // The kernels index both rings by this rank's own schedule.
        if (outbound.capacity as usize, outbound.slot_stride as usize) != (2 * schedule.lanes, schedule.slot_bytes) {
            return Err(Error::corrupt(&member.name, format_args!("rank {peer}'s ring has another geometry")));
        }
        (common.peers[peer].inbound, common.peers[peer].outbound) = (inbound.sequence, outbound.sequence);
        (common.slot_stride, common.data_at) = (inbound.slot_stride as u32, (inbound.data - inbound.sequence) as u32);
        // SAFETY: a config is plain data with no padding.
        start.extend(unsafe { std::mem::transmute::<[RingConfig; 2], [u8; 160]>([inbound, outbound]) });
    }
    let state = Scratch::new(gpu, start.len(), &start)?;
    Ok((Arguments { state: state.address, ..common }, Arc::new(ParentOnly::new(state))))
}
