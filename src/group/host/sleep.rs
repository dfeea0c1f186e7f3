//! How a rank on the CPU sleeps until one peer stamps, and how that peer wakes it.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, fence};
use std::time::Duration;

use crate::group::roster::Roster;
use crate::os::futex;
use crate::wait::{self, Sleeper};

fn waiting_for(peer: usize) -> u32 {
    peer as u32 + 1
}

/// Any rank's leaving or death wakes it too.
pub(super) struct UntilStamp<'a> {
    asleep: &'a AtomicU32,
    peer: usize,
    is_armed: bool,
}

impl<'a> UntilStamp<'a> {
    pub fn new(roster: &'a Roster, peer: usize) -> Self {
        Self { asleep: &roster.own_page().asleep, peer, is_armed: false }
    }
}

impl Sleeper for UntilStamp<'_> {
    fn pace(&mut self, waited: Duration) -> Option<Duration> {
        wait::back_off(waited, true)
    }

    fn arm(&mut self) {
        self.is_armed = true;
        self.asleep.store(waiting_for(self.peer), Relaxed);
        // WAKE: either the poll that follows sees the peer's news, or the peer sees that we sleep.
        fence(SeqCst);
    }

    fn sleep(&mut self, limit: Duration) {
        futex::wait(self.asleep, waiting_for(self.peer), limit);
    }
}

impl Drop for UntilStamp<'_> {
    fn drop(&mut self) {
        if self.is_armed {
            self.asleep.store(0, Relaxed);
        }
    }
}

/// Follows this rank's stamps for `peers`.
#[inline]
pub(super) fn wake(roster: &Roster, peers: impl Iterator<Item = usize>) {
    // WAKE: either a peer's recheck sees our stamp, or we see that it sleeps.
    fence(SeqCst);
    for asleep in peers.map(|peer| &roster.page(peer).asleep) {
        if asleep.load(Relaxed) == waiting_for(roster.member.rank) {
            asleep.store(0, Relaxed);
            futex::wake(asleep);
        }
    }
}
