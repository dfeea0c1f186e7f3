//! What stream and kernel ends share: the ring as a GPU sees it, failures, and a drop that never
//! waits for a peer.

use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytemuck::Zeroable;

use super::explain::Awaited;
use super::owner::Owner;
use super::reach::reach;
use crate::cuda::reclaim::{self, Activity, Until};
use crate::cuda::{Allocation, Event, Grid, Pinned, Scratch, StreamHandle, argument};
use crate::layout::{self, Driver, End, EndState, Failure, Geometry, LAYOUT_VERSION, Status};
use crate::memory::RingMemory;
use crate::os::lock;
use crate::protocol::{Stop, rouse};
use crate::{Error, Gpu, Header, Result, RingConfig};

pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

const STALL_HINT: &str = ". If the peer is waiting for a later call of this process, that call may be stuck behind this wait: \
    the first launch of any kernel and cudaFree always are, and so is work on a stream that shares a hardware queue";

/// An end on its way from the CPU to a GPU.
pub(crate) struct Handover {
    pub owner: Owner,
    pub cursor: u64,
    pub messages: u64,
}

/// Everything that queued work may still touch.
struct Resources {
    _companion: Option<Box<dyn Send + Sync>>,
    _state: Scratch,
    #[cfg_attr(not(feature = "bindings"), expect(dead_code))]
    mapped: Arc<Mapped>,
}

/// What keeps the GPU's addresses of the slots valid.
pub(crate) struct Mapped {
    _reach: Option<Arc<Allocation>>,
    _memory: Arc<RingMemory>,
    _pinned: Pinned,
}

pub(crate) struct DeviceEnd {
    pub gpu: Gpu,
    pub config: RingConfig,
    /// A failure on the host that cut a message short.
    broken: Option<Error>,
    owner: ManuallyDrop<Owner>,
    activity: ManuallyDrop<Arc<Mutex<Activity>>>,
    resources: ManuallyDrop<Resources>,
}

pub(crate) fn config_for(memory: &RingMemory, end: End, page: u64, body: u64, state: u64) -> RingConfig {
    let geometry = &memory.info.geometry;
    RingConfig {
        layout_version: LAYOUT_VERSION,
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
        let Handover { owner, cursor, messages } = handover;
        let (config, resources) = Self::map(&owner, gpu, &EndState { cursor, messages, ..EndState::zeroed() })
            // The end is lost, and its peer must not take that for an orderly close.
            .inspect_err(|_| owner.give_up())?;
        let activity = reclaim::track(Activity { gpu, stream: None, untracked: driver == Driver::Kernel });
        owner.declare(driver, &gpu.identity());
        if driver == Driver::Kernel {
            owner.page().quiet.store(1, Relaxed);
        }
        let (owner, activity) = (ManuallyDrop::new(owner), ManuallyDrop::new(activity));
        Ok(Self { gpu, config, broken: None, owner, activity, resources: ManuallyDrop::new(resources) })
    }

    fn map(owner: &Owner, gpu: Gpu, start: &EndState) -> Result<(RingConfig, Resources)> {
        let memory = owner.attachment.memory.clone();
        let bytes = size_of::<EndState>() + memory.info.slots() * 8;
        let state = Scratch::new(gpu, bytes, bytemuck::bytes_of(start))?;
        let pinned = Pinned::new(gpu, memory.mapping.clone())?;
        let allocation = memory.allocation();
        let reach = allocation.map(|allocation| reach(&memory, owner.end(), allocation, gpu)).transpose()?;
        let body = reach.as_ref().map_or(pinned.address + Geometry::PAGE_BYTES as u64, |reach| reach.address);
        let config = config_for(&memory, owner.end(), pinned.address, body, state.address);
        let mapped = Arc::new(Mapped { _reach: reach, _memory: memory, _pinned: pinned });
        Ok((config, Resources { _companion: None, _state: state, mapped }))
    }

    #[inline]
    pub fn owner(&self) -> &Owner {
        &self.owner
    }

    #[inline]
    pub fn activity(&self) -> &Mutex<Activity> {
        &self.activity
    }

    #[cfg(feature = "bindings")]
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
        let (memory, end) = (self.owner.memory(), self.owner.end());
        let has_one_peer = !(end.is_producer() && memory.info.is_broadcast());
        let quiet =
            has_one_peer && !self.owner.attachment.is_inherited() && memory.page(end.peer()).quiet.load(Relaxed) != 0;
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
        self.owner.refuse_forked()?;
        self.broken.clone().or_else(|| Some(self.explain(&self.owner.page().failure()?))).map_or(Ok(()), Err)
    }

    #[cold]
    pub fn break_with(&mut self, error: &Error) {
        self.owner.give_up();
        self.broken = Some(error.clone());
    }

    pub fn first_failed_message(&self) -> Option<u64> {
        self.owner.refuse_forked().ok()?;
        self.owner.page().failure().map(|failure| failure.message).filter(|&message| message != layout::UNKNOWN)
    }

    #[cold]
    fn explain(&self, failure: &Failure) -> Error {
        let ring = self.owner.memory().info.name.clone();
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
        let awaited = match self.owner.end() {
            End::PRODUCER => Awaited::Room { number: failure.message, blocked_at: failure.position },
            _ => Awaited::Message { number: failure.message },
        };
        let mut error = self.owner.explain(stop, Duration::from_nanos(failure.timeout_ns), awaited);
        if let Error::TimedOut { detail, .. } = &mut error {
            detail.push_str(STALL_HINT);
        }
        error
    }
}

