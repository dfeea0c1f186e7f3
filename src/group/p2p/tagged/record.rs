//! What crosses a route. Each message of its host ring is a *record*: an envelope, which describes one piece of a message.
//!
//! A piece from host memory follows its envelope. A piece from a GPU is the next message of the route's GPU ring, and its
//! envelope announces that the send has been queued.

use bytemuck::{Pod, Zeroable};

use super::buffer::Element;
use crate::layout::Identity;
use crate::{RingSpec, limits};

pub(super) const SLOTS: usize = 16;
pub(super) const HOST_PIECE_BYTES: usize = 64 << 10;
/// Half of a GPU ring, so that one piece can be written while another is read.
pub(super) const GPU_PIECE_BYTES: usize = 16 << 20;
pub(super) const ENVELOPE_BYTES: usize = size_of::<Envelope>();

pub(super) const PIECE_FOLLOWS: u64 = 1;
pub(super) const PIECE_ON_GPU: u64 = 2;
/// It has no piece. The receiver offers the route's GPU rings, if it can, before it releases this record.
pub(super) const ASKS_FOR_RINGS: u64 = 3;
/// The same, from a sender that could not reach those. These lie in host memory.
pub(super) const ASKS_FOR_PINNED_RINGS: u64 = 4;

pub(super) fn host_ring() -> RingSpec {
    RingSpec::new().slots(SLOTS).slot_bytes(ENVELOPE_BYTES + HOST_PIECE_BYTES)
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Envelope {
    pub kind: u64,
    pub tag: u64,
    pub message_bytes: usize,
    /// Where the piece starts in its message.
    pub offset: usize,
    pub piece_bytes: usize,
    pub element: Element,
    /// Only in a request for rings.
    pub sender: Identity,
    /// Starts the piece on a cache line.
    pub padding: u64,
}

const _: () = assert!(ENVELOPE_BYTES == 128);

impl Envelope {
    /// The length of the record as a ring message.
    pub fn record_bytes(&self) -> usize {
        ENVELOPE_BYTES + if self.kind == PIECE_FOLLOWS { self.piece_bytes } else { 0 }
    }

    pub fn is_last(&self) -> bool {
        self.offset + self.piece_bytes == self.message_bytes
    }

    /// Whether a sender could have written it. If so, its piece lies inside its message and its ring.
    pub fn is_sound(&self, record_bytes: usize) -> bool {
        let most = match self.kind {
            PIECE_FOLLOWS => HOST_PIECE_BYTES,
            PIECE_ON_GPU => GPU_PIECE_BYTES,
            ASKS_FOR_RINGS | ASKS_FOR_PINNED_RINGS => 0,
            _ => return false,
        };
        self.message_bytes as u64 <= limits::MESSAGE_BYTES.most
            && self.message_bytes.checked_sub(self.offset).is_some_and(|left| self.piece_bytes == left.min(most))
            && self.record_bytes() == record_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_gpu(message_bytes: usize, offset: usize, piece_bytes: usize) -> Envelope {
        Envelope { kind: PIECE_ON_GPU, message_bytes, offset, piece_bytes, ..Envelope::zeroed() }
    }

    #[test]
    fn a_piece_that_leaves_its_message_or_its_ring_is_refused() {
        let is_sound = |envelope: Envelope| envelope.is_sound(envelope.record_bytes());
        assert!(is_sound(on_gpu(20 << 20, 0, 16 << 20)) && is_sound(on_gpu(20 << 20, 16 << 20, 4 << 20)));
        assert!(!is_sound(on_gpu(20 << 20, 0, 20 << 20)));
        assert!(!is_sound(on_gpu(100, 50, 51)));
        assert!(!is_sound(on_gpu(100, usize::MAX, 1)));
        assert!(!is_sound(Envelope { kind: 9, ..on_gpu(1, 0, 1) }));
        assert!(!Envelope { kind: PIECE_FOLLOWS, ..on_gpu(8, 0, 8) }.is_sound(ENVELOPE_BYTES));
    }
}
