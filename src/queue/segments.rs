//! The pool that holds a queue's items: *segments* of the file, which any process may claim, reuse or give back.
//!
//! A segment is free when it has no writer and no reader, and its items have been taken. Writers and readers go by
//! numbers whose `Presence` ends with them, so a sweep frees what the dead have left.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use nix::fcntl::{FallocateFlags, fallocate};
use nix::time::{ClockId, clock_gettime};

use super::list::{List, Word};
use super::{NAME, QueueFile};
use crate::os::{commit, require_headroom};
use crate::{Error, Result};

pub(super) const MOST_SEGMENTS: usize = 1 << 18;
/// How long a free segment keeps its pages. New pages cost several times as much as the copy into them.
const KEEP_MILLISECONDS: u64 = 1000;
const COMMIT_STEP: usize = 32 << 10;
const SIZE_BITS: u64 = 63;
const ON_GPU: u64 = 1 << 63;

#[repr(C, align(64))]
pub(super) struct Segment {
    pub writer: AtomicU64,
    /// Who has a view of it.
    pub reader: AtomicU64,
    /// It is needed until this many items have been taken.
    pub needed_until: AtomicU64,
    /// Its offset, with the logarithm of its size in the low bits, or else `ON_GPU` and its kind. It is set once.
    place: AtomicU64,
    /// On a GPU it is zero during a copy into it.
    pub committed: AtomicU64,
    /// It changes before the memory does. On a GPU it is the slab's number, or zero.
    pub version: AtomicU64,
    /// Zero if it has no pages.
    used_at: AtomicU64,
    pub last_writer: AtomicU64,
}

/// Segments of one kind can stand for each other.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Host { bytes: usize },
    Gpu(u64),
}

impl Kind {
    pub fn for_bytes(len: usize) -> Self {
        Self::Host { bytes: len.next_power_of_two() }
    }
}

impl Segment {
    /// In the file.
    pub fn bytes(&self) -> usize {
        Some(self.place.get()).filter(|place| (1..ON_GPU).contains(place)).map_or(0, |place| 1 << (place & SIZE_BITS))
    }

    pub fn is_on_gpu(&self) -> bool {
        self.place.get() & ON_GPU != 0
    }

    fn offset(&self) -> u64 {
        self.place.get() & !SIZE_BITS
    }

    /// `taken` must have been read before this call, since a reader comes before its item is taken.
    fn is_unused(&self, taken: u64) -> bool {
        self.needed_until.get() <= taken && self.reader.get() == 0
    }

    pub fn is_free(&self, taken: u64) -> bool {
        self.writer.get() == 0 && self.is_unused(taken)
    }

    pub fn has_pages(&self) -> bool {
        self.used_at.get() != 0
    }

    pub fn suits(&self, kind: Kind) -> bool {
        match kind {
            _ if self.place.get() == 0 => true,
            Kind::Host { bytes } => self.bytes() == bytes,
            Kind::Gpu(kind) => self.place.get() == ON_GPU | kind,
        }
    }

    /// Makes `writer` its writer, if it is free and still `suits` by then.
    fn claim(&self, writer: u64, taken: u64, suits: impl Fn() -> bool) -> bool {
        if !self.writer.replace(0, writer) {
            return false;
        }
        let is_claimed = self.is_unused(taken) && suits();
        if !is_claimed {
            self.writer.set(0);
        }
        is_claimed
    }

    pub fn touch(&self) {
        self.used_at.set(now());
    }
}

impl QueueFile {
    /// The address of a range in a segment.
    #[inline]
    pub(super) fn bytes(&self, index: usize, offset: usize, len: usize) -> Result<*mut u8> {
        let segment = self.table().get(index).filter(|segment| offset.saturating_add(len) <= segment.bytes());
        let segment = segment.ok_or_else(|| Error::corrupt(NAME, "an item that lies outside its segment"))?;
        Ok(self.address_of(segment.offset())?.wrapping_add(offset))
    }

