//! What one collective puts on its stream: kernels and parks.

mod experts;
mod in_place;
mod pipelines;

use std::ffi::c_void;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytemuck::Zeroable;
use cudarc::driver::sys;

use super::arguments::{
    ARRIVES, Arguments, BEGINS, CLOSES, DISCARDS, ExpertArguments, IN_TURNS, LOCAL, List, NormArguments, RECEIVE, SEND,
    SUMS_ONLY, UNLESS_DIRECT,
};
use super::copies::Copier;
use super::memory::{GroupMemory, InboxLayout};
use super::registry::{Direct, Registry};
use crate::cuda::{Grid, GroupKernels, Kernel, StreamHandle, argument, call};
use crate::group::MOST_RANKS;
use crate::group::control::{GroupPage, Member, PeerWords, RankPage};
use crate::group::plan::{
    Algorithm, Bands, Entry, Exchange, Kind, LOW_LATENCY_SLOT, LowLatency, MOST_NORM_MOVERS, MOST_THREADS, Pipeline,
    Plan, Relay, RmsNorm, STRETCH, STRIP, Span, Step, Switching, Topology, UNIT, WARP, Way,
};
use crate::stream::{Footprint, Quota, Turn};
use crate::{DType, Result};

const MOST_NORM_BLOCKS: u64 = 1 << 16;
const MOST_NORM_WARPS: u32 = 16;

/// A pipelined kernel that is no collective's, with its second parameter and the type that it sums.
#[derive(Clone, Copy)]
struct Mover {
    kernel: Kernel,
    second: *mut c_void,
    dtype: DType,
}

/// Its addresses are valid while the `GroupMemory` that gave them lives.
///
/// Each unsafe method needs the GPU's context to be current, and the spans to be valid on it until the work has run.
pub(super) struct Launcher {
    pub topology: Topology,
    kernels: &'static GroupKernels,
    pub copier: Option<Copier>,
    pub quota: Arc<Quota>,
    /// The user's limit.
    pub most_blocks: u32,
    layout: InboxLayout,
    /// What every launch has in common.
    common: Arguments,
    /// Of the call in hand. A kernel that takes no list does not read it.
    list: Box<List>,
    /// By rank, if the topology has them.
    outboxes: Vec<u64>,
    squares: u64,
    relay_scratch: u64,
    /// `BEGINS` and `ARRIVES`, each until a kernel of the call in hand has had it.
    beginning: AtomicU32,
}

impl Launcher {
    pub fn new(
        member: &Member,
        topology: Topology,
        kernels: &'static GroupKernels,
        memory: &GroupMemory,
        quota: Arc<Quota>,
    ) -> Self {
        let mut common = Arguments {
            state: memory.state_address(),
            page: memory.page_address(),
            inbox: memory.column_address(0, member.rank),
            row_bytes: memory.layout.row_bytes as u32,
            low_latency_at: memory.layout.low_latency_at as u32,
            rank: member.rank as u32,
            size: member.size as u32,
            steps: SEND | RECEIVE,
            lanes: 1,
            failures: memory.failures_address,
            ..Arguments::zeroed()
        };
        for peer in member.peers() {
            common.all_peers |= 1 << peer;
            let part = &mut common.peers[peer];
            part.outbound = memory.column_address(member.rank, peer);
            part.slots_out = memory.layout.slots_at(member.rank, peer) as u32;
            part.slots_in = memory.layout.slots_at(peer, member.rank) as u32;
        }
        let owners = (0..member.size).filter(|_| topology.outbox_slot_bytes > 0);
        let outboxes = owners.map(|rank| memory.outbox_address(rank)).collect();
        let (squares, relay_scratch) = (memory.squares_address(), memory.relay_address());
        let list = Box::new(List::zeroed());
        Self {
            topology,
            kernels,
            copier: None,
            quota,
            most_blocks: u32::MAX,
            layout: memory.layout,
            common,
            list,
            outboxes,
            squares,
            relay_scratch,
            beginning: 0.into(),
        }
    }

    /// For `RankInfo`. The GPU's context must be current.
    pub fn occupancy(kernels: &GroupKernels) -> Result<u32> {
        let norm = kernels.low_latency_with_norm[2].occupancy((MOST_NORM_MOVERS + 2 * WARP) as u32)?;
        Ok(norm.min(kernels.pipelined_general.occupancy(MOST_THREADS as u32)?))
    }

    #[inline]
    pub fn begin_call(&mut self, turn: &Turn) {
        self.quota.begin_call(turn);
        *self.beginning.get_mut() = BEGINS | ARRIVES;
        if turn.is_capturing {
            self.common.ticket = 0;
        }
    }

    /// For calls that do not count as the group's.
    pub fn begin_trial(&mut self, turn: &Turn) {
        self.quota.begin_call(turn);
    }

