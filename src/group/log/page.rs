//! One rank's log. Times are nanoseconds of `CLOCK_MONOTONIC`, unless they are a GPU's.
//!
//! A reader may see an entry half written, so each says which it is. Nothing that a rank does depends on what it reads here.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::fence;

use nix::time::{ClockId, clock_gettime};

use super::Act;
use crate::group::MOST_RANKS;
use crate::layout::{LAYOUT_VERSION, read_words, write_words};

pub(super) const LOGGED: usize = 2048;
/// `PAUSE_NS` in cuda/kernels/collective/log.cuh.
pub(super) const GPU_PAUSE: u64 = 200_000;
pub(super) const MAGIC: u64 = (u32::from_be_bytes(*b"wlog") as u64) << 32 | LAYOUT_VERSION as u64;

#[inline]
pub(crate) fn now() -> u64 {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(0, |now| now.tv_sec() as u64 * 1_000_000_000 + now.tv_nsec() as u64)
}

type ByRank = [AtomicU64; MOST_RANKS];

/// All zeros is a page that is not in use.
#[repr(C)]
pub(super) struct LogPage {
    pub head: Head,
    pub gpu: GpuLog,
    pub cpu: CpuTotals,
    pub sampled: Sampled,
    /// One for each thread or ring that waits. Any more go unseen.
    pub waits: [WaitNote; 24],
    /// On a GPU, the eager ones as they were launched.
    pub collectives: [Entry; LOGGED],
    pub others: [Entry; LOGGED / 2],
}

#[repr(C, align(128))]
pub(super) struct Head {
    /// Stored last.
    pub magic: AtomicU64,
    /// The same in all its ranks.
    pub group: AtomicU64,
    /// As the process itself counts them.
    pub pid: AtomicU64,
    pub rank: AtomicU64,
    pub size: AtomicU64,
    pub is_on_gpu: AtomicU64,
    /// When the rank left the group or failed, or zero.
    pub ended: AtomicU64,
    /// The rank has dropped the group. Its peers may read on until the page is used again.
    pub is_dropped: AtomicU64,
    pub global_ranks: ByRank,
    /// Of the ranks of a group that is made from another, which are known before they join.
    pub pids: ByRank,
    pub name: Text,
    pub description: Text,
    /// The process's `chosen_folder`, or zero.
    pub folder: AtomicU64,
}

/// The kernels'. cuda/kernels/collective/page.cuh has the same.
#[repr(C)]
pub(super) struct GpuLog {
    /// The collectives that the GPU has come to, replayed ones too.
    pub count: AtomicU64,
    /// When it came to the last, by its own clock.
    pub came: AtomicU64,
    flushed: AtomicU64,
    /// In the last call. `waited` has that of the calls before.
    pub waited_last: AtomicU64,
    /// How many of them were eager.
    pub ticket: AtomicU64,
    pub bytes: AtomicU64,
    pub waited: AtomicU64,
    spare0: AtomicU64,
    pub waited_for: ByRank,
    /// It waits for that rank now. For a parked stream, that rank had not come when it parked.
    pub late: ByRank,
    pub has_failed: AtomicU64,
    spare1: [AtomicU64; 7],
    pub calls: [GpuCall; LOGGED],
}

#[repr(C)]
pub(super) struct GpuCall {
    /// The low half of its number, above that of its number among the eager ones. That is zero for a replay.
    pub numbers: AtomicU64,
    pub call: AtomicU64,
    pub came: AtomicU64,
    /// Its longest wait. That of the last call is `waited_last`.
    pub waited: AtomicU64,
}

#[repr(C, align(128))]
pub(super) struct CpuTotals {
    /// Of `collectives`.
    pub begun: AtomicU64,
    pub finished: AtomicU64,
    pub bytes: AtomicU64,
    pub others: AtomicU64,
    pub other_bytes: AtomicU64,
    pub waited: AtomicU64,
    pub waited_for: ByRank,
}

/// The sampler's.
#[repr(C, align(128))]
pub(super) struct Sampled {
    /// The last time at which the GPU was not in its present wait.
    pub gpu_since: AtomicU64,
    /// No less than what turns the GPU's clock into ours, or zero.
    pub gpu_clock: AtomicU64,
}

#[repr(C, align(64))]
pub(super) struct WaitNote {
    pub is_taken: AtomicU64,
    /// Stored last, and zero while it is not in use.
    pub since: AtomicU64,
    pub peers: AtomicU64,
    /// Of a collective.
    pub number: AtomicU64,
    pub act: [AtomicU64; 3],
}

#[repr(C)]
pub(super) struct Entry {
    /// Counted from 1, and stored last.
    pub number: AtomicU64,
    pub act: [AtomicU64; 3],
    pub came: AtomicU64,
    /// Zero until it is known.
    pub finished: AtomicU64,
}

impl Entry {
    #[inline]
    pub fn of(entries: &[Self], number: u64) -> &Self {
        &entries[number.wrapping_sub(1) as usize % entries.len()]
    }

    #[inline]
    pub fn write(&self, number: u64, act: Act, came: u64) {
        write_words(&self.act, &act.to_words());
        self.came.store(came, Relaxed);
        self.finished.store(0, Relaxed);
        self.number.store(number, Release);
    }
}

/// An acquiring load that works on memory which is mapped only for reading.
pub(super) fn peek(word: &AtomicU64) -> u64 {
    let value = word.load(Relaxed);
    fence(Acquire);
    value
}

/// UTF-8 that ends at a NUL. Longer text is cut short.
#[repr(C)]
pub(super) struct Text([AtomicU64; Text::BYTES / 8]);

impl Text {
    const BYTES: usize = 512;

    pub fn set(&self, text: &str) {
        let (mut words, len) = ([0u64; Self::BYTES / 8], text.len().min(Self::BYTES));
        bytemuck::bytes_of_mut(&mut words)[..len].copy_from_slice(&text.as_bytes()[..len]);
        write_words(&self.0, &words);
    }

    pub fn get(&self) -> String {
        let words: [u64; Self::BYTES / 8] = read_words(&self.0);
        String::from_utf8_lossy(bytemuck::bytes_of(&words)).trim_end_matches('\0').into()
    }
}

const _: () = assert!(size_of::<GpuLog>() == 256 + 32 * LOGGED && std::mem::offset_of!(GpuLog, late) == 128);
const _: () = assert!(std::mem::offset_of!(LogPage, gpu) % 128 == 0);
