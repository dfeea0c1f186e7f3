//! What the logs say, in sentences: for errors, for warnings and for the command.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use super::diagnosis::{Diagnosis, End, Link, Party};
use super::page::now;
use super::reading::{Reading, Wait};
use super::survey::{Group, Process, Rank, Survey};
use super::writer::State;
use super::{Act, Log, Ranks};
use crate::group::plan::{Call, Topic};

/// Ranks with one timeout give up at about the same time. So an error follows the waits of those that just have.
const JUST_ENDED: Duration = Duration::from_secs(5);
/// A shorter timeout is a poll, and its error is not worth a look through `/proc`.
const WORTH_A_SURVEY: Duration = Duration::from_millis(200);
const CALLS_SHOWN: usize = 4;

/// How a message names a rank.
pub(crate) fn describe_rank(rank: usize, global: u64) -> String {
    if global == rank as u64 { format!("rank {rank}") } else { format!("rank {rank} (global rank {global})") }
}

pub(crate) fn listed(items: impl IntoIterator<Item = impl ToString>) -> String {
    let mut items = Vec::from_iter(items.into_iter().map(|item| item.to_string()));
    match items.pop() {
        Some(last) if !items.is_empty() => format!("{} and {last}", items.join(", ")),
        last => last.unwrap_or_default(),
    }
}

pub(crate) fn span(time: Duration) -> String {
    match time.as_secs() {
        ..10 => format!("{:.1} s", time.as_secs_f64()),
        seconds @ ..120 => format!("{seconds} s"),
        seconds => format!("{} min", seconds / 60),
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.number {
            Some(number) => write!(f, "call {number}, {}", self.act),
            None => self.act.fmt(f),
        }
    }
}

impl Group {
    pub fn describe(&self, rank: usize) -> String {
        describe_rank(rank, self.global_ranks[rank])
    }

    /// Those that a wait is for.
    pub fn describe_all(&self, late: Ranks) -> String {
        if late.is_empty() { "another machine".into() } else { listed(late.iter().map(|rank| self.describe(rank))) }
    }
}

impl Link<'_> {
    fn place(&self) -> String {
        format!("{}, in {}", self.wait, self.group.title())
    }

    /// Why that rank of its group keeps it waiting.
    fn reason(&self, party: Party, late: Option<&Rank>) -> &'static str {
        let log = match (party, late) {
            (Party::Process(Process { is_stopped: true, .. }), _) => return "is stopped",
            (_, Some(late)) => &late.log,
            _ if self.wait.act.is(Call::meeting(Topic::Join)) => return "has not joined",
            _ => return "cannot be seen from here",
        };
        let has_launched = |ticket: u32| (log.launched as u32).wrapping_sub(ticket) as i32 >= 0;
        match (self.wait.number, self.wait.ticket) {
            (Some(number), _) if log.reached >= number => "is in the call, but does not get on with it",
            (Some(_), Some(ticket)) if has_launched(ticket) => "has made the call, but its GPU has not reached it",
            (Some(_), None) if log.is_on_gpu => "has not replayed the call, or its GPU has not reached it",
            (None, _) if self.wait.act.is_transfer() => {
                "has not made its side of the call, or has it queued on its GPU"
            }
            _ => "has not made the call",
        }
    }
}

