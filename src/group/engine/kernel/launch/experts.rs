//! The kernels of a routing, a dispatch and a combine.

use super::*;

const READING_THREADS: u32 = 256;
const PLACING_THREADS: u32 = 1024;

impl Launcher {
    pub(super) unsafe fn launch_experts(&self, stream: StreamHandle, plan: &Plan, switching: &Switching) -> Result<()> {
        let (call, experts, kernels) = (&switching.call, ExpertArguments::new(switching), &self.kernels.experts);
        let (is_combine, is_general) = (call.step == Step::Combine, !switching.is_aligned());
        let mut common = Arguments { dtype: call.dtype as u32, ..self.common };
        common.describe(&plan.first);
        let parameters = [argument(&common), argument(&experts)];
        // SAFETY: those are their parameters, and the caller vouches for the spans.
        unsafe {
            match plan.algorithm {
                Algorithm::Switched(shape) => {
                    let kernel = kernels.in_a_round[usize::from(is_combine)][usize::from(is_general)];
                    let arguments = self.low_latency_arguments(&plan.first, shape, plan.first.longest_here());
                    let grid = (shape.grid(), self.fit(shape.footprint()));
                    self.start_lanes(
                        kernel,
                        stream,
                        grid,
                        &mut Arguments { dtype: common.dtype, ..arguments },
                        parameters[1],
                    )
                }
                _ if switching.moves_rows() => {
                    let is_general = is_general || is_combine && (call.has_weights || call.switch.alignment.is_some());
                    let kernel = kernels.in_pieces[usize::from(is_combine)][usize::from(is_general)];
                    self.enter(stream, &plan.first)?;
                    let mover = Mover { kernel, second: parameters[1], dtype: call.dtype };
                    // Only its own stamps compare the routings.
                    self.launch_pipeline_by(stream, (&plan.first, plan.way), (true, 0), Some(mover))
                }
                algorithm => {
                    let blocks = (call.switch.most_rows as u32).div_ceil(READING_THREADS).max(1);
                    let reading = Grid { blocks, teams: 1, threads: READING_THREADS };
                    self.start(kernels.read_picks, stream, reading, false, &parameters)?;
                    match algorithm {
                        Algorithm::LowLatency(shape) => self.launch_low_latency(stream, &plan.first, None, shape),
                        _ => self.launch_steps(stream, plan, None, plan.exchanges().copied()),
                    }?;
                    let placing = Grid { threads: PLACING_THREADS, ..Grid::ONE_THREAD };
                    self.start(kernels.place_rows, stream, placing, false, &parameters)
                }
            }
        }
    }
}
