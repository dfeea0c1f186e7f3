//! Waiting, waking and leaving.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use super::{Edge, Memory, Word};
use crate::layout::{ASLEEP, End, RUNG, STATE_CLOSED};
use crate::os::interrupt;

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
    mut poll: impl FnMut() -> Result<Option<T>, Stop>,
) -> Result<T, Stop> {
    for _ in 0..if timeout.is_zero() { 1 } else { memory.spins() } {
        if let Some(value) = poll()? {
            return Ok(value);
        }
        std::hint::spin_loop();
    }
    wait_patiently(memory, end, position, timeout, &mut poll)
}

#[cold]
fn wait_patiently<T>(
    memory: &impl Memory,
    end: End,
    position: u64,
    timeout: Duration,
    poll: &mut impl FnMut() -> Result<Option<T>, Stop>,
) -> Result<T, Stop> {
    let started = Instant::now();
    let mut has_slept = false;
    let result = loop {
        let waited = started.elapsed();
        let mut nap = memory.pace(end, waited).filter(|_| waited < timeout);
        if nap.is_some() {
            has_slept = true;
            memory.store(Word::Waiting(end), position + 1, Relaxed);
            memory.store(Word::Asleep(end), ASLEEP, Relaxed);
            // WAKE: either the checks below see the peer's news, or the peer sees that we sleep.
            memory.fence(memory.order(Edge::WakeSleeper, SeqCst));
            // That the peer has moved to a GPU, and will not wake us, is news too.
            nap = memory.pace(end, waited);
        }
        let status = peer_status(memory, end);
        match (poll(), status) {
            (Ok(Some(value)), _) => break Ok(value),
            (Err(stop), _) | (_, Err(stop)) => break Err(stop),
            _ if waited >= timeout => break Err(Stop::TimedOut),
            _ => match nap.map(|nap| interrupt::allow(nap.min(timeout - waited))) {
                Some(Ok(nap)) => memory.sleep(end, nap),
                Some(Err(_)) => break Err(Stop::Interrupted),
                None => {}
            },
        }
    };
    if has_slept {
        memory.store(Word::Asleep(end), 0, Relaxed);
        memory.store(Word::Waiting(end), 0, Relaxed);
    }
    result
}

/// Lets the other side of `end` go on, whether it sleeps or parks. Once for each batch of news.
#[inline]
pub(crate) fn notify(memory: &impl Memory, end: End) {
    // WAKE: either the peer's recheck sees our news, or we see that it sleeps.
    memory.fence(memory.order(Edge::WakeWaker, SeqCst));
    peers(memory, end).for_each(|peer| {
        if memory.load(Word::Asleep(peer), Relaxed) != 0 {
            memory.store(Word::Asleep(peer), 0, Relaxed);
            memory.wake(peer);
        }
        if memory.load(Word::Quiet(peer), Relaxed) == 0 {
            memory.store(Word::Doorbell(peer), RUNG, Relaxed);
        }
    });
}

/// Wakes `end` whatever its hints say, since a waker can die between clearing one and waking.
/// It touches only the host page, so the monitor may call it.
pub(crate) fn rouse(memory: &impl Memory, end: End) {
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
    rouse(memory, end);
}
