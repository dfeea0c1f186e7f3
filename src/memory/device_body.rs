//! A CPU's access to a body in GPU memory: copies and stream writes, and no kernel. So a CPU end runs
//! the same protocol code on either kind of ring, and never takes a time slice from its peer's kernels.

use std::sync::{Arc, OnceLock};

use crate::cuda::{Allocation, call};
use crate::{Error, Result};

pub(crate) struct DeviceBody {
    /// `None` for an observer that cannot reach the GPU.
    pub allocation: Option<Arc<Allocation>>,
    /// The first failed access. None is tried after it, so no stamp follows a failed payload.
    pub fault: OnceLock<Error>,
}

impl DeviceBody {
    pub fn new(region: super::Region) -> Self {
        Self { allocation: region.allocation().cloned(), fault: OnceLock::new() }
    }

    #[cfg(feature = "cli")]
    pub fn unreachable(why: Error) -> Self {
        Self { allocation: None, fault: why.into() }
    }

    #[cold]
    fn attempt(&self, access: impl FnOnce(&Allocation) -> Result<()>) {
        if let (Some(allocation), None) = (&self.allocation, self.fault.get())
            && let Err(error) = access(allocation)
        {
            _ = self.fault.set(error);
        }
    }

    /// # Safety
    /// The range must lie inside the body.
    pub unsafe fn read(&self, offset: usize, to: &mut [u8]) {
        // SAFETY: the caller's promise.
        self.attempt(|body| unsafe { body.gpu.read(body.address + offset as u64, to) });
    }

    /// # Safety
    /// The range must lie inside the body, and a `store` must follow while `from` lives.
    pub unsafe fn write(&self, offset: usize, from: &[u8]) {
        // SAFETY: the caller's promise; `store` synchronises.
        self.attempt(|body| unsafe { body.gpu.write(body.address + offset as u64, from) });
    }

    /// One atomic store, ordered after every earlier access and complete on return.
    ///
    /// # Safety
    /// The word must lie inside the body.
    pub unsafe fn store(&self, offset: usize, value: u64) {
        self.attempt(|body| {
            let _entered = body.gpu.enter_aside()?;
            // SAFETY: the caller's promise. With no flags, the write is preceded by a memory barrier.
            unsafe { call!(cuStreamWriteValue64_v2(body.gpu.utility().0, body.address + offset as u64, value, 0)) }?;
            body.gpu.utility().synchronize()
        });
    }
}
