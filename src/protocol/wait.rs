//! Waiting, waking and leaving.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use super::{Edge, Memory, Word};
use crate::layout::{ASLEEP, End, RUNG, STATE_CLOSED};
use crate::wait::{self, Interrupted, Sleeper};

/// Why a step of the protocol cannot go on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stop {
    Closed,
    PeerDied,
    TimedOut,
    Interrupted,
    Corrupt(&'static str),
    /// The memory itself failed, and knows why.
    Fault,
}

impl Stop {
    /// A close inside a message is no orderly end.
    pub fn inside_message(self) -> Self {
        if self == Self::Closed { Self::PeerDied } else { self }
    }
}

impl From<Interrupted> for Stop {
    fn from(_: Interrupted) -> Self {
        Self::Interrupted
    }
}

/// Everyone on the other side of `end`.
#[inline]
pub(crate) fn peers(memory: &impl Memory, end: End) -> impl Iterator<Item = End> {
    let seats = match (end.is_producer(), memory.geometry().broadcast) {
        (false, _) => 0,
        (true, false) => 1,
        (true, true) => memory.load(Word::Seats, Relaxed),
    };
    (!end.is_producer()).then_some(End::PRODUCER).into_iter().chain(End::all_in(seats))
}

#[inline]
pub(crate) fn peer_status(memory: &impl Memory, end: End) -> Result<(), Stop> {
    if memory.is_faulty() {
        return Err(Stop::Fault);
    }
    if end.is_producer() && memory.geometry().broadcast {
        return Ok(());
    }
    // GONE, then CLOSED: a peer that closed and then exited reads as closed.
    let gone = memory.load(Word::PeerGone(end), memory.order(Edge::Gone, Acquire));
    match memory.load(Word::State(end.peer()), memory.order(Edge::Closed, Acquire)) {
        STATE_CLOSED => Err(Stop::Closed),
        0 if gone == 0 => Ok(()),
        _ => Err(Stop::PeerDied),
    }
}

/// Polls until `poll` gives a value. What the peer published wins over its having left.
#[inline]
pub(crate) fn wait_until<T>(
    memory: &impl Memory,
    end: End,
    position: u64,
    timeout: Duration,
    poll: impl FnMut() -> Result<Option<T>, Stop>,
) -> Result<T, Stop> {
    wait_at_pace(memory, (end, position), timeout, memory.spins(), |waited| memory.pace(end, waited), poll)
}

/// The same with the caller's own `Memory::spins` and `Sleeper::pace`.
#[inline]
pub(crate) fn wait_at_pace<T>(
    memory: &impl Memory,
    place: (End, u64),
    timeout: Duration,
    spins: u32,
    pace: impl Fn(Duration) -> Option<Duration>,
    mut poll: impl FnMut() -> Result<Option<T>, Stop>,
) -> Result<T, Stop> {
    for _ in 0..if timeout.is_zero() { 1 } else { spins } {
        if let Some(value) = poll()? {
            return Ok(value);
        }
        std::hint::spin_loop();
    }
    wait_patiently(memory, place, timeout, pace, &mut poll)
}

#[cold]
fn wait_patiently<T>(
    memory: &impl Memory,
    (end, position): (End, u64),
    timeout: Duration,
    pace: impl Fn(Duration) -> Option<Duration>,
    poll: &mut impl FnMut() -> Result<Option<T>, Stop>,
) -> Result<T, Stop> {
    let mut sleeper = EndSleeper { memory, end, position, pace, is_armed: false };
    let found = wait::until(&mut sleeper, timeout, |_| {
        let status = peer_status(memory, end);
        poll()?.map_or(status.map(|()| None), |value| Ok(Some(value)))
    });
    if sleeper.is_armed {
        memory.store(Word::Asleep(end), 0, Relaxed);
        memory.store(Word::Waiting(end), 0, Relaxed);
    }
    found?.ok_or(Stop::TimedOut)
}

/// An end that sleeps on its own `Asleep` word.
struct EndSleeper<'a, M, P> {
    memory: &'a M,
    end: End,
    position: u64,
    pace: P,
    is_armed: bool,
}

impl<M: Memory, P: Fn(Duration) -> Option<Duration>> Sleeper for EndSleeper<'_, M, P> {
    fn pace(&mut self, waited: Duration) -> Option<Duration> {
        (self.pace)(waited)
    }

    fn arm(&mut self) {
        self.is_armed = true;
        self.memory.store(Word::Waiting(self.end), self.position + 1, Relaxed);
        self.memory.store(Word::Asleep(self.end), ASLEEP, Relaxed);
        // WAKE: either the poll that follows sees the peer's news, or the peer sees that we sleep.
        self.memory.fence(self.memory.order(Edge::WakeSleeper, SeqCst));
    }

    fn sleep(&mut self, limit: Duration) {
        self.memory.sleep(self.end, limit);
    }
}

/// Lets the other side of `end` go on, whether it sleeps or parks. Once for each batch of news.
#[inline]
pub(crate) fn notify(memory: &impl Memory, end: End) {
    // WAKE: either the peer's recheck sees our news, or we see that it sleeps.
    memory.fence(memory.order(Edge::WakeWaker, SeqCst));
    peers(memory, end).for_each(|peer| {
        wake_if_asleep(memory, peer);
        if memory.load(Word::Quiet(peer), Relaxed) == 0 {
            memory.store(Word::Doorbell(peer), RUNG, Relaxed);
        }
    });
}

/// As `notify`, for news that only a CPU waits for.
#[inline]
pub(crate) fn wake_sleepers(memory: &impl Memory, end: End) {
    // WAKE: as in `notify`.
    memory.fence(memory.order(Edge::WakeWaker, SeqCst));
    peers(memory, end).for_each(|peer| wake_if_asleep(memory, peer));
}

#[inline]
fn wake_if_asleep(memory: &impl Memory, end: End) {
    if memory.load(Word::Asleep(end), Relaxed) != 0 {
        memory.store(Word::Asleep(end), 0, Relaxed);
        memory.wake(end);
    }
}

/// Wakes `end` whatever its hints say, since a waker can die between clearing one and waking.
/// It touches only the host page, so the monitor may call it.
pub(crate) fn force_wake(memory: &impl Memory, end: End) {
    memory.fence(memory.order(Edge::WakeWaker, SeqCst));
    wake_anyway(memory, end);
}

pub(super) fn wake_anyway(memory: &impl Memory, end: End) {
    memory.store(Word::Asleep(end), 0, Relaxed);
    memory.store(Word::Doorbell(end), RUNG, Relaxed);
    memory.wake(end);
}

/// Ends `end`'s part with `state`, unless it has ended already.
pub(crate) fn leave(memory: &impl Memory, end: End, state: u64) {
    if memory.load(Word::State(end), Relaxed) == 0 {
        // CLOSED: every stamp and release of this end comes before it.
        memory.store(Word::State(end), state, memory.order(Edge::Closed, Release));
        notify(memory, end);
    }
}

/// The monitor's step when the socket to `end`'s peer hangs up.
pub(crate) fn report_hang_up(memory: &impl Memory, end: End) {
    // GONE: whatever the peer stored before it hung up comes before this.
    memory.store(Word::PeerGone(end), 1, memory.order(Edge::Gone, Release));
    force_wake(memory, end);
}
