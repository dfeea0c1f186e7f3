//! Getting: an item is copied while it is still in the list, and counts only if taking it then succeeds.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use super::list::{Front, List, Word};
use super::record::{BODY_AT, DESCRIPTION_AT, Description, LargePart};
use super::view::View;
use super::{GETTERS, NAME, QueueFile, QueueHandle};
use crate::memory::Part;
use crate::message::Incoming;
use crate::os::Presence;
use crate::{Error, Header, Result};

/// Polls before the first look at the clock: some 50 µs, in which a Python peer can answer.
const SPINS: u32 = 1024;
/// A queue that has had no more than these keeps its memory until the next call.
const WORTH_A_THREAD_BYTES: usize = 1 << 20;
const FEW_SEGMENTS: usize = 16;

/// The oldest item, which is still in its queue. Another getter may take it at any time.
pub struct Item {
    /// What it holds.
    pub message: Incoming,
    /// The getter may keep the large parts where they lie.
    pub is_lent: bool,
    /// It has the labels of payloads, which must be fetched before it is taken.
    has_payloads: bool,
    pub(super) front: Front,
    record: Record,
}

struct Record {
    description: Description,
    large: Vec<LargePart>,
}

impl Record {
    /// The segment and offset of a byte of the message.
    fn locate(&self, at: usize) -> (usize, usize) {
        let Description { body_segment, body_offset, .. } = self.description;
        match self.large[..self.large.partition_point(|part| part.start <= at)].last() {
            Some(part) if at < part.end => (part.segment, at - part.start),
            before => {
                let skipped = before.map_or(0, |part| part.skipped);
                (body_segment, body_offset + size_of_val(&*self.large) + at.saturating_sub(skipped))
            }
        }
    }

    /// The range must lie in one of the message's parts.
    unsafe fn copy(&self, file: &QueueFile, at: usize, to: *mut u8, len: usize) -> Result<()> {
        let (segment, offset) = self.locate(at);
        // SAFETY: the caller's promise for `to`, and the source is mapped.
        unsafe { to.copy_from_nonoverlapping(file.bytes(segment, offset, len)?, len) };
        Ok(())
    }
}

impl QueueHandle {
    /// Putters go on waiting for room while some process has done this.
    #[inline]
    pub(super) fn enlist_as_getter(&self) -> Result<&QueueFile> {
        let file = self.file()?;
        if self.own.as_getter.get().is_none() {
            _ = self.own.as_getter.set(Presence::of_process(file.as_fd(), GETTERS)?);
            file.page().has_had_getter.set(1);
        }
        Ok(file)
    }

    /// Waits for an item and describes it. `None` once `timeout` has passed.
    pub fn look(&self, timeout: Duration) -> Result<Option<Item>> {
        let file = self.enlist_as_getter()?;
        self.tidy_if_due()?;
        for _ in 0..if timeout.is_zero() { 0 } else { SPINS } {
            if let Some(item) = self.oldest()? {
                return Ok(Some(item));
            }
            std::hint::spin_loop();
        }
        file.page().item_put.0.wait(timeout, || self.tidy_if_due().and_then(|()| self.oldest()))
    }

    #[inline]
    pub(super) fn oldest(&self) -> Result<Option<Item>> {
        while let Some(front) = self.file.front()? {
            let item = self.read(front);
            if self.file.is_front(front) {
                return item;
            }
        }
        Ok(None)
    }

    /// It believes no length before it knows that the item was still there.
    fn read(&self, front: Front) -> Result<Option<Item>> {
        let (file, (segment, offset)) = (&*self.file, QueueFile::place_of_node(front.address()));
        let still_there = || if file.is_front(front) { Ok(()) } else { Err(Error::Empty) };
        // SAFETY: it is mapped and aligned, and any bits are valid.
        let description: Description =
            unsafe { file.bytes(segment, offset, BODY_AT)?.add(DESCRIPTION_AT).cast::<Description>().read_volatile() };
        still_there()?;
        let Description { label, large_parts, body_segment, body_offset, is_lent, has_payloads } = description;
        let list = file.bytes(body_segment, body_offset, large_parts.saturating_mul(size_of::<LargePart>()))?;
        // SAFETY: as above.
        let large = (0..large_parts).map(|at| unsafe { list.cast::<LargePart>().add(at).read_volatile() }).collect();
        still_there()?;
        let record = Record { description, large };
        let header = Header::from_label(&label).map_err(|why| Error::corrupt(NAME, why))?;
        // SAFETY: `to` is a slice, and a manifest is one part.
        let peek =
            |to: &mut [u8]| unsafe { record.copy(file, 0, to.as_mut_ptr(), to.len()) }.and_then(|()| still_there());
        let message = Incoming::read(header, NAME, usize::MAX, peek)?;
        Ok(Some(Item { message, is_lent: is_lent != 0, has_payloads: has_payloads != 0, front, record }))
    }

    /// The leaf at this offset of a lent item, where it lies. It shows the item only once `take` has succeeded.
    /// `None` if the leaf must be copied.
    pub fn view(self: &Arc<Self>, item: &Item, at: usize, len: usize) -> Result<Option<View>> {
        let large = &item.record.large;
        match large.binary_search_by_key(&at, |part| part.start).ok().filter(|_| item.is_lent) {
            Some(index) if large[index].end - at == len => View::new(self, large[index].segment, len),
            _ => Ok(None),
        }
    }

    /// Copies each leaf to its target, unless that is a gap. False if another getter has taken the item meanwhile.
    ///
    /// # Safety
    /// The targets must be writable host memory.
    pub unsafe fn copy(&self, item: &Item, targets: &[Part]) -> Result<bool> {
        /// A getter that has lost the race finds out after at most this much.
        const STEP: usize = 16 << 20;
        let file = self.file()?;
        for ((at, _), &target) in item.message.places().zip(targets) {
            let Part::Host { address, len } = target else { continue };
            for done in (0..len).step_by(STEP).take_while(|_| file.is_front(item.front)) {
                // SAFETY: the caller's promise, and a leaf is one part.
                unsafe { item.record.copy(file, at + done, (address + done) as *mut u8, STEP.min(len - done)) }?;
            }
        }
        // They have just been used, and a late copy may have given them pages again.
        item.record.large.iter().filter_map(|part| file.table().get(part.segment)).for_each(|segment| segment.touch());
        Ok(file.is_front(item.front))
    }

    /// Whether no getter has taken it yet.
    pub fn is_waiting(&self, item: &Item) -> bool {
        self.file.is_front(item.front)
    }

    /// False if another getter was first.
    pub fn take(self: &Arc<Self>, item: &Item) -> bool {
        let is_taken = self.file.take(item.front);
        if is_taken {
            self.file.page().item_taken.0.ring();
        }
        if item.has_payloads
            || item.message.header.len() >= WORTH_A_THREAD_BYTES
            || self.file.table().len() > FEW_SEGMENTS
        {
            self.keep_tidying();
        }
        is_taken
    }
}
