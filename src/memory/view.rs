//! Getting a GPU to a region, which may lie on the host or on another GPU.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::Region;
use crate::cuda::topology::{self, Route};
use crate::cuda::{Allocation, Grid, Pinned, Scratch, argument};
use crate::os::fork;
use crate::{Gpu, Result};

/// Takes the two-GPU path on one card.
pub(crate) static FORCE_PEER_PATH: AtomicBool = AtomicBool::new(false);
/// Makes a group act as if its GPUs could not reach each other.
pub(crate) static FORCE_HOST_PATH: AtomicBool = AtomicBool::new(false);

/// A region as one GPU addresses it. Its holder drops it only when no queued work can touch it.
pub(crate) enum GpuView {
    Host(Pinned),
    Gpu(Arc<Allocation>),
}

impl GpuView {
    /// `proof_offset` is that of a word in the region which nobody else uses.
    pub fn new(name: &str, region: &Region, gpu: Gpu, proof_offset: usize) -> Result<Self> {
        match region {
            Region::Host(mapping) => Pinned::new(gpu, mapping.clone()).map(Self::Host),
            Region::Gpu(allocation) => reach(name, allocation, gpu, proof_offset as u64).map(Self::Gpu),
        }
    }

    pub fn address(&self) -> u64 {
        match self {
            Self::Host(pinned) => pinned.address,
            Self::Gpu(allocation) => allocation.address,
        }
    }
}

fn reach(name: &str, allocation: &Arc<Allocation>, gpu: Gpu, offset: u64) -> Result<Arc<Allocation>> {
    let owner = allocation.gpu;
    if topology::route(name, &gpu.uuid(), &owner.uuid(), || gpu.can_access(&owner))? == Route::SameGpu
        && !FORCE_PEER_PATH.load(Relaxed)
    {
        return Ok(allocation.clone());
    }
    let reach = allocation.reach_from(gpu)?;
    // SAFETY: each GPU has the proof word mapped at that address, and nobody else uses it.
    if unsafe { stores_arrive((gpu, reach.address + offset), (owner, allocation.address + offset)) }? {
        return Ok(reach);
    }
    Err(topology::no_link(name, &gpu.uuid(), &owner.uuid(), "reports peer access, but its stores do not arrive"))
}

/// Some platforms report peer access and then drop the stores, so this passes a number there and back.
///
/// # Safety
/// Each address must be a word that its GPU may read and write.
pub(crate) unsafe fn stores_arrive((gpu, near): (Gpu, u64), (owner, far): (Gpu, u64)) -> Result<bool> {
    let (secret, mut answer) = (fork::process_token() >> 1, 0u64);
    let local = Scratch::new(gpu, 8, bytemuck::bytes_of(&secret))?;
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
    Ok(answer == secret + 3)
}
