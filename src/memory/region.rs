//! Bytes on the host or on a GPU that another process can map.

use std::sync::Arc;

use bytemuck::Zeroable;

use super::GpuRegion;
use crate::error::During;
use crate::layout::{IN_HOST, IN_IPC, IN_VMM, Origin};
use crate::os::{Fd, Mapping};
use crate::{Error, Handles, Result};

#[derive(Clone)]
pub(crate) enum Region {
    Host(Arc<Mapping>),
    Gpu(Arc<GpuRegion>),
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

    /// Takes up a peer's region, which must have `bytes`. `name` is for errors.
    pub fn import(name: &str, origin: &Origin, file: &Fd, bytes: usize) -> Result<Self> {
        Ok(match handles_of(name, origin)? {
            None if Mapping::is_sound(file, bytes) => Self::Host(Arc::new(Mapping::new(file, bytes)?)),
            None => return Err(Error::corrupt(name, "shared memory that is too small or not sealed")),
            Some(_) => Self::Gpu(GpuRegion::offered(RegionOffer::copy_of(origin, file)?, bytes)),
        })
    }

    pub fn mapping(&self) -> Option<&Arc<Mapping>> {
        if let Self::Host(mapping) = self { Some(mapping) } else { None }
    }
}

impl RegionOffer {
    pub(super) fn copy_of(origin: &Origin, file: &Fd) -> Result<Self> {
        Ok(Self { origin: *origin, file: file.duplicate().during("duplicate a descriptor")? })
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
