//! The owner of all that one rank has of a group.

use std::sync::Arc;
use std::time::Duration;

use super::control::{Member, Mesh, Step};
use super::engine::{CpuEngine, KernelEngine};
use super::handle::GroupHandle;
use super::p2p::tagged::{Matcher, Message};
use super::p2p::{Channels, PairRings};
use super::plan::{
    Collective, Entry, Experts, Plan, Span, Task, Topic, Topology, select, select_batch, select_experts,
};
#[cfg(feature = "cli")]
use super::{engine::Timing, plan::TUNED_KINDS, plan::TUNED_LENGTHS};
use crate::stream::{Capture, FailureHold, Release, sealed};
use crate::{Error, Gpu, MemoryPool, RawStream, Result, Wait, wait};

/// What kind of group to make. A shrink or a split keeps it.
#[derive(Clone, Copy)]
pub struct Options {
    /// `None` for the CPU.
    pub gpu: Option<Gpu>,
    /// A call that fails on the GPU holds its stream.
    pub holds: bool,
    /// It may be asked for a pair's channel. All ranks must agree.
    pub has_channels: bool,
}

impl Options {
    pub fn on(gpu: Option<Gpu>) -> Result<Self> {
        Ok(Self { gpu, holds: gpu.is_some() && Release::by_default()?.is_some(), has_channels: true })
    }
}

enum Engine {
    Cpu(CpuEngine),
    Kernel(Box<KernelEngine>),
}

/// On the CPU every `stream` is ignored. Dropping it leaves the group, and fails the work that is still queued.
pub struct Communicator {
    matcher: Arc<Matcher>,
    engine: Engine,
    pub(super) channels: Channels,
    mesh: Mesh,
    topology: Topology,
    options: Options,
    /// The collectives that have run on the CPU, or been launched on the GPU.
    calls: u64,
    step: Step,
}

impl Communicator {
    /// Waits until all ranks have joined.
    pub fn join(member: Member, options: Options, timeout: Duration) -> Result<Self> {
        Self::on(Mesh::connect(member, timeout)?, options, timeout)
    }

    /// Another group of `mesh`'s ranks, whose name has `suffix`. Every rank calls it, while other threads may run
    /// collectives on that mesh.
    pub fn beside(mesh: &Mesh, suffix: &str, options: Options, timeout: Duration) -> Result<Self> {
        Self::on(mesh.duplicate(suffix, timeout)?, options, timeout)
    }

    pub(crate) fn on(mesh: Mesh, options: Options, timeout: Duration) -> Result<Self> {
        mesh.set_up(|| mesh.share_logs(timeout))?;
        let (engine, topology, ranks) = mesh.set_up(|| match options.gpu {
            None => Ok((Engine::Cpu(CpuEngine::new(&mesh, timeout)?), Topology::of_cpus(mesh.member().size), vec![])),
            Some(gpu) => KernelEngine::new(&mesh, gpu, timeout)
                .map(|(engine, topology, ranks)| (Engine::Kernel(engine.into()), topology, ranks)),
        })?;
        let channels = Channels::new(PairRings::new(&mesh, &topology, options.gpu, ranks), timeout);
        let (matcher, (calls, step)) = (Matcher::new(mesh.clone(), timeout).into(), Default::default());
        let mut made = Self { matcher, engine, channels, mesh: mesh.clone(), topology, options, calls, step };
        mesh.set_up(|| {
            options.holds.then(|| made.hold_on_failure()).transpose()?;
            options.has_channels.then(|| made.rings().prepare(timeout)).transpose()?;
            // So no rank's set-up can stall behind a first wait in the same process, and the group's name is free again.
            mesh.meet(Topic::Join, (), timeout)
        })?;
        Ok(made)
    }

    /// A group of the same ranks on a GPU. It counts as a collective.
    pub fn for_streams(&mut self, gpu: Gpu, timeout: Duration) -> Result<Self> {
        if self.options.gpu.is_some() {
            return Err(Error::invalid("this group is on a GPU already"));
        }
        let options = Options::on(Some(gpu))?;
        // SAFETY: it has no spans.
        unsafe { self.submit(&[Task::Collective(Collective::BARRIER)], &RawStream::DEFAULT, timeout) }?;
        Self::beside(&self.mesh, "", options, timeout)
    }

