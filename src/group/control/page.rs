//! A group's control words, in one host region that every rank maps. All zeros is a new group.
//! cuda/kernels/collective/page.cuh asserts the same offsets. Each field says who writes it.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU8, AtomicU64};

use crate::group::MOST_RANKS;
use crate::layout::HoldWords;
use crate::os::Bell;

#[repr(C)]
pub(crate) struct GroupPage {
    pub ranks: [RankPage; MOST_RANKS],
    pub hosts: [HostWords; MOST_RANKS],
    pub shrink: ShrinkWords,
    /// Rung by a rank that has come to a meeting, or has left.
    pub arrivals: Bell,
    /// Tells its ranks' logs from those of other groups. The first rank to map the page chooses it.
    pub number: AtomicU64,
}

/// One rank's words that no kernel touches.
#[repr(C)]
pub(crate) struct HostWords {
    /// By peer, who rings it after a stamp on the CPU.
    pub stamps: [Bell; MOST_RANKS],
    /// By peer. Whichever of the two sets it offers the ring on which this rank receives from that one.
    pub rings_claimed: [AtomicU8; MOST_RANKS],
    /// By peer. The state in which this rank has left their channel, if it never used that.
    pub channels_declined: [AtomicU64; MOST_RANKS],
    pub meetings: Attendance,
    pub barriers: Attendance,
}

/// A rank's part in one series of meetings.
#[repr(C, align(128))]
pub(crate) struct Attendance {
    pub count: AtomicU64,
    /// What it said at its last two: a `Call`, and then a value.
    pub said: [[AtomicU64; SAID_WORDS]; 2],
}

pub(crate) const SAID_WORDS: usize = 7;

/// No kernel touches them.
#[repr(C)]
pub(crate) struct ShrinkWords {
    /// Every rank changes it, by compare-and-swap.
    pub ballot: AtomicU64,
    /// What each rank writes before it arrives: the collectives that it has completed.
    pub completed: [AtomicU64; MOST_RANKS],
    /// A bit for each rank that has ever arrived.
    pub callers: AtomicU8,
}

impl GroupPage {
    pub const BYTES: usize = size_of::<Self>().next_multiple_of(4096);

    pub fn offset_of(rank: usize, field: usize) -> u64 {
        (rank * size_of::<RankPage>() + field) as u64
    }
}

#[repr(C)]
pub(crate) struct RankPage {
    unused: AtomicU64,
    pub hold: HoldWords,
    /// Twice the collectives that the rank has launched on its GPU, and one more once it has come to the next.
    pub progress: AtomicU64,
    spare0: [AtomicU64; 11],

    /// The rank will stamp nothing more. It closed in good order unless it has a fault. This rank's, as is
    /// everything below unless it says otherwise.
    pub has_left: AtomicU64,
    /// The rank's kernels must stop waiting.
    pub abort: AtomicU64,
    /// One more than the first rank that this one saw die while the group was sound.
    pub first_death: AtomicU64,
    spare1: [AtomicU64; 13],

    /// Two records, so that each has one writer.
    pub host_fault: FaultRecord,
    pub device_fault: FaultRecord,

    pub peers: [PeerWords; MOST_RANKS],
}

/// A `Fault`. `kind` is stored last.
#[repr(C)]
pub(crate) struct FaultRecord {
    pub kind: AtomicU64,
    pub culprit: AtomicU64,
    pub witness: AtomicU64,
    pub expected: AtomicU64,
    pub found: AtomicU64,
    pub timeout_ns: AtomicU64,
    spare: [AtomicU64; 2],
}

/// What a rank needs to wait for one peer. The words mean what they do in an `EndPage`.
#[repr(C)]
pub(crate) struct PeerWords {
    /// A hint with two writers: the rank lowers it, and whoever has news rings it.
    pub doorbell: AtomicU64,
    pub park: AtomicU64,
    /// The rank's monitor's, as is `gone`.
    pub overdue: AtomicU64,
    /// The connection to the peer has hung up.
    pub gone: AtomicU64,
    /// A GPU's reads of one host line queue up.
    spare: [AtomicU64; 12],
}

const _: () = assert!(size_of::<FaultRecord>() == 64 && size_of::<PeerWords>() == 128);
const _: () = assert!(offset_of!(RankPage, has_left) == 128 && offset_of!(RankPage, device_fault) == 320);
const _: () = assert!(offset_of!(RankPage, peers) == 384 && size_of::<RankPage>() == 1408);
