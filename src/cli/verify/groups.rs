//! The collective checks: which groups run which calls, first through warpring and then through NCCL.

use std::process::Command;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use serde_json::Value;

use super::crew::Crew;
use super::nccl;
use super::rank::{Library, order_call, order_join, order_nccl_version};
use crate::cli::Outcome;
use crate::cli::bench::{Case, KIB, MIB, Workload};
use crate::cli::pair::{TIMEOUT, same_command};
use crate::cli::values::show_size;
use crate::limits;
use crate::os::fork;

/// For one order. It outlasts warpring's own timeouts, whose errors say more.
const DEADLINE: Duration = TIMEOUT.saturating_add(Duration::from_secs(10));
/// After this long, a group that fails is not started again.
const RESTART_WITHIN: Duration = Duration::from_secs(120);

pub(super) struct CheckedGroup {
    /// Each rank's, or none in host memory.
    pub gpus: Vec<usize>,
    /// On GPUs, how the calls wait and why.
    pub path: Option<(String, String)>,
    /// A line for each call that was timed as it joined.
    pub tuning: Vec<String>,
    pub calls: Vec<CheckedCall>,
    /// A failure that belongs to no one call. The calls that it prevented are not listed.
    pub error: Option<String>,
    /// Why NCCL stopped.
    pub nccl_error: Option<String>,
}

pub(super) struct CheckedCall {
    pub case: Case,
    pub bytes: usize,
    /// Or why it failed.
    pub us: Result<f64, String>,
    pub nccl_us: Option<f64>,
}

/// The GPU of each rank of each group. The groups are as few and as even as they can be.
pub(super) fn deal(gpus: usize) -> Vec<Vec<usize>> {
    let groups = gpus.div_ceil(limits::RANKS.most as usize);
    match gpus {
        0 => vec![vec![]],
        1 => vec![vec![0, 0]],
        _ => (0..groups).map(|group| (group * gpus / groups..(group + 1) * gpus / groups).collect()).collect(),
    }
}

/// Asks another process, since loading a library runs its code.
pub(super) fn nccl_version() -> Outcome<String> {
    Crew::with(1, same_command()?, |crew| Ok(text(&crew.ask(&order_nccl_version(), DEADLINE)?).unwrap_or_default()))
}

pub(super) fn check(gpus: Vec<usize>, has_nccl: bool) -> CheckedGroup {
    let mut group =
        CheckedGroup { gpus, path: None, tuning: Vec::new(), calls: Vec::new(), error: None, nccl_error: None };
    group.error = group.check_warpring().err().map(|error| error.to_string());
    if has_nccl && !group.gpus.is_empty() && !group.calls.is_empty() {
        group.nccl_error = group.time_nccl().err().map(|error| error.to_string());
    }
    group
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(String::from)
}

fn time(crew: &mut Crew, case: Case, bytes: usize) -> Outcome<f64> {
    Ok(crew.ask(&order_call(case, bytes), DEADLINE)?.as_f64().ok_or("the answer is not a time")?)
}

impl CheckedGroup {
    pub fn ranks(&self) -> usize {
        self.gpus.len().max(2)
    }

    pub fn shares_a_gpu(&self) -> bool {
        self.gpus.windows(2).any(|pair| pair[0] == pair[1])
    }

    /// Each call at a small, a medium and a large size, which take different routes.
    fn plan(&self) -> Vec<(Case, usize)> {
        let sizes = [16 * KIB, MIB, if self.gpus.is_empty() { 4 * MIB } else { 32 * MIB }];
        let sizes_of = |case| if case == Case::Barrier { &[0] } else { &sizes[..] };
        let rounded = |case, bytes| (case, Workload::new(case, 0, self.ranks(), bytes).bytes());
        Case::group_calls().flat_map(|case| sizes_of(case).iter().map(move |&bytes| rounded(case, bytes))).collect()
    }

    fn join(&self, crew: &mut Crew, library: Library) -> Outcome<Value> {
        static JOINS: AtomicUsize = AtomicUsize::new(0);
        let name = format!("verify-{:x}-{}", fork::process_token(), JOINS.fetch_add(1, Relaxed));
        let joined = crew.ask(&order_join(library, &name, self.ranks(), &self.gpus), DEADLINE);
        Ok(joined.map_err(|error| format!("the group did not start: {error}"))?)
    }

    /// A failure ends a group, so new processes go on with the next call.
    fn check_warpring(&mut self) -> Outcome {
        let (plan, started) = (self.plan(), Instant::now());
        let progress = ProgressBar::new(plan.len() as u64).with_finish(indicatif::ProgressFinish::AndClear);
        while self.calls.len() < plan.len() {
            if started.elapsed() > RESTART_WITHIN {
                return Err(
                    format!("{} calls were left out, after those failures", plan.len() - self.calls.len()).into()
                );
            }
            let mut under_way = None;
            let outcome = Crew::with(self.ranks(), same_command()?, |crew| {
                let path = self.join(crew, Library::Warpring)?;
                self.path = text(&path["wait"]).zip(text(&path["reason"]));
                self.tuning = path["tuning"].as_array().into_iter().flatten().filter_map(text).collect();
                for &(case, bytes) in &plan[self.calls.len()..] {
                    progress.set_position(self.calls.len() as u64);
                    let us = time(crew, case, bytes).inspect_err(|_| under_way = Some((case, bytes)))?;
                    self.calls.push(CheckedCall { case, bytes, us: Ok(us), nccl_us: None });
                }
                Ok(())
            });
            if let Err(error) = outcome {
                let Some((case, bytes)) = under_way else { return Err(error) };
                self.calls.push(CheckedCall { case, bytes, us: Err(error.to_string()), nccl_us: None });
            }
        }
        Ok(())
    }

    /// It stops at the first failure.
    fn time_nccl(&mut self) -> Outcome {
        let progress = ProgressBar::new(self.calls.len() as u64).with_finish(indicatif::ProgressFinish::AndClear);
        Crew::with(self.ranks(), self.nccl_command()?, |crew| {
            self.join(crew, Library::Nccl)?;
            for call in progress.wrap_iter(self.calls.iter_mut()).filter(|call| nccl::offers(call.case)) {
                let in_call = |error| format!("{} {}: {error}", call.case.name(), show_size(call.bytes));
                call.nccl_us = Some(time(crew, call.case, call.bytes).map_err(in_call)?);
            }
            Ok(())
        })
    }

    fn nccl_command(&self) -> Outcome<Command> {
        let mut command = same_command()?;
        command.envs(nccl::settings(self.shares_a_gpu(), |name| std::env::var_os(name).is_some()));
        Ok(command)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_gpu_is_in_one_group_of_two_to_eight() {
        assert_eq!((deal(0), deal(1), deal(8).len()), (vec![vec![]], vec![vec![0, 0]], 1));
        for gpus in 2..=33 {
            assert_eq!(deal(gpus).concat(), (0..gpus).collect::<Vec<_>>());
            assert!(deal(gpus).iter().all(|group| (2..=8).contains(&group.len())), "{gpus} GPUs");
        }
    }
}
