use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use super::{Slab, State, inherited};
use crate::cuda::reclaim;
use crate::os::fork::{self, ParentOnly, PerProcess};
use crate::os::lock;

/// Every block of this process, by its address. Host and GPU addresses never meet.
static BLOCKS: PerProcess<Mutex<BTreeMap<u64, Weak<Block>>>> = PerProcess::new();

/// A range of a slab. Its buffer holds it, and so does every loan of it.
pub(crate) struct Block {
    pub address: u64,
    /// `None` only while it is dropped.
    place: ParentOnly<Option<Place>>,
    is_unused: AtomicBool,
    /// A mutable slice of it may be alive.
    pub(super) may_be_written: AtomicBool,
    /// The count of forks when it was made.
    made_at: u64,
}

/// Dropping it frees the range.
struct Place {
    pool: Weak<ParentOnly<State>>,
    slab: Arc<Slab>,
    range: Range<usize>,
    /// Its pool counts it among the bytes that wait for the GPU.
    is_deferred: bool,
}

impl Block {
    pub(super) fn new(pool: Weak<ParentOnly<State>>, slab: Arc<Slab>, range: Range<usize>) -> Arc<Self> {
        let (address, (is_unused, may_be_written)) = (slab.address + range.start as u64, Default::default());
        let place = ParentOnly::new(Some(Place { pool, slab, range, is_deferred: false }));
        let block = Arc::new(Self { address, place, is_unused, may_be_written, made_at: fork::count() });
        lock(BLOCKS.get()).insert(address, Arc::downgrade(&block));
        block
    }

    /// The block that holds all of those bytes, unless safe code could write them during a loan.
    pub fn find(address: u64, len: usize) -> Option<Arc<Self>> {
        let block = lock(BLOCKS.get()).range(..=address).next_back()?.1.upgrade()?;
        let is_inside = (address - block.address) as usize + len <= block.place().range.len();
        (is_inside && !block.may_be_written.load(Relaxed)).then_some(block)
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
        let Some(mut place) = self.place.take() else { return };
        match place.slab.gpu {
            None => inherited::keep_for_children(self.made_at, place),
            Some(_) if self.is_unused.load(Relaxed) => {}
            Some(gpu) => {
                place.pool.upgrade().inspect(|pool| _ = pool.deferred_bytes.fetch_add(place.range.len(), Relaxed));
                place.is_deferred = true;
                reclaim::defer(gpu, place);
            }
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let Some(pool) = self.pool.upgrade() else { return };
        pool.free(&self.slab, self.range.clone());
        pool.deferred_bytes.fetch_sub(if self.is_deferred { self.range.len() } else { 0 }, Relaxed);
    }
}
