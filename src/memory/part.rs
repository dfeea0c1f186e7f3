/// A run of a message's bytes in the caller's memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Host {
        address: usize,
        len: usize,
    },
    Device {
        address: u64,
        len: usize,
    },
    /// Bytes that a sender leaves unwritten, or that a receiver drops.
    Gap(usize),
}

#[allow(clippy::len_without_is_empty)]
impl Part {
    #[inline]
    pub fn len(&self) -> usize {
        let (Self::Host { len, .. } | Self::Device { len, .. } | Self::Gap(len)) = *self;
        len
    }
}
