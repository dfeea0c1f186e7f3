//! What one collective puts on its stream: kernels and parks.

use std::ffi::c_void;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytemuck::Zeroable;
use cudarc::driver::sys;

use super::arguments::{
    Arguments, BEGINS, CLOSES, IN_TURNS, LOCAL, List, NormArguments, RECEIVE, SEND, SUMS_ONLY, UNLESS_DIRECT,
};
use super::copies::Copier;
use super::memory::{GroupMemory, InboxLayout};
use super::registry::{Direct, Registry};
use crate::cuda::{Grid, GroupKernels, Kernel, StreamHandle, argument, call};
use crate::group::MOST_RANKS;
use crate::group::control::{GroupPage, Member, PeerWords, RankPage};
use crate::group::plan::{
    Algorithm, Bands, Entry, Exchange, Kind, LOW_LATENCY_SLOT, LowLatency, MOST_NORM_MOVERS, MOST_THREADS, Pipeline,
    Plan, Relay, RmsNorm, STRIP, Span, Topology, UNIT, WARP, Way,
};
use crate::stream::{Footprint, Quota, Turn};
use crate::{DType, Result};

const MOST_NORM_BLOCKS: u64 = 1 << 16;
const MOST_NORM_WARPS: u32 = 16;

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
        let norm = kernels.low_latency_with_norm[2].occupancy((MOST_NORM_MOVERS + WARP) as u32)?;
        Ok(norm.min(kernels.pipelined_general.occupancy(MOST_THREADS as u32)?))
    }

    #[inline]
    pub fn begin_call(&mut self, turn: &Turn) {
        self.quota.begin_call(turn);
        *self.beginning.get_mut() = BEGINS;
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
        let &Plan { ref first, ref second, algorithm, way, in_pools, ref norm } = plan;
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

    unsafe fn launch_uneven(
        &self,
        stream: StreamHandle,
        (exchange, way): (&Exchange, Way),
        Bands { short, medium, long }: Bands,
        direct: Option<(&Registry, Kind)>,
    ) -> Result<()> {
        let band = |above: usize, up_to: usize| exchange.only(|len| len > above && len <= up_to);
        let rest = band(short.unwrap_or(0), usize::MAX);
        let has_rest = rest.longest_here() > 0;
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(small) = short.map(|short| band(0, short)) {
                let shape = self.topology.uneven_low_latency(small.longest_here(), has_rest);
                self.launch_low_latency(stream, &small, None, shape)?;
            }
            let condition = direct
                .map_or(Ok(0), |(registry, kind)| self.launch_direct(stream, registry.describe(kind, &rest), &rest))?;
            let (mut above, mut compares) = (short.unwrap_or(0), short.is_none());
            if !(has_rest || compares) {
                return Ok(());
            }
            for (up_to, way, longest) in
                medium.map(|(len, way)| (len, way, Some(len / 4))).into_iter().chain([(long, way, None)])
            {
                let parts = Exchange { longest, ..band(above, up_to) };
                if compares || parts.longest_here() > 0 {
                    self.launch_pipeline(stream, (&parts, way), std::mem::take(&mut compares), condition)?;
                }
                above = above.max(up_to);
            }
            let copied = band(long, usize::MAX);
            if copied.longest_here() > 0 { self.copier().run(self, stream, &copied, false) } else { Ok(()) }
        }
    }

    /// The pipelined steps of one collective.
    unsafe fn launch_steps(
        &self,
        stream: StreamHandle,
        plan: &Plan,
        direct: Option<(&Registry, Kind)>,
        steps: impl Iterator<Item = Exchange>,
    ) -> Result<()> {
        let Topology { has_entry_barrier, parks, .. } = self.topology;
        // SAFETY: the caller's promise.
        unsafe {
            let condition = match direct.map(|(registry, kind)| (registry, kind, plan.whole())) {
                Some((registry, kind, whole)) => self.launch_direct(stream, registry.describe(kind, &whole), &whole)?,
                None if has_entry_barrier => self
                    .launch_low_latency(stream, &plan.first.only(|_| false), None, LowLatency::ENTRY_BARRIER)
                    .map(|()| 0)?,
                None => 0,
            };
            let has_compared = direct.is_some() || has_entry_barrier;
            steps.enumerate().try_for_each(|(index, step)| {
                self.launch_pipeline(
                    stream,
                    (&step, plan.way),
                    if index == 0 { !has_compared } else { parks },
                    condition,
                )
            })
        }
    }

    /// A two-shot all-reduce, in one kernel whether or not its buffers lie in pools.
    unsafe fn launch_direct_or_low_latency(
        &self,
        stream: StreamHandle,
        direct: Direct,
        plan: &Plan,
        shape: LowLatency,
    ) -> Result<()> {
        let mut arguments = self.low_latency_arguments(&plan.first, shape, plan.first.longest_here());
        plan.second.inspect(|gather| arguments.gather_into(&gather.receives[..gather.size]));
        let (kernel, grid) = (self.kernels.direct_low_latency, (shape.grid(), self.fit(shape.footprint())));
        // SAFETY: those are its parameters, and the caller vouches for the spans.
        unsafe { self.start_lanes(kernel, stream, grid, &mut arguments, argument(&direct)) }
    }

    /// The call in the ranks' own buffers, if all of those lie in pools. It gives the condition for what stages it otherwise.
    unsafe fn launch_direct(&self, stream: StreamHandle, direct: Direct, whole: &Exchange) -> Result<u32> {
        let mut arguments = self.common;
        arguments.describe(whole);
        let (mut voting, one_warp) = (arguments, Grid { threads: WARP as u32, ..Grid::ONE_THREAD });
        voting.steps = self.next_steps(SEND | RECEIVE);
        let vote = (one_warp, self.fit(LowLatency::ENTRY_BARRIER.footprint()));
        let bytes = direct.work_bytes(whole);
        // SAFETY: those are its parameters, and the caller vouches for the spans.
        unsafe {
            self.start_lanes(self.kernels.direct_vote, stream, vote, &mut voting, argument(&direct))?;
            if direct.is_pooled() { self.start_in_place(stream, whole, arguments, &direct, bytes) } else { Ok(()) }
        }
        .map(|()| UNLESS_DIRECT)
    }

    /// At most its first block waits, so it needs no quota beyond that of the round before it.
    unsafe fn start_in_place(
        &self,
        stream: StreamHandle,
        exchange: &Exchange,
        mut arguments: Arguments,
        direct: &Direct,
        bytes: usize,
    ) -> Result<()> {
        let kernel = match exchange.reduction {
            None => self.kernels.direct_copy,
            Some(sum) if sum.is_float_sum(exchange.size) => self.kernels.direct_sum,
            Some(_) => self.kernels.direct_general,
        };
        let (grid, is_local) = (self.topology.direct_grid(bytes, self.most_blocks), arguments.steps & LOCAL != 0);
        let whole = Footprint { blocks: grid.blocks, starts_early: !is_local, overlaps: !is_local, is_brief: true };
        // SAFETY: those are its parameters, and the caller vouches for the spans.
        unsafe { self.start_lanes(kernel, stream, (grid, whole), &mut arguments, argument(direct)) }
    }

    /// `sources` are by rank. They and `target` start on units.
    pub unsafe fn launch_local_reduction(
        &self,
        stream: StreamHandle,
        exchange: &Exchange,
        sources: [u64; MOST_RANKS],
        target: Span,
    ) -> Result<()> {
        let mut arguments = Arguments { steps: LOCAL, ..self.common };
        arguments.describe(exchange);
        arguments.peers.iter_mut().zip(sources).for_each(|(peer, source)| peer.source = source);
        // SAFETY: the caller's promise.
        unsafe { self.start_in_place(stream, exchange, arguments, &Direct::into_own(target), target.len) }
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

    /// With `compares`, every pair meets in the first piece. `condition` is zero or `UNLESS_DIRECT`.
    unsafe fn launch_pipeline(
        &self,
        stream: StreamHandle,
        (exchange, way): (&Exchange, Way),
        compares: bool,
        condition: u32,
    ) -> Result<()> {
        let mut pipeline = self.topology.pipeline(exchange, way);
        let (kernel, pieces) = (self.pipelined_kernel(exchange, &pipeline), exchange.pieces(pipeline.piece_bytes));
        let wanted = self.topology.footprint_of(pipeline.grid(pieces));
        let mut granted = if self.topology.parks { wanted } else { self.fit(wanted) };
        if granted.blocks < wanted.blocks {
            // A root's lanes are the same on fewer blocks.
            pipeline = Topology { root_blocks: 0, ..self.topology }.pipeline(exchange, way);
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
            let turns = if pipeline.sends_in_turns { IN_TURNS } else { 0 };
            return start(
                pieces,
                Arguments { steps: self.next_steps(SEND | RECEIVE | condition | turns), ..arguments },
            );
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
