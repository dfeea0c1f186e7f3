//! Getting a GPU to a ring that may lie on another.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::cuda::topology::{self, Route};
use crate::cuda::{Allocation, Grid, Scratch, argument};
use crate::layout::End;
use crate::memory::RingMemory;
use crate::os::fork;
use crate::{Gpu, Result};

/// Takes the two-GPU path on one card.
pub(crate) static FORCE_PEER_PATH: AtomicBool = AtomicBool::new(false);
/// Makes a group act as if its GPUs could not reach each other.
pub(crate) static FORCE_HOST_PATH: AtomicBool = AtomicBool::new(false);

/// The ring's memory as `gpu` addresses it.
pub(super) fn reach(memory: &RingMemory, end: End, allocation: &Arc<Allocation>, gpu: Gpu) -> Result<Arc<Allocation>> {
    let (name, owner) = (memory.info.name(), allocation.gpu);
    if topology::route(name, &gpu.uuid(), &owner.uuid(), || gpu.can_access(&owner))? == Route::SameGpu
        && !FORCE_PEER_PATH.load(Relaxed)
    {
        return Ok(allocation.clone());
    }
    let reach = allocation.reach_from(gpu)?;
    let offset = memory.info.geometry.proof_offset(end) as u64;
    // SAFETY: each GPU has the proof word mapped at that address, and it is this end's alone.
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
