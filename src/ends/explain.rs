//! From why a wait stopped to an error that says who was waited for, and for what.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::Error;
use crate::error::Title;
use crate::layout::{End, STATE_GAVE_UP, UNKNOWN};
use crate::memory::RingMemory;
use crate::protocol::{Stop, is_released, peers};

#[derive(Clone, Copy)]
pub(crate) enum Awaited {
    Nothing,
    /// Messages count from 0 at each end.
    Message {
        number: u64,
    },
    Room {
        number: u64,
        blocked_at: u64,
    },
    Drain {
        blocked_at: u64,
    },
    Consumers {
        wanted: usize,
        present: usize,
    },
    Loan {
        blocked_at: u64,
    },
    Gathered,
    FirstConsumer,
    Boundary,
}

pub(super) fn explain(memory: &RingMemory, end: End, stop: Stop, timeout: Duration, awaited: Awaited) -> Error {
    let (ring, id) = (memory.info.name.clone(), memory.id);
    match stop {
        Stop::Closed => Error::Closed { ring, peer: name_of(memory, end.peer()), rank: None, id, title: Title::RING },
        Stop::PeerDied => death_of(memory, end.peer()),
        Stop::Interrupted => Error::Interrupted,
        Stop::Corrupt(what) => Error::Corrupt { ring, what: what.into(), id, title: Title::RING },
        Stop::Fault => {
            let fault = memory.device.as_ref().and_then(|body| body.fault.get().cloned());
            fault.unwrap_or_else(|| Error::corrupt(&ring, "an access failed"))
        }
        Stop::TimedOut => {
            Error::TimedOut { ring, timeout, detail: describe_wait(memory, end, awaited), id, title: Title::RING }
        }
    }
}

pub(super) fn death_of(memory: &RingMemory, peer: End) -> Error {
    blame(memory, name_of(memory, peer), if has_given_up(memory, peer) { "failed or gave up" } else { "died" })
}

pub(super) fn has_given_up(memory: &RingMemory, end: End) -> bool {
    memory.page(end).state.load(Relaxed) == STATE_GAVE_UP
}

pub(super) fn blame(memory: &RingMemory, peer: String, how: &'static str) -> Error {
    Error::PeerDied { ring: memory.info.name.clone(), peer, how, rank: None, id: memory.id, title: Title::RING }
}

fn describe_wait(memory: &RingMemory, end: End, awaited: Awaited) -> String {
    let message = |number| if number == UNKNOWN { "a message".into() } else { format!("message {number}") };
    match awaited {
        Awaited::Nothing => String::new(),
        Awaited::Message { number } => {
            let held = holding(memory, end).map_or(String::new(), |held| format!("; this end {held}"));
            format!("waiting for {} from {}{held}", message(number), name_of(memory, End::PRODUCER))
        }
        Awaited::Room { number, blocked_at } => {
            format!("waiting to send {}: the ring is full, and {}", message(number), stalled(memory, blocked_at))
        }
        Awaited::Drain { blocked_at } => format!("waiting for the ring to drain: {}", stalled(memory, blocked_at)),
        Awaited::Loan { blocked_at } => format!("waiting for a loan to end: {}", stalled(memory, blocked_at)),
        Awaited::Consumers { wanted, present } => format!("waiting for {wanted} consumers, with {present} attached"),
        Awaited::Gathered => "waiting for a message that was gathered to be received".into(),
        Awaited::FirstConsumer => "waiting for a consumer to come; nothing that was sent has been received".into(),
        Awaited::Boundary => {
            format!("waiting for {} to finish the message it is sending", name_of(memory, End::PRODUCER))
        }
    }
}

fn stalled(memory: &RingMemory, position: u64) -> String {
    if !memory.info.is_broadcast() && memory.page(End::CONSUMER).pid.load(Relaxed) == 0 {
        return "no consumer has come".into();
    }
    let slot = memory.info.geometry.slot_of(position);
    let mut late: Vec<_> = peers(memory, End::PRODUCER).collect();
    // After a device's wait, the consumer may have moved on by now.
    if late.iter().any(|peer| !is_released(memory, peer.seat(), position)) {
        late.retain(|peer| !is_released(memory, peer.seat(), position));
    }
    let lines = late.into_iter().map(|peer| {
        let held = holding(memory, peer).map_or(String::new(), |held| format!(" and {held}"));
        format!("{} has not released slot {slot}{held}", name_of(memory, peer))
    });
    lines.collect::<Vec<_>>().join("; ")
}

fn holding(memory: &RingMemory, end: End) -> Option<String> {
    let held = memory.page(end).held.load(Relaxed);
    (held > 0).then(|| format!("holds {held} of the {} slots in leases", memory.info.slots()))
}

pub(super) fn name_of(memory: &RingMemory, end: End) -> String {
    if let Some((_, name)) = memory.peer_name.get().filter(|(peer, _)| *peer == end) {
        return name.clone();
    }
    let role = match end {
        End::PRODUCER => "the producer".into(),
        _ if memory.info.is_broadcast() => format!("the consumer in seat {}", end.seat()),
        _ => "the consumer".into(),
    };
    match memory.page(end).pid.load(Relaxed) {
        0 => format!("{role} (not attached yet)"),
        pid => format!("{role} (pid {pid})"),
    }
}
