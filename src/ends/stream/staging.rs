//! GPU memory through which bytes of the host reach an end's kernels. The end's calls run in order, so each
//! may use all of it.

use crate::cuda::{Scratch, StreamHandle, call};
use crate::os::fork::ParentOnly;
use crate::{Gpu, Result};

/// The driver takes a copy this small from pageable memory without waiting for the stream.
pub(super) const QUICK_COPY_BYTES: usize = 32 << 10;
/// More than this is given back once calls need less than half of it.
const KEPT_BYTES: usize = 16 << 20;

#[derive(Default)]
pub(super) struct Staging(Option<(ParentOnly<Scratch>, usize)>);

impl Staging {
    /// The address of `bytes`. Memory that this replaces is freed only once the end is idle.
    pub fn reserve(&mut self, gpu: Gpu, bytes: usize) -> Result<u64> {
        match &self.0 {
            Some((scratch, held)) if bytes <= *held && *held / 2 <= bytes.max(KEPT_BYTES) => Ok(scratch.address),
            _ => {
                let held = if bytes < KEPT_BYTES { bytes.next_power_of_two().max(QUICK_COPY_BYTES) } else { bytes };
                Ok(self.0.insert((ParentOnly::new(Scratch::blank(gpu, held)?), held)).0.address)
            }
        }
    }
}

/// Copies to the GPU in `stream`'s order.
///
/// # Safety
/// `to` must be valid for `from.len()` bytes. If `from` is pinned, it must stay as it is until the copy has run.
pub(super) unsafe fn upload(stream: StreamHandle, to: u64, from: &[u8]) -> Result<()> {
    // SAFETY: the caller's promise. The driver takes pageable memory before it returns.
    unsafe { call!(cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), stream.0)) }
}