impl Diagnosis<'_> {
    /// One for each end.
    pub fn sentences(&self) -> Vec<String> {
        let sentence = |end: &End| match end {
            End::At(party) => self.of_culprit(*party),
            End::Cycle { members, has_suspect } => Some(self.of_cycle(members, *has_suspect)),
            End::Elsewhere(party) => self.of_other_machines(*party),
        };
        self.ends.iter().filter_map(sentence).collect()
    }

    fn longest(&self, is_meant: impl Fn(&Link) -> bool) -> Option<&Link<'_>> {
        self.links.iter().filter(|link| is_meant(link)).max_by_key(|link| link.wait.waited)
    }

    /// A process's pid, with its global rank if it has the same in all the waits here.
    fn name(&self, party: Party) -> String {
        let ranks = self.links.iter().flat_map(|link| link.group.seen().map(move |rank| (link.group, rank)));
        let own = ranks.filter(|(_, rank)| Party::Process(rank.process) == party);
        let numbers = Vec::from_iter(BTreeSet::from_iter(own.map(|(group, rank)| group.global_ranks[rank.log.rank])));
        match (party, &numbers[..]) {
            (Party::Process(process), [rank]) => format!("rank {rank} (pid {})", process.pid),
            (Party::Process(process), _) => format!("pid {}", process.pid),
            (Party::Unseen { rank, .. }, _) => format!("rank {rank}"),
        }
    }

    fn names(&self, parties: impl IntoIterator<Item = Party>) -> String {
        let mut names = Vec::from_iter(parties.into_iter().map(|party| self.name(party)));
        names.sort_by_key(|name| (name.len(), name.clone()));
        listed(names)
    }

    /// Those that are in the same wait as `link`, and wait for one of `parties`.
    fn beside(&self, link: &Link, parties: &[Party]) -> BTreeSet<Party> {
        let call_of = |link: &Link| (link.group.number, link.wait.number.ok_or(link.wait.act));
        let is_beside =
            |other: &&Link| call_of(other) == call_of(link) && other.to().any(|(_, to)| parties.contains(&to));
        self.links.iter().filter(is_beside).map(Link::from).collect()
    }

    fn of_culprit(&self, party: Party) -> Option<String> {
        let link = self.longest(|link| link.to().any(|(_, to)| to == party))?;
        let late = link.to().find(|&(_, to)| to == party).and_then(|(rank, _)| link.group.rank(rank));
        let waiters = self.beside(link, &[party]);
        let rest = match self.behind(party).difference(&waiters).count() {
            0 => String::new(),
            1 => ", and 1 more process waits behind".into(),
            more => format!(", and {more} more processes wait behind"),
        };
        let (who, why, verb) =
            (self.name(party), link.reason(party, late), if waiters.len() == 1 { "has" } else { "have" });
        let (waiters, waited) = (self.names(waiters), span(link.wait.waited));
        Some(format!(
            "{who} holds the job up: it {why}, while {waiters} {verb} waited {waited} for it in {}{rest}",
            link.place()
        ))
    }

    fn of_cycle(&self, members: &[Party], has_suspect: bool) -> String {
        let (mut told, mut parts) = (BTreeSet::new(), vec![]);
        for &member in members {
            let is_inside = |link: &Link| link.from() == member && link.to().any(|(_, to)| members.contains(&to));
            let Some(link) = self.longest(is_inside).filter(|_| !told.contains(&member)) else { continue };
            let mut waiters = self.beside(link, members);
            waiters.retain(|waiter| members.contains(waiter));
            told.extend(waiters.iter().copied());
            let verb = if waiters.len() == 1 { "has" } else { "have" };
            let awaited = self.names(link.to().map(|(_, to)| to).filter(|to| members.contains(to)));
            parts.push(format!(
                "{} {verb} waited {} for {awaited} in {}",
                self.names(waiters),
                span(link.wait.waited),
                link.place()
            ));
        }
        let who =
            if has_suspect { format!("{} has probably", self.name(members[0])) } else { "one of them has".into() };
        format!(
            "{} processes wait in a cycle, so {who} skipped a call or changed their order: {}",
            members.len(),
            parts.join("; ")
        )
    }

    fn of_other_machines(&self, party: Party) -> Option<String> {
        let link = self.longest(|link| link.from() == party && link.wait.act.is_remote())?;
        // All that are in a call between machines would say the same.
        let is_alike = |other: &Link| other.group.number == link.group.number && other.wait.act == link.wait.act;
        let alike =
            self.links.iter().filter(|other| is_alike(other) && self.ends.contains(&End::Elsewhere(other.from())));
        let waiters = BTreeSet::from_iter(alike.map(Link::from));
        let (verb, waited) = (if waiters.len() == 1 { "has" } else { "have" }, span(link.wait.waited));
        let tell = |_| {
            format!(
                "{} {verb} waited {waited} for another machine in {}, so look there",
                self.names(waiters.clone()),
                link.place()
            )
        };
        waiters.first().filter(|&&first| first == party).map(tell)
    }
}

