//! What stream and kernel ends share: the ring as a GPU sees it, failures, and a drop that never
//! waits for a peer.

use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytemuck::Zeroable;

use super::explain::Awaited;
use super::owner::Owner;
use crate::cuda::reclaim::{self, Activity};
use crate::cuda::topology::{self, Route};
use crate::cuda::{Allocation, Grid, Pinned, Scratch, argument};
use crate::layout::{self, Driver, End, EndState, Failure, Geometry, LAYOUT_VERSION, Status};
use crate::memory::RingMemory;
use crate::os::{fork, lock};
use crate::protocol::{Stop, rouse};
use crate::{Error, Gpu, Header, Result, RingConfig};

pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// Takes the two-GPU path on one card.
pub(crate) static FORCE_PEER_PATH: AtomicBool = AtomicBool::new(false);

/// An end on its way from the CPU to a GPU.
pub(crate) struct Handover {
    pub owner: Owner,
    pub cursor: u64,
    pub messages: u64,
}

/// Everything that queued work may still touch.
struct Resources {
    _companion: Option<Box<dyn Send + Sync>>,
    _reach: Option<Arc<Allocation>>,
    _memory: Arc<RingMemory>,
    _state: Scratch,
    _pinned: Pinned,
}

pub(super) struct DeviceEnd {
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
        Ok((config, Resources { _companion: None, _reach: reach, _memory: memory, _state: state, _pinned: pinned }))
    }

    #[inline]
    pub fn owner(&self) -> &Owner {
        &self.owner
    }

    #[inline]
    pub fn activity(&self) -> &Mutex<Activity> {
        &self.activity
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
            detail.push_str(". The first launch of any kernel, and cudaFree, stall behind a pending wait: if one of ");
            detail.push_str("them comes before the call that the peer is waiting for, move it ahead of the wait");
        }
        error
    }
}

/// The ring's memory as `gpu` addresses it.
fn reach(memory: &RingMemory, end: End, allocation: &Arc<Allocation>, gpu: Gpu) -> Result<Arc<Allocation>> {
    let (name, owner) = (memory.info.name(), allocation.gpu);
    if topology::route(name, &gpu.uuid(), &owner.uuid(), || gpu.can_access(&owner))? == Route::SameGpu
        && !FORCE_PEER_PATH.load(Relaxed)
    {
        return Ok(allocation.clone());
    }
    let reach = allocation.reach_from(gpu)?;
    // Some platforms report peer access and then drop the stores, so pass a number there and back.
    let offset = memory.info.geometry.proof_offset(end) as u64;
    let (secret, mut answer) = (fork::process_token() >> 1, 0u64);
    let local = Scratch::new(gpu, 8, bytemuck::bytes_of(&secret))?;
    let (near, far) = (reach.address + offset, allocation.address + offset);
    for (runner, to, from) in [(gpu, near, local.address), (owner, far, far), (gpu, local.address, near)] {
        let _entered = runner.enter_aside()?;
        // SAFETY: each address is a word that `runner` has mapped, and the kernel is done before they go.
        unsafe {
            runner.kernels()?.relay.launch(
                runner.utility(),
                Grid::ONE_THREAD,
                &[argument(&to), argument(&from), argument(&1u64)],
            )
        }?;
        runner.utility().synchronize()?;
    }
    // SAFETY: the scratch memory is one word.
    unsafe { gpu.read(local.address, bytemuck::bytes_of_mut(&mut answer)) }?;
    if answer != secret + 3 {
        return Err(topology::no_link(
            name,
            &gpu.uuid(),
            &owner.uuid(),
            "reports peer access, but its stores do not arrive",
        ));
    }
    Ok(reach)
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
            let activity = lock(&activity);
            (activity.is_idle(), activity.stream.filter(|_| !activity.untracked))
        };
        drop(activity);
        if is_idle {
            drop(owner);
            drop(resources);
        } else if owner.end().is_producer() {
            // The close must follow the last stamp, however long the rest is put off.
            if let (Some(stream), Ok(kernels), Ok(_entered)) = (last_stream, self.gpu.kernels(), self.gpu.enter())
                && matches!(stream.is_capturing(), Ok(false))
            {
                // SAFETY: the resources are kept until it has run.
                _ = unsafe {
                    kernels.leave.launch(
                        stream,
                        Grid::ONE_THREAD,
                        &[argument(&self.config), argument(&layout::STATE_CLOSED)],
                    )
                };
            }
            reclaim::retire(self.gpu, None, move || drop((owner, resources)));
        } else {
            reclaim::retire(self.gpu, None, move || drop(resources));
        }
    }
}
