//! Some platforms report peer access and then lose what crosses the link, so a GPU tries the link before it uses it.
//!
//! A GPU region ends with a *mark*, which its owner wrote, and some spare words. Reading the mark shows that a mapping
//! leads to the owner's memory. Reading back a spare word shows that stores get there. The owner takes no part.

use std::sync::Arc;
use std::time::Duration;

use crate::cuda::{Allocation, Grid, OwnStream, Scratch, argument};
use crate::os::fork;
use crate::{Error, Gpu, Result, wait};

const MARK: [u8; 8] = *b"warpring";
const SPARE_WORDS: u64 = 255;
/// Another process may be using the same spare word, so one miss proves nothing.
const TRIES: u32 = 6;
/// The GPU may be busy with other work for some of it.
const DEADLINE: Duration = Duration::from_secs(30);
const HANGS: &str = "reports peer access, but a load over the link did not return within 30 s; PCIe's access control (ACS) or \
                     an IOMMU can cause that, so turn those off, or use host rings";

/// The length of a region whose users have `bytes`.
pub(super) fn with(bytes: usize) -> usize {
    bytes.next_multiple_of(8) + (1 + SPARE_WORDS as usize) * 8
}

fn mark_address(region: u64, bytes: usize) -> u64 {
    region + bytes.next_multiple_of(8) as u64
}

/// Writes the mark, in the order of the GPU's utility stream.
///
/// # Safety
/// `gpu` must have `with(bytes)` mapped at `region`.
pub(super) unsafe fn mark(gpu: Gpu, region: u64, bytes: usize) -> Result<()> {
    // SAFETY: the caller's promise, and the mark is static.
    unsafe { gpu.write(mark_address(region, bytes), &MARK) }
}

/// # Safety
/// As for `mark`, with `region` for the address.
pub(super) unsafe fn stores_arrive(gpu: Gpu, region: &Arc<Allocation>, bytes: usize) -> Result<bool> {
    let (mark, token) = (mark_address(region.address, bytes), fork::process_token());
    let (local, stream) = (Scratch::blank(gpu, 16)?, OwnStream::new(gpu)?);
    let (_entered, relay) = (gpu.enter_aside()?, gpu.kernels()?.relay);
    for secret in (0..TRIES).map(|attempt| token.rotate_right(8 * attempt)) {
        let (spare, mut found) = (mark + 8 * (1 + secret % SPARE_WORDS), [0u64; 2]);
        // Each kernel ends before the next, so no load is served by the store's cache.
        for (to, from, addend) in [(local.address, mark, 0), (spare, mark, secret), (local.address + 8, spare, 0)] {
            let arguments = [argument(&to), argument(&from), argument(&addend)];
            // SAFETY: those are its parameters, and each address is a word that stays mapped until the stream is done.
            unsafe { relay.launch(stream.handle, Grid::ONE_THREAD, &arguments) }?;
        }
        let outcome = wait::poll_until(DEADLINE, || Ok(stream.handle.is_done()?.then_some(())));
        if !matches!(outcome, Ok(Some(()))) {
            // A kernel may still touch them, and a free would wait for it.
            std::mem::forget((local, region.clone()));
            return Err(outcome.err().unwrap_or_else(|| Error::no_gpu(format!("{gpu:?} {HANGS}"))));
        }
        // SAFETY: the scratch memory is two words.
        unsafe { gpu.read(local.address, bytemuck::bytes_of_mut(&mut found)) }?;
        let expected = u64::from_ne_bytes(MARK);
        if found == [expected, expected.wrapping_add(secret)] {
            return Ok(true);
        }
    }
    Ok(false)
}
