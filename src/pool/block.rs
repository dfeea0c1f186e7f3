use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use super::{Slab, State};
use crate::cuda::reclaim::{self, Until};
use crate::os::fork::{ParentOnly, PerProcess};
use crate::os::lock;

/// Every block of this process, by its address. Host and GPU addresses never meet.
static BLOCKS: PerProcess<Mutex<BTreeMap<u64, Weak<Block>>>> = PerProcess::new();

/// A range of a slab. Its buffer holds it, and so does every loan of it.
pub(crate) struct Block {
    pub address: u64,
    /// `None` only while it is dropped.
    place: ParentOnly<Option<Place>>,
    is_unused: AtomicBool,
}

/// Dropping it frees the range.
struct Place {
    pool: Weak<ParentOnly<State>>,
    slab: Arc<Slab>,
    range: Range<usize>,
}

impl Block {
    pub(super) fn new(pool: Weak<ParentOnly<State>>, slab: Arc<Slab>, range: Range<usize>) -> Arc<Self> {
        let (address, place) = (slab.address + range.start as u64, ParentOnly::new(Some(Place { pool, slab, range })));
        let block = Arc::new(Self { address, place, is_unused: false.into() });
        lock(BLOCKS.get()).insert(address, Arc::downgrade(&block));
        block
    }

    /// The block that holds all of those bytes.
    pub fn find(address: u64, len: usize) -> Option<Arc<Self>> {
        let block = lock(BLOCKS.get()).range(..=address).next_back()?.1.upgrade()?;
        ((address - block.address) as usize + len <= block.place().range.len()).then_some(block)
    }

    pub fn slab(&self) -> &Arc<Slab> {
        &self.place().slab
    }

    pub(super) fn is_inherited(&self) -> bool {
        self.place.is_inherited()
    }

    /// No queued work of this process touches it any more, so freeing it need not wait for the GPU.
    pub fn note_unused(&self) {
        self.is_unused.store(true, Relaxed);
    }

    fn place(&self) -> &Place {
        self.place.as_ref().expect("only `drop` takes it")
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.is_inherited() {
            return;
        }
        lock(BLOCKS.get()).remove(&self.address);
        let gpu = self.slab().gpu.filter(|_| !self.is_unused.load(Relaxed));
        let place = self.place.take();
        if let Some(gpu) = gpu {
            reclaim::retire(gpu, Until::GpuIdle, move || drop(place));
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.pool.upgrade().inspect(|pool| pool.free(self.slab.id, self.range.clone()));
    }
}
