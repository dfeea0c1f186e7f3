//! The one way in which a CPU thread waits: it polls, then sleeps, until a deadline or an interruption.

pub(crate) mod interrupt;

use std::time::{Duration, Instant};

pub(crate) use interrupt::Interrupted;

/// A futex wake-up takes about this long, so a shorter wait is cheaper polled.
const POLL_IF_WOKEN: Duration = Duration::from_micros(50);
/// A GPU cannot wake a thread, so sleeping costs more: this covers a few context switches.
const POLL_IF_NOT_WOKEN: Duration = Duration::from_millis(1);
/// Waking this often keeps an idle wait under 1% of a core.
const LONGEST_BLIND_NAP: Duration = Duration::from_millis(25);

/// How one kind of wait sleeps, and is woken.
pub(crate) trait Sleeper {
    /// The longest that it may sleep after waiting this long, or `None` to poll again.
    fn pace(&mut self, waited: Duration) -> Option<Duration>;

    /// Asks to be woken. The poll that follows must see any news that came too early to wake it.
    fn arm(&mut self) {}

    /// It may return early.
    fn sleep(&mut self, limit: Duration);
}

/// For news that wakes nobody, such as a GPU's.
pub(crate) struct Unwoken;

impl Sleeper for Unwoken {
    fn pace(&mut self, waited: Duration) -> Option<Duration> {
        back_off(waited, false)
    }

    fn sleep(&mut self, limit: Duration) {
        std::thread::sleep(limit);
    }
}

/// The same for news that another process is waiting on, which is watched closely however long it takes.
pub(crate) struct Closely;

impl Sleeper for Closely {
    fn pace(&mut self, waited: Duration) -> Option<Duration> {
        back_off(waited, false).map(|nap| nap.min(Duration::from_micros(200)))
    }

    fn sleep(&mut self, limit: Duration) {
        std::thread::sleep(limit);
    }
}

struct Parked;

impl Sleeper for Parked {
    fn pace(&mut self, waited: Duration) -> Option<Duration> {
        back_off(waited, true)
    }

    fn sleep(&mut self, limit: Duration) {
        std::thread::park_timeout(limit);
    }
}

/// The usual `Sleeper::pace`.
pub(crate) fn back_off(waited: Duration, will_be_woken: bool) -> Option<Duration> {
    let nap =
        if will_be_woken { (waited >= POLL_IF_WOKEN).then_some(Duration::from_secs(3600)) } else { blind_nap(waited) };
    if nap.is_none() {
        // Lets a peer on the same core run.
        std::thread::yield_now();
    }
    nap
}

/// How long a wait that nobody will wake may sleep, or `None` to poll again.
pub(crate) fn blind_nap(waited: Duration) -> Option<Duration> {
    (waited >= POLL_IF_NOT_WOKEN).then(|| (waited / 8).min(LONGEST_BLIND_NAP))
}

/// Lengthens a nap, since many GPU rings take long to poll and an idle wait must stay cheap all the same.
pub(crate) fn thrifty(nap: Duration, poll_time: Duration, waited: Duration) -> Duration {
    nap.max((poll_time * 200).min(waited / 8))
}

/// Polls until `poll` gives a value, or `None` once `timeout` has passed. It polls at least once.
pub(crate) fn until<S: Sleeper, T, E: From<Interrupted>>(
    sleeper: &mut S,
    timeout: Duration,
    mut poll: impl FnMut(&mut S) -> Result<Option<T>, E>,
) -> Result<Option<T>, E> {
    let started = Instant::now();
    loop {
        let waited = started.elapsed();
        let mut nap = if waited < timeout { sleeper.pace(waited) } else { None };
        if nap.is_some() {
            sleeper.arm();
            // That nobody will wake it after all is news too.
            nap = sleeper.pace(waited);
        }
        match (poll(sleeper)?, nap) {
            (None, Some(nap)) => sleeper.sleep(interrupt::allow(nap.min(timeout - waited))?),
            (None, None) if waited < timeout => {}
            (found, _) => return Ok(found),
        }
    }
}

/// Waits for queued work, whose own waits have deadlines. The driver's wait would spin a core for as long
/// as a peer is silent, and nothing could interrupt it.
pub(crate) fn for_gpu<E: From<Interrupted>>(mut is_done: impl FnMut() -> Result<bool, E>) -> Result<(), E> {
    until(&mut Unwoken, Duration::MAX, |_| Ok(is_done()?.then_some(()))).map(drop)
}

/// Polls something that nobody announces. `None` once `timeout` has passed.
pub fn poll_until<T>(
    timeout: Duration,
    mut poll: impl FnMut() -> crate::Result<Option<T>>,
) -> crate::Result<Option<T>> {
    until(&mut Unwoken, timeout, |_| poll())
}

/// Waits for another thread of this process, which unparks this one. `None` once `timeout` has passed.
pub fn park_until<T>(timeout: Duration, mut poll: impl FnMut() -> Option<T>) -> crate::Result<Option<T>> {
    until(&mut Parked, timeout, |_| Ok(poll()))
}
