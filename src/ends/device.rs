//! What stream and kernel ends share: the ring as a GPU sees it, failures, and a drop that never
//! waits for a peer.

use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytemuck::Zeroable;

use super::end_core::EndCore;
use super::explain::Awaited;
use crate::cuda::reclaim::{self, Activity, Until};
use crate::cuda::{Event, Grid, Scratch, StreamHandle, argument};
use crate::layout::{self, Driver, End, EndState, Failure, Geometry, KERNEL_LAYOUT_VERSION, Status};
use crate::memory::{GpuView, Region, RingMemory};
use crate::os::lock;
use crate::protocol::{Stop, force_wake};
use crate::{Error, Gpu, Header, Result, RingConfig};

pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

const STALL_HINT: &str = ". If the peer is waiting for a later call of this process, that call may be stuck behind this wait: \
    the first launch of any kernel and cudaFree always are, and so is work on a stream that shares a hardware queue";

/// An end on its way from the CPU to a GPU.
pub(crate) struct Handover {
    pub core: EndCore,
    pub cursor: u64,
    pub messages: u64,
}

/// Everything that queued work may still touch.
struct Resources {
    _companion: Option<Box<dyn Send + Sync>>,
    _state: Scratch,
    mapped: Arc<Mapped>,
}

/// What keeps the GPU's addresses of the slots valid.
pub(crate) struct Mapped {
    _body: Option<GpuView>,
    _memory: Arc<RingMemory>,
    _page: GpuView,
}

pub(crate) struct DeviceEnd {
    pub gpu: Gpu,
    pub config: RingConfig,
    /// A failure on the host that cut a message short.
    broken: Option<Error>,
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
        let (config, resources) = Self::map(&core, gpu, &EndState { cursor, messages, ..EndState::zeroed() })
            // The end is lost, and its peer must not take that for an orderly close.
            .inspect_err(|_| core.give_up())?;
        let activity = reclaim::track(Activity { gpu, stream: None, untracked: driver == Driver::Kernel });
        core.declare(driver, &gpu.identity());
        if driver == Driver::Kernel {
            core.page().quiet.store(1, Relaxed);
        }
        let (core, activity) = (ManuallyDrop::new(core), ManuallyDrop::new(activity));
        Ok(Self { gpu, config, broken: None, core, activity, resources: ManuallyDrop::new(resources) })
    }

    fn map(core: &EndCore, gpu: Gpu, start: &EndState) -> Result<(RingConfig, Resources)> {
        let memory = core.attachment.memory.clone();
        let bytes = size_of::<EndState>() + memory.info.slots() * 8;
        let state = Scratch::new(gpu, bytes, bytemuck::bytes_of(start))?;
        let view =
            |region| GpuView::new(memory.info.name(), &region, gpu, memory.info.geometry.proof_offset(core.end()));
        let page = view(Region::Host(memory.mapping.clone()))?;
        let body = memory.allocation().cloned().map(Region::Gpu).map(view).transpose()?;
        let body_address = body.as_ref().map_or(page.address() + Geometry::PAGE_BYTES as u64, GpuView::address);
        let config = config_for(&memory, core.end(), page.address(), body_address, state.address);
        let mapped = Arc::new(Mapped { _body: body, _memory: memory, _page: page });
        Ok((config, Resources { _companion: None, _state: state, mapped }))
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

    /// Keeps `companion` until the end's queued work is done.
    pub fn keep(&mut self, companion: impl Send + Sync + 'static) {
        self.resources._companion = Some(Box::new(companion));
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

    pub fn slot_address(&self, position: u64) -> u64 {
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
        self.broken.clone().or_else(|| Some(self.explain(&self.core.page().failure()?))).map_or(Ok(()), Err)
    }

    #[cold]
    pub fn break_with(&mut self, error: &Error) {
        self.core.give_up();
        self.broken = Some(error.clone());
    }

    pub fn first_failed_message(&self) -> Option<u64> {
        self.core.refuse_forked().ok()?;
        self.core.page().failure().map(|failure| failure.message).filter(|&message| message != layout::UNKNOWN)
    }

    #[cold]
    fn explain(&self, failure: &Failure) -> Error {
        let ring = self.core.memory().info.name.clone();
        let stop = match Status::from_code(failure.status) {
            Status::Closed | Status::Aborted => Stop::Closed,
            Status::PeerDied => Stop::PeerDied,
            Status::TimedOut => Stop::TimedOut,
            Status::Corrupt => Stop::Corrupt("a slot that does not belong to its message"),
            Status::Mismatch => match (Header::from_label(&failure.expected), Header::from_label(&failure.found)) {
                (Ok(expected), Ok(found)) => {
                    return Error::Mismatch { ring, expected: expected.into(), found: found.into() };
                }
                (Err(what), _) | (_, Err(what)) => Stop::Corrupt(what),
            },
        };
        let awaited = match self.core.end() {
            End::PRODUCER => Awaited::Room { number: failure.message, blocked_at: failure.position },
            _ => Awaited::Message { number: failure.message },
        };
        let mut error = self.core.explain(stop, Duration::from_nanos(failure.timeout_ns), awaited);
        if let Error::TimedOut { detail, .. } = &mut error {
            detail.push_str(STALL_HINT);
        }
        error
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
        core.attachment.free_name();
        if std::thread::panicking() {
            core.give_up();
        }
        core.page().abort.store(1, Relaxed);
        force_wake(core.memory(), core.end());
        let (is_idle, last_stream) = {
            let mut activity = lock(&activity);
            // Taken, since another thread may still look at this record after the stream has gone.
            (activity.is_idle(), activity.stream.take().filter(|_| !activity.untracked))
        };
        drop(activity);
        if is_idle {
            return drop((core, resources));
        }
        let passed = last_stream.and_then(|stream| leave_in_order(self.gpu, &self.config, &core, stream).ok());
        // A producer's close must follow its last stamp, however long the rest is put off.
        let (producer, mut consumer) = if core.end().is_producer() { (Some(core), None) } else { (None, Some(core)) };
        // A kernel that receives in a loop stops only once its producer does.
        consumer.take_if(|_| passed.is_none());
        reclaim::retire(self.gpu, passed.map_or(Until::GpuIdle, Until::Passed), move || drop((producer, resources)));
    }
}

/// Tells the peer after the work that is queued on `stream`, and gives an event that follows it.
fn leave_in_order(gpu: Gpu, config: &RingConfig, core: &EndCore, stream: StreamHandle) -> Result<Event> {
    let _entered = gpu.enter()?;
    if stream.is_capturing()? {
        return Err(Error::invalid("the stream is being captured"));
    }
    if core.end().is_producer() {
        let arguments = [argument(config), argument(&layout::STATE_CLOSED)];
        // SAFETY: those are its parameters, and the end's resources are kept until the event has passed.
        unsafe { gpu.kernels()?.leave.launch(stream, Grid::ONE_THREAD, &arguments) }?;
    } else {
        // A broadcast seat must gate while queued receives read. The resources outlive this, so it
        // frees no GPU memory.
        stream.drop_in_order(core.attachment.clone())?;
    }
    let event = Event::new(gpu)?;
    event.record(stream).map(|()| event)
}
