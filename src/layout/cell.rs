//! What the producer writes for each slot besides its payload.

use std::mem::offset_of;

use bytemuck::{Pod, Zeroable};

/// A header as it lies in shared memory: unchecked.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Label {
    pub length: u64,
    /// Bits 0-7: dtype. Bits 8-15: number of dimensions plus one, or zero. Bit 16: tagged.
    /// Bits 24-31: the kind of Python value, which no receiver checks.
    pub form: u64,
    pub tag: u64,
    pub shape: [u64; 16],
}

/// Which message a slot belongs to.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct SlotHeader {
    /// The position at which the message starts.
    pub first: u64,
    pub label: Label,
}

impl SlotHeader {
    /// The part that shares a cache line with the sequence word. Only the shape lies past it.
    pub const FIXED_BYTES: usize = offset_of!(Self, label.shape);
}

#[repr(C)]
pub(crate) struct Cell {
    /// `position + 1` under the flags below, or a packet's first word.
    pub sequence: u64,
    /// The rest of a packet: 32 stamp bits over 32 data bits. Never ordinary payload.
    pub packet: [u64; 3],
    pub header: SlotHeader,
    spare: [u64; 8],
}

pub(crate) const PACKET_BYTES: usize = 16;
pub(crate) const STAMP_MASK: u64 = (1 << 56) - 1;
/// Then bits 56-62 hold the length, 32-55 the low bits of the stamp, and 0-31 data.
pub(crate) const IS_PACKET: u64 = 1 << 63;
/// The message goes on in the next slot.
pub(crate) const CONTINUES: u64 = 1 << 62;
/// A producer that failed to get this slot may have written it all the same.
pub(crate) const SPOILED: u64 = 1 << 61;
pub(crate) const SHORT_STAMP_MASK: u64 = (1 << 24) - 1;

const _: () = assert!(size_of::<Label>() == 152 && size_of::<Cell>() == 256);
const _: () = assert!(offset_of!(Cell, header.first) == 32 && offset_of!(Cell, header.label) == 40);
const _: () = assert!(offset_of!(Cell, header) + SlotHeader::FIXED_BYTES == 64);
