//! How one thread of this process wakes another.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::os::futex;
use crate::wait::{self, Sleeper};

#[derive(Default)]
pub(super) struct Bell {
    rings: AtomicU32,
    sleepers: AtomicU32,
}

impl Bell {
    /// Comes after the news. It makes no system call unless somebody sleeps.
    #[inline]
    pub fn ring(&self) {
        self.rings.fetch_add(1, SeqCst);
        if self.sleepers.load(SeqCst) != 0 {
            futex::wake(&self.rings);
        }
    }

    pub fn sleeper(&self) -> UntilRung<'_> {
        UntilRung { bell: self, seen: 0 }
    }
}

pub(super) struct UntilRung<'a> {
    bell: &'a Bell,
    seen: u32,
}

impl Sleeper for UntilRung<'_> {
    fn pace(&mut self, waited: Duration) -> Option<Duration> {
        wait::back_off(waited, true)
    }

    fn arm(&mut self) {
        self.seen = self.bell.rings.load(SeqCst);
    }

    fn sleep(&mut self, limit: Duration) {
        self.bell.sleepers.fetch_add(1, SeqCst);
        futex::wait(&self.bell.rings, self.seen, limit);
        self.bell.sleepers.fetch_sub(1, SeqCst);
    }
}
