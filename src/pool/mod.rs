//! Memory that other processes can map, so that a value which is there already need not be copied in.
//!
//! A pool is a list of *slabs*, each one region. A *block* is a range of a slab that somebody has allocated.

mod block;
mod buffer;
pub(crate) mod loans;
mod slab;

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex};

pub(crate) use block::Block;
pub use buffer::PoolBuffer;
use range_alloc::RangeAllocator;
pub(crate) use slab::Slab;

use crate::cuda::reclaim;
use crate::os::fork::ParentOnly;
use crate::os::lock;
use crate::{Error, Gpu, Result, limits};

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
    slabs: Mutex<Vec<(Arc<Slab>, RangeAllocator<usize>)>>,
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
        Self(Arc::new(ParentOnly::new(State { gpu, slabs: Mutex::default() })))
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
        let found = self.0.find_room(bytes).or_else(|| {
            self.collect();
            self.0.find_room(bytes)
        });
        let (slab, range) = found.map_or_else(|| self.grow(bytes), Ok)?;
        Ok(Block::new(Arc::downgrade(&self.0), slab, range))
    }

    /// Gives back every region that holds no buffer.
    pub fn trim(&self) {
        if !self.0.is_inherited() {
            self.collect();
            self.0.drop_empty_slabs(|_| true);
        }
    }

    /// The memory that the pool holds, in use or not.
    pub fn reserved_bytes(&self) -> usize {
        if self.0.is_inherited() { 0 } else { lock(&self.0.slabs).iter().map(|(slab, _)| slab.bytes).sum() }
    }

    pub(crate) fn gpu(&self) -> Option<Gpu> {
        self.0.gpu
    }

    pub(crate) fn slabs(&self) -> Vec<Arc<Slab>> {
        lock(&self.0.slabs).iter().map(|(slab, _)| slab.clone()).collect()
    }

    /// Frees the blocks that were waiting for a loan or for the GPU.
    fn collect(&self) {
        loans::settle(usize::MAX);
        if self.0.gpu.is_some() {
            reclaim::collect();
        }
    }

    fn grow(&self, bytes: usize) -> Result<(Arc<Slab>, Range<usize>)> {
        let generous = (self.reserved_bytes() / 2).clamp(GROWTH.0, GROWTH.1).max(bytes);
        let slab = Slab::new(self.0.gpu, generous).or_else(|_| {
            self.0.drop_empty_slabs(|_| true);
            Slab::new(self.0.gpu, bytes)
        })?;
        let mut free = RangeAllocator::new(0..slab.bytes);
        let range = free.allocate_range(bytes).expect("the slab was made for it");
        lock(&self.0.slabs).push((slab.clone(), free));
        Ok((slab, range))
    }
}

impl State {
    fn find_room(&self, bytes: usize) -> Option<(Arc<Slab>, Range<usize>)> {
        lock(&self.slabs).iter_mut().find_map(|(slab, free)| Some((slab.clone(), free.allocate_range(bytes).ok()?)))
    }

    fn free(&self, id: u64, range: Range<usize>) {
        let is_empty = lock(&self.slabs).iter_mut().find(|(slab, _)| slab.id == id).is_some_and(|(_, free)| {
            free.free_range(range);
            free.is_empty()
        });
        if is_empty {
            self.drop_empty_slabs(|slab| slab.id != id);
        }
    }

    fn drop_empty_slabs(&self, may_go: impl Fn(&Slab) -> bool) {
        let gone: Vec<_> = lock(&self.slabs).extract_if(.., |(slab, free)| free.is_empty() && may_go(slab)).collect();
        drop(gone);
    }
}

impl fmt::Debug for MemoryPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = self.0.gpu.map_or("the host".into(), |gpu| format!("{gpu:?}"));
        write!(f, "MemoryPool of {} bytes on {place}", self.reserved_bytes())
    }
}
