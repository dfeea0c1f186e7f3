//! Fenced rounds, piece by piece.

use super::*;

impl Launcher {
    pub(super) unsafe fn launch_uneven(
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
                medium.map(|band| (band.up_to, band.way, Some(band.usual))).into_iter().chain([(long, way, None)])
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
    pub(super) unsafe fn launch_steps(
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
                None => self.enter(stream, &plan.first).map(|()| 0)?,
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

    /// The entry barrier, if the topology has one. It compares the calls.
    pub(super) unsafe fn enter(&self, stream: StreamHandle, exchange: &Exchange) -> Result<()> {
        // SAFETY: the caller's promise.
        let meet =
            || unsafe { self.launch_low_latency(stream, &exchange.only(|_| false), None, LowLatency::ENTRY_BARRIER) };
        if self.topology.has_entry_barrier { meet() } else { Ok(()) }
    }

    /// With `compares`, every pair meets in the first piece. `condition` is zero or `UNLESS_DIRECT`.
    pub(super) unsafe fn launch_pipeline(
        &self,
        stream: StreamHandle,
        call: (&Exchange, Way),
        compares: bool,
        condition: u32,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch_pipeline_by(stream, call, (compares, condition), None) }
    }

    pub(super) unsafe fn launch_pipeline_by(
        &self,
        stream: StreamHandle,
        (exchange, way): (&Exchange, Way),
        (compares, steps): (bool, u32),
        mover: Option<Mover>,
    ) -> Result<()> {
        let shape = |topology: &Topology| match mover {
            Some(_) => topology.expert_pipeline(exchange, way),
            None => topology.pipeline(exchange, way),
        };
        let mut pipeline = shape(&self.topology);
        let usual = || (self.pipelined_kernel(exchange, &pipeline), argument(&*self.list));
        let (kernel, second) = mover.map_or_else(usual, |mover| (mover.kernel, mover.second));
        let pieces = exchange.pieces(pipeline.piece_bytes);
        let wanted = self.topology.footprint_of(&pipeline, pieces);
        let mut granted = if self.topology.parks { wanted } else { self.fit(wanted) };
        if granted.blocks < wanted.blocks {
            // A root's lanes are the same on fewer blocks.
            pipeline = shape(&Topology { root_blocks: 0, ..self.topology });
            granted.blocks = granted.blocks.min(pipeline.grid(pieces).blocks);
        }
        let mut arguments = Arguments {
            end_piece: pieces as u64,
            piece_bytes: pipeline.piece_bytes as u32,
            slot_stride: self.topology.slot_bytes as u32,
            compares: compares.into(),
            dtype: mover.map_or(0, |mover| mover.dtype as u32),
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
            self.start_lanes(kernel, stream, (pipeline.grid(pieces), granted), &mut arguments, second)
        };
        if !self.topology.parks {
            let turns = if pipeline.sends_in_turns { IN_TURNS } else { 0 };
            return start(pieces, Arguments { steps: self.next_steps(SEND | RECEIVE | steps | turns), ..arguments });
        }
        for first in (0..pieces).step_by(pipeline.lanes()) {
            let end = pieces.min(first + pipeline.lanes());
            (arguments.first_piece, arguments.end_piece) = (first as u64, end as u64);
            start(end - first, Arguments { steps: SEND | self.take_steps(ARRIVES), ..arguments })?;
            let meets =
                |&peer: &usize| pipeline.uses_outboxes || first < exchange.pieces_with(peer, pipeline.piece_bytes);
            exchange.peers().filter(meets).try_for_each(|peer| self.park(stream, peer))?;
            start(end - first, Arguments { steps: self.next_steps(RECEIVE), ..arguments })?;
        }
        Ok(())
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
}
