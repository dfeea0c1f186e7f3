//! The host page: what a CPU must reach without CUDA. Each field says who writes it.

use std::mem::offset_of;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use bytemuck::{Pod, Zeroable};

use super::Label;

/// A ring as its creator describes it, in the handshake and at the start of the page. Unchecked.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Description {
    pub version: u64,
    pub capacity: u64,
    pub slot_bytes: u64,
    pub broadcast: u32,
    /// Tells it from the machine's other rings.
    pub number: u32,
    /// The first position: zero, except in tests of counter wrap.
    pub start: u64,
    pub body: Origin,
}

/// Where a region lies. Unchecked. All zeros is host memory.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Origin {
    /// One of the `IN_` constants.
    pub place: u64,
    pub gpu: [u8; 16],
    pub ipc_handle: [u8; 64],
}

pub(crate) const IN_HOST: u64 = 0;
pub(crate) const IN_VMM: u64 = 1;
pub(crate) const IN_IPC: u64 = 2;

#[repr(C)]
pub(crate) struct PageHead {
    /// The creator's, before anyone else maps the page.
    pub description: [AtomicU64; 16],
    /// A bit for each seat of a broadcast ring that gates the producer. The producer's monitor's.
    /// It starts each of 64 cache lines, since a GPU's reads of one host line queue up.
    pub seats: [[AtomicU64; 16]; 64],
}

/// The end waits on its futex, or a listener or an event loop waits for it.
pub(crate) const ASLEEP: u64 = 1;
pub(crate) const STATE_CLOSED: u64 = 1;
pub(crate) const STATE_GAVE_UP: u64 = 2;
/// A parked stream goes on when its doorbell is at least the number of slots it needs.
pub(crate) const RUNG: u64 = 1 << 32;
pub(crate) const UNKNOWN: u64 = u64::MAX;

#[repr(C)]
pub(crate) struct EndPage {
    /// A hint with two writers: the end sets it, and whoever has news clears it.
    pub asleep: AtomicU32,
    spare0: AtomicU32,
    /// A hint with two writers: the end lowers it, and whoever has news rings it.
    pub doorbell: AtomicU64,
    /// In a consumer's page: the producer holds this end's event, and this end the producer's. The holder's monitor's.
    pub producer_has_event: AtomicU64,
    pub consumer_has_event: AtomicU64,
    /// If the end reports it, the position below which its calls have run. Its stream's, until its peer's monitor gives up.
    pub reported: AtomicU64,
    spare1: [AtomicU64; 3],
    /// In the producer's page: one more than the position up to which its CPU has queued sends on a stream. It is zero
    /// where only the stamps can tell. No GPU reads its cache line.
    pub announced: AtomicU64,
    spare2: [AtomicU64; 7],

    /// Zero while open. The end's.
    pub state: AtomicU64,
    /// The peer's socket hung up. The end's monitor's.
    pub peer_gone: AtomicU64,
    /// The end was dropped, so its kernels must stop waiting. The end's.
    pub abort: AtomicU64,
    /// The current park has outlasted its timeout. The end's monitor's.
    pub overdue: AtomicU64,
    /// The end will never park. The end's, as is everything below.
    pub quiet: AtomicU64,
    /// The end has its first position, and will see every message from now on.
    pub joined: AtomicU64,
    pub pid: AtomicU64,
    /// Stored after `identity`.
    driver: AtomicU64,
    identity: [AtomicU64; 4],
    /// Whether a stream end parks at present.
    pub parks: AtomicU64,
    /// In the producer's page: one more than the position from which every message has a preview, or zero.
    pub previews_from: AtomicU64,
    /// In the producer's page, a hint that any consumer sets: it looks at messages from its CPU.
    pub previews_wanted: AtomicU64,
    /// In the producer's page: it has shared a value, or is about to.
    pub shares: AtomicU64,

    /// One past the position of a long wait. Kernels never clear it, so check that position.
    pub waiting: AtomicU64,
    /// High half: parks passed. Low half: the timeout, in ms, of the park that the stream is at.
    pub park: AtomicU64,
    /// Slots that the consumer has borrowed and not released.
    pub held: AtomicU64,
    pub hold: HoldWords,
    /// In a consumer's page: it may take a message that starts before this without its CPU seeing it.
    pub blind_until: AtomicU64,
    /// The call that failed says so itself, so no work lies behind its kernel.
    pub fails_harmlessly: AtomicU64,
    /// A graph receives, and its program has not chosen to post ahead.
    pub is_replayed: AtomicU64,
    /// The consumer has taken its next message out of the ring, or begun to, and has not handed it over.
    pub is_gathering: AtomicU64,
    spare3: [AtomicU64; 6],

