//! What a copy into or out of slots works through. A message's runs come one at a time, so those of a
//! receive may overlap, as tied weights do.

/// A stretch of a message: bytes to copy, or a gap to step over.
pub(crate) enum Run<B> {
    Bytes(B),
    Gap(usize),
}

impl<B: AsRef<[u8]>> Run<B> {
    #[inline]
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.as_ref().len(),
            Self::Gap(len) => *len,
        }
    }
}
