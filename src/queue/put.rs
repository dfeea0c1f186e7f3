//! Putting: an item is written where nobody else looks, and then joins the list.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::file::{NODE_ALIGNMENT, NODE_SEGMENT_BYTES};
use super::list::{List, Word};
use super::record::{BODY_AT, DESCRIPTION_AT, Description, LARGE_BYTES, LargePart};
use super::segments::Kind;
use super::{GETTERS, GpuPayload, NAME, QueueFile, QueueHandle};
use crate::error::{Id, Title};
use crate::memory::Part;
use crate::message::Outgoing;
use crate::os::lock;
use crate::{Error, Result};

/// How long a full queue waits for a getter to replace the last, before its putters give up.
const GETTERS_MAY_BE_ABSENT: Duration = Duration::from_secs(5);

/// A claimed segment that is being filled with nodes.
pub(super) struct Cursor {
    pub segment: usize,
    used: usize,
}

/// Memory in a queue. The first put that has it as a part hands it over with no copy.
pub struct Room {
    queue: Arc<QueueHandle>,
    pub(super) segment: usize,
    /// Where it is.
    pub part: Part,
}

impl Room {
    /// It takes over the claim on `segment`.
    pub(super) fn of_segment(queue: &Arc<QueueHandle>, segment: usize) -> Self {
        Self { queue: queue.clone(), segment, part: Part::Gap(0) }
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        if !self.queue.own.is_inherited() {
            lock(&self.queue.own.rooms).retain(|&(_, segment)| segment != self.segment);
            self.queue.file.table()[self.segment].writer.set(0);
        }
    }
}

/// The segments of one put. Each call has its own, so threads and signal handlers wait for no lock.
struct Draft<'a> {
    queue: &'a QueueHandle,
    cursor: Option<Cursor>,
    claimed: Vec<usize>,
    rooms: Vec<usize>,
    is_put: bool,
}

impl QueueHandle {
    /// Adds a copy of a message, which has the labels of `payloads`, once there is room. False if the time ran out.
    ///
    /// # Safety
    /// The parts must be readable host memory.
    pub unsafe fn put(&self, message: &Outgoing, payloads: &[&GpuPayload], timeout: Duration) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe { self.put_within(self.file.most_items(), message, payloads, timeout) }
    }

    /// As `put`, for an item that was taken and could not be handed over. It may overfill the queue, and is no new
    /// task.
    ///
    /// # Safety
    /// As for `put`.
    pub unsafe fn put_back(&self, message: &Outgoing, payloads: &[&GpuPayload]) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe { self.put_within(None, message, payloads, Duration::ZERO) }.and_then(|_| self.finish_task())
    }

    #[inline]
    unsafe fn put_within(
        &self,
        most: Option<u64>,
        message: &Outgoing,
        payloads: &[&GpuPayload],
        timeout: Duration,
    ) -> Result<bool> {
        let (file, started) = (self.file()?, most.map(|_| Instant::now()));
        let left = || timeout.saturating_sub(started.map_or(Duration::ZERO, |started| started.elapsed()));
        if most.is_some() && !self.await_room(timeout)? {
            return Ok(false);
        }
        let cursor = lock(&self.own.cursors).pop();
        let rooms = payloads.iter().filter_map(|payload| Some(payload.room.as_ref()?.segment)).collect();
        let mut draft = Draft { queue: self, cursor, claimed: Vec::new(), rooms, is_put: false };
        // SAFETY: the caller's promise.
        let address = unsafe { draft.write(message, !payloads.is_empty()) }?;
        while !file.append(address, most, |position| draft.announce(position))? {
            if !self.await_room(left())? {
                return Ok(false);
            }
        }
        draft.is_put = true;
        file.page().item_put.0.ring();
        drop(draft);
        // The item is in, whatever becomes of this.
        _ = self.tidy_if_due();
        Ok(true)
    }

    /// Waits until the queue is not full. It keeps no place, so another putter may yet be first.
    pub fn await_room(&self, timeout: Duration) -> Result<bool> {
        let Some(most) = self.file.most_items() else { return Ok(true) };
        let room = || Ok((self.len()? < most).then_some(()));
        if room()?.is_some() {
            return Ok(true);
        }
        let (started, mut absent_since) = (Instant::now(), None);
        while let Some(left) = timeout.checked_sub(started.elapsed()) {
            if self.file.page().item_taken.0.wait(left.min(GETTERS_MAY_BE_ABSENT / 10), room)?.is_some() {
                return Ok(true);
            }
            absent_since = self.getters_have_gone().then(|| absent_since.unwrap_or_else(Instant::now));
            if absent_since.is_some_and(|since| since.elapsed() >= GETTERS_MAY_BE_ABSENT) {
                let (peer, how) = ("the last getter".into(), "has gone, and the queue is full");
                return Err(Error::PeerDied {
                    ring: NAME.into(),
                    peer,
                    how,
                    rank: None,
                    id: Id::NONE,
                    title: Title::RING,
                });
            }
        }
        Ok(false)
    }

    fn getters_have_gone(&self) -> bool {
        self.file.page().has_had_getter.get() != 0 && !self.file.is_present(GETTERS)
    }

    /// Room for one part of an item. `None` for one so small that it would be copied anyway.
    pub fn room(self: &Arc<Self>, len: usize) -> Result<Option<Room>> {
        if len < LARGE_BYTES {
            return Ok(None);
        }
        let file = self.file()?;
        let mut room = Room::of_segment(self, self.claim(Kind::for_bytes(len), len)?);
        file.commit(room.segment, len)?;
        room.part = Part::Host { address: file.bytes(room.segment, 0, len)? as usize, len };
        lock(&self.own.rooms).push((room.part, room.segment));
        Ok(Some(room))
    }
}