    /// A `Failure`, whose first word is stored last.
    pub failure: [AtomicU64; size_of::<Failure>() / 8],
    spare4: [AtomicU64; 6],
}

/// How a kernel that has failed holds its stream until the program knows.
#[derive(Default)]
#[repr(C)]
pub(crate) struct HoldWords {
    /// How often the program has been told. The CPU's.
    pub told: AtomicU64,
    /// What `told` was when the graph replays that now run were launched. A stream's.
    pub caught_up: AtomicU64,
    /// High half: one more than the `told` that a kernel waits to see change. Low half: its timeout in ms.
    pub held: AtomicU64,
}

/// The first failed wait of a device end.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Failure {
    pub status: u64,
    pub position: u64,
    pub message: u64,
    pub timeout_ns: u64,
    pub expected: Label,
    pub found: Label,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd)]
pub(crate) enum Driver {
    Cpu = 1,
    Stream,
    Kernel,
}

/// Where an end runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Identity {
    /// Random, because process ids repeat across containers.
    pub process: u64,
    pub mps: u64,
    /// All zeros for an end that uses no GPU.
    pub gpu: [u8; 16],
}

impl EndPage {
    pub fn declare(&self, driver: Driver, identity: &Identity) {
        write_words(&self.identity, identity);
        self.driver.store(driver as u64, Release);
    }

    /// `None` until the end is first used.
    pub fn driver(&self) -> Option<Driver> {
        let code = self.driver.load(Acquire);
        [Driver::Cpu, Driver::Stream, Driver::Kernel].into_iter().find(|driver| *driver as u64 == code)
    }

    pub fn identity(&self) -> Option<Identity> {
        self.driver().map(|_| read_words(&self.identity))
    }

    #[inline]
    pub fn failure(&self) -> Option<Failure> {
        (self.failure[0].load(Acquire) != 0).then(|| read_words(&self.failure))
    }

    /// Readies a seat's page for its next consumer.
    pub fn reset(&self) {
        self.asleep.store(0, Relaxed);
        let status = [&self.state, &self.peer_gone, &self.abort, &self.overdue, &self.quiet, &self.joined, &self.pid];
        let progress = [&self.doorbell, &self.driver, &self.parks, &self.waiting, &self.park, &self.held];
        let hold = [&self.hold.told, &self.hold.caught_up, &self.hold.held, &self.blind_until];
        let events = [&self.producer_has_event, &self.consumer_has_event];
        let ways = [&self.fails_harmlessly, &self.is_replayed, &self.is_gathering];
        for word in status.into_iter().chain(progress).chain(hold).chain(events).chain(ways).chain(&self.failure) {
            word.store(0, Relaxed);
        }
    }
}

pub(crate) fn read_words<T: Pod>(words: &[AtomicU64]) -> T {
    let mut value = T::zeroed();
    for (to, from) in bytemuck::cast_slice_mut(std::slice::from_mut(&mut value)).iter_mut().zip(words) {
        *to = from.load(Relaxed);
    }
    value
}

pub(crate) fn write_words<T: Pod>(words: &[AtomicU64], value: &T) {
    for (to, from) in words.iter().zip(bytemuck::cast_slice(std::slice::from_ref(value))) {
        to.store(*from, Relaxed);
    }
}

const _: () = assert!(size_of::<Description>() == 128 && offset_of!(PageHead, seats) == 128);
const _: () = assert!(size_of::<PageHead>() == 8320 && size_of::<EndPage>() == 768);
const _: () = assert!(offset_of!(EndPage, doorbell) == 8 && offset_of!(EndPage, state) == 128);
const _: () = assert!(offset_of!(EndPage, quiet) == 160 && offset_of!(EndPage, waiting) == 256);
const _: () = assert!(offset_of!(EndPage, hold) == 280 && offset_of!(EndPage, failure) == 384);
const _: () = assert!(offset_of!(EndPage, announced) == 64 && offset_of!(EndPage, fails_harmlessly) == 312);
