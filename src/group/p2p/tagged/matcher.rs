//! Posting one rank's tagged messages, and waiting for them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::buffer::Buffer;
use super::driver::PATIENCE;
use super::posted::Unexpected;
use super::record::{GPU_PIECE_BYTES, HOST_PIECE_BYTES, SLOTS};
use super::shared::Shared;
use super::transfer::Transfer;
use super::unloader::deliver;
use crate::group::control::Mesh;
use crate::os::fork::ParentOnly;
use crate::os::lock;
use crate::{Error, RawStream, Result, wait};

/// A wait looks this often for a death, since its peer may itself be waiting for the rank that died.
const GLANCE: Duration = Duration::from_millis(50);

/// Any thread may use it. It makes a ring or a thread only when a route first needs one.
pub struct Matcher(pub(super) ParentOnly<Arc<Shared>>);

impl Matcher {
    /// A mesh must have only one.
    pub(crate) fn new(mesh: Mesh, timeout: Duration) -> Self {
        Self(ParentOnly::new(Shared::new(mesh, timeout).into()))
    }

    /// How long one wait on a GPU may last, for transfers from now on.
    pub fn set_timeout(&self, timeout: Duration) {
        _ = self.shared().map(|shared| *lock(&shared.timeout) = timeout);
    }

    /// Posts a send. It waits for no other rank.
    pub fn send(&self, buffer: Buffer, to: usize, tag: u64) -> Result<Arc<Transfer>> {
        let shared = self.enter(Some(to))?;
        let send = Transfer::new(shared.peers.log(), buffer, Some(to), tag, true);
        if send.is_captured() {
            return lock(&shared.gatherer).post(shared, &send).map(|()| send);
        }
        if to == shared.peers.member().rank {
            return self.send_to_self(&send).map(|()| send);
        }
        let is_short = send.buffer.start.gpu.is_some() || send.buffer.len <= SLOTS * HOST_PIECE_BYTES;
        shared.send_queues[to].post(shared, to, &send, is_short).map(|()| send)
    }

    /// Posts a receive from one rank, or from any. A message from a GPU comes through a ring on the buffer's
    /// GPU, or else on the one with the ordinal `own_gpu`.
    pub fn recv(&self, buffer: Buffer, from: Option<usize>, tag: u64, own_gpu: Option<usize>) -> Result<Arc<Transfer>> {
        let shared = self.enter(from)?;
        let receive = Transfer::new(shared.peers.log(), buffer, from, tag, false);
        if receive.is_captured() {
            return lock(&shared.gatherer).post(shared, &receive).map(|()| receive);
        }
        let gpu = receive.buffer.marked()?.map(|mark| mark.gpu().ordinal());
        let mut posted = lock(&shared.posted);
        posted.gpu = gpu.or(own_gpu).or(posted.gpu);
        let outcome = posted.post_receive(&shared.peers, &receive);
        drop(posted);
        match outcome {
            Err(error) => receive.finish(Err(error)),
            Ok(Some(message)) => deliver(shared, receive.clone(), message),
            Ok(None) if receive.buffer.len <= if gpu.is_some() { 2 * GPU_PIECE_BYTES } else { HOST_PIECE_BYTES } => {
                shared.recv_queues_from(from).for_each(|queue| queue.mention(shared));
            }
            Ok(None) => shared.recv_queues_from(from).for_each(|queue| queue.wake(shared)),
        }
        Ok(receive)
    }

    /// Waits until `stream` has been put behind the transfer, or with no stream until it has run, and says whether that
    /// was in time. A timeout ends nothing, but the death of any rank ends everything.
    #[inline]
    pub fn wait(&self, transfer: &Transfer, stream: Option<&RawStream>, timeout: Duration) -> Result<bool> {
        if transfer.buffer.mark.is_none() {
            return self.wait_for_outcome(transfer, None, timeout);
        }
        let (shared, started) = (self.shared()?, Instant::now());
        if transfer.is_captured() && transfer.outcome().is_none() {
            lock(&shared.gatherer).launch(shared);
        }
        if let (false, Some(stream), Some(gpu)) = (transfer.is_captured(), stream, transfer.buffer.start.gpu)
            && gpu.enter().and_then(|_entered| stream.raw().is_capturing())?
        {
            return Err(Error::invalid("a send or a receive from before a capture cannot be waited for inside it"));
        }
        transfer.is_awaited.store(stream.is_some(), Relaxed);
        let waited = self.wait_for_outcome(transfer, stream, timeout);
        transfer.is_awaited.store(false, Relaxed);
        match (waited?, stream) {
            (false, _) => Ok(false),
            (_, Some(stream)) => transfer.precede(stream).and(shared.check_gpus()).map(|()| true),
            (_, None) => {
                let has_run = || Ok(self.has_run(transfer)?.then_some(()));
                Ok(wait::poll_until(timeout.saturating_sub(started.elapsed()), has_run)?.is_some())
            }
        }
    }

