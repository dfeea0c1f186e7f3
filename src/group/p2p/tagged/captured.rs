//! Messages in a graph. No CPU sees a replay, so each route's go in order, and the receive's kernel checks them.
//!
//! PyTorch posts a batch as separate calls. So those that are posted with no other work between them are gathered, and
//! become one launch on a branch of the graph, which a wait for any of them joins.

use std::sync::Arc;

use super::gpu_routes::captured_blocks;
use super::own_route::queue_copy;
use super::shared::Shared;
use super::transfer::Transfer;
use crate::cuda::{CaptureState, OwnStream};
use crate::ends::{BatchEnd, capture_batch};
use crate::os::lock;
use crate::{Error, Gpu, RawStream, Result};

#[derive(Default)]
pub(super) struct Gatherer {
    open: Option<Batch>,
    /// One is in use until its transfers have been waited for.
    branches: Vec<Arc<OwnStream>>,
}

struct Batch {
    /// Where the caller's stream stood at the last posting.
    frontier: CaptureState,
    branch: Arc<OwnStream>,
    transfers: Vec<Arc<Transfer>>,
}

impl Batch {
    fn stream(&self) -> RawStream {
        // SAFETY: this keeps it, and an end needs it only during a call.
        unsafe { RawStream::short_lived(self.branch.handle.0.cast()) }
    }
}

impl Gatherer {
    pub fn post(&mut self, shared: &Shared, transfer: &Arc<Transfer>) -> Result<()> {
        let extends = transfer.buffer.is_stand_in;
        let (gpu, mark) = (check(shared, transfer)?, transfer.buffer.marked()?.expect("a captured buffer has one"));
        let frontier = gpu.enter().and_then(|_entered| transfer.buffer.stream.raw().capture())?;
        // That capture has failed, for want of a wait.
        self.open.take_if(|batch| batch.frontier.id != frontier.id);
        if self.open.as_ref().is_some_and(|batch| batch.branch.gpu != gpu || !extends && batch.frontier != frontier) {
            self.launch(shared);
        }
        let is_new = self.open.is_none();
        if is_new {
            self.open = Some(Batch { frontier: frontier.clone(), branch: self.idle_branch(gpu)?, transfers: vec![] });
        }
        let batch = self.open.as_mut().expect("it has just been made");
        mark.precede(&batch.stream())?;
        if is_new {
            // Otherwise a batch that nobody waits for would be left out in silence.
            gpu.enter().and_then(|_entered| gpu.kernels()?.launch_nothing(batch.branch.handle))?;
        }
        let owner = &mut *lock(&transfer.buffer.owner);
        *owner = Some(Box::new((owner.take(), batch.branch.clone())));
        batch.frontier = frontier;
        batch.transfers.push(transfer.clone());
        Ok(())
    }

    /// Every captured transfer has finished afterwards.
    pub fn launch(&mut self, shared: &Shared) {
        let Some(batch) = self.open.take() else { return };
        let (stream, gpu) = (batch.stream(), batch.branch.gpu);
        let launched = match gpu.enter().and_then(|_entered| stream.raw().is_capturing()) {
            Ok(false) => Err(Error::invalid("a captured send or receive must be waited for inside its capture")),
            checked => checked.and_then(|_| launch(shared, &batch.transfers, gpu, &stream)),
        };
        for transfer in &batch.transfers {
            transfer.finish(
                launched.clone().and(transfer.note_queued(&stream)).map(|()| transfer.peer.unwrap_or_default()),
            );
        }
    }

    fn idle_branch(&mut self, gpu: Gpu) -> Result<Arc<OwnStream>> {
        if let Some(idle) = self.branches.iter().find(|branch| branch.gpu == gpu && Arc::strong_count(branch) == 1) {
            return Ok(idle.clone());
        }
        let branch = Arc::new(OwnStream::new(gpu)?);
        self.branches.push(branch.clone());
        Ok(branch)
    }
}

