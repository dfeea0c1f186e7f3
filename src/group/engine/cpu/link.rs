//! What two ranks on the CPU share: a section of each one's inbox, with two stamps and a buffer.
//!
//! The two ranks swap the buffers every round. So a rank fills the buffer that it has just read, which is
//! still in its own cache, and which the other rank leaves alone until the next stamp. src/group/engine/model/
//! checks that with loom.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::group::control::section_of;
use crate::group::plan::Call;
use crate::os::Mapping;

/// `benches/all_reduce.py` set it.
pub(super) const PIECE_BYTES: usize = 128 << 10;

/// Two ranks are never more than a round apart, so odd and even rounds have a stamp each.
type Stamps = [Stamp; 2];

const SECTION_BYTES: usize = size_of::<Stamps>() + PIECE_BYTES;

#[repr(C, align(128))]
struct Stamp {
    round: AtomicU64,
    call: AtomicU64,
}

pub(super) fn inbox_bytes(size: usize) -> usize {
    (size - 1).max(1) * SECTION_BYTES
}

struct Section {
    _inbox: Arc<Mapping>,
    start: u64,
}

impl Section {
    fn new(inbox: Arc<Mapping>, sender: usize, owner: usize) -> Self {
        let offset = section_of(sender, owner) * SECTION_BYTES;
        assert!(offset + SECTION_BYTES <= inbox.len());
        Self { start: inbox.start() as u64 + offset as u64, _inbox: inbox }
    }

    #[inline]
    fn stamp(&self, round: u64) -> &Stamp {
        // SAFETY: `new` checked that the section is mapped, and it starts with aligned atomics.
        let stamps = unsafe { &*(self.start as *const Stamps) };
        &stamps[round as usize % 2]
    }
}

pub(super) struct Link {
    outbound: Section,
    inbound: Section,
    /// Counted from 1, since a stamp starts at 0.
    round: u64,
    /// The addresses to fill and to read in this round.
    buffers: [u64; 2],
    /// The last round's reduction has put this round's piece in place.
    pub is_filled: bool,
}

impl Link {
    pub fn new((rank, own_inbox): (usize, Arc<Mapping>), (peer, peer_inbox): (usize, Arc<Mapping>)) -> Self {
        let (outbound, inbound) = (Section::new(peer_inbox, rank, peer), Section::new(own_inbox, peer, rank));
        let buffers = [&outbound, &inbound].map(|section| section.start + size_of::<Stamps>() as u64);
        Self { outbound, inbound, round: 1, buffers, is_filled: false }
    }

    /// Where this round's piece goes.
    #[inline]
    pub fn buffer_to_fill(&self) -> u64 {
        self.buffers[0]
    }

    #[inline]
    pub fn stamp(&self, call: Call) {
        let stamp = self.outbound.stamp(self.round);
        stamp.call.store(call.0, Relaxed);
        // FILLED and DRAINED: this round's piece, and the reads of the last, come before the stamp.
        stamp.round.store(self.round, Release);
    }

    /// The peer's call, once it has stamped this round.
    #[inline]
    pub fn arrival(&self) -> Option<Call> {
        let stamp = self.inbound.stamp(self.round);
        // FILLED: once the stamp is this round's, so are the call and the piece.
        (stamp.round.load(Acquire) == self.round).then(|| Call(stamp.call.load(Relaxed)))
    }

    /// Ends the round after the peer's arrival, and gives the address of its piece.
    #[inline]
    pub fn finish_round(&mut self) -> u64 {
        self.round += 1;
        self.buffers.reverse();
        self.buffers[0]
    }
}
