//! Who is still in a group, and what ended it first.
//!
//! One death makes every survivor give up, and some of them exit. So that no rank blames a survivor, each
//! records the first trouble that it sees *before* anything can act on it, and the others follow those records
//! back. None of that depends on the order in which the ranks' monitors run.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use super::page::{HostWords, ShrinkWords};
use super::{Fault, FaultKind, GroupPage, Member, RankPage};
use crate::group::log::Log;
use crate::layout::RUNG;
use crate::os::fork::{self, ParentOnly};
use crate::os::{Bell, Mapping, lock};
use crate::{Error, Result};

/// Only `member` and `is_inherited` may be used in a forked child, which has no page.
pub(crate) struct Roster {
    pub member: Member,
    pub mapping: Arc<Mapping>,
    pub log: Log,
    /// The last fault that was put into words, which can take a look at every process.
    explained: Mutex<Option<(Fault, Error)>>,
    /// Held while this rank writes a record, since each is written once.
    recording: ParentOnly<Mutex<()>>,
    /// What every call answers once this rank has left.
    error: OnceLock<Error>,
    /// When this rank first saw another die.
    pub bereaved_at: OnceLock<Instant>,
}

impl Roster {
    pub fn new(member: Member, mapping: Arc<Mapping>) -> Result<Self> {
        assert!(mapping.len() >= GroupPage::BYTES);
        // SAFETY: the mapping holds the page, which has only atomics.
        let (number, own) = (unsafe { &(*mapping.start().cast::<GroupPage>()).number }, fork::random() | 1);
        let number = number.compare_exchange(0, own, Relaxed, Relaxed).err().unwrap_or(own);
        let global_ranks = Vec::from_iter((0..member.size).map(|rank| member.global_rank(rank)));
        let log = Log::new(number, (&member.name, &member.description()), member.rank, &global_ranks)?;
        let (recording, (explained, error, bereaved_at)) = (ParentOnly::new(Mutex::new(())), Default::default());
        Ok(Self { member, mapping, log, explained, recording, error, bereaved_at })
    }

    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.recording.is_inherited()
    }

    #[inline]
    fn group_page(&self) -> &GroupPage {
        // SAFETY: `new` checked that the mapping holds the page, which has only atomics.
        unsafe { &*self.mapping.start().cast() }
    }

    #[inline]
    pub fn page(&self, rank: usize) -> &RankPage {
        &self.group_page().ranks[rank]
    }

    #[inline]
    pub fn host_words(&self, rank: usize) -> &HostWords {
        &self.group_page().hosts[rank]
    }

    pub fn arrivals(&self) -> &Bell {
        &self.group_page().arrivals
    }

    pub fn shrink_words(&self) -> &ShrinkWords {
        &self.group_page().shrink
    }

    #[inline]
    pub fn own_page(&self) -> &RankPage {
        self.page(self.member.rank)
    }

    #[inline]
    pub fn has_left(&self, rank: usize) -> bool {
        // CLOSED: its stamps and its fault come before it.
        self.page(rank).has_left.load(Acquire) != 0
    }

    /// That `rank` has left or died. Whatever it stamped is visible afterwards.
    #[inline]
    pub fn departure(&self, rank: usize) -> Option<Fault> {
        // GONE, then CLOSED: a rank that left and then exited has not died.
        let is_gone = self.own_page().peers[rank].gone.load(Acquire) != 0;
        let kind = if self.has_left(rank) { Some(FaultKind::Left) } else { is_gone.then_some(FaultKind::Died) };
        kind.map(|kind| Fault::new(kind, rank, self.member.rank))
    }

    /// Fails once this rank has left, whether its host or one of its kernels ended the group.
    #[inline]
    pub fn check(&self) -> Result<()> {
        match self.is_inherited() {
            true => Err(Error::Forked),
            false if self.has_left(self.member.rank) => Err(self.error()),
            false => Ok(()),
        }
    }

    #[cold]
    fn error(&self) -> Error {
        let rank = self.member.rank;
        let explain = || self.error_of(self.trace(Fault::new(FaultKind::Left, rank, rank)));
        self.error.get_or_init(explain).clone()
    }

    #[cold]
    pub fn error_of(&self, fault: Fault) -> Error {
        let explained = &mut *lock(&self.explained);
        explained.take_if(|(last, _)| *last != fault);
        explained.get_or_insert_with(|| (fault, fault.to_error(&self.member, Some(&self.log)))).1.clone()
    }

    /// The first failure or death that any rank has seen. An orderly close is neither.
    pub fn first_cause(&self) -> Option<Fault> {
        self.earliest([self.member.rank].into_iter().chain(self.member.peers()).filter_map(|rank| self.seen_by(rank)))
    }

    /// The first cause behind something that this rank has just found.
    pub fn trace(&self, fault: Fault) -> Fault {
        let candidates = [fault].into_iter().chain(self.first_cause().filter(|_| fault.is_departure()));
        self.earliest(candidates).unwrap_or(fault)
    }

    /// A rank that had seen a death would have recorded that instead of a fault of its own, so such a fault
    /// came first. A close counts only if there is nothing else.
    fn earliest(&self, faults: impl Iterator<Item = Fault>) -> Option<Fault> {
        faults.map(|fault| self.follow(fault)).min_by_key(|fault| match fault.kind {
            FaultKind::Left => 2,
            FaultKind::Died => 1,
            _ => 0,
        })
    }

    /// Goes from each rank that is gone to what that rank had seen.
    fn follow(&self, fault: Fault) -> Fault {
        let earlier = |fault: &Fault| fault.is_departure().then(|| self.seen_by(fault.culprit)).flatten();
        // The bound is for records that go round in a circle.
        std::iter::successors(Some(fault), earlier).take(self.member.size + 2).last().unwrap_or(fault)
    }

    /// The first trouble that `rank` has recorded.
    fn seen_by(&self, rank: usize) -> Option<Fault> {
        let (page, size) = (self.page(rank), self.member.size);
        let dead = (page.first_death.load(Acquire) as usize).checked_sub(1).filter(|&dead| dead < size);
        let fault = || [&page.host_fault, &page.device_fault].into_iter().find_map(|it| Fault::read(it, rank, size));
        dead.map(|dead| Fault::new(FaultKind::Died, dead, rank)).or_else(fault)
    }

    /// Puts ranks into an error from a ring to or from `peer`. It keeps its kind.
    #[cold]
    pub fn explain(&self, peer: usize, mut error: Error) -> Error {
        let member = &self.member;
        match &mut error {
            Error::Closed { peer: who, rank, .. } => (*who, *rank) = (member.describe(peer), Some(peer)),
            Error::PeerDied { peer: who, how, rank, .. } => {
                let cause = self.departure(peer).map(|fault| self.trace(fault));
                let first;
                (first, *how) = match cause {
                    Some(Fault { kind: FaultKind::Died, culprit, .. }) => (culprit, "died"),
                    Some(Fault { kind: FaultKind::Left, .. }) | None => (peer, *how),
                    Some(Fault { witness, .. }) => (witness, "failed or gave up"),
                };
                (*who, *rank) = (member.describe(first), Some(first));
            }
            Error::TimedOut { detail, .. } => *detail = format!("on {}, {detail}", member.describe(peer)),
            _ => return error,
        }
        if let Error::Closed { ring, title, .. }
        | Error::PeerDied { ring, title, .. }
        | Error::TimedOut { ring, title, .. } = &mut error
        {
            (*ring, *title) = (member.name.clone(), member.title());
        }
        error
    }

    /// Ends this rank's part with `fault`, unless it has ended already, and gives the first cause.
    #[cold]
    pub fn fail(&self, fault: Fault) -> Error {
        let (recording, page) = (lock(&self.recording), self.own_page());
        if !self.has_left(self.member.rank) {
            self.trace(fault).write(&page.host_fault);
            self.announce_leaving();
        }
        drop(recording);
        self.abort_kernels();
        self.error()
    }

    /// The same for a reason of this rank's own, which counts only if nothing went wrong before.
    pub fn give_up(&self) -> Error {
        self.fail(self.first_cause().unwrap_or(Fault::new(FaultKind::GaveUp, self.member.rank, self.member.rank)))
    }

    /// Ends this rank's part in good order, unless it has ended already.
    pub fn leave(&self) {
        let _recording = lock(&self.recording);
        if !self.has_left(self.member.rank) {
            self.announce_leaving();
        }
    }

    /// Makes this rank's kernels fail instead of waiting.
    pub fn abort_kernels(&self) {
        self.own_page().abort.store(1, Release);
        self.member.peers().for_each(|peer| self.force_wake(self.member.rank, peer));
    }

    fn announce_leaving(&self) {
        self.log.end();
        // CLOSED: every stamp of this rank, and its fault, come before it.
        self.own_page().has_left.store(1, Release);
        // Another thread of this rank may be waiting too.
        (0..self.member.size).for_each(|rank| self.force_wake(rank, self.member.rank));
    }

    /// The monitor's step when the connection to `peer` hangs up.
    pub fn report_hang_up(&self, peer: usize) {
        let (_recording, page) = (lock(&self.recording), self.own_page());
        let is_first = self.seen_by(self.member.rank).is_none()
            && self.first_cause().is_none_or(|cause| cause.is_departure())
            && !self.has_left(self.member.rank);
        if !self.has_left(peer) {
            self.bereaved_at.get_or_init(Instant::now);
            is_first.then(|| page.first_death.store(peer as u64 + 1, Release));
        }
        // GONE: whatever the peer stored before it hung up comes before this.
        page.peers[peer].gone.store(1, Release);
        self.force_wake(self.member.rank, peer);
    }

    /// Wakes `rank` for news of `peer`, whatever its hints say, since a waker can die between clearing one and
    /// waking.
    fn force_wake(&self, rank: usize, peer: usize) {
        // WAKE: either its recheck sees the news, or these stores come after it set its hints.
        fence(SeqCst);
        self.page(rank).peers[peer].doorbell.store(RUNG, Relaxed);
        let stamps = &self.host_words(rank).stamps;
        Bell::ring_all(stamps.iter().chain([self.arrivals()]));
        stamps[peer].finish_ringing();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Region;

    /// Ranks whose monitors run only when the test says so.
    fn ranks<const SIZE: usize>() -> [Roster; SIZE] {
        let mapping = Region::on_host(GroupPage::BYTES).unwrap().0.mapping().unwrap().clone();
        std::array::from_fn(|rank| Roster::new(Member::new("/g", rank, SIZE).unwrap(), mapping.clone()).unwrap())
    }

    fn blame(roster: &Roster, peer: usize) -> String {
        roster.fail(roster.departure(peer).unwrap()).to_string()
    }

    #[test]
    fn a_death_is_named_to_a_rank_whose_monitor_has_not_seen_it() {
        let [slow, witness, _dead] = ranks();
        witness.report_hang_up(2);
        witness.fail(Fault::new(FaultKind::GaveUp, 1, 1));
        assert!(matches!(slow.first_cause(), Some(Fault { kind: FaultKind::Died, culprit: 2, .. })));
        assert!(blame(&slow, 1).ends_with("rank 2 died"));
    }

    #[test]
    fn a_survivor_that_closes_or_is_killed_after_a_death_is_not_blamed() {
        let [slow, killed, closed, _dead] = ranks();
        [&killed, &closed].into_iter().for_each(|survivor| survivor.report_hang_up(3));
        closed.leave();
        slow.report_hang_up(1);
        assert_eq!(slow.trace(slow.departure(2).unwrap()).culprit, 3);
        assert!(blame(&slow, 1).ends_with("rank 3 died"));
    }

    #[test]
    fn a_failure_is_named_before_a_death_that_followed_it() {
        let [last, failed, _dead] = ranks();
        failed.fail(Fault::new(FaultKind::GaveUp, 1, 1));
        last.report_hang_up(2);
        assert!(blame(&last, 2).ends_with("rank 1 failed or gave up"));
    }

    #[test]
    fn a_kernel_s_record_is_followed_back_too() {
        let [last, on_gpu, _late, witness] = ranks();
        Fault::new(FaultKind::TimedOut, 2, 3).write(&witness.own_page().device_fault);
        Fault::new(FaultKind::Left, 3, 1).write(&on_gpu.own_page().device_fault);
        on_gpu.own_page().has_left.store(1, Release);
        assert!(on_gpu.check().unwrap_err().to_string().contains("in rank 3's"));
        assert!(blame(&last, 1).ends_with("waiting for rank 2"));
    }

    #[test]
    fn a_close_is_no_cause_until_a_rank_needs_the_one_that_closed() {
        let [needy, closed, last] = ranks();
        closed.leave();
        needy.report_hang_up(1);
        assert_eq!(needy.first_cause(), None);
        assert!(blame(&needy, 1).ends_with("closed by rank 1") && blame(&last, 0).ends_with("closed by rank 1"));
    }

    #[test]
    fn records_that_make_no_sense_neither_loop_nor_panic() {
        let [one, other] = ranks();
        one.report_hang_up(1);
        other.report_hang_up(0);
        assert_eq!(one.first_cause().unwrap().kind, FaultKind::Died);
        let [one, other] = ranks();
        Fault::new(FaultKind::Died, 99, 1).write(&other.own_page().host_fault);
        assert!(matches!(one.first_cause(), Some(Fault { kind: FaultKind::Corrupt, culprit: 1, .. })));
    }
}
