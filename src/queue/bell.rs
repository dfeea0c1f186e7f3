//! Wakes the processes that wait for news of a queue. One that dies asleep costs one needless wake-up.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::Result;
use crate::os::futex;
use crate::wait::{self, Sleeper, back_off};

/// A process can die between making news and ringing.
const LONGEST_NAP: Duration = Duration::from_millis(100);

/// Odd while somebody sleeps.
#[repr(C, align(128))]
pub(super) struct Bell(AtomicU32);

impl Bell {
    #[inline]
    pub fn ring(&self) {
        let seen = self.0.load(SeqCst);
        if seen & 1 != 0 && self.0.compare_exchange(seen, seen.wrapping_add(1), SeqCst, SeqCst).is_ok() {
            futex::wake(&self.0);
        }
    }

    /// Asks to be woken, and gives the value at which to sleep.
    fn arm(&self) -> u32 {
        self.0.fetch_or(1, SeqCst) | 1
    }

    /// The same for a thread that waits on many.
    pub fn arm_among_others(&self) -> futex::Awaited {
        futex::Awaited::new(&self.0, self.arm())
    }

    /// `None` once `timeout` has passed.
    pub fn wait<T>(&self, timeout: Duration, mut poll: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
        wait::until(&mut Listener { bell: self, armed: 0 }, timeout, |_| poll())
    }
}

struct Listener<'a> {
    bell: &'a Bell,
    armed: u32,
}

impl Sleeper for Listener<'_> {
    fn pace(&mut self, waited: Duration) -> Option<Duration> {
        back_off(waited, true).map(|nap| nap.min(LONGEST_NAP))
    }

    fn arm(&mut self) {
        self.armed = self.bell.arm();
    }

    fn sleep(&mut self, limit: Duration) {
        futex::wait(&self.bell.0, self.armed, limit);
    }
}
