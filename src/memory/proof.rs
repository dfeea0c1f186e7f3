//! Some platforms report peer access and then lose what crosses the link, so a GPU tries the link before it uses it.
//!
//! A GPU region ends with a *mark*, which its owner wrote, and some spare words. Reading the mark shows that a mapping
//! leads to the owner's memory. Reading back a spare word shows that stores get there. The owner takes no part.

use crate::cuda::{Grid, Scratch, argument};
use crate::os::fork;
use crate::{Gpu, Result};

const MARK: [u8; 8] = *b"warpring";
const SPARE_WORDS: u64 = 255;
/// Another process may be using the same spare word, so one miss proves nothing.
const TRIES: u32 = 6;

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
/// As for `mark`.
pub(super) unsafe fn stores_arrive(gpu: Gpu, region: u64, bytes: usize) -> Result<bool> {
    let (mark, token) = (mark_address(region, bytes), fork::process_token());
    let local = Scratch::blank(gpu, 16)?;
    let (_entered, relay) = (gpu.enter_aside()?, gpu.kernels()?.relay);
    for secret in (0..TRIES).map(|attempt| token.rotate_right(8 * attempt)) {
        let (spare, mut found) = (mark + 8 * (1 + secret % SPARE_WORDS), [0u64; 2]);
        // Each kernel ends before the next, so no load is served by the store's cache.
        for (to, from, addend) in [(local.address, mark, 0), (spare, mark, secret), (local.address + 8, spare, 0)] {
            let arguments = [argument(&to), argument(&from), argument(&addend)];
            // SAFETY: those are its parameters, each address is a mapped word, and the read below waits for it.
            unsafe { relay.launch(gpu.utility(), Grid::ONE_THREAD, &arguments) }?;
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
