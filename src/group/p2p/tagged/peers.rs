//! What tagged messages need of the group: rings to and from each rank, and errors that name the right one.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::buffer::Element;
use super::record::host_ring;
use super::transfer::Transfer;
use crate::error::Id;
use crate::group::control::{Member, Mesh, Purpose, Roster};
use crate::group::log::{Log, Ranks, Waiting};
use crate::layout::End;
use crate::os::lock;
use crate::rendezvous::Shared;
use crate::{Consumer, Error, Producer, Result, RingSpec};

pub(super) struct Peers {
    /// `None` once the matcher has closed, so that a handle that outlives it holds no socket.
    mesh: Mutex<Option<Mesh>>,
    roster: Arc<Roster>,
}

impl Peers {
    pub fn new(mesh: Mesh) -> Self {
        Self { roster: mesh.roster().clone(), mesh: Mutex::new(Some(mesh)) }
    }

    #[inline]
    pub fn member(&self) -> &Member {
        &self.roster.member
    }

    pub fn let_go(&self) {
        let mesh = lock(&self.mesh).take();
        drop(mesh);
    }

    pub fn create_ring(&self, peer: usize) -> Result<Producer> {
        let mesh = self.mesh()?;
        let ring = mesh.connection(peer)?.create_ring(mesh.purpose(Purpose::TaggedRing), &host_ring(), End::PRODUCER);
        ring.map(Producer::new)
    }

    /// `None` if the peer has sent nothing within `timeout`.
    pub fn open_ring(&self, peer: usize, timeout: Duration) -> Result<Option<Consumer>> {
        let mesh = self.mesh()?;
        let ring = mesh.connection(peer)?.open_ring(mesh.purpose(Purpose::TaggedRing), End::CONSUMER, timeout)?;
        Ok(ring.map(Consumer::new))
    }

    pub fn create_gpu_ring(&self, peer: usize, spec: &RingSpec) -> Result<Consumer> {
        let mesh = self.mesh()?;
        mesh.connection(peer)?
            .create_ring(mesh.purpose(Purpose::TaggedGpuRing), spec, End::CONSUMER)
            .map(|ring| Consumer::new(self.named(ring, peer)))
    }

    /// `None` if the peer has offered none.
    pub fn open_gpu_ring(&self, peer: usize) -> Result<Option<Producer>> {
        let mesh = self.mesh()?;
        let ring =
            mesh.connection(peer)?.open_ring(mesh.purpose(Purpose::TaggedGpuRing), End::PRODUCER, Duration::ZERO)?;
        Ok(ring.map(|ring| Producer::new(self.named(ring, peer))))
    }

    /// A held stream's failure can reach the program with no call of ours to explain it.
    fn named(&self, ring: Shared, peer: usize) -> Shared {
        _ = ring.memory.peer_name.set((ring.end.peer(), self.member().describe(peer)));
        self.log().watch_ring(peer, &ring);
        ring
    }

    #[inline]
    pub fn log(&self) -> &Log {
        &self.roster.log
    }

    #[inline]
    pub fn wait_for(&self, transfer: &Transfer) -> Waiting {
        self.log().wait(transfer.act(), self.other_end_of(transfer))
    }

    #[inline]
    fn other_end_of(&self, transfer: &Transfer) -> Ranks {
        self.member().peers().filter(|&peer| transfer.peer.is_none_or(|only| only == peer)).collect()
    }

    /// Why `peer` is no longer in the group. All that it sent is visible afterwards.
    #[inline]
    pub fn departure_of(&self, peer: usize) -> Option<Error> {
        lock(&self.mesh).as_ref()?.departure_of(peer)
    }

    pub fn first_cause(&self) -> Option<Error> {
        lock(&self.mesh).as_ref()?.first_cause()
    }

    /// Ends the group, so that no rank goes on waiting for this one.
    pub fn give_up(&self) -> Error {
        self.mesh().map_or_else(|closed| closed, |mesh| mesh.give_up())
    }

    /// Turns the error of a ring to or from `peer` into the group's.
    #[cold]
    pub fn explain(&self, peer: usize, error: Error) -> Error {
        let (Ok(mesh), Error::Closed { .. } | Error::PeerDied { .. }) = (self.mesh(), &error) else { return error };
        mesh.departure_of(peer).or_else(|| mesh.first_cause()).unwrap_or_else(|| mesh.roster().explain(peer, error))
    }

    /// The same for the failure of a kernel. It keeps its id, by which its hold knows it.
    #[cold]
    pub fn name_ranks(&self, peer: usize, error: Error) -> Error {
        match self.mesh() {
            Ok(mesh) => mesh.roster().explain(peer, error),
            Err(_) => error,
        }
    }

    #[inline]
    pub fn require_fit(&self, receive: &Transfer, source: usize, element: &Element, len: usize) -> Result<()> {
        let (wanted, tag) = (&receive.buffer, receive.tag);
        if wanted.len == len && wanted.element.matches(element) {
            return Ok(());
        }
        let group = self.member().name.clone();
        if let (Some(expected), Some(found)) = (wanted.element.header(wanted.len), element.header(len)) {
            let [expected, found] = [expected, found].map(|header| header.with_tag(tag).into());
            return Err(Error::Mismatch { ring: group, expected, found, id: Id::NONE, title: self.member().title() });
        }
        let (source, found, expected) =
            (self.member().describe(source), element.describe(len), wanted.element.describe(wanted.len));
        let detail = format!("{source} sent {found} with tag {}, but the receive is for {expected}", tag as i64);
        Err(Error::Disagreement { group, detail, id: Id::NONE, title: self.member().title() })
    }

    pub fn timed_out(&self, transfer: &Transfer, timeout: Duration) -> Error {
        let peer = transfer.peer.map_or("any rank".into(), |peer| self.member().describe(peer));
        let ends = self.log().of_late_transfer(transfer.act(), self.other_end_of(transfer), timeout);
        self.member().timed_out(timeout, format!("waiting for {peer} with tag {}{ends}", transfer.tag as i64))
    }

    fn mesh(&self) -> Result<Mesh> {
        lock(&self.mesh).clone().ok_or_else(|| self.member().closed_here())
    }
}
