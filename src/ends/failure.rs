//! The failure that a kernel has recorded, as an error.

use std::sync::Arc;
use std::time::Duration;

use super::explain::{Awaited, explain};
use crate::layout::{End, Failure, HoldWords, Status};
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

#[cold]
fn describe(memory: &RingMemory, end: End, failure: &Failure) -> Error {
    let ring = memory.info.name.clone();
    let stop = match Status::from_code(failure.status) {
        Status::Closed | Status::Aborted => Stop::Closed,
        Status::PeerDied => Stop::PeerDied,
        Status::TimedOut => Stop::TimedOut,
        Status::Corrupt => Stop::Corrupt("a slot that does not belong to its message"),
        Status::Mismatch => match (Header::from_label(&failure.expected), Header::from_label(&failure.found)) {
            (Ok(expected), Ok(found)) => {
                return Error::Mismatch { ring, expected: expected.into(), found: found.into() };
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

/// Only of a consumer, whose errors need nothing from the GPU.
impl HoldSite for (Arc<RingMemory>, End) {
    fn words(&self) -> &HoldWords {
        &self.0.page(self.1).hold
    }

    fn cause(&self) -> Option<Error> {
        failure_of(&self.0, self.1)
    }
}
