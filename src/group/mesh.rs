//! A rank's connections to all the others, and what it knows of their fate. Collectives, channels and tagged
//! messages are each built on it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU32};
use std::time::Duration;

use super::connect::Pairs;
use super::fault::{Fault, FaultKind};
use super::member::{ByPeer, Member};
use super::page::GroupPage;
use super::roster::Roster;
use crate::error::Id;
use crate::layout::End;
use crate::memory::{Region, RegionOffer, gain_by_swapping_rows, swap_rows};
use crate::rendezvous::Connection;
use crate::{Channel, Consumer, Error, Producer, Result, RingSpec, wait};

/// What a mesh sends over its connections.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Page,
    Inbox,
    Channel,
    TaggedRing,
    TaggedGpuRing,
    Pool,
}

/// Cheap to clone, and any thread may use it.
#[derive(Clone)]
pub struct Mesh(Arc<Shared>);

struct Shared {
    pairs: Pairs,
    /// Tells its offers from those of other meshes on the same connections.
    number: u32,
    next_number: Arc<AtomicU32>,
    ballots: AtomicU16,
}

/// Looks for a region, and gives its length too.
type Poll<'a> = dyn Fn() -> Result<Option<(Region, usize)>> + 'a;

impl Drop for Shared {
    fn drop(&mut self) {
        // Another mesh may keep the connections, and then no hang-up says so.
        if !self.pairs.roster.is_inherited() {
            self.pairs.roster.withdraw();
        }
    }
}

impl Mesh {
    /// Waits until this rank has a connection to every other.
    pub(crate) fn connect(member: Member, timeout: Duration) -> Result<Self> {
        let pairs = Pairs::connect(member, timeout)?;
        Ok(Self(Arc::new(Shared { pairs, number: 0, next_number: Arc::new(AtomicU32::new(1)), ballots: 0.into() })))
    }

    /// Another group of the same ranks, on the same connections. Each of the two closes and fails apart from
    /// the other. Every rank calls it. Its name is this one's with `suffix`.
    pub(crate) fn duplicate(&self, suffix: &str, timeout: Duration) -> Result<Self> {
        let (mut member, number) = (self.member().clone(), self.0.next_number.fetch_add(1, Relaxed));
        member.name += suffix;
        member.id = Id::new();
        let await_page = |poll: &Poll| self.poll_peer(0, timeout, poll);
        self.beside(member, self.0.pairs.connections.clone(), number, timeout, await_page)
    }

    /// A mesh of some of these ranks, which have agreed on its `number`. The wait for its page ends once it `is_void`.
    pub(super) fn of_survivors(
        &self,
        member: Member,
        number: u32,
        timeout: Duration,
        is_void: impl Fn() -> bool,
    ) -> Result<Self> {
        self.0.next_number.fetch_max(number.saturating_add(1), Relaxed);
        let connections = ByPeer::try_from_fn(&member, |peer| self.connection(member.old_ranks[peer]).cloned())?;
        let void = || Fault::new(FaultKind::Left, 0, 0).to_error(self.member());
        let await_page = |poll: &Poll| wait::poll_until(timeout, || if is_void() { Err(void()) } else { poll() });
        self.beside(member, connections, number, timeout, await_page)
    }

    /// Rank 0 of the new mesh makes its page.
    fn beside(
        &self,
        member: Member,
        connections: ByPeer<Arc<Connection>>,
        number: u32,
        timeout: Duration,
        await_page: impl FnOnce(&Poll) -> Result<Option<(Region, usize)>>,
    ) -> Result<Self> {
        let purpose = purpose_in(number, Purpose::Page);
        let page = if member.rank == 0 {
            let (page, offer) = Region::on_host(GroupPage::BYTES)?;
            connections.iter().try_for_each(|(_, peer)| peer.send_region(purpose, &offer, GroupPage::BYTES))?;
            (page, GroupPage::BYTES)
        } else {
            let received = await_page(&|| connections[0].recv_region(purpose, Duration::ZERO))?;
            received.ok_or_else(|| join_timed_out(&member, 0, timeout).to_error(&member))?
        };
        let mut pairs = Pairs::new(member, page)?;
        connections.iter().try_for_each(|(peer, connection)| pairs.add(peer, connection.clone()))?;
        Ok(Self(Arc::new(Shared { pairs, number, next_number: self.0.next_number.clone(), ballots: 0.into() })))
    }

    pub(super) fn number(&self) -> u32 {
        self.0.number
    }

    pub(super) fn next_number(&self) -> u32 {
        self.0.next_number.load(Relaxed)
    }

