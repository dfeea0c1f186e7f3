//! What both stream ends do with a call: choose how it waits, queue it, and count its slots.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::choice::Choice;
use super::launch::{LaunchContext, Launcher};
use super::staging::Staging;
use super::{StreamOptions, Wait};
use crate::ends::Share;
use crate::ends::device::{DeviceEnd, Handover};
use crate::layout::{Driver, PREVIEWS, Preview, RUNG};
use crate::memory::MappingGuard;
use crate::stream::sealed::Stream;
use crate::stream::{Capture, Order, Pacer, ParkWatch, Quota, Release};
use crate::{Error, Gpu, Header, Result};

pub(super) struct StreamEnd {
    // Dropped before the stream that it may still enqueue on.
    pub device: DeviceEnd,
    pub order: Order,
    launcher: Launcher,
    quota: Arc<Quota>,
    choice: Choice,
    /// Where queued work will leave the cursor. Graph replays move the real one unseen.
    pub cursor: u64,
    pub is_in_graph: bool,
    /// A consumer's receives need not wait for their messages.
    pub posts_ahead: bool,
    pub reports: bool,
    /// What a receive has returned in place of its message, if the producer did not close.
    pub death: Option<Box<Error>>,
    /// The last message that the CPU saw arrive: its position, its header and its preview.
    pub arrived: Box<Option<(u64, Header, Option<Preview>)>>,
    /// What that message stands for, if it is a carrier.
    pub share: Option<Arc<Share>>,
    pub borrowed_share: Option<Arc<Share>>,
    /// A producer of a ring with previews that nobody has asked for yet.
    may_preview: bool,
    /// Taken while it is in use.
    pacer: Option<Pacer>,
    table: Staging,
    pub host_parts: Staging,
    pub guard: Option<MappingGuard>,
}

pub(super) const ON_CPU: &str = "it reads the ring from the CPU";
pub(super) const IN_PLACE: &str = "a replay would reuse the same slot's address";

impl StreamEnd {
    pub fn new(handover: Handover, gpu: Gpu, options: StreamOptions) -> Result<Self> {
        let (cursor, core) = (handover.cursor, &handover.core);
        let prepare = || {
            let (launcher, choice) =
                (Launcher::new(gpu, core.memory(), options.blocks)?, Choice::new(core, options.wait)?);
            Ok((launcher, choice, Order::new(gpu)?, Release::by_default()?.is_some()))
        };
        // The end is lost, and its peer must not take that for an orderly close.
        let (launcher, mut choice, order, holds) = prepare().inspect_err(|_: &Error| core.give_up())?;
        let mut device = DeviceEnd::new(handover, gpu, Driver::Stream)?;
        device.set_timeout(options.timeout);
        holds.then(|| device.hold_on_failure()).transpose().inspect_err(|_| device.core().give_up())?;
        let quota = device.open_quota().inspect_err(|_| device.core().give_up())?;
        let core = device.core();
        choice.update(core, gpu);
        if choice.may_park() {
            // A producer knows nothing of its credit yet, and a doorbell may be too high but never too low.
            if core.end().is_producer() {
                core.page().doorbell.store(RUNG, Relaxed);
            }
            device.keep(
                ParkWatch::start([(core.attachment.memory.clone(), core.end())]).inspect_err(|_| core.give_up())?,
            );
        }
        let may_preview = device.core().end().is_producer() && device.core().memory().has_previews();
        let (arrived, pacer, table, host_parts, guard, share, borrowed_share) = Default::default();
        Ok(Self {
            device,
            order,
            launcher,
            quota,
            choice,
            cursor,
            is_in_graph: false,
            posts_ahead: false,
            reports: false,
            death: None,
            arrived,
            share,
            borrowed_share,
            may_preview,
            pacer,
            table,
            host_parts,
            guard,
        })
    }

    pub fn wait_mode(&self) -> (Wait, &'static str) {
        let (sharing, _) = self.choice.survey(self.device.core(), self.device.gpu);
        (if sharing.time_sliced { Wait::Park } else { Wait::Spin }, sharing.reason)
    }

