//! The regions of pools that a ring's producer has lent to this process. Each is mapped when a share first needs it,
//! and stays until its pool gives it back.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::{GpuView, Region, RegionOffer};
use crate::cuda::reclaim::{self, Until};
use crate::os::fork::ParentOnly;
use crate::os::{lock, spawn};
use crate::{Error, Gpu, Result};

/// The monitor fills it, so nothing that it does to it makes a CUDA call.
#[derive(Default)]
pub(crate) struct Shelf {
    regions: Mutex<HashMap<u64, Arc<Borrowed>>>,
    /// Why a region may be missing.
    loss: Mutex<Option<Error>>,
}

impl Shelf {
    pub fn put(&self, id: u64, offer: RegionOffer, bytes: usize) {
        let mapped = || ParentOnly::new(Mapped(Mutex::new((State::Offered(offer), Vec::new()))));
        lock(&self.regions).entry(id).or_insert_with(|| Arc::new(Borrowed { bytes, mapped: mapped() }));
    }

    pub fn remove(&self, id: u64) {
        let Some(region) = lock(&self.regions).remove(&id) else { return };
        // Unmapping may wait for the GPU. With no thread to do that, the region must stay.
        let region = std::mem::ManuallyDrop::new(region);
        _ = spawn("warpring unmap", move || drop(std::mem::ManuallyDrop::into_inner(region)));
    }

    pub fn note_loss(&self, why: Error) {
        *lock(&self.loss) = Some(why);
    }

    pub fn get(&self, id: u64) -> Option<Arc<Borrowed>> {
        lock(&self.regions).get(&id).cloned()
    }

    /// `name` is the ring's.
    pub fn why_missing(&self, name: &str) -> Error {
        lock(&self.loss).clone().unwrap_or_else(|| Error::corrupt(name, "a share of a region that was never lent"))
    }
}

pub(crate) struct Borrowed {
    pub bytes: usize,
    mapped: ParentOnly<Mapped>,
}

/// The region, and its view from each GPU that has needed one.
struct Mapped(Mutex<(State, Vec<GpuView>)>);

enum State {
    Offered(RegionOffer),
    Taken(Region),
}

impl Borrowed {
    /// `name` is for errors.
    pub fn region(&self, name: &str) -> Result<Region> {
        let state = &mut lock(&self.mapped.0).0;
        let region = match state {
            State::Taken(region) => return Ok(region.clone()),
            State::Offered(offer) => Region::import(name, &offer.origin, &offer.file, self.bytes)?,
        };
        *state = State::Taken(region.clone());
        Ok(region)
    }

    pub fn address_on(&self, name: &str, gpu: Gpu) -> Result<u64> {
        if let Some(view) = lock(&self.mapped.0).1.iter().find(|view| view.gpu == gpu) {
            return Ok(view.address);
        }
        let view = GpuView::new(name, &self.region(name)?, gpu)?;
        let address = view.address;
        lock(&self.mapped.0).1.push(view);
        Ok(address)
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // Kernels that the library did not launch may still be reading.
        for view in std::mem::take(&mut lock(&self.0).1) {
            reclaim::retire(view.gpu, Until::GpuIdle, move || drop(view));
        }
    }
}
