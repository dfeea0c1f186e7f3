//! The kernels of `cuda/kernels/stream.cu` and `group.cu`. A load stalls behind a pending wait, so all are loaded before
//! the first.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys;

use super::image::{self, Image};
use super::{Gpu, StreamHandle, call, tally, unmapping};
use crate::Result;

/// `blocks` blocks of `teams` rows of `threads` threads.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub blocks: u32,
    pub teams: u32,
    pub threads: u32,
}

impl Grid {
    pub const ONE_THREAD: Self = Self { blocks: 1, teams: 1, threads: 1 };
}

#[derive(Clone, Copy)]
pub(crate) struct Kernel(sys::CUfunction);

// SAFETY: a function may be launched from any thread, and its module is never unloaded.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

pub(crate) struct Kernels {
    /// Whether a launch may overlap the end of the kernel before it.
    pub can_overlap: bool,
    pub(super) unmapping_waits: bool,
    pub group: GroupKernels,
    /// The address of `warpring_failures`.
    pub failures: u64,
    pub send_lean: Kernel,
    pub recv_lean: Kernel,
    pub send: Kernel,
    pub gather: Kernel,
    pub recv: Kernel,
    pub scatter: Kernel,
    pub send_small: Kernel,
    pub recv_small: Kernel,
    pub reserve: Kernel,
    pub publish: Kernel,
    pub borrow: Kernel,
    pub release: Kernel,
    pub leave: Kernel,
    pub relay: Kernel,
    pub copy: Kernel,
    pub copy_boxes: Kernel,
    pub batch: Kernel,
    nothing: Kernel,
}

/// An array has a kernel for up to two, four and eight ranks.
pub(crate) struct GroupKernels {
    pub can_overlap: bool,
    pub low_latency: [Kernel; 3],
    pub low_latency_with_norm: [Kernel; 3],
    pub low_latency_general: Kernel,
    pub low_latency_listed: Kernel,
    pub pipelined_listed: Kernel,
    pub pipelined_copy: Kernel,
    pub pipelined_sum: Kernel,
    pub pipelined_pair: Kernel,
    pub pipelined_pair_general: Kernel,
    pub pipelined_general: Kernel,
    pub direct_low_latency: Kernel,
    pub direct_vote: Kernel,
    pub direct_sum: Kernel,
    pub direct_general: Kernel,
    pub direct_copy: Kernel,
    pub copied_round: Kernel,
    pub verdict: Kernel,
    pub norm: Kernel,
    pub experts: ExpertKernels,
}

/// An array has a dispatch's and a combine's.
pub(crate) struct ExpertKernels {
    pub read_picks: Kernel,
    pub sort_tiles: Kernel,
    pub join_tiles: Kernel,
    /// For up to two, four and eight ranks.
    pub in_a_round: [[Kernel; 3]; 2],
    pub in_a_round_general: [Kernel; 2],
    /// For aligned rows, and for any.
    pub in_pieces: [[Kernel; 2]; 2],
}

/// It is never unloaded.
struct Module {
    handle: sys::CUmodule,
    can_overlap: bool,
}

impl Module {
    /// Into the current context.
    fn load(gpu: Gpu, image: &Image) -> Result<Self> {
        let load = |code: Vec<u8>| {
            let mut handle = null_mut();
            // SAFETY: it is a whole ELF file, or text that ends in a NUL.
            unsafe { call!(cuModuleLoadData(&mut handle, code.as_ptr().cast())) }.map(|()| handle)
        };
        image.load(gpu, load).map(|(handle, can_overlap)| Self { handle, can_overlap })
    }

    /// Loads it now, since a lazy load would stall behind a pending wait.
    fn kernel(&self, name: &CStr) -> Result<Kernel> {
        let mut function = null_mut();
        // SAFETY: the module is never unloaded.
        unsafe { call!(cuModuleGetFunction(&mut function, self.handle, name.as_ptr())) }?;
        // SAFETY: the function was just found.
        unsafe { call!(cuFuncLoad(function)) }?;
        Ok(Kernel(function))
    }

