//! Memory that every rank has mapped. The ranks' inboxes are a window, and so are their registered pools.

use std::sync::Arc;
use std::time::Duration;

use super::control::{Member, Mesh, Purpose};
use super::plan::Topic;
use crate::cuda::topology::NoLink;
use crate::memory::{GpuView, Region, RegionOffer};
use crate::os::Mapping;
use crate::{Error, Gpu, Result};

/// Each rank's regions. Every rank makes it and maps it at the same time.
pub(super) struct Window<'a> {
    mesh: &'a Mesh,
    topic: Topic,
    regions: Vec<Vec<(Region, usize)>>,
}

/// The worst trouble that any rank had in mapping a window, and the first rank that had it.
pub(super) type Refusal = (NoLink, usize);

impl<'a> Window<'a> {
    /// One region of `bytes` for each rank, this one's too.
    pub fn of_inboxes(
        mesh: &'a Mesh,
        (own, offer): (Region, RegionOffer),
        bytes: usize,
        timeout: Duration,
    ) -> Result<Self> {
        let Member { name, rank, size, .. } = mesh.member();
        let mut window = Self::share(mesh, Topic::Join, &[(&offer, bytes)], &vec![1; *size], timeout)?;
        window.regions[*rank].push((own, bytes));
        match window.regions.iter().position(|regions| regions[0].1 != bytes) {
            Some(peer) => Err(Error::corrupt(name, format_args!("rank {peer}'s inbox has another size"))),
            None => Ok(window),
        }
    }

    /// Any number of regions from each rank, with their lengths. It leaves out this rank's own.
    pub fn of_pools(mesh: &'a Mesh, own: &[(&RegionOffer, usize)], timeout: Duration) -> Result<Self> {
        Self::share(mesh, Topic::Register, own, &mesh.meet(Topic::Register, own.len(), timeout)?, timeout)
    }

    fn share(
        mesh: &'a Mesh,
        topic: Topic,
        own: &[(&RegionOffer, usize)],
        counts: &[usize],
        timeout: Duration,
    ) -> Result<Self> {
        let (member, purpose) = (mesh.member(), mesh.purpose(Purpose::Window));
        for (peer, &(offer, bytes)) in member.peers().flat_map(|peer| own.iter().map(move |region| (peer, region))) {
            mesh.connection(peer)?.send_region(purpose, offer, bytes)?;
        }
        let from = |peer| {
            let count = if peer == member.rank { 0 } else { counts[peer] };
            (0..count).map(|_| mesh.await_region(peer, purpose, timeout)).collect()
        };
        Ok(Self { mesh, topic, regions: (0..member.size).map(from).collect::<Result<_>>()? })
    }

    pub fn on_cpu(&self) -> Result<Vec<Arc<Mapping>>> {
        let elsewhere = || Error::corrupt(&self.mesh.member().name, "an inbox that is not in host memory");
        self.regions.iter().flatten().map(|(region, _)| region.mapping().cloned().ok_or_else(elsewhere)).collect()
    }

    /// Each rank's regions as `gpu` sees them, or why it does not. The ranks must meet before any drops the window.
    pub fn try_on(&self, gpu: Gpu) -> Result<Vec<Vec<Result<GpuView, NoLink>>>> {
        let name = &self.mesh.member().name;
        let view_of = |(region, _): &(Region, usize)| match region {
            Region::Host(_) => GpuView::new(name, region, gpu).map(Ok),
            Region::Gpu(region) => Ok(region.try_view_from(gpu)?.map_err(|unreachable| {
                tracing::debug!("{}", unreachable.to_error(name, &gpu.uuid(), &region.owner));
                unreachable.why
            })),
        };
        self.regions.iter().map(|regions| regions.iter().map(view_of).collect()).collect()
    }

    /// Each rank's regions as `gpu` sees them, in all ranks or in none. This rank may have `trouble` already.
    ///
    /// It waits for no free, since that would stall behind another group's pending wait.
    pub fn on_gpu(
        &self,
        gpu: Gpu,
        mut trouble: Option<NoLink>,
        timeout: Duration,
    ) -> Result<Result<Vec<Vec<GpuView>>, Refusal>> {
        let mut reached =
            |view: Result<GpuView, NoLink>| view.inspect_err(|&why| trouble = trouble.max(Some(why))).ok();
        let views = Vec::from_iter(
            self.try_on(gpu)?.into_iter().map(|views| views.into_iter().filter_map(&mut reached).collect()),
        );
        // The regions last until here, since legacy IPC memory must outlive the peers' proofs.
        let votes = self.mesh.meet(self.topic, trouble.map_or(0, |why| why as u16), timeout)?;
        let first_with = |why: NoLink| Some((why, votes.iter().position(|&vote| vote == why as u16)?));
        Ok(NoLink::ALL.into_iter().rev().find_map(first_with).map_or(Ok(views), Err))
    }
}
