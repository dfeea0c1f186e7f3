//! The ends of a group's rings as any thread may see them, even while their owner is blocked in the driver.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use crate::Error;
use crate::ends::spoiling_failure_of;
use crate::layout::{End, STATE_GAVE_UP, Status};
use crate::memory::RingMemory;
use crate::protocol::{leave, report_hang_up};
use crate::rendezvous::Shared;
use crate::stream::FailureHold;

#[derive(Clone)]
pub(super) struct Watched(Weak<RingMemory>, End);

impl Watched {
    pub fn of(attached: &Shared) -> Self {
        Self(Arc::downgrade(&attached.memory), attached.end)
    }

    /// That of its kernels. The caller returns an error, so this lets its stream go.
    #[inline]
    pub fn failure(&self) -> Option<Error> {
        let memory = self.0.upgrade()?;
        spoiling_failure_of(&memory, self.1).inspect(|_| FailureHold::note_error_of(memory.id))
    }

    /// Whether that is a send's that lay behind another call's failure, of which the program has been told.
    pub fn has_failed_behind_another(&self) -> bool {
        let failure = self.0.upgrade().and_then(|memory| memory.page(self.1).failure());
        failure.is_some_and(|failure| matches!(Status::from_code(failure.status), Status::BehindFailure))
    }

    /// Ends its waits, on whatever thread or stream.
    pub fn give_up(&self) {
        let (Some(memory), end) = (self.0.upgrade(), self.1) else { return };
        leave(&*memory, end, STATE_GAVE_UP);
        memory.page(end).abort.store(1, Relaxed);
        report_hang_up(&*memory, end);
    }

    /// Its program has ended it, so its queued calls hold no stream.
    pub fn note_abort(&self) {
        self.0.upgrade().inspect(|memory| FailureHold::note_error_of(memory.id));
    }
}
