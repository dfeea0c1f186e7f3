//! One end's work in order, across streams and graphs, and its choice of spinning or parking.

use std::any::Any;
use std::ffi::c_void;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::sys;

use super::buffers::sealed::Stream;
use super::park::ParkWatch;
use super::plan::{Launch, Plan, Span, span_lists};
use super::{StreamOptions, Wait};
use crate::cuda::topology::{Sharing, sharing};
use crate::cuda::{Event, Grid, Kernel, Kernels, StreamHandle, argument, call};
use crate::ends::device::{DeviceEnd, Handover};
use crate::layout::{Driver, End, EndPage, PACKET_BYTES};
use crate::memory::RingMemory;
use crate::os::lock;
use crate::protocol::peers;
use crate::{Error, Gpu, Header, Result, RingConfig};

/// The `host-to-gpu` benchmark set it: this many fill PCIe, and more only lengthen its queue.
const HOST_RING_BLOCKS: u32 = 16;

struct Used {
    handle: StreamHandle,
    _alive: Option<Arc<dyn Any + Send + Sync>>,
}

pub(super) struct Lane {
    // Dropped before the streams that it may still enqueue on.
    pub end: DeviceEnd,
    pub kernels: &'static Kernels,
    blocks: u32,
    /// The largest grid that may overlap its neighbours on a stream.
    overlap_blocks: u32,
    choice: Sharing,
    /// The choice will not change.
    is_settled: bool,
    has_parked: bool,
    /// A graph may park at any later time, so the peer must go on ringing.
    graph_parks: bool,
    /// Where queued work will leave the cursor. Graph replays move the real one unseen.
    cursor: u64,
    has_graphs: bool,
    eager: Option<Used>,
    captured: Option<StreamHandle>,
    event: Event,
}

