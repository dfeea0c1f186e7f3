//! How the ranks' CPUs wait for each other and swap a few words. It needs only the group's page, so a meeting takes no
//! place in the order of the collectives.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use bytemuck::{Pod, bytes_of, bytes_of_mut, pod_read_unaligned};

use super::page::{Attendance, HostWords, SAID_WORDS};
use super::{Fault, FaultKind, Mesh};
use crate::group::log::{Act, Ranks};
use crate::group::plan::{Call, Kind, Op, Topic};
use crate::{DType, Result};

impl Mesh {
    /// Gives what each rank has said. Every rank calls it, and one thread at a time. A failure ends the group.
    pub(crate) fn meet<T: Pod>(&self, topic: Topic, own: T, timeout: Duration) -> Result<Vec<T>> {
        let late = if matches!(topic, Topic::Join) { FaultKind::JoinTimedOut } else { FaultKind::TimedOut };
        self.attend(|words| &words.meetings, (Call::meeting(topic), own), timeout, late)
    }

    /// Returns once every rank has called it as often as this one. Other threads may meet or run collectives
    /// meanwhile. A failure ends the group.
    pub fn barrier_apart(&self, timeout: Duration) -> Result<()> {
        self.check()?;
        // A rank that came and then gave up must not count as waiting.
        if let Some(cause) = self.roster().first_cause() {
            return Err(self.roster().fail(cause));
        }
        let call = Call::new(Kind::Barrier, Op::Sum, DType::U8, 0, 0);
        self.attend(|words| &words.barriers, (call, ()), timeout, FaultKind::TimedOut).map(drop)
    }

    fn attend<T: Pod>(
        &self,
        series: fn(&HostWords) -> &Attendance,
        (expected, own): (Call, T),
        timeout: Duration,
        late: FaultKind,
    ) -> Result<Vec<T>> {
        const { assert!(size_of::<T>() <= 8 * (SAID_WORDS - 1)) };
        let (roster, rank, mut words) = (self.roster(), self.member().rank, [expected.0; SAID_WORDS]);
        bytes_of_mut(&mut words)[8..][..size_of::<T>()].copy_from_slice(bytes_of(&own));
        let count_of = |rank| &series(roster.host_words(rank)).count;
        let due = count_of(rank).load(Relaxed) + 1;
        // No rank gets two meetings ahead of another.
        let said_by = |rank| &series(roster.host_words(rank)).said[due as usize % 2];
        said_by(rank).iter().zip(words).for_each(|(word, value)| word.store(value, Relaxed));
        // FILLED: what it says comes before its count.
        count_of(rank).fetch_add(1, Release);
        roster.arrivals().ring();
        let absent = || Ranks::from_iter(self.member().peers().filter(|&peer| count_of(peer).load(Relaxed) < due));
        let mut waiting = roster.log.wait(Act::meeting(expected), absent());
        let hear = |peer| {
            let waited = roster.arrivals().wait(timeout, || {
                waiting.narrow_to(absent());
                // A rank that came and then left has come.
                let trouble = roster.departure(peer).or_else(|| roster.first_cause());
                if count_of(peer).load(Acquire) >= due {
                    return Ok(Some(said_by(peer).each_ref().map(|word| word.load(Relaxed))));
                }
                self.check()?;
                trouble.map_or(Ok(None), |fault| Err(roster.fail(fault)))
            });
            let fail = |kind, found| roster.fail(Fault { expected, found, timeout, ..Fault::new(kind, peer, rank) });
            match waited.inspect_err(|_| _ = fail(FaultKind::Abandoned, expected))? {
                None => Err(fail(late, expected)),
                Some([found, ..]) if found != expected.0 => Err(fail(FaultKind::Mismatch, Call(found))),
                Some(words) => Ok(pod_read_unaligned(&bytes_of(&words)[8..][..size_of::<T>()])),
            }
        };
        (0..self.member().size).map(hear).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::super::Member;
    use super::*;

    #[test]
    fn ranks_hear_each_other_unless_they_meet_for_different_things() {
        let (folder, timeout) = (tempfile::tempdir().unwrap(), Duration::from_secs(20));
        let play = |rank: usize| {
            let member = Member::new(folder.path().join("g").to_str().unwrap(), rank, 2).unwrap();
            let mesh = Mesh::connect(member, timeout).unwrap();
            for round in 0..5 {
                assert_eq!(mesh.meet(Topic::Split, [round, rank], timeout).unwrap(), [[round, 0], [round, 1]]);
            }
            let error = mesh.meet([Topic::Register, Topic::Split][rank], rank, timeout).unwrap_err().to_string();
            assert!(error.contains("rank 0 called register") && error.contains("rank 1 called split"), "{error}");
        };
        std::thread::scope(|scope| _ = [0, 1].map(|rank| scope.spawn(move || play(rank))));
    }
}
