//! The producer's steps.

use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::time::Duration;

use super::packet::{self, Packet};
use super::wait::wake_anyway;
use super::{Edge, Memory, Run, Stop, Word, notify, wait_until};
use crate::Header;
use crate::layout::{CONTINUES, End, PACKET_BYTES};

pub(crate) struct Writer {
    /// The next position to publish.
    pub cursor: u64,
    /// Positions below it are free. May lag the consumers, which only makes the ring look fuller.
    credit: u64,
}

#[inline]
pub(crate) fn is_released(memory: &impl Memory, seat: u32, position: u64) -> bool {
    // DRAINED: once the last use is released, its reader is done with the payload.
    let released = memory.load(Word::Gating(seat, position), memory.order(Edge::Drained, Acquire));
    released.saturating_add(memory.geometry().capacity) > position
}

/// The monitor's step when a broadcast ring's consumers change.
pub(crate) fn set_seats(memory: &impl Memory, seats: u64) {
    // UNSEATED: a consumer's reads come before its hang-up, and that before this.
    memory.store(Word::Seats, seats, memory.order(Edge::Unseated, Release));
    // SEATED: either the producer sees a new seat, or its consumer sees the stamps that the producer
    // took credit behind. It is the WAKE fence too.
    memory.fence(memory.order(Edge::SeatedMonitor, SeqCst));
    wake_anyway(memory, End::PRODUCER);
}

impl Writer {
    pub fn new(start: u64) -> Self {
        Self { cursor: start, credit: start }
    }

    /// `slots` is at most the ring's capacity.
    #[inline]
    pub fn has_credit(&mut self, memory: &impl Memory, slots: u64) -> bool {
        self.cursor + slots <= self.credit || self.refresh_credit(memory, slots)
    }

    fn refresh_credit(&mut self, memory: &impl Memory, slots: u64) -> bool {
        let geometry = memory.geometry();
        let seats = if geometry.broadcast {
            // SEATED: either we see a new seat, or its consumer sees our stamps and starts after them.
            memory.fence(memory.order(Edge::SeatedProducer, SeqCst));
            // UNSEATED: a consumer whose seat is gone has stopped reading.
            memory.load(Word::Seats, memory.order(Edge::Unseated, Acquire))
        } else {
            1
        };
        let horizon = self.cursor + slots.max(memory.lookahead()).min(geometry.capacity);
        while self.credit < horizon && End::all_in(seats).all(|end| is_released(memory, end.seat(), self.credit)) {
            self.credit += 1;
        }
        self.cursor + slots <= self.credit
    }

    /// The first position that is not known to be free.
    pub fn blocked_at(&self) -> u64 {
        self.credit
    }

    #[inline]
    pub fn wait_for_credit(&mut self, memory: &impl Memory, slots: u64, timeout: Duration) -> Result<(), Stop> {
        if self.has_credit(memory, slots) {
            return Ok(());
        }
        let last = self.cursor + slots - 1;
        wait_until(memory, End::PRODUCER, last, timeout, || Ok(self.has_credit(memory, slots).then_some(())))
    }

    /// Stamps the slot at the cursor as part of the message that starts at `first`.
    #[inline]
    pub fn publish_slot(&mut self, memory: &impl Memory, header: &Header, first: u64) {
        let position = self.cursor;
        memory.write_header(position, first, header.label());
        if packet::is_scrub_lap(memory, position) {
            packet::scrub(memory, position);
        }
        let continues = (position - first + 1) as usize * memory.geometry().slot_bytes < header.len();
        let stamp = (position + 1) | if continues { CONTINUES } else { 0 };
        // FILLED: the payload is written before the stamp moves.
        memory.store(Word::Sequence(position), stamp, memory.order(Edge::Filled, Release));
        self.cursor += 1;
    }

    /// Sends plain bytes. The caller notifies afterwards.
    #[inline]
    pub fn send_bytes(&mut self, memory: &impl Memory, payload: &[u8], timeout: Duration) -> Result<(), Stop> {
        if payload.len() <= PACKET_BYTES {
            self.wait_for_credit(memory, 1, timeout)?;
        }
        if self.send_packet(memory, payload) {
            Ok(())
        } else {
            self.send(memory, &Header::bytes(payload.len()), [Run::Bytes(payload)], timeout)
        }
    }

    /// Sends `payload` as a packet if it can go as one with the credit in hand.
    #[inline(always)]
    pub fn send_packet(&mut self, memory: &impl Memory, payload: &[u8]) -> bool {
        let goes = payload.len() <= PACKET_BYTES && self.cursor < self.credit && packet::may_pack(memory, self.cursor);
        if goes {
            packet::stamp_packet(memory, self.cursor, &Packet::new(payload));
            self.cursor += 1;
        }
        goes
    }

    /// Sends `runs`, which add up to the header's length. The caller notifies afterwards.
    /// A message that fits the ring starts only when it has room, so failing leaves no part of it.
    pub fn send<'a>(
        &mut self,
        memory: &impl Memory,
        header: &Header,
        runs: impl IntoIterator<Item = Run<&'a [u8]>>,
        timeout: Duration,
    ) -> Result<(), Stop> {
        let geometry = memory.geometry();
        let (first, slots) = (self.cursor, geometry.slots_for(header.len()));
        self.wait_for_credit(memory, if slots <= geometry.capacity { slots } else { 1 }, timeout)?;
        let mut filled = 0;
        for run in runs {
            let mut done = 0;
            while done < run.len() {
                if filled == geometry.slot_bytes {
                    self.publish_slot(memory, header, first);
                    notify(memory, End::PRODUCER);
                    self.wait_for_credit(memory, 1, timeout)?;
                    filled = 0;
                }
                let now = (run.len() - done).min(geometry.slot_bytes - filled);
                if let Run::Bytes(bytes) = run {
                    memory.write_payload(self.cursor, filled, &bytes[done..done + now]);
                }
                (filled, done) = (filled + now, done + now);
            }
        }
        self.publish_slot(memory, header, first);
        Ok(())
    }
}
