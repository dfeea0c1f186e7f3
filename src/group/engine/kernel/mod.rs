//! Collectives between GPUs: one kernel sends, waits and reduces. cuda/kernels/collective/rounds.cuh has the
//! protocol.

mod arguments;
mod chain;
mod copies;
mod launch;
mod memory;
mod path;
mod registry;
mod tuner;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use chain::ChainBreaker;
use copies::Copier;
use launch::Launcher;
use memory::GroupMemory;
use registry::Registry;
pub(crate) use tuner::Timing;
use tuner::Tuner;

use crate::cuda::reclaim::{self, Activity, Until};
use crate::cuda::{Event, StreamHandle};
use crate::group::control::{Mesh, Roster};
use crate::group::plan::{Entry, Path, Plan, RankInfo, Topic, Topology};
use crate::layout::RUNG;
use crate::os::fork::{self, ParentOnly};
use crate::os::lock;
use crate::stream::{Capture, Holding, Order, Pacer, ParkSite, ParkWatch, ParkWords, Quota, Release, sealed};
use crate::{Error, Gpu, MemoryPool, Result};

/// Dropping it fails the collectives that are still waiting, and leaves the group behind the rest.
pub(crate) struct KernelEngine {
    mesh: Mesh,
    pub order: Order,
    launcher: Launcher,
    pub pacer: Option<Pacer>,
    chain_breaker: Option<ChainBreaker>,
    pub holding: Option<Holding>,
    #[cfg_attr(not(feature = "cli"), expect(dead_code))]
    pub tuning: (Vec<Timing>, Duration),
    /// A failure on the host that cut a collective short.
    broken: Option<Error>,
    activity: Arc<Mutex<Activity>>,
    /// `None` once it is being dropped.
    resources: ParentOnly<Option<Resources>>,
}

/// Everything that queued work may still need.
struct Resources {
    _park_watch: Option<ParkWatch>,
    _quota: Arc<Quota>,
    memory: GroupMemory,
    registry: Registry,
    /// It keeps the connections, whose hang-up would tell the peers that this rank has died.
    mesh: Mesh,
}

impl Drop for Resources {
    fn drop(&mut self) {
        self.mesh.leave();
    }
}

impl KernelEngine {
    /// A step of the join, in which the ranks find their topology. It gives what each has said of its GPU too.
    pub fn new(mesh: &Mesh, gpu: Gpu, timeout: Duration) -> Result<(Self, Topology, Vec<RankInfo>)> {
        let (kernels, _entered) = (gpu.kernels()?, gpu.enter()?);
        let own = RankInfo {
            identity: gpu.identity(),
            number: fork::random() as u32,
            multiprocessors: gpu.multiprocessors()? as u16,
            occupancy: Launcher::occupancy(&kernels.group)? as u8,
            has_watchdog: gpu.has_watchdog().into(),
            path: Path::of_process()? as u64,
        };
        let ranks = mesh.meet(Topic::Join, own, timeout)?;
        let (mut topology, inboxes) = path::share_inboxes(mesh, gpu, &ranks, timeout)?;
        let landings = path::share_landings(mesh, gpu, &ranks, &mut topology, timeout)?;
        let activity = reclaim::track(Activity { gpu, last: None, untracked: false });
        let members = if topology.is_on_one_gpu { topology.size } else { 0 };
        let open_quota = || Quota::new(gpu, ranks[0].number.into(), members, &activity);
        let (order, memory) = (Order::new(gpu)?, GroupMemory::new(mesh, gpu, &topology, inboxes, landings)?);
        let mut launcher = Launcher::new(mesh.member(), topology, &kernels.group, &memory, open_quota()?);
        launcher.copier =
            topology.can_copy.then(|| Copier::new(gpu, mesh.member().rank, &topology, &memory)).transpose()?;
        let (started, spent) = (Instant::now(), Duration::ZERO);
        let timings =
            Tuner { mesh, gpu, launcher: &mut launcher, activity: &activity, timeout, started, spent }.run(&ranks)?;
        topology.choices = tuner::choices_of(&timings);
        // The blocks that tuning has held go with the first.
        let quota = open_quota()?;
        (launcher.topology, launcher.quota) = (topology, quota.clone());
        let sites = mesh.member().peers().map(|peer| PeerPark { roster: mesh.roster().clone(), peer });
        let (_park_watch, pacer) = (topology.parks.then(|| ParkWatch::start(sites)).transpose()?, Pacer::new(gpu)?);
        let resources =
            Resources { _park_watch, _quota: quota, memory, registry: Registry::default(), mesh: mesh.clone() };
        let engine = Self {
            mesh: mesh.clone(),
            order,
            launcher,
            pacer: Some(pacer),
            chain_breaker: topology.forks_graphs.then(|| ChainBreaker::new(gpu)).transpose()?,
            holding: None,
            tuning: (timings, started.elapsed()),
            broken: None,
            activity,
            resources: ParentOnly::new(Some(resources)),
        };
        Ok((engine, topology, ranks))
    }

