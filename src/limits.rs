//! The limits on rings, messages and groups. `docs/rings.md` lists them.

use crate::{Error, Result};

pub(crate) struct Limit {
    pub what: &'static str,
    pub most: u64,
}

/// A packet's 24-bit stamp must tell one lap from the next.
pub(crate) const SLOTS: Limit = Limit { what: "the number of slots", most: 1 << 20 };
/// Kernels index a slot with 32 bits.
pub(crate) const SLOT_BYTES: Limit = Limit { what: "the slot size in bytes", most: 1 << 30 };
pub(crate) const RING_BYTES: Limit = Limit { what: "the ring size in bytes", most: 1 << 38 };
pub(crate) const POOL_BUFFER_BYTES: Limit = Limit { what: "the size of a pool's buffer in bytes", most: 1 << 42 };
pub(crate) const MESSAGE_BYTES: Limit = Limit { what: "the message length in bytes", most: 1 << 47 };
pub(crate) const DIMS: Limit = Limit { what: "the number of dimensions", most: 16 };
/// Leaves room for the lock file's name within a file system's 255 bytes.
pub(crate) const NAME_BYTES: Limit = Limit { what: "the name's length in bytes", most: 200 };
/// One bit each in the word of seats.
pub(crate) const CONSUMERS: Limit = Limit { what: "the number of consumers", most: 64 };
pub(crate) const RANKS: Limit = Limit { what: "the number of ranks", most: 8 };
pub(crate) const CLIENTS: Limit = Limit { what: "the number of clients of one listener", most: 4096 };
pub(crate) const HANDSHAKE_BYTES: Limit = Limit { what: "the size of a handshake message in bytes", most: 1024 };

impl Limit {
    #[inline]
    pub fn check(&self, found: u64) -> Result<()> {
        if found > self.most { Err(Error::Limit { what: self.what, found, limit: self.most }) } else { Ok(()) }
    }
}
