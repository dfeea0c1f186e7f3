use std::fmt;

use crate::layout::Geometry;
use crate::{Error, Result};

const DEFAULT_HOST_SLOT_BYTES: usize = 64 << 10;
/// The `stream-graph` benchmark set it: a block moves this much in little more than one memory latency.
const DEFAULT_GPU_SLOT_BYTES: usize = 16 << 10;
const DEFAULT_HOST_BYTES: usize = 4 << 20;
/// Each refill of a time-sliced ring costs two context switches, and a larger ring falls out of L2.
const DEFAULT_GPU_BYTES: usize = 32 << 20;

/// How a GPU ring's memory is shared.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Handles {
    /// A shareable handle of CUDA's virtual memory API. The memory outlives its creator.
    Vmm,
    /// A legacy `cuIpcMemHandle`. The driver does not promise that the memory outlives its creator.
    Ipc,
}

/// What ring to create. The default is 64 slots of 64 KiB in host memory, or 2,048 of 16 KiB on a GPU.
#[derive(Debug, Clone, Copy, Default)]
#[must_use]
pub struct RingSpec {
    slots: Option<usize>,
    slot_bytes: Option<usize>,
    pub(crate) gpu: Option<usize>,
    pub(crate) handles: Option<Handles>,
    pub(crate) broadcast: bool,
    pub(crate) any_user: bool,
    pub(crate) start: u64,
}

impl RingSpec {
    /// The default host ring.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of slots, a power of two. Every message takes at least one.
    pub fn slots(self, slots: usize) -> Self {
        Self { slots: Some(slots), ..self }
    }

    /// The size of a slot, rounded up to a multiple of 16. A longer message runs over several slots.
    pub fn slot_bytes(self, bytes: usize) -> Self {
        Self { slot_bytes: Some(bytes), ..self }
    }

    /// Puts the ring on the GPU with this ordinal. Between two GPUs, the consumer's is the faster.
    pub fn gpu(self, ordinal: usize) -> Self {
        Self { gpu: Some(ordinal), ..self }
    }

    /// Chooses the kind of CUDA handle. Otherwise it is VMM wherever the GPU has it.
    pub fn handles(self, handles: Handles) -> Self {
        Self { handles: Some(handles), ..self }
    }

    /// Lets up to 64 consumers come and go, each seeing every message sent while it is there.
    /// Only a producer can create such a ring.
    pub fn broadcast(self) -> Self {
        Self { broadcast: true, ..self }
    }

    /// Admits any user who can reach the name's directory, not only the creator's.
    pub fn allow_other_users(self) -> Self {
        Self { any_user: true, ..self }
    }

    pub(crate) fn geometry(&self) -> Result<Geometry> {
        let (slot_bytes, total) = if self.gpu.is_some() {
            (DEFAULT_GPU_SLOT_BYTES, DEFAULT_GPU_BYTES)
        } else {
            (DEFAULT_HOST_SLOT_BYTES, DEFAULT_HOST_BYTES)
        };
        let slot_bytes = self.slot_bytes.unwrap_or(slot_bytes);
        let slots = self.slots.unwrap_or((total / slot_bytes.max(1)).clamp(2, 2048).next_power_of_two());
        Geometry::new(slots as u64, slot_bytes as u64, self.broadcast)
    }
}

/// What a ring is. Its `Display` says so in one line.
#[derive(Debug, Clone)]
pub struct RingInfo {
    pub(crate) name: String,
    pub(crate) geometry: Geometry,
    pub(crate) gpu: Option<([u8; 16], Handles)>,
}

impl RingInfo {
    /// The name under which it was created or opened.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The number of slots.
    pub fn slots(&self) -> usize {
        self.geometry.capacity as usize
    }

    /// The size of a slot: the most that `reserve` and `borrow` take.
    pub fn slot_bytes(&self) -> usize {
        self.geometry.slot_bytes
    }

    /// What all its slots hold together.
    pub(crate) fn capacity_bytes(&self) -> usize {
        self.slots() * self.slot_bytes()
    }

    /// The receiver of a copy reads its manifest before it releases any slot.
    #[inline]
    pub(crate) fn check_fits_manifest(&self, bytes: usize) -> Result<()> {
        let room = self.capacity_bytes();
        if bytes <= room {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "this value's keys, shapes and scalars take {bytes} bytes, and the ring holds {room}"
        )))
    }

    /// Whether consumers may come and go.
    pub fn is_broadcast(&self) -> bool {
        self.geometry.broadcast
    }

    /// The UUID of its GPU, or `None` for a host ring.
    pub fn gpu_uuid(&self) -> Option<[u8; 16]> {
        self.gpu.map(|(uuid, _)| uuid)
    }

    /// How its GPU memory is shared, or `None` for a host ring.
    pub fn handles(&self) -> Option<Handles> {
        self.gpu.map(|(_, handles)| handles)
    }
}

impl fmt::Display for RingInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.is_broadcast() { "broadcast ring" } else { "ring" };
        write!(f, "{kind} `{}`: {} slots of {} bytes ", self.name, self.slots(), self.slot_bytes())?;
        match &self.gpu {
            None => write!(f, "in host memory"),
            Some((uuid, Handles::Vmm)) => write!(f, "on {}, by VMM handle", uuid_text(uuid)),
            Some((uuid, Handles::Ipc)) => write!(f, "on {}, by legacy IPC handle", uuid_text(uuid)),
        }
    }
}

/// As `nvidia-smi -L` prints it.
pub(crate) fn uuid_text(uuid: &[u8; 16]) -> String {
    let hex = |range: std::ops::Range<usize>| uuid[range].iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    format!("GPU-{}-{}-{}-{}-{}", hex(0..4), hex(4..6), hex(6..8), hex(8..10), hex(10..16))
}
