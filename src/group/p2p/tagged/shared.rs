//! All the state of one rank's tagged messages.

use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use super::captured::Gatherer;
use super::driver::Driver;
use super::gpu_routes::{Inbound, Outbound};
use super::gpu_watch::GpuWatch;
use super::own_route::OwnRoute;
use super::peers::Peers;
use super::posted::{Posted, Route};
use super::recv_queue::RecvQueue;
use super::send_queue::SendQueue;
use super::unloader::Unloader;
use crate::group::control::Mesh;
use crate::os::lock;
use crate::{Error, Result};

/// What the callers and the routes' threads share.
pub(super) struct Shared {
    pub peers: Peers,
    pub posted: Mutex<Posted>,
    /// By rank. Those of this rank are never used.
    pub send_queues: Vec<Driver>,
    recv_queues: Vec<Driver>,
    unloader: Driver,
    pub own_route: OwnRoute,
    /// By rank. They outlast their movers, since dropping an end lets a stream go that it holds.
    pub outbound: Vec<Mutex<Option<Outbound>>>,
    pub inbound: Vec<Mutex<Option<Inbound>>>,
    pub gpu_watch: GpuWatch,
    pub gatherer: Mutex<Gatherer>,
    /// Of each wait on a GPU.
    pub timeout: Mutex<Duration>,
    pub failure: OnceLock<Error>,
}

impl Shared {
    pub fn new(mesh: Mesh, timeout: Duration) -> Self {
        let peers = Peers::new(mesh);
        let ranks = || 0..peers.member().size;
        Self {
            posted: Mutex::new(Posted::new(peers.member().size)),
            send_queues: ranks().map(|peer| Driver::new(Route::To(peer), SendQueue::to(peer))).collect(),
            recv_queues: ranks().map(|peer| Driver::new(Route::From(peer), RecvQueue::from(peer))).collect(),
            unloader: Driver::new(Route::Unexpected, Unloader::default()),
            own_route: OwnRoute::default(),
            outbound: ranks().map(|_| None.into()).collect(),
            inbound: ranks().map(|_| None.into()).collect(),
            gpu_watch: GpuWatch::default(),
            gatherer: Mutex::default(),
            timeout: timeout.into(),
            failure: OnceLock::new(),
            peers,
        }
    }

    pub fn driver(&self, route: Route) -> &Driver {
        match route {
            Route::To(peer) => &self.send_queues[peer],
            Route::From(peer) => &self.recv_queues[peer],
            Route::Unexpected => &self.unloader,
        }
    }

    /// The routes on which a message from `source`, or from any rank, can come.
    pub fn recv_queues_from(&self, source: Option<usize>) -> impl Iterator<Item = &Driver> {
        self.peers
            .member()
            .peers()
            .filter(move |&peer| source.is_none_or(|source| source == peer))
            .map(|peer| &self.recv_queues[peer])
    }

    pub fn stop_receiving(&self, error: &Error, is_orderly: bool) {
        self.recv_queues_from(None).chain([&self.unloader]).for_each(|driver| driver.stop(self, error, is_orderly));
    }

    /// Whether all that is queued on a GPU has run, apart from replays.
    pub fn is_done(&self) -> Result<bool> {
        let sent = self.outbound.iter().filter_map(|route| Some(lock(route).as_ref()?.is_done()));
        let received = self.inbound.iter().filter_map(|route| Some(lock(route).as_ref()?.is_done()));
        sent.chain(received).try_fold(true, |all, is_done| Ok(all && is_done?))
    }

    #[inline]
    pub fn check_gpus(&self) -> Result<()> {
        self.gpu_watch.check(&self.peers)
    }

    /// Every transfer has finished when this returns.
    pub fn stop(&self, error: Error, is_orderly: bool) {
        let mut posted = lock(&self.posted);
        let was_stopped = std::mem::replace(&mut posted.is_stopped, true);
        let error = posted.close(error);
        drop(posted);
        if !(is_orderly || was_stopped) {
            // First, so that a rank that finds a ring abandoned also finds the cause.
            self.peers.give_up();
            self.gpu_watch.give_up();
        }
        self.stop_receiving(&error, is_orderly);
        self.peers.member().peers().for_each(|peer| self.send_queues[peer].stop(self, &error, is_orderly));
        self.send_queues.iter().chain(&self.recv_queues).chain([&self.unloader]).for_each(Driver::join);
        if !(is_orderly || was_stopped || matches!(self.is_done(), Ok(true))) {
            self.gpu_watch.failure.get_or_init(|| error);
        }
        self.peers.let_go();
    }
}
