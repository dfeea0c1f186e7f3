//! What one call puts on its stream: parks and kernels.

use std::ffi::c_void;
use std::mem::offset_of;

use super::plan::{LEAN_BLOCK_BYTES, Launch, Plan};
use super::spans::{self, LISTED_SPANS, ManySpans, Span};
use super::staging::{QUICK_COPY_BYTES, Staging, upload};
use crate::cuda::{Grid, Kernel, Kernels, MemoryStep, StreamHandle, argument, call};
use crate::layout::{End, EndPage, Geometry, PACKET_BYTES};
use crate::memory::RingMemory;
use crate::stream::{Footprint, Quota};
use crate::{Error, Gpu, Header, Result, RingConfig};

/// The `host-to-gpu` benchmark set it: this many fill PCIe, and more only lengthen its queue.
const HOST_RING_BLOCKS: u32 = 16;

/// What an end launches, and how much of the GPU it may take.
#[derive(Clone, Copy)]
pub(super) struct Launcher {
    pub kernels: &'static Kernels,
    blocks: u32,
    /// For a parked stream, whose peer has no grid running beside it.
    parked_blocks: u32,
    /// The largest grid that may start before the kernel ahead of it has ended.
    early_blocks: u32,
    /// One block moves up to this much. Over PCIe, blocks that share a slot cost more than they save.
    lone_bytes: usize,
}

impl Launcher {
    pub fn new(gpu: Gpu, memory: &RingMemory, blocks: Option<u32>) -> Result<Self> {
        let (kernels, most) = (gpu.kernels()?, gpu.multiprocessors()?);
        let half = most.div_ceil(2);
        let default = |on_gpu: u32| if memory.device.is_some() { on_gpu } else { half.min(HOST_RING_BLOCKS) };
        let (blocks, parked_blocks) = (blocks.unwrap_or(default(half)), blocks.unwrap_or(default(most)));
        if !(1..=most).contains(&blocks) {
            return Err(Error::invalid(format!("`blocks` must be from 1 to {most} on {gpu:?}, not {blocks}")));
        }
        let lone_bytes = if memory.device.is_some() { 0 } else { memory.info.slot_bytes().min(LEAN_BLOCK_BYTES) };
        Ok(Self {
            kernels,
            blocks,
            parked_blocks,
            lone_bytes,
            early_blocks: if kernels.can_overlap { half } else { 0 },
        })
    }
}

/// Its GPU's context is current while it lives.
pub(super) struct LaunchContext<'a> {
    pub launcher: Launcher,
    pub quota: &'a Quota,
    /// Otherwise its stream does the waiting.
    pub kernels_wait: bool,
    pub geometry: &'a Geometry,
    pub stream: StreamHandle,
    pub config: RingConfig,
    pub parked: u32,
    pub gpu: Gpu,
    /// For the entries of a long list of spans. A graph has none, since other calls would overwrite it.
    pub table: Option<&'a mut Staging>,
    /// The CPU has seen the next message arrive, so there is nothing to park for.
    pub has_arrived: bool,
}

fn page_address(config: &RingConfig, field: usize) -> u64 {
    config.page + (RingMemory::page_offset(End(config.end)) + field) as u64
}

