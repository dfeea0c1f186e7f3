//! One thread for the process, which watches for news that raises no descriptor, such as a GPU's.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::{Obstacle, Signal, Waking};
use crate::Result;
use crate::os::fork::PerProcess;
use crate::os::{Bell, futex, lock, spawn};
use crate::wait::{blind_nap, thrifty};

/// For a futex, whose waker can die between making news and waking.
const LONGEST_NAP: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Slot {
    pub watch: Option<Watch>,
    is_listed: bool,
}

pub(super) struct Watch {
    obstacle: Box<dyn Obstacle>,
    since: Instant,
    /// When it was last polled, and how long it may rest after that.
    rest: (Instant, Duration),
}

#[derive(Default)]
struct Poller {
    /// `None` until the thread runs.
    newcomers: Mutex<Option<Vec<Weak<Signal>>>>,
    /// Rung for every new watch.
    changes: Bell,
}

pub(super) fn watch(signal: &Arc<Signal>, slot: &mut Slot, obstacle: Box<dyn Obstacle>) -> Result<()> {
    static POLLER: PerProcess<Poller> = PerProcess::new();
    let (poller, now) = (POLLER.get(), Instant::now());
    if !slot.is_listed {
        let mut newcomers = lock(&poller.newcomers);
        if newcomers.is_none() {
            spawn("warpring poll", || poller.run())?;
        }
        newcomers.get_or_insert_default().push(Arc::downgrade(signal));
    }
    *slot = Slot { watch: Some(Watch { obstacle, since: now, rest: (now, Duration::ZERO) }), is_listed: true };
    poller.changes.ring();
    Ok(())
}

/// One pass over all that is watched, and the sleep that follows it.
struct Sweep {
    watched: u32,
    futexes: Vec<futex::Awaited>,
    nap: Duration,
}

impl Poller {
    fn run(&self) {
        let mut signals = Vec::new();
        loop {
            let changes = self.changes.arm_among_others();
            signals.append(lock(&self.newcomers).get_or_insert_default());
            let mut sweep = Sweep { watched: signals.len() as u32, futexes: vec![changes], nap: Duration::MAX };
            signals.retain(|signal| signal.upgrade().is_some_and(|signal| sweep.visit(&signal)));
            match sweep.nap {
                Duration::ZERO => std::thread::yield_now(),
                nap => futex::wait_for_any(&sweep.futexes, nap),
            }
        }
    }
}

impl Sweep {
    /// Says whether it stays on the list.
    fn visit(&mut self, signal: &Signal) -> bool {
        let mut slot = lock(&signal.polled);
        slot.watch.take_if(|watch| !self.goes_on(signal, watch));
        slot.is_listed = slot.watch.is_some();
        slot.is_listed
    }

    fn goes_on(&mut self, signal: &Signal, watch: &mut Watch) -> bool {
        let (now, (polled, rest)) = (Instant::now(), watch.rest);
        // Those that are half due go with the others, so that many idle ones share a wake-up.
        if now - polled < rest / 2 {
            self.nap = self.nap.min(rest - (now - polled));
            return true;
        }
        let waking = watch.obstacle.arm();
        if watch.obstacle.is_gone() {
            signal.event.raise_event();
            return false;
        }
        match waking {
            Waking::RaisesEvent => return false,
            Waking::WakesFutex(word) if self.futexes.len() < futex::most_awaited() => {
                self.futexes.push(word);
                (watch.rest, self.nap) = ((now, Duration::ZERO), self.nap.min(LONGEST_NAP));
            }
            _ => {
                let (waited, cost) = (now - watch.since, now.elapsed() * self.watched);
                let nap = blind_nap(waited).map_or(Duration::ZERO, |nap| thrifty(nap, cost, waited));
                (watch.rest, self.nap) = ((now, nap), self.nap.min(nap));
            }
        }
        true
    }
}
