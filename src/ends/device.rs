//! What stream and kernel ends share: the ring as a GPU sees it, failures, and a drop that never
//! waits for a peer.

use std::mem::{ManuallyDrop, offset_of};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use bytemuck::Zeroable;

use super::end_core::EndCore;
use super::failure::failure_of;
use super::lease::Reading;
use crate::cuda::reclaim::{self, Activity, Until};
use crate::cuda::{Grid, Scratch, StreamHandle, argument};
use crate::layout::{self, Driver, End, EndPage, EndState, Geometry, KERNEL_LAYOUT_VERSION};
use crate::memory::{GpuView, MappingGuard, RingMemory};
use crate::os::fork::ParentOnly;
use crate::os::lock;
use crate::stream::{Holding, Owner, Quota, Release, Turn};
use crate::{Error, Gpu, Result, RingConfig};

pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// An end on its way from the CPU to a GPU.
pub(crate) struct Handover {
    pub core: EndCore,
    pub cursor: u64,
    pub messages: u64,
}

/// Everything that queued work may still touch.
struct Resources {
    _companion: Option<Box<dyn Send + Sync>>,
    _quota: Option<Arc<Quota>>,
    mapped: Arc<Mapped>,
}

/// What keeps the GPU's addresses in a config valid.
pub(crate) struct Mapped {
    _state: Scratch,
    _body: Option<GpuView>,
    _guest_row: Option<GpuView>,
    _memory: Arc<RingMemory>,
    _page: GpuView,
}

/// The same for kernels that may be launched at any time. The memory goes only behind those that have been.
struct Kept(Gpu, Option<Arc<Mapped>>);

impl Drop for Kept {
    fn drop(&mut self) {
        reclaim::retire(self.0, Until::AllWork, self.1.take());
    }
}

pub(crate) struct DeviceEnd {
    pub gpu: Gpu,
    pub config: RingConfig,
    /// A failure on the host that cut a message short.
    broken: Option<Error>,
    pub holding: Option<Holding>,
    kept: OnceLock<MappingGuard>,
    core: ManuallyDrop<EndCore>,
    activity: ManuallyDrop<Arc<Mutex<Activity>>>,
    resources: ManuallyDrop<Resources>,
}

pub(crate) fn config_for(memory: &RingMemory, end: End, page: u64, body: u64, state: u64) -> RingConfig {
    let geometry = &memory.info.geometry;
    RingConfig {
        layout_version: KERNEL_LAYOUT_VERSION,
        capacity: geometry.capacity as u32,
        slot_bytes: geometry.slot_bytes as u64,
        slot_stride: geometry.slot_stride as u64,
        sequence: body + geometry.cell_offset(0) as u64,
        gating: body + geometry.gating_offset(0, 0) as u64,
        data: body + geometry.slot_offset(0) as u64,
        state,
        page,
        timeout_ns: DEFAULT_TIMEOUT.as_nanos() as u64,
        end: end.0,
        flags: if geometry.broadcast { layout::BROADCAST } else { 0 },
    }
}

impl DeviceEnd {
    pub fn new(handover: Handover, gpu: Gpu, driver: Driver) -> Result<Self> {
        let Handover { core, cursor, messages } = handover;
        let announces = driver == Driver::Stream && core.end().is_producer();
        let (config, resources) = if announces { gpu.failures() } else { Ok(0) }
            .and_then(|failures_seen| {
                Self::map(&core, gpu, &EndState { cursor, messages, failures_seen, ..EndState::zeroed() })
            })
            // The end is lost, and its peer must not take that for an orderly close.
            .inspect_err(|_| core.give_up())?;
        let activity = reclaim::track(Activity { gpu, last: None, untracked: false });
        let (core, activity, resources) =
            (ManuallyDrop::new(core), ManuallyDrop::new(activity), ManuallyDrop::new(resources));
        let end = Self { gpu, config, broken: None, holding: None, kept: OnceLock::new(), core, activity, resources };
        if announces {
            end.core.announce(cursor);
        }
        end.declare(driver);
        Ok(end)
    }

