//! One rank's tagged messages: posting them, waiting for them, and the end of them all.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::buffer::Buffer;
use super::captured::Gatherer;
use super::driver::{Driver, PATIENCE};
use super::gpu_routes::{Inbound, Outbound};
use super::own_route::OwnRoute;
use super::peers::Peers;
use super::posted::{Posted, Route, Unexpected};
use super::record::{GPU_PIECE_BYTES, HOST_PIECE_BYTES, SLOTS};
use super::recv_queue::RecvQueue;
use super::send_queue::SendQueue;
use super::transfer::Transfer;
use super::unloader::{Unloader, deliver};
use crate::group::control::Mesh;
use crate::os::fork::ParentOnly;
use crate::os::lock;
use crate::stream::FailureHold;
use crate::{Error, RawStream, Result, wait};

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
    pub own_route: OwnRoute,
    /// By rank. They outlast their movers, since dropping an end lets a stream go that it holds.
    pub outbound: Vec<Mutex<Option<Outbound>>>,
    pub inbound: Vec<Mutex<Option<Inbound>>>,
    /// Set before any of those.
    pub uses_gpu: AtomicBool,
    gatherer: Mutex<Gatherer>,
    /// Of each wait on a GPU.
    pub timeout: Mutex<Duration>,
    failure: OnceLock<Error>,
    /// Why a transfer that was queued may not have run.
    gpu_failure: OnceLock<Error>,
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

    /// Whether all that is queued on a GPU has run, apart from replays.
    fn is_done(&self) -> Result<bool> {
        let sent = self.outbound.iter().filter_map(|route| Some(lock(route).as_ref()?.is_done()));
        let received = self.inbound.iter().filter_map(|route| Some(lock(route).as_ref()?.is_done()));
        sent.chain(received).try_fold(true, |all, is_done| Ok(all && is_done?))
    }

    /// Every end is asked, since that lets its stream go.
    #[inline]
    fn check_gpus(&self) -> Result<()> {
        if !self.uses_gpu.load(Relaxed) {
            return Ok(());
        }
        for (peer, (to, from)) in self.outbound.iter().zip(&self.inbound).enumerate() {
            let received = lock(from).as_ref().map_or(Ok(()), Inbound::check);
            if let Err(error) = received.and(lock(to).as_ref().map_or(Ok(()), Outbound::check)) {
                self.gpu_failure.get_or_init(|| self.peers.name_ranks(peer, error));
            }
        }
        self.gpu_failure.get().cloned().map_or(Ok(()), Err)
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
        if !(is_orderly || was_stopped) {
            if !matches!(self.is_done(), Ok(true)) {
                self.gpu_failure.get_or_init(|| error);
            }
            self.outbound.iter().for_each(|route| _ = lock(route).as_ref().map(Outbound::give_up));
            self.inbound.iter().for_each(|route| _ = lock(route).as_ref().map(Inbound::give_up));
        }
        self.peers.let_go();
    }
}

/// Any thread may use it. It makes a ring or a thread only when a route first needs one.
pub struct Matcher(ParentOnly<Arc<Shared>>);

impl Matcher {
    /// A mesh must have only one.
    pub(crate) fn new(mesh: Mesh, timeout: Duration) -> Self {
        let peers = Peers::new(mesh);
        let ranks = || 0..peers.member.size;
        Self(ParentOnly::new(Arc::new(Shared {
            posted: Mutex::new(Posted::new(peers.member.size)),
            send_queues: ranks().map(|peer| Driver::new(Route::To(peer), SendQueue::to(peer))).collect(),
            recv_queues: ranks().map(|peer| Driver::new(Route::From(peer), RecvQueue::from(peer))).collect(),
            unloader: Driver::new(Route::Unexpected, Unloader::default()),
            own_route: OwnRoute::default(),
            outbound: ranks().map(|_| None.into()).collect(),
            inbound: ranks().map(|_| None.into()).collect(),
            uses_gpu: false.into(),
            gatherer: Mutex::default(),
            timeout: timeout.into(),
            failure: OnceLock::new(),
            gpu_failure: OnceLock::new(),
            peers,
        })))
    }

    /// How long one wait on a GPU may last, for transfers from now on.
    pub fn set_timeout(&self, timeout: Duration) {
        _ = self.shared().map(|shared| *lock(&shared.timeout) = timeout);
    }

    /// Posts a send. It waits for no other rank.
    pub fn send(&self, buffer: Buffer, to: usize, tag: u64) -> Result<Arc<Transfer>> {
        let (shared, send) = (self.enter(Some(to))?, Transfer::new(buffer, Some(to), tag, true));
        if send.is_captured() {
            return lock(&shared.gatherer).post(shared, &send).map(|()| send);
        }
        if to == shared.peers.member.rank {
            return self.send_to_self(&send).map(|()| send);
        }
        let is_short = send.buffer.start.gpu.is_some() || send.buffer.len <= SLOTS * HOST_PIECE_BYTES;
        shared.send_queues[to].post(shared, to, &send, is_short).map(|()| send)
    }

