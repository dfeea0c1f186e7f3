//! Where everything lies in a ring's body: cells, gating rows, then slots.

use super::{Cell, EndPage, PageHead};
use crate::{Error, Result, limits};

/// As `cudaMalloc` aligns, so that any kernel can work on a slot in place.
const SLOT_ALIGNMENT: u64 = 256;
/// The largest page of any supported CPU.
const PAGE: usize = 64 << 10;

/// Checked when made: every offset below lies inside `body_bytes`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Geometry {
    pub capacity: u64,
    pub slot_bytes: usize,
    pub slot_stride: usize,
    pub broadcast: bool,
    gating_at: usize,
    row_bytes: usize,
    data_at: usize,
}

impl Geometry {
    pub fn new(capacity: u64, slot_bytes: u64, broadcast: bool) -> Result<Self> {
        limits::SLOTS.check(capacity)?;
        limits::SLOT_BYTES.check(slot_bytes)?;
        if !capacity.is_power_of_two() {
            return Err(Error::invalid(format!("the number of slots must be a power of two, not {capacity}")));
        }
        if slot_bytes == 0 {
            return Err(Error::invalid("the slot size must be at least one byte"));
        }
        let mut geometry = Self {
            capacity,
            // A long message then keeps its alignment from slot to slot, and a packet fits any slot.
            slot_bytes: slot_bytes.next_multiple_of(16) as usize,
            slot_stride: slot_bytes.next_multiple_of(SLOT_ALIGNMENT) as usize,
            broadcast,
            gating_at: capacity as usize * size_of::<Cell>(),
            // Two consumers never share a cache line.
            row_bytes: capacity.max(16) as usize * 8,
            data_at: 0,
        };
        geometry.data_at = (geometry.gating_at + geometry.seats() as usize * geometry.row_bytes).next_multiple_of(4096);
        limits::RING_BYTES.check(capacity * geometry.slot_stride as u64)?;
        Ok(geometry)
    }

    pub fn seats(&self) -> u32 {
        if self.broadcast { limits::CONSUMERS.most as u32 } else { 1 }
    }

    pub fn ends(&self) -> u32 {
        1 + self.seats()
    }

    #[inline]
    pub fn slot_of(&self, position: u64) -> usize {
        (position & (self.capacity - 1)) as usize
    }

    /// An empty message takes a slot too.
    #[inline]
    pub fn slots_for(&self, length: usize) -> u64 {
        if length <= self.slot_bytes { 1 } else { length.div_ceil(self.slot_bytes) as u64 }
    }

    #[inline]
    pub fn cell_offset(&self, position: u64) -> usize {
        self.slot_of(position) * size_of::<Cell>()
    }

    /// A seat that the ring does not have wraps to one that it has.
    #[inline]
    pub fn gating_offset(&self, seat: u32, position: u64) -> usize {
        self.gating_at + (seat & (self.seats() - 1)) as usize * self.row_bytes + self.slot_of(position) * 8
    }

    #[inline]
    pub fn slot_offset(&self, position: u64) -> usize {
        self.data_at + self.slot_of(position) * self.slot_stride
    }

    pub fn body_bytes(&self) -> usize {
        (self.data_at + self.capacity as usize * self.slot_stride).next_multiple_of(4096)
    }

    /// A host ring's body starts right after its host page.
    pub const PAGE_BYTES: usize = PAGE;

    /// Refuses an in-place call on more than one slot.
    #[inline]
    pub fn check_fits_slot(&self, length: usize, instead: &str) -> Result<()> {
        if length <= self.slot_bytes {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "{length} bytes do not fit one slot of {} bytes; use `{instead}`, or a ring with larger slots",
            self.slot_bytes
        )))
    }
}

const _: () = assert!(size_of::<PageHead>() + (1 + limits::CONSUMERS.most as usize) * size_of::<EndPage>() <= PAGE);