impl LaunchContext<'_> {
    /// Tells the peer, after the parks that are queued, that it need not ring any more.
    pub fn go_quiet(&self) -> Result<()> {
        self.store(offset_of!(EndPage, quiet), 1)
    }

    pub fn report(&self, position: u64) -> Result<()> {
        self.store(offset_of!(EndPage, reported), position)
    }

    /// Holds a consumer's stream until its producer has reported `position`.
    pub fn await_report(&self, position: u64) -> Result<()> {
        let park = page_address(&self.config, offset_of!(EndPage, park));
        let reported = page_address(&RingConfig { end: End::PRODUCER.0, ..self.config }, offset_of!(EndPage, reported));
        let steps = [
            MemoryStep::Write(park, position << 32 | u64::from(self.timeout_ms())),
            MemoryStep::Await(reported, position),
            MemoryStep::Write(park, 0),
        ];
        // SAFETY: the page stays pinned until queued work is done.
        unsafe { self.stream.run_steps(steps) }
    }

    fn timeout_ms(&self) -> u32 {
        self.config.timeout_ns.div_ceil(1_000_000).clamp(1, u32::MAX.into()) as u32
    }

    fn store(&self, field: usize, value: u64) -> Result<()> {
        // SAFETY: the page stays pinned until queued work is done.
        unsafe { call!(cuStreamWriteValue64_v2(self.stream.0, page_address(&self.config, field), value, 0)) }
    }

    /// If the end parks, holds the stream until the doorbell shows `slots` or has been rung.
    #[inline]
    pub fn park(&mut self, slots: u64) -> Result<()> {
        if self.parked == 0 || std::mem::take(&mut self.has_arrived) {
            return Ok(());
        }
        let (park, doorbell) = (offset_of!(EndPage, park), offset_of!(EndPage, doorbell));
        let (park, doorbell) = (page_address(&self.config, park), page_address(&self.config, doorbell));
        // SAFETY: the page stays pinned until queued work is done. The low half of `park` comes first.
        unsafe {
            self.stream.run_steps([MemoryStep::WriteHalf(park, self.timeout_ms()), MemoryStep::Await(doorbell, slots)])
        }
    }

    /// Launches a one-thread kernel whose parameters are the config, `middle`, whether the end parks, and for one that
    /// sends, the count of failures.
    ///
    /// # Safety
    /// `middle` must match the kernel, and every address in it must stay valid until the kernel has run.
    #[inline]
    pub unsafe fn launch_thread(&self, kernel: Kernel, middle: &[*mut c_void]) -> Result<()> {
        let mut arguments = [argument(&self.launcher.kernels.failures); 5];
        arguments[0] = argument(&self.config);
        arguments[1..=middle.len()].copy_from_slice(middle);
        arguments[middle.len() + 1] = argument(&self.parked);
        // SAFETY: the caller's promise, and the end keeps what the config points to.
        unsafe { self.launch(kernel, Grid::ONE_THREAD, self.fit(1, true).starts_early, &arguments) }
    }

    /// What a grid of that many blocks may be, beside the others that wait on this GPU.
    #[inline]
    pub fn fit(&self, blocks: u32, overlaps: bool) -> Footprint {
        let starts_early = self.parked == 0 && blocks <= self.launcher.early_blocks;
        let grid = Footprint { blocks, starts_early, overlaps: overlaps && starts_early, is_brief: false };
        if self.kernels_wait { self.quota.fit(grid) } else { grid }
    }

    /// The same for a batch, which waits in its kernel even if this end parks.
    pub fn fit_batch(&self, blocks: u32) -> u32 {
        self.quota.fit(Footprint { blocks, starts_early: false, overlaps: false, is_brief: false }).blocks
    }

    /// The largest grid behind which the next may start. A kernel with another shared memory size needs
    /// an SM to itself, so the two must leave some empty, or the peer's work would never run.
    #[inline]
    fn overlap_blocks(&self) -> u32 {
        if self.parked == 0 { self.launcher.early_blocks / 2 } else { 0 }
    }

    /// # Safety
    /// As for `Kernel::launch`.
    #[inline]
    unsafe fn launch(&self, kernel: Kernel, grid: Grid, is_early: bool, arguments: &[*mut c_void]) -> Result<()> {
        if is_early {
            // SAFETY: the caller's promise, and every stream kernel begins with `follow_last_kernel`.
            unsafe { kernel.launch_early(self.stream, grid, arguments) }
        } else {
            // SAFETY: the caller's promise.
            unsafe { kernel.launch(self.stream, grid, arguments) }
        }
    }

    /// Sends or receives one message. Only a send has `carried` bytes.
    ///
    /// # Safety
    /// `spans` must add up to the header's length, and stay valid until the work has run.
    #[inline]
    pub unsafe fn transfer(
        &mut self,
        header: &Header,
        mut spans: impl ExactSizeIterator<Item = Span>,
        carried: &[u8],
    ) -> Result<()> {
        let kernels = self.launcher.kernels;
        let (small, lean, one, many) = match End(self.config.end) {
            End::PRODUCER => (kernels.send_small, kernels.send_lean, kernels.send, kernels.gather),
            _ => (kernels.recv_small, kernels.recv_lean, kernels.recv, kernels.scatter),
        };
        let geometry = self.geometry;
        let blocks = match self.overlap_blocks() {
            _ if header.len() <= self.launcher.lone_bytes => 1,
            _ if self.parked != 0 => self.launcher.parked_blocks,
            few @ 1.. if header.len() <= few as usize * LEAN_BLOCK_BYTES => few.min(self.launcher.blocks),
            _ => self.launcher.blocks,
        };
        let plan = Plan::new(geometry, header, self.parked != 0, blocks);
        let run = |context: &mut Self, kernel: Kernel, lean_at: Option<u64>, spans: *mut c_void, mut launch: Launch| {
            context.park(if context.config.end == 0 { launch.slots } else { 1 })?;
            let granted = context.fit(launch.grid.blocks, launch.grid.blocks <= context.overlap_blocks());
            (launch.grid.blocks, launch.transfer.overlaps) = (granted.blocks, granted.overlaps.into());
            let kernel = if lean_at.is_some_and(|address| launch.is_lean(geometry, address)) { lean } else { kernel };
            launch.transfer.failures = kernels.failures;
            let arguments = [argument(&context.config), spans, argument(&launch.transfer)];
            // SAFETY: those are the kernel's parameters, and the caller vouches for the spans.
            unsafe { context.launch(kernel, launch.grid, granted.starts_early, &arguments) }
        };
        if (spans.len() > 1 || !carried.is_empty()) && !header.is_empty() {
            let run_list = |context: &mut Self, (list, end): (ManySpans, u64)| {
                plan.launches(list.begin, end).try_for_each(|launch| run(context, many, None, argument(&list), launch))
            };
            let Some(table) = self.table.take().filter(|_| spans.len() > LISTED_SPANS) else {
                return spans::lists(spans, carried).try_for_each(|list| run_list(self, list));
            };
            let list = self.upload_table(table, spans, carried)?;
            return run_list(self, (list, header.len() as u64));
        }
        let (address, _) = spans.next().unwrap_or_default();
        if header.len() > PACKET_BYTES || header.label().form != 0 || address == 0 {
            return plan
                .launches(0, header.len() as u64)
                .try_for_each(|launch| run(self, one, Some(address), argument(&address), launch));
        }
        self.park(1)?;
        // SAFETY: those are the kernel's parameters, and the caller vouches for the span.
        unsafe { self.launch_thread(small, &[argument(&address), argument(&(header.len() as u32))]) }
    }

    #[cold]
    fn upload_table(
        &self,
        table: &mut Staging,
        spans: impl Iterator<Item = Span>,
        carried: &[u8],
    ) -> Result<ManySpans> {
        let entries: Vec<_> = spans::entries(spans).collect();
        let mut list = ManySpans::carrying(carried);
        (list.count, list.table) = (entries.len() as u64, table.reserve(self.gpu, size_of_val(&*entries))?);
        let chunks = bytemuck::cast_slice(&entries).chunks(QUICK_COPY_BYTES);
        for (to, chunk) in (list.table..).step_by(QUICK_COPY_BYTES).zip(chunks) {
            // SAFETY: the table holds every chunk, and a `Vec` is not pinned.
            unsafe { upload(self.stream, to, chunk) }?;
        }
        Ok(list)
    }
}
