//! Making a new group of an old one's survivors, over the connections that they have. docs/protocol.md says how.

mod ballot;
#[cfg(test)]
mod model;

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use ballot::{Ballot, Mask};
use bytemuck::cast;

use super::mesh::Poll;
use super::{Fault, FaultKind, Member, Mesh, Roster};
use crate::error::Id;
use crate::group::log::{Ranks, listed};
use crate::{Error, Result, wait};

impl Roster {
    fn ballot(&self) -> Ballot {
        cast(self.shrink_words().ballot.load(SeqCst))
    }

    /// Gives the ballot after the change.
    fn vote(&self, change: impl Fn(Ballot) -> Ballot) -> Ballot {
        let changed = |word: u64| Some(cast(change(cast(word)))).filter(|&new| new != word);
        let word = self.shrink_words().ballot.fetch_update(SeqCst, SeqCst, changed);
        word.map_or_else(cast, |old| change(cast(old)))
    }

    /// The same for a change that depends on who has hung up. That is read once, since `change` must be repeatable.
    fn vote_knowing(&self, change: impl Fn(Ballot, Mask) -> Ballot) -> Ballot {
        let gone = self.gone();
        self.vote(|ballot| change(ballot, gone))
    }

    /// This rank will never shrink the group.
    pub(crate) fn withdraw(&self) {
        self.vote(|ballot| Ballot { withdrawn: ballot.withdrawn | 1 << self.member.rank, ..ballot });
    }

    fn gone(&self) -> Mask {
        Ranks::from_iter(self.member.peers().filter(|&peer| self.own_page().peers[peer].gone.load(SeqCst) != 0)).0
    }
}

impl Mesh {
    /// Ends this rank's part in the group, as the first step of a shrink. A bad argument ends nothing.
    pub fn end_for_shrink(&self, stalled: &[usize]) -> Result<()> {
        let (roster, &Member { rank, size, .. }) = (self.roster(), self.member());
        if roster.is_inherited() {
            return Err(Error::Forked);
        }
        if let Some(bad) = stalled.iter().find(|&&named| named >= size || named == rank) {
            return Err(Error::invalid(format!("shrink: {bad} is not another rank of this group of {size}")));
        }
        match roster.ballot() {
            ballot if ballot.is_final() && Ranks(ballot.members).has(rank) => {
                Err(Error::invalid("this group has been shrunk already; use the group that came of that"))
            }
            _ => {
                self.give_up();
                Ok(())
            }
        }
    }

    /// Agrees on the survivors, and has `build` make their group from its mesh, perhaps more than once.
    /// This rank has `completed` that many collectives, and `end_for_shrink` has passed.
    pub(crate) fn shrink<T>(
        &self,
        stalled: &[usize],
        completed: u64,
        timeout: Duration,
        mut build: impl FnMut(Mesh) -> Result<T>,
    ) -> Result<T> {
        let (roster, rank, mut timeouts) = (self.roster(), self.member().rank, 0);
        // Its other children count up from zero.
        let (words, number_in) = (roster.shrink_words(), |round: u16| self.child_number(!u64::from(round)));
        words.completed[rank].store(completed, SeqCst);
        words.callers.fetch_or(1 << rank, SeqCst);
        loop {
            let Ballot { members, round, .. } = self.gather(Ranks::from_iter(stalled.iter().copied()).0, timeout)?;
            let old_ranks = Vec::from_iter(Ranks(members).iter());
            let completed = old_ranks.iter().map(|&old| words.completed[old].load(SeqCst)).fold(u64::MAX, u64::min);
            let void = || Fault::new(FaultKind::Left, 0, 0).to_error(self.member(), None);
            let await_page = |poll: &Poll| {
                wait::poll_until(timeout, || if roster.ballot().round == round { poll() } else { Err(void()) })
            };
            let member = self.member().among(old_ranks.clone(), completed);
            let made = self.subset(member, &old_ranks, number_in(round), timeout, await_page);
            let built = made.and_then(|mesh| {
                let finish = || {
                    self.meet_in(round, 0, timeout)?;
                    let group = build(mesh.clone())?;
                    self.meet_in(round, 1, timeout).map(|()| group)
                };
                let group = mesh.set_up(finish)?;
                mesh.discard_offers(|unused| {
                    unused == self.number() || (0..round).any(|void| unused == number_in(void))
                });
                Ok(group)
            });
            let Err(error) = built else { return built };
            roster.vote(|ballot| ballot.void(round));
            // After a timeout, the next round names the rank that does not come by its old number.
            timeouts += u32::from(matches!(error, Error::TimedOut { .. }));
            if !matches!(error, Error::PeerDied { .. } | Error::Closed { .. } | Error::TimedOut { .. }) || timeouts > 1
            {
                return Err(error);
            }
        }
    }

    /// Waits until the members are fixed, with this rank among them.
    fn gather(&self, named: Mask, timeout: Duration) -> Result<Ballot> {
        let (roster, member) = (self.roster(), self.member());
        let (own, all) = (1 << member.rank, Ranks::from_iter(0..member.size).0);
        let is_settled = |ballot: &Ballot| ballot.members != 0 || ballot.dropped & own != 0;
        let arrive =
            || Ok(Some(roster.vote_knowing(|ballot, gone| ballot.arrive(own, named, all, gone))).filter(is_settled));
        let waited = wait::poll_until(timeout, arrive);
        let ballot = if let Ok(Some(ballot)) = waited { ballot } else { roster.vote(|ballot| ballot.depart(own)) };
        if let Err(error) = waited {
            roster.vote(|now| if ballot.members & own != 0 { now.void(ballot.round) } else { now });
            return Err(error);
        }
        let ring = member.name.clone();
        if ballot.members & own != 0 {
            Ok(ballot)
        } else if is_settled(&ballot) {
            let peer = format!("the other ranks, which have dropped {}", member.describe(member.rank));
            Err(Error::Closed { ring, peer, rank: None, id: Id::NONE, title: self.member().title() })
        } else {
            // A caller may drop whom this names, so it spares a rank that has only timed out a moment earlier.
            let awaited = ballot.awaited(all, roster.gone()) & !own;
            let late = Some(awaited & !roster.shrink_words().callers.load(SeqCst)).filter(|&silent| silent != 0);
            let late = listed(Ranks(late.unwrap_or(awaited)).iter().map(|rank| member.describe(rank)));
            let detail = format!("waiting for {late} to shrink the group");
            Err(member.timed_out(timeout, detail))
        }
    }

    /// An error voids the round.
    fn meet_in(&self, round: u16, meeting: u8, timeout: Duration) -> Result<()> {
        let (roster, own) = (self.roster(), 1 << self.member().rank);
        let is_over = |ballot: &Ballot| (ballot.round, ballot.meetings) != (round, meeting);
        let come =
            || Ok(Some(roster.vote_knowing(|ballot, gone| ballot.meet(own, round, meeting, gone))).filter(is_over));
        let waited = wait::poll_until(timeout, come);
        let ballot = if let Ok(Some(ballot)) = waited { ballot } else { roster.vote(|ballot| ballot.void(round)) };
        if ballot.round == round {
            return Ok(());
        }
        let ring = self.member().name.clone();
        Err(match waited? {
            Some(_) => Error::Closed {
                ring,
                peer: "a rank that could not shrink it".into(),
                rank: None,
                id: Id::NONE,
                title: self.member().title(),
            },
            None => self.member().timed_out(timeout, "waiting for the survivors to make their group".into()),
        })
    }
}
