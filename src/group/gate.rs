//! A barrier that needs only the group's page, and so takes no place in the order of the collectives.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use super::Op;
use super::call::{Call, Kind};
use super::fault::{Fault, FaultKind};
use super::mesh::Mesh;
use crate::os::futex;
use crate::wait::{self, Sleeper};
use crate::{DType, Error, Result};

/// Only an arrival wakes a rank, so this is how late it may see a failure.
const LONGEST_NAP: Duration = Duration::from_millis(25);

impl Mesh {
    /// Returns once every rank has called it as often as this one. Other threads may run collectives
    /// meanwhile. A failure ends the group, as a collective's does.
    pub fn barrier_apart(&self, timeout: Duration) -> Result<()> {
        self.check()?;
        let (roster, rank) = (self.roster(), self.member().rank);
        // A rank that came and then gave up must not count as waiting.
        if let Some(cause) = roster.first_cause() {
            return Err(roster.fail(cause));
        }
        let own = &roster.own_page().barriers;
        let due = own.fetch_add(1, Release).wrapping_add(1);
        futex::wake(own);
        self.member().peers().try_for_each(|peer| {
            let mut count = Count { word: &roster.page(peer).barriers, seen: 0 };
            let waited = wait::until(&mut count, timeout, |count| {
                // A rank that came and then left has come.
                let trouble = roster.departure(peer).or_else(|| roster.first_cause());
                count.seen = count.word.load(Acquire);
                if count.seen.wrapping_sub(due) as i32 >= 0 {
                    return Ok(Some(()));
                }
                self.check()?;
                match trouble {
                    Some(fault) => Err(roster.fail(fault)),
                    None => Ok::<_, Error>(None),
                }
            });
            let expected = Call::new(Kind::Barrier, Op::Sum, DType::U8, 0, 0);
            let fail = |kind| roster.fail(Fault { expected, timeout, ..Fault::new(kind, peer, rank) });
            waited.inspect_err(|_| _ = fail(FaultKind::Abandoned))?.ok_or_else(|| fail(FaultKind::TimedOut))
        })
    }
}

struct Count<'a> {
    word: &'a AtomicU32,
    seen: u32,
}

impl Sleeper for Count<'_> {
    fn pace(&mut self, waited: Duration) -> Option<Duration> {
        wait::back_off(waited, true).map(|nap| nap.min(LONGEST_NAP))
    }

    fn sleep(&mut self, limit: Duration) {
        futex::wait(self.word, self.seen, limit);
    }
}
