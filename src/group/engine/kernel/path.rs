//! Finding the best place for a group's inboxes that every rank can reach.
//!
//! Only trying shows what the driver allows, above all for a GPU that a process cannot see. So the ranks try each way
//! in turn, vote on it, and go on to the next together.

use std::time::Duration;

use super::memory::{InboxLayout, Landings};
use crate::cuda::Scratch;
use crate::cuda::topology::{NoLink, warn_of_taking_turns};
use crate::group::control::Mesh;
use crate::group::plan::{COPIED_SLOTS, Path, RankInfo, Topic, Topology};
use crate::group::window::{Refusal, Window};
use crate::memory::{GpuRegion, GpuView, Region};
use crate::{Error, Gpu, Handles, Result};

const AS_ASKED: &str = "WARPRING_PATH asks for buffers in host memory";
const BY_LEGACY_IPC: &str = "the driver will not share some rank's GPU memory by VMM handles, so legacy IPC shares it";

/// Every rank calls it. It gives each rank's inbox as `gpu` sees it.
pub(super) fn share_inboxes(
    mesh: &Mesh,
    gpu: Gpu,
    ranks: &[RankInfo],
    timeout: Duration,
) -> Result<(Topology, Vec<GpuView>)> {
    let (attempt, best) = (Attempt { mesh, gpu, timeout }, Topology::of_gpus(ranks, false));
    if best.takes_turns {
        warn_of_taking_turns(&mesh.member().name);
    }
    let (name, wish) = (&mesh.member().name, Path::of_ranks(ranks));
    let through_host = |reason| {
        let topology = Topology { reason, ..Topology::of_gpus(ranks, true) };
        let inboxes =
            attempt.at(&topology)?.map_err(|_| Error::corrupt(name, "an inbox that is not in host memory"))?;
        Ok((topology, inboxes))
    };
    if wish == Path::Host {
        return through_host(AS_ASKED);
    }
    let legacy = Topology { handles: Some(Handles::Ipc), reason: BY_LEGACY_IPC, ..best };
    let (mut topology, mut outcome) = (best, attempt.at(&best)?);
    if matches!(outcome, Err((why, _)) if why.depends_on_handles()) {
        (topology, outcome) = (legacy, attempt.at(&legacy)?);
    }
    match outcome {
        Ok(inboxes) => {
            if topology != best {
                tracing::warn!("group `{name}`: {BY_LEGACY_IPC}");
            }
            Ok((topology, inboxes))
        }
        Err((why, rank)) => {
            let (reason, finder) = (through_host_because(why), mesh.member().describe(rank));
            if wish == Path::Peer {
                let (cause, _) = reason.split_once(", so").expect("each has a cause");
                return Err(Error::no_gpu(format!(
                    "group `{name}`: WARPRING_PATH asks for peer access, but {cause}; {finder} found so"
                )));
            }
            tracing::warn!("group `{name}` is slower: {reason}; {finder} found so");
            through_host(reason)
        }
    }
}

/// Every rank calls it. It also finds each pair's link, which the copy engines use even where other pairs have none.
pub(super) fn share_landings(
    mesh: &Mesh,
    gpu: Gpu,
    ranks: &[RankInfo],
    topology: &mut Topology,
    timeout: Duration,
) -> Result<Landings> {
    let bytes = topology.size * COPIED_SLOTS * topology.copied_slot_bytes();
    if !topology.can_copy {
        return Ok(Landings::None);
    }
    let create = || GpuRegion::create(gpu, Some(topology.handles.unwrap_or(Handles::Vmm)), bytes);
    let own = match (topology.reason != AS_ASKED).then(create) {
        None | Some(Err(Error::NoGpu { .. })) => None,
        Some(created) => Some(created?),
    };
    let all_have_one = !mesh.meet(Topic::Join, u8::from(own.is_some()), timeout)?.contains(&0);
    let Some((own, offer)) = own.filter(|_| all_have_one) else {
        return Scratch::blank(gpu, bytes).map(Landings::Private);
    };
    let window = Window::of_inboxes(mesh, (Region::Gpu(own), offer), bytes, timeout)?;
    let views = Vec::from_iter(window.try_on(gpu)?.into_iter().flatten().map(Result::ok));
    let linked = (0..).zip(&views).fold(0u8, |bits, (owner, view)| bits | u8::from(view.is_some()) << owner);
    let is_near = |rank: &RankInfo| rank.identity.gpu == gpu.uuid() || gpu.has_nvlink_to(&rank.identity.gpu);
    for (rank, [linked, is_near]) in
        mesh.meet(Topic::Join, [linked, ranks.iter().all(is_near).into()], timeout)?.into_iter().enumerate()
    {
        topology.links[rank] = linked;
        topology.crosses_pcie |= is_near == 0;
    }
    if !topology.through_host
        && topology.links[..topology.size].iter().any(|links| links.count_ones() as usize != topology.size)
    {
        // It has no slots in host memory for the pair that has lost its link.
        topology.can_copy = false;
    }
    Ok(Landings::Shared(views))
}

fn through_host_because(why: NoLink) -> &'static str {
    match why {
        NoLink::Hidden => "some rank can neither see nor map another's GPU, so the buffers are in host memory",
        NoLink::Refused => "the driver will not share some rank's GPU memory, so the buffers are in host memory",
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
    /// Every rank's inbox, in rank order.
    fn at(&self, topology: &Topology) -> Result<Result<Vec<GpuView>, Refusal>> {
        let bytes = InboxLayout::new(topology).bytes;
        let (own, trouble) = if topology.through_host {
            (Region::on_host(bytes)?, None)
        } else {
            match GpuRegion::create(self.gpu, Some(topology.handles.unwrap_or(Handles::Vmm)), bytes) {
                Ok((region, offer)) => ((Region::Gpu(region), offer), None),
                // The others wait for some offer, and then for this rank's vote.
                Err(refusal @ Error::NoGpu { .. }) => {
                    tracing::debug!("{refusal}");
                    (Region::on_host(bytes)?, Some(NoLink::Refused))
                }
                Err(error) => return Err(error),
            }
        };
        let views = Window::of_inboxes(self.mesh, own, bytes, self.timeout)?.on_gpu(self.gpu, trouble, self.timeout)?;
        Ok(views.map(|views| views.into_iter().flatten().collect()))
    }
}