    /// Every rank calls it. The inner error is the same in all, and says why the pools cannot be used.
    pub fn register(&mut self, pool: &MemoryPool, timeout: Duration) -> Result<Result<(), &'static str>> {
        let registry = &mut self.resources.as_mut().expect("only `drop` takes them").registry;
        self.mesh.set_up(|| registry.add(&self.mesh, self.order.gpu, pool, timeout))
    }

    pub fn set_max_blocks(&mut self, blocks: u32) {
        self.launcher.most_blocks = blocks;
    }

    /// Whether a graph has some of its calls.
    pub fn is_captured(&self) -> bool {
        lock(&self.activity).untracked
    }

    pub fn hold_on_failure(&mut self) -> Result<()> {
        self.check()?;
        if self.holding.is_none() {
            let words = (self.order.gpu, self.launcher.hold_address());
            self.holding = Some(self.mesh.start_holding(Some(words), Release::of_process())?);
        }
        Ok(())
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        let error = match (self.mesh.check(), &self.broken) {
            (Ok(()), None) => return Ok(()),
            (Err(Error::Forked), _) => return Err(Error::Forked),
            (_, Some(error)) => error.clone(),
            (Err(error), None) => error,
        };
        self.holding.as_deref().inspect(|hold| hold.note_error());
        Err(error)
    }

    pub fn synchronize(&self) -> Result<()> {
        if !self.resources.is_inherited() {
            self.order.synchronize(self.holding.as_deref())?;
        }
        self.check()
    }

    /// How many collectives ran to their end, once this rank has given up. It lets the stream go, and waits for it.
    pub fn count_completed(&mut self) -> Result<u64> {
        self.holding = None;
        self.order.synchronize(None)?;
        if self.is_captured() {
            self.order.gpu.synchronize()?;
        }
        let (begun, has_failed) = self.resources.as_ref().expect("only `drop` takes them").memory.progress()?;
        Ok(begun.saturating_sub((has_failed || self.broken.is_some()).into()))
    }

    /// Says whether it was launched, and not captured.
    ///
    /// # Safety
    /// The plan's spans must be valid on this rank's GPU until the work has run, graph replays included.
    #[inline]
    pub unsafe fn run(
        &mut self,
        (plan, list, number): (&Plan, &[Entry], u64),
        stream: &dyn sealed::Stream,
        capture: Capture,
        timeout: Duration,
    ) -> Result<bool> {
        self.launcher.set_timeout(timeout);
        self.launcher.set_list(list);
        self.launcher.set_logged(plan, number);
        // SAFETY: the caller's promise, and the context is current.
        self.in_turn(stream, capture, |launcher, registry, stream| unsafe { launcher.launch(stream, plan, registry) })
    }

    /// Fails the group, in `stream`'s order, unless the two words at `verdict` are zero by then.
    ///
    /// # Safety
    /// As for `enqueue`.
    pub unsafe fn enqueue_verdict(&mut self, stream: &dyn sealed::Stream, verdict: u64) -> Result<bool> {
        self.check()?;
        // SAFETY: the caller's promise, and the context is current.
        self.in_turn(stream, Capture::Allowed, |launcher, _, stream| unsafe {
            launcher.launch_verdict(stream, verdict)
        })
    }

    /// Calls `launch` behind the group's earlier calls, with the GPU's context current.
    #[inline]
    fn in_turn(
        &mut self,
        stream: &dyn sealed::Stream,
        capture: Capture,
        launch: impl FnOnce(&Launcher, &Registry, StreamHandle) -> Result<()>,
    ) -> Result<bool> {
        let _entered = self.order.gpu.enter()?;
        let mark = |event: &Event| {
            self.mesh.check()?;
            let turn = self.order.take_turn(stream, capture)?;
            let _busy = turn.note(&self.activity);
            event.record(turn.stream).and(turn.finish())
        };
        let admitted = self.pacer.as_mut().map_or(Ok(()), |pacer| pacer.admit(stream, self.holding.as_deref(), mark));
        admitted.or_else(|error| self.check().and(Err(error)))?;
        let turn = self.order.take_turn(stream, capture)?;
        let busy = turn.note(&self.activity);
        if let Some(holding) = &self.holding {
            self.launcher.set_hold_mark(holding.mark_for(&turn));
        }
        self.launcher.begin_call(&turn);
        let registry = &self.resources.as_ref().expect("only `drop` takes them").registry;
        let launch = || launch(&self.launcher, registry, turn.stream);
        let queued = match &mut self.chain_breaker {
            Some(breaker) if turn.is_capturing => breaker.around(turn.stream, launch),
            _ => launch(),
        };
        let queued =
            queued.and(turn.finish()).and(if turn.is_capturing { self.order.end_captured(&turn) } else { Ok(()) });
        drop(busy);
        if let (Err(error), false) = (&queued, turn.is_capturing) {
            // Part of it may be queued, so nothing can follow.
            self.broken = Some(error.clone());
            self.mesh.give_up();
        }
        queued.map(|()| !turn.is_capturing)
    }
}

