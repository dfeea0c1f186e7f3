//! Memory that other processes can map, so that a value which is there already need not be copied in.
//!
//! A pool is a list of *slabs*, each one region. A *block* is a range of a slab that somebody has allocated.

mod block;
mod buffer;
mod free_ranges;
mod inherited;
pub(crate) mod loans;
mod slab;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub(crate) use block::Block;
pub use buffer::PoolBuffer;
use free_ranges::FreeRanges;
pub(crate) use slab::{Borrower, Slab};

use crate::cuda::reclaim;
use crate::os::fork::ParentOnly;
use crate::os::lock;
use crate::{Error, Gpu, Result, limits, wait};

/// How long it waits for the GPU to be done with freed buffers: before it grows, and when it cannot.
const PATIENCE: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(10));
/// As PyTorch's allocator aligns.
const ALIGNMENT: usize = 512;
/// Every slab costs a descriptor, so a pool grows by half, within these bounds.
const GROWTH: (usize, usize) = (8 << 20, 1 << 30);

/// Memory from which a producer can [`share`](crate::Producer::share) a value, with no copy on its side.
///
/// It grows as it must. It gives a region back once all the buffers in it have gone, but keeps the last such region
/// for the next buffer. Buffers outlive the pool, and clones of it are the same pool.
///
/// A receiver maps whole regions, so it can read and write other buffers of the pool than those that it was sent.
#[derive(Clone)]
pub struct MemoryPool(Arc<ParentOnly<State>>);

struct State {
    gpu: Option<Gpu>,
    /// It is never held while a slab is made or dropped, since either may free blocks.
    slabs: Mutex<(BTreeMap<u64, Arc<Slab>>, FreeRanges)>,
    /// Of the blocks that have been freed, and wait for the GPU.
    deferred_bytes: AtomicUsize,
}

impl MemoryPool {
    /// An empty pool in host memory.
    pub fn on_host() -> Self {
        Self::on(None)
    }

    /// An empty pool in that GPU's memory.
    pub fn on_gpu(gpu: &Gpu) -> Self {
        Self::on(Some(*gpu))
    }

    fn on(gpu: Option<Gpu>) -> Self {
        Self(Arc::new(ParentOnly::new(State { gpu, slabs: Mutex::default(), deferred_bytes: 0.into() })))
    }

    /// A buffer with unspecified contents, aligned to 512 bytes. After an error the pool is still usable.
    pub fn alloc(&self, bytes: usize) -> Result<PoolBuffer> {
        self.alloc_block(bytes).map(|block| PoolBuffer::new(block, bytes))
    }

    pub(crate) fn alloc_block(&self, bytes: usize) -> Result<Arc<Block>> {
        if self.0.is_inherited() {
            return Err(Error::Forked);
        }
        limits::POOL_BUFFER_BYTES.check(bytes as u64)?;
        let bytes = bytes.max(1).next_multiple_of(ALIGNMENT);
        let (slab, range) = self.0.find_room(bytes).map_or_else(|| self.make_room(bytes), Ok)?;
        Ok(Block::new(Arc::downgrade(&self.0), slab, range))
    }

    /// Gives back every region that holds no buffer.
    pub fn trim(&self) {
        if !self.0.is_inherited() {
            self.0.gpu.inspect(|_| reclaim::drain());
            _ = self.collect(PATIENCE.0, || None::<()>);
            self.0.drop_empty_slabs(|_| true);
        }
    }

    /// The memory that the pool holds, in use or not.
    pub fn reserved_bytes(&self) -> usize {
        if self.0.is_inherited() { 0 } else { lock(&self.0.slabs).0.values().map(|slab| slab.bytes).sum() }
    }

    pub(crate) fn has_room(&self, bytes: usize) -> bool {
        !self.0.is_inherited() && lock(&self.0.slabs).1.has_room(bytes.saturating_add(ALIGNMENT))
    }

    pub(crate) fn gpu(&self) -> Option<Gpu> {
        self.0.gpu
    }

    pub(crate) fn slabs(&self) -> Vec<Arc<Slab>> {
        lock(&self.0.slabs).0.values().cloned().collect()
    }

    #[cold]
    fn make_room(&self, bytes: usize) -> Result<(Arc<Slab>, Range<usize>)> {
        loans::settle(usize::MAX);
        // A caller that is far ahead of its GPU would otherwise take new memory for every buffer.
        let is_worth_waiting = self.0.deferred_bytes.load(Relaxed) >= bytes.max(self.reserved_bytes() / 2);
        let find = || self.0.find_room(bytes);
        match self.collect(if is_worth_waiting { PATIENCE.0 } else { Duration::ZERO }, find)? {
            Some(found) => Ok(found),
            None => self.grow(bytes).or_else(|_| self.collect(PATIENCE.1, find)?.map_or_else(|| self.grow(bytes), Ok)),
        }
    }

    /// Frees the blocks that were waiting for a loan, a child or the GPU, until `find` succeeds or no more will come.
    fn collect<T>(&self, patience: Duration, find: impl Fn() -> Option<T>) -> Result<Option<T>> {
        loans::settle(usize::MAX);
        inherited::release();
        let poll = || {
            let will_come =
                self.0.gpu.is_some() && reclaim::before_allocating() && self.0.deferred_bytes.load(Relaxed) > 0;
            Ok(Some(find()).filter(|found| found.is_some() || !will_come))
        };
        Ok(wait::poll_until(patience, poll)?.flatten())
    }

    fn grow(&self, bytes: usize) -> Result<(Arc<Slab>, Range<usize>)> {
        let generous = (self.reserved_bytes() / 2).clamp(GROWTH.0, GROWTH.1).max(bytes);
        let slab = Slab::new(self.0.gpu, generous).or_else(|_| {
            self.0.drop_empty_slabs(|_| true);
            Slab::new(self.0.gpu, bytes)
        })?;
        let (slabs, free) = &mut *lock(&self.0.slabs);
        slabs.insert(slab.id, slab.clone());
        if bytes < slab.bytes {
            free.give(slab.id, bytes..slab.bytes);
        }
        Ok((slab, 0..bytes))
    }
}

impl State {
    fn find_room(&self, bytes: usize) -> Option<(Arc<Slab>, Range<usize>)> {
        let (slabs, free) = &mut *lock(&self.slabs);
        free.take(bytes).map(|(id, range)| (slabs[&id].clone(), range))
    }

    fn free(&self, slab: &Slab, range: Range<usize>) {
        let is_empty = lock(&self.slabs).1.give(slab.id, range) == slab.bytes;
        if is_empty {
            self.drop_empty_slabs(|other| other.id != slab.id);
        }
    }

    fn drop_empty_slabs(&self, may_go: impl Fn(&Slab) -> bool) {
        // It outlives the lock.
        let mut gone = Vec::new();
        let (slabs, free) = &mut *lock(&self.slabs);
        slabs.retain(|&id, slab| {
            let goes = may_go(slab) && free.take_whole(id, slab.bytes);
            gone.extend(goes.then(|| slab.clone()));
            !goes
        });
    }
}

impl fmt::Debug for MemoryPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = self.0.gpu.map_or("the host".into(), |gpu| format!("{gpu:?}"));
        write!(f, "MemoryPool of {} bytes on {place}", self.reserved_bytes())
    }
}
