//! One timer for the process, on which the monitor looks at words that only a GPU changes.

use std::collections::HashMap;
use std::os::fd::{AsFd, RawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use nix::sys::time::TimeSpec;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use crate::Result;
use crate::error::During;
use crate::os::fork::PerProcess;
use crate::os::{Fd, lock};
use crate::rendezvous::{Watch, Watched, Watcher};

/// Well inside the 100 ms in which a death must be reported, and far under 1% of a core.
pub(super) const TICK: Duration = Duration::from_millis(20);

/// The monitor does a job at each tick while this lives.
pub(super) struct Tick {
    ticker: Arc<Watch<Ticker>>,
    id: u64,
}

impl Tick {
    /// The job may only touch host memory, and must not block.
    pub fn start(job: impl FnMut() + Send + 'static) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (ticker, id) = (Ticker::shared()?, NEXT_ID.fetch_add(1, Relaxed));
        ticker.with(|ticker| ticker.jobs.insert(id, Box::new(job)));
        Ok(Self { ticker, id })
    }
}

impl Drop for Tick {
    fn drop(&mut self) {
        // The job goes outside the lock, since that may free GPU memory.
        drop(self.ticker.with(|ticker| ticker.jobs.remove(&self.id)));
    }
}

struct Ticker {
    timer: Watched,
    jobs: HashMap<u64, Box<dyn FnMut() + Send>>,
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
        let ticker = Arc::new(Watch::start(|token| Ok(Self { timer: token.watch(timer)?, jobs: HashMap::new() }))?);
        *running = Arc::downgrade(&ticker);
        Ok(ticker)
    }
}

impl Watcher for Ticker {
    fn on_event(&mut self, _: RawFd) {
        _ = nix::unistd::read(&self.timer, &mut [0; 8]);
        self.jobs.values_mut().for_each(|job| job());
    }
}