    /// A group of the ranks that give this `color`. Every rank calls it, and waits on the CPU.
    pub fn split(&mut self, color: Option<u32>, key: i64, timeout: Duration) -> Result<Option<Self>> {
        self.check_collectives()?;
        self.mesh.split(color, key, timeout)?.map(|mesh| Self::on(mesh, self.options, timeout)).transpose()
    }

    /// Ends this group, and makes one of its survivors.
    pub fn shrink(&mut self, stalled: &[usize], timeout: Duration) -> Result<Self> {
        self.mesh.end_for_shrink(stalled)?;
        self.abort();
        let completed = match &mut self.engine {
            Engine::Cpu(_) => self.calls,
            Engine::Kernel(engine) => engine.count_completed()?,
        };
        Self::of_survivors(&self.mesh, stalled, completed, self.options, timeout)
    }

    /// The same for a mesh whose own group may have gone, after `completed` collectives.
    pub fn of_survivors(
        mesh: &Mesh,
        stalled: &[usize],
        completed: u64,
        options: Options,
        timeout: Duration,
    ) -> Result<Self> {
        mesh.end_for_shrink(stalled)?;
        mesh.shrink(stalled, completed, timeout, |mesh| Self::on(mesh, options, timeout))
    }

    /// Leaves as a failure.
    pub fn abort(&mut self) {
        // First, so that a rank that finds a ring abandoned also finds the cause.
        self.mesh.give_up();
        self.matcher.abort();
        self.channels.abort();
    }

