//! The slabs of the ranks' registered pools, as this rank has them mapped.

use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::cuda::Scratch;
use crate::group::MOST_RANKS;
use crate::group::control::Mesh;
use crate::group::plan::{Exchange, InPlace, Kind, Span, UNIT};
use crate::group::window::Window;
use crate::layout::IN_VMM;
use crate::memory::GpuView;
use crate::pool::Slab;
use crate::{Error, Gpu, MemoryPool, Result};

const MOST_SLABS: usize = 256;
const SLAB_SHIFT: u32 = 48;
const ELSEWHERE: u64 = 0;
const NOTHING: u64 = 1;

/// `Direct` in cuda/kernels/collective/direct.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Direct {
    places: [[u64; 2]; MOST_RANKS],
    slabs: u64,
    source: u64,
    target: u64,
    begin: u64,
    end: u64,
    is_pairwise: u64,
}

impl Direct {
    /// For a reduction of this rank's own memory.
    pub fn into_own(target: Span) -> Self {
        Self { target: target.address, end: target.len as u64, ..Self::zeroed() }
    }

    pub fn is_pooled(&self) -> bool {
        self.places[0][0] != ELSEWHERE
    }

    /// The longest stretch that this rank works on.
    pub fn work_bytes(&self, whole: &Exchange) -> usize {
        if self.is_pairwise != 0 { whole.longest_here() } else { (self.end - self.begin) as usize }
    }
}

/// Its holder drops it only when no queued work can touch it.
#[derive(Default)]
pub(super) struct Registry {
    own: Vec<Arc<Slab>>,
    /// By rank, in the order of that rank's `own`.
    peers: [Vec<GpuView>; MOST_RANKS],
    /// The addresses of all those. `None` until some rank has registered a slab.
    table: Option<Scratch>,
}

impl Registry {
    /// Every rank calls it. It adds the slabs that each rank's pool has now, for all ranks or, with the reason, for none.
    pub fn add(
        &mut self,
        mesh: &Mesh,
        gpu: Gpu,
        pool: &MemoryPool,
        timeout: Duration,
    ) -> Result<Result<(), &'static str>> {
        // Legacy IPC memory may die with its rank, under the others' kernels.
        let is_new =
            |slab: &Arc<Slab>| slab.offer.origin.place == IN_VMM && self.own.iter().all(|known| known.id != slab.id);
        let new: Vec<_> = pool.slabs().into_iter().filter(is_new).take(MOST_SLABS - self.own.len()).collect();
        let offers = Vec::from_iter(new.iter().map(|slab| (&*slab.offer, slab.bytes)));
        let Ok(views) = Window::of_pools(mesh, &offers, timeout)?.on_gpu(gpu, None, timeout)? else {
            return Ok(Err("some rank cannot map another's pool"));
        };
        if self.peers.iter().zip(&views).any(|(known, new)| known.len() + new.len() > MOST_SLABS) {
            return Err(Error::corrupt(&mesh.member().name, "too many regions of pools"));
        }
        if !new.is_empty() || views.iter().any(|views| !views.is_empty()) {
            self.own.extend(new);
            self.peers.iter_mut().zip(views).for_each(|(known, new)| known.extend(new));
            self.write_table(gpu, mesh.member().rank)?;
        }
        Ok(if self.table.is_some() { Ok(()) } else { Err("no rank's pool has memory with VMM handles yet") })
    }

    /// Queued kernels may be reading it, but the entries that they know of do not change.
    fn write_table(&mut self, gpu: Gpu, own_rank: usize) -> Result<()> {
        let mut addresses = vec![0u64; MOST_RANKS * MOST_SLABS];
        for (rank, row) in addresses.chunks_mut(MOST_SLABS).enumerate() {
            let own = self.own.iter().map(|slab| slab.address).filter(|_| rank == own_rank);
            row.iter_mut()
                .zip(own.chain(self.peers[rank].iter().map(|view| view.address)))
                .for_each(|(to, it)| *to = it);
        }
        let bytes = bytemuck::cast_slice(&addresses);
        let table = self.table.take().map_or_else(|| Scratch::blank(gpu, bytes.len()), Ok)?;
        // SAFETY: the table is that long, and a `Vec` is not pinned.
        unsafe { gpu.write(self.table.insert(table).address, bytes) }?;
        gpu.utility().synchronize()
    }

    /// What this rank says of its buffers. Some rank has registered a slab.
    pub fn describe(&self, kind: Kind, whole: &Exchange) -> Direct {
        let InPlace { read, written, source, target, range, is_pairwise } = InPlace::new(kind, whole);
        let place_of = |span: Span, peer| {
            let place_in = |(slab, number): (&Arc<Slab>, u64)| {
                let offset = span.address.checked_sub(slab.address)?;
                (offset as usize + span.len <= slab.bytes).then_some(number << SLAB_SHIFT | offset)
            };
            let is_shared = span.len > 0 && peer != whole.rank && peer < whole.size;
            if is_shared { self.own.iter().zip(1..).find_map(place_in).unwrap_or(ELSEWHERE) } else { NOTHING }
        };
        let places: [_; MOST_RANKS] =
            std::array::from_fn(|peer| [read[peer], written[peer]].map(|span| place_of(span, peer)));
        let mut used = whole.sends.iter().chain(&whole.receives).filter(|span| span.len > 0);
        let is_fit =
            used.all(|span| span.address.is_multiple_of(UNIT as u64)) && !places.as_flattened().contains(&ELSEWHERE);
        let [source, target] = [source, target].map(|span| if span.len > 0 { span.address } else { 0 });
        Direct {
            places: if is_fit { places } else { [[ELSEWHERE; 2]; _] },
            slabs: self.table.as_ref().expect("the topology has pools").address,
            // A part that is in its place already need not move.
            source: if is_pairwise && target == 0 { 0 } else { source },
            target,
            begin: range.start as u64,
            end: range.end as u64,
            is_pairwise: is_pairwise.into(),
        }
    }
}