/// What a rank can say of the wait of `waiter`, in its own group. That is `over`, if the log no longer has it.
fn follow<T>(own: &State, waiter: usize, over: Option<Wait>, tell: impl FnOnce(&Link, String) -> T) -> Option<T> {
    let mut survey = Survey::around(own);
    if let Some(wait) = over {
        let group = survey.groups.iter_mut().find(|group| group.number == own.group)?;
        group.ranks.get_mut(waiter)?.as_mut()?.log.waits = vec![wait];
    }
    let has_just_ended = |at: u64| Duration::from_nanos(now().saturating_sub(at)) < JUST_ENDED;
    let counts = |rank: &Rank| rank.log.group == own.group || rank.log.ended.is_none_or(has_just_ended);
    let is_first = |link: &Link| link.group.number == own.group && link.waiter.log.rank == waiter;
    let diagnosis = Diagnosis::of(&survey.groups, counts, is_first);
    diagnosis.longest(is_first).map(|link| tell(link, diagnosis.sentences().join("; ")))
}

pub(super) fn of_own_wait(own: &State) -> Option<String> {
    follow(own, own.rank, None, |link, ends| {
        let late = link.group.describe_all(link.late);
        let (who, waited) = (link.group.describe(own.rank), span(link.wait.waited));
        format!("{who} has waited {waited} for {late} in {}; {ends}", link.place())
    })
}

/// What the logs add to a timeout.
#[derive(Default)]
pub(crate) struct Overdue {
    pub number: Option<u64>,
    pub late: Ranks,
    /// Where the chain ends. It is empty, or starts with a separator.
    pub ends: String,
}

impl Log {
    pub(crate) fn of_timeout(&self, waiter: usize, timeout: Duration) -> Overdue {
        let tell = |link: &Link, ends: String| Overdue {
            number: link.wait.number,
            late: link.late,
            ends: format!("; {ends}"),
        };
        let from_own_log = || {
            let wait = *Reading::of(self.0.page_of(waiter)?).ok()??.waits.first()?;
            Some(Overdue { number: wait.number, late: wait.peers, ends: String::new() })
        };
        let followed = (timeout >= WORTH_A_SURVEY).then(|| follow(&self.0, waiter, None, tell)).flatten();
        followed.or_else(from_own_log).unwrap_or_default()
    }

    /// As `Overdue::ends`, for a transfer of this rank.
    pub(crate) fn of_late_transfer(&self, act: Act, peers: Ranks, waited: Duration) -> String {
        let wait = Wait { act, number: None, ticket: None, peers, waited };
        let tell = || follow(&self.0, self.0.rank, Some(wait), |_, ends| format!("; {ends}"));
        (waited >= WORTH_A_SURVEY).then(tell).flatten().unwrap_or_default()
    }

    /// The number of the collective that `rank` has come to last.
    pub(crate) fn reached_by(&self, rank: usize) -> Option<u64> {
        Some(Reading::of(self.0.page_of(rank)?).ok()??.reached).filter(|&number| number > 0)
    }

    /// The few before and with that number.
    pub(crate) fn last_calls_of(&self, rank: usize, up_to: u64) -> Vec<String> {
        let calls = self.0.page_of(rank).map(|page| page.last_collectives(up_to, CALLS_SHOWN)).unwrap_or_default();
        calls.iter().map(|call| format!("{}: {}", call.number.unwrap_or_default(), call.act)).collect()
    }
}
