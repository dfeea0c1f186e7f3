//! A queue's one sparse file: its page, a table of segments, and then the segments.
//!
//! Unlike the library's other files and mappings, these pass to forked children.

use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use memmap2::{MmapOptions, MmapRaw};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::NAME;
use super::list::{List, Node, Word, link};
use super::segments::{MOST_SEGMENTS, Segment};
use crate::error::During;
use crate::layout::LAYOUT_VERSION;
use crate::os::Bell;
use crate::os::{Mapping, Presence};
use crate::{Error, Result};

/// A node's address is its segment's index, above its offset in units of this.
pub(super) const NODE_ALIGNMENT: usize = 64;
pub(super) const NODE_SEGMENT_BYTES: usize = 256 << 10;
const NODES_IN_SEGMENT: u32 = (NODE_SEGMENT_BYTES / NODE_ALIGNMENT) as u32;
const FIRST_NODE: u32 = u32::MAX;

/// Above the layout version, in the first word of the file.
const MARK: u64 = (u32::from_be_bytes(*b"wrqu") as u64) << 32;
const TABLE_START: usize = 4096;
const CONTROL_BYTES: usize = TABLE_START + MOST_SEGMENTS * size_of::<Segment>();
const _: () = assert!(size_of::<Page>() <= TABLE_START);

#[repr(C, align(128))]
pub(super) struct Alone<T = AtomicU64>(pub T);

/// Only CPUs touch it, so its words may have many writers.
#[repr(C)]
pub(super) struct Page {
    version: AtomicU64,
    salt: AtomicU64,
    /// Zero for any number.
    most_items: AtomicU64,
    first: Node<AtomicU64>,
    pub segments: AtomicU64,
    /// Where the next look at the table starts.
    pub scanned: AtomicU64,
    /// Where the last segment ends.
    end: AtomicU64,
    /// The last number that was given to a process, a reader, a slab or a lap of the store.
    numbers: AtomicU64,
    pub swept_at: AtomicU64,
    pub has_had_getter: AtomicU64,
    pub fd_store_user: AtomicU64,
    pub has_stale_posts: AtomicU64,
    head: Alone,
    tail: Alone,
    pub finished: Alone,
    pub item_put: Alone<Bell>,
    pub item_taken: Alone<Bell>,
    pub task_done: Alone<Bell>,
}

/// The memory of a queue.
pub struct QueueFile {
    file: OwnedFd,
    control: MmapRaw,
    /// Number `n` maps the bytes from 2ⁿ to 2ⁿ⁺¹. No lock guards them, since a fork could copy it locked.
    extents: [AtomicPtr<MmapRaw>; 64],
}

