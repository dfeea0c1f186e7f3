//! A consumer's steps.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use super::packet::{self, Packet};
use super::{Edge, Memory, Run, Stop, Word, notify, wait_until};
use crate::Header;
use crate::layout::{CONTINUES, End, IS_PACKET, PACKET_BYTES, SPOILED, STAMP_MASK};

/// A published slot.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Arrival {
    Packet(Packet),
    Slot { continues: bool },
}

impl Arrival {
    fn continues(&self) -> bool {
        matches!(self, Self::Slot { continues: true })
    }
}

/// `position` must be one that its consumer has not released.
#[inline(always)]
pub(crate) fn poll_slot(memory: &impl Memory, position: u64) -> Result<Option<Arrival>, Stop> {
    // FILLED: once the stamp is ours, so is the payload.
    let word = memory.load(Word::Sequence(position), memory.order(Edge::Filled, Acquire));
    if word & IS_PACKET != 0 {
        return Ok(packet::poll_packet(memory, position, word)?.map(Arrival::Packet));
    }
    match (word & STAMP_MASK).cmp(&(position + 1)) {
        std::cmp::Ordering::Less => Ok(None),
        std::cmp::Ordering::Equal => Ok(Some(Arrival::Slot { continues: word & CONTINUES != 0 })),
        std::cmp::Ordering::Greater => Err(Stop::Corrupt("a stamp from a lap that has not begun")),
    }
}

/// Whether a producer whose in-place reservation failed may have written over what was just read.
#[inline]
pub(crate) fn is_spoiled(memory: &impl Memory, position: u64) -> bool {
    memory.fence(Acquire);
    memory.load(Word::Sequence(position), Relaxed) == SPOILED
}

/// Fails if the slot `is_spoiled`.
#[inline]
pub(crate) fn release_slot(memory: &impl Memory, end: End, position: u64) -> Result<(), Stop> {
    let spoiled = is_spoiled(memory, position);
    open_gate(memory, end, position, position + 1);
    if spoiled { Err(Stop::PeerDied) } else { Ok(()) }
}

#[inline]
fn open_gate(memory: &impl Memory, end: End, position: u64, released: u64) {
    // DRAINED: the payload is read before the gate opens.
    memory.store(Word::Gating(end.seat(), position), released, memory.order(Edge::Drained, Release));
}

pub(crate) struct Reader {
    pub end: End,
    /// The position at which the next message starts.
    pub cursor: u64,
}

impl Reader {
    /// Starts at `start` without looking at anything before it.
    pub fn starting_at(memory: &impl Memory, end: End, start: u64) -> Self {
        (0..memory.geometry().capacity).for_each(|slot| open_gate(memory, end, slot, start));
        notify(memory, end);
        Self { end, cursor: start }
    }

    /// Starts at the next message of a broadcast ring whose monitor has just seated `end`.
    pub fn join(memory: &impl Memory, end: End, start: u64, timeout: Duration) -> Result<Self, Stop> {
        // SEATED: these loads follow the monitor's fence, through its answer on the socket.
        let stamps = (0..memory.geometry().capacity).map(|slot| memory.load(Word::Sequence(slot), Relaxed));
        let highest = stamps.fold(start, |best, word| if word & STAMP_MASK > best & STAMP_MASK { word } else { best });
        let mut reader = Self::starting_at(memory, end, highest & STAMP_MASK);
        let mut mid_message = highest & CONTINUES != 0;
        while mid_message {
            mid_message = reader.wait_for_slot(memory, reader.cursor, timeout)?.continues();
            reader.discard(memory, 1);
        }
        Ok(reader)
    }

    #[inline]
    pub fn wait_for_slot(&self, memory: &impl Memory, position: u64, timeout: Duration) -> Result<Arrival, Stop> {
        wait_until(memory, self.end, position, timeout, || poll_slot(memory, position))
    }

    /// The checked header of the message that has arrived at the cursor.
    #[inline]
    pub fn header(&self, memory: &impl Memory, arrival: &Arrival) -> Result<Header, Stop> {
        match arrival {
            Arrival::Packet(packet) => Ok(Header::bytes(packet.len())),
            Arrival::Slot { .. } => match memory.read_header(self.cursor) {
                _ if memory.is_faulty() => Err(Stop::Fault),
                found if found.first != self.cursor => Err(Stop::Corrupt("a slot that starts no message")),
                found => Header::from_label(&found.label).map_err(Stop::Corrupt),
            },
        }
    }

    /// Receives a packet as long as `buffer` if one comes soon. The caller notifies afterwards.
    #[inline(always)]
    pub fn recv_packet(&mut self, memory: &impl Memory, buffer: &mut [u8]) -> bool {
        if buffer.len() > PACKET_BYTES {
            return false;
        }
        let Some(packet) = packet::catch_packet(memory, self.cursor, buffer.len()) else { return false };
        packet.copy_to(buffer);
        self.release_packet(memory);
        true
    }

    /// No ordering: the packet's words were all seen, and nothing else was read.
    #[inline]
    fn release_packet(&mut self, memory: &impl Memory) {
        memory.store(Word::Gating(self.end.seat(), self.cursor), self.cursor + 1, Relaxed);
        self.cursor += 1;
    }