    /// Makes `writer` the writer of that segment, if it is free and suits.
    pub(super) fn claim(&self, index: usize, kind: Kind, writer: u64, taken: u64) -> bool {
        let segment = &self.table()[index];
        if !segment.claim(writer, taken, || segment.suits(kind)) {
            return false;
        }
        match kind {
            _ if segment.place.get() != 0 => {}
            Kind::Host { bytes } => segment.place.set(self.extend(bytes as u64) | u64::from(bytes.ilog2())),
            Kind::Gpu(kind) => segment.place.set(ON_GPU | kind),
        }
        segment.last_writer.set(writer);
        segment.touch();
        true
    }

    /// Gives a claimed segment's first `len` bytes their pages, so that a lack of memory is an error and no signal.
    #[inline]
    pub(super) fn commit(&self, index: usize, len: usize) -> Result<()> {
        let segment = &self.table()[index];
        let (had, wanted) = (segment.committed.get() as usize, len.next_multiple_of(COMMIT_STEP));
        if had < wanted {
            // Asking costs more than a small item does.
            if wanted - had >= 1 << 20 {
                require_headroom(wanted - had)?;
            }
            commit(self.as_fd(), segment.offset() as usize + had, wanted - had)?;
            segment.committed.set(wanted as u64);
        }
        Ok(())
    }

    /// As `commit`, for a segment's reader. Gives the segment's offset.
    pub(super) fn commit_range(&self, segment: &Segment, len: usize) -> Result<u64> {
        let had = (segment.committed.get() as usize).min(len);
        commit(self.as_fd(), segment.offset() as usize + had, len - had).map(|()| segment.offset())
    }

    /// Once in a while, in one process, frees what the dead held and gives idle memory back.
    pub(super) fn sweep_if_due(&self, own: u64) -> Result<()> {
        let (is_due, now) = (is_due(&self.page().swept_at), now());
        if is_due {
            self.sweep(own, |segment| now.abs_diff(segment.used_at.get()) >= KEEP_MILLISECONDS)
        } else {
            Ok(())
        }
    }

    #[cold]
    pub(super) fn sweep(&self, own: u64, is_idle: impl Fn(&Segment) -> bool) -> Result<()> {
        let (taken, mut is_alive) = (self.taken()?, HashMap::new());
        for segment in self.table() {
            for holder in [&segment.writer, &segment.reader] {
                let number = holder.get();
                if number != 0 && !*is_alive.entry(number).or_insert_with(|| self.is_present(number)) {
                    holder.replace(number, 0);
                }
            }
            if segment.has_pages() && is_idle(segment) {
                self.give_back(segment, own, taken);
            }
        }
        Ok(())
    }

    /// Drops its memory, if it is free.
    pub(super) fn give_back(&self, segment: &Segment, own: u64, taken: u64) {
        if segment.is_unused(taken) && segment.claim(own, taken, || true) {
            segment.committed.store(0, SeqCst);
            if segment.is_on_gpu() {
                segment.version.set(0);
                self.page().has_stale_posts.set(1);
            } else {
                segment.version.fetch_add(1, SeqCst);
                let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
                _ = fallocate(self.as_fd(), punch, segment.offset() as i64, segment.bytes() as i64);
            }
            segment.used_at.set(0);
            segment.writer.set(0);
        }
    }
}

/// Whether it is this caller's turn for a chore that was last done at `done_at`.
#[inline]
pub(super) fn is_due(done_at: &AtomicU64) -> bool {
    let (last, now) = (done_at.get(), now());
    now.abs_diff(last) >= KEEP_MILLISECONDS / 2 && done_at.replace(last, now)
}

/// Milliseconds, and never zero.
#[inline]
fn now() -> u64 {
    let time = clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE).map(std::time::Duration::from);
    time.unwrap_or_default().as_millis() as u64 + 1
}
