//! Following waits from process to process, through all their groups, to the ones that hold the rest up.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Ranks;
use super::habits::odd_one_out;
use super::reading::Wait;
use super::survey::{Group, Process, Rank};

/// A job in which no wait is this long is getting on.
pub(crate) const STUCK_AFTER: Duration = Duration::from_millis(200);

/// A process, or a rank whose process is not known.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Party {
    Process(Process),
    Unseen { group: u64, rank: usize },
}

/// One rank's wait.
#[derive(Clone, Copy)]
pub(crate) struct Link<'a> {
    pub group: &'a Group,
    pub waiter: &'a Rank,
    pub wait: Wait,
    /// Empty for a wait for other machines.
    pub late: Ranks,
}

impl Link<'_> {
    pub fn from(&self) -> Party {
        Party::Process(self.waiter.process)
    }

    /// With their ranks.
    pub fn to(&self) -> impl Iterator<Item = (usize, Party)> {
        let unseen = |rank| Party::Unseen { group: self.group.number, rank };
        self.late.iter().map(move |rank| (rank, self.group.process_of(rank).map_or(unseen(rank), Party::Process)))
    }
}

/// Where a chain of waits ends.
#[derive(Debug, PartialEq)]
pub(crate) enum End {
    At(Party),
    /// Each waits for the others. The first is suspected if it has broken a habit, or else if it alone lies on every loop.
    Cycle {
        members: Vec<Party>,
        has_suspect: bool,
    },
    /// It waits for a call that another library carries.
    Elsewhere(Party),
}

pub(crate) struct Diagnosis<'a> {
    pub links: Vec<Link<'a>>,
    pub ends: Vec<End>,
}

impl<'a> Diagnosis<'a> {
    /// It has the waits of the ranks that `count`, and follows those that are `first`.
    pub fn of(groups: &'a [Group], counts: impl Fn(&Rank) -> bool, is_first: impl Fn(&Link) -> bool) -> Self {
        let mut links = vec![];
        for group in groups {
            for waiter in group.seen().filter(|rank| counts(rank)) {
                links.extend(group.waits_of(waiter).map(|(&wait, late)| Link { group, waiter, wait, late }));
            }
        }
        let waits = Waits(links.iter().flat_map(|link| link.to().map(|(_, to)| (link.from(), to))).collect());
        let ends_of =
            |link: &Link| Vec::from_iter(link.to().map(|(_, to)| to).chain(link.late.is_empty().then(|| link.from())));
        let is_elsewhere = |party| {
            links
                .iter()
                .any(|link| link.from() == party && link.wait.act.is_remote() && !link.waiter.process.is_stopped)
        };
        let mut ends = waits.ends(links.iter().filter(|link| is_first(link)).flat_map(ends_of).collect(), is_elsewhere);
        for end in &mut ends {
            if let End::Cycle { members, has_suspect } = end
                && let Some(odd) = odd_one_out(&links, members)
            {
                members.sort_by_key(|&member| member != odd);
                *has_suspect = true;
            }
        }
        Self { links, ends }
    }

    pub fn culprits(&self) -> Vec<u64> {
        let parties = self.ends.iter().flat_map(|end| match end {
            End::At(party) => std::slice::from_ref(party),
            End::Cycle { members, .. } => members,
            End::Elsewhere(_) => &[],
        });
        parties.filter_map(|party| if let Party::Process(process) = party { Some(process.pid) } else { None }).collect()
    }

    /// The other parties that wait for `party`, whether or not through others.
    pub fn behind(&self, party: Party) -> BTreeSet<Party> {
        let backwards = Waits(self.links.iter().flat_map(|link| link.to().map(|(_, to)| (to, link.from()))).collect());
        backwards.beyond(party, None).into_iter().filter(|&other| other != party).collect()
    }
}

/// Who waits for whom.
struct Waits(BTreeSet<(Party, Party)>);

