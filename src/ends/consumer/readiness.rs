//! A consumer in an event loop.

use std::sync::Arc;
use std::time::Duration;

use super::Consumer;
use crate::ends::gathering::Gathering;
use crate::ends::obstacle::Lack;
use crate::ends::share::Share;
use crate::protocol::{Memory, Stop};
use crate::{Header, Readiness, Result};

impl Consumer {
    /// The descriptor that goes with [`is_ready`](Self::is_ready).
    pub fn readiness(&mut self) -> Result<Readiness> {
        self.core().readiness()
    }

    /// Whether the next receive would find all of its message, and so not wait. If none will ever come, it is the error
    /// that says why.
    ///
    /// A message larger than the ring moves into a buffer of this end's as it comes, one lap at most in each call. Any
    /// receive finds it there, so it is safe to stop asking at any time.
    #[inline]
    pub fn is_ready(&mut self) -> Result<bool> {
        let found = self.lack();
        self.core().show(found)
    }

    #[inline]
    pub(super) fn lack(&mut self) -> Result<Option<Lack>> {
        self.cpu.enter()?;
        let (cursor, capacity) = (self.reader.cursor, self.memory().geometry().capacity);
        if self.gathering.is_some() {
            return match self.gather(capacity as usize, Duration::ZERO) {
                Ok(()) | Err(Stop::TimedOut) => Ok(self.share.is_none().then_some(Lack::Slot(self.reader.cursor))),
                Err(stop) => Err(self.fail(stop, true, Duration::ZERO)),
            };
        }
        if let Some(lack) =
            self.core().lack_of_message(cursor).map_err(|stop| self.fail(stop, false, Duration::ZERO))?
        {
            return Ok(Some(lack));
        }
        let arrival = self.reader.wait_for_slot(self.memory(), cursor, Duration::ZERO);
        let header = arrival.map_err(|stop| self.fail(stop, false, Duration::ZERO)).and_then(|it| self.header(&it))?;
        let slots = self.memory().geometry().slots_for(header.len());
        if slots > capacity {
            self.set_gathering(Some(Gathering::new(header, cursor)?.into()));
            return self.lack();
        }
        let lack = self.cpu.core.lack_of_slots(cursor + 1..cursor + slots, &mut self.seen);
        lack.map_err(|stop| self.fail(stop, false, Duration::ZERO))
    }

    /// Makes the message that `peek` has found a share, if it is none. A timeout is not final.
    pub(crate) fn hold_whole(&mut self, header: Header, timeout: Duration) -> Result<Arc<Share>> {
        if self.share.is_none() {
            self.set_gathering(Some(Gathering::new(header, self.reader.cursor)?.into()));
            self.await_gathered(timeout)?;
        }
        Ok(self.seen_share().expect("it has been gathered"))
    }

    /// For a call that may wait, in the middle of a gathering. A timeout is not final.
    #[cold]
    pub(super) fn await_gathered(&mut self, timeout: Duration) -> Result<Header> {
        let gathered = self.gather(usize::MAX, timeout);
        gathered.map_err(|stop| self.fail(stop, !matches!(stop, Stop::TimedOut | Stop::Interrupted), timeout))?;
        Ok(self.share.as_ref().expect("every slot has been taken").header)
    }

    fn gather(&mut self, most: usize, timeout: Duration) -> Result<(), Stop> {
        if let (Some(gathering), None) = (&mut self.gathering, &self.share) {
            self.share = gathering.advance((&self.cpu.core, &mut self.reader), most, timeout)?;
        }
        Ok(())
    }

    pub(super) fn set_gathering(&mut self, gathering: Option<Box<Gathering>>) {
        self.core().set_gathering(gathering.is_some());
        self.gathering = gathering;
    }
}
