//! Times the ways of each collective on the user's own links, as the first group on them joins.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::launch::Launcher;
use super::registry::Registry;
use crate::cuda::reclaim::Activity;
use crate::cuda::{Event, OwnStream, Scratch};
use crate::group::control::Mesh;
use crate::group::plan::{
    Choices, Collective, Kind, Plan, RankInfo, Span, TUNED_KINDS, TUNED_LENGTHS, Task, Topic, Topology, Transport, Way,
    select_by,
};
use crate::os::fork::PerProcess;
use crate::os::lock;
use crate::stream::{Capture, Order};
use crate::{DType, Gpu, Op, RawStream, Result};

/// A way is timed over about this many µs of calls, within these counts.
const TIMED_US: f32 = 60.0;
const CALLS: (usize, usize) = (1, 8);
/// The ways within this much of the best are timed again, over so many more calls, unless one call takes so many µs.
const RUN_OFF: (f32, usize, f32) = (1.2, 2, 250.0);
/// One that is this much slower than the best is not tried at the next length, if the best is a way for larger calls.
const HOPELESS: f32 = 1.5;
/// The longest calls take most of the time, so from here a shape is dropped if it is this much slower than another.
const NARROWED: (usize, f32) = (2 << 20, 1.12);
/// A GPU that is busy with other work would take far longer, and give no true times. The rest then go the usual way.
const MOST_TIME: Duration = Duration::from_millis(400);
/// Another must be this much faster than the copy engines, which leave the SMs free.
const WORTH_THE_SMS: f32 = 1.05;
/// A smaller gain than this may be chance.
const NOISE: f32 = 1.02;
/// Through the host, eager calls hide about this much of a low-latency round's lead over a pipeline.
const HIDDEN_LEAD_US: f32 = 2.0;
/// Between GPUs that have links, no way beats a low-latency round up to here.
const SURELY_SMALL: usize = 64 << 10;
/// What a meeting takes at once, beside a rank's own time so far.
const TIMES_SAID: usize = 11;

/// What was timed for one kind of call and length.
#[derive(Debug, Clone)]
pub(crate) struct Timing {
    pub kind: Kind,
    pub len: usize,
    /// The slowest rank's µs.
    pub ways: Vec<(Way, f32)>,
    through_host: bool,
}

/// The GPUs in rank order, and what the ranks found of them.
type Machine = (Vec<[u8; 16]>, Topology);
type Tuned = Vec<(Machine, Vec<Timing>)>;

static TUNED: PerProcess<Mutex<Tuned>> = PerProcess::new();

impl Timing {
    pub fn best(&self) -> Option<(Way, f32)> {
        let cost = |&(way, us): &(Way, f32)| match way.transport {
            Transport::Copied => us / WORTH_THE_SMS,
            Transport::Pushed | Transport::Pulled if self.through_host => us + HIDDEN_LEAD_US,
            _ => us,
        };
        let least = self.ways.iter().map(cost).fold(f32::INFINITY, f32::min);
        // The candidates are listed by their latency.
        self.ways.iter().copied().find(|timed| cost(timed) <= least * NOISE)
    }
}

pub(super) fn choices_of(timings: &[Timing]) -> Choices {
    let best = |kind, len| Some(timings.iter().find(|it| (it.kind, it.len) == (kind, len))?.best()?.0);
    TUNED_KINDS.map(|kind| TUNED_LENGTHS.map(|len| best(kind, len)))
}

pub(super) struct Tuner<'a> {
    pub mesh: &'a Mesh,
    pub gpu: Gpu,
    pub launcher: &'a mut Launcher,
    pub activity: &'a Mutex<Activity>,
    pub timeout: Duration,
    pub started: Instant,
    /// By the slowest rank, so far.
    pub spent: Duration,
}

