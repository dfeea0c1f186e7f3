//! What ring to create, and what a ring is.

use warpring::{Handles, RingInfo, RingSpec};

use crate::arguments::{Growing, check_flags, read_growing};
use crate::status::{Result, invalid};

/// Where a ring is.
pub type warpring_memory = u32;

pub const WARPRING_MEMORY_HOST: warpring_memory = 0;
/// On a GPU, shared by VMM handle where the GPU has them and by legacy IPC handle elsewhere.
pub const WARPRING_MEMORY_GPU: warpring_memory = 1;
pub const WARPRING_MEMORY_GPU_VMM: warpring_memory = 2;
pub const WARPRING_MEMORY_GPU_IPC: warpring_memory = 3;

/// In a ring's `flags`: up to 64 consumers come and go, and each sees every message sent meanwhile.
pub const WARPRING_BROADCAST: u32 = 1;
/// In a spec's `flags`: admit any user who can reach the name's directory.
pub const WARPRING_ALLOW_OTHER_USERS: u32 = 2;

/// What ring to create. A zero field takes its default, and a NULL spec is the default host ring.
#[derive(Default)]
#[repr(C)]
pub struct warpring_spec {
    /// Set it to sizeof(warpring_spec).
    pub size: u32,
    pub flags: u32,
    /// A power of two.
    pub slots: usize,
    pub slot_bytes: usize,
    pub memory: warpring_memory,
    /// The CUDA ordinal of a GPU ring.
    pub gpu: u32,
}

/// What a ring is.
#[derive(Default)]
#[repr(C)]
pub struct warpring_info {
    /// Set it to sizeof(warpring_info) before the call.
    pub size: u32,
    pub flags: u32,
    pub slots: usize,
    /// The most that can be reserved or borrowed.
    pub slot_bytes: usize,
    pub memory: warpring_memory,
    /// How many will see a producer's next message. It is 0 in a consumer's info.
    pub consumers: u32,
}

// SAFETY: it holds only integers, with no gaps.
unsafe impl Growing for warpring_spec {
    const FIRST_SIZE: usize = 32;
}

// SAFETY: it holds only integers, with no gaps.
unsafe impl Growing for warpring_info {
    const FIRST_SIZE: usize = 32;
}

/// # Safety
/// As for [`read_growing`].
pub(crate) unsafe fn spec_from(given: *const warpring_spec) -> Result<RingSpec> {
    // SAFETY: the caller's promise.
    let given = unsafe { read_growing(given, "spec") }?;
    check_flags(given.flags, WARPRING_BROADCAST | WARPRING_ALLOW_OTHER_USERS, "spec")?;
    let on_gpu = RingSpec::new().gpu(given.gpu as usize);
    let mut spec = match given.memory {
        WARPRING_MEMORY_HOST if given.gpu != 0 => return Err(invalid("`spec` names a GPU, but asks for host memory")),
        WARPRING_MEMORY_HOST => RingSpec::new(),
        WARPRING_MEMORY_GPU => on_gpu,
        WARPRING_MEMORY_GPU_VMM => on_gpu.handles(Handles::Vmm),
        WARPRING_MEMORY_GPU_IPC => on_gpu.handles(Handles::Ipc),
        other => return Err(invalid(format!("{other} is not a kind of memory"))),
    };
    if given.slots != 0 {
        spec = spec.slots(given.slots);
    }
    if given.slot_bytes != 0 {
        spec = spec.slot_bytes(given.slot_bytes);
    }
    if given.flags & WARPRING_BROADCAST != 0 {
        spec = spec.broadcast();
    }
    if given.flags & WARPRING_ALLOW_OTHER_USERS != 0 {
        spec = spec.allow_other_users();
    }
    Ok(spec)
}

impl warpring_info {
    pub(crate) fn new(info: &RingInfo, consumers: usize) -> Self {
        Self {
            size: size_of::<Self>() as u32,
            flags: if info.is_broadcast() { WARPRING_BROADCAST } else { 0 },
            slots: info.slots(),
            slot_bytes: info.slot_bytes(),
            memory: match info.handles() {
                None => WARPRING_MEMORY_HOST,
                Some(Handles::Vmm) => WARPRING_MEMORY_GPU_VMM,
                Some(Handles::Ipc) => WARPRING_MEMORY_GPU_IPC,
                Some(_) => WARPRING_MEMORY_GPU,
            },
            consumers: consumers as u32,
        }
    }
}
