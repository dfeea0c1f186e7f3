//! A parked stream runs no code, so the monitor keeps its deadline and lets it go when its wait is over.

use std::collections::HashMap;
use std::os::fd::{AsFd, RawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use nix::sys::time::TimeSpec;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use crate::Result;
use crate::error::During;
use crate::layout::{End, RUNG};
use crate::memory::RingMemory;
use crate::os::fork::PerProcess;
use crate::os::{Fd, lock};
use crate::protocol::peer_status;
use crate::rendezvous::{Watch, Watched, Watcher};

/// Well inside the 100 ms in which a death must be reported, and far under 1% of a core.
const TICK: Duration = Duration::from_millis(20);

/// The host words of one doorbell. `EndPage` says what each means.
pub(crate) struct ParkWords<'a> {
    pub park: &'a AtomicU64,
    pub overdue: &'a AtomicU64,
    pub doorbell: &'a AtomicU64,
}

/// A place at which a stream parks. The monitor asks it, so it may only read host memory.
pub(crate) trait ParkSite: Send + 'static {
    fn words(&self) -> ParkWords<'_>;

    /// Whether either side has left, so that nobody may ever ring.
    fn is_over(&self) -> bool;
}

impl ParkSite for (Arc<RingMemory>, End) {
    fn words(&self) -> ParkWords<'_> {
        let page = self.0.page(self.1);
        ParkWords { park: &page.park, overdue: &page.overdue, doorbell: &page.doorbell }
    }

    fn is_over(&self) -> bool {
        let page = self.0.page(self.1);
        page.abort.load(Relaxed) | page.state.load(Relaxed) != 0 || peer_status(&*self.0, self.1).is_err()
    }
}

/// The monitor watches some sites while this lives, and lets their stream go from all of them together.
pub(crate) struct ParkWatch {
    ticker: Arc<Watch<Ticker>>,
    id: u64,
}

impl ParkWatch {
    pub fn start(sites: impl IntoIterator<Item = impl ParkSite>) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (ticker, id) = (Ticker::shared()?, NEXT_ID.fetch_add(1, Relaxed));
        let parks = sites.into_iter().map(|site| Park { site: Box::new(site), seen: 0, since: Instant::now() });
        let parks = parks.collect();
        ticker.with(|ticker| ticker.streams.insert(id, parks));
        Ok(Self { ticker, id })
    }
}

impl Drop for ParkWatch {
    fn drop(&mut self) {
        // The sites go outside the lock, since that may free GPU memory.
        drop(self.ticker.with(|ticker| ticker.streams.remove(&self.id)));
    }
}

struct Park {
    site: Box<dyn ParkSite>,
    /// Its `park` word, and since when it has been that.
    seen: u64,
    since: Instant,
}

impl Park {
    fn must_end(&mut self) -> bool {
        let words = self.site.words();
        let park = words.park.load(Relaxed);
        if park != self.seen {
            (self.seen, self.since) = (park, Instant::now());
        }
        let timeout_ms = park as u32;
        let overdue = timeout_ms != 0 && self.since.elapsed() >= Duration::from_millis(timeout_ms.into());
        if overdue != (words.overdue.load(Relaxed) != 0) {
            words.overdue.store(overdue.into(), Relaxed);
        }
        overdue || self.site.is_over()
    }
}

/// One timer for the process, while anything may park.
struct Ticker {
    timer: Watched,
    streams: HashMap<u64, Vec<Park>>,
}

impl Ticker {
    fn shared() -> Result<Arc<Watch<Self>>> {
        static RUNNING: PerProcess<Mutex<Weak<Watch<Ticker>>>> = PerProcess::new();
        let mut running = lock(RUNNING.get());
        if let Some(ticker) = running.upgrade() {
            return Ok(ticker);
        }
        let timer = Fd::open(|| -> std::io::Result<_> {
            let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK)?;
            timer.set(Expiration::Interval(TimeSpec::from(TICK)), TimerSetTimeFlags::empty())?;
            timer.as_fd().try_clone_to_owned()
        })
        .during("create a timer")?;
        let ticker = Arc::new(Watch::start(|token| Ok(Self { timer: token.watch(timer)?, streams: HashMap::new() }))?);
        *running = Arc::downgrade(&ticker);
        Ok(ticker)
    }
}

impl Watcher for Ticker {
    fn on_event(&mut self, _: RawFd) {
        _ = nix::unistd::read(&self.timer, &mut [0; 8]);
        for parks in self.streams.values_mut() {
            // Again and again, since each kernel that still finds what it waits for lowers the doorbell after it.
            if parks.iter_mut().fold(false, |lets_go, park| lets_go | park.must_end()) {
                parks.iter().for_each(|park| park.site.words().doorbell.store(RUNG, Release));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{RingSpec, wait};

    fn site() -> (Arc<RingMemory>, End) {
        (Arc::new(RingMemory::create("parked", &RingSpec::new().slots(2).slot_bytes(16)).unwrap().0), End::CONSUMER)
    }

    fn is_rung(site: &impl ParkSite, patience: Duration) -> bool {
        let poll = || Ok((site.words().doorbell.load(Relaxed) == RUNG).then_some(()));
        wait::poll_until(patience, poll).unwrap().is_some()
    }

    #[test]
    fn an_overdue_park_lets_its_own_stream_go_from_every_site_and_no_other() {
        let [overdue, beside, other] = [(); 3].map(|()| site());
        let first = ParkWatch::start([overdue.clone(), beside.clone()]).unwrap();
        let second = ParkWatch::start([other.clone()]).unwrap();
        assert!(Arc::ptr_eq(&first.ticker, &second.ticker));
        overdue.words().park.store(1, Relaxed);
        assert!(is_rung(&beside, Duration::from_secs(20)) && !is_rung(&other, 3 * TICK));
        assert_eq!([&overdue, &beside].map(|site| site.words().overdue.load(Relaxed)), [1, 0]);
        drop(first);
        other.0.page(other.1).abort.store(1, Relaxed);
        assert!(is_rung(&other, Duration::from_secs(20)));
    }
}
