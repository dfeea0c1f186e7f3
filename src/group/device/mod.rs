//! Collectives between GPUs: one kernel sends, waits and reduces. cuda/kernels/collective/rounds.cuh has the
//! protocol.

mod arguments;
mod launch;
#[cfg(test)]
mod link_loads;
mod memory;
mod path;
mod registry;
mod route;
mod step;
mod topology;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use launch::Launcher;
use memory::GroupMemory;
#[cfg(feature = "internals")]
pub(crate) use path::FORCE_HOST_PATH;
use registry::Registry;
use step::Step;
use topology::{RankInfo, Topology};

use super::exchange::Collective;
use super::host::HostCollectives;
use super::member::ByPeer;
use super::mesh::Mesh;
use super::rms_norm::RmsNorm;
use super::roster::Roster;
use crate::cuda::reclaim::{self, Activity, Until};
use crate::cuda::{Event, StreamHandle};
use crate::os::fork::ParentOnly;
use crate::os::lock;
use crate::stream::{Capture, Holding, Order, Pacer, ParkSite, ParkWatch, ParkWords, Release, sealed};
use crate::{Channel, Error, Gpu, MemoryPool, Result, RingSpec, Wait};

const CHANNEL_SLOTS: usize = 512;
const CHANNEL_SLOT_BYTES: usize = 16 << 10;

/// Dropping it fails the collectives that are still waiting, and leaves the group behind the rest.
pub(crate) struct DeviceCollectives {
    pub mesh: Mesh,
    pub order: Order,
    launcher: Launcher,
    pacer: Pacer,
    pub holding: Option<Holding>,
    pub step: Step,
    /// A failure on the host that cut a collective short.
    broken: Option<Error>,
    activity: Arc<Mutex<Activity>>,
    /// `None` once it is being dropped.
    resources: ParentOnly<Option<Resources>>,
}

/// Everything that queued work may still need.
struct Resources {
    _park_watch: Option<ParkWatch>,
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

impl DeviceCollectives {
    /// A collective on `host`. The caller ends the join with `Mesh::finish_set_up`.
    pub fn join(host: &mut HostCollectives, gpu: Gpu, timeout: Duration) -> Result<Self> {
        // The stream kernels too: loading them for a first message would stall behind a pending collective.
        let (kernels, _) = (gpu.group_kernels()?, gpu.kernels()?);
        let own = RankInfo { identity: gpu.identity(), multiprocessors: gpu.multiprocessors()?.into() };
        let ranks = host.all_gather(own, timeout)?;
        let mesh = host.mesh.duplicate("", timeout)?;
        mesh.set_up(|| {
            let (topology, inboxes) = path::share_inboxes(&mesh, gpu, &ranks, timeout)?;
            topology.room.inspect(|&room| gpu.limit_room(room as u32));
            let (order, memory) = (Order::new(gpu)?, GroupMemory::new(&mesh, gpu, &topology, inboxes)?);
            let mut launcher = Launcher::new(mesh.member(), topology, kernels, &memory);
            launcher.set_timeout(timeout);
            let sites = mesh.member().peers().map(|peer| PeerPark { roster: mesh.roster().clone(), peer });
            let _park_watch = topology.parks.then(|| ParkWatch::start(sites)).transpose()?;
            let resources = ParentOnly::new(Some(Resources {
                _park_watch,
                memory,
                registry: Registry::default(),
                mesh: mesh.clone(),
            }));
            let activity = reclaim::track(Activity { gpu, stream: None, untracked: false });
            Ok(Self {
                mesh: mesh.clone(),
                order,
                launcher,
                pacer: Pacer::new(gpu)?,
                holding: None,
                step: Step::default(),
                broken: None,
                activity,
                resources,
            })
        })
    }

    /// A step of the set-up, for a group that has `send` and `recv`.
    pub fn make_channels(&self, timeout: Duration) -> Result<ByPeer<Channel>> {
        let spec = RingSpec::new().slots(CHANNEL_SLOTS).slot_bytes(CHANNEL_SLOT_BYTES);
        let Topology { through_host, handles, .. } = self.launcher.topology;
        let mut spec = if through_host { spec } else { spec.gpu(self.order.gpu.ordinal()) };
        spec.handles = handles;
        self.mesh.make_channels(spec, timeout)
    }

    /// A collective that waits on the CPU.
    pub fn register(&mut self, pool: &MemoryPool, timeout: Duration) -> Result<()> {
        self.check()?;
        let (gpu, mesh) = (self.order.gpu, &self.mesh);
        if pool.gpu() != Some(gpu) {
            return Err(Error::invalid(format!("register: this rank is on {gpu:?}, and this is a {pool:?}")));
        }
        let registry = &mut self.resources.as_mut().expect("only `drop` takes them").registry;
        let added = match self.launcher.topology.why_not_direct() {
            Some(why) => Err(why),
            None => mesh.set_up(|| registry.add(mesh, gpu, pool, timeout))?,
        };
        added.unwrap_or_else(|why| mesh.warn_of_staging(why));
        Ok(())
    }

    pub fn hold_on_failure(&mut self) -> Result<()> {
        self.check()?;
        if self.holding.is_none() {
            let words = (self.order.gpu, self.launcher.hold_address());
            self.holding = Some(self.mesh.start_holding(Some(words), Release::of_process())?);
        }
        Ok(())
    }

    pub fn wait_mode(&self) -> (Wait, &'static str) {
        let topology = &self.launcher.topology;
        (if topology.parks { Wait::Park } else { Wait::Spin }, topology.reason)
    }