    /// Runs the tasks, or none of them if one has a bad argument. On a GPU, those of one kind are one launch, so every
    /// rank must submit the same batch. `timeout` bounds each wait for another rank.
    ///
    /// # Safety
    /// The tasks must be independent, and the spans memory of the group's kind. On a GPU they must stay valid until the work has run, graph
    /// replays included.
    #[inline]
    pub unsafe fn submit(&mut self, tasks: &[Task], stream: &RawStream, timeout: Duration) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.submit_on(tasks, stream, Capture::Allowed, timeout) }
    }

    /// # Safety
    /// As for `submit`.
    #[inline]
    pub(super) unsafe fn submit_on(
        &mut self,
        tasks: &[Task],
        stream: &dyn sealed::Stream,
        capture: Capture,
        timeout: Duration,
    ) -> Result<()> {
        self.check_collectives()?;
        let rank = self.member().rank;
        // SAFETY: the caller's promise.
        unsafe {
            match tasks {
                [task] => self.run(&select(&self.topology, rank, task)?, &[], stream, capture, timeout),
                _ => select_batch(&self.topology, rank, tasks)?
                    .iter()
                    .try_for_each(|(plan, list)| self.run(plan, list, stream, capture, timeout)),
            }
        }
    }

    /// A routing, a dispatch or a combine. A routing with a dispatch counts as one collective or as two.
    ///
    /// # Safety
    /// As for `submit`.
    pub unsafe fn switch(&mut self, call: &Experts, stream: &RawStream, timeout: Duration) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.switch_on(call, stream, Capture::Allowed, timeout) }
    }

    /// # Safety
    /// As for `submit`.
    pub(super) unsafe fn switch_on(
        &mut self,
        call: &Experts,
        stream: &dyn sealed::Stream,
        capture: Capture,
        timeout: Duration,
    ) -> Result<()> {
        self.check_collectives()?;
        let plans = select_experts(&self.topology, self.member().rank, call)?;
        // SAFETY: the caller's promise.
        plans.iter().try_for_each(|plan| unsafe { self.run(plan, &[], stream, capture, timeout) })
    }

    /// # Safety
    /// As for `submit`.
    #[inline]
    unsafe fn run(
        &mut self,
        plan: &Plan,
        list: &[Entry],
        stream: &dyn sealed::Stream,
        capture: Capture,
        timeout: Duration,
    ) -> Result<()> {
        let (number, log) = (self.calls + 1, self.mesh.log());
        match &mut self.engine {
            Engine::Cpu(engine) => {
                log.begin_collective(number, plan.call, plan.bytes);
                // SAFETY: the caller's promise.
                unsafe { engine.run(plan, timeout) }?;
                log.finish_collective(number);
            }
            Engine::Kernel(engine) => {
                // SAFETY: the caller's promise.
                if !unsafe { engine.run((plan, list, number), stream, capture, timeout) }? {
                    return Ok(());
                }
                log.begin_collective(number, plan.call, plan.bytes);
                Step::note(&self.mesh, number);
            }
        }
        self.calls = number;
        Ok(())
    }

    /// Ends a call that another library has carried between machines. It fails in `stream`'s order unless the two words
    /// at `verdict` are zero by then. The first says that a rank had failed, and the second that the ranks' calls
    /// differed.
    ///
    /// # Safety
    /// As for `submit`.
    pub unsafe fn accept_verdict(&mut self, verdict: Span, stream: &RawStream) -> Result<()> {
        match &mut self.engine {
            _ if verdict.len != 16 || !verdict.address.is_multiple_of(8) => {
                Err(Error::invalid("a verdict is two words"))
            }
            // SAFETY: the caller's promise.
            Engine::Kernel(engine) => unsafe { engine.enqueue_verdict(stream, verdict.address) }.map(drop),
            // SAFETY: the caller's promise.
            Engine::Cpu(_) => self.mesh.accept_verdict(unsafe { *(verdict.address as *const [u64; 2]) }),
        }
    }

    /// Every rank calls it, and waits on the CPU. Where it can change nothing, it says so.
    pub fn register(&mut self, pool: &MemoryPool, timeout: Duration) -> Result<()> {
        self.check_collectives()?;
        let registered = match (&mut self.engine, self.options.gpu) {
            (_, Some(gpu)) if pool.gpu() != Some(gpu) => {
                return Err(Error::invalid(format!("register: this rank is on {gpu:?}, and this is a {pool:?}")));
            }
            (Engine::Cpu(_), _) => Err("only a group on a GPU can work in the ranks' own buffers"),
            (Engine::Kernel(_), _) if !self.topology.can_use_pools() => Err(self.topology.reason),
            (Engine::Kernel(engine), _) => engine.register(pool, timeout)?,
        };
        self.topology.has_pools |= registered.is_ok();
        let name = &self.member().name;
        _ = registered.inspect_err(|why| {
            tracing::warn!("group `{name}` goes on copying the pool's arrays through its own buffers: {why}");
        });
        Ok(())
    }

    /// On a GPU, waits a while until every rank has come to the next collective if `is_before` it, and else until
    /// every rank has launched the last.
    pub fn keep_step(&mut self, is_before: bool) -> Result<()> {
        self.options.gpu.map_or(Ok(()), |_| self.step.keep(&self.mesh, self.calls, is_before))
    }

    /// The most blocks that this rank's collectives have on the GPU at once, from now on. `None` lifts the limit.
    pub fn set_max_blocks(&mut self, blocks: Option<u32>) -> Result<()> {
        match (&mut self.engine, blocks) {
            (_, Some(0)) => Err(Error::invalid("max_blocks must be at least 1")),
            (Engine::Kernel(engine), _) => {
                engine.set_max_blocks(blocks.unwrap_or(u32::MAX));
                Ok(())
            }
            (Engine::Cpu(_), _) => Err(Error::invalid("only a group on a GPU has blocks to limit")),
        }
    }

    /// From now on a call never waits on the CPU for an earlier one. With `orders_replays`, its graphs may be launched
    /// with no regard to its other work, if every call's stream is short-lived.
    pub(crate) fn queue_freely(&mut self, orders_replays: bool) {
        if let Engine::Kernel(engine) = &mut self.engine {
            (engine.pacer, engine.order.orders_replays) = (None, orders_replays);
        }
    }

    pub(crate) fn is_captured(&self) -> bool {
        self.kernels().is_some_and(KernelEngine::is_captured)
    }

    /// All that its speed depends on, but for the GPUs themselves.
    pub(crate) fn describe_topology(&self) -> String {
        format!("{:?}", Topology { choices: Default::default(), ..self.topology })
    }

    /// What was timed as it joined, and how long that took.
    #[cfg(feature = "cli")]
    pub(crate) fn tuning(&self) -> Option<&(Vec<Timing>, Duration)> {
        self.kernels().map(|engine| &engine.tuning).filter(|(timings, _)| !timings.is_empty())
    }

    /// Makes each call go the first of those ways that is a candidate for it. Every rank calls it. Says whether any is.
    #[cfg(feature = "cli")]
    pub fn force_ways(&mut self, names: &str) -> bool {
        let named = |kind, len| {
            let ways = self.topology.candidates(kind, len);
            names.split(',').find_map(|name| ways.iter().copied().find(|way| way.to_string() == name))
        };
        self.topology.choices = TUNED_KINDS.map(|kind| TUNED_LENGTHS.map(|len| named(kind, len)));
        self.topology.choices.as_flattened().iter().any(Option::is_some)
    }

    pub fn hold_on_failure(&mut self) -> Result<()> {
        let Engine::Kernel(engine) = &mut self.engine else {
            return Err(Error::invalid("only a group on a GPU has a stream to hold"));
        };
        engine.hold_on_failure()?;
        self.options.holds = true;
        self.channels.hold_on_failure()
    }

    #[inline]
    fn check_collectives(&self) -> Result<()> {
        self.kernels().map_or_else(|| self.mesh.check(), KernelEngine::check)
    }

    /// The first failure so far. It does not wait for the GPU.
    pub fn check(&self) -> Result<()> {
        // All are asked, since that lets their streams go.
        self.check_collectives().and(self.channels.check()).and(self.matcher.check_gpus())
    }

    /// Waits for the work that is queued on a GPU, and reports its first failure. The CPU queues none.
    pub fn synchronize(&mut self) -> Result<()> {
        let Engine::Kernel(engine) = &self.engine else { return Ok(()) };
        // One part's work can be behind another's hold, so a wait for any must look at all.
        let is_over = || {
            Ok(matches!(self.check(), Err(Error::Forked))
                || engine.order.is_done()? && self.channels.have_received()? && self.matcher.is_done()?)
        };
        let has_others =
            engine.holding.is_some() && self.channels.are_in_use() || !self.matcher.is_done().unwrap_or(true);
        let outwaited = if has_others { wait::for_gpu(is_over) } else { Ok(()) };
        let waited = outwaited.and(engine.synchronize()).and(self.channels.synchronize());
        self.check().and(waited).map(|()| self.mesh.log().note_finished(self.calls))
    }

    /// Tagged messages do not go through the engine, so they may be posted from any thread.
    pub fn matcher(&self) -> Result<&Arc<Matcher>> {
        self.mesh.check().map(|()| &self.matcher)
    }

    /// Sends and receives that move together, apart from the collectives. It waits until the peers have made theirs.
    ///
    /// # Safety
    /// As for `submit`.
    pub unsafe fn send_recv(&self, messages: &[Message], stream: &RawStream, timeout: Duration) -> Result<()> {
        self.check_collectives()?;
        // SAFETY: the caller's promise.
        unsafe { self.matcher.run_batch(messages, self.gpu().map(|gpu| (gpu, stream)), timeout) }
    }

    pub fn channels(&mut self) -> &mut Channels {
        &mut self.channels
    }

    pub fn rings(&self) -> &Arc<PairRings> {
        self.channels.rings()
    }

    pub fn handle(&self) -> GroupHandle {
        GroupHandle::new(self.mesh.roster(), self.rings(), &self.matcher)
    }

    #[inline]
    pub fn mesh(&self) -> &Mesh {
        &self.mesh
    }

    #[inline]
    pub fn member(&self) -> &Member {
        self.mesh.member()
    }

    #[inline]
    pub fn gpu(&self) -> Option<Gpu> {
        self.options.gpu
    }

    /// Of its collectives.
    pub fn hold(&self) -> Option<Arc<FailureHold>> {
        self.kernels()?.holding.as_deref().cloned()
    }

    /// On a GPU, how collectives wait, and why.
    pub fn wait_mode(&self) -> Option<(Wait, &'static str)> {
        self.gpu().map(|_| (if self.topology.parks { Wait::Park } else { Wait::Spin }, self.topology.reason))
    }

    #[inline]
    pub(super) fn kernels(&self) -> Option<&KernelEngine> {
        if let Engine::Kernel(engine) = &self.engine { Some(engine) } else { None }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // Before this rank leaves, and whoever else still has it.
        self.matcher.end();
    }
}
