//! A region in GPU memory.
//!
//! A context costs hundreds of megabytes on its GPU. So a peer's region is mapped only once a GPU of this process
//! needs it, and in that GPU's context. The GPU that holds the memory need not even be visible.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use bytemuck::Zeroable;

use super::{GpuView, RegionOffer, proof};
use crate::cuda::topology::{NoLink, Unreachable};
use crate::cuda::{Allocation, call, is_refusal};
use crate::layout::{IN_IPC, IN_VMM, Origin};
use crate::os::lock;
use crate::{Error, Gpu, Handles, Result};

/// Takes the two-GPU path on one card.
pub(crate) static FORCE_PEER_PATH: AtomicBool = AtomicBool::new(false);

/// The driver allocates multiples of it.
pub(crate) const GRANULE: usize = 2 << 20;

/// The least size from `bytes` up with which a region fills whole `step`s. It keeps their last page for itself.
pub(crate) fn size_filling(step: usize, bytes: usize) -> usize {
    const LAST_PAGE: usize = 4096;
    (bytes + LAST_PAGE).next_multiple_of(step) - LAST_PAGE
}

pub(crate) struct GpuRegion {
    /// The UUID of the GPU that holds it.
    pub owner: [u8; 16],
    /// The words of the proof follow these.
    bytes: usize,
    state: Mutex<State>,
    /// What the CPU copies through.
    cpu_view: OnceLock<GpuView>,
}

enum State {
    Offered(RegionOffer),
    Mapped(Arc<Allocation>),
}

impl GpuRegion {
    /// Zeroed memory. Unless `handles` says otherwise it is shared by VMM, wherever the GPU has that.
    pub fn create(gpu: Gpu, handles: Option<Handles>, bytes: usize) -> Result<(Arc<Self>, RegionOffer)> {
        Self::create_on(gpu, gpu.ordinal(), handles, bytes)
    }

    /// By VMM it lies on the GPU with the ordinal `place`, which must have a proven link to `gpu`. That opens no context
    /// there.
    pub fn create_on(
        gpu: Gpu,
        place: usize,
        handles: Option<Handles>,
        bytes: usize,
    ) -> Result<(Arc<Self>, RegionOffer)> {
        let (mut origin, whole) = (Origin { place: IN_VMM, gpu: gpu.uuid(), ..Origin::zeroed() }, proof::with(bytes));
        let (allocation, file);
        if choose_handles(gpu, handles)? == Handles::Vmm {
            origin.gpu = if place == gpu.ordinal() { gpu.uuid() } else { Gpu::uuid_at(place)? };
            (allocation, file) = match Allocation::create_vmm(gpu, place, whole) {
                Err(_) if !gpu.has_vmm() => return Self::create_on(gpu, place, handles, bytes),
                created => created?,
            };
        } else {
            origin.place = IN_IPC;
            let explain = |error| match is_refusal(&error) {
                true => {
                    Error::no_gpu(format!("the driver will not share memory of {gpu:?} ({error}); use a host ring"))
                }
                false => error,
            };
            (allocation, origin.ipc_handle, file) = Allocation::create_ipc(gpu, whole).map_err(explain)?;
            if handles.is_none() {
                tracing::warn!("{gpu:?} has no VMM handles, so its memory is shared by legacy IPC");
            }
        }
        let _entered = gpu.enter_aside()?;
        // SAFETY: the allocation holds that many bytes. All are cleared, since peers can read them.
        unsafe { call!(cuMemsetD8Async(allocation.address, 0, whole, gpu.utility().0)) }?;
        // SAFETY: it was made with room for the proof.
        unsafe { proof::mark(gpu, allocation.address, bytes) }?;
        gpu.utility().synchronize()?;
        let cpu_view = GpuView::of_gpu_memory(gpu, allocation.clone()).into();
        let region = Self { owner: origin.gpu, bytes, state: Mutex::new(State::Mapped(allocation)), cpu_view };
        Ok((region.into(), RegionOffer { origin, file }))
    }

    /// It makes no CUDA call.
    pub fn offered(offer: RegionOffer, bytes: usize) -> Arc<Self> {
        Self { owner: offer.origin.gpu, bytes, state: Mutex::new(State::Offered(offer)), cpu_view: OnceLock::new() }
            .into()
    }

