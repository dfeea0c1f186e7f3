//! What one collective puts on its stream: kernels and parks.

use std::ffi::c_void;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytemuck::Zeroable;
use cudarc::driver::sys;

use super::arguments::{Arguments, BEGINS, List, NormArguments, RECEIVE, SEND, SUMS_ONLY, UNLESS_DIRECT};
use super::memory::{GroupMemory, InboxLayout};
use super::registry::{Direct, Registry};
use crate::cuda::{Grid, GroupKernels, Kernel, StreamHandle, argument, call};
use crate::group::control::{GroupPage, Member, PeerWords, RankPage};
use crate::group::plan::{
    Algorithm, Entry, Exchange, LOW_LATENCY_SLOT, LowLatency, MOST_NORM_MOVERS, MOST_THREADS, Pipeline, Plan, Relay,
    RmsNorm, STRIP, Topology, UNIT, WARP,
};
use crate::stream::{Footprint, Quota, Turn};
use crate::{DType, Result};

const MOST_NORM_BLOCKS: u64 = 1 << 16;
const MOST_NORM_WARPS: u32 = 16;

/// Its addresses are valid while the `GroupMemory` that gave them lives.
///
/// Each unsafe method needs the GPU's context to be current, and the spans to be valid on it until the work has run.
pub(super) struct Launcher {
    topology: Topology,
    kernels: &'static GroupKernels,
    quota: Arc<Quota>,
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
    /// `BEGINS`, until a kernel of the call in hand has had it.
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
        let norm = kernels.low_latency_with_norm[2].occupancy((MOST_NORM_MOVERS + WARP) as u32)?;
        Ok(norm.min(kernels.pipelined_general.occupancy(MOST_THREADS as u32)?))
    }

    #[inline]
    pub fn begin_call(&mut self, turn: &Turn) {
        self.quota.begin_call(turn);
        *self.beginning.get_mut() = BEGINS;
    }

    #[inline]
    fn fit(&self, grid: Footprint) -> Footprint {
        self.quota.fit(grid.within(self.most_blocks))
    }

    /// The `steps` of the next kernel that ends a round.
    #[inline]
    fn next_steps(&self, steps: u32) -> u32 {
        let beginning = self.beginning.load(Relaxed);
        self.beginning.store(0, Relaxed);
        steps | beginning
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
        let Plan { first, second, norm, .. } = plan;
        // SAFETY: the caller's promise, and these exchanges have only parts of the plan's spans.
        unsafe {
            match (plan.algorithm, norm) {
                (Algorithm::FusedNorm(shape), Some(norm)) => return self.launch_fused_norm(stream, first, norm, shape),
                (Algorithm::LowLatency(shape), _) => self.launch_low_latency(stream, first, second.as_ref(), shape),
                (Algorithm::Uneven, _) => self.launch_uneven(stream, first),
                (Algorithm::Relayed { root }, _) => {
                    self.launch_pipelines(stream, Relay::new(first, root, self.relay_scratch).steps())
                }
                (Algorithm::InPools { input, output, staged }, _) => {
                    self.launch_direct(stream, registry.describe(first, input, output), plan, staged)
                }
                _ => self.launch_pipelines(stream, plan.exchanges().copied()),
            }?;
            norm.as_ref().map_or(Ok(()), |norm| self.launch_norm(stream, norm))
        }
    }

    unsafe fn launch_uneven(&self, stream: StreamHandle, exchange: &Exchange) -> Result<()> {
        let is_short = |len| len <= self.topology.uneven_capacity();
        let (short, rest) = (exchange.only(is_short), exchange.only(|len| !is_short(len)));
        let has_rest = rest.longest_here() > 0;
        let shape = self.topology.uneven_low_latency(short.longest_here(), has_rest);
        // SAFETY: the caller's promise.
        unsafe {
            self.launch_low_latency(stream, &short, None, shape)?;
            if has_rest { self.launch_pipeline(stream, &rest, false, 0) } else { Ok(()) }
        }
    }

    /// The steps of one collective.
    unsafe fn launch_pipelines(&self, stream: StreamHandle, steps: impl Iterator<Item = Exchange>) -> Result<()> {
        let Topology { has_entry_barrier, parks, .. } = self.topology;
        // SAFETY: the caller's promise.
        steps.enumerate().try_for_each(|(index, step)| unsafe {
            if index == 0 && has_entry_barrier {
                self.launch_low_latency(stream, &step.only(|_| false), None, LowLatency::ENTRY_BARRIER)?;
            }
            self.launch_pipeline(stream, &step, if index == 0 { !has_entry_barrier } else { parks }, 0)
        })
    }

    /// An all-reduce that may run in the ranks' own buffers. The plan's exchanges are what runs otherwise.
    unsafe fn launch_direct(
        &self,
        stream: StreamHandle,
        direct: Direct,
        plan: &Plan,
        staged: Option<LowLatency>,
    ) -> Result<()> {
        let (Plan { first, second, .. }, kernels) = (plan, self.kernels);
        // SAFETY: those are the parameters of each of these kernels, and the caller vouches for the spans.
        let start = |kernel, grid, footprint, arguments: &mut Arguments| unsafe {
            self.start_lanes(kernel, stream, (grid, footprint), arguments, argument(&direct))
        };
        if let (Some(gather), Some(shape)) = (second, staged) {
            let mut arguments = self.low_latency_arguments(first, shape, first.longest_here());
            arguments.gather_into(&gather.receives[..gather.size]);
            return start(kernels.direct_low_latency, shape.grid(), self.fit(shape.footprint()), &mut arguments);
        }
        let mut arguments = self.common;
        arguments.describe(first);
        let (mut voting, one_warp) = (arguments, Grid { threads: WARP as u32, ..Grid::ONE_THREAD });
        voting.steps = self.next_steps(SEND | RECEIVE);
        start(kernels.direct_vote, one_warp, self.fit(LowLatency::ENTRY_BARRIER.footprint()), &mut voting)?;
        if direct.is_pooled() {
            let is_sum = first.reduction.is_some_and(|sum| sum.is_float_sum(first.size));
            let (kernel, grid) = (
                if is_sum { kernels.direct_sum } else { kernels.direct_general },
                self.topology.direct_grid(direct.part_bytes(), self.most_blocks),
            );
            // Only its first block waits, as the vote's has.
            let whole = Footprint { blocks: grid.blocks, starts_early: true, overlaps: true, is_brief: true };
            start(kernel, grid, whole, &mut arguments)?;
        }
        // SAFETY: the caller's promise.
        let stage = |step| unsafe { self.launch_pipeline(stream, step, false, UNLESS_DIRECT) };
        plan.exchanges().try_for_each(stage)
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

    /// With `compares`, every pair meets in the first piece. `condition` is zero or `UNLESS_DIRECT`.
    unsafe fn launch_pipeline(
        &self,
        stream: StreamHandle,
        exchange: &Exchange,
        compares: bool,
        condition: u32,
    ) -> Result<()> {
        let mut pipeline = self.topology.pipeline(exchange);
        let (kernel, pieces) = (self.pipelined_kernel(exchange, &pipeline), exchange.pieces(pipeline.piece_bytes));
        let wanted = self.topology.footprint_of(pipeline.grid(pieces));
        let mut granted = if self.topology.parks { wanted } else { self.fit(wanted) };
        if granted.blocks < wanted.blocks {
            // A root's lanes are the same on fewer blocks.
            pipeline = Topology { root_blocks: 0, ..self.topology }.pipeline(exchange);
            granted.blocks = granted.blocks.min(pipeline.grid(pieces).blocks);
        }
        let mut arguments = Arguments {
            end_piece: pieces as u64,
            piece_bytes: pipeline.piece_bytes as u32,
            slot_stride: self.topology.slot_bytes as u32,
            compares: compares.into(),
            ..self.common
        };
        arguments.describe(exchange);
        if pipeline.uses_outboxes {
            exchange.peers().for_each(|peer| arguments.peers[peer].source = self.outboxes[peer]);
            // The root of a reduction sends nothing, and the other ranks nothing to themselves.
            let (own, payload) = (&mut arguments.peers[exchange.rank], exchange.payload());
            (own.outbound, own.sends) = (self.outboxes[exchange.rank], payload.map_or(0, |payload| payload.len as u64));
            own.source = payload.map_or(own.source, |payload| payload.address);
            arguments.outbox_stride = self.topology.outbox_slot_bytes as u32;
        }
        // SAFETY: those are its parameters, and the caller vouches for the spans.
        let start = |pieces, mut arguments: Arguments| unsafe {
            self.start_lanes(kernel, stream, (pipeline.grid(pieces), granted), &mut arguments, argument(&*self.list))
        };
        if !self.topology.parks {
            return start(pieces, Arguments { steps: self.next_steps(SEND | RECEIVE | condition), ..arguments });
        }
        for first in (0..pieces).step_by(pipeline.lanes()) {
            let end = pieces.min(first + pipeline.lanes());
            (arguments.first_piece, arguments.end_piece) = (first as u64, end as u64);
            start(end - first, Arguments { steps: SEND, ..arguments })?;
            let meets =
                |&peer: &usize| pipeline.uses_outboxes || first < exchange.pieces_with(peer, pipeline.piece_bytes);
            exchange.peers().filter(meets).try_for_each(|peer| self.park(stream, peer))?;
            start(end - first, Arguments { steps: self.next_steps(RECEIVE), ..arguments })?;
        }
        Ok(())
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

    fn pipelined_kernel(&self, exchange: &Exchange, pipeline: &Pipeline) -> Kernel {
        // The terms of `PairReducer` in the kernel.
        let is_pair = exchange.size == 2
            && !self.topology.parks
            && pipeline.holds_a_piece()
            && (exchange.has_one_source() && exchange.sends[0].len == exchange.receives[0].len)
            && exchange.is_in_units_of(UNIT);
        match (exchange.reduction, exchange.is_plain()) {
            _ if exchange.is_listed() => self.kernels.pipelined_listed,
            (None, true) => self.kernels.pipelined_copy,
            (Some(sum), true) if is_pair && sum.dtype != DType::F64 => self.kernels.pipelined_pair,
            (Some(_), _) if is_pair => self.kernels.pipelined_pair_general,
            (Some(_), true) => self.kernels.pipelined_sum,
            (_, false) => self.kernels.pipelined_general,
        }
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
