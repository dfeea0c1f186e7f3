//! A CPU's access to a body in GPU memory: copies and stream writes, and no kernel. So a CPU end runs
//! the same protocol code on either kind of ring, and never takes a time slice from its peer's kernels.

use std::sync::{Arc, OnceLock};

use super::GpuRegion;
use crate::cuda::call;
use crate::{Error, Gpu, Result};

pub(crate) struct DeviceBody {
    /// The ring's, for errors.
    name: String,
    /// `None` for an observer that cannot reach the GPU.
    pub region: Option<Arc<GpuRegion>>,
    /// The region and the offset of the gating row, if it is another ring's guest.
    pub guest_row: OnceLock<(Arc<GpuRegion>, usize)>,
    /// The first failed access. None is tried after it, so no stamp follows a failed payload.
    pub fault: OnceLock<Error>,
}

/// An offset, and what it counts from.
#[derive(Clone, Copy)]
pub(super) enum Spot {
    Body(usize),
    GuestRow(usize),
}

impl DeviceBody {
    pub(super) fn new(name: &str, region: Arc<GpuRegion>) -> Self {
        Self { name: name.into(), region: Some(region), guest_row: OnceLock::new(), fault: OnceLock::new() }
    }

    #[cfg(feature = "cli")]
    pub(super) fn unreachable(why: Error) -> Self {
        Self { name: String::new(), region: None, guest_row: OnceLock::new(), fault: why.into() }
    }

    #[cold]
    fn attempt(&self, spot: Spot, access: impl FnOnce(Gpu, u64) -> Result<()>) {
        let place = match spot {
            Spot::Body(offset) => self.region.as_ref().map(|region| (region, offset)),
            Spot::GuestRow(offset) => self.guest_row.get().map(|(region, row)| (region, row + offset)),
        };
        if let (Some((region, offset)), None) = (place, self.fault.get())
            && let Err(error) =
                region.cpu_view(&self.name).and_then(|view| access(view.gpu, view.address + offset as u64))
        {
            _ = self.fault.set(error);
        }
    }

    /// # Safety
    /// The range must lie inside what `spot` counts from.
    pub(super) unsafe fn read(&self, spot: Spot, to: &mut [u8]) {
        // SAFETY: the caller's promise.
        self.attempt(spot, |gpu, address| unsafe { gpu.read(address, to) });
    }

    /// # Safety
    /// The range must lie inside the body, and a `store` there must follow while `from` lives.
    pub(super) unsafe fn write(&self, offset: usize, from: &[u8]) {
        // SAFETY: the caller's promise; `store` synchronises.
        self.attempt(Spot::Body(offset), |gpu, address| unsafe { gpu.write(address, from) });
    }

    /// One atomic store, ordered after every earlier access and complete on return.
    ///
    /// # Safety
    /// The word must lie inside what `spot` counts from.
    pub(super) unsafe fn store(&self, spot: Spot, value: u64) {
        self.attempt(spot, |gpu, address| {
            let _entered = gpu.enter_aside()?;
            // SAFETY: the caller's promise. With no flags, the write is preceded by a memory barrier.
            unsafe { call!(cuStreamWriteValue64_v2(gpu.utility().0, address, value, 0)) }?;
            gpu.utility().synchronize()
        });
    }
}
