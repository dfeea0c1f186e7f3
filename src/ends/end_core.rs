//! What every end has, whatever drives it: its place in the ring, and the duty to leave it.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use super::explain::{Awaited, explain};
use super::gathering::is_any_gathering;
use crate::layout::{Driver, End, EndPage, Identity, STATE_CLOSED, STATE_GAVE_UP};
use crate::memory::RingMemory;
use crate::pool::loans;
use crate::protocol::{Stop, Writer, force_wake, leave, notify, peer_status, peers, wait_until};
use crate::rendezvous::Shared;
use crate::{Error, Readiness, Result, limits};

pub(crate) struct EndCore {
    pub attachment: Shared,
    /// Made when an event loop first asks.
    pub readiness: OnceLock<Readiness>,
}

impl EndCore {
    /// The end has its first position by now.
    pub fn new(attachment: Shared) -> Self {
        let core = Self { attachment, readiness: OnceLock::new() };
        core.page().joined.store(1, Release);
        notify(core.memory(), core.end());
        core
    }

    #[inline]
    pub fn memory(&self) -> &RingMemory {
        &self.attachment.memory
    }

    #[inline]
    pub fn end(&self) -> End {
        self.attachment.end
    }

    #[inline]
    pub fn page(&self) -> &EndPage {
        self.memory().page(self.end())
    }

    #[inline]
    pub fn refuse_forked(&self) -> Result<()> {
        if self.attachment.is_inherited() { Err(Error::Forked) } else { Ok(()) }
    }

    pub fn declare(&self, driver: Driver, identity: &Identity) {
        self.page().declare(driver, identity);
        if driver != Driver::Cpu {
            // A sleeping peer must stop counting on a futex wake-up.
            peers(self.memory(), self.end()).for_each(|peer| force_wake(self.memory(), peer));
        }
    }

    #[cold]
    pub fn explain(&self, stop: Stop, timeout: Duration, awaited: Awaited) -> Error {
        explain(self.memory(), self.end(), stop, timeout, awaited)
    }

    /// Whether the peer has left, for a producer that has credit and so will not wait to find out.
    #[inline]
    pub fn check_peer(&self) -> Result<()> {
        peer_status(self.memory(), self.end()).map_err(|stop| self.explain(stop, Duration::ZERO, Awaited::Nothing))
    }

    /// The consumers that will see the next message.
    pub fn consumers(&self) -> usize {
        if self.attachment.is_inherited() || peer_status(self.memory(), self.end()).is_err() {
            return 0;
        }
        let pages = peers(self.memory(), self.end()).map(|peer| self.memory().page(peer));
        pages.filter(|page| page.joined.load(Acquire) != 0 && page.state.load(Relaxed) == 0).count()
    }

    pub fn wait_for_consumers(&self, count: usize, timeout: Duration) -> Result<()> {
        self.refuse_forked()?;
        limits::CONSUMERS.check(count as u64)?;
        if count > 1 && !self.memory().info.is_broadcast() {
            return Err(Error::invalid(format!("only a broadcast ring can have {count} consumers")));
        }
        self.wait(timeout, || self.consumers() >= count).map_err(|stop| {
            self.explain(stop, timeout, Awaited::Consumers { wanted: count, present: self.consumers() })
        })
    }

    fn wait(&self, timeout: Duration, mut is_done: impl FnMut() -> bool) -> Result<(), Stop> {
        wait_until(self.memory(), self.end(), crate::layout::UNKNOWN - 1, timeout, || Ok(is_done().then_some(())))
    }

    /// Waits until everything below `cursor` has been received and released.
    pub fn flush(&self, cursor: u64, timeout: Duration) -> Result<()> {
        let mut writer = Writer::new(cursor);
        let capacity = self.memory().info.geometry.capacity;
        writer
            .wait_for_credit(self.memory(), capacity, timeout)
            .map_err(|stop| self.explain(stop, timeout, Awaited::Drain { blocked_at: writer.blocked_at() }))?;
        let received = self.wait(timeout, || !is_any_gathering(self.memory()));
        received.map_err(|stop| self.explain(stop, timeout, Awaited::Gathered))
    }

    /// Waits until a message of `len` bytes fits at `cursor`.
    pub fn wait_for_room(&self, cursor: u64, len: usize, timeout: Duration) -> Result<()> {
        let (mut writer, geometry) = (Writer::new(cursor), &self.memory().info.geometry);
        if geometry.slots_for(len) > geometry.capacity {
            return Err(Error::invalid(format!(
                "a message of {len} bytes is larger than the ring, so it never has room"
            )));
        }
        writer.wait_for_credit(self.memory(), geometry.slots_for(len), timeout).map_err(|stop| {
            self.explain(
                stop,
                timeout,
                Awaited::Room { number: crate::layout::UNKNOWN, blocked_at: writer.blocked_at() },
            )
        })
    }

    /// A producer's orderly end, once everything below `cursor` has been published.
    pub fn close(&self, cursor: u64, timeout: Duration) -> Result<()> {
        let memory = self.memory();
        leave(memory, self.end(), STATE_CLOSED);
        if !memory.info.is_broadcast() {
            let has_come = || memory.page(End::CONSUMER).joined.load(Acquire) != 0;
            self.wait(timeout, has_come).map_err(|stop| self.explain(stop, timeout, Awaited::FirstConsumer))?;
        }
        let dies_with_us = memory.gpu_region().is_some_and(|region| region.dies_with_us());
        // With the consumer gone, this returns at once and says whether anything was left unread.
        if dies_with_us || peer_status(memory, self.end()).is_err() { self.flush(cursor, timeout) } else { Ok(()) }
    }

    pub fn stop_kernels(&self) {
        self.page().abort.store(1, Relaxed);
        force_wake(self.memory(), self.end());
    }

    /// The peer gets `PeerDied` after what is whole.
    pub fn give_up(&self) {
        if !self.attachment.is_inherited() {
            leave(self.memory(), self.end(), STATE_GAVE_UP);
        }
    }
}

impl Drop for EndCore {
    fn drop(&mut self) {
        if self.attachment.is_inherited() {
            return;
        }
        self.attachment.is_left.store(true, Relaxed);
        self.attachment.free_name();
        self.readiness.get().inspect(|readiness| readiness.raise());
        leave(self.memory(), self.end(), if std::thread::panicking() { STATE_GAVE_UP } else { STATE_CLOSED });
        // A consumer stays until its last lease goes: the producer would overwrite a broadcast's slot, or end a loan.
        // A producer that has shared stays until its last loan ends, to hear of its receivers' deaths.
        if self.page().shares.load(Relaxed) != 0 {
            loans::settle(usize::MAX);
        } else if self.page().held.load(Relaxed) == 0 {
            self.attachment.hang_up();
        }
    }
}