    pub fn set_timeout(&mut self, timeout: Duration) {
        self.launcher.set_timeout(timeout);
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
        if lock(&self.activity).untracked {
            self.order.gpu.synchronize()?;
        }
        let (begun, has_failed) = self.resources.as_ref().expect("only `drop` takes them").memory.progress()?;
        Ok(begun.saturating_sub((has_failed || self.broken.is_some()).into()))
    }

    /// # Safety
    /// The spans must be valid on this rank's GPU until the work has run, graph replays included.
    pub unsafe fn enqueue(
        &mut self,
        stream: &dyn sealed::Stream,
        capture: Capture,
        collective: &Collective,
    ) -> Result<()> {
        self.check()?;
        let (member, topology) = (self.mesh.member(), &self.launcher.topology);
        let plan = collective.plan(member.rank, member.size, topology.two_shot_from())?;
        if let (Some(resources), [input], [output]) = (&*self.resources, collective.inputs, collective.outputs)
            && topology.may_be_direct(collective, input.len)
            && let Some(direct) = resources.registry.describe(member, *input, *output)
        {
            // SAFETY: the caller's promise, and the context is current.
            return self
                .in_turn(stream, capture, |launcher, stream| unsafe { launcher.launch_direct(stream, direct, &plan) });
        }
        // SAFETY: the caller's promise, and the context is current.
        self.in_turn(stream, capture, |launcher, stream| unsafe {
            match launcher.topology.relay(collective, &plan.0, launcher.relay_scratch) {
                Some(relay) => launcher.launch_in_bulk(stream, relay.steps()),
                None => launcher.launch(stream, &plan),
            }
        })
    }

    /// # Safety
    /// As for `enqueue`.
    pub unsafe fn enqueue_rms_norm(
        &mut self,
        stream: &dyn sealed::Stream,
        capture: Capture,
        norm: &RmsNorm,
    ) -> Result<()> {
        self.check()?;
        let member = self.mesh.member();
        let sum = norm.plan(member.rank, member.size, self.launcher.topology.two_shot_from())?;
        // SAFETY: the caller's promise, and the context is current.
        self.in_turn(stream, capture, |launcher, stream| unsafe { launcher.launch_norm(stream, norm, &sum) })
    }

    /// Fails the group, in `stream`'s order, unless the two words at `verdict` are zero by then.
    ///
    /// # Safety
    /// As for `enqueue`.
    pub unsafe fn enqueue_verdict(&mut self, stream: &dyn sealed::Stream, verdict: u64) -> Result<()> {
        self.check()?;
        // SAFETY: the caller's promise, and the context is current.
        self.in_turn(stream, Capture::Allowed, |launcher, stream| unsafe { launcher.launch_verdict(stream, verdict) })
    }

    /// Calls `launch` behind the group's earlier calls, with the GPU's context current.
    #[inline]
    fn in_turn(
        &mut self,
        stream: &dyn sealed::Stream,
        capture: Capture,
        launch: impl FnOnce(&Launcher, StreamHandle) -> Result<()>,
    ) -> Result<()> {
        let _entered = self.order.gpu.enter()?;
        let admitted = self.pacer.admit(stream, self.holding.as_deref(), |event| {
            self.mesh.check()?;
            let turn = self.order.take_turn(stream, capture)?;
            let _busy = turn.note(&self.activity);
            event.record(turn.stream)
        });
        admitted.or_else(|error| self.check().and(Err(error)))?;
        let turn = self.order.take_turn(stream, capture)?;
        let busy = turn.note(&self.activity);
        if let Some(holding) = &self.holding {
            self.launcher.set_hold_mark(holding.mark(turn.stream, turn.is_capturing));
        }
        self.launcher.begin_call();
        let queued = launch(&self.launcher, turn.stream);
        drop(busy);
        if !turn.is_capturing {
            self.step.note_launch(&self.mesh);
        }
        if let (Err(error), false) = (&queued, turn.is_capturing) {
            // Part of it may be queued, so nothing can follow.
            self.broken = Some(error.clone());
            self.mesh.give_up();
        }
        queued
    }

    /// Tells the peers after the work that is queued on `stream`, and gives an event that follows it.
    fn leave_in_order(&self, stream: StreamHandle) -> Result<Event> {
        let _entered = self.order.gpu.enter()?;
        if stream.is_capturing()? {
            return Err(Error::invalid("the stream is being captured"));
        }
        self.launcher.leave(stream)?;
        let event = Event::new(self.order.gpu)?;
        event.record(stream).map(|()| event)
    }
}

impl Drop for DeviceCollectives {
    fn drop(&mut self) {
        if self.resources.is_inherited() {
            return;
        }
        if std::thread::panicking() {
            self.mesh.give_up();
        }
        self.holding.take().inspect(|holding| holding.note_last_work(&self.activity));
        self.mesh.roster().abort_kernels();
        let (is_idle, last_stream) = {
            let mut activity = lock(&self.activity);
            let found = (activity.is_idle(), activity.stream.take().filter(|_| !activity.untracked));
            // Nothing of this group waits any more, so it must not hold up frees, its own among them.
            activity.untracked = false;
            found
        };
        let resources = self.resources.take();
        if !is_idle {
            let passed = last_stream.and_then(|stream| self.leave_in_order(stream).ok());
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
        ParkWords { park: &words.park, overdue: &words.overdue, doorbell: &words.doorbell }
    }

    fn is_over(&self) -> bool {
        let page = self.roster.own_page();
        page.abort.load(Relaxed) | page.has_left.load(Relaxed) != 0 || self.roster.departure(self.peer).is_some()
    }
}