    /// It has no work queued.
    pub fn declare(&self, driver: Driver) {
        *lock(&self.activity) = Activity { gpu: self.gpu, last: None, untracked: driver == Driver::Kernel };
        if driver == Driver::Kernel {
            self.core.stop_announcing();
        }
        self.core.declare(driver, &self.gpu.identity());
        if driver == Driver::Kernel {
            self.core.page().quiet.store(1, Relaxed);
        }
    }

    fn map(core: &EndCore, gpu: Gpu, start: &EndState) -> Result<(RingConfig, Resources)> {
        let memory = core.attachment.memory.clone();
        let bytes = size_of::<EndState>() + memory.info.slots() * 8;
        let state = Scratch::new(gpu, bytes, bytemuck::bytes_of(start))?;
        let (name, page) = (memory.info.name(), GpuView::of_host_memory(gpu, memory.mapping.clone())?);
        let body = memory.gpu_region().map(|region| region.view_from(name, gpu)).transpose()?;
        let body_address = body.as_ref().map_or(page.address + Geometry::PAGE_BYTES as u64, |body| body.address);
        let mut config = config_for(&memory, core.end(), page.address, body_address, state.address);
        let mut _guest_row = None;
        if let Some((region, row)) = memory.device.as_ref().and_then(|body| body.guest_row.get()) {
            config.gating = _guest_row.insert(region.view_from(name, gpu)?).address + *row as u64;
        }
        if !core.end().is_producer() && memory.info.gpu_uuid().is_some_and(|owner| owner != gpu.uuid()) {
            tracing::warn!(
                "ring `{name}` is not on its consumer's GPU, so that reads it over the link; a ring that the consumer \
                 creates, or a channel, is faster"
            );
        }
        let mapped = Arc::new(Mapped { _state: state, _body: body, _guest_row, _memory: memory, _page: page });
        Ok((config, Resources { _companion: None, _quota: None, mapped }))
    }

    #[inline]
    pub fn core(&self) -> &EndCore {
        &self.core
    }

    #[inline]
    pub fn activity(&self) -> &Mutex<Activity> {
        &self.activity
    }

    pub fn mapped(&self) -> Arc<Mapped> {
        self.resources.mapped.clone()
    }

    /// Keeps the addresses in its configs valid, even after the end has gone.
    pub fn kept(&self) -> MappingGuard {
        self.kept.get_or_init(|| Arc::new(ParentOnly::new(Kept(self.gpu, Some(self.mapped()))))).clone()
    }

    /// Keeps `companion` until the end's queued work is done.
    pub fn keep(&mut self, companion: impl Send + Sync + 'static) {
        self.resources._companion = Some(Box::new(companion));
    }

    /// For the library's kernels. It is kept until the end's queued work is done.
    pub fn open_quota(&mut self) -> Result<Arc<Quota>> {
        let memory = self.core.memory();
        let members = if memory.info.is_broadcast() { 0 } else { 2 };
        Ok(self.resources._quota.insert(Quota::new(self.gpu, memory.number.into(), members, &self.activity)?).clone())
    }

    pub fn set_timeout(&mut self, timeout: Duration) {
        self.config.timeout_ns = timeout.as_nanos().try_into().unwrap_or(u64::MAX);
    }

    /// The config for work that is queued now.
    #[inline]
    pub fn current_config(&self) -> RingConfig {
        let (memory, end) = (self.core.memory(), self.core.end());
        let has_one_peer = !(end.is_producer() && memory.info.is_broadcast());
        let quiet =
            has_one_peer && !self.core.attachment.is_inherited() && memory.page(end.peer()).quiet.load(Relaxed) != 0;
        RingConfig { flags: self.config.flags | if quiet { layout::PEER_QUIET } else { 0 }, ..self.config }
    }

    /// The same for a kernel of the library's.
    #[inline]
    pub fn launch_config(&self, turn: &Turn) -> RingConfig {
        let mut config = self.current_config();
        if let Some(holding) = &self.holding {
            let mark = holding.mark_for(turn);
            config.flags |=
                layout::HOLDS | if turn.is_capturing { layout::IN_GRAPH } else { mark << layout::MARK_SHIFT };
        }
        config
    }

