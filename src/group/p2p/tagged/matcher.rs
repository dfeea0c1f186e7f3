//! One rank's tagged messages: posting them, waiting for them, and the end of them all.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::buffer::Buffer;
use super::copier::{Copier, Location};
use super::driver::{Driver, PATIENCE};
use super::peers::Peers;
use super::posted::{Posted, Route, Unexpected};
use super::record::{HOST_PIECE_BYTES, SLOTS};
use super::recv_queue::RecvQueue;
use super::send_queue::SendQueue;
use super::transfer::Transfer;
use super::unloader::{Unloader, deliver, zeroed_bytes};
use crate::group::control::Mesh;
use crate::os::fork::ParentOnly;
use crate::os::lock;
use crate::{Error, Result, wait};

/// A wait looks this often for a death, since its peer may itself be waiting for the rank that died.
const GLANCE: Duration = Duration::from_millis(50);

/// What the callers and the routes' threads share.
pub(super) struct Shared {
    pub peers: Peers,
    pub posted: Mutex<Posted>,
    /// By rank. Those of this rank are never used.
    send_queues: Vec<Driver>,
    recv_queues: Vec<Driver>,
    unloader: Driver,
    failure: OnceLock<Error>,
}

impl Shared {
    pub fn driver(&self, route: Route) -> &Driver {
        match route {
            Route::To(peer) => &self.send_queues[peer],
            Route::From(peer) => &self.recv_queues[peer],
            Route::Unexpected => &self.unloader,
        }
    }

    /// The routes on which a message from `source`, or from any rank, can come.
    fn recv_queues_from(&self, source: Option<usize>) -> impl Iterator<Item = &Driver> {
        self.peers
            .member
            .peers()
            .filter(move |&peer| source.is_none_or(|source| source == peer))
            .map(|peer| &self.recv_queues[peer])
    }

    fn stop_receiving(&self, error: &Error, is_orderly: bool) {
        self.recv_queues_from(None).chain([&self.unloader]).for_each(|driver| driver.stop(self, error, is_orderly));
    }

    /// Every transfer has finished when this returns.
    fn stop(&self, error: Error, is_orderly: bool) {
        let mut posted = lock(&self.posted);
        let was_stopped = std::mem::replace(&mut posted.is_stopped, true);
        let error = posted.close(error);
        drop(posted);
        if !(is_orderly || was_stopped) {
            // First, so that a rank that finds a ring abandoned also finds the cause.
            self.peers.give_up();
        }
        self.stop_receiving(&error, is_orderly);
        self.peers.member.peers().for_each(|peer| self.send_queues[peer].stop(self, &error, is_orderly));
        self.send_queues.iter().chain(&self.recv_queues).chain([&self.unloader]).for_each(Driver::join);
        self.peers.let_go();
    }
}

/// Any thread may use it. It makes a ring or a thread only when a route first needs one.
pub struct Matcher(ParentOnly<Arc<Shared>>);

impl Matcher {
    /// A mesh must have only one.
    pub fn new(mesh: Mesh) -> Self {
        let peers = Peers::new(mesh);
        let ranks = || 0..peers.member.size;
        Self(ParentOnly::new(Arc::new(Shared {
            posted: Mutex::new(Posted::new(peers.member.size)),
            send_queues: ranks().map(|peer| Driver::new(Route::To(peer), SendQueue::to(peer))).collect(),
            recv_queues: ranks().map(|peer| Driver::new(Route::From(peer), RecvQueue::from(peer))).collect(),
            unloader: Driver::new(Route::Unexpected, Unloader::default()),
            failure: OnceLock::new(),
            peers,
        })))
    }

    /// Posts a send. It waits for no other rank. A send to this rank is copied before this returns.
    pub fn send(&self, buffer: Buffer, to: usize, tag: u64) -> Result<Arc<Transfer>> {
        let (shared, send) = (self.enter(Some(to))?, Transfer::new(buffer, Some(to), tag, true));
        if to == shared.peers.member.rank {
            send.finish(self.send_to_self(&send.buffer, tag)?.map(|()| to));
            return Ok(send);
        }
        let is_short = send.buffer.start.gpu.is_none() && send.buffer.len <= SLOTS * HOST_PIECE_BYTES;
        let outcome = lock(&shared.posted).post_send(to, &send);
        match outcome {
            Err(error) => send.finish(Err(error)),
            Ok(is_first) => {
                if is_first && is_short {
                    shared.send_queues[to].help(shared, &send, Duration::ZERO);
                }
                if send.outcome().is_none() {
                    shared.send_queues[to].wake(shared);
                }
            }
        }
        Ok(send)
    }

    /// Posts a receive from one rank, or from any. A message from a GPU comes through a ring on the buffer's
    /// GPU, or else on the one with the ordinal `own_gpu`.
    pub fn recv(&self, buffer: Buffer, from: Option<usize>, tag: u64, own_gpu: Option<usize>) -> Result<Arc<Transfer>> {
        let (shared, receive) = (self.enter(from)?, Transfer::new(buffer, from, tag, false));
        let gpu = receive.buffer.start.gpu.map(|gpu| gpu.ordinal());
        let mut posted = lock(&shared.posted);
        posted.gpu = gpu.or(own_gpu).or(posted.gpu);
        let outcome = posted.post_receive(&shared.peers, &receive);
        drop(posted);
        match outcome {
            Err(error) => receive.finish(Err(error)),
            Ok(Some(message)) => deliver(shared, receive.clone(), message),
            Ok(None) if gpu.is_none() && receive.buffer.len <= HOST_PIECE_BYTES => {
                shared.recv_queues_from(from).for_each(|queue| queue.mention(shared));
            }
            Ok(None) => shared.recv_queues_from(from).for_each(|queue| queue.wake(shared)),
        }
        Ok(receive)
    }

