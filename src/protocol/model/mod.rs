//! loom runs the protocol over this memory. Headers and payloads are `UnsafeCell`s: as atomics, they
//! would let a release that is too weak pass.

mod races;

use std::sync::Arc;
use std::sync::atomic::Ordering::{self, AcqRel, Relaxed, SeqCst};
use std::time::Duration;

use bytemuck::Zeroable;
use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::sync::{Condvar, Mutex};

use super::{Edge, Memory, Word};
use crate::layout::{ASLEEP, End, Geometry, Label, SlotHeader};

const SLOT_BYTES: usize = 32;
const SEATS: usize = 2;

struct Slot {
    sequence: AtomicU64,
    packet: [AtomicU64; 3],
    gating: [AtomicU64; SEATS],
    header: UnsafeCell<SlotHeader>,
    payload: UnsafeCell<[u8; SLOT_BYTES]>,
}

#[derive(Default)]
struct Page {
    asleep: AtomicU64,
    state: AtomicU64,
    peer_gone: AtomicU64,
    futex: (Mutex<()>, Condvar),
}

/// The one ordering to weaken, and the edge that it belongs to.
type Weakness = Option<(Edge, Ordering)>;

struct Model {
    geometry: Geometry,
    slots: Vec<Slot>,
    seats: AtomicU64,
    pages: [Page; 1 + SEATS],
    weakness: Weakness,
}

// SAFETY: loom reports every unordered access to a cell.
unsafe impl Sync for Model {}

/// Explores `race` on a fresh ring of `capacity` slots.
fn explore(capacity: u64, broadcast: bool, weakness: Weakness, race: impl Fn(Arc<Model>) + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    // LOOM_MAX_PREEMPTIONS goes deeper.
    builder.preemption_bound.get_or_insert(2);
    builder.check(move || {
        let slot = |_| Slot {
            sequence: Default::default(),
            packet: Default::default(),
            gating: Default::default(),
            header: UnsafeCell::new(SlotHeader::zeroed()),
            payload: UnsafeCell::new([0; _]),
        };
        let geometry = Geometry::new(capacity, SLOT_BYTES as u64, broadcast).unwrap();
        let slots = (0..capacity).map(slot).collect();
        race(Arc::new(Model { geometry, slots, seats: Default::default(), pages: Default::default(), weakness }));
    });
}

impl Model {
    fn slot(&self, position: u64) -> &Slot {
        &self.slots[self.geometry.slot_of(position)]
    }

    /// `None` for the words that only a GPU or `inspect` reads.
    fn word(&self, word: Word) -> Option<&AtomicU64> {
        Some(match word {
            Word::Sequence(position) => &self.slot(position).sequence,
            Word::Packet(position, index) => &self.slot(position).packet[index],
            Word::Gating(seat, position) => &self.slot(position).gating[seat as usize],
            Word::Seats => &self.seats,
            Word::Asleep(end) => &self.pages[end.0 as usize].asleep,
            Word::State(end) => &self.pages[end.0 as usize].state,
            Word::PeerGone(end) => &self.pages[end.0 as usize].peer_gone,
            Word::Doorbell(_) | Word::Quiet(_) | Word::Waiting(_) => return None,
        })
    }
}

impl Memory for Model {
    const PACKET_STAMP_BITS: u32 = 3;

    fn geometry(&self) -> &Geometry {
        &self.geometry
    }

    fn load(&self, word: Word, order: Ordering) -> u64 {
        self.word(word).map_or(0, |word| word.load(order))
    }

    fn store(&self, word: Word, value: u64, order: Ordering) {
        match (word, self.word(word)) {
            // loom keeps two threads' plain stores to one word in no single order, as hardware does,
            // so a sleeper could read a clear that its own store had replaced. A swap has that order.
            (Word::Asleep(_), Some(asleep)) => _ = asleep.swap(value, order),
            (_, Some(word)) => word.store(value, order),
            (_, None) => {}
        }
    }

    fn fence(&self, order: Ordering) {
        loom::sync::atomic::fence(order);
    }

    fn order(&self, edge: Edge, order: Ordering) -> Ordering {
        match order {
            _ if self.weakness != Some((edge, order)) => order,
            SeqCst => AcqRel,
            _ => Relaxed,
        }
    }

    fn write_header(&self, position: u64, first: u64, label: &Label) {
        // SAFETY: loom checks the access.
        self.slot(position).header.with_mut(|header| unsafe { *header = SlotHeader { first, label: *label } });
    }

    fn read_header(&self, position: u64) -> SlotHeader {
        // SAFETY: loom checks the access.
        self.slot(position).header.with(|header| unsafe { *header })
    }

    fn write_payload(&self, position: u64, offset: usize, from: &[u8]) {
        // SAFETY: loom checks the access.
        self.slot(position)
            .payload
            .with_mut(|slot| unsafe { &mut *slot }[offset..][..from.len()].copy_from_slice(from));
    }

    fn read_payload(&self, position: u64, offset: usize, to: &mut [u8]) {
        // SAFETY: loom checks the access.
        self.slot(position).payload.with(|slot| to.copy_from_slice(&unsafe { &*slot }[offset..][..to.len()]));
    }

    fn is_faulty(&self) -> bool {
        false
    }

    fn lookahead(&self) -> u64 {
        self.geometry.capacity
    }

    fn spins(&self) -> u32 {
        1
    }

    fn pace(&self, _: End, _: Duration) -> Option<Duration> {
        Some(Duration::MAX)
    }

    /// It never times out, so a lost wake-up is a deadlock that loom reports.
    fn sleep(&self, end: End, _: Duration) {
        let page = &self.pages[end.0 as usize];
        let guard = page.futex.0.lock().unwrap();
        if page.asleep.load(Relaxed) == ASLEEP {
            drop(page.futex.1.wait(guard));
        }
    }

    fn wake(&self, end: End) {
        let (lock, sleepers) = &self.pages[end.0 as usize].futex;
        let _guard = lock.lock().unwrap();
        sleepers.notify_all();
    }
}
