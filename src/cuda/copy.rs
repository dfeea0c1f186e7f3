//! Many copies between GPU addresses in few launches. cuda/kernels/stream/copy.cuh has the kernel.

use bytemuck::{Pod, Zeroable};

use super::{Gpu, Grid, StreamHandle, argument};
use crate::Result;

/// What one block copies.
const CHUNK: usize = 32 << 10;
const THREADS: u32 = 512;
/// A kernel's parameters have 4 KiB.
const LISTED: usize = 126;

#[derive(Clone, Copy)]
pub(crate) struct Stretch {
    pub to: u64,
    pub from: u64,
    pub len: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    to: u64,
    from: u64,
    len: u64,
    /// The first block after this entry's.
    end_block: u64,
}

/// # Safety
/// The GPU's context must be current, and every stretch valid on it until the work has run.
pub(crate) unsafe fn copy_stretches(gpu: Gpu, stream: StreamHandle, stretches: &[Stretch]) -> Result<()> {
    for listed in stretches.chunks(LISTED) {
        // The search never stops at an unused entry.
        let (mut entries, mut blocks) = ([Entry { end_block: u64::MAX, ..Entry::zeroed() }; LISTED], 0);
        for (entry, &Stretch { to, from, len }) in entries.iter_mut().zip(listed) {
            blocks += len.div_ceil(CHUNK) as u64;
            *entry = Entry { to, from, len: len as u64, end_block: blocks };
        }
        if blocks > 0 {
            let grid = Grid { blocks: blocks as u32, teams: 1, threads: THREADS };
            // SAFETY: that is its parameter, and the caller vouches for the stretches.
            unsafe { gpu.kernels()?.copy.launch(stream, grid, &[argument(&entries)]) }?;
        }
    }
    Ok(())
}
