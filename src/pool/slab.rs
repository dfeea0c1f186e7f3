use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use crate::memory::{GRANULE, GpuRegion, Region, RegionOffer, size_filling};
use crate::os::{Bequest, lock};
use crate::{Gpu, Result};

/// A connection over which a slab has been lent.
pub(crate) trait Borrower: Send + Sync {
    /// Makes the peer unmap it.
    fn recall(&self, slab: u64);
}

/// One region of a pool. It lives as long as its pool keeps it, or any block in it does.
pub(crate) struct Slab {
    /// Never zero, and never used twice in a process.
    pub id: u64,
    pub address: u64,
    pub bytes: usize,
    pub gpu: Option<Gpu>,
    _bequest: Option<Bequest>,
    pub offer: Arc<RegionOffer>,
    _region: Region,
    borrowers: Mutex<Vec<Weak<dyn Borrower>>>,
}

impl Slab {
    /// It has at least `bytes`.
    pub(super) fn new(gpu: Option<Gpu>, bytes: usize) -> Result<Arc<Self>> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let bytes = size_filling(GRANULE, bytes);
        let (address, (region, offer)) = match gpu {
            Some(gpu) => {
                let (region, offer) = GpuRegion::create(gpu, None, bytes)?;
                region.expose();
                (region.cpu_view("a pool")?.address, (Region::Gpu(region), offer))
            }
            None => {
                let made = Region::on_host(bytes)?;
                (made.0.mapping().expect("it is on the host").start() as u64, made)
            }
        };
        let _bequest = region.mapping().map(|mapping| mapping.bequeath(&offer.file));
        let (id, offer) = (NEXT_ID.fetch_add(1, Relaxed), offer.into());
        Ok(Arc::new(Self { id, address, bytes, gpu, _bequest, offer, _region: region, borrowers: Mutex::default() }))
    }

    pub fn lend_to(&self, borrower: Weak<dyn Borrower>) {
        let mut borrowers = lock(&self.borrowers);
        borrowers.retain(|borrower| borrower.strong_count() > 0);
        borrowers.push(borrower);
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        let borrowers = std::mem::take(&mut *lock(&self.borrowers));
        borrowers.iter().filter_map(Weak::upgrade).for_each(|borrower| borrower.recall(self.id));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Borrower for AtomicU64 {
        fn recall(&self, slab: u64) {
            self.store(slab, Relaxed);
        }
    }

    #[test]
    fn it_forgets_the_borrowers_that_have_gone_and_recalls_the_rest() {
        let (slab, stays) = (Slab::new(None, 1).unwrap(), Arc::new(AtomicU64::new(0)));
        slab.lend_to(Arc::<AtomicU64>::downgrade(&stays));
        (0..100).for_each(|_| slab.lend_to(Arc::<AtomicU64>::downgrade(&Arc::default())));
        assert_eq!(lock(&slab.borrowers).len(), 2);
        let id = Arc::into_inner(slab).unwrap().id;
        assert_eq!(stays.load(Relaxed), id);
    }
}