/// What one call may do with its stream.
pub(super) struct Queue<'a> {
    pub kernels: &'static Kernels,
    memory: &'a RingMemory,
    stream: StreamHandle,
    config: RingConfig,
    blocks: u32,
    overlap_blocks: u32,
    parked: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Capture {
    Allowed,
    Refused(&'static str),
}

impl Lane {
    pub fn new(handover: Handover, gpu: Gpu, options: StreamOptions) -> Result<Self> {
        let (cursor, owner) = (handover.cursor, &handover.owner);
        // The peer stopped ringing when this end was first used on the CPU.
        let was_used = owner.page().quiet.load(Relaxed) != 0;
        let prepare = || {
            let most = gpu.multiprocessors()?;
            let blocks = options.blocks.unwrap_or(most.div_ceil(2).min(if owner.memory().device.is_some() {
                most
            } else {
                HOST_RING_BLOCKS
            }));
            if !(1..=most).contains(&blocks) {
                return Err(Error::invalid(format!("`blocks` must be from 1 to {most} on {gpu:?}, not {blocks}")));
            }
            if was_used && options.wait == Some(Wait::Park) {
                return Err(Error::invalid("an end that has been used on the CPU cannot park"));
            }
            let kernels = gpu.kernels()?;
            Ok((blocks, if kernels.can_overlap { most.div_ceil(2) } else { 0 }, kernels, Event::new(gpu)?))
        };
        let (blocks, overlap_blocks, kernels, event) = prepare().inspect_err(|_| owner.give_up())?;
        let mut end = DeviceEnd::new(handover, gpu, Driver::Stream)?;
        end.set_timeout(options.timeout);
        let choice = match options.wait {
            Some(wait) => Sharing { time_sliced: wait == Wait::Park, reason: "it was forced" },
            None => Sharing { time_sliced: false, reason: "the end was used on the CPU first" },
        };
        let is_settled = options.wait.is_some() || was_used;
        let (has_parked, graph_parks, has_graphs, eager, captured) = (false, false, false, None, None);
        let mut lane = Self {
            end,
            kernels,
            blocks,
            overlap_blocks,
            choice,
            is_settled,
            has_parked,
            graph_parks,
            cursor,
            has_graphs,
            eager,
            captured,
            event,
        };
        lane.choose();
        let owner = lane.end.owner();
        if lane.may_park() {
            let watch =
                ParkWatch::start(owner.attachment.memory.clone(), owner.end()).inspect_err(|_| owner.give_up())?;
            // Nothing is known yet, and a doorbell may be too high but never too low.
            if owner.end().is_producer() {
                owner.page().doorbell.store(crate::layout::RUNG, Relaxed);
            }
            lane.end.keep(watch);
        } else {
            owner.page().quiet.store(1, Relaxed);
        }
        Ok(lane)
    }

    fn may_park(&self) -> bool {
        self.choice.time_sliced || !self.is_settled
    }

    /// The choice as things stand, and whether it is final.
    fn survey(&self) -> (Sharing, bool) {
        let owner = self.end.owner();
        if self.is_settled || owner.attachment.is_inherited() {
            return (self.choice, true);
        }
        let (memory, own) = (owner.memory(), self.end.gpu.identity());
        // On a broadcast ring, consumers can keep the GPU from one another too.
        let others = peers(memory, End::PRODUCER).chain([End::PRODUCER]).filter(|&other| other != owner.end());
        let (mut choice, mut all_known) = (None::<Sharing>, true);
        for identity in others.map(|other| memory.page(other).identity()) {
            all_known &= identity.is_some();
            choice = choice.filter(|choice| choice.time_sliced).or(Some(sharing(&own, identity.as_ref())));
        }
        let choice = choice.unwrap_or_else(|| sharing(&own, None));
        (choice, (all_known && !memory.info.is_broadcast()) || (own.mps != 0 && !choice.time_sliced))
    }

    fn choose(&mut self) {
        let before = self.choice;
        (self.choice, self.is_settled) = self.survey();
        self.end.owner().page().parks.store(self.choice.time_sliced.into(), Relaxed);
        if self.choice != before {
            let ring = self.end.owner().memory().info.name();
            tracing::debug!(ring, parks = self.choice.time_sliced, "because {}", self.choice.reason);
        }
    }

    pub fn wait_mode(&self) -> (Wait, &'static str) {
        let (choice, _) = self.survey();
        (if choice.time_sliced { Wait::Park } else { Wait::Spin }, choice.reason)
    }

    /// Refuses buffers that the library could not keep alive or reach. Says whether a graph may hold them.
    #[inline]
    pub fn check_buffers(
        &self,
        stream: &dyn Stream,
        contexts: impl Iterator<Item = Option<*mut c_void>>,
    ) -> Result<Capture> {
        let mut capture = Capture::Allowed;
        for context in contexts.flatten() {
            if stream.context().is_none() {
                return Err(Error::invalid("a cudarc buffer needs a cudarc stream, which keeps it alive"));
            }
            self.check_context("buffer", context)?;
            capture = Capture::Refused("a cudarc buffer can be freed while a graph still uses it; use a `RawBuffer`");
        }
        Ok(capture)
    }

    fn check_context(&self, what: &str, context: *mut c_void) -> Result<()> {
        if context == self.end.gpu.context().cast() {
            return Ok(());
        }
        Err(Error::invalid(format!("the {what} is not in the primary context of this end's {:?}", self.end.gpu)))
    }

    /// Runs `work`, which takes `slots`, after all of this end's earlier work.
    #[inline]
    pub fn enqueue(
        &mut self,
        stream: &dyn Stream,
        mut capture: Capture,
        slots: u64,
        work: impl FnOnce(&Queue) -> Result<()>,
    ) -> Result<()> {
        self.end.check()?;
        if let Some(context) = stream.context() {
            self.check_context("stream", context)?;
            capture = Capture::Refused("a graph can outlive this end; use a `RawStream`, whose contract covers that");
        }
        let _entered = self.end.gpu.enter()?;
        let handle = StreamHandle(stream.handle().cast());
        let is_capturing = handle.is_capturing()?;
        if let (true, Capture::Refused(why)) = (is_capturing, capture) {
            return Err(Error::invalid(format!("this call cannot be captured: {why}")));
        }
        self.follow_earlier_work(handle, is_capturing)?;
        if !self.is_settled {
            self.settle(handle, is_capturing)?;
        }
        let parked = self.choice.time_sliced;
        self.has_parked |= parked;
        self.graph_parks |= parked && is_capturing;
        let mut activity = lock(self.end.activity());
        if is_capturing {
            (activity.untracked, self.has_graphs, self.captured) = (true, true, Some(handle));
        } else {
            if activity.stream.replace(handle) != Some(handle) {
                self.eager = Some(Used { handle, _alive: stream.keep_alive() });
            }
            self.captured = None;
        }
        let (owner, config) = (self.end.owner(), self.end.current_config());
        let (kernels, memory, blocks) = (self.kernels, owner.memory(), self.blocks);
        work(&Queue {
            kernels,
            memory,
            stream: handle,
            config,
            blocks,
            overlap_blocks: self.overlap_blocks,
            parked: parked.into(),
        })?;
        if !is_capturing {
            self.cursor += slots;
            owner.attachment.cursor.store(self.cursor, Relaxed);
        }
        Ok(())
    }

    #[inline]
    fn follow_earlier_work(&self, stream: StreamHandle, is_capturing: bool) -> Result<()> {
        // An event cannot cross the edge of a capture; `RawStream` leaves that order to the caller.
        let earlier = if is_capturing { self.captured } else { self.eager.as_ref().map(|used| used.handle) };
        let Some(earlier) = earlier.filter(|&earlier| earlier != stream) else { return Ok(()) };
        match (earlier.is_capturing()?, is_capturing) {
            (true, false) => Err(Error::invalid("this end's last stream is being captured, so no other can follow it")),
            (false, true) => Ok(()),
            _ => self.event.chain(earlier, stream),
        }
    }

    #[cold]
    fn settle(&mut self, stream: StreamHandle, is_capturing: bool) -> Result<()> {
        self.choose();
        if self.may_park() || self.graph_parks {
            return Ok(());
        }
        if !self.has_parked {
            self.end.owner().page().quiet.store(1, Relaxed);
        } else if !is_capturing {
            // In stream order, since the parks ahead of it still need ringing.
            let quiet = page_address(&self.end.config, offset_of!(EndPage, quiet));
            // SAFETY: the page stays pinned until queued work is done.
            unsafe { call!(cuStreamWriteValue64_v2(stream.0, quiet, 1, 0)) }?;
        }
        Ok(())
    }

    /// The position of the next message. After graphs, only the GPU knows it, so that waits for `stream`.
    pub fn position(&mut self, stream: &dyn Stream, why: &'static str) -> Result<u64> {
        let has_graphs = self.has_graphs;
        self.enqueue(
            stream,
            Capture::Refused(why),
            0,
            |queue| if has_graphs { queue.stream.synchronize() } else { Ok(()) },
        )?;
        if has_graphs {
            self.cursor = self.end.read_state()?.cursor;
            self.end.check()?;
        }
        Ok(self.cursor)
    }

    pub fn slot_address(&self, position: u64) -> u64 {
        let config = &self.end.config;
        config.data + position % u64::from(config.capacity) * config.slot_stride
    }

    /// Waits for the eager work. Every wait in it has a deadline.
    pub fn synchronize(&self) -> Result<()> {
        self.end.owner().refuse_forked()?;
        if let Some(used) = &self.eager {
            let _entered = self.end.gpu.enter()?;
            used.handle.synchronize()?;
        }
        self.end.check()
    }
}

fn page_address(config: &RingConfig, field: usize) -> u64 {
    config.page + (RingMemory::page_offset(End(config.end)) + field) as u64
}

impl Queue<'_> {
    /// If the end parks, holds the stream until the doorbell shows `slots` or has been rung.
    #[inline]
    pub fn park(&self, slots: u64) -> Result<()> {
        if self.parked == 0 {
            return Ok(());
        }
        let timeout_ms = self.config.timeout_ns.div_ceil(1_000_000).clamp(1, u32::MAX.into()) as u32;
        let (park, doorbell) = (offset_of!(EndPage, park), offset_of!(EndPage, doorbell));
        // SAFETY: the page stays pinned until queued work is done. The low half comes first.
        unsafe { call!(cuStreamWriteValue32_v2(self.stream.0, page_address(&self.config, park), timeout_ms, 0)) }?;
        let at_least = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
        // SAFETY: as above.
        unsafe { call!(cuStreamWaitValue64_v2(self.stream.0, page_address(&self.config, doorbell), slots, at_least)) }
    }

    /// Launches a one-thread kernel whose parameters are the config, `middle` and whether the end parks.
    ///
    /// # Safety
    /// `middle` must match the kernel, and every address in it must stay valid until the kernel has run.
    #[inline]
    pub unsafe fn launch_thread(&self, kernel: Kernel, middle: &[*mut c_void]) -> Result<()> {
        let mut arguments = [argument(&self.config); 4];
        arguments[1..=middle.len()].copy_from_slice(middle);
        arguments[middle.len() + 1] = argument(&self.parked);
        // SAFETY: the caller's promise, and the end keeps what the config points to.
        unsafe { self.launch(kernel, Grid::ONE_THREAD, &arguments) }
    }

    /// Two grids that overlap must together leave as much room as one of the largest.
    #[inline]
    fn overlaps(&self, blocks: u32) -> bool {
        self.parked == 0 && blocks <= self.overlap_blocks
    }

    /// # Safety
    /// As for `Kernel::launch`.
    #[inline]
    unsafe fn launch(&self, kernel: Kernel, grid: Grid, arguments: &[*mut c_void]) -> Result<()> {
        if self.overlaps(grid.blocks) {
            // SAFETY: the caller's promise, and every stream kernel begins with `follow_last_kernel`.
            unsafe { kernel.launch_early(self.stream, grid, arguments) }
        } else {
            // SAFETY: the caller's promise.
            unsafe { kernel.launch(self.stream, grid, arguments) }
        }
    }

    /// Sends or receives one message. On a consumer, a single span at address 0 drops it.
    ///
    /// # Safety
    /// `spans` must add up to the header's length, and stay valid until the work has run.
    #[inline]
    pub unsafe fn transfer(&self, header: &Header, mut spans: impl ExactSizeIterator<Item = Span>) -> Result<()> {
        let kernels = self.kernels;
        let (small, lean, one, many) = match End(self.config.end) {
            End::PRODUCER => (kernels.send_small, kernels.send_lean, kernels.send, kernels.gather),
            _ => (kernels.recv_small, kernels.recv_lean, kernels.recv, kernels.scatter),
        };
        let geometry = &self.memory.info.geometry;
        let plan = Plan::new(geometry, header, self.parked != 0, self.blocks);
        let run = |kernel: Kernel, spans: *mut c_void, mut launch: Launch| {
            self.park(if self.config.end == 0 { launch.slots } else { 1 })?;
            launch.transfer.overlaps = self.overlaps(launch.grid.blocks).into();
            let arguments = [argument(&self.config), spans, argument(&launch.transfer)];
            // SAFETY: those are the kernel's parameters, and the caller vouches for the spans.
            unsafe { self.launch(kernel, launch.grid, &arguments) }
        };
        if spans.len() > 1 && !header.is_empty() {
            return span_lists(spans).try_for_each(|(list, begin, end)| {
                plan.launches(begin, end).try_for_each(|launch| run(many, argument(&list), launch))
            });
        }
        let (address, _) = spans.next().unwrap_or_default();
        if header.len() > PACKET_BYTES || header.label().form != 0 || address == 0 {
            return plan.launches(0, header.len() as u64).try_for_each(|launch| {
                run(if launch.is_lean(geometry, address) { lean } else { one }, argument(&address), launch)
            });
        }
        self.park(1)?;
        // SAFETY: those are the kernel's parameters, and the caller vouches for the span.
        unsafe { self.launch_thread(small, &[argument(&address), argument(&(header.len() as u32))]) }
    }
}

