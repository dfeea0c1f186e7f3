//! What a kernel is given.

use std::mem::offset_of;

use bytemuck::{Pod, Zeroable};

/// One end of a ring as a kernel sees it: pass it by value to a `warpring::RingConfig` parameter.
///
/// The pointers are device addresses in this process, valid while the end that gave them lives.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct RingConfig {
    pub(crate) layout_version: u32,
    pub(crate) capacity: u32,
    pub(crate) slot_bytes: u64,
    pub(crate) slot_stride: u64,
    pub(crate) sequence: u64,
    pub(crate) gating: u64,
    pub(crate) data: u64,
    pub(crate) state: u64,
    pub(crate) page: u64,
    pub(crate) timeout_ns: u64,
    pub(crate) end: u32,
    pub(crate) flags: u32,
}

pub(crate) const BROADCAST: u32 = 1;
/// The peer has promised never to park, so its doorbell needs no ringing.
pub(crate) const PEER_QUIET: u32 = 2;
/// The library's own send kernels write previews.
pub(crate) const PREVIEWS: u32 = 4;
/// Only the library's kernels get these two, and the low bits of their `Hold::mark` above them.
pub(crate) const HOLDS: u32 = 8;
pub(crate) const IN_GRAPH: u32 = 16;
pub(crate) const MARK_SHIFT: u32 = 8;

/// Private to one device end. A counter for each slot follows it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct EndState {
    pub cursor: u64,
    pub credit: u64,
    pub messages: u64,
    /// Only kernels touch them.
    pub private: [u64; 6],
    pub failures_seen: u64,
    pub spare: [u64; 6],
}

/// Why a kernel's wait failed: `warpring::Status` in the CUDA header.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Status {
    Closed = 1,
    PeerDied,
    TimedOut,
    Aborted,
    Mismatch,
    Corrupt,
    /// Only the library's kernels give it: the call was queued behind one that failed.
    BehindFailure = 16,
}

impl Status {
    pub fn from_code(code: u64) -> Self {
        [Self::Closed, Self::PeerDied, Self::TimedOut, Self::Aborted, Self::Mismatch, Self::BehindFailure]
            .into_iter()
            .find(|status| *status as u64 == code)
            .unwrap_or(Self::Corrupt)
    }
}

const _: () = assert!(size_of::<RingConfig>() == 80 && size_of::<EndState>() == 128);
const _: () = assert!(offset_of!(RingConfig, sequence) == 24 && offset_of!(RingConfig, state) == 48);
const _: () = assert!(offset_of!(RingConfig, timeout_ns) == 64);
