use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use crate::memory::{GRANULE, GpuRegion, Region, RegionOffer, size_filling};
use crate::os::lock;
use crate::{Gpu, Result};

/// One region of a pool. It lives as long as its pool keeps it, or any block in it does.
pub(crate) struct Slab {
    /// Never zero, and never used twice in a process.
    pub id: u64,
    pub address: u64,
    pub bytes: usize,
    pub gpu: Option<Gpu>,
    pub offer: Arc<RegionOffer>,
    _region: Region,
    recalls: Mutex<Vec<Box<dyn FnOnce() + Send>>>,
}

impl Slab {
    /// It has at least `bytes`.
    pub(super) fn new(gpu: Option<Gpu>, bytes: usize) -> Result<Arc<Self>> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let bytes = size_filling(GRANULE, bytes);
        let (address, (region, offer)) = match gpu {
            Some(gpu) => {
                let (region, offer) = GpuRegion::create(gpu, None, bytes)?;
                (region.cpu_view("a pool")?.address, (Region::Gpu(region), offer))
            }
            None => {
                let made = Region::on_host(bytes)?;
                (made.0.mapping().expect("it is on the host").start() as u64, made)
            }
        };
        let (id, offer) = (NEXT_ID.fetch_add(1, Relaxed), offer.into());
        Ok(Arc::new(Self { id, address, bytes, gpu, offer, _region: region, recalls: Mutex::default() }))
    }

    /// `recall` runs when the slab goes, to make a peer unmap it.
    pub fn on_drop(&self, recall: impl FnOnce() + Send + 'static) {
        lock(&self.recalls).push(Box::new(recall));
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        std::mem::take(&mut *lock(&self.recalls)).into_iter().for_each(|recall| recall());
    }
}