/// The methods that both stream ends have.
macro_rules! stream_end {
    ($name:ident) => {
        impl $name {
            /// The ring's name, geometry and memory.
            pub fn info(&self) -> &$crate::RingInfo {
                &self.lane.end.owner().memory().info
            }

            /// How the next call will wait, and why. It can change until the peer has been used.
            pub fn wait_mode(&self) -> ($crate::Wait, &'static str) {
                self.lane.wait_mode()
            }

            /// How long one wait on the GPU may last, for calls from now on.
            pub fn set_timeout(&mut self, timeout: std::time::Duration) {
                self.lane.end.set_timeout(timeout);
            }

            /// Waits for everything this end has enqueued, and reports its first failure. For graph
            /// replays, wait for their stream first.
            pub fn synchronize(&mut self) -> $crate::Result<()> {
                self.lane.synchronize()
            }

            /// The first failure so far. It does not wait for the GPU.
            pub fn check(&self) -> $crate::Result<()> {
                self.lane.end.check()
            }

            /// The message, counted from 0, at which this end failed. All before it went through.
            pub fn first_failed_message(&self) -> Option<u64> {
                self.lane.end.first_failed_message()
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, "{} of {}", stringify!($name), self.info())
            }
        }
    };
}
pub(super) use stream_end;
