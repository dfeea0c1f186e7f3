//! The regions of pools that a ring's producer has lent to this process. Each is mapped when a share first needs it,
//! and stays until its pool gives it back.

use std::collections::HashMap;
use std::mem::replace;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::{GpuView, MappingGuard, Part, Region, RegionOffer, shield};
use crate::cuda::reclaim;
use crate::os::fork::ParentOnly;
use crate::os::{Fd, lock, spawn};
use crate::{Error, Gpu, Result};

/// The monitor fills it, so nothing that it does to it makes a CUDA call.
#[derive(Default)]
pub(crate) struct ImportCache {
    regions: Mutex<HashMap<u64, Arc<Borrowed>>>,
    /// Why a region may be missing.
    loss: Mutex<Option<Error>>,
}

impl ImportCache {
    pub fn put(&self, id: u64, offer: RegionOffer, bytes: usize) {
        let mapped = || {
            ParentOnly::new(Mapped { state: Mutex::new((State::Offered(offer), Vec::new())), is_exposed: false.into() })
        };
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

struct Mapped {
    /// The region, and its view from each GPU that has needed one.
    state: Mutex<(State, Vec<GpuView>)>,
    /// The program has had arrays in it, which may have outlived their loan.
    is_exposed: AtomicBool,
}

enum State {
    Offered(RegionOffer),
    /// With the file of one on the host.
    Taken(Region, Option<Fd>),
}

impl Borrowed {
    /// `name` is for errors.
    pub fn region(&self, name: &str) -> Result<Region> {
        let state = &mut lock(&self.mapped.state).0;
        let region = match state {
            State::Taken(region, _) => return Ok(region.clone()),
            State::Offered(offer) => Region::import(name, &offer.origin, &offer.file, self.bytes)?,
        };
        if let (State::Offered(offer), Region::Host(_)) = (replace(state, State::Taken(region.clone(), None)), &region)
        {
            *state = State::Taken(region.clone(), Some(offer.file));
        }
        Ok(region)
    }

    pub fn address_on(&self, name: &str, gpu: Gpu) -> Result<u64> {
        if let Some(view) = lock(&self.mapped.state).1.iter().find(|view| view.gpu == gpu) {
            return Ok(view.address);
        }
        reclaim::before_allocating();
        let view = GpuView::new(name, &self.region(name)?, gpu)?;
        let address = view.address;
        lock(&self.mapped.state).1.push(view);
        Ok(address)
    }

    /// A part at `offset` in it, for a borrower that may write. A device part is `gpu`'s. `None` if only a copy is
    /// safe.
    pub fn shield(&self, part: Part, offset: usize, gpu: Option<Gpu>) -> Result<Option<(Part, Option<MappingGuard>)>> {
        match (&lock(&self.mapped.state).0, part, gpu) {
            (State::Taken(Region::Gpu(region), _), Part::Device { address, len }, Some(gpu)) => {
                self.mapped.is_exposed.store(true, Relaxed);
                Ok(region
                    .read_only_shift(gpu)?
                    .map(|shift| (Part::Device { address: address.wrapping_add(shift), len }, None)))
            }
            (State::Taken(_, Some(file)), Part::Host { address, len }, _) => {
                // SAFETY: the part lies in the region, which the sender leaves alone during the loan.
                let bytes = unsafe { std::slice::from_raw_parts(address as *const u8, len) };
                shield(bytes, file, offset).map(|(part, guard)| Some((part, Some(guard))))
            }
            _ => Ok(None),
        }
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        let views = std::mem::take(&mut lock(&self.state).1);
        views.into_iter().filter(|_| self.is_exposed.load(Relaxed)).for_each(|view| reclaim::defer(view.gpu, view));
    }
}