    #[inline]
    fn fit(&self, grid: Footprint) -> Footprint {
        self.quota.fit(grid.within(self.most_blocks))
    }

    /// The `steps` of the next kernel that ends a round.
    #[inline]
    fn next_steps(&self, steps: u32) -> u32 {
        steps | self.take_steps(BEGINS | ARRIVES)
    }

    #[inline]
    fn take_steps(&self, wanted: u32) -> u32 {
        let left = self.beginning.load(Relaxed);
        self.beginning.store(left & !wanted, Relaxed);
        left & wanted
    }

    /// `number` is its place among the eager calls, if it turns out to be one.
    #[inline]
    pub fn set_logged(&mut self, plan: &Plan, number: u64) {
        (self.common.call, self.common.bytes, self.common.ticket) = (plan.call.0, plan.bytes as u64, number as u32);
    }

    #[inline]
    pub fn set_hold_mark(&mut self, mark: u32) {
        self.common.hold = mark;
    }

    #[inline]
    pub fn set_list(&mut self, entries: &[Entry]) {
        self.list.count = entries.len() as u64;
        self.list.entries[..entries.len()].copy_from_slice(entries);
    }

    pub fn hold_address(&self) -> u64 {
        self.own_word(offset_of!(RankPage, hold))
    }

    pub fn set_timeout(&mut self, timeout: Duration) {
        self.common.timeout_ns = timeout.as_nanos().try_into().unwrap_or(u64::MAX);
    }

    #[inline]
    pub unsafe fn launch(&self, stream: StreamHandle, plan: &Plan, registry: &Registry) -> Result<()> {
        if let Some(switching) = &plan.experts {
            // SAFETY: the caller's promise.
            return unsafe { self.launch_experts(stream, plan, switching) };
        }
        let &Plan { ref first, ref second, algorithm, way, in_pools, ref norm, .. } = plan;
        let direct = in_pools.map(|kind| (registry, kind));
        // SAFETY: the caller's promise, and these exchanges have only parts of the plan's spans.
        unsafe {
            match (algorithm, norm, direct) {
                (Algorithm::FusedNorm(shape), Some(norm), _) => {
                    return self.launch_fused_norm(stream, first, norm, shape);
                }
                (Algorithm::LowLatency(shape), _, None) => {
                    self.launch_low_latency(stream, first, second.as_ref(), shape)
                }
                (Algorithm::LowLatency(shape), _, Some((_, kind))) => {
                    self.launch_direct_or_low_latency(stream, registry.describe(kind, &plan.whole()), plan, shape)
                }
                (Algorithm::Uneven(bands), ..) => self.launch_uneven(stream, (first, way), bands, direct),
                (Algorithm::Copied, ..) => (0..)
                    .zip(plan.exchanges())
                    .try_for_each(|(index, step)| self.copier().run(self, stream, step, index == 0)),
                (Algorithm::Relayed { root }, ..) => {
                    self.launch_steps(stream, plan, direct, Relay::new(first, root, self.relay_scratch).steps())
                }
                _ => self.launch_steps(stream, plan, direct, plan.exchanges().copied()),
            }?;
            norm.as_ref().map_or(Ok(()), |norm| self.launch_norm(stream, norm))
        }
    }

    fn copier(&self) -> &Copier {
        self.copier.as_ref().expect("the topology can copy")
    }

    /// The round of one piece that the copy engines move, or else the last.
    pub unsafe fn launch_copied_round(
        &self,
        stream: StreamHandle,
        exchange: &Exchange,
        piece_bytes: usize,
        piece: Option<usize>,
        compares: bool,
    ) -> Result<()> {
        let mut arguments = Arguments {
            first_piece: piece.unwrap_or(0) as u64,
            piece_bytes: piece_bytes as u32,
            compares: compares.into(),
            steps: self.next_steps(SEND | RECEIVE | if piece.is_some() { 0 } else { CLOSES }),
            ..self.common
        };
        arguments.describe(exchange);
        // The last may have outputs to spoil.
        let grid = Grid { threads: if piece.is_some() { WARP as u32 } else { 256 }, ..Grid::ONE_THREAD };
        self.fit(Footprint { blocks: 1, starts_early: false, overlaps: false, is_brief: false });
        // SAFETY: that is its parameter, and the caller vouches for the spans.
        unsafe { self.start(self.kernels.copied_round, stream, grid, false, &[argument(&arguments)]) }
    }

    pub unsafe fn launch_verdict(&self, stream: StreamHandle, verdict: u64) -> Result<()> {
        let parameters = [argument(&self.common), argument(&verdict)];
        // SAFETY: those are its parameters, and the caller vouches for the address.
        unsafe { self.start(self.kernels.verdict, stream, Grid::ONE_THREAD, false, &parameters) }
    }