    /// Says whether the transfer has finished. A timeout ends nothing, but the death of any rank ends everything.
    pub fn wait(&self, transfer: &Transfer, timeout: Duration) -> Result<bool> {
        if transfer.outcome().is_some() {
            return Ok(true);
        }
        let (shared, started) = (self.shared()?, Instant::now());
        match (transfer.is_send, transfer.peer) {
            (true, Some(to)) => shared.send_queues[to].help(shared, transfer, timeout.min(PATIENCE)),
            (_, from) => {
                // One thread cannot sleep on several rings.
                let budget = from.map_or(Duration::ZERO, |_| timeout.min(PATIENCE));
                shared.recv_queues_from(from).for_each(|queue| queue.help(shared, transfer, budget));
            }
        }
        let mut pieces_moved = transfer.pieces_moved();
        loop {
            let left = timeout.saturating_sub(started.elapsed());
            if transfer.wait(left.min(GLANCE))? || left < GLANCE {
                return Ok(transfer.outcome().is_some());
            }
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
        if transfer.outcome().is_none() {
            self.fail(shared.peers.first_cause().unwrap_or_else(|| shared.peers.timed_out(transfer, timeout)));
        }
        Ok(())
    }

    /// Makes a transfer time out if its message has not begun to move, which harms nothing.
    pub(super) fn withdraw(&self, transfer: &Arc<Transfer>, timeout: Duration) {
        let shared = &*self.0;
        let withdraw = || {
            if transfer.pieces_moved() == 0 && lock(&shared.posted).withdraw(transfer) {
                transfer.finish(Err(shared.peers.timed_out(transfer, timeout)));
            }
        };
        match transfer.peer.filter(|_| transfer.is_send) {
            Some(to) => shared.send_queues[to].between_steps(shared, withdraw),
            None => withdraw(),
        }
    }

    /// Fails once a wait has ended everything, as each later posting does.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.shared()?.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Fails the waiting receives, and gives the queued sends `timeout` to finish. If they do not, it aborts and says
    /// no.
    pub fn close(&self, timeout: Duration) -> bool {
        let Ok(shared) = self.shared() else { return true };
        let error = lock(&shared.posted).close(shared.peers.member.closed_here());
        let is_drained = wait::poll_until(timeout, || {
            // First, and again for rings that come late: two ranks whose sends nobody wants would wait for each other.
            shared.stop_receiving(&error, true);
            let posted = lock(&shared.posted);
            Ok(shared.peers.member.peers().all(|peer| !posted.has_work(Route::To(peer))).then_some(()))
        });
        let is_drained = matches!(is_drained, Ok(Some(())));
        shared.stop(error, is_drained);
        is_drained
    }

    /// Ends every transfer now. That ends the group as a failure.
    pub fn abort(&self) {
        if let Ok(shared) = self.shared() {
            shared.stop(shared.peers.member.closed_here(), false);
        }
    }

    /// As a drop does.
    pub(crate) fn end(&self) {
        if std::thread::panicking() { self.abort() } else { _ = self.close(Duration::ZERO) }
    }

    fn fail(&self, error: Error) {
        let error = self.0.failure.get_or_init(|| error);
        self.0.stop(error.clone(), false);
    }

    #[inline]
    fn shared(&self) -> Result<&Arc<Shared>> {
        if self.0.is_inherited() { Err(Error::Forked) } else { Ok(&self.0) }
    }

    #[inline]
    fn enter(&self, peer: Option<usize>) -> Result<&Arc<Shared>> {
        let shared = self.check().map(|()| &*self.0)?;
        match (peer, shared.peers.member.size) {
            (Some(peer), size) if peer >= size => Err(Error::invalid(format!("a group of {size} has no rank {peer}"))),
            _ => Ok(shared),
        }
    }

    /// The inner error is the send's outcome.
    fn send_to_self(&self, buffer: &Buffer, tag: u64) -> Result<Result<()>> {
        let mut bytes = zeroed_bytes(buffer.len)?;
        buffer.wait_until_ready(Duration::MAX)?;
        // SAFETY: the send has not finished, and `bytes` is as long as it.
        unsafe { Copier::default().copy(buffer.start.gpu, Location::of_mut(&mut bytes), buffer.start, buffer.len) }?;
        let mut posted = lock(&self.0.posted);
        if let Some(error) = &posted.why_closed {
            return Ok(Err(error.clone()));
        }
        let met = posted
            .keep(&self.0.peers, Unexpected { source: self.0.peers.member.rank, tag, element: buffer.element, bytes });
        drop(posted);
        met.into_iter().for_each(|(receive, message)| deliver(&self.0, receive, message));
        Ok(Ok(()))
    }
}

impl Drop for Matcher {
    fn drop(&mut self) {
        self.end();
    }
}
