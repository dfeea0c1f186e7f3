//! Making a connection for every pair of ranks.
//!
//! A rank reaches rank 0 first, which hands it the group's page at once. From then on the roster works, so
//! a rank that dies or fails while the others are still connecting is named to all of them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::mesh::{join_timed_out, purpose_in};
use super::{ByPeer, Fault, FaultKind, GroupPage, Member, Purpose, Roster};
use crate::error::Id;
use crate::group::log::Act;
use crate::group::plan::{Call, Topic};
use crate::memory::{Region, RegionOffer};
use crate::os::Mapping;
use crate::rendezvous::{Connection, ConnectionEvent, ConnectionListener, Subscription};
use crate::{Error, Result, wait};

/// A rank's connections, whose hang-ups go to its roster.
pub(crate) struct Pairs {
    pub roster: Arc<Roster>,
    pub connections: ByPeer<Arc<Connection>>,
    hang_ups: Vec<Subscription>,
}

impl Pairs {
    /// `page` is a region and its length.
    pub fn new(member: Member, (page, bytes): (Region, usize)) -> Result<Self> {
        let mapping: Option<Arc<Mapping>> = page.mapping().filter(|_| bytes == GroupPage::BYTES).cloned();
        let mapping =
            mapping.ok_or_else(|| Error::corrupt(&member.name, "rank 0 sent something that is not a group's page"))?;
        Ok(Self { connections: ByPeer::none(&member), roster: Roster::new(member, mapping)?.into(), hang_ups: vec![] })
    }

    /// Comes ahead of any ring to that peer, so that a death is on record before an end can report it.
    pub fn add(&mut self, peer: usize, connection: Arc<Connection>) -> Result<()> {
        let roster = self.roster.clone();
        self.hang_ups.push(connection.subscribe(move |event| {
            if event == ConnectionEvent::HungUp {
                roster.report_hang_up(peer);
            }
        })?);
        self.connections.0[peer] = Some(connection);
        Ok(())
    }

    /// The lower rank of each pair listens. It does so from the start, and its monitor answers, so a timeout
    /// names a rank that has really not come.
    pub fn connect(member: Member, timeout: Duration) -> Result<Self> {
        let joiner = Joiner { member: &member, timeout, started: Instant::now() };
        let listen = |peer| Ok((peer, ConnectionListener::bind(&joiner.name_of(peer), member.size as u64)?));
        let listeners = (member.rank + 1..member.size).map(listen).collect::<Result<_>>()?;
        let (mut pairs, page) = if member.rank == 0 {
            let (page, offer) = Region::on_host(GroupPage::BYTES)?;
            (Self::new(member.clone(), (page, GroupPage::BYTES))?, Some(offer))
        } else {
            (joiner.reach_rank_0()?, None)
        };
        match joiner.reach_the_rest(&mut pairs, listeners, page) {
            Ok(()) => Ok(pairs),
            Err(error) => {
                // On record before the connections hang up, which would pass for a death.
                pairs.give_up();
                Err(error)
            }
        }
    }

    /// As `Mesh::give_up`.
    pub fn give_up(&self) -> Error {
        // The caller may have learned of a death by another way, sooner than the monitor.
        self.connections.iter().for_each(|(_, connection)| _ = connection.has_hung_up());
        self.roster.give_up()
    }
}

struct Joiner<'a> {
    member: &'a Member,
    timeout: Duration,
    started: Instant,
}

impl Joiner<'_> {
    fn reach_rank_0(&self) -> Result<Pairs> {
        let member = self.member;
        let timed_out = || join_timed_out(member, 0, self.timeout).to_error(member, None);
        let first = self.call(0, || Ok(()))?.ok_or_else(timed_out)?;
        let page = match first.recv_region(purpose_in(0, Purpose::Page), self.timeout) {
            Err(Error::PeerDied { .. }) => return Err(Fault::new(FaultKind::GaveUp, 0, 0).to_error(member, None)),
            received => received?.ok_or_else(timed_out)?,
        };
        let mut pairs = Pairs::new(member.clone(), page)?;
        pairs.add(0, first).map(|()| pairs)
    }

    /// Only rank 0 has a `page` to hand out.
    fn reach_the_rest(
        &self,
        pairs: &mut Pairs,
        mut listeners: Vec<(usize, ConnectionListener)>,
        page: Option<RegionOffer>,
    ) -> Result<()> {
        let roster = pairs.roster.clone();
        let check = || roster.first_cause().map_or(Ok(()), |cause| Err(roster.error_of(cause)));
        let _waiting = roster.log.wait(Act::meeting(Call::meeting(Topic::Join)), self.member.peers().collect());
        let timed_out = |peer| roster.fail(join_timed_out(self.member, peer, self.timeout));
        for peer in 1..self.member.rank {
            pairs.add(peer, self.call(peer, check)?.ok_or_else(|| timed_out(peer))?)?;
        }
        wait::poll_until(self.time_left(), || {
            for index in (0..listeners.len()).rev() {
                let Some(greeted) = listeners[index].1.try_accept()? else { continue };
                let peer = listeners.remove(index).0;
                let connection = self.agree(peer, greeted)?;
                if let Some(page) = &page {
                    connection.send_region(purpose_in(0, Purpose::Page), page, GroupPage::BYTES)?;
                }
                pairs.add(peer, connection)?;
            }
            if listeners.is_empty() { Ok(Some(())) } else { check().map(|()| None) }
        })?
        .ok_or_else(|| timed_out(listeners[0].0))
    }

    /// `None` after the timeout.
    fn call(&self, peer: usize, check: impl Fn() -> Result<()>) -> Result<Option<Arc<Connection>>> {
        match Connection::connect(&self.name_of(peer), self.member.size as u64, self.time_left(), &check) {
            Err(Error::TimedOut { .. }) => check().map(|()| None),
            greeted => self.agree(peer, greeted?).map(Some),
        }
    }

    /// A rank's greeting is its count of the ranks.
    fn agree(&self, peer: usize, (connection, theirs): (Arc<Connection>, u64)) -> Result<Arc<Connection>> {
        let Member { name, rank, size, .. } = self.member;
        if theirs == *size as u64 {
            return Ok(connection);
        }
        let (peer, rank) = (self.member.describe(peer), self.member.describe(*rank));
        let detail = format!("{peer} counts {theirs} ranks, and {rank} counts {size}");
        Err(Error::Disagreement { group: name.clone(), detail, id: Id::NONE, title: self.member.title() })
    }

    fn name_of(&self, peer: usize) -> String {
        format!("{}.{}-{}.all", self.member.name, peer.min(self.member.rank), peer.max(self.member.rank))
    }

    fn time_left(&self) -> Duration {
        self.timeout.saturating_sub(self.started.elapsed())
    }
}
