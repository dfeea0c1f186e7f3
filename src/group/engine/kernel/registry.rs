//! The slabs of the ranks' registered pools, as this rank has them mapped.

use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::cuda::Scratch;
use crate::group::MOST_RANKS;
use crate::group::control::Mesh;
use crate::group::plan::{Exchange, Span, UNIT};
use crate::group::window::Window;
use crate::layout::IN_VMM;
use crate::memory::GpuView;
use crate::pool::Slab;
use crate::{Error, Gpu, MemoryPool, Result};

const MOST_SLABS: usize = 256;
const SLAB_SHIFT: u32 = 48;

/// `Direct` in cuda/kernels/collective/direct.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Direct {
    place: u64,
    slabs: u64,
    buffer: u64,
    bytes: u64,
    part_begin: u64,
    part_end: u64,
}

impl Direct {
    pub fn is_pooled(&self) -> bool {
        self.place != 0
    }

    pub fn part_bytes(&self) -> usize {
        (self.part_end - self.part_begin) as usize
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

    /// What this rank says of its buffer. Some rank has registered a slab.
    #[inline]
    pub fn describe(&self, exchange: &Exchange, input: Span, output: Span) -> Direct {
        let slabs = self.table.as_ref().expect("the topology has pools").address;
        let place_in = |(slab, number): (&Arc<Slab>, u64)| {
            let offset = input.address.checked_sub(slab.address)?;
            (offset as usize + input.len <= slab.bytes).then_some(number << SLAB_SHIFT | offset)
        };
        let is_fit = input == output && input.address.is_multiple_of(UNIT as u64);
        let place = self.own.iter().zip(1..).find_map(place_in).filter(|_| is_fit).unwrap_or(0);
        let share = output.share(exchange.size);
        let [part_begin, part_end] = [0, 1].map(|edge| output.len.min((exchange.rank + edge) * share) as u64);
        Direct { place, slabs, buffer: output.address, bytes: output.len as u64, part_begin, part_end }
    }
}