    /// Posts a receive from one rank, or from any. A message from a GPU comes through a ring on the buffer's
    /// GPU, or else on the one with the ordinal `own_gpu`.
    pub fn recv(&self, buffer: Buffer, from: Option<usize>, tag: u64, own_gpu: Option<usize>) -> Result<Arc<Transfer>> {
        let (shared, receive) = (self.enter(from)?, Transfer::new(buffer, from, tag, false));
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
        if transfer.is_send && transfer.peer == Some(self.shared()?.peers.member.rank) {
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
        if transfer.is_send && transfer.peer == Some(shared.peers.member.rank) {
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
        match (transfer.is_send, transfer.peer) {
            (true, Some(to)) if to == shared.peers.member.rank => shared.own_route.set_aside(transfer, timeout)?,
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

    /// Fails once a wait has ended everything or a kernel has failed, as each later posting does.
    #[inline]
    pub fn check(&self) -> Result<()> {
        let shared = self.shared()?;
        shared.check_gpus().and(shared.failure.get().cloned().map_or(Ok(()), Err))
    }

    #[inline]
    pub(crate) fn check_gpus(&self) -> Result<()> {
        self.shared()?.check_gpus()
    }

    pub fn has_failed(&self) -> bool {
        self.shared().map_or(true, |shared| shared.failure.get().or(shared.gpu_failure.get()).is_some())
    }

    /// Whether all that is queued on a GPU has run, apart from replays.
    pub fn is_done(&self) -> Result<bool> {
        self.shared()?.is_done()
    }

    /// Fails the waiting receives, and gives the sends and the queued work `timeout` to finish. If they do not, it gives
    /// up and says no. The error is a kernel's failure of which the program has not heard.
    pub fn close(&self, timeout: Duration) -> Result<bool> {
        let Ok(shared) = self.shared() else { return Ok(true) };
        let is_news = !self.has_failed() && !self.holds().iter().any(|hold| hold.was_reported());
        let error = lock(&shared.posted).close(shared.peers.member.closed_here());
        let is_drained = wait::poll_until(timeout, || {
            // First, and again for rings that come late: two ranks whose sends nobody wants would wait for each other.
            shared.stop_receiving(&error, true);
            let has_sent = shared.peers.member.peers().all(|peer| !lock(&shared.posted).has_work(Route::To(peer)));
            let is_done = has_sent && shared.is_done()?;
            shared.check_gpus().map(|()| is_done.then_some(()))
        });
        shared.stop(error, matches!(is_drained, Ok(Some(()))));
        match is_drained {
            Err(Error::Interrupted) | Ok(None) => Ok(false),
            Err(failure) if is_news => Err(failure),
            _ => Ok(true),
        }
    }

    /// Ends every transfer now. Unless it has closed, that ends the group as a failure.
    pub fn give_up(&self) {
        _ = self.shared().map(|shared| shared.stop(shared.peers.member.closed_here(), false));
    }

    /// The same, and the streams go on that its failures hold.
    pub fn abort(&self) {
        self.give_up();
        let Ok(shared) = self.shared() else { return };
        _ = shared.check_gpus();
        shared.inbound.iter().for_each(|route| drop(lock(route).take()));
        shared.outbound.iter().for_each(|route| drop(lock(route).take()));
    }

    /// Of its receives.
    pub fn holds(&self) -> Vec<Arc<FailureHold>> {
        let routes = self.shared().into_iter().flat_map(|shared| &shared.inbound);
        routes.flat_map(|route| Vec::from_iter(lock(route).iter().flat_map(Inbound::holds))).collect()
    }

    /// As a drop does.
    pub(crate) fn end(&self) {
        if !std::thread::panicking() {
            _ = self.close(Duration::ZERO);
        }
        self.abort();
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
    pub(super) fn enter(&self, peer: Option<usize>) -> Result<&Arc<Shared>> {
        let shared = self.check().map(|()| &*self.0)?;
        match (peer, shared.peers.member.size) {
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
        let (source, lent) = (shared.peers.member.rank, Some(send.clone()));
        let message = Unexpected { source, tag: send.tag, element, bytes: vec![], lent };
        let met = lock(&shared.posted).keep(&shared.peers, message);
        met.into_iter().for_each(|(receive, message)| deliver(shared, receive, message));
        Ok(())
    }
}

impl Drop for Matcher {
    fn drop(&mut self) {
        self.end();
    }
}