impl Tuner<'_> {
    /// Every rank calls it, and gets the same timings.
    pub fn run(&mut self, ranks: &[RankInfo]) -> Result<Vec<Timing>> {
        let (topology, name) = (self.launcher.topology, &self.mesh.member().name);
        if !topology.is_tuned() {
            return Ok(vec![]);
        }
        let machine = (Vec::from_iter(ranks.iter().map(|rank| rank.identity.gpu)), topology);
        let known = lock(TUNED.get()).iter().find(|(other, _)| *other == machine).map(|(_, timings)| timings.clone());
        let digest = known.as_ref().map_or(0, |timings| digest_of(timings));
        if let (true, Some(known)) =
            (self.mesh.meet(Topic::Join, digest, self.timeout)?.iter().all(|&it| it == digest), known)
        {
            return Ok(known);
        }
        let memory = Scratch::blank(self.gpu, 2 * TUNED_LENGTHS[TUNED_LENGTHS.len() - 1]);
        if self.mesh.meet(Topic::Join, u8::from(memory.is_ok()), self.timeout)?.contains(&0) {
            tracing::warn!("group `{name}` is not tuned, since some rank's GPU has no memory to spare for that");
            return Ok(vec![]);
        }
        let (memory, stream) = (memory?, OwnStream::new(self.gpu)?);
        self.launcher.set_timeout(self.timeout);
        let timed =
            TUNED_KINDS.iter().map(|&kind| self.time_kind(kind, memory.address, &stream)).collect::<Result<Vec<_>>>();
        // Its kernels may still wait, and they use the memory.
        if timed.is_err() {
            self.mesh.roster().abort_kernels();
        }
        let finished = stream.handle.synchronize();
        lock(self.activity).last = None;
        let timings = finished.and(timed)?.concat();
        timings.iter().for_each(|timing| tracing::debug!("group `{name}`: {timing}"));
        tracing::info!(
            "group `{name}` has timed its collectives in {:.0?}; `warpring verify` shows such times",
            self.spent
        );
        let tuned = &mut *lock(TUNED.get());
        tuned.retain(|(other, _)| *other != machine);
        tuned.push((machine, timings.clone()));
        Ok(timings)
    }

    fn time_kind(&mut self, kind: Kind, memory: u64, stream: &OwnStream) -> Result<Vec<Timing>> {
        let (topology, mut timings) = (self.launcher.topology, Vec::<Timing>::new());
        let mut hopeless = Vec::new();
        for len in TUNED_LENGTHS.into_iter().filter(|&len| topology.through_host || len > SURELY_SMALL) {
            if self.spent > MOST_TIME {
                break;
            }
            let is_of_use = |way: &Way| {
                !(hopeless.contains(way) || way.transport == Transport::Copied && topology.shares_copy_engines)
            };
            let tuned = Topology { choices: choices_of(&timings), ..topology };
            let plan_of = |way| self.plan(tuned, (kind, len), memory, way).transpose();
            let ways = topology.candidates(kind, len).into_iter().filter(is_of_use);
            let plans = ways.filter_map(plan_of).collect::<Result<Vec<_>>>()?;
            let last_us = timings.last().and_then(Timing::best).map_or(0.0, |(_, us)| us);
            let timing =
                Timing { kind, len, ways: self.race(plans, last_us, stream)?, through_host: topology.through_host };
            if let Some((best, least)) = timing.best() {
                let rank_of = |way: Way| (way.is_pipelined() || way.transport == Transport::Copied, way.shares_work);
                let is_hopeless = |(way, us): &&(Way, f32)| {
                    let is_kin = (way.transport, way.shares_work) == (best.transport, best.shares_work);
                    *us > HOPELESS * least && rank_of(*way) < rank_of(best)
                        || is_kin && len >= NARROWED.0 && *us > NARROWED.1 * least
                };
                hopeless.extend(timing.ways.iter().filter(is_hopeless).map(|(way, _)| *way));
            }
            timings.push(timing);
        }
        Ok(timings)
    }

    /// `None` if such a call cannot go that way.
    fn plan(
        &self,
        mut topology: Topology,
        (kind, len): (Kind, usize),
        memory: u64,
        way: Way,
    ) -> Result<Option<(Way, Plan)>> {
        topology.choose(kind, len, way);
        let part = len / topology.size / 256 * 256;
        let side = |address, is_part| [Span { address, len: if is_part { part } else { part * topology.size } }];
        let (inputs, outputs) =
            (&side(memory, kind == Kind::AllGather), &side(memory + len as u64, kind == Kind::ReduceScatter));
        let call = Collective { kind, dtype: DType::BF16, op: Op::Sum, root: 0, inputs, outputs };
        let plan = select_by(&topology, self.mesh.member().rank, &Task::Collective(call), way)?;
        // An all-to-all's plan has a way for each band of lengths.
        Ok((plan.way == way || kind == Kind::AllToAll).then_some((way, plan)))
    }

    /// Each way's µs. No call is quicker than `least_us`.
    fn race(&mut self, plans: Vec<(Way, Plan)>, least_us: f32, stream: &OwnStream) -> Result<Vec<(Way, f32)>> {
        let calls_for = |us: f32| ((TIMED_US / us) as usize).clamp(CALLS.0, CALLS.1);
        let all = Vec::from_iter(plans.iter().map(|(_, plan)| plan));
        let mut times = self.time(&all, calls_for(least_us), stream)?;
        let least = times.iter().copied().fold(f32::INFINITY, f32::min);
        let close = Vec::from_iter((0..all.len()).filter(|&at| times[at] <= RUN_OFF.0 * least));
        if close.len() > 1 && least < RUN_OFF.2 {
            let rivals = Vec::from_iter(close.iter().map(|&at| all[at]));
            let again = self.time(&rivals, RUN_OFF.1 * calls_for(least), stream)?;
            close.iter().zip(again).for_each(|(&at, us)| times[at] = times[at].min(us));
        }
        Ok(plans.iter().map(|&(way, _)| way).zip(times).collect())
    }

    /// The slowest rank's µs for a call by each plan.
    fn time(&mut self, plans: &[&Plan], calls: usize, own: &OwnStream) -> Result<Vec<f32>> {
        let (topology, rank, registry) = (self.launcher.topology, self.mesh.member().rank, Registry::default());
        let barrier =
            select_by(&topology, rank, &Task::Collective(Collective::BARRIER), Way::by(Transport::LowLatency, false))?;
        // SAFETY: it outlives the order, and `run` waits for its work.
        let (stream, mut order) = (unsafe { RawStream::new(own.handle.0.cast()) }, Order::new(self.gpu)?);
        let turn = order.take_turn(&stream, Capture::Allowed)?;
        // Made beforehand, so that the launches keep ahead of the GPU.
        let pair = |_| Ok([Event::timed(self.gpu)?, Event::timed(self.gpu)?]);
        let (marks, _busy) = (plans.iter().map(pair).collect::<Result<Vec<_>>>()?, turn.note(self.activity));
        self.launcher.begin_trial(&turn);
        let pause = (calls > 1).then(|| turn.stream.pause()).transpose()?;
        for (&plan, [before, after]) in plans.iter().zip(&marks) {
            // SAFETY: the plans' spans lie in memory that `run` keeps until the stream is done.
            let launch = |plan| unsafe { self.launcher.launch(turn.stream, plan, &registry) };
            // The first plan would otherwise be timed with cold slots, and with nothing queued behind it.
            let warm_ups = if std::ptr::eq(plan, plans[0]) && calls > 2 { 2 } else { 0 };
            (0..warm_ups).try_for_each(|_| launch(plan))?;
            launch(&barrier)?;
            before.record(turn.stream)?;
            (0..calls).try_for_each(|_| launch(plan))?;
            after.record(turn.stream)?;
        }
        drop(pause);
        turn.stream.synchronize()?;
        self.mesh.check()?;
        let mut slowest = vec![];
        for marks in marks.chunks(TIMES_SAID) {
            let mut own = [self.started.elapsed().as_secs_f32(); TIMES_SAID + 1];
            for (us, [before, after]) in own.iter_mut().zip(marks) {
                *us = after.since(before)?.as_secs_f32() * 1e6 / calls as f32;
            }
            let all = self.mesh.meet(Topic::Join, own, self.timeout)?;
            let most_at = |at: usize| all.iter().map(|times| times[at]).fold(0.0, f32::max);
            slowest.extend((0..marks.len()).map(most_at));
            self.spent = Duration::try_from_secs_f32(most_at(TIMES_SAID)).unwrap_or(Duration::MAX);
        }
        Ok(slowest)
    }
}

/// The same in ranks that have tuned together. Never zero.
fn digest_of(timings: &[Timing]) -> u64 {
    let times = timings.iter().flat_map(|timing| &timing.ways).map(|(_, us)| u64::from(us.to_bits()));
    times.fold(0, |digest: u64, time| digest.rotate_left(7) ^ time) | 1
}

impl std::fmt::Display for Timing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Some((best, least)) = self.best() else {
            return write!(f, "{} of {} KiB: not timed", self.kind.name(), self.len >> 10);
        };
        write!(f, "{} of {} KiB goes {best} in {least:.1} µs", self.kind.name(), self.len >> 10)?;
        self.ways.iter().filter(|(way, _)| *way != best).try_for_each(|(way, us)| write!(f, ", {way} {us:.1}"))
    }
}
