//! What crosses a route. Each ring message is a *record*: an envelope, which describes one piece of a message.
//!
//! A piece from host memory follows its envelope. A piece from a GPU lies in the route's GPU ring, whose
//! slots go with the host ring's: the record takes as many slots as its piece, and releasing it frees both.

use bytemuck::{Pod, Zeroable};

use super::buffer::Element;
use crate::{RingSpec, limits};

pub(super) const SLOTS: usize = 16;
pub(super) const HOST_PIECE_BYTES: usize = 64 << 10;
pub(super) const ENVELOPE_BYTES: usize = size_of::<Envelope>();
const HOST_SLOT_BYTES: usize = ENVELOPE_BYTES + HOST_PIECE_BYTES;
const GPU_SLOT_BYTES: usize = 2 << 20;
pub(super) const GPU_RING_BYTES: usize = SLOTS * GPU_SLOT_BYTES;
/// Half of the ring, so that one piece can be written while another is read.
const MOST_GPU_SLOTS: usize = SLOTS / 2;

pub(super) const PIECE_FOLLOWS: u64 = 1;
pub(super) const PIECE_ON_GPU: u64 = 2;
/// It has no piece. The receiver offers a GPU ring, if it can, before it releases this record.
pub(super) const ASKS_FOR_GPU_RING: u64 = 3;

pub(super) fn host_ring() -> RingSpec {
    RingSpec::new().slots(SLOTS).slot_bytes(HOST_SLOT_BYTES)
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
    /// Starts the piece on a cache line.
    pub padding: [u64; 5],
}

const _: () = assert!(ENVELOPE_BYTES == 128);

impl Envelope {
    /// The slots that the record takes.
    pub fn slots(&self) -> usize {
        if self.kind == PIECE_ON_GPU { self.piece_bytes.div_ceil(GPU_SLOT_BYTES).max(1) } else { 1 }
    }

    /// The length of the record as a ring message.
    pub fn record_bytes(&self) -> usize {
        ENVELOPE_BYTES
            + if self.kind == PIECE_FOLLOWS { self.piece_bytes } else { (self.slots() - 1) * HOST_SLOT_BYTES }
    }

    pub fn is_last(&self) -> bool {
        self.offset + self.piece_bytes == self.message_bytes
    }

    /// Whether a sender could have written it at `position`. If so, its piece lies inside its message and its ring.
    pub fn is_sound(&self, position: u64, record_bytes: usize) -> bool {
        let most = match self.kind {
            PIECE_FOLLOWS => HOST_PIECE_BYTES,
            PIECE_ON_GPU => most_on_gpu(position),
            ASKS_FOR_GPU_RING => 0,
            _ => return false,
        };
        self.message_bytes as u64 <= limits::MESSAGE_BYTES.most
            && self.message_bytes.checked_sub(self.offset).is_some_and(|left| self.piece_bytes == left.min(most))
            && self.record_bytes() == record_bytes
    }
}

/// The longest piece that can start at `position` of a GPU ring. None wraps round.
pub(super) fn most_on_gpu(position: u64) -> usize {
    (GPU_RING_BYTES - gpu_offset(position)).min(MOST_GPU_SLOTS * GPU_SLOT_BYTES)
}

pub(super) fn gpu_offset(position: u64) -> usize {
    position as usize % SLOTS * GPU_SLOT_BYTES
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_gpu(message_bytes: usize, offset: usize, piece_bytes: usize) -> Envelope {
        Envelope { kind: PIECE_ON_GPU, message_bytes, offset, piece_bytes, ..Envelope::zeroed() }
    }

    #[test]
    fn a_gpu_piece_takes_the_same_slots_in_both_rings() {
        let geometry = host_ring().geometry().unwrap();
        for first in 0..SLOTS as u64 {
            let (message_bytes, mut position, mut offset) = (70_000_001, first, 0);
            while offset < message_bytes {
                let envelope = on_gpu(message_bytes, offset, most_on_gpu(position).min(message_bytes - offset));
                assert!(envelope.is_sound(position, envelope.record_bytes()));
                assert_eq!(geometry.slots_for(envelope.record_bytes()), envelope.slots() as u64);
                assert!(envelope.piece_bytes <= envelope.slots() * GPU_SLOT_BYTES);
                assert!(gpu_offset(position) + envelope.piece_bytes <= GPU_RING_BYTES);
                (position, offset) = (position + envelope.slots() as u64, offset + envelope.piece_bytes);
            }
        }
    }

    #[test]
    fn a_piece_that_leaves_its_message_or_its_ring_is_refused() {
        let is_sound = |envelope: Envelope, position| envelope.is_sound(position, envelope.record_bytes());
        assert!(is_sound(on_gpu(4 << 20, 0, 4 << 20), 14));
        assert!(!is_sound(on_gpu(4 << 20, 0, 4 << 20), 15));
        assert!(!is_sound(on_gpu(100, 50, 51), 0));
        assert!(!is_sound(on_gpu(100, usize::MAX, 1), 0));
        assert!(!is_sound(Envelope { kind: 9, ..on_gpu(1, 0, 1) }, 0));
        assert!(!Envelope { kind: PIECE_FOLLOWS, ..on_gpu(8, 0, 8) }.is_sound(0, ENVELOPE_BYTES));
    }
}
