//! A small message with no fence: every word carries its own stamp. The first two words hold
//! 8 bytes, so that a GPU takes those in one load.

use std::sync::atomic::Ordering::Relaxed;

use super::{Memory, Stop, Word};
use crate::layout::{IS_PACKET, PACKET_BYTES, SHORT_STAMP_MASK, STAMP_MASK};

const LOW_HALF: u64 = 0xffff_ffff;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Packet {
    data: [u64; PACKET_BYTES / 8],
    length: usize,
}

impl Packet {
    #[inline]
    pub fn new(payload: &[u8]) -> Self {
        // One word stays in a register, where any other length costs a call to `memcpy`.
        if let Ok(word) = payload.try_into() {
            return Self { data: [u64::from_le_bytes(word), 0], length: 8 };
        }
        let mut packet = Self { data: [0; _], length: payload.len() };
        bytemuck::bytes_of_mut(&mut packet.data)[..payload.len()].copy_from_slice(payload);
        packet
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.length
    }

    #[inline]
    pub fn payload(&self) -> &[u8] {
        &bytemuck::bytes_of(&self.data)[..self.length]
    }

    /// `buffer` has the packet's length.
    #[inline]
    pub fn copy_to(self, buffer: &mut [u8]) {
        match <&mut [u8; 8]>::try_from(&mut *buffer) {
            Ok(word) => *word = self.data[0].to_le_bytes(),
            Err(_) => buffer.copy_from_slice({ self }.payload()),
        }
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

/// The high half of a packet's sequence word.
#[inline]
fn mark(position: u64, length: usize) -> u64 {
    IS_PACKET >> 32 | (length as u64) << 24 | (position + 1) & SHORT_STAMP_MASK
}

#[inline(always)]
pub(super) fn stamp_packet<M: Memory>(memory: &M, position: u64, packet: &Packet) {
    let put =
        |index, data: u64| memory.store(Word::Packet(position, index), stamp::<M>(position) << 32 | data, Relaxed);
    let [low, high] = packet.data;
    if packet.length > 8 {
        put(1, high & LOW_HALF);
        put(2, high >> 32);
    }
    put(0, low >> 32);
    memory.store(Word::Sequence(position), mark(position, packet.length) << 32 | low & LOW_HALF, Relaxed);
}

/// A short wait for a packet of exactly `length` bytes that does nothing else, so that it all stays
/// in registers. `poll_slot` deals with the rest.
#[inline(always)]
pub(super) fn catch_packet(memory: &impl Memory, position: u64, length: usize) -> Option<Packet> {
    for _ in 0..memory.spins() {
        let head = memory.load(Word::Sequence(position), Relaxed);
        if head >> 32 == mark(position, length) {
            return read_packet(memory, position, head, length);
        }
        if head & STAMP_MASK == position + 1 {
            break;
        }
        std::hint::spin_loop();
    }
    None
}

/// `head` is the slot's sequence word, and has `IS_PACKET` set.
#[inline]
pub(super) fn poll_packet(memory: &impl Memory, position: u64, head: u64) -> Result<Option<Packet>, Stop> {
    if ((head >> 32) ^ (position + 1)) & SHORT_STAMP_MASK != 0 {
        return Ok(None);
    }
    let length = (head >> 56) as usize & 0x7f;
    if length > PACKET_BYTES {
        return Err(Stop::Corrupt("a packet longer than packets can be"));
    }
    Ok(read_packet(memory, position, head, length))
}

#[inline(always)]
fn read_packet<M: Memory>(memory: &M, position: u64, head: u64, length: usize) -> Option<Packet> {
    let get = |index| {
        let word = memory.load(Word::Packet(position, index), Relaxed);
        (word >> 32 == stamp::<M>(position)).then_some(word & LOW_HALF)
    };
    let data = [head & LOW_HALF | get(0)? << 32, if length > 8 { get(1)? | get(2)? << 32 } else { 0 }];
    Some(Packet { data, length })
}
