//! Finding the best place for a group's inboxes that every rank can reach.
//!
//! Only trying shows what the driver allows, above all for a GPU that a process cannot see. So the ranks try each way
//! in turn, vote on it, and go on to the next together.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::memory::InboxLayout;
use super::topology::{RankInfo, Topology};
use crate::cuda::topology::{NoLink, warn_of_taking_turns};
use crate::group::mesh::Mesh;
use crate::memory::{GpuRegion, GpuView, Region, RegionOffer};
use crate::{Error, Gpu, Handles, Result};

/// Makes a group act as if its GPUs had no peer access.
pub(crate) static FORCE_HOST_PATH: AtomicBool = AtomicBool::new(false);

const BY_LEGACY_IPC: &str = "the driver will not map some rank's GPU memory by VMM handles, so legacy IPC shares it";

/// Every rank calls it. It gives each rank's inbox as `gpu` sees it, and waits for no free: that would stall behind
/// another group's pending wait.
pub(super) fn share_inboxes(
    mesh: &Mesh,
    gpu: Gpu,
    ranks: &[RankInfo],
    timeout: Duration,
) -> Result<(Topology, Vec<GpuView>)> {
    let (attempt, best) = (Attempt { mesh, gpu, timeout }, Topology::new(ranks, false));
    if best.parks {
        warn_of_taking_turns(&mesh.member().name);
    }
    let legacy = Topology { handles: Some(Handles::Ipc), reason: BY_LEGACY_IPC, ..best };
    let (mut topology, mut outcome) = (best, attempt.on_gpus(&best)?);
    if matches!(outcome, Err((why, _)) if why.depends_on_handles()) {
        (topology, outcome) = (legacy, attempt.on_gpus(&legacy)?);
    }
    let name = &mesh.member().name;
    match outcome {
        Ok(inboxes) => {
            if topology != best {
                tracing::warn!("group `{name}`: {BY_LEGACY_IPC}");
            }
            Ok((topology, inboxes))
        }
        Err((why, rank)) => {
            let topology = Topology { reason: through_host_because(why), ..Topology::new(ranks, true) };
            tracing::warn!("group `{name}` is slower: {}; {} found so", topology.reason, mesh.member().describe(rank));
            Ok((topology, attempt.on_host(&topology)?))
        }
    }
}

fn through_host_because(why: NoLink) -> &'static str {
    match why {
        NoLink::Hidden => "some rank can neither see nor map another's GPU, so the buffers are in host memory",
        NoLink::Refused => "the driver will not map some rank's GPU memory, so the buffers are in host memory",
        NoLink::StoresLost => "some GPU reports peer access but loses its stores, so the buffers are in host memory",
        NoLink::NoPeerAccess => "some rank's GPU has no peer access to another's, so the buffers are in host memory",
    }
}

struct Attempt<'a> {
    mesh: &'a Mesh,
    gpu: Gpu,
    timeout: Duration,
}

impl Attempt<'_> {
    /// The inner error is the same in every rank: the worst trouble, and the first rank that had it.
    fn on_gpus(&self, topology: &Topology) -> Result<Result<Vec<GpuView>, (NoLink, usize)>> {
        let (name, bytes) = (&self.mesh.member().name, InboxLayout::new(topology).bytes);
        let (own, offer) = GpuRegion::create(self.gpu, topology.handles, bytes)?;
        let (mut views, mut trouble) = (Vec::new(), FORCE_HOST_PATH.load(Relaxed).then_some(NoLink::NoPeerAccess));
        // They last until the vote, since legacy IPC memory must outlive the peers' proofs.
        let regions = self.share((Region::Gpu(own), offer), bytes)?;
        for region in &regions {
            let Region::Gpu(region) = region else { return Err(Error::corrupt(name, "an inbox that is on no GPU")) };
            match region.try_view_from(self.gpu)? {
                Ok(view) => views.push(view),
                Err(unreachable) => {
                    tracing::debug!("{}", unreachable.to_error(name, &self.gpu.uuid(), &region.owner));
                    trouble = trouble.max(Some(unreachable.why));
                }
            }
        }
        let votes = self.mesh.vote(trouble.map_or(0, |why| why as u16), self.timeout)?;
        let first_with = |why: NoLink| Some((why, votes.iter().position(|&vote| vote == why as u16)?));
        Ok(NoLink::ALL.into_iter().rev().find_map(first_with).map_or(Ok(views), Err))
    }

    fn on_host(&self, topology: &Topology) -> Result<Vec<GpuView>> {
        let (name, bytes) = (&self.mesh.member().name, InboxLayout::new(topology).bytes);
        self.share(Region::on_host(bytes)?, bytes)?.iter().map(|region| GpuView::new(name, region, self.gpu)).collect()
    }

    /// Every rank's region, in rank order.
    fn share(&self, (own, offer): (Region, RegionOffer), bytes: usize) -> Result<Vec<Region>> {
        let regions = self.mesh.share_inbox(offer, bytes, self.timeout)?.0.into_iter();
        Ok(regions.map(|region| region.unwrap_or_else(|| own.clone())).collect())
    }
}
