//! What one exchange puts on its stream: kernels and parks.

use std::mem::offset_of;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys;

use super::memory::{GroupMemory, InboxLayout};
use super::schedule::{PARKED_PIECE, Schedule, Shape};
use crate::cuda::{Grid, GroupKernels, Kernel, StreamHandle, argument, call};
use crate::group::MOST_RANKS;
use crate::group::exchange::Exchange;
use crate::group::member::Member;
use crate::group::page::{GroupPage, PeerWords, RankPage};
use crate::{DType, Op, Result};

const SEND: u32 = 1;
const RECEIVE: u32 = 2;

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
    page: u64,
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
    hold: u32,
    outbox_stride: u32,
    peers: [PeerPart; MOST_RANKS],
}

const _: () = assert!(size_of::<Arguments>() == 608);

/// Its addresses are valid while the `GroupMemory` that gave them lives.
pub(super) struct Launcher {
    pub schedule: Schedule,
    kernels: &'static GroupKernels,
    /// What every launch has in common.
    common: Arguments,
    /// By rank, if the schedule has them.
    outboxes: Vec<u64>,
}

impl Launcher {
    pub fn new(member: &Member, schedule: Schedule, kernels: &'static GroupKernels, memory: &GroupMemory) -> Self {
        let mut common = Arguments {
            state: memory.state_address(),
            page: memory.page_address(),
            slot_stride: schedule.slot_bytes as u32,
            data_at: InboxLayout::new(&schedule).slots_at as u32,
            rank: member.rank as u32,
            size: member.size as u32,
            steps: SEND | RECEIVE,
            ..Arguments::zeroed()
        };
        for peer in member.peers() {
            common.peers[peer].outbound = memory.section_address(member.rank, peer);
            common.peers[peer].inbound = memory.section_address(peer, member.rank);
        }
        let outboxes = (0..member.size).filter(|_| schedule.has_outboxes).map(|rank| memory.outbox_address(rank));
        Self { schedule, kernels, common, outboxes: outboxes.collect() }
    }

    #[inline]
    pub fn set_hold_mark(&mut self, mark: u32) {
        self.common.hold = mark;
    }

    pub fn hold_address(&self) -> u64 {
        self.own_word(offset_of!(RankPage, hold))
    }

    pub fn set_timeout(&mut self, timeout: Duration) {
        self.common.timeout_ns = timeout.as_nanos().try_into().unwrap_or(u64::MAX);
    }

    /// # Safety
    /// The GPU's context must be current, and the spans valid on it until the work has run.
    pub unsafe fn launch(&self, stream: StreamHandle, exchange: &Exchange) -> Result<()> {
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
        if shape.uses_outboxes {
            exchange.peers().for_each(|peer| arguments.peers[peer].source = self.outboxes[peer]);
            arguments.peers[exchange.rank].outbound = self.outboxes[exchange.rank];
            arguments.outbox_stride = PARKED_PIECE as u32;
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
        let words = offset_of!(RankPage, peers) + peer * size_of::<PeerWords>();
        let doorbell = self.own_word(words + offset_of!(PeerWords, doorbell));
        let at_least = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
        // SAFETY: the page stays pinned until queued work is done.
        unsafe { call!(cuStreamWaitValue64_v2(stream.0, doorbell, 1, at_least)) }
    }

    /// Tells the other ranks that this one has left, after the work that is queued on `stream`.
    pub fn leave(&self, stream: StreamHandle) -> Result<()> {
        // SAFETY: the page stays pinned until queued work is done.
        // CLOSED: with no flags, the write is preceded by a memory barrier.
        unsafe { call!(cuStreamWriteValue64_v2(stream.0, self.own_word(offset_of!(RankPage, has_left)), 1, 0)) }
    }

    fn own_word(&self, field: usize) -> u64 {
        self.common.page + GroupPage::offset_of(self.common.rank as usize, field)
    }
}
