//! Stream ends in an event loop: the CPU sees first that a call would not hold its stream up.

use std::sync::Arc;
use std::time::Duration;

use super::{StreamConsumer, StreamProducer};
use crate::cuda::{OwnStream, Scratch};
use crate::ends::obstacle::Lack;
use crate::ends::share::Share;
use crate::os::fork::ParentOnly;
use crate::protocol::{Reader, Stop, Writer};
use crate::stream::{Capture, Progress};
use crate::{Error, Header, RawStream, Readiness, Result, wait};

/// A message larger than the ring, which a stream of the end's own receives into a buffer of its own.
pub(super) struct Gathering {
    share: Arc<Share>,
    work: Arc<Progress>,
}

impl StreamProducer {
    /// The descriptor that goes with [`has_room`](Self::has_room).
    pub fn readiness(&mut self) -> Result<Readiness> {
        self.end.device.core().readiness()
    }

    /// Whether a send of `len` bytes would find room. One that is larger than the ring needs a slot to start, and then
    /// holds its stream until the consumer has made room for the rest.
    ///
    /// An end that has been captured refuses it.
    pub fn has_room(&mut self, len: usize) -> Result<bool> {
        let found = self.end.known_position().and_then(|cursor| {
            if self.scout.cursor != cursor {
                self.scout = Writer::new(cursor);
            }
            self.end.device.core().lack_of_room(&mut self.scout, len)
        });
        self.end.device.core().show(found)
    }
}

impl StreamConsumer {
    /// The descriptor that goes with [`is_ready`](Self::is_ready).
    pub fn readiness(&mut self) -> Result<Readiness> {
        self.end.device.core().readiness()
    }

    /// As [`Consumer::is_ready`](crate::Consumer::is_ready). A receive that follows a yes neither holds its stream up
    /// nor depends on the producer any more. A message larger than the ring is gathered in GPU memory, on another
    /// stream.
    ///
    /// An end that has been captured refuses it.
    pub fn is_ready(&mut self) -> Result<bool> {
        let found = self.lack();
        self.end.device.core().show(found)
    }

    fn lack(&mut self) -> Result<Option<Lack>> {
        if let Some(Gathering { work, .. }) = &self.gathering {
            self.end.device.core().refuse_forked()?;
            let lack = (!work.has_passed()).then(|| Lack::Work(work.clone()));
            return self.check().map(|()| lack);
        }
        let reader = Reader { cursor: self.end.known_position()?, end: self.end.device.core().end() };
        let lack = self.end.device.core().lack_of_message(reader.cursor);
        if let Some(lack) = lack.map_err(|stop| self.explain(stop, Duration::ZERO))? {
            return Ok(Some(lack));
        }
        let (header, _) = match self.look_at(&reader, Duration::ZERO) {
            // The producer has just started to write previews, and this one is on its way.
            Err(Error::TimedOut { .. }) => return self.check().map(|()| Some(Lack::Message(reader.cursor))),
            found => found?,
        };
        let (slots, capacity) = (self.info().geometry.slots_for(header.len()), self.info().geometry.capacity);
        if slots > capacity {
            self.gather(header, reader.cursor + slots)?;
            return self.lack();
        }
        let lack = self.end.device.core().lack_of_slots(reader.cursor + 1..reader.cursor + slots, &mut self.seen);
        lack.map_err(|stop| self.explain(stop, Duration::ZERO))
    }

    /// As `Consumer::hold_whole`.
    pub(crate) fn hold_whole(&mut self, header: Header, timeout: Duration) -> Result<Arc<Share>> {
        if self.seen_share().is_none() {
            self.gather(header, self.end.known_position()? + self.info().geometry.slots_for(header.len()))?;
            self.await_gathered(timeout)?;
        }
        Ok(self.seen_share().expect("it has been gathered"))
    }

    /// `after` is the position after the message.
    #[cold]
    fn gather(&mut self, header: Header, after: u64) -> Result<()> {
        let (gpu, slots) = (self.end.device.gpu, self.info().geometry.slots_for(header.len()));
        let own = self.own_stream.take().map_or_else(|| OwnStream::new(gpu).map(ParentOnly::new), Ok)?;
        // SAFETY: the end keeps it, and drops it last.
        let stream = unsafe { RawStream::new(self.own_stream.insert(own).handle.0.cast()) };
        let buffer = Scratch::blank(gpu, header.len())?;
        self.end.device.core().set_gathering(true);
        // Nothing reads the buffer before the end has been checked, and nobody may be there to let the stream go.
        let holding = self.end.device.holding.take();
        // SAFETY: the buffer is that long, and is freed only behind the end's work.
        let queued = self.end.enqueue(&stream, Capture::Allowed, slots, |context| unsafe {
            context.transfer(&header, [(buffer.address, header.len())].into_iter(), &[])
        });
        self.end.device.holding = holding;
        let work = queued.and_then(|()| Progress::record(gpu, &stream));
        let work = work.inspect_err(|error| self.end.device.break_with(error))?.into();
        self.set_gathering(Some(Gathering { share: Share::gathered_on_gpu(after, header, buffer), work }));
        Ok(())
    }

    /// Waits for the message that is being gathered, if one is, and makes it the share that has been seen.
    #[inline]
    pub(super) fn await_gathered(&mut self, timeout: Duration) -> Result<Option<Header>> {
        let Some(Gathering { share, work }) = &self.gathering else { return Ok(None) };
        self.check()?;
        let passed = wait::poll_until(timeout, || Ok(work.has_passed().then_some(())))?;
        passed.ok_or_else(|| self.explain(Stop::TimedOut, timeout))?;
        self.check()?;
        Ok(Some(self.end.share.insert(share.clone()).header))
    }

    /// Drops a gathered message if a newer one is all there, and says whether none is left.
    pub(super) fn skip_gathered(&mut self) -> Result<bool> {
        let Some(Gathering { share, work }) = &self.gathering else { return Ok(true) };
        let core = self.end.device.core();
        self.check()?;
        let next = Reader { cursor: share.position, end: core.end() };
        if work.has_passed() && matches!(next.whole_message(core.memory()), Ok(Some(_))) {
            self.check()?;
            self.end.share = None;
            self.set_gathering(None);
        }
        Ok(self.gathering.is_none())
    }

    pub(super) fn set_gathering(&mut self, gathering: Option<Gathering>) {
        self.end.device.core().set_gathering(gathering.is_some());
        self.gathering = gathering;
    }
}
