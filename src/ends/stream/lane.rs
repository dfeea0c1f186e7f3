//! What both stream ends do with a call: choose how it waits, queue it, and count its slots.

use std::sync::atomic::Ordering::Relaxed;

use super::buffers::sealed::Stream;
use super::choice::Choice;
use super::order::{Capture, Order};
use super::park::ParkWatch;
use super::queue::{Launcher, Queue};
use super::{StreamOptions, Wait};
use crate::ends::device::{DeviceEnd, Handover};
use crate::layout::{Driver, RUNG};
use crate::os::lock;
use crate::{Error, Gpu, Result};

pub(super) struct Lane {
    // Dropped before the stream that it may still enqueue on.
    pub end: DeviceEnd,
    pub order: Order,
    launcher: Launcher,
    choice: Choice,
    /// Where queued work will leave the cursor. Graph replays move the real one unseen.
    cursor: u64,
}

pub(super) const IN_PLACE: &str = "a replay would reuse the same slot's address";

impl Lane {
    pub fn new(handover: Handover, gpu: Gpu, options: StreamOptions) -> Result<Self> {
        let (cursor, owner) = (handover.cursor, &handover.owner);
        let prepare = || {
            Ok((
                Launcher::new(gpu, owner.memory(), options.blocks)?,
                Choice::new(owner, options.wait)?,
                Order::new(gpu)?,
            ))
        };
        // The end is lost, and its peer must not take that for an orderly close.
        let (launcher, mut choice, order) = prepare().inspect_err(|_: &Error| owner.give_up())?;
        let mut end = DeviceEnd::new(handover, gpu, Driver::Stream)?;
        end.set_timeout(options.timeout);
        let owner = end.owner();
        choice.update(owner, gpu);
        if choice.may_park() {
            // A producer knows nothing of its credit yet, and a doorbell may be too high but never too low.
            if owner.end().is_producer() {
                owner.page().doorbell.store(RUNG, Relaxed);
            }
            end.keep(
                ParkWatch::start(vec![owner.attachment.memory.clone()], owner.end())
                    .inspect_err(|_| owner.give_up())?,
            );
        }
        Ok(Self { end, order, launcher, choice, cursor })
    }

    pub fn wait_mode(&self) -> (Wait, &'static str) {
        let (sharing, _) = self.choice.survey(self.end.owner(), self.end.gpu);
        (if sharing.time_sliced { Wait::Park } else { Wait::Spin }, sharing.reason)
    }

    /// Runs `work`, which takes `slots`, after all of this end's earlier work.
    #[inline]
    pub fn enqueue(
        &mut self,
        stream: &dyn Stream,
        capture: Capture,
        slots: u64,
        work: impl FnOnce(&Queue) -> Result<()>,
    ) -> Result<()> {
        self.end.check()?;
        let _entered = self.end.gpu.enter()?;
        let turn = self.order.take_turn(stream, capture)?;
        let is_capturing = turn.is_capturing;
        let owner = self.end.owner();
        let goes_quiet = !self.choice.is_settled() && self.choice.update(owner, self.end.gpu) && !is_capturing;
        let parked = self.choice.parks_next(is_capturing).into();
        let activity = turn.note(&self.end);
        let (geometry, config) = (&owner.memory().info.geometry, self.end.current_config());
        let queue = Queue { launcher: self.launcher, geometry, stream: turn.stream, config, parked };
        let queued = if goes_quiet { queue.go_quiet() } else { Ok(()) }.and_then(|()| work(&queue));
        drop(activity);
        if is_capturing {
            return queued;
        }
        // Part of a message may be queued, so nothing can follow a failure.
        queued.inspect_err(|error| self.end.break_with(error))?;
        self.cursor += slots;
        self.end.owner().attachment.cursor.store(self.cursor, Relaxed);
        Ok(())
    }

    /// The position of the next message. After graphs, only the GPU knows it, so that waits for `stream`.
    pub fn position(&mut self, stream: &dyn Stream, why: &'static str) -> Result<u64> {
        self.enqueue(stream, Capture::Refused(why), 0, |_| Ok(()))?;
        if lock(self.end.activity()).untracked {
            self.synchronize()?;
            self.cursor = self.end.read_state()?.cursor;
        }
        Ok(self.cursor)
    }

    /// Waits for the eager work. Every wait in it has a deadline.
    pub fn synchronize(&self) -> Result<()> {
        self.end.owner().refuse_forked()?;
        self.order.synchronize()?;
        self.end.check()
    }
}