    fn address_of(&self, name: &CStr) -> Result<u64> {
        let mut address = 0;
        // SAFETY: the module is never unloaded, and the length may be null.
        unsafe { call!(cuModuleGetGlobal_v2(&mut address, null_mut(), self.handle, name.as_ptr())) }?;
        Ok(address)
    }
}

impl GroupKernels {
    fn load(gpu: Gpu) -> Result<Self> {
        let module = Module::load(gpu, &image::GROUP)?;
        let get = |name| module.kernel(name);
        Ok(Self {
            can_overlap: module.can_overlap,
            low_latency: [
                get(c"warpring_group_low_latency_2")?,
                get(c"warpring_group_low_latency_4")?,
                get(c"warpring_group_low_latency_8")?,
            ],
            low_latency_with_norm: [
                get(c"warpring_group_low_latency_norm_2")?,
                get(c"warpring_group_low_latency_norm_4")?,
                get(c"warpring_group_low_latency_norm_8")?,
            ],
            low_latency_general: get(c"warpring_group_low_latency_general")?,
            low_latency_listed: get(c"warpring_group_low_latency_listed")?,
            pipelined_listed: get(c"warpring_group_pipelined_listed")?,
            pipelined_copy: get(c"warpring_group_pipelined_copy")?,
            pipelined_sum: get(c"warpring_group_pipelined_sum")?,
            pipelined_pair: get(c"warpring_group_pipelined_pair")?,
            pipelined_pair_general: get(c"warpring_group_pipelined_pair_general")?,
            pipelined_general: get(c"warpring_group_pipelined_general")?,
            direct_low_latency: get(c"warpring_group_direct_low_latency")?,
            direct_vote: get(c"warpring_group_direct_vote")?,
            direct_sum: get(c"warpring_group_direct_sum")?,
            direct_general: get(c"warpring_group_direct_general")?,
            direct_copy: get(c"warpring_group_direct_copy")?,
            copied_round: get(c"warpring_group_copied_round")?,
            verdict: get(c"warpring_group_verdict")?,
            norm: get(c"warpring_norm")?,
            experts: ExpertKernels {
                read_picks: get(c"warpring_read_picks")?,
                sort_tiles: get(c"warpring_sort_tiles")?,
                join_tiles: get(c"warpring_join_tiles")?,
                in_a_round: [
                    [
                        get(c"warpring_dispatch_round_2")?,
                        get(c"warpring_dispatch_round_4")?,
                        get(c"warpring_dispatch_round_8")?,
                    ],
                    [
                        get(c"warpring_combine_round_2")?,
                        get(c"warpring_combine_round_4")?,
                        get(c"warpring_combine_round_8")?,
                    ],
                ],
                in_a_round_general: [get(c"warpring_dispatch_round_general")?, get(c"warpring_combine_round_general")?],
                in_pieces: [
                    [get(c"warpring_dispatch_pieces")?, get(c"warpring_dispatch_pieces_general")?],
                    [get(c"warpring_combine_pieces")?, get(c"warpring_combine_pieces_general")?],
                ],
            },
        })
    }
}

impl Kernels {
    /// Their context must be current.
    pub fn launch_nothing(&self, stream: StreamHandle) -> Result<()> {
        // SAFETY: it has no parameters.
        unsafe { self.nothing.launch(stream, Grid::ONE_THREAD, &[null_mut()]) }
    }

