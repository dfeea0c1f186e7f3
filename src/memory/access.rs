//! The protocol's view of a mapped ring.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytemuck::Zeroable;

use super::RingMemory;
use super::device_body::Spot;
use crate::header::dims;
use crate::layout::{ASLEEP, Cell, Driver, End, Geometry, Label, SlotHeader};
use crate::os::futex;
use crate::protocol::{Memory, Word, peers};
use crate::wait::back_off;

enum Place<'a> {
    Host(&'a AtomicU64),
    Device(&'a super::DeviceBody, Spot),
}

impl RingMemory {
    /// Whether every peer of `end` wakes it when it has news.
    pub fn will_wake(&self, end: End) -> bool {
        peers(self, end).all(|peer| matches!(self.page(peer).driver(), None | Some(Driver::Cpu)))
    }

    #[inline(always)]
    fn place(&self, word: Word) -> Place<'_> {
        let geometry = &self.info.geometry;
        let offset = match word {
            Word::Sequence(position) => geometry.cell_offset(position),
            Word::Packet(position, index) => geometry.cell_offset(position) + offset_of!(Cell, packet) + index % 3 * 8,
            Word::Gating(seat, position) => geometry.gating_offset(seat, position),
            Word::Seats => return Place::Host(&self.head().seats[0][0]),
            Word::Doorbell(end) => return Place::Host(&self.page(end).doorbell),
            Word::Quiet(end) => return Place::Host(&self.page(end).quiet),
            Word::State(end) => return Place::Host(&self.page(end).state),
            Word::PeerGone(end) => return Place::Host(&self.page(end).peer_gone),
            Word::Waiting(end) => return Place::Host(&self.page(end).waiting),
            Word::Asleep(_) => unreachable!("a futex word has 32 bits"),
        };
        match &self.device {
            // SAFETY: the geometry puts an aligned word there, which every peer accesses atomically.
            None => Place::Host(unsafe { AtomicU64::from_ptr(self.host_address(offset).cast()) }),
            Some(body) => match word {
                Word::Gating(_, position) if body.guest_row.get().is_some() => {
                    Place::Device(body, Spot::GuestRow(geometry.slot_of(position) * 8))
                }
                _ => Place::Device(body, Spot::Body(offset)),
            },
        }
    }

    /// # Safety
    /// The range must lie inside the body.
    #[inline(always)]
    unsafe fn read(&self, offset: usize, to: &mut [u8]) {
        match &self.device {
            // SAFETY: the caller's promise, and the stamp gave this side the range.
            None => unsafe { self.host_address(offset).copy_to_nonoverlapping(to.as_mut_ptr(), to.len()) },
            // SAFETY: the caller's promise.
            Some(body) => unsafe { body.read(Spot::Body(offset), to) },
        }
    }

    /// # Safety
    /// The range must lie inside the body.
    #[inline(always)]
    unsafe fn write(&self, offset: usize, from: &[u8]) {
        match &self.device {
            // SAFETY: the caller's promise, and credit gave this side the range.
            None => unsafe { self.host_address(offset).copy_from_nonoverlapping(from.as_ptr(), from.len()) },
            // SAFETY: the caller's promise, and the protocol stamps a slot right after it writes it.
            Some(body) => unsafe { body.write(offset, from) },
        }
    }

    #[inline]
    fn payload_offset(&self, position: u64, offset: usize, len: usize) -> usize {
        assert!(offset + len <= self.info.geometry.slot_bytes);
        self.info.geometry.slot_offset(position) + offset
    }
}

impl Memory for RingMemory {
    #[inline]
    fn geometry(&self) -> &Geometry {
        &self.info.geometry
    }

    #[inline(always)]
    fn load(&self, word: Word, order: Ordering) -> u64 {
        if let Word::Asleep(end) = word {
            return self.page(end).asleep.load(order).into();
        }
        match self.place(word) {
            Place::Host(word) => word.load(order),
            Place::Device(body, spot) => {
                let mut value = 0;
                // SAFETY: the geometry puts a word there.
                unsafe { body.read(spot, bytemuck::bytes_of_mut(&mut value)) };
                value
            }
        }
    }

    #[inline(always)]
    fn store(&self, word: Word, value: u64, order: Ordering) {
        if let Word::Asleep(end) = word {
            return self.page(end).asleep.store(value as u32, order);
        }
        if let Word::Seats = word {
            return self.head().seats.iter().for_each(|line| line[0].store(value, order));
        }
        match self.place(word) {
            Place::Host(word) => word.store(value, order),
            // SAFETY: the geometry puts a word there.
            Place::Device(body, spot) => unsafe { body.store(spot, value) },
        }
    }

    #[inline(always)]
    fn fence(&self, order: Ordering) {
        std::sync::atomic::fence(order);
    }

    #[inline]
    fn write_header(&self, position: u64, first: u64, label: &Label) {
        let header = SlotHeader { first, label: *label };
        let (fixed, shape) = bytemuck::bytes_of(&header).split_at(SlotHeader::FIXED_BYTES);
        let offset = self.info.geometry.cell_offset(position) + offset_of!(Cell, header);
        // SAFETY: a cell holds a whole header.
        unsafe { self.write(offset, fixed) };
        if let Some(dims @ 1..) = dims(label.form) {
            // SAFETY: as above.
            unsafe { self.write(offset + fixed.len(), &shape[..dims * 8]) };
        }
    }

    #[inline]
    fn read_header(&self, position: u64) -> SlotHeader {
        let mut header = SlotHeader::zeroed();
        let offset = self.info.geometry.cell_offset(position) + offset_of!(Cell, header);
        // SAFETY: a cell holds a whole header.
        unsafe { self.read(offset, &mut bytemuck::bytes_of_mut(&mut header)[..SlotHeader::FIXED_BYTES]) };
        if dims(header.label.form).is_some() {
            // SAFETY: as above.
            unsafe { self.read(offset + SlotHeader::FIXED_BYTES, bytemuck::bytes_of_mut(&mut header.label.shape)) };
        }
        header
    }

    #[inline]
    fn write_payload(&self, position: u64, offset: usize, from: &[u8]) {
        // SAFETY: `payload_offset` checks the range against the slot.
        unsafe { self.write(self.payload_offset(position, offset, from.len()), from) }
    }

    #[inline]
    fn read_payload(&self, position: u64, offset: usize, to: &mut [u8]) {
        // SAFETY: `payload_offset` checks the range against the slot.
        unsafe { self.read(self.payload_offset(position, offset, to.len()), to) }
    }

    #[inline]
    fn is_faulty(&self) -> bool {
        self.device.as_ref().is_some_and(|body| body.fault.get().is_some())
    }

    #[inline]
    fn lookahead(&self) -> u64 {
        if self.device.is_some() { 1 } else { 64 }
    }

    #[inline]
    fn spins(&self) -> u32 {
        // Some 10 µs either way: a load from GPU memory takes about 7.
        if self.device.is_some() { 1 } else { 256 }
    }

    fn pace(&self, end: End, waited: Duration) -> Option<Duration> {
        back_off(waited, self.will_wake(end))
    }

    fn sleep(&self, end: End, limit: Duration) {
        futex::wait(&self.page(end).asleep, ASLEEP as u32, limit);
    }

    /// Every kind of waiter, since the one that set the word may have given way to another by now.
    #[cold]
    fn wake(&self, end: End) {
        self.raise_event(end);
        futex::wake(&self.page(end).asleep);
        if let Some(wake_fd) = self.wake_fd.get().filter(|_| !end.is_producer()) {
            wake_fd.raise_event();
        }
    }
}
