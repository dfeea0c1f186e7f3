//! The kernels of a routing, a dispatch and a combine.

use super::*;

const READING_THREADS: u32 = 256;
const PLACING_THREADS: usize = 512;

impl Launcher {
    pub(super) unsafe fn launch_experts(&self, stream: StreamHandle, plan: &Plan, switching: &Switching) -> Result<()> {
        let (call, kernels) = (&switching.call, &self.kernels.experts);
        let (direction, is_aligned) = (usize::from(call.step == Step::Combine), switching.is_aligned());
        // SAFETY: those are their parameters, and the caller vouches for the spans.
        unsafe {
            if let Algorithm::Switched(shape) = plan.algorithm {
                let all_rows = self.topology.size * call.switch.most_rows;
                let experts = ExpertArguments::new(switching, STRIP, (shape.movers, all_rows));
                let kernel = if is_aligned {
                    self.by_size(kernels.in_a_round[direction])
                } else {
                    kernels.in_a_round_general[direction]
                };
                let mut arguments = self.low_latency_arguments(&plan.first, shape, plan.first.longest_here());
                arguments.dtype = call.dtype as u32;
                let grid = (shape.grid(), self.fit(shape.footprint()));
                return self.start_lanes(kernel, stream, grid, &mut arguments, argument(&experts));
            }
            let experts = ExpertArguments::new(switching, STRETCH, (PLACING_THREADS, switching.layout.tile));
            if !switching.moves_rows() {
                return self.launch_routing(stream, plan, switching, &experts);
            }
            let kernel = kernels.in_pieces[direction][usize::from(!is_aligned)];
            let mover = Mover { kernel, second: argument(&experts), dtype: call.dtype };
            let steps = if self.topology.through_host { 0 } else { DISCARDS };
            // Only its own stamps compare the routings.
            self.launch_pipeline_by(stream, (&plan.first, plan.way), (true, steps), Some(mover))
        }
    }

    /// One that is too large for a block's shared memory.
    unsafe fn launch_routing(
        &self,
        stream: StreamHandle,
        plan: &Plan,
        Switching { call, layout }: &Switching,
        experts: &ExpertArguments,
    ) -> Result<()> {
        let (kernels, mut common) = (&self.kernels.experts, self.common);
        common.describe(&plan.first);
        let (parameters, blocks) =
            ([argument(&common), argument(experts)], call.switch.most_rows.div_ceil(WARP).max(1));
        let reading = Grid { blocks: blocks as u32, teams: 1, threads: READING_THREADS };
        let placing = Grid { blocks: layout.tiles as u32, teams: 1, threads: PLACING_THREADS as u32 };
        // SAFETY: those are their parameters, and the caller vouches for the spans.
        unsafe {
            self.start(kernels.read_picks, stream, reading, false, &parameters)?;
            match plan.algorithm {
                Algorithm::LowLatency(shape) => self.launch_low_latency(stream, &plan.first, None, shape),
                _ => self.launch_steps(stream, plan, None, plan.exchanges().copied()),
            }?;
            self.start(kernels.sort_tiles, stream, placing, false, &parameters)?;
            self.start(kernels.join_tiles, stream, placing, false, &parameters)
        }
    }
}