    pub(super) fn load(gpu: Gpu) -> Result<Self> {
        let module = Module::load(gpu, &image::STREAM)?;
        let get = |name| module.kernel(name);
        Ok(Self {
            can_overlap: module.can_overlap,
            unmapping_waits: unmapping::waits(gpu)?,
            group: GroupKernels::load(gpu)?,
            failures: module.address_of(c"warpring_failures")?,
            send_lean: get(c"warpring_send_lean")?,
            recv_lean: get(c"warpring_recv_lean")?,
            send: get(c"warpring_send")?,
            gather: get(c"warpring_gather")?,
            recv: get(c"warpring_recv")?,
            scatter: get(c"warpring_scatter")?,
            send_small: get(c"warpring_send_small")?,
            recv_small: get(c"warpring_recv_small")?,
            reserve: get(c"warpring_reserve")?,
            publish: get(c"warpring_publish")?,
            borrow: get(c"warpring_borrow")?,
            release: get(c"warpring_release")?,
            leave: get(c"warpring_leave")?,
            relay: get(c"warpring_relay")?,
            copy: get(c"warpring_copy")?,
            copy_boxes: get(c"warpring_copy_boxes")?,
            nothing: get(c"warpring_nothing")?,
            batch: get(c"warpring_batch")?,
        })
    }
}

#[inline]
pub(crate) fn argument<T>(value: &T) -> *mut c_void {
    std::ptr::from_ref(value).cast_mut().cast()
}

impl Kernel {
    /// How many blocks of that many threads fit an SM. Its context must be current.
    pub fn occupancy(self, threads: u32) -> Result<u32> {
        let mut blocks = 0;
        // SAFETY: `blocks` outlives the call.
        unsafe { call!(cuOccupancyMaxActiveBlocksPerMultiprocessor(&mut blocks, self.0, threads as i32, 0)) }?;
        Ok(blocks as u32)
    }

    /// # Safety
    /// Its context must be current, `arguments` must match its parameters, and every address in them
    /// must stay valid until it has run.
    #[inline]
    pub unsafe fn launch(self, stream: StreamHandle, grid: Grid, arguments: &[*mut c_void]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch_rows(stream, grid, 1, arguments) }
    }

    /// That many of `grid`, which `blockIdx.y` tells apart.
    ///
    /// # Safety
    /// As for `launch`.
    #[inline]
    pub unsafe fn launch_rows(
        self,
        stream: StreamHandle,
        grid: Grid,
        rows: u32,
        arguments: &[*mut c_void],
    ) -> Result<()> {
        tally::count(&tally::LAUNCHES);
        let arguments = arguments.as_ptr().cast_mut();
        // SAFETY: the caller's promise. The driver only reads the arguments.
        unsafe {
            call!(cuLaunchKernel(
                self.0,
                grid.blocks,
                rows,
                1,
                grid.threads,
                grid.teams,
                1,
                0,
                stream.0,
                arguments,
                null_mut()
            ))
        }
    }

    /// As `launch`, but the kernel may start before the one ahead of it on the stream has ended.
    ///
    /// # Safety
    /// As for `launch`. The GPU must allow it, and the kernel must begin with `follow_last_kernel`.
    #[inline]
    pub unsafe fn launch_early(self, stream: StreamHandle, grid: Grid, arguments: &[*mut c_void]) -> Result<()> {
        tally::count(&tally::LAUNCHES);
        // A `CUlaunchAttribute` that sets programmatic stream serialization (6) to 1.
        let mut attribute: [u64; 9] = [6, 1, 0, 0, 0, 0, 0, 0, 0];
        const { assert!(size_of::<sys::CUlaunchAttribute>() == 72) };
        let config = sys::CUlaunchConfig {
            gridDimX: grid.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: grid.threads,
            blockDimY: grid.teams,
            blockDimZ: 1,
            sharedMemBytes: 0,
            hStream: stream.0,
            attrs: attribute.as_mut_ptr().cast(),
            numAttrs: 1,
        };
        // SAFETY: the caller's promise. The driver only reads the arguments.
        unsafe { call!(cuLaunchKernelEx(&config, self.0, arguments.as_ptr().cast_mut(), null_mut())) }
    }
}