    /// Closes the descriptors that wait on its connections for the meshes with such numbers.
    pub(super) fn discard_offers(&self, is_over: impl Fn(u32) -> bool) {
        let is_unwanted = |purpose: u64| is_over((purpose >> 32) as u32);
        self.0.pairs.connections.iter().for_each(|(_, connection)| connection.discard_offers(is_unwanted));
    }

    #[inline]
    pub fn member(&self) -> &Member {
        &self.0.pairs.roster.member
    }

    #[inline]
    pub(super) fn roster(&self) -> &Arc<Roster> {
        &self.0.pairs.roster
    }

    pub(crate) fn connection(&self, peer: usize) -> Result<&Arc<Connection>> {
        self.0.pairs.connections.get(peer)
    }

    /// The number under which this mesh sends such offers. The caller may use the low 16 bits.
    pub(crate) fn purpose(&self, purpose: Purpose) -> u64 {
        purpose_in(self.0.number, purpose)
    }

    /// Fails once this rank has given up or closed, or one of its collectives has failed.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.0.pairs.roster.check()
    }

    /// Names the rank that died or failed first, and never one that only gave up because of it. An orderly
    /// close is no cause. It reads shared memory and makes no system call.
    pub fn first_cause(&self) -> Option<Error> {
        match &self.0.pairs.roster {
            roster if roster.is_inherited() => Some(Error::Forked),
            roster => roster.first_cause().map(|cause| cause.to_error(self.member())),
        }
    }

    /// Why `peer` is no longer in the group: the first cause, or `Closed` if there is none.
    pub fn departure_of(&self, peer: usize) -> Option<Error> {
        match &self.0.pairs.roster {
            roster if roster.is_inherited() => Some(Error::Forked),
            roster => roster.departure(peer).map(|fault| roster.trace(fault).to_error(self.member())),
        }
    }

    /// As `departure_of`, but only once `peer` has hung up: its process has ended, or has dropped the group.
    pub fn exit_of(&self, peer: usize) -> Option<Error> {
        self.connection(peer).ok()?.has_hung_up().then(|| self.departure_of(peer))?
    }

    /// Ends the group for a reason of this rank's own, and gives the first cause. The others blame this rank
    /// only if nothing went wrong before.
    pub fn give_up(&self) -> Error {
        if self.0.pairs.roster.is_inherited() { Error::Forked } else { self.0.pairs.give_up() }
    }

    /// Leaves in good order, unless this thread is panicking.
    /// `accept_verdict` in cuda/kernels/collective/lane.cuh does the same on a GPU.
    pub(crate) fn accept_verdict(&self, verdict: [u64; 2]) -> Result<()> {
        let kind = match verdict {
            [0, 0] => return Ok(()),
            [0, _] => FaultKind::DiffersElsewhere,
            _ => FaultKind::FailedElsewhere,
        };
        Err(self.roster().fail(Fault::new(kind, self.member().rank, self.member().rank)))
    }

    pub(super) fn leave(&self) {
        if std::thread::panicking() {
            self.give_up();
        } else if !self.0.pairs.roster.is_inherited() {
            self.0.pairs.roster.leave();
        }
    }

    pub(crate) fn warn_of_staging(&self, why: &str) {
        tracing::warn!(
            "group `{}` goes on copying the pool's arrays through its own buffers: {why}",
            self.member().name
        );
    }

    /// Puts ranks into an error from a ring to or from `peer`. It keeps its kind.
    #[cold]
    pub fn explain(&self, peer: usize, mut error: Error) -> Error {
        let (roster, member) = (&self.0.pairs.roster, self.member());
        match &mut error {
            Error::Closed { peer: who, rank, .. } => (*who, *rank) = (member.describe(peer), Some(peer)),
            Error::PeerDied { peer: who, how, rank, .. } => {
                let cause = roster.departure(peer).map(|fault| roster.trace(fault));
                let first;
                (first, *how) = match cause {
                    Some(Fault { kind: FaultKind::Died, culprit, .. }) => (culprit, "died"),
                    Some(Fault { kind: FaultKind::Left, .. }) | None => (peer, *how),
                    Some(Fault { witness, .. }) => (witness, "failed or gave up"),
                };
                (*who, *rank) = (member.describe(first), Some(first));
            }
            Error::TimedOut { detail, .. } => *detail = format!("on {}, {detail}", member.describe(peer)),
            _ => {}
        }
        error
    }

    /// Offers every peer this rank's inbox, and takes up theirs. All are `bytes` long.
    pub(super) fn share_inbox(&self, offer: RegionOffer, bytes: usize, timeout: Duration) -> Result<ByPeer<Region>> {
        let purpose = self.purpose(Purpose::Inbox);
        self.0
            .pairs
            .connections
            .iter()
            .try_for_each(|(_, connection)| connection.send_region(purpose, &offer, bytes))?;
        drop(offer);
        ByPeer::try_from_fn(self.member(), |peer| match self.await_region(peer, purpose, timeout)? {
            (region, theirs) if theirs == bytes => Ok(region),
            _ => Err(Error::corrupt(&self.member().name, format_args!("rank {peer}'s inbox has another size"))),
        })
    }

    /// A channel to every peer. `spec` describes each ring on which this rank receives.
    pub(super) fn make_channels(&self, spec: RingSpec, timeout: Duration) -> Result<ByPeer<Channel>> {
        let purpose = self.purpose(Purpose::Channel);
        let create = |peer| self.connection(peer)?.create_ring(purpose, &spec, End::CONSUMER).map(Consumer::new);
        ByPeer::try_from_fn(self.member(), create)?.try_map(|peer, consumer| {
            let open = || self.connection(peer)?.open_ring(purpose, End::PRODUCER, Duration::ZERO);
            let producer = Producer::new(self.await_peer(peer, timeout, open)?);
            // The rings are on GPUs only if every rank has reached every other's, so both sides answer alike.
            let rings = [producer.core().memory(), consumer.core().memory()];
            if gain_by_swapping_rows(rings) {
                swap_rows(rings);
            }
            Ok(Channel::from_ends(producer, consumer))
        })
    }

    /// Gives every rank's vote. Every rank calls it, and one thread at a time.
    pub(super) fn vote(&self, own: u16, timeout: Duration) -> Result<Vec<u16>> {
        let (roster, ballot) = (&self.0.pairs.roster, self.0.ballots.fetch_add(1, Relaxed).wrapping_add(1));
        // No rank gets two ballots ahead of another.
        let word_of = |rank| &roster.page(rank).votes[usize::from(ballot % 2)];
        word_of(self.member().rank).store(u32::from(ballot) << 16 | u32::from(own), Release);
        let vote_of = |rank| Some(word_of(rank).load(Acquire)).filter(|word| word >> 16 == u32::from(ballot));
        (0..self.member().size)
            .map(|rank| self.await_peer(rank, timeout, || Ok(vote_of(rank).map(|word| word as u16))))
            .collect()
    }

    /// A timeout ends the group.
    pub(super) fn await_region(&self, peer: usize, purpose: u64, timeout: Duration) -> Result<(Region, usize)> {
        self.await_peer(peer, timeout, || self.connection(peer)?.recv_region(purpose, Duration::ZERO))
    }

    /// Runs a step of the set-up. If it fails, the other ranks hear of it at once.
    pub(crate) fn set_up<T>(&self, step: impl FnOnce() -> Result<T>) -> Result<T> {
        step().inspect_err(|_| _ = self.give_up())
    }

    /// Runs the last step, and waits until every rank has. So no rank's set-up can stall behind a first wait
    /// in the same process, and the group's name is free for the next group.
    pub(crate) fn finish_set_up<T>(&self, timeout: Duration, step: impl FnOnce() -> Result<T>) -> Result<T> {
        self.set_up(|| {
            let (made, roster) = (step()?, &self.0.pairs.roster);
            roster.own_page().is_ready.store(1, Release);
            let is_ready = |peer| Ok((roster.page(peer).is_ready.load(Acquire) != 0).then_some(()));
            self.member().peers().try_for_each(|peer| self.await_peer(peer, timeout, || is_ready(peer)))?;
            Ok(made)
        })
    }

    /// As `poll_peer`, but a timeout ends the group.
    fn await_peer<T>(&self, peer: usize, timeout: Duration, poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let found = self.poll_peer(peer, timeout, poll)?;
        found.ok_or_else(|| self.0.pairs.roster.fail(join_timed_out(self.member(), peer, timeout)))
    }

    /// Waits for a step of `peer`'s set-up, which any rank's failure may keep from coming.
    fn poll_peer<T>(
        &self,
        peer: usize,
        timeout: Duration,
        mut poll: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        wait::poll_until(timeout, || {
            let trouble = self.departure_of(peer).or_else(|| self.first_cause());
            match poll() {
                Ok(None) => trouble.map_or(Ok(None), Err),
                Err(hung_up @ Error::PeerDied { .. }) => Err(self.departure_of(peer).unwrap_or(hung_up)),
                polled => polled,
            }
        })
    }
}

pub(super) fn purpose_in(number: u32, purpose: Purpose) -> u64 {
    u64::from(number) << 32 | (purpose as u64) << 16
}

pub(super) fn join_timed_out(member: &Member, peer: usize, timeout: Duration) -> Fault {
    Fault { timeout, ..Fault::new(FaultKind::JoinTimedOut, peer, member.rank) }
}