impl Waits {
    /// All that `first` waits for, by chains that do not pass `without`. Ranks of one process do not count as a chain.
    fn beyond(&self, first: Party, without: Option<Party>) -> BTreeSet<Party> {
        let (mut found, mut next) = (BTreeSet::new(), vec![first]);
        while let Some(party) = next.pop() {
            let awaited = self.0.iter().filter(|&&(from, to)| from == party && to != party && Some(to) != without);
            next.extend(awaited.map(|&(_, to)| to).filter(|&to| found.insert(to)));
        }
        found
    }

    fn ends(&self, first: BTreeSet<Party>, is_elsewhere: impl Fn(Party) -> bool) -> Vec<End> {
        let reached =
            BTreeSet::from_iter(first.iter().flat_map(|&party| self.beyond(party, None).into_iter().chain([party])));
        let beyond =
            std::collections::BTreeMap::from_iter(reached.iter().map(|&party| (party, self.beyond(party, None))));
        // Those from which no chain leads anywhere but back.
        let is_last = |party: &Party| beyond[party].iter().all(|other| beyond[other].contains(party));
        let mut ends = vec![];
        for &party in reached.iter().filter(|party| is_last(party)) {
            match &beyond[&party] {
                none if none.is_empty() => {
                    ends.push(if is_elsewhere(party) { End::Elsewhere(party) } else { End::At(party) })
                }
                members if members.first() == Some(&party) => ends.extend(self.ends_of_cycle(members)),
                _ => {}
            }
        }
        ends
    }

    fn ends_of_cycle(&self, members: &BTreeSet<Party>) -> Vec<End> {
        // A stopped process cannot take back the note of a wait that is over.
        let stopped =
            Vec::from_iter(members.iter().filter(|party| matches!(party, Party::Process(it) if it.is_stopped)));
        if (1..members.len()).contains(&stopped.len()) {
            return stopped.into_iter().map(|&party| End::At(party)).collect();
        }
        let breaks_all =
            |&&gone: &&Party| members.iter().all(|&party| !self.beyond(party, Some(gone)).contains(&party));
        let suspect = match Vec::from_iter(members.iter().filter(breaks_all))[..] {
            [&only] => Some(only),
            _ => None,
        };
        let members =
            suspect.into_iter().chain(members.iter().copied().filter(|&party| Some(party) != suspect)).collect();
        vec![End::Cycle { members, has_suspect: suspect.is_some() }]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Pids from 100 are stopped.
    fn party(pid: u64) -> Party {
        Party::Process(Process { pid, is_stopped: pid >= 100 })
    }

    fn ends(waits: &[(u64, u64)]) -> Vec<End> {
        let waits = Waits(waits.iter().map(|&(from, to)| (party(from), party(to))).collect());
        waits.ends(waits.0.iter().map(|&(_, to)| to).collect(), |it| it == party(50))
    }

    #[test]
    fn chains_end_at_those_that_wait_for_nobody_or_else_at_a_cycle() {
        let cycle =
            |pids: &[u64], has_suspect| End::Cycle { members: pids.iter().copied().map(party).collect(), has_suspect };
        assert_eq!(ends(&[(1, 2), (2, 3), (1, 4)]), [End::At(party(3)), End::At(party(4))]);
        assert_eq!(ends(&[(1, 2), (2, 1), (2, 3)]), [End::At(party(3))]);
        assert_eq!(ends(&[(1, 1), (2, 1)]), [End::At(party(1))]);
        assert_eq!(ends(&[(1, 50)]), [End::Elsewhere(party(50))]);
        assert_eq!(ends(&[(1, 2), (2, 3), (3, 2)]), [cycle(&[2, 3], false)]);
        assert_eq!(ends(&[(1, 3), (2, 3), (3, 1), (3, 2)]), [cycle(&[3, 1, 2], true)]);
    }

    #[test]
    fn a_stopped_process_ends_a_cycle_but_not_a_chain() {
        assert_eq!(ends(&[(1, 100), (100, 1)]), [End::At(party(100))]);
        assert_eq!(ends(&[(101, 100), (100, 102)]), [End::At(party(102))]);
    }
}
