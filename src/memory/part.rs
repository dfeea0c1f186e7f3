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

    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self::Host { address: bytes.as_ptr() as usize, len: bytes.len() }
    }

    pub(crate) fn of_mut(bytes: &mut [u8]) -> Self {
        Self::Host { address: bytes.as_mut_ptr() as usize, len: bytes.len() }
    }

    pub(crate) fn address(&self) -> Option<u64> {
        match *self {
            Self::Host { address, .. } => Some(address as u64),
            Self::Device { address, .. } => Some(address),
            Self::Gap(_) => None,
        }
    }

    /// The range must lie inside it.
    pub(crate) fn cut(self, at: usize, len: usize) -> Self {
        match self {
            Self::Host { address, .. } => Self::Host { address: address + at, len },
            Self::Device { address, .. } => Self::Device { address: address + at as u64, len },
            Self::Gap(_) => Self::Gap(len),
        }
    }
}