    /// Runs `work`, which takes `slots`, after all of this end's earlier work.
    #[inline]
    pub fn enqueue(
        &mut self,
        stream: &dyn Stream,
        capture: Capture,
        slots: u64,
        work: impl FnOnce(&mut LaunchContext) -> Result<()>,
    ) -> Result<()> {
        self.device.check()?;
        let _entered = self.device.gpu.enter()?;
        let turn = self.order.take_turn(stream, capture)?;
        let is_capturing = turn.is_capturing;
        if is_capturing {
            self.enter_graph()?;
        } else if slots > 0 && !self.is_in_graph && self.device.core().end().is_producer() {
            // Before the launch, so that the consumer's can go with it. If this one fails, the ring ends.
            self.device.core().announce(self.cursor + slots);
        }
        if self.may_preview && self.device.core().page().previews_wanted.load(Relaxed) != 0 {
            self.start_previews();
        }
        let core = self.device.core();
        let goes_quiet = !self.choice.is_settled() && self.choice.update(core, self.device.gpu) && !is_capturing;
        let parked = self.choice.parks_next(is_capturing).into();
        let activity = turn.note(self.device.activity());
        let (geometry, config) = (&core.memory().info.geometry, self.device.launch_config(&turn));
        let (has_arrived, reports) = (self.has_seen_next(), self.reports_for(slots));
        let (gpu, table) = (self.device.gpu, (!is_capturing).then_some(&mut self.table));
        self.quota.begin_call(&turn);
        let mut context = LaunchContext {
            launcher: self.launcher,
            quota: &self.quota,
            kernels_wait: parked == 0 && !self.reports,
            geometry,
            stream: turn.stream,
            config,
            parked,
            gpu,
            table,
            has_arrived,
        };
        let queued =
            if goes_quiet { context.go_quiet() } else { Ok(()) }.and_then(|()| reports.around(&mut context, work));
        let queued = queued.and(turn.finish());
        drop(activity);
        if is_capturing {
            return queued;
        }
        // Part of a message may be queued, so nothing can follow a failure.
        queued.inspect_err(|error| self.device.break_with(error))?;
        self.cursor += slots;
        self.device.core().attachment.cursor.store(self.cursor, Relaxed);
        Ok(())
    }

    #[cold]
    fn enter_graph(&mut self) -> Result<()> {
        let core = self.device.core();
        if core.end().is_producer() {
            core.stop_announcing();
        } else {
            core.go_blind()?;
            core.page().is_replayed.store((!self.posts_ahead).into(), Relaxed);
        }
        self.is_in_graph = true;
        Ok(())
    }

    /// Whether the CPU has seen the next message arrive.
    #[inline]
    pub fn has_seen_next(&self) -> bool {
        !self.is_in_graph && (*self.arrived).as_ref().is_some_and(|(position, ..)| *position == self.cursor)
    }

    /// Whether the next receive may be queued without a look at its message.
    #[inline]
    pub fn may_be_blind(&self) -> bool {
        self.device.core().may_be_blind_until(self.cursor + 1)
    }

    pub fn seen_share(&self) -> Option<Arc<Share>> {
        self.share.clone().filter(|share| share.position == self.cursor)
    }

    #[cold]
    fn start_previews(&mut self) {
        self.may_preview = false;
        self.device.config.flags |= PREVIEWS;
        // A graph that was captured before now writes none.
        if !self.is_in_graph {
            self.device.core().page().previews_from.store(self.cursor + 1, Relaxed);
        }
    }

    /// Comes before a call whose caller must never block in the driver. It may wait for earlier calls.
    #[inline]
    pub fn keep_pace(&mut self, stream: &dyn Stream) -> Result<()> {
        self.device.check()?;
        let mut pacer = self.pacer.take().map_or_else(|| Pacer::new(self.device.gpu), Ok)?;
        let hold = self.device.holding.as_deref().cloned();
        let admitted = pacer.admit(stream, hold.as_ref(), |event| {
            self.enqueue(stream, Capture::Allowed, 0, |context| event.record(context.stream))
        });
        self.pacer = Some(pacer);
        admitted
    }

    /// The position of the next message. After graphs, only the GPU knows it, so that waits for `stream`.
    pub fn position(&mut self, stream: &dyn Stream, why: &'static str) -> Result<u64> {
        self.enqueue(stream, Capture::Refused(why), 0, |_| Ok(()))?;
        if self.is_in_graph {
            self.synchronize()?;
            self.cursor = self.device.read_state()?.cursor;
        }
        Ok(self.cursor)
    }

    /// The same for a caller that must not wait.
    #[inline]
    pub fn known_position(&self) -> Result<u64> {
        self.device.check()?;
        match self.is_in_graph {
            true => Err(Error::invalid("this end has been captured in a graph, so only the GPU knows where it stands")),
            false => Ok(self.cursor),
        }
    }

    pub fn prepare_for_kernels(&mut self, gpu: Gpu) -> Result<()> {
        if gpu != self.device.gpu {
            return Err(Error::invalid(format!("this end runs on {:?}, so its kernels must too", self.device.gpu)));
        }
        self.known_position().and_then(|_| self.synchronize())
    }

    /// For the user's kernels, which write no previews, never park and hold no stream. Its work has run.
    pub fn into_device(self) -> DeviceEnd {
        let mut device = self.device;
        device.config.flags &= !PREVIEWS;
        device.holding = None;
        device.keep(());
        device.core().page().previews_from.store(0, Relaxed);
        device.core().page().parks.store(0, Relaxed);
        device.declare(Driver::Kernel);
        device
    }

    /// Waits for the eager work. Every wait in it has a deadline.
    pub fn synchronize(&self) -> Result<()> {
        self.device.core().refuse_forked()?;
        self.order.synchronize(self.device.holding.as_deref())?;
        self.device.check()
    }
}
