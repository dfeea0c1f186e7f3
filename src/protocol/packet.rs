//! A small message with no fence: every word carries its own stamp. The first two words hold
//! 8 bytes, so that a GPU takes those in one load.

use std::sync::atomic::Ordering::Relaxed;

use super::{Memory, Stop, Word};
use crate::layout::{IS_PACKET, PACKET_BYTES, SHORT_STAMP_MASK};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Packet {
    data: [u32; PACKET_BYTES / 4],
    length: usize,
}

impl Packet {
    #[inline]
    pub fn new(payload: &[u8]) -> Self {
        let mut packet = Self { data: [0; _], length: payload.len() };
        bytemuck::bytes_of_mut(&mut packet.data)[..payload.len()].copy_from_slice(payload);
        packet
    }

    #[inline]
    pub fn payload(&self) -> &[u8] {
        &bytemuck::bytes_of(&self.data)[..self.length]
    }

    /// Words after the sequence word.
    #[inline]
    fn extra_words(&self) -> usize {
        if self.length > 8 { 3 } else { 1 }
    }
}

#[inline]
fn stamp<M: Memory>(position: u64) -> u64 {
    (position + 1) & ((1 << M::PACKET_STAMP_BITS) - 1)
}

/// The last lap of each half of the stamp's range rewrites every packet word, so none lives to see
/// its stamp come round.
#[inline]
pub(super) fn is_scrub_lap<M: Memory>(memory: &M, position: u64) -> bool {
    let capacity = memory.geometry().capacity;
    (position + capacity) % (1 << (M::PACKET_STAMP_BITS - 1)) < capacity
}

pub(super) fn scrub<M: Memory>(memory: &M, position: u64) {
    for index in 0..3 {
        memory.store(Word::Packet(position, index), stamp::<M>(position) << 32, Relaxed);
    }
}

/// A joiner needs whole stamps, so a broadcast ring carries no packets.
#[inline]
pub(super) fn may_pack(memory: &impl Memory, position: u64) -> bool {
    !memory.geometry().broadcast && !is_scrub_lap(memory, position)
}

#[inline]
pub(super) fn stamp_packet<M: Memory>(memory: &M, position: u64, packet: &Packet) {
    for index in 0..packet.extra_words() {
        let word = stamp::<M>(position) << 32 | u64::from(packet.data[index + 1]);
        memory.store(Word::Packet(position, index), word, Relaxed);
    }
    let head = IS_PACKET | (packet.length as u64) << 56 | ((position + 1) & SHORT_STAMP_MASK) << 32;
    memory.store(Word::Sequence(position), head | u64::from(packet.data[0]), Relaxed);
}

/// `head` is the slot's sequence word, and has `IS_PACKET` set.
#[inline]
pub(super) fn poll_packet<M: Memory>(memory: &M, position: u64, head: u64) -> Result<Option<Packet>, Stop> {
    if ((head >> 32) ^ (position + 1)) & SHORT_STAMP_MASK != 0 {
        return Ok(None);
    }
    let mut packet = Packet { data: [head as u32, 0, 0, 0], length: (head >> 56) as usize & 0x7f };
    if packet.length > PACKET_BYTES {
        return Err(Stop::Corrupt("a packet longer than packets can be"));
    }
    for index in 0..packet.extra_words() {
        let word = memory.load(Word::Packet(position, index), Relaxed);
        if word >> 32 != stamp::<M>(position) {
            return Ok(None);
        }
        packet.data[index + 1] = word as u32;
    }
    Ok(Some(packet))
}
