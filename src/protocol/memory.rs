use std::sync::atomic::Ordering;
use std::time::Duration;

use crate::layout::{End, Geometry, Label, SlotHeader};

/// A shared word. A position stands for its slot.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Word {
    Sequence(u64),
    Packet(u64, usize),
    Gating(u32, u64),
    Seats,
    Asleep(End),
    Doorbell(End),
    Quiet(End),
    State(End),
    PeerGone(End),
    Waiting(End),
}

/// One side of a happens-before edge that `docs/protocol.md` names.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Edge {
    Filled,
    Drained,
    Closed,
    Gone,
    WakeWaker,
    WakeSleeper,
    SeatedProducer,
    SeatedMonitor,
    Unseated,
}

/// All that the protocol needs from a ring.
pub(crate) trait Memory {
    /// The model shortens it, to reach the wrap.
    const PACKET_STAMP_BITS: u32 = 32;

    fn geometry(&self) -> &Geometry;
    fn load(&self, word: Word, order: Ordering) -> u64;
    fn store(&self, word: Word, value: u64, order: Ordering);
    fn fence(&self, order: Ordering);

    /// The model weakens one edge at a time here, to show that each is needed.
    #[inline]
    fn order(&self, _: Edge, order: Ordering) -> Ordering {
        order
    }

    fn write_header(&self, position: u64, first: u64, label: &Label);
    fn read_header(&self, position: u64) -> SlotHeader;
    fn write_payload(&self, position: u64, offset: usize, from: &[u8]);
    fn read_payload(&self, position: u64, offset: usize, to: &mut [u8]);

    /// Whether an access has failed. Loads mean nothing from then on.
    fn is_faulty(&self) -> bool;
    /// How many words it is worth loading on the chance that they will be needed.
    fn lookahead(&self) -> u64;
    /// How many polls a wait makes before it reads the clock.
    fn spins(&self) -> u32;
    /// The longest that `end` may sleep after waiting this long, or `None` to poll again.
    fn pace(&self, end: End, waited: Duration) -> Option<Duration>;
    /// Returns at once unless `end`'s `Asleep` word is `ASLEEP`.
    fn sleep(&self, end: End, limit: Duration);
    fn wake(&self, end: End);
}