    /// `name` is for errors.
    pub fn view_from(&self, name: &str, gpu: Gpu) -> Result<GpuView> {
        self.try_view_from(gpu)?.map_err(|unreachable| unreachable.to_error(name, &gpu.uuid(), &self.owner))
    }

    /// The inner error is for a GPU that works, but has no way to this memory.
    pub fn try_view_from(&self, gpu: Gpu) -> Result<Result<GpuView, Unreachable>> {
        let (is_own, owner) = (gpu.uuid() == self.owner, Gpu::ordinal_of(&self.owner)?);
        if !is_own && owner.is_some_and(|owner| !gpu.can_access_ordinal(owner)) {
            return Ok(Err(NoLink::NoPeerAccess.into()));
        }
        let is_far = !is_own || FORCE_PEER_PATH.load(Relaxed);
        let allocation = match self.map_for(gpu, is_far) {
            Err(refusal) if is_refusal(&refusal) => {
                let why = if owner.is_some() { NoLink::Refused } else { NoLink::Hidden };
                return Ok(Err(Unreachable { why, refusal: Some(refusal) }));
            }
            mapped => mapped?,
        };
        // SAFETY: `gpu` has the whole region mapped there.
        if is_far && !unsafe { proof::stores_arrive(gpu, &allocation, self.bytes) }? {
            return Ok(Err(NoLink::StoresLost.into()));
        }
        self.cpu_view.get_or_init(|| GpuView::of_gpu_memory(gpu, allocation.clone()));
        Ok(Ok(GpuView::of_gpu_memory(gpu, allocation)))
    }

    /// The first view that this process has had, or else one from the nearest GPU.
    pub fn cpu_view(&self, name: &str) -> Result<&GpuView> {
        if self.cpu_view.get().is_none() {
            self.view_from(name, Gpu::nearest(&self.owner)?)?;
        }
        Ok(self.cpu_view.get().expect("every view leaves one"))
    }

    /// What to add to an address in `gpu`'s view, so that it faults if it writes there. Legacy IPC has no such place.
    pub fn read_only_shift(&self, gpu: Gpu) -> Result<Option<u64>> {
        let State::Mapped(allocation) = &*lock(&self.state) else { return Ok(None) };
        Ok(allocation.read_only_address(gpu)?.map(|address| address.wrapping_sub(allocation.address)))
    }

    /// Lets this process's other GPUs reach it too, since the program is about to have arrays in it.
    #[inline]
    pub fn expose(&self) {
        if let State::Mapped(allocation) = &*lock(&self.state) {
            allocation.expose();
        }
    }

    /// The driver does not promise that legacy IPC memory outlives its exporter.
    pub fn dies_with_us(&self) -> bool {
        matches!(&*lock(&self.state), State::Mapped(allocation) if allocation.dies_with_us())
    }

    fn map_for(&self, gpu: Gpu, is_far: bool) -> Result<Arc<Allocation>> {
        let (mut state, whole) = (lock(&self.state), proof::with(self.bytes));
        let allocation = match &*state {
            State::Mapped(allocation) if is_far || allocation.gpu != gpu => return allocation.reach_from(gpu),
            State::Mapped(allocation) => return Ok(allocation.clone()),
            State::Offered(RegionOffer { origin, file }) if origin.place == IN_VMM => {
                Allocation::import_vmm(gpu, file, whole)?
            }
            State::Offered(RegionOffer { origin, file }) => {
                Allocation::import_ipc(gpu, origin.ipc_handle, file, whole)?
            }
        };
        *state = State::Mapped(allocation.clone());
        // A legacy handle of this process's own gives the exporter's allocation.
        if allocation.gpu == gpu { Ok(allocation) } else { allocation.reach_from(gpu) }
    }
}

fn choose_handles(gpu: Gpu, wanted: Option<Handles>) -> Result<Handles> {
    match (wanted, gpu.has_vmm()) {
        (None | Some(Handles::Vmm), true) => Ok(Handles::Vmm),
        (Some(Handles::Vmm), false) => Err(Error::no_gpu(format!("{gpu:?} has no VMM handles; ask for IPC"))),
        (Some(Handles::Ipc), _) | (None, false) => Ok(Handles::Ipc),
    }
}