impl Drop for KernelEngine {
    fn drop(&mut self) {
        if self.resources.is_inherited() {
            return;
        }
        if std::thread::panicking() {
            self.mesh.give_up();
        }
        self.holding.take().inspect(|holding| holding.note_last_work(&self.activity));
        self.mesh.roster().abort_kernels();
        let (is_idle, last_work) = {
            let mut activity = lock(&self.activity);
            let found = (activity.is_idle(), activity.last.take().filter(|_| !activity.untracked));
            // Nothing of this group waits any more, so it must not hold up frees, its own among them.
            activity.untracked = false;
            found
        };
        let resources = self.resources.take();
        if !is_idle {
            let passed =
                last_work.and_then(|work| work.end_with(self.order.gpu, |stream| self.launcher.leave(stream)).ok());
            reclaim::retire(self.order.gpu, passed.map_or(Until::AllWork, Until::Passed), resources);
        }
    }
}

/// Where a rank's stream parks until one peer has stamped.
struct PeerPark {
    roster: Arc<Roster>,
    peer: usize,
}

impl ParkSite for PeerPark {
    fn words(&self) -> ParkWords<'_> {
        let words = &self.roster.own_page().peers[self.peer];
        ParkWords { park: &words.park, overdue: &words.overdue, doorbell: &words.doorbell, rung: RUNG }
    }

    fn is_over(&self) -> bool {
        let page = self.roster.own_page();
        page.abort.load(Relaxed) | page.has_left.load(Relaxed) != 0 || self.roster.departure(self.peer).is_some()
    }
}
