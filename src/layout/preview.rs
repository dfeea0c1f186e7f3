//! A copy of a message's header and first bytes in host memory, so that a consumer's CPU can look at a
//! message on a GPU ring without a copy from the GPU. One for each slot follows the host page.

use bytemuck::{Pod, Zeroable};

use super::Label;

/// Holds the manifest of a container with some twenty values.
pub(crate) const PREVIEW_BYTES: usize = 352;
/// A ring with more slots has no previews, which would pin over 32 MiB.
pub(crate) const MOST_PREVIEWS: u64 = 1 << 16;

/// The producer's, under the same credit as its slot.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Preview {
    /// One more than the position at which the message starts. Stored last.
    pub stamp: u64,
    pub label: Label,
    pub start: [u8; PREVIEW_BYTES],
}

const _: () = assert!(size_of::<Preview>() == 512);
