//! The failure that a kernel has recorded, as an error.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::explain::{Awaited, blame, explain, has_given_up, name_of};
use crate::error::Title;
use crate::layout::{Driver, End, Failure, HoldWords, Status};
use crate::memory::RingMemory;
use crate::protocol::Stop;
use crate::stream::HoldSite;
use crate::{Error, Header};

const STALL_HINT: &str = ". If the peer is waiting for a later call of this process, that call may be stuck behind this wait: \
    the first launch of any kernel and cudaFree always are, and so is work on a stream that shares a hardware queue";

#[inline]
pub(super) fn failure_of(memory: &RingMemory, end: End) -> Option<Error> {
    Some(describe(memory, end, &memory.page(end).failure()?))
}

/// The same, but the close that ends a loop of receives is no failure.
pub(crate) fn spoiling_failure_of(memory: &RingMemory, end: End) -> Option<Error> {
    failure_of(memory, end).filter(|error| !is_harmless(memory, end, error))
}

pub(super) fn is_harmless(memory: &RingMemory, end: End, error: &Error) -> bool {
    matches!(error, Error::Closed { .. }) && memory.page(end).fails_harmlessly.load(Relaxed) != 0
}

#[cold]
fn describe(memory: &RingMemory, end: End, failure: &Failure) -> Error {
    let ring = memory.info.name.clone();
    let stop = match Status::from_code(failure.status) {
        // The usual end of a loop would hide that the work behind the receive has run without its message.
        Status::Closed if memory.page(end).is_replayed.load(Relaxed) != 0 => {
            return blame(memory, name_of(memory, End::PRODUCER), "closed with a replayed receive still waiting");
        }
        Status::PeerDied if has_spoiled(memory, end) && memory.page(end).driver() == Some(Driver::Stream) => {
            let how = match has_given_up(memory, End::PRODUCER) {
                true => "failed or gave up, and a receive that was queued did not get its message",
                false => "died, and a receive that was queued did not get its message",
            };
            return blame(memory, name_of(memory, End::PRODUCER), how);
        }
        Status::BehindFailure => {
            return blame(memory, "this end".into(), "had queued a send behind a call that failed");
        }
        Status::Closed | Status::Aborted => Stop::Closed,
        Status::PeerDied => Stop::PeerDied,
        Status::TimedOut => Stop::TimedOut,
        Status::Corrupt => Stop::Corrupt("a slot that does not belong to its message"),
        Status::Mismatch => match (Header::from_label(&failure.expected), Header::from_label(&failure.found)) {
            (Ok(expected), Ok(found)) => {
                return Error::Mismatch {
                    ring,
                    expected: expected.into(),
                    found: found.into(),
                    id: memory.id,
                    title: Title::RING,
                };
            }
            (Err(what), _) | (_, Err(what)) => Stop::Corrupt(what),
        },
    };
    let awaited = match end {
        End::PRODUCER => Awaited::Room { number: failure.message, blocked_at: failure.position },
        _ => Awaited::Message { number: failure.message },
    };
    let mut error = explain(memory, end, stop, Duration::from_nanos(failure.timeout_ns), awaited);
    if let Error::TimedOut { detail, .. } = &mut error {
        detail.push_str(STALL_HINT);
    }
    error
}

impl HoldSite for (Arc<RingMemory>, End) {
    fn words(&self) -> &HoldWords {
        &self.0.page(self.1).hold
    }

    /// A producer holds nothing, and its errors may need the GPU.
    fn cause(&self) -> Option<Error> {
        (!self.1.is_producer()).then(|| failure_of(&self.0, self.1))?
    }

    fn has_spoiled(&self) -> bool {
        has_spoiled(&self.0, self.1)
    }
}

fn has_spoiled(memory: &RingMemory, end: End) -> bool {
    let page = memory.page(end);
    !end.is_producer() && page.failure().is_some() && page.fails_harmlessly.load(Relaxed) == 0
}
