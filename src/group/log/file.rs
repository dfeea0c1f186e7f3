//! The file that has a process's logs, and views of other processes' pages.

use std::collections::VecDeque;
use std::ffi::CStr;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use memmap2::MmapRaw;

use super::page::LogPage;
use crate::Result;
use crate::os::fork::{ParentOnly, PerProcess};
use crate::os::{Fd, Mapping, commit, lock, view_to_read};

/// What an observer looks for among a process's descriptors.
pub(super) const FILE_NAME: &CStr = c"warpring-log";
/// A multiple of every size of page that Linux has.
pub(super) const PAGE_STRIDE: usize = size_of::<LogPage>().next_multiple_of(64 << 10);

/// It is open while the process has a group.
struct LogFile {
    file: Fd,
    /// How many pages it has, and which are free. The longest free is used first, since peers may still read the others.
    pages: Mutex<(usize, VecDeque<usize>)>,
}

/// A page of this process's file, which starts as zeros.
pub(super) struct OwnPage {
    file: Arc<LogFile>,
    index: usize,
    pub mapping: Arc<Mapping>,
}

impl OwnPage {
    pub fn new() -> Result<Self> {
        static OPEN: PerProcess<Mutex<Weak<LogFile>>> = PerProcess::new();
        let mut open = lock(OPEN.get());
        let file = match open.upgrade() {
            Some(file) => file,
            None => Arc::new(LogFile { file: Mapping::create_growing_file(FILE_NAME)?, pages: Mutex::default() }),
        };
        *open = Arc::downgrade(&file);
        let mut pages = lock(&file.pages);
        let (count, free) = &mut *pages;
        if free.is_empty() {
            commit(file.file.as_fd(), *count * PAGE_STRIDE, PAGE_STRIDE)?;
            free.push_back(std::mem::replace(count, *count + 1));
        }
        let index = free[0];
        let mapping = Arc::new(Mapping::of_range(file.file.as_fd(), (index * PAGE_STRIDE) as u64, PAGE_STRIDE)?);
        free.pop_front();
        drop(pages);
        // SAFETY: it is mapped and aligned, and only atomics touch it.
        let words: &[std::sync::atomic::AtomicU64] =
            unsafe { std::slice::from_raw_parts(mapping.start().cast(), PAGE_STRIDE / 8) };
        words.iter().for_each(|word| word.store(0, Relaxed));
        Ok(Self { file, index, mapping })
    }

    #[inline]
    pub fn page(&self) -> &LogPage {
        // SAFETY: the mapping holds a page, which has only atomics.
        unsafe { &*self.mapping.start().cast() }
    }

    /// The file, and where the page ends in it.
    pub fn offer(&self) -> (&Fd, usize) {
        (&self.file.file, (self.index + 1) * PAGE_STRIDE)
    }
}

impl Drop for OwnPage {
    fn drop(&mut self) {
        lock(&self.file.pages).1.push_back(self.index);
    }
}

/// A page that can only be read.
pub(crate) struct LogView(ParentOnly<MmapRaw>);

impl LogView {
    /// The one that ends there. `None` if the file is too short, or could shrink.
    pub fn of(file: &impl AsFd, end: usize) -> Result<Option<Self>> {
        let start = end
            .checked_sub(PAGE_STRIDE)
            .filter(|start| start.is_multiple_of(PAGE_STRIDE) && Mapping::is_sound(file, end));
        start.map(|start| Ok(Self(ParentOnly::new(view_to_read(file.as_fd(), start, PAGE_STRIDE)?)))).transpose()
    }

    pub(super) fn page(&self) -> &LogPage {
        // SAFETY: the mapping holds a page, which has only atomics. Its readers make only relaxed loads.
        unsafe { &*self.0.as_ptr().cast() }
    }
}