    /// The kernel finds its own way through the rows, and needs only the calls of `sum`.
    unsafe fn launch_fused_norm(
        &self,
        stream: StreamHandle,
        sum: &Exchange,
        norm: &RmsNorm,
        shape: LowLatency,
    ) -> Result<()> {
        let mut arguments = self.low_latency_arguments(sum, shape, norm.padded_bytes());
        let (kernel, rows) = (self.by_size(self.kernels.low_latency_with_norm), NormArguments::new(norm, self.squares));
        let granted = self.fit(shape.footprint());
        let is_whole = granted.blocks as usize == shape.blocks;
        arguments.steps |= if is_whole { 0 } else { SUMS_ONLY };
        // SAFETY: those are its parameters, and the caller vouches for the spans.
        unsafe {
            self.start_lanes(kernel, stream, (shape.grid(), granted), &mut arguments, argument(&rows))?;
            if is_whole { Ok(()) } else { self.launch_norm(stream, norm) }
        }
    }

    unsafe fn launch_norm(&self, stream: StreamHandle, norm: &RmsNorm) -> Result<()> {
        let rows = NormArguments::new(norm, self.squares);
        let threads = rows.strips.min(MOST_NORM_WARPS).next_power_of_two() * WARP as u32;
        let grid = Grid { blocks: rows.rows.clamp(1, MOST_NORM_BLOCKS) as u32, teams: 1, threads };
        // SAFETY: that is its parameter, and the caller vouches for the spans.
        unsafe { self.start(self.kernels.norm, stream, grid, false, &[argument(&rows)]) }
    }

    #[inline]
    fn low_latency_arguments(&self, exchange: &Exchange, shape: LowLatency, longest: usize) -> Arguments {
        let mut arguments = Arguments {
            end_piece: shape.pieces(longest) as u64,
            piece_bytes: (LOW_LATENCY_SLOT / STRIP / 2 * self.layout.low_latency_stride) as u32,
            slot_stride: self.layout.low_latency_stride as u32,
            movers: shape.movers as u32,
            steps: self.next_steps(SEND | RECEIVE),
            ..self.common
        };
        arguments.describe(exchange);
        arguments
    }

    unsafe fn launch_low_latency(
        &self,
        stream: StreamHandle,
        exchange: &Exchange,
        gather: Option<&Exchange>,
        shape: LowLatency,
    ) -> Result<()> {
        let mut arguments = self.low_latency_arguments(exchange, shape, exchange.longest_here());
        if let Some(gather) = gather {
            arguments.gather_into(&gather.receives[..gather.size]);
        }
        let is_plain = exchange.is_plain() && gather.is_none_or(|gather| gather.is_in_units_of(UNIT));
        let kernel = match is_plain {
            _ if exchange.is_listed() => self.kernels.low_latency_listed,
            true => self.by_size(self.kernels.low_latency),
            false => self.kernels.low_latency_general,
        };
        let grid = (shape.grid(), self.fit(shape.footprint()));
        // SAFETY: those are its parameters, and the caller vouches for the spans.
        unsafe { self.start_lanes(kernel, stream, grid, &mut arguments, argument(&*self.list)) }
    }

    /// Runs the lanes of `grid` on the blocks that are `granted`. If those are fewer it takes several launches. Every rank
    /// has its lowest unfinished lane running, so the ranks need not be granted alike.
    #[inline]
    unsafe fn start_lanes(
        &self,
        kernel: Kernel,
        stream: StreamHandle,
        (grid, granted): (Grid, Footprint),
        arguments: &mut Arguments,
        second: *mut c_void,
    ) -> Result<()> {
        (arguments.lanes, arguments.overlaps) = (grid.blocks * grid.teams, granted.overlaps.into());
        let mut left = grid.blocks;
        while left > 0 {
            let blocks = if left <= granted.blocks { left } else { left.div_ceil(left.div_ceil(granted.blocks)) };
            // SAFETY: the caller's promise.
            unsafe {
                self.start(
                    kernel,
                    stream,
                    Grid { blocks, ..grid },
                    granted.starts_early,
                    &[argument(arguments), second],
                )
            }?;
            (left, arguments.first_lane) = (left - blocks, arguments.first_lane + blocks * grid.teams);
        }
        Ok(())
    }

    #[inline]
    unsafe fn start(
        &self,
        kernel: Kernel,
        stream: StreamHandle,
        grid: Grid,
        is_early: bool,
        parameters: &[*mut c_void],
    ) -> Result<()> {
        match is_early && self.kernels.can_overlap {
            // SAFETY: the caller's promise, and every kernel of a group begins with `follow_last_kernel`.
            true => unsafe { kernel.launch_early(stream, grid, parameters) },
            // SAFETY: the caller's promise.
            false => unsafe { kernel.launch(stream, grid, parameters) },
        }
    }

    #[inline]
    fn by_size(&self, kernels: [Kernel; 3]) -> Kernel {
        kernels[usize::from(self.topology.size > 2) + usize::from(self.topology.size > 4)]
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