impl QueueFile {
    /// An empty queue for that many items, or for any number if it is zero.
    pub fn create(most_items: u64) -> Result<Self> {
        let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
        let file = memfd_create(c"warpring-queue", flags).during("create a memfd")?;
        nix::unistd::ftruncate(&file, CONTROL_BYTES as i64).during("size a memfd")?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_SEAL)).during("seal a memfd")?;
        let queue = Self::map(file)?;
        let (page, first) = (queue.page(), link(0, FIRST_NODE));
        page.version.set(MARK | u64::from(LAYOUT_VERSION));
        page.most_items.set(most_items);
        page.salt.set(RandomState::new().hash_one(()));
        page.end.set(CONTROL_BYTES.next_power_of_two() as u64);
        page.first.next.set(first ^ queue.salt());
        page.head.0.set(first);
        page.tail.0.set(first);
        Ok(queue)
    }

    /// `file` is a copy of another process's descriptor.
    pub fn open(file: OwnedFd) -> Result<Self> {
        let foreign = || Error::invalid("the descriptor is not a queue's");
        if !Mapping::is_sound(&file, CONTROL_BYTES) {
            return Err(foreign());
        }
        let queue = Self::map(file)?;
        match u32::try_from(queue.page().version.get() ^ MARK).map_err(|_| foreign())? {
            LAYOUT_VERSION => Ok(queue),
            found => Err(Error::LayoutVersion { ring: NAME.into(), found, expected: LAYOUT_VERSION }),
        }
    }

    /// How many items may wait.
    #[inline]
    pub fn most_items(&self) -> Option<u64> {
        Some(self.page().most_items.get()).filter(|&most| most != 0)
    }

    fn map(file: OwnedFd) -> Result<Self> {
        let control = MmapOptions::new().len(CONTROL_BYTES).map_raw(&file).during("map a queue")?;
        Ok(Self { file, control, extents: std::array::from_fn(|_| AtomicPtr::default()) })
    }

    #[inline]
    pub(super) fn page(&self) -> &Page {
        // SAFETY: the mapping is that long, and any bits are a valid page.
        unsafe { &*self.control.as_ptr().cast() }
    }

    #[inline]
    pub(super) fn table(&self) -> &[Segment] {
        let len = (self.page().segments.get() as usize).min(MOST_SEGMENTS);
        // SAFETY: as for the page.
        unsafe { std::slice::from_raw_parts(self.control.as_ptr().add(TABLE_START).cast(), len) }
    }

    /// Never zero, and never the same twice.
    pub(super) fn new_number(&self) -> u64 {
        self.page().numbers.fetch_add(1, SeqCst) + 1
    }

    pub(super) fn is_present(&self, number: u64) -> bool {
        Presence::exists(self.as_fd(), number)
    }

    /// The offset of a new range of `bytes`, a power of two. It is aligned to that, and so lies in one extent.
    pub(super) fn extend(&self, bytes: u64) -> u64 {
        let (Ok(end) | Err(end)) =
            self.page().end.fetch_update(SeqCst, SeqCst, |end| Some(end.next_multiple_of(bytes) + bytes));
        end.next_multiple_of(bytes)
    }

    #[inline]
    pub(super) fn address_of(&self, offset: u64) -> Result<*mut u8> {
        let number = offset.max(1).ilog2();
        let mut extent = self.extents[number as usize].load(Acquire);
        if extent.is_null() {
            extent = self.map_extent(number)?;
        }
        // SAFETY: it is a box that lives until `drop`.
        Ok(unsafe { &*extent }.as_mut_ptr().wrapping_add((offset - (1 << number)) as usize))
    }

    #[cold]
    fn map_extent(&self, number: u32) -> Result<*mut MmapRaw> {
        let bytes = 1usize << number;
        let mapping = MmapOptions::new().offset(bytes as u64).len(bytes).map_raw(&self.file);
        let fresh = Box::into_raw(Box::new(mapping.during(format_args!("map {bytes} bytes of a queue"))?));
        let first = self.extents[number as usize].compare_exchange(std::ptr::null_mut(), fresh, AcqRel, Acquire).err();
        // SAFETY: another thread was first, so nothing else has this box.
        Ok(first.inspect(|_| drop(unsafe { Box::from_raw(fresh) })).unwrap_or(fresh))
    }

    pub(super) fn node_address(segment: usize, offset: usize) -> u32 {
        segment as u32 * NODES_IN_SEGMENT + (offset / NODE_ALIGNMENT) as u32
    }

    /// The segment and the offset.
    #[inline]
    pub(super) fn place_of_node(address: u32) -> (usize, usize) {
        ((address / NODES_IN_SEGMENT) as usize, (address % NODES_IN_SEGMENT) as usize * NODE_ALIGNMENT)
    }
}

impl List for QueueFile {
    type Word = AtomicU64;

    #[inline]
    fn head(&self) -> &AtomicU64 {
        &self.page().head.0
    }

    #[inline]
    fn tail(&self) -> &AtomicU64 {
        &self.page().tail.0
    }

    #[inline]
    fn salt(&self) -> u64 {
        self.page().salt.get()
    }

    #[inline]
    fn node(&self, address: u32) -> Result<&Node<AtomicU64>> {
        if address == FIRST_NODE {
            return Ok(&self.page().first);
        }
        let (segment, offset) = Self::place_of_node(address);
        // SAFETY: it is mapped and aligned, and any bits are a valid node.
        Ok(unsafe { &*self.bytes(segment, offset, NODE_ALIGNMENT)?.cast() })
    }
}

impl AsFd for QueueFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for QueueFile {
    fn drop(&mut self) {
        for extent in self.extents.iter_mut().map(|extent| *extent.get_mut()).filter(|extent| !extent.is_null()) {
            // SAFETY: `map_extent` boxed it.
            drop(unsafe { Box::from_raw(extent) });
        }
    }
}