impl Draft<'_> {
    /// Returns the node's address.
    unsafe fn write(&mut self, message: &Outgoing, has_payloads: bool) -> Result<u32> {
        let file = &*self.queue.file;
        let (mut large, mut start, mut skipped) = (Vec::new(), 0, 0);
        for &part in &message.parts {
            if part.len() >= LARGE_BYTES {
                skipped += part.len();
                // SAFETY: the caller's promise.
                let segment = unsafe { self.place_large(part) }?;
                large.push(LargePart { start, end: start + part.len(), segment, skipped });
            }
            start += part.len();
        }
        let list = Part::of(bytemuck::cast_slice(&large));
        let body_len = list.len() + start - skipped;
        let is_inline = body_len < LARGE_BYTES;
        let (segment, offset) = self.advance(BODY_AT + if is_inline { body_len } else { 0 })?;
        let (body_segment, body_offset) =
            if is_inline { (segment, offset + BODY_AT) } else { (self.claim(body_len)?, 0) };
        let description = Description {
            label: *message.header.label(),
            large_parts: large.len(),
            body_segment,
            body_offset,
            is_lent: self.queue.own.lends.load(Relaxed).into(),
            has_payloads: has_payloads.into(),
        };
        let small = message.parts.iter().copied().filter(|part| part.len() < LARGE_BYTES);
        // SAFETY: this process is the segments' writer, and they have that much room.
        unsafe {
            file.bytes(segment, offset, BODY_AT)?.add(DESCRIPTION_AT).cast::<Description>().write(description);
            gather([list].into_iter().chain(small), file.bytes(body_segment, body_offset, body_len)?);
        }
        Ok(QueueFile::node_address(segment, offset))
    }

    /// The segment that holds it.
    unsafe fn place_large(&mut self, part: Part) -> Result<usize> {
        let mut rooms = lock(&self.queue.own.rooms);
        if let Some(index) = rooms.iter().position(|&(room, _)| room == part) {
            let segment = rooms.swap_remove(index).1;
            self.rooms.push(segment);
            return Ok(segment);
        }
        drop(rooms);
        let segment = self.claim(part.len())?;
        // SAFETY: the caller's promise, and the segment is this put's.
        unsafe { gather([part], self.queue.file.bytes(segment, 0, part.len())?) };
        Ok(segment)
    }

    fn claim(&mut self, len: usize) -> Result<usize> {
        let segment = self.queue.claim(Kind::for_bytes(len), len)?;
        self.claimed.push(segment);
        self.queue.file.commit(segment, len).map(|()| segment)
    }

    /// The segment and offset of `len` bytes for a node.
    fn advance(&mut self, len: usize) -> Result<(usize, usize)> {
        let file = &*self.queue.file;
        if let Some(full) = self.cursor.take_if(|cursor| cursor.used + len > NODE_SEGMENT_BYTES) {
            file.table()[full.segment].writer.set(0);
        }
        let cursor = match &mut self.cursor {
            Some(cursor) => cursor,
            none => {
                let segment = self.queue.claim(Kind::for_bytes(NODE_SEGMENT_BYTES), NODE_SEGMENT_BYTES)?;
                none.insert(Cursor { segment, used: 0 })
            }
        };
        let offset = cursor.used;
        file.commit(cursor.segment, offset + len)?;
        cursor.used += len.next_multiple_of(NODE_ALIGNMENT);
        Ok((cursor.segment, offset))
    }

    /// Keeps the segments for an item at `position`, even if this process dies.
    fn announce(&self, position: u64) {
        let table = self.queue.file.table();
        self.claimed.iter().chain(&self.rooms).for_each(|&segment| table[segment].needed_until.set(position));
        // A node is the list's head until the next item has been taken.
        self.cursor.iter().for_each(|cursor| table[cursor.segment].needed_until.set(position + 1));
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        let table = self.queue.file.table();
        for segment in self.claimed.iter().map(|&segment| &table[segment]) {
            if !self.is_put {
                segment.needed_until.set(0);
            }
            segment.writer.set(0);
        }
        lock(&self.queue.own.cursors).extend(self.cursor.take());
    }
}

unsafe fn gather(parts: impl IntoIterator<Item = Part>, mut to: *mut u8) {
    for part in parts {
        if let Part::Host { address, len } = part {
            // SAFETY: the caller's promise.
            unsafe { to.copy_from_nonoverlapping(address as *const u8, len) };
        }
        to = to.wrapping_add(part.len());
    }
}
