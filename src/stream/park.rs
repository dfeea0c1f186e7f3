//! A parked stream runs no code, so the monitor keeps its deadline and lets it go when its wait is over.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::{Duration, Instant};

use super::tick::Tick;
use crate::Result;
use crate::layout::{End, RUNG};
use crate::memory::RingMemory;
use crate::protocol::peer_status;

/// The host words of one doorbell. `EndPage` says what each means.
pub(crate) struct ParkWords<'a> {
    pub park: &'a AtomicU64,
    pub overdue: &'a AtomicU64,
    pub doorbell: &'a AtomicU64,
    /// What lets the stream go.
    pub rung: u64,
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
        ParkWords { park: &page.park, overdue: &page.overdue, doorbell: &page.doorbell, rung: RUNG }
    }

    fn is_over(&self) -> bool {
        let page = self.0.page(self.1);
        page.abort.load(Relaxed) | page.state.load(Relaxed) != 0 || peer_status(&*self.0, self.1).is_err()
    }
}

/// The monitor watches some sites while this lives, and lets their stream go from all of them together.
pub(crate) struct ParkWatch {
    _tick: Tick,
}

impl ParkWatch {
    pub fn start(sites: impl IntoIterator<Item = impl ParkSite>) -> Result<Self> {
        let parks = sites.into_iter().map(|site| Park { site: Box::new(site), seen: 0, since: Instant::now() });
        let mut parks: Vec<_> = parks.collect();
        // Again and again, since each kernel that still finds what it waits for lowers the doorbell after it.
        let look = move || {
            if parks.iter_mut().fold(false, |lets_go, park| lets_go | park.must_end()) {
                parks.iter().map(|park| park.site.words()).for_each(|words| words.doorbell.store(words.rung, Release));
            }
        };
        Tick::start(look).map(|_tick| Self { _tick })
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stream::tick::TICK;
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
        let _second = ParkWatch::start([other.clone()]).unwrap();
        overdue.words().park.store(1, Relaxed);
        assert!(is_rung(&beside, Duration::from_secs(20)) && !is_rung(&other, 3 * TICK));
        assert_eq!([&overdue, &beside].map(|site| site.words().overdue.load(Relaxed)), [1, 0]);
        drop(first);
        other.0.page(other.1).abort.store(1, Relaxed);
        assert!(is_rung(&other, Duration::from_secs(20)));
    }
}
