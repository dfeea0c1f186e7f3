//! A rank's connections to all the others, and what it knows of their fate. Collectives, channels and tagged
//! messages are each built on it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::connect::Pairs;
use super::{ByPeer, Fault, FaultKind, GroupPage, Member, Roster};
use crate::error::Id;
use crate::group::log::{Act, Log, LogView, Ranks};
use crate::group::plan::{Call, Topic, mix};
use crate::memory::Region;
use crate::rendezvous::Connection;
use crate::{Error, Result, wait};

/// An offer has the mesh's number above these.
const PURPOSE_BITS: u32 = 16;

/// What a mesh sends over its connections.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Page,
    Window,
    Channel,
    TaggedRing,
    TaggedGpuRing,
    Log,
}

/// Cheap to clone, and any thread may use it.
#[derive(Clone)]
pub struct Mesh(Arc<Shared>);

struct Shared {
    pairs: Pairs,
    /// Tells its offers from those of other meshes on the same connections.
    number: u64,
    /// How many meshes have been made from it, apart from a shrink's.
    children: AtomicU64,
}

/// Looks for a region, and gives its length too.
pub(super) type Poll<'a> = dyn Fn() -> Result<Option<(Region, usize)>> + 'a;

impl Shared {
    fn discard_offers(&self, is_over: impl Fn(u64) -> bool) {
        let is_unwanted = |purpose: u64| is_over(purpose >> PURPOSE_BITS);
        self.pairs.connections.iter().for_each(|(_, connection)| connection.discard_offers(is_unwanted));
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // Another mesh may keep the connections, and then no hang-up says so.
        if !self.pairs.roster.is_inherited() {
            self.pairs.roster.withdraw();
            self.pairs.roster.log.retire();
            self.discard_offers(|number| number == self.number);
        }
    }
}

impl Mesh {
    /// Waits until this rank has a connection to every other.
    pub(crate) fn connect(member: Member, timeout: Duration) -> Result<Self> {
        let pairs = Pairs::connect(member, timeout)?;
        Ok(Self(Arc::new(Shared { pairs, number: 0, children: 0.into() })))
    }

    /// Another group of the same ranks, on the same connections. Each of the two closes and fails apart from
    /// the other. Every rank calls it. Its name is this one's with `suffix`.
    pub(crate) fn duplicate(&self, suffix: &str, timeout: Duration) -> Result<Self> {
        let mut member = self.member().clone();
        member.name += suffix;
        member.id = Id::new();
        let (ranks, number) = (Vec::from_iter(0..member.size), self.next_child());
        self.subset(member, &ranks, number, timeout, |poll| self.poll_peer(0, timeout, poll))
    }

    /// A mesh of those of these `ranks`, in that order, which agree on its `number`. The first makes its page.
    pub(super) fn subset(
        &self,
        member: Member,
        ranks: &[usize],
        number: u64,
        timeout: Duration,
        await_page: impl FnOnce(&Poll) -> Result<Option<(Region, usize)>>,
    ) -> Result<Self> {
        let connections = ByPeer::try_from_fn(&member, |peer| self.connection(ranks[peer]).cloned())?;
        let purpose = purpose_in(number, Purpose::Page);
        let page = if member.rank == 0 {
            let (page, offer) = Region::on_host(GroupPage::BYTES)?;
            connections.iter().try_for_each(|(_, peer)| peer.send_region(purpose, &offer, GroupPage::BYTES))?;
            (page, GroupPage::BYTES)
        } else {
            let received = await_page(&|| connections[0].recv_region(purpose, Duration::ZERO))?;
            received.ok_or_else(|| join_timed_out(&member, 0, timeout).to_error(&member, None))?
        };
        let mut pairs = Pairs::new(member, page)?;
        pairs.roster.log.expect(self.log(), ranks);
        connections.iter().try_for_each(|(peer, connection)| pairs.add(peer, connection.clone()))?;
        Ok(Self(Arc::new(Shared { pairs, number, children: 0.into() })))
    }

    pub(super) fn number(&self) -> u64 {
        self.0.number
    }

    pub(super) fn next_child(&self) -> u64 {
        self.child_number(self.0.children.fetch_add(1, Relaxed))
    }

    /// A hash, so that ranks agree on it with no message, however many other groups each of them has made.
    pub(super) fn child_number(&self, child: u64) -> u64 {
        mix(mix(mix(self.0.number) ^ child)) >> PURPOSE_BITS
    }

