//! Kernels that work in buffers which are all in reach: the ranks' pools, or what the copy engines have brought.

use super::*;

impl Launcher {
    /// A two-shot all-reduce, in one kernel whether or not its buffers lie in pools.
    pub(super) unsafe fn launch_direct_or_low_latency(
        &self,
        stream: StreamHandle,
        direct: Direct,
        plan: &Plan,
        shape: LowLatency,
    ) -> Result<()> {
        let mut arguments = self.low_latency_arguments(&plan.first, shape, plan.first.longest_here());
        plan.second.inspect(|gather| arguments.gather_into(&gather.receives[..gather.size]));
        // Its first round keeps the log.
        let grid = Grid { threads: (shape.movers + WARP) as u32, ..shape.grid() };
        let (kernel, grid) = (self.kernels.direct_low_latency, (grid, self.fit(shape.footprint())));
        // SAFETY: those are its parameters, and the caller vouches for the spans.
        unsafe { self.start_lanes(kernel, stream, grid, &mut arguments, argument(&direct)) }
    }

    /// The call in the ranks' own buffers, if all of those lie in pools. It gives the condition for what stages it otherwise.
    pub(super) unsafe fn launch_direct(&self, stream: StreamHandle, direct: Direct, whole: &Exchange) -> Result<u32> {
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
}
