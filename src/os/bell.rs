//! How one thread wakes the others that wait for its news, in this process or through shared memory.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, fence};
use std::time::Duration;

use super::futex;
use crate::Result;
use crate::wait::{self, Sleeper, back_off};

/// Another process can die between making its news and ringing.
const LONGEST_SHARED_NAP: Duration = Duration::from_millis(100);

/// Odd while somebody sleeps. A sleeper that has gone costs one needless wake-up.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Bell(AtomicU32);

impl Bell {
    /// Comes after the news. It makes no system call unless somebody sleeps.
    #[inline]
    pub fn ring(&self) {
        Self::ring_all([self]);
    }

    #[inline]
    pub fn ring_all<'a>(bells: impl IntoIterator<Item = &'a Self>) {
        // WAKE: either a sleeper's next poll sees the news, or we see that it sleeps.
        fence(SeqCst);
        for Self(word) in bells {
            let seen = word.load(Relaxed);
            if seen & 1 != 0 && word.compare_exchange(seen, seen.wrapping_add(1), Relaxed, Relaxed).is_ok() {
                futex::wake(word);
            }
        }
    }

    /// For a ringer that may have died half-way.
    pub fn finish_ringing(&self) {
        futex::wake(&self.0);
    }

    /// Asks to be woken, and gives the value at which to sleep.
    fn arm(&self) -> u32 {
        let armed = self.0.fetch_or(1, Relaxed) | 1;
        // WAKE: the other side of `ring_all`.
        fence(SeqCst);
        armed
    }

    /// The same for a thread that waits on many.
    pub fn arm_among_others(&self) -> futex::Awaited {
        futex::Awaited::new(&self.0, self.arm())
    }

    /// For news that is sure to be rung.
    pub fn sleeper(&self) -> UntilRung<'_> {
        UntilRung { bell: self, armed: 0, longest_nap: Duration::MAX }
    }

    /// For another process's news. `None` once `timeout` has passed.
    pub fn wait<T>(&self, timeout: Duration, mut poll: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
        wait::until(&mut UntilRung { longest_nap: LONGEST_SHARED_NAP, ..self.sleeper() }, timeout, |_| poll())
    }
}

pub(crate) struct UntilRung<'a> {
    bell: &'a Bell,
    armed: u32,
    longest_nap: Duration,
}

impl Sleeper for UntilRung<'_> {
    fn pace(&mut self, waited: Duration) -> Option<Duration> {
        back_off(waited, true).map(|nap| nap.min(self.longest_nap))
    }

    fn arm(&mut self) {
        self.armed = self.bell.arm();
    }

    fn sleep(&mut self, limit: Duration) {
        futex::wait(&self.bell.0, self.armed, limit);
    }
}
