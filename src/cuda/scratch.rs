//! What a device end needs besides the ring: private GPU memory, and a view of host memory.

use std::sync::Arc;

use cudarc::driver::sys;

use super::{Allocation, Gpu, call, reclaim};
use crate::Result;
use crate::os::Mapping;

/// Less would waste most of a granule of VMM.
const MAPPED_FROM: usize = 2 << 20;

/// GPU memory that no other process sees.
pub(crate) struct Scratch {
    pub gpu: Gpu,
    pub address: u64,
    bytes: usize,
    mapped: Option<Arc<Allocation>>,
}

impl Scratch {
    /// Its contents are unspecified. Unlike `new`, it waits for no stream.
    pub fn blank(gpu: Gpu, bytes: usize) -> Result<Self> {
        if bytes >= MAPPED_FROM && gpu.has_vmm() {
            let mapped = Allocation::create_private(gpu, bytes)?;
            return Ok(Self { gpu, address: mapped.address, bytes, mapped: Some(mapped) });
        }
        let _entered = gpu.enter_aside()?;
        let mut address = 0;
        // SAFETY: `address` outlives the call.
        unsafe { call!(cuMemAlloc_v2(&mut address, bytes)) }?;
        Ok(Self { gpu, address, bytes, mapped: None })
    }

    /// `bytes` long: `start`, and then zeros.
    pub fn new(gpu: Gpu, bytes: usize, start: &[u8]) -> Result<Self> {
        assert!(start.len() <= bytes);
        let scratch = Self::blank(gpu, bytes)?;
        let (_entered, address) = (gpu.enter_aside()?, scratch.address);
        // SAFETY: that is the allocation's length.
        unsafe { call!(cuMemsetD8Async(address, 0, bytes, gpu.utility().0)) }?;
        // SAFETY: `start` fits, and is borrowed until the stream is idle.
        unsafe { gpu.write(address, start) }?;
        gpu.utility().synchronize()?;
        Ok(scratch)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let address = self.address;
        if self.mapped.is_none() {
            // SAFETY: this value owned it, and its end drops it only after its queued work.
            reclaim::free_when_idle(self.gpu, self.bytes, None, move || _ = unsafe { call!(cuMemFree_v2(address)) });
        }
    }
}

/// A host mapping that kernels can reach.
pub(crate) struct Pinned {
    gpu: Gpu,
    mapping: Arc<Mapping>,
    pub address: u64,
}

impl Pinned {
    pub fn new(gpu: Gpu, mapping: Arc<Mapping>) -> Result<Self> {
        let (_entered, start) = (gpu.enter_aside()?, mapping.start().cast());
        let mut pinned =
            Self::register(gpu, mapping, sys::CU_MEMHOSTREGISTER_DEVICEMAP | sys::CU_MEMHOSTREGISTER_PORTABLE)?;
        // SAFETY: it was just registered.
        unsafe { call!(cuMemHostGetDevicePointer_v2(&mut pinned.address, start, 0)) }?;
        Ok(pinned)
    }

    /// For every GPU's copies. It has no `address`.
    pub fn for_copies(gpu: Gpu, mapping: Arc<Mapping>) -> Result<Self> {
        reclaim::before_allocating();
        gpu.enter_aside().and_then(|_entered| Self::register(gpu, mapping, sys::CU_MEMHOSTREGISTER_PORTABLE))
    }

    fn register(gpu: Gpu, mapping: Arc<Mapping>, flags: u32) -> Result<Self> {
        // SAFETY: the mapping is kept until it has been unregistered.
        unsafe { call!(cuMemHostRegister_v2(mapping.start().cast(), mapping.len(), flags)) }?;
        Ok(Self { gpu, mapping, address: 0 })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let mapping = self.mapping.clone();
        reclaim::free_when_idle(self.gpu, mapping.len(), None, move || {
            // SAFETY: this value registered it, and its end drops it only after its queued work.
            _ = unsafe { call!(cuMemHostUnregister(mapping.start().cast())) }
        });
    }
}