    /// Waits until it has run, with no limit. It moves nothing and watches no other rank.
    pub fn watch(&self, transfer: &Transfer) -> Result<()> {
        if transfer.is_send && transfer.peer == Some(self.shared()?.peers.member().rank) {
            self.0.own_route.set_aside(transfer, Duration::MAX)?;
        }
        transfer.wait(Duration::MAX)?;
        wait::for_gpu(|| self.has_run(transfer))
    }

    /// Whether nothing more will touch its memory, outside a graph. The error is the failure of any kernel.
    pub fn has_run(&self, transfer: &Transfer) -> Result<bool> {
        if transfer.buffer.mark.is_none() || transfer.is_captured() {
            return Ok(transfer.outcome().is_some());
        }
        let shared = self.shared()?;
        if transfer.is_send && transfer.peer == Some(shared.peers.member().rank) {
            shared.own_route.set_aside(transfer, Duration::ZERO)?;
        }
        let has_run = transfer.outcome().is_some() && transfer.queued_mark().is_none_or(|mark| mark.has_passed());
        shared.check_gpus().map(|()| has_run)
    }

    #[inline]
    fn wait_for_outcome(&self, transfer: &Transfer, stream: Option<&RawStream>, timeout: Duration) -> Result<bool> {
        if transfer.outcome().is_some() {
            return Ok(true);
        }
        let (shared, started) = (self.shared()?, Instant::now());
        let _waiting = shared.peers.wait_for(transfer);
        match (transfer.is_send, transfer.peer) {
            (true, Some(to)) if to == shared.peers.member().rank => shared.own_route.set_aside(transfer, timeout)?,
            (true, Some(to)) => shared.send_queues[to].help(shared, transfer, timeout.min(PATIENCE), None),
            (_, from) => {
                // One thread cannot sleep on several rings.
                let budget = from.map_or(Duration::ZERO, |_| timeout.min(PATIENCE));
                shared.recv_queues_from(from).for_each(|queue| queue.help(shared, transfer, budget, stream));
            }
        }
        let mut pieces_moved = transfer.pieces_moved();
        loop {
            let left = timeout.saturating_sub(started.elapsed());
            if transfer.wait(left.min(GLANCE))? || left < GLANCE {
                return Ok(transfer.outcome().is_some());
            }
            // It may be waiting behind a stream that a failed receive holds.
            shared.check_gpus()?;
            // What a rank sent before it died still arrives.
            let is_moving = std::mem::replace(&mut pieces_moved, transfer.pieces_moved()) != pieces_moved;
            if let Some(cause) = shared.peers.first_cause().filter(|_| !is_moving && transfer.outcome().is_none()) {
                self.fail(cause);
            }
        }
    }

    /// For a transfer that has outlasted the group's `timeout`. It ends everything, so that nothing touches the
    /// transfer's memory afterwards.
    pub fn time_out(&self, transfer: &Transfer, timeout: Duration) -> Result<()> {
        let shared = self.shared()?;
        if !self.has_run(transfer)? {
            self.fail(shared.peers.first_cause().unwrap_or_else(|| shared.peers.timed_out(transfer, timeout)));
        }
        Ok(())
    }

    /// Makes a transfer time out if its message has not begun to move, which harms nothing.
    pub(super) fn withdraw(&self, transfer: &Arc<Transfer>, timeout: Duration) {
        if transfer.pieces_moved() != 0 {
            return;
        }
        // Its words can take a while to find, and nothing may hold a mover up.
        let (shared, error) = (&*self.0, self.0.peers.timed_out(transfer, timeout));
        let withdraw = || {
            if transfer.pieces_moved() == 0 && lock(&shared.posted).withdraw(transfer) {
                transfer.finish(Err(error));
            }
        };
        match transfer.peer.filter(|_| transfer.is_send) {
            Some(to) => shared.send_queues[to].between_steps(shared, withdraw),
            None => withdraw(),
        }
    }

    #[inline]
    pub(super) fn shared(&self) -> Result<&Arc<Shared>> {
        if self.0.is_inherited() { Err(Error::Forked) } else { Ok(&self.0) }
    }

    #[inline]
    pub(super) fn enter(&self, peer: Option<usize>) -> Result<&Arc<Shared>> {
        let shared = self.check().map(|()| &*self.0)?;
        match (peer, shared.peers.member().size) {
            (Some(peer), size) if peer >= size => Err(Error::invalid(format!("a group of {size} has no rank {peer}"))),
            _ => Ok(shared),
        }
    }

    /// Host memory is copied before this returns.
    fn send_to_self(&self, send: &Arc<Transfer>) -> Result<()> {
        let (shared, element) = (&*self.0, send.buffer.element);
        if let Some(error) = &lock(&shared.posted).why_closed {
            send.finish(Err(error.clone()));
            return Ok(());
        }
        if send.buffer.marked()?.is_none() {
            shared.own_route.set_aside(send, Duration::ZERO)?;
            send.let_go();
        }
        let (source, lent) = (shared.peers.member().rank, Some(send.clone()));
        let message = Unexpected { source, tag: send.tag, element, bytes: vec![], lent };
        let met = lock(&shared.posted).keep(&shared.peers, message);
        met.into_iter().for_each(|(receive, message)| deliver(shared, receive, message));
        Ok(())
    }
}
