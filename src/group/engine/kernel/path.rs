//! Finding the best place for a group's inboxes that every rank can reach.
//!
//! Only trying shows what the driver allows, above all for a GPU that a process cannot see. So the ranks try each way
//! in turn, vote on it, and go on to the next together.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::memory::InboxLayout;
use crate::cuda::topology::{NoLink, warn_of_taking_turns};
use crate::group::control::Mesh;
use crate::group::plan::{RankInfo, Topology};
use crate::group::window::{Refusal, Window};
use crate::memory::{GpuRegion, GpuView, Region};
use crate::{Error, Gpu, Handles, Result};

/// Makes a group act as if its GPUs had no peer access.
pub(crate) static FORCE_HOST_PATH: AtomicBool = AtomicBool::new(false);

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
    let legacy = Topology { handles: Some(Handles::Ipc), reason: BY_LEGACY_IPC, ..best };
    let (mut topology, mut outcome) = (best, attempt.at(&best)?);
    if matches!(outcome, Err((why, _)) if why.depends_on_handles()) {
        (topology, outcome) = (legacy, attempt.at(&legacy)?);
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
            let topology = Topology { reason: through_host_because(why), ..Topology::of_gpus(ranks, true) };
            tracing::warn!("group `{name}` is slower: {}; {} found so", topology.reason, mesh.member().describe(rank));
            let inboxes =
                attempt.at(&topology)?.map_err(|_| Error::corrupt(name, "an inbox that is not in host memory"))?;
            Ok((topology, inboxes))
        }
    }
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
                Ok((region, offer)) => {
                    ((Region::Gpu(region), offer), FORCE_HOST_PATH.load(Relaxed).then_some(NoLink::NoPeerAccess))
                }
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
