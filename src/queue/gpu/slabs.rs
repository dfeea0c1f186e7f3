//! A *slab* is the GPU memory of one segment. The segment's `version` is its number, and the store has its
//! descriptor.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytemuck::Zeroable;

use super::FdStore;
use super::enclosure::ENCLOSURE;
use crate::cuda::reclaim::{self, Until};
use crate::layout::{IN_VMM, Origin};
use crate::memory::{GRANULE, GpuRegion, GpuView, RegionOffer, size_filling};
use crate::os::{Fd, lock};
use crate::queue::list::Word;
use crate::queue::segments::{Kind, Segment};
use crate::queue::{NAME, QueueHandle, Room};
use crate::{Error, Gpu, Handles, Result, wait};

/// The kernel limits the descriptors that wait in a user's sockets.
const MOST_SLABS: usize = 128;
/// How long to wait for the store, which a stopped process may have. A putter has another way.
const PUTTERS_PATIENCE: Duration = Duration::from_millis(100);
const GETTERS_PATIENCE: Duration = Duration::from_secs(5);

/// Those that this process has mapped, by number.
#[derive(Default)]
pub(in crate::queue) struct Slabs(Mutex<HashMap<u64, Slab>>);

struct Slab {
    segment: usize,
    view: Option<GpuView>,
    users: Arc<()>,
}

/// A slab stays mapped while this lives. Dropping it makes no CUDA call.
pub(super) struct Use {
    pub address: u64,
    _user: Arc<()>,
}

impl Slab {
    fn begin_use(&self) -> Use {
        Use { address: self.view.as_ref().expect("only `drop` takes it").address, _user: self.users.clone() }
    }

    fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.users) > 1
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        if let Some(view) = self.view.take().filter(|_| self.is_in_use()) {
            reclaim::retire(view.gpu, Until::AllWork, view);
        }
    }
}

/// Few sizes, so that slabs are reused, and each at most a quarter or a granule too large.
fn slab_bytes(len: usize) -> usize {
    size_filling(GRANULE.max(1 << (len.max(4).ilog2() - 2)), len)
}

impl Slabs {
    pub fn is_empty(&self) -> bool {
        lock(&self.0).is_empty()
    }
}

impl QueueHandle {
    /// A segment on `gpu` for `len` bytes, with its slab. The inner error says why there is none to be had.
    pub(super) fn claim_slab(self: &Arc<Self>, gpu: Gpu, len: usize) -> Result<Result<(Room, Use), String>> {
        let (file, bytes, mut kind) = (self.file()?, slab_bytes(len), DefaultHasher::new());
        (gpu.uuid(), bytes).hash(&mut kind);
        let room = Room::of_segment(self, self.claim(Kind::Gpu(kind.finish()), len)?);
        let segment = &file.table()[room.segment];
        let reuse = || match segment.version.get() {
            // A killed putter's copy may still be running.
            number if number == 0 || segment.committed.get() == 0 => Ok(None),
            number => self.find_slab((room.segment, number), &gpu.uuid(), len, gpu, PUTTERS_PATIENCE),
        };
        match reuse().transpose().unwrap_or_else(|| self.make_slab(room.segment, gpu, bytes)) {
            Ok(slab) => Ok(Ok((room, slab))),
            Err(error @ Error::Interrupted) => Err(error),
            Err(error) => Ok(Err(error.to_string())),
        }
    }

    fn make_slab(&self, segment: usize, gpu: Gpu, bytes: usize) -> Result<Use> {
        let is_slab =
            |segment: &&Segment| segment.is_on_gpu() && !segment.suits(ENCLOSURE) && segment.version.get() != 0;
        let found = self.file.table().iter().filter(is_slab).count() as u64 + 1;
        if found > MOST_SLABS as u64 {
            return Err(Error::Limit { what: "a queue's regions of GPU memory", found, limit: MOST_SLABS as u64 });
        }
        let (region, offer) = GpuRegion::create(gpu, Some(Handles::Vmm), bytes)?;
        let view = region.view_from(NAME, gpu)?;
        Ok(self.keep_slab((segment, self.post(segment, &[offer.file])?), view))
    }