/// Refuses a transfer that no graph can carry, and gives its GPU.
pub(super) fn check(shared: &Shared, transfer: &Transfer) -> Result<Gpu> {
    let (member, gpu) = (shared.peers.member(), transfer.buffer.start.gpu.expect("only GPU memory is captured"));
    let peer = transfer.peer.ok_or_else(|| Error::invalid("a receive from any rank cannot be captured in a graph"))?;
    let (route, what) = match transfer.is_send {
        true => (lock(&shared.outbound[peer]).as_ref().map(|route| route.gpu()), "send to"),
        false => (lock(&shared.inbound[peer]).as_ref().map(|route| route.gpu()), "receive from"),
    };
    if peer == member.rank || route == Some(gpu) {
        return Ok(gpu);
    }
    let peer = member.describe(peer);
    Err(Error::invalid(format!(
        "a GPU's first {what} {peer} cannot be captured in a graph; run one before the capture"
    )))
}

/// Captures transfers that have passed `check`, on `stream`.
pub(super) fn launch(shared: &Shared, transfers: &[Arc<Transfer>], gpu: Gpu, stream: &RawStream) -> Result<()> {
    let with = |peer, is_send| transfers.iter().filter(move |it| it.peer == Some(peer) && it.is_send == is_send);
    let (rank, timeout) = (shared.peers.member().rank, *lock(&shared.timeout));
    let own = pair_up(shared, with(rank, true).collect(), with(rank, false))?;
    let messages = |peer, is_send| {
        let message = |it: &Arc<Transfer>| {
            (it.buffer.start.address, it.buffer.element.nearest_header(it.buffer.len).with_tag(it.tag))
        };
        Some(Vec::from_iter(with(peer, is_send).map(message))).filter(|messages| !messages.is_empty())
    };
    let mut outbound = Vec::from_iter(shared.outbound.iter().map(lock));
    let mut inbound = Vec::from_iter(shared.inbound.iter().map(lock));
    let mut ends = Vec::new();
    for (peer, (to, from)) in outbound.iter_mut().zip(&mut inbound).enumerate().filter(|&(peer, _)| peer != rank) {
        let closed = || shared.peers.member().closed_here();
        if let Some(messages) = messages(peer, true) {
            let end = &mut to.as_mut().ok_or_else(closed)?.captured;
            end.set_timeout(timeout);
            ends.push((BatchEnd::Sends(end), messages));
        }
        if let Some(messages) = messages(peer, false) {
            let end = &mut from.as_mut().ok_or_else(closed)?.captured;
            end.set_timeout(timeout);
            ends.push((BatchEnd::Receives(end), messages));
        }
    }
    // SAFETY: a captured buffer's maker vouches for every replay.
    unsafe { capture_batch(stream, captured_blocks(&shared.peers, gpu)?, &mut ends) }?;
    // SAFETY: as above, and they fit.
    own.into_iter().try_for_each(|(send, receive)| unsafe { queue_copy(send, receive, stream) })
}

/// A rank's messages to itself, each with its receive.
fn pair_up<'a>(
    shared: &Shared,
    mut sends: Vec<&'a Arc<Transfer>>,
    receives: impl Iterator<Item = &'a Arc<Transfer>>,
) -> Result<Vec<(&'a Transfer, &'a Transfer)>> {
    let alone =
        || Error::invalid("a captured message from a rank to itself needs its send and its receive in one batch");
    let pair = |receive: &'a Arc<Transfer>| {
        let send = sends.remove(sends.iter().position(|send| send.tag == receive.tag).ok_or_else(alone)?);
        shared.peers.require_fit(receive, shared.peers.member().rank, &send.buffer.element, send.buffer.len)?;
        Ok((&**send, &**receive))
    };
    let pairs = receives.map(pair).collect::<Result<_>>()?;
    if sends.is_empty() { Ok(pairs) } else { Err(alone()) }
}
