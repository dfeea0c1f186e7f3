use std::fmt;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use crate::ends::end_core::EndCore;
use crate::ends::explain::{Awaited, death_of, explain, name_of};
use crate::ends::failure::failure_of;
use crate::error::Title;
use crate::layout::{End, STAMP_MASK, STATE_CLOSED};
use crate::memory::RingMemory;
use crate::os::fork::ParentOnly;
use crate::os::lock;
use crate::pool::Block;
use crate::pool::loans::{self, OpenLoan};
use crate::protocol::{Memory, Stop, Word, is_released, peer_status, peers};
use crate::rendezvous::Shared;
use crate::{Error, Result, wait};

/// The time for which receivers may read a shared value. Do not write the value until [`wait`](Self::wait) has
/// returned.
///
/// Dropping it does not end the loan. It outlives its producer, and any thread may use it.
pub struct Loan(Arc<ParentOnly<Terms>>);

struct Terms {
    /// The position of the carrier's last slot.
    last: u64,
    /// Those that were there when it was sent.
    consumers: Vec<End>,
    /// `None` once it has ended.
    open: Mutex<Option<Open>>,
    outcome: OnceLock<Result<()>>,
}

struct Open {
    /// It keeps the watch on the consumers.
    attachment: Shared,
    spilled: Vec<Arc<Block>>,
    _kept: Box<dyn Send>,
}

impl Loan {
    pub(super) fn open(core: &EndCore, last: u64, spilled: Vec<Arc<Block>>, kept: Box<dyn Send>) -> Self {
        let consumers = peers(core.memory(), End::PRODUCER).collect();
        let open = Mutex::new(Some(Open { attachment: core.attachment.clone(), spilled, _kept: kept }));
        let terms = Arc::new(ParentOnly::new(Terms { last, consumers, open, outcome: OnceLock::new() }));
        // Two for each new one, so that a sender which never waits keeps no more than it must.
        loans::settle(2);
        loans::keep(terms.clone());
        Self(terms)
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub(crate) fn has_ended(&self) -> bool {
        let has_failed =
            || lock(&self.0.open).as_ref().is_none_or(|it| failure_of(&it.attachment.memory, End::PRODUCER).is_some());
        self.0.is_inherited() || self.0.try_settle() || has_failed()
    }

    /// Waits until every receiver is done with the value. A timeout is not final.
    ///
    /// It is [`Error::PeerDied`] or [`Error::Closed`] if one went away without having taken it. The others are done by
    /// then, so the value may be written again.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        if self.0.is_inherited() {
            return Err(Error::Forked);
        }
        let terms = &self.0;
        let with_memory =
            |look: &dyn Fn(&RingMemory) -> Option<Error>| look(&lock(&terms.open).as_ref()?.attachment.memory);
        let poll = || match terms.try_settle() {
            true => Ok(terms.outcome.get().cloned()),
            false => with_memory(&|memory| failure_of(memory, End::PRODUCER)).map_or(Ok(None), Err),
        };
        wait::poll_until(timeout, poll)?.unwrap_or_else(|| {
            let timed_out = |memory: &RingMemory| {
                let awaited = Awaited::Loan { blocked_at: terms.last + memory.geometry().capacity };
                Some(explain(memory, End::PRODUCER, Stop::TimedOut, timeout, awaited))
            };
            with_memory(&timed_out).map_or_else(|| terms.outcome.get().cloned().unwrap_or(Ok(())), Err)
        })
    }
}

impl OpenLoan for ParentOnly<Terms> {
    fn try_settle(&self) -> bool {
        let mut open = lock(&self.open);
        let Some(outcome) = open.as_ref().map_or(Some(Ok(())), |open| self.outcome_now(&open.attachment)) else {
            return false;
        };
        let is_received = self.outcome.get_or_init(|| outcome).is_ok();
        let ended = open.take();
        drop(open);
        // Each was written before the carrier was stamped.
        ended.iter().filter(|_| is_received).flat_map(|ended| &ended.spilled).for_each(|block| block.note_unused());
        true
    }
}

impl Terms {
    /// `None` while some receiver may still read.
    fn outcome_now(&self, attachment: &Shared) -> Option<Result<()>> {
        let memory = &*attachment.memory;
        let fail = |stop| Some(Err(explain(memory, End::PRODUCER, stop, Duration::ZERO, Awaited::Nothing)));
        let is_done = |consumer: End| is_released(memory, consumer.seat(), self.last + memory.geometry().capacity);
        let never_received = || Error::Closed {
            ring: memory.info.name.clone(),
            peer: "this process".into(),
            rank: None,
            id: memory.id,
            title: Title::RING,
        };
        if !memory.info.is_broadcast() {
            // What it released before it left still counts.
            let (can_be_reached, status) = (attachment.can_be_reached(), peer_status(memory, End::PRODUCER));
            // DRAINED: a consumer that has left may still have leases, until it hangs up.
            let may_read = memory.page(End::PRODUCER).peer_gone.load(Acquire) == 0
                && memory.page(End::CONSUMER).held.load(Acquire) != 0;
            return match status {
                _ if is_done(End::CONSUMER) => Some(Ok(())),
                Err(_) if may_read => None,
                Err(stop) => fail(stop),
                Ok(()) => (!can_be_reached).then(|| Err(never_received())),
            };
        }
        // CLOSED: no stamp comes after it. Until the stamp is there, a new consumer may get the message.
        let has_left = memory.page(End::PRODUCER).state.load(Acquire) != 0;
        if memory.load(Word::Sequence(self.last), Acquire) & STAMP_MASK <= self.last {
            return if memory.is_faulty() { fail(Stop::Fault) } else { has_left.then(|| Err(never_received())) };
        }
        // SEATED: either this sees a new seat, or its consumer sees that stamp and starts after it.
        memory.fence(std::sync::atomic::Ordering::SeqCst);
        if !peers(memory, End::PRODUCER).all(is_done) {
            return None;
        }
        Some(self.consumers.iter().find(|&&consumer| !is_done(consumer)).map_or(Ok(()), |&gone| {
            let (ring, peer, id) = (memory.info.name.clone(), name_of(memory, gone), memory.id);
            let has_closed = memory.page(gone).state.load(Relaxed) == STATE_CLOSED;
            Err(if has_closed {
                Error::Closed { ring, peer, rank: None, id, title: Title::RING }
            } else {
                death_of(memory, gone)
            })
        }))
    }
}

impl fmt::Debug for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.outcome.get().is_some() { "Loan that has ended" } else { "Loan" })
    }
}