    /// Gives a claimed segment a new number, under which the store has the descriptors.
    pub(super) fn post(&self, segment: usize, descriptors: &[Fd]) -> Result<u64> {
        let (number, version) = (self.file.new_number(), &self.file.table()[segment].version);
        self.with_fd_store(PUTTERS_PATIENCE, |fd_store| {
            version.set(0);
            self.go_round(fd_store, 0)?;
            version.set(number);
            fd_store.post(number, 0, descriptors).inspect_err(|_| version.set(0)).map(|()| number)
        })
    }

    /// `None` if they have gone.
    pub(super) fn collect(&self, number: u64) -> Result<Option<Vec<Fd>>> {
        self.with_fd_store(GETTERS_PATIENCE, |fd_store| self.go_round(fd_store, number))
    }

    /// The slab that holds `len` bytes of an item, as `gpu` sees it. `None` if it has gone.
    pub(super) fn slab_of(&self, place: (usize, u64), owner: &[u8; 16], len: usize, gpu: Gpu) -> Result<Option<Use>> {
        self.find_slab(place, owner, len, gpu, GETTERS_PATIENCE)
    }

    fn find_slab(
        &self,
        (segment, number): (usize, u64),
        owner: &[u8; 16],
        len: usize,
        gpu: Gpu,
        patience: Duration,
    ) -> Result<Option<Use>> {
        let slabs = lock(&self.own.slabs.0);
        if let Some(slab) = slabs.get(&number).filter(|slab| slab.view.as_ref().is_some_and(|view| view.gpu == gpu)) {
            return Ok(Some(slab.begin_use()));
        }
        drop(slabs);
        let found = self.with_fd_store(patience, |fd_store| self.go_round(fd_store, number))?;
        let Some(file) = found.and_then(|mut found| found.pop()) else { return Ok(None) };
        let offer = RegionOffer { origin: Origin { place: IN_VMM, gpu: *owner, ..Origin::zeroed() }, file };
        let view = GpuRegion::offered(offer, slab_bytes(len)).view_from(NAME, gpu)?;
        Ok(Some(self.keep_slab((segment, number), view)))
    }

    fn keep_slab(&self, (segment, number): (usize, u64), view: GpuView) -> Use {
        let slab = Slab { segment, view: Some(view), users: Arc::default() };
        let used = slab.begin_use();
        let _replaced = lock(&self.own.slabs.0).insert(number, slab);
        used
    }

    /// Drops the descriptors of the slabs that have been given back, and this process's mappings of them.
    pub(in crate::queue) fn tidy_slabs(&self) {
        let is_stale = |number: &u64, slab: &mut Slab| self.file.table()[slab.segment].version.get() != *number;
        let _stale: Vec<_> =
            lock(&self.own.slabs.0).extract_if(|number, slab| is_stale(number, slab) && !slab.is_in_use()).collect();
        let has_stale_posts = &self.file.page().has_stale_posts;
        if has_stale_posts.swap(0, SeqCst) != 0
            && self.with_fd_store(Duration::ZERO, |fd_store| self.go_round(fd_store, 0)).is_err()
        {
            has_stale_posts.set(1);
        }
    }

    /// A slab gets its number only while its maker has the store, so none comes to life meanwhile.
    fn go_round(&self, fd_store: &FdStore, wanted: u64) -> Result<Option<Vec<Fd>>> {
        let on_gpus = self.file.table().iter().filter(|segment| segment.is_on_gpu());
        let live: HashSet<_> = on_gpus.map(|segment| segment.version.get()).filter(|&number| number != 0).collect();
        fd_store.go_round(self.file.new_number(), |number| live.contains(&number), wanted)
    }

    /// Runs `work` while nobody else has the store.
    fn with_fd_store<T>(&self, patience: Duration, work: impl FnOnce(&FdStore) -> Result<T>) -> Result<T> {
        let fd_store = self.fd_store.as_ref().ok_or_else(|| Error::no_gpu("this queue carries only host memory"))?;
        let user = &self.file.page().fd_store_user;
        let take_over = |last| (last == 0 || !self.file.is_present(last)) && user.replace(last, self.own.number);
        if wait::poll_until(patience, || Ok(take_over(user.get()).then_some(())))?.is_none() {
            let detail = "waiting for a process that has stopped while it had the descriptors of the queue's items";
            return Err(Error::timed_out(NAME, patience, detail));
        }
        let done = work(fd_store);
        user.set(0);
        done
    }
}
