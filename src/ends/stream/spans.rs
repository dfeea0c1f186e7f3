//! The buffers of a message as a gather or a scatter takes them. Pure arithmetic.

use bytemuck::{Pod, Zeroable};

/// These two fill a kernel's 4 KiB of arguments.
pub(super) const LISTED_SPANS: usize = 160;
pub(super) const CARRIED_BYTES: usize = 1024;

/// A buffer: its address and its length. The address is zero for a gap, and up to `CARRIED_BYTES` it is one more
/// than an offset in the bytes that the launch carries.
pub(super) type Span = (u64, usize);

/// A span's address, and the offset in the message just past it.
pub(super) type Entry = [u64; 2];

/// `ManySpans` in cuda/kernels/stream/transfer.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct ManySpans {
    pub begin: u64,
    pub count: u64,
    /// The address of the entries, if they are not in `listed`.
    pub table: u64,
    listed: [Entry; LISTED_SPANS],
    carried: [u8; CARRIED_BYTES],
}

const _: () = assert!(size_of::<ManySpans>() == 3608);

impl ManySpans {
    #[inline]
    pub fn carrying(carried: &[u8]) -> Self {
        let mut spans = Self::zeroed();
        spans.carried[..carried.len()].copy_from_slice(carried);
        spans
    }
}

#[inline]
pub(super) fn entries(spans: impl Iterator<Item = Span>) -> impl Iterator<Item = Entry> {
    spans.filter(|&(_, len)| len > 0).scan(0, |end, (address, len)| {
        *end += len as u64;
        Some([address, *end])
    })
}

/// Groups spans into lists that a launch can take as arguments, each with the offset at which it ends.
pub(super) fn lists(spans: impl Iterator<Item = Span>, carried: &[u8]) -> impl Iterator<Item = (ManySpans, u64)> {
    let (mut entries, mut end) = (entries(spans).peekable(), 0);
    std::iter::from_fn(move || {
        entries.peek()?;
        let mut list = ManySpans { begin: end, ..ManySpans::carrying(carried) };
        for (listed, entry) in list.listed.iter_mut().zip(&mut entries) {
            (*listed, end) = (entry, entry[1]);
            list.count += 1;
        }
        Some((list, end))
    })
}