    /// Copies the message that has arrived at the cursor into `runs`, which add up to its `length`.
    /// The caller notifies afterwards. A message that fits the ring is released only once it is
    /// whole, so a timeout leaves it in place.
    #[inline]
    pub fn recv<'a>(
        &mut self,
        memory: &impl Memory,
        arrival: &Arrival,
        length: usize,
        runs: impl IntoIterator<Item = Run<&'a mut [u8]>>,
        timeout: Duration,
    ) -> Result<(), Stop> {
        let Arrival::Packet(packet) = arrival else { return self.recv_slots(memory, length, runs, timeout) };
        let mut payload = packet.payload();
        for run in runs {
            let (now, later) = payload.split_at(run.len());
            if let Run::Bytes(bytes) = run {
                bytes.copy_from_slice(now);
            }
            payload = later;
        }
        self.release_packet(memory);
        Ok(())
    }

    fn recv_slots<'a>(
        &mut self,
        memory: &impl Memory,
        length: usize,
        runs: impl IntoIterator<Item = Run<&'a mut [u8]>>,
        timeout: Duration,
    ) -> Result<(), Stop> {
        let geometry = memory.geometry();
        let fits = geometry.slots_for(length) <= geometry.capacity;
        let (first, mut position, mut drained) = (self.cursor, self.cursor, 0);
        for mut run in runs {
            let mut done = 0;
            while done < run.len() {
                if drained == geometry.slot_bytes {
                    if !fits {
                        self.release_through(memory, position)?;
                        notify(memory, self.end);
                    }
                    (position, drained) = (position + 1, 0);
                    self.wait_for_slot_of(memory, first, position, timeout)?;
                }
                let now = (run.len() - done).min(geometry.slot_bytes - drained);
                if let Run::Bytes(bytes) = &mut run {
                    memory.read_payload(position, drained, &mut bytes[done..done + now]);
                }
                (drained, done) = (drained + now, done + now);
            }
        }
        self.release_through(memory, position)
    }

    fn release_through(&mut self, memory: &impl Memory, last: u64) -> Result<(), Stop> {
        while self.cursor <= last {
            self.cursor += 1;
            release_slot(memory, self.end, self.cursor - 1)?;
        }
        if memory.is_faulty() { Err(Stop::Fault) } else { Ok(()) }
    }

    /// Copies and releases the slot at the cursor, which is part of the message that starts at `first`.
    pub fn recv_slot_of(
        &mut self,
        memory: &impl Memory,
        first: u64,
        to: &mut [u8],
        timeout: Duration,
    ) -> Result<(), Stop> {
        self.wait_for_slot_of(memory, first, self.cursor, timeout)?;
        memory.read_payload(self.cursor, 0, to);
        self.release_through(memory, self.cursor).inspect(|()| notify(memory, self.end))
    }

    #[inline]
    fn wait_for_slot_of(&self, memory: &impl Memory, first: u64, position: u64, timeout: Duration) -> Result<(), Stop> {
        let arrival = self.wait_for_slot(memory, position, timeout).map_err(Stop::inside_message)?;
        if matches!(arrival, Arrival::Packet(_)) || memory.read_header(position).first != first {
            return Err(Stop::Corrupt("a message shorter than its header says"));
        }
        Ok(())
    }

    /// Copies the start of the message at the cursor and leaves it there. `to` fits the message and the ring.
    pub fn peek_payload(&self, memory: &impl Memory, to: &mut [u8], timeout: Duration) -> Result<(), Stop> {
        for (position, chunk) in (self.cursor..).zip(to.chunks_mut(memory.geometry().slot_bytes)) {
            match self.wait_for_slot(memory, position, timeout) {
                Err(Stop::Closed) if position != self.cursor => return Err(Stop::PeerDied),
                arrival => arrival.map(|_| memory.read_payload(position, 0, chunk))?,
            }
        }
        if memory.is_faulty() { Err(Stop::Fault) } else { Ok(()) }
    }

    /// The slots of the message at the cursor, if all of it is there.
    pub fn whole_message(&self, memory: &impl Memory) -> Result<Option<u64>, Stop> {
        for slots in 1..=memory.geometry().capacity {
            match poll_slot(memory, self.cursor + slots - 1)? {
                Some(arrival) if arrival.continues() => {}
                arrival => return Ok(arrival.map(|_| slots)),
            }
        }
        Ok(None)
    }

    /// The slots of the message at the cursor, if it and a newer one are all there.
    pub fn superseded(&self, memory: &impl Memory) -> Result<Option<u64>, Stop> {
        let Some(slots) = self.whole_message(memory)? else { return Ok(None) };
        Ok(Self { cursor: self.cursor + slots, ..*self }.whole_message(memory)?.map(|_| slots))
    }

    /// Releases published slots unread.
    pub fn discard(&mut self, memory: &impl Memory, slots: u64) {
        for _ in 0..slots {
            open_gate(memory, self.end, self.cursor, self.cursor + 1);
            self.cursor += 1;
        }
        notify(memory, self.end);
    }
}
