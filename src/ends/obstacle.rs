//! What stands between an end and a call that does not wait.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use super::end_core::EndCore;
use super::gathering::is_any_gathering;
use super::tail::TailProgress;
use crate::layout::{ASLEEP, End};
use crate::memory::RingMemory;
use crate::protocol::{Stop, Writer, peer_status, poll_slot};
use crate::readiness::{Obstacle, Waking};
use crate::stream::Progress;
use crate::{Readiness, Result};

/// What an end lacks.
pub(super) enum Lack {
    /// The start of the message at a position.
    Message(u64),
    Slot(u64),
    Credit(u64),
    /// The receipt of a message that has been gathered.
    Receipt,
    /// The end of its own last send.
    Tail(Arc<TailProgress>),
    /// The end of its own work on a GPU.
    Work(Arc<Progress>),
}

struct EndObstacle {
    memory: Arc<RingMemory>,
    end: End,
    lack: Lack,
}

impl Obstacle for EndObstacle {
    fn arm(&self) -> Waking {
        match self.lack {
            Lack::Tail(_) => return Waking::RaisesEvent,
            Lack::Work(_) => return Waking::Nothing,
            _ => {}
        }
        let will_raise = self.memory.will_raise(self.end);
        self.memory.page(self.end).asleep.store(ASLEEP as u32, Relaxed);
        // WAKE: either the loads that follow see the peer's news, or it sees that we sleep.
        fence(SeqCst);
        if will_raise { Waking::RaisesEvent } else { Waking::Nothing }
    }

    fn is_gone(&self) -> bool {
        let memory = &*self.memory;
        let is_over = || peer_status(memory, self.end).is_err() || memory.page(self.end).failure().is_some();
        match &self.lack {
            &Lack::Message(position) => is_over() || memory.has_begun(self.end, position),
            &Lack::Slot(position) => is_over() || !matches!(poll_slot(memory, position), Ok(None)),
            &Lack::Credit(position) => is_over() || Writer::new(position).has_credit(memory, 1),
            Lack::Receipt => is_over() || !is_any_gathering(memory),
            Lack::Tail(tail) => tail.is_done(),
            Lack::Work(work) => work.has_passed(),
        }
    }
}

impl EndCore {
    pub fn readiness(&self) -> Result<Readiness> {
        self.refuse_forked()?;
        if let Some(readiness) = self.readiness.get() {
            return Ok(readiness.clone());
        }
        let readiness = Readiness::new()?;
        self.memory().set_event(self.end(), Some(readiness.event().clone()));
        self.attachment.send_event(readiness.event());
        Ok(self.readiness.get_or_init(|| readiness).clone())
    }

    /// Shows on the end's descriptor, if it has one, what a look has found. Says whether nothing is lacking.
    #[inline]
    pub(super) fn show(&self, found: Result<Option<Lack>>) -> Result<bool> {
        self.refuse_forked()?;
        let obstacle = |lack| EndObstacle { memory: self.attachment.memory.clone(), end: self.end(), lack };
        Readiness::show(self.readiness.get(), found.map(|lack| lack.map(obstacle)))
    }

    /// The rest of a flush that must not wait, once the whole ring has room.
    pub(crate) fn has_receipt(&self) -> Result<bool> {
        self.show(self.check_peer().map(|()| is_any_gathering(self.memory()).then_some(Lack::Receipt)))
    }

    /// The credit that a send of `len` bytes needs before it starts.
    #[inline]
    pub(super) fn lack_of_room(&self, writer: &mut Writer, len: usize) -> Result<Option<Lack>> {
        self.check_peer()?;
        let geometry = &self.memory().info.geometry;
        let slots = Some(geometry.slots_for(len)).filter(|&slots| slots <= geometry.capacity).unwrap_or(1);
        Ok((!writer.has_credit(self.memory(), slots)).then(|| Lack::Credit(writer.blocked_at())))
    }

    /// The message at `position`, if it has not begun. What the peer published wins over its having left.
    #[inline]
    pub(super) fn lack_of_message(&self, position: u64) -> Result<Option<Lack>, Stop> {
        let status = peer_status(self.memory(), self.end());
        if self.memory().has_begun(self.end(), position) {
            Ok(None)
        } else {
            status.map(|()| Some(Lack::Message(position)))
        }
    }

    /// The first of a message's later slots that has not come. Those below `seen` have.
    #[inline]
    pub(super) fn lack_of_slots(&self, slots: Range<u64>, seen: &mut u64) -> Result<Option<Lack>, Stop> {
        let status = peer_status(self.memory(), self.end());
        for position in slots.start.max(*seen)..slots.end {
            if poll_slot(self.memory(), position)?.is_none() {
                *seen = position;
                return status.map(|()| Some(Lack::Slot(position))).map_err(Stop::inside_message);
            }
        }
        *seen = slots.end;
        Ok(None)
    }
}
