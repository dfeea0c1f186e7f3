//! A parked stream runs no code, so the monitor keeps its deadline and lets it go when the ring is over.

use std::os::fd::{AsFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::{Duration, Instant};

use nix::sys::time::TimeSpec;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use crate::Result;
use crate::error::During;
use crate::layout::{End, RUNG};
use crate::memory::RingMemory;
use crate::os::Fd;
use crate::protocol::peer_status;
use crate::rendezvous::{Watch, Watched, Watcher};

/// Well inside the 100 ms in which a death must be reported, and far under 1% of a core.
const TICK: Duration = Duration::from_millis(20);

/// A stream that parks on several rings at once is let go from all of them together.
pub(crate) struct ParkWatch {
    timer: Watched,
    end: End,
    /// Each ring with its `park` word, and since when it has been that.
    rings: Vec<(Arc<RingMemory>, u64, Instant)>,
}

impl ParkWatch {
    pub fn start(rings: Vec<Arc<RingMemory>>, end: End) -> Result<Watch<Self>> {
        let rings = rings.into_iter().map(|memory| (memory, 0, Instant::now())).collect();
        let timer = Fd::open(|| -> std::io::Result<_> {
            let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK)?;
            timer.set(Expiration::Interval(TimeSpec::from(TICK)), TimerSetTimeFlags::empty())?;
            timer.as_fd().try_clone_to_owned()
        })
        .during("create a timer")?;
        Watch::start(|token| Ok(Self { timer: token.watch(timer)?, end, rings }))
    }
}

impl Watcher for ParkWatch {
    fn on_event(&mut self, _: RawFd) {
        _ = nix::unistd::read(&self.timer, &mut [0; 8]);
        let mut lets_go = false;
        for (memory, seen, since) in &mut self.rings {
            let page = memory.page(self.end);
            let park = page.park.load(Relaxed);
            if park != *seen {
                (*seen, *since) = (park, Instant::now());
            }
            let timeout_ms = park as u32;
            let overdue = timeout_ms != 0 && since.elapsed() >= Duration::from_millis(timeout_ms.into());
            if overdue != (page.overdue.load(Relaxed) != 0) {
                page.overdue.store(overdue.into(), Relaxed);
            }
            let has_left = page.abort.load(Relaxed) | page.state.load(Relaxed) != 0;
            lets_go |= overdue || has_left || peer_status(&**memory, self.end).is_err();
        }
        // Again and again, since each kernel that still finds a message lowers the doorbell after it.
        if lets_go {
            self.rings.iter().for_each(|(memory, ..)| memory.page(self.end).doorbell.store(RUNG, Release));
        }
    }
}