    /// For an end on streams.
    pub fn hold_on_failure(&mut self) -> Result<()> {
        self.check()?;
        if self.holding.is_none() {
            let (memory, end) = (self.core.attachment.memory.clone(), self.core.end());
            let words = self.config.page + (RingMemory::page_offset(end) + offset_of!(EndPage, hold)) as u64;
            let owner = if end.is_producer() { Owner::Producer } else { Owner::Consumer(memory.id) };
            self.holding = Some(Holding::start((memory, end), Some((self.gpu, words)), Release::of_process(), owner)?);
        }
        Ok(())
    }

    /// For the program's own use.
    pub fn slot_address(&self, position: u64) -> u64 {
        self.core.memory().gpu_region().inspect(|region| region.expose());
        self.config.data + position % u64::from(self.config.capacity) * self.config.slot_stride
    }

    /// The cursor as the last finished kernel left it.
    pub fn read_state(&self) -> Result<EndState> {
        let mut state = EndState::zeroed();
        // SAFETY: the scratch memory starts with an `EndState`.
        unsafe { self.gpu.read(self.config.state, bytemuck::bytes_of_mut(&mut state)) }?;
        Ok(state)
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        self.core.refuse_forked()?;
        let Some(error) = self.broken.clone().or_else(|| failure_of(self.core.memory(), self.core.end())) else {
            return Ok(());
        };
        self.holding.as_deref().inspect(|hold| hold.note_error());
        Err(error)
    }

    #[cold]
    pub fn break_with(&mut self, error: &Error) {
        self.core.give_up();
        self.broken = Some(error.clone());
    }

    /// Fails the waits of its kernels, which then hold no stream.
    pub fn stop_waiting(&mut self) {
        self.holding = None;
        self.core.stop_kernels();
    }

    pub fn first_failed_message(&self) -> Option<u64> {
        self.core.refuse_forked().ok()?;
        self.core.page().failure().map(|failure| failure.message).filter(|&message| message != layout::UNKNOWN)
    }
}

impl Drop for DeviceEnd {
    fn drop(&mut self) {
        if self.core.attachment.is_inherited() {
            return;
        }
        // SAFETY: each is taken once, and `self` is not used through them again.
        let (core, activity, resources) = unsafe {
            (
                ManuallyDrop::take(&mut self.core),
                ManuallyDrop::take(&mut self.activity),
                ManuallyDrop::take(&mut self.resources),
            )
        };
        self.holding.as_deref().inspect(|hold| hold.note_last_work(&activity));
        // A producer's queued sends must still hear of a failure before them.
        let holding = self.holding.take().filter(|_| core.end().is_producer());
        core.readiness.get().inspect(|readiness| readiness.raise());
        core.attachment.free_name();
        if std::thread::panicking() {
            core.give_up();
        }
        core.stop_kernels();
        let (is_idle, last_work) = {
            let mut activity = lock(&activity);
            // Taken, since another thread may still look at this record after the stream has gone.
            (activity.is_idle(), activity.last.take().filter(|_| !activity.untracked))
        };
        drop(activity);
        if is_idle {
            return drop((core, resources));
        }
        let passed = last_work.and_then(|work| {
            work.end_with(self.gpu, |stream| leave_in_order(self.gpu, &self.config, &core, stream)).ok()
        });
        // A producer's close must follow its last stamp, however long the rest is put off.
        let (producer, mut consumer) = if core.end().is_producer() { (Some(core), None) } else { (None, Some(core)) };
        // A kernel that receives in a loop stops only once its producer does.
        consumer.take_if(|_| passed.is_none());
        reclaim::retire(self.gpu, passed.map_or(Until::AllWork, Until::Passed), (producer, holding, resources));
    }
}

/// Tells the peer after the work that is queued on `stream`.
fn leave_in_order(gpu: Gpu, config: &RingConfig, core: &EndCore, stream: StreamHandle) -> Result<()> {
    if core.end().is_producer() {
        let arguments = [argument(config), argument(&layout::STATE_CLOSED)];
        // SAFETY: those are its parameters, and the end's resources are kept until the event has passed.
        unsafe { gpu.kernels()?.leave.launch(stream, Grid::ONE_THREAD, &arguments) }
    } else {
        // A broadcast seat must gate, and a loan must last, while queued receives read. The resources outlive this, so
        // it frees no GPU memory.
        stream.drop_in_order(Reading::begin(&core.attachment, 1))
    }
}
