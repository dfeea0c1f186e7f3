//! `verify`: checks every ring path and every collective, and times the collectives beside NCCL's.
//!
//! The first process checks the rings with a second one. It is no rank of the groups that follow: it starts a `Crew`
//! for each and gives it one order at a time, so a rank that crashes or hangs cannot take the report with it.

mod crew;
mod groups;
mod nccl;
mod rank;
mod report;
mod rings;

use report::Report;

use super::values::gpu_count;
use super::{Format, Outcome, doctor};
use crate::Gpu;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Succeed on a machine with no GPU, after checking host memory alone
    #[arg(long)]
    allow_host_only: bool,
    #[command(flatten)]
    format: Format,
}

pub(super) fn run(arguments: &Arguments) -> Outcome {
    if let Some(rank) = crew::started_as() {
        return rank::serve(rank);
    }
    let (gpus, no_gpu) = gpu_count().map_or_else(|error| (0, Some(error.to_string())), |count| (count, None));
    let Some(rings) = rings::check(gpus)? else { return Ok(()) };
    let devices = doctor::describe(&(0..gpus).map(Gpu::new).collect::<Result<Vec<_>, _>>()?);
    let nccl = groups::nccl_version().map_err(|error| error.to_string());
    let groups = groups::deal(gpus).into_iter().map(|gpus| groups::check(gpus, nccl.is_ok())).collect();
    let report = Report { cuda: doctor::cuda_version(), no_gpu, devices, nccl, rings, groups };
    let verdict = report.verdict(arguments.allow_host_only);
    arguments.format.print(&report.to_json(verdict.is_ok()), || report.to_lines(&verdict))?;
    Ok(verdict?)
}
