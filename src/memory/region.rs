//! Bytes on the host or on a GPU that another process can map.

use std::sync::Arc;

use bytemuck::Zeroable;

use crate::cuda::{Allocation, call, topology};
use crate::layout::{IN_HOST, IN_IPC, IN_VMM, Origin};
use crate::os::{Fd, Mapping};
use crate::{Error, Gpu, Handles, Result};

#[derive(Clone)]
pub(crate) enum Region {
    Host(Arc<Mapping>),
    Gpu(Arc<Allocation>),
}

/// What another process needs to map a region, besides its length.
pub(crate) struct RegionOffer {
    pub origin: Origin,
    /// A sealed memfd, a VMM handle, or the lease on a legacy handle.
    pub file: Fd,
}

impl Region {
    /// Zeroed host memory.
    pub fn on_host(bytes: usize) -> Result<(Self, RegionOffer)> {
        let file = Mapping::create_file(bytes)?;
        Ok((Self::Host(Arc::new(Mapping::new(&file, bytes)?)), RegionOffer { origin: Origin::zeroed(), file }))
    }

    /// Zeroed GPU memory. Unless `handles` says otherwise it is shared by VMM, wherever the GPU has that.
    pub fn on_gpu(gpu: Gpu, handles: Option<Handles>, bytes: usize) -> Result<(Self, RegionOffer)> {
        let mut origin = Origin { place: IN_VMM, gpu: gpu.uuid(), ..Origin::zeroed() };
        let (allocation, file);
        if choose_handles(gpu, handles)? == Handles::Vmm {
            (allocation, file) = Allocation::create_vmm(gpu, bytes)?;
        } else {
            origin.place = IN_IPC;
            (allocation, origin.ipc_handle, file) = Allocation::create_ipc(gpu, bytes)?;
        }
        let _entered = gpu.enter_aside()?;
        // SAFETY: the allocation holds that many bytes. All are cleared, since peers can read them.
        unsafe { call!(cuMemsetD8Async(allocation.address, 0, bytes, gpu.utility().0)) }?;
        gpu.utility().synchronize()?;
        Ok((Self::Gpu(allocation), RegionOffer { origin, file }))
    }

    /// Maps a peer's region, and fails unless it has `bytes`. `name` is for errors.
    pub fn import(name: &str, origin: &Origin, file: &Fd, bytes: usize) -> Result<Self> {
        Ok(match handles_of(name, origin)? {
            None if Mapping::is_sound(file, bytes) => Self::Host(Arc::new(Mapping::new(file, bytes)?)),
            None => return Err(Error::corrupt(name, "shared memory that is too small or not sealed")),
            Some(Handles::Vmm) => Self::Gpu(Allocation::import_vmm(find_gpu(name, &origin.gpu)?, file, bytes)?),
            Some(Handles::Ipc) => {
                Self::Gpu(Allocation::import_ipc(find_gpu(name, &origin.gpu)?, origin.ipc_handle, file, bytes)?)
            }
        })
    }

    pub fn mapping(&self) -> Option<&Arc<Mapping>> {
        if let Self::Host(mapping) = self { Some(mapping) } else { None }
    }

    pub fn allocation(&self) -> Option<&Arc<Allocation>> {
        if let Self::Gpu(allocation) = self { Some(allocation) } else { None }
    }
}

/// How a peer's region is shared, or `None` if it is in host memory.
pub(super) fn handles_of(name: &str, origin: &Origin) -> Result<Option<Handles>> {
    match origin.place {
        IN_HOST => Ok(None),
        IN_VMM => Ok(Some(Handles::Vmm)),
        IN_IPC => Ok(Some(Handles::Ipc)),
        _ => Err(Error::corrupt(name, "an unknown kind of memory")),
    }
}

/// The GPU with this UUID, as this process numbers it.
pub(super) fn find_gpu(name: &str, uuid: &[u8; 16]) -> Result<Gpu> {
    Gpu::new(topology::find_ordinal(name, uuid, &Gpu::visible()?)?)
}

fn choose_handles(gpu: Gpu, wanted: Option<Handles>) -> Result<Handles> {
    match (wanted, gpu.has_vmm()) {
        (None | Some(Handles::Vmm), true) => Ok(Handles::Vmm),
        (Some(Handles::Vmm), false) => Err(Error::no_gpu(format!("{gpu:?} has no VMM handles; ask for IPC"))),
        (Some(Handles::Ipc), _) => Ok(Handles::Ipc),
        (None, false) => {
            tracing::warn!("{gpu:?} has no VMM handles, so its memory is shared by legacy IPC");
            Ok(Handles::Ipc)
        }
    }
}
