use std::fmt;
use std::sync::{Arc, Weak};

use super::control::Roster;
use super::p2p::PairRings;
use super::p2p::tagged::Matcher;
use crate::Result;
use crate::stream::FailureHold;

/// Lets any thread check or abort a group, even while another is inside one of its calls.
///
/// It keeps nothing of the group open. Once that has been dropped, `check` says so.
#[derive(Clone)]
pub struct GroupHandle {
    roster: Arc<Roster>,
    rings: Weak<PairRings>,
    matcher: Weak<Matcher>,
}

impl GroupHandle {
    pub(super) fn new(roster: &Arc<Roster>, rings: &Arc<PairRings>, matcher: &Arc<Matcher>) -> Self {
        Self { roster: roster.clone(), rings: Arc::downgrade(rings), matcher: Arc::downgrade(matcher) }
    }

    /// The first failure so far of a collective, or of a message on a GPU. It does not wait for the GPU.
    ///
    /// An error lets the streams go that the failure holds.
    pub fn check(&self) -> Result<()> {
        let of_rings = self.rings.upgrade().map_or(Ok(()), |rings| rings.check());
        let of_rings = of_rings.and(self.matcher.upgrade().map_or(Ok(()), |matcher| matcher.check_gpus()));
        self.roster.check().inspect_err(|_| FailureHold::note_error_of(self.roster.member.id)).and(of_rings)
    }

    /// Ends the group as a failure of this rank. Every call of it that waits, on the CPU or on the GPU, then fails, and
    /// those that are queued hold no stream. The group can still be shrunk.
    pub fn abort(&self) {
        if self.roster.is_inherited() {
            return;
        }
        self.roster.give_up();
        self.rings.upgrade().inspect(|rings| rings.abort());
        FailureHold::note_error_of(self.roster.member.id);
        self.matcher.upgrade().inspect(|matcher| matcher.abort());
    }
}

impl fmt::Debug for GroupHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GroupHandle({})", self.roster.member)
    }
}
