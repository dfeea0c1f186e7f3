//! NCCL as the peer of a check.

use std::ffi::c_int;

use crate::cli::Outcome;
use crate::cli::bench::{Case, ROOT, StreamCalls, Workload};
use crate::cli::pair::TIMEOUT;
use crate::cli::toolbox::Toolbox;
use crate::nccl::api::{Address, Comm, F32, LIBRARY, Nccl, SUM, UniqueId};
use crate::stream::sealed;
use crate::{Group, RawStream};

/// NCCL has no fused norm.
pub(super) fn offers(case: Case) -> bool {
    case != Case::AllReduceRmsNorm
}

/// The variables that run NCCL at its best, less those that the user has set.
pub(super) fn settings(shares_a_gpu: bool, is_set: impl Fn(&str) -> bool) -> Vec<(&'static str, &'static str)> {
    let settings = [
        // With mixing, small calls replayed from a graph take several times as long.
        (true, "NCCL_GRAPH_MIXING_SUPPORT", "0"),
        // All the ranks are on this machine.
        (true, "NCCL_SOCKET_IFNAME", "lo"),
        (shares_a_gpu, "NCCL_MULTI_RANK_GPU_ENABLE", "1"),
        (shares_a_gpu, "NCCL_NVLS_ENABLE", "0"),
    ];
    settings
        .into_iter()
        .filter(|(applies, name, _)| *applies && !is_set(name))
        .map(|(_, name, to)| (name, to))
        .collect()
}

/// Calls a function of NCCL and names it in the error. Needs `unsafe` around it.
macro_rules! call {
    ($nccl:expr, $function:ident($($argument:expr),*)) => {
        $nccl.outcome(stringify!($function), $nccl.$function($($argument),*)).map_err(Box::<dyn std::error::Error + Send + Sync>::from)
    };
}

pub(super) fn load() -> Outcome<Nccl> {
    let hint = "add its folder to LD_LIBRARY_PATH (pip's is site-packages/nvidia/nccl/lib)";
    Ok(Nccl::open(LIBRARY.as_ref()).map_err(|error| format!("{error}; {hint}"))?)
}

/// A communicator of the ranks of `host`, this one on the toolbox's GPU. It waits for them with no deadline.
pub(super) fn join(host: &mut Group, tools: &Toolbox) -> Outcome<Communicator> {
    let (nccl, mut id, mut comm) = (load()?, UniqueId([0; _]), 0);
    // NCCL takes the GPU whose context is current.
    tools.stream.context().bind_to_thread()?;
    if host.rank() == ROOT {
        // SAFETY: `id` outlives the call.
        unsafe { call!(nccl, ncclGetUniqueId(&mut id)) }?;
    }
    host.broadcast(&mut id.0, ROOT, TIMEOUT)?;
    let (size, rank) = (host.size() as c_int, host.rank() as c_int);
    // SAFETY: `comm` outlives the call.
    unsafe { call!(nccl, ncclCommInitRank(&mut comm, size, id, rank)) }?;
    Ok(Communicator { nccl, comm })
}

pub(super) struct Communicator {
    nccl: Nccl,
    comm: Comm,
}

impl Communicator {
    /// All-to-all, gather and scatter as NCCL's guide writes them, since only releases from 2.28 have calls for them.
    /// The promise is that of `enqueue`.
    unsafe fn exchange_parts(&self, stream: Address, work: &Workload, to: Address, from: Address) -> Outcome {
        let (Self { nccl, comm }, part) = (self, work.part());
        let moves = |sender: usize, receiver: usize| match work.case {
            Case::Gather => receiver == ROOT,
            Case::Scatter => sender == ROOT,
            _ => true,
        };
        // SAFETY: it takes no arguments.
        unsafe { call!(nccl, ncclGroupStart()) }?;
        let posted = (0..work.ranks).try_for_each(|peer| {
            if moves(work.rank, peer) {
                let start = if work.case == Case::Gather { 0 } else { peer * part };
                // SAFETY: a gather's input is one part, and the others' has one for each rank.
                unsafe { call!(nccl, ncclSend(from + 4 * start, part, F32, peer as c_int, *comm, stream)) }?;
            }
            if moves(peer, work.rank) {
                let start = if work.case == Case::Scatter { 0 } else { peer * part };
                // SAFETY: a scatter's output is one part, and the others' has one for each rank.
                unsafe { call!(nccl, ncclRecv(to + 4 * start, part, F32, peer as c_int, *comm, stream)) }?;
            }
            Ok(())
        });
        // SAFETY: it takes no arguments.
        posted.and(unsafe { call!(nccl, ncclGroupEnd()) })
    }
}

impl StreamCalls for Communicator {
    unsafe fn enqueue(&mut self, stream: &RawStream, work: &Workload, to: u64, from: u64) -> Outcome {
        let (nccl, comm, stream) = (&self.nccl, self.comm, sealed::Stream::handle(stream).addr());
        let (to, from, len, part, root) = (to as Address, from as Address, work.len, work.part(), ROOT as c_int);
        // SAFETY: the caller's promise. Each count is that of the workload's input or output.
        unsafe {
            match work.case {
                Case::AllReduce => call!(nccl, ncclAllReduce(from, to, len, F32, SUM, comm, stream)),
                Case::AllGather => call!(nccl, ncclAllGather(from, to, part, F32, comm, stream)),
                Case::ReduceScatter => call!(nccl, ncclReduceScatter(from, to, part, F32, SUM, comm, stream)),
                Case::Broadcast => call!(nccl, ncclBroadcast(to, to, len, F32, root, comm, stream)),
                Case::Reduce => call!(nccl, ncclReduce(to, to, len, F32, SUM, root, comm, stream)),
                Case::AllToAll | Case::Gather | Case::Scatter => self.exchange_parts(stream, work, to, from),
                // NCCL has none, and this is PyTorch's.
                Case::Barrier => call!(nccl, ncclAllReduce(from, to, 1, F32, SUM, comm, stream)),
                Case::SendRecv => work.turns().into_iter().try_for_each(|sends| match sends {
                    true => call!(nccl, ncclSend(from, len, F32, work.next() as c_int, comm, stream)),
                    false => call!(nccl, ncclRecv(to, len, F32, work.previous() as c_int, comm, stream)),
                }),
                case => Err(format!("NCCL has no {}", case.name()).into()),
            }
        }
    }

    fn first_failure(&self) -> Outcome {
        let mut result = 0;
        // SAFETY: the communicator is alive, and `result` outlives the call.
        unsafe { call!(self.nccl, ncclCommGetAsyncError(self.comm, &mut result)) }?;
        Ok(self.nccl.outcome("a call on the GPU", result)?)
    }

    fn parks(&self) -> bool {
        false
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // SAFETY: the communicator is alive, and is not used again.
        unsafe { self.nccl.ncclCommDestroy(self.comm) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_user_s_variables_stand_and_separate_gpus_keep_nvls() {
        let names =
            |shares, set| settings(shares, |name| name == set).iter().map(|(name, _)| *name).collect::<Vec<_>>();
        assert_eq!(names(false, ""), ["NCCL_GRAPH_MIXING_SUPPORT", "NCCL_SOCKET_IFNAME"]);
        assert_eq!(
            names(true, "NCCL_GRAPH_MIXING_SUPPORT"),
            ["NCCL_SOCKET_IFNAME", "NCCL_MULTI_RANK_GPU_ENABLE", "NCCL_NVLS_ENABLE"]
        );
    }
}