impl Drop for DeviceEnd {
    fn drop(&mut self) {
        if self.owner.attachment.is_inherited() {
            return;
        }
        // SAFETY: each is taken once, and `self` is not used through them again.
        let (owner, activity, resources) = unsafe {
            (
                ManuallyDrop::take(&mut self.owner),
                ManuallyDrop::take(&mut self.activity),
                ManuallyDrop::take(&mut self.resources),
            )
        };
        owner.attachment.free_name();
        if std::thread::panicking() {
            owner.give_up();
        }
        owner.page().abort.store(1, Relaxed);
        rouse(owner.memory(), owner.end());
        let (is_idle, last_stream) = {
            let mut activity = lock(&activity);
            // Taken, since another thread may still look at this record after the stream has gone.
            (activity.is_idle(), activity.stream.take().filter(|_| !activity.untracked))
        };
        drop(activity);
        if is_idle {
            return drop((owner, resources));
        }
        let passed = last_stream.and_then(|stream| leave_in_order(self.gpu, &self.config, &owner, stream).ok());
        // A producer's close must follow its last stamp, however long the rest is put off.
        let (producer, mut consumer) =
            if owner.end().is_producer() { (Some(owner), None) } else { (None, Some(owner)) };
        // A kernel that receives in a loop stops only once its producer does.
        consumer.take_if(|_| passed.is_none());
        reclaim::retire(self.gpu, passed.map_or(Until::GpuIdle, Until::Passed), move || drop((producer, resources)));
    }
}

/// Tells the peer after the work that is queued on `stream`, and gives an event that follows it.
fn leave_in_order(gpu: Gpu, config: &RingConfig, owner: &Owner, stream: StreamHandle) -> Result<Event> {
    let _entered = gpu.enter()?;
    if stream.is_capturing()? {
        return Err(Error::invalid("the stream is being captured"));
    }
    if owner.end().is_producer() {
        let arguments = [argument(config), argument(&layout::STATE_CLOSED)];
        // SAFETY: those are its parameters, and the end's resources are kept until the event has passed.
        unsafe { gpu.kernels()?.leave.launch(stream, Grid::ONE_THREAD, &arguments) }?;
    } else {
        // A broadcast seat must gate while queued receives read. The resources outlive this, so it
        // frees no GPU memory.
        stream.drop_in_order(owner.attachment.clone())?;
    }
    let event = Event::new(gpu)?;
    event.record(stream).map(|()| event)
}