    /// Closes the descriptors that wait on its connections for the meshes with such numbers.
    pub(super) fn discard_offers(&self, is_over: impl Fn(u64) -> bool) {
        self.0.discard_offers(is_over);
    }

    #[inline]
    pub fn member(&self) -> &Member {
        &self.0.pairs.roster.member
    }

    #[inline]
    pub(crate) fn roster(&self) -> &Arc<Roster> {
        &self.0.pairs.roster
    }

    #[inline]
    pub fn log(&self) -> &Log {
        &self.0.pairs.roster.log
    }

    /// What errors and observers call the group.
    pub fn describe(&self, description: &str) {
        self.member().set_description(description);
        self.log().describe(description);
    }

    /// A step of the join, after which this rank can read every other's log.
    pub(crate) fn share_logs(&self, timeout: Duration) -> Result<()> {
        let (member, purpose, (file, end)) = (self.member(), self.purpose(Purpose::Log), self.log().offer());
        member.peers().try_for_each(|peer| self.connection(peer)?.send_file(purpose, file, end))?;
        member.peers().try_for_each(|peer| {
            let (file, end) = self.await_offer(peer, timeout, |connection| connection.recv_file(purpose))?;
            let view =
                LogView::of(&file, end)?.ok_or_else(|| Error::corrupt(&member.name, "a log that is not sound"))?;
            self.log().add_peer(peer, view);
            Ok(())
        })
    }

    pub(crate) fn connection(&self, peer: usize) -> Result<&Arc<Connection>> {
        self.0.pairs.connections.get(peer)
    }

    /// The number under which this mesh sends such offers. The caller may use the low 8 bits.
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
            roster => roster.first_cause().map(|cause| roster.error_of(cause)),
        }
    }

    /// Why `peer` is no longer in the group: the first cause, or `Closed` if there is none.
    pub fn departure_of(&self, peer: usize) -> Option<Error> {
        match &self.0.pairs.roster {
            roster if roster.is_inherited() => Some(Error::Forked),
            roster => roster.departure(peer).map(|fault| roster.error_of(roster.trace(fault))),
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

    /// `accept_verdict` in cuda/kernels/collective/lane.cuh does the same on a GPU.
    pub(crate) fn accept_verdict(&self, verdict: [u64; 2]) -> Result<()> {
        let kind = match verdict {
            [0, 0] => return Ok(()),
            [0, _] => FaultKind::DiffersElsewhere,
            _ => FaultKind::FailedElsewhere,
        };
        Err(self.roster().fail(Fault::new(kind, self.member().rank, self.member().rank)))
    }

    /// Leaves in good order, unless this thread is panicking.
    pub(crate) fn leave(&self) {
        if std::thread::panicking() {
            self.give_up();
        } else if !self.0.pairs.roster.is_inherited() {
            self.0.pairs.roster.leave();
        }
    }

    pub(crate) fn await_region(&self, peer: usize, purpose: u64, timeout: Duration) -> Result<(Region, usize)> {
        self.await_offer(peer, timeout, |connection| connection.recv_region(purpose, Duration::ZERO))
    }

    /// A timeout ends the group.
    fn await_offer<T>(
        &self,
        peer: usize,
        timeout: Duration,
        take: impl Fn(&Connection) -> Result<Option<T>>,
    ) -> Result<T> {
        let found = self.poll_peer(peer, timeout, || take(self.connection(peer)?))?;
        found.ok_or_else(|| self.roster().fail(join_timed_out(self.member(), peer, timeout)))
    }

    /// Runs a step of the set-up. If it fails, the other ranks hear of it at once.
    pub(crate) fn set_up<T>(&self, step: impl FnOnce() -> Result<T>) -> Result<T> {
        step().inspect_err(|_| _ = self.give_up())
    }

    /// Waits for a step of `peer`'s set-up, which any rank's failure may keep from coming.
    pub(super) fn poll_peer<T>(
        &self,
        peer: usize,
        timeout: Duration,
        mut poll: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let _waiting = self.log().wait(Act::meeting(Call::meeting(Topic::Join)), Ranks::from_iter([peer]));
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

pub(crate) fn purpose_in(number: u64, purpose: Purpose) -> u64 {
    number << PURPOSE_BITS | (purpose as u64) << 8
}

pub(crate) fn join_timed_out(member: &Member, peer: usize, timeout: Duration) -> Fault {
    Fault { timeout, ..Fault::new(FaultKind::JoinTimedOut, peer, member.rank) }
}
