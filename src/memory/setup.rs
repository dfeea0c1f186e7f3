//! Making a ring's memory, and mapping a peer's.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use bytemuck::Zeroable;

use super::{DeviceBody, RingMemory};
use crate::cuda::{Allocation, call, topology};
use crate::layout::{Description, End, Geometry, IN_HOST, IN_IPC, IN_VMM, LAYOUT_VERSION, STAMP_MASK, write_words};
use crate::os::{Fd, Mapping};
use crate::protocol::{Memory, Reader, Word};
use crate::{Error, Gpu, Handles, Result, RingInfo, RingSpec};

/// All that another process needs to map a ring.
pub(crate) struct Offer {
    pub description: Description,
    pub file: Fd,
    /// A VMM handle, or the lease on a legacy one.
    pub gpu_file: Option<Fd>,
}

/// Checks what a peer says of its ring.
fn describe(name: &str, description: &Description) -> Result<RingInfo> {
    let geometry = Geometry::new(description.capacity, description.slot_bytes, description.broadcast != 0)
        .map_err(|error| Error::corrupt(name, error))?;
    let gpu = match description.place {
        _ if description.start > STAMP_MASK / 2 => return Err(Error::corrupt(name, "an impossible first position")),
        IN_HOST => None,
        IN_VMM => Some((description.gpu, Handles::Vmm)),
        IN_IPC => Some((description.gpu, Handles::Ipc)),
        _ => return Err(Error::corrupt(name, "an unknown kind of memory")),
    };
    Ok(RingInfo { name: name.into(), geometry, gpu })
}

fn file_bytes(geometry: &Geometry, on_gpu: bool) -> usize {
    Geometry::PAGE_BYTES + if on_gpu { 0 } else { geometry.body_bytes() }
}

impl RingMemory {
    pub fn create(name: &str, spec: &RingSpec) -> Result<(Self, Offer)> {
        let geometry = spec.geometry()?;
        let mut description = Description {
            version: LAYOUT_VERSION.into(),
            capacity: geometry.capacity,
            slot_bytes: geometry.slot_bytes as u64,
            broadcast: geometry.broadcast.into(),
            start: spec.start,
            ..Description::zeroed()
        };
        let (allocation, gpu_file) = match (spec.gpu, spec.handles) {
            (Some(ordinal), handles) => Some(allocate(Gpu::new(ordinal)?, handles, &geometry, &mut description)?),
            (None, Some(_)) => return Err(Error::invalid("`handles` is for GPU rings, and this spec names no GPU")),
            (None, None) => None,
        }
        .unzip();
        let file = Mapping::create_file(file_bytes(&geometry, allocation.is_some()))?;
        let offer = Offer { description, file, gpu_file };
        let memory = Self::assemble(describe(name, &description)?, &offer, allocation.map(DeviceBody::new))?;
        write_words(&memory.head().description, &description);
        if spec.start != 0 {
            // As if the lap before had been sent and received.
            let last_lap = spec.start.saturating_sub(geometry.capacity)..spec.start;
            last_lap.for_each(|position| memory.store(Word::Sequence(position), position + 1, Relaxed));
            Reader::starting_at(&memory, End::CONSUMER, spec.start);
        }
        Ok((memory, offer))
    }

    pub fn import(name: &str, offer: &Offer) -> Result<Self> {
        let info = describe(name, &offer.description)?;
        let device = import_body(&info, offer)?;
        Self::assemble(info, offer, device)
    }

    /// As `import`, but a body that cannot be reached leaves the host page readable.
    #[cfg(feature = "cli")]
    pub fn observe(name: &str, offer: &Offer) -> Result<Self> {
        let info = describe(name, &offer.description)?;
        let device = import_body(&info, offer).unwrap_or_else(|why| Some(DeviceBody::unreachable(why)));
        Self::assemble(info, offer, device)
    }

    fn assemble(info: RingInfo, offer: &Offer, device: Option<DeviceBody>) -> Result<Self> {
        let bytes = file_bytes(&info.geometry, device.is_some());
        if !Mapping::is_sound(&offer.file, bytes) {
            return Err(Error::corrupt(&info.name, "shared memory that is too small or not sealed"));
        }
        let mapping = Arc::new(Mapping::new(&offer.file, bytes)?);
        let (base, start) = (mapping.start(), offer.description.start);
        Ok(Self { info, start, mapping, base, device, summons: OnceLock::new() })
    }
}

fn allocate(
    gpu: Gpu,
    handles: Option<Handles>,
    geometry: &Geometry,
    description: &mut Description,
) -> Result<(Arc<Allocation>, Fd)> {
    let handles = match (handles, gpu.has_vmm()) {
        (None | Some(Handles::Vmm), true) => Handles::Vmm,
        (Some(Handles::Vmm), false) => return Err(Error::no_gpu(format!("{gpu:?} has no VMM handles; ask for IPC"))),
        (Some(Handles::Ipc), _) => Handles::Ipc,
        (None, false) => {
            tracing::warn!("{gpu:?} has no VMM handles, so the ring uses legacy IPC");
            Handles::Ipc
        }
    };
    let (allocation, file);
    description.gpu = gpu.uuid();
    if handles == Handles::Vmm {
        description.place = IN_VMM;
        (allocation, file) = Allocation::create_vmm(gpu, geometry.body_bytes())?;
    } else {
        description.place = IN_IPC;
        (allocation, description.ipc_handle, file) = Allocation::create_ipc(gpu, geometry.body_bytes())?;
    }
    let _entered = gpu.enter_aside()?;
    // SAFETY: the allocation holds the body. Its slots are cleared too, since peers can read them.
    unsafe { call!(cuMemsetD8Async(allocation.address, 0, geometry.body_bytes(), gpu.utility().0)) }?;
    gpu.utility().synchronize()?;
    Ok((allocation, file))
}

fn import_body(info: &RingInfo, offer: &Offer) -> Result<Option<DeviceBody>> {
    let Some((uuid, handles)) = info.gpu else { return Ok(None) };
    let file = offer.gpu_file.as_ref().ok_or_else(|| Error::corrupt(&info.name, "a GPU ring with no handle"))?;
    let gpu = Gpu::new(topology::find_ordinal(&info.name, &uuid, &Gpu::visible()?)?)?;
    let bytes = info.geometry.body_bytes();
    Ok(Some(DeviceBody::new(match handles {
        Handles::Vmm => Allocation::import_vmm(gpu, file, bytes)?,
        Handles::Ipc => Allocation::import_ipc(gpu, offer.description.ipc_handle, file, bytes)?,
    })))
}
