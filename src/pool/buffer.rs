use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::fence;

use super::{Block, loans};
use crate::{Error, Result};

/// Bytes in a [`MemoryPool`](crate::MemoryPool). They are reused only once it has gone and no loan has them.
///
/// One on a GPU is reused only after the work that was queued there when it was dropped. Dropping it may wait for that,
/// as `cudaFree` does.
pub struct PoolBuffer {
    block: Arc<Block>,
    len: usize,
}

impl PoolBuffer {
    pub(super) fn new(block: Arc<Block>, len: usize) -> Self {
        Self { block, len }
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where it starts, in the pool's kind of memory. On a GPU, make a [`RawBuffer`](crate::RawBuffer) of this.
    pub fn address(&self) -> u64 {
        // This borrow shows that no mutable slice is left.
        self.block.may_be_written.store(false, Relaxed);
        self.block.address
    }

    /// Its bytes, if the pool is on the host. This is the slice to share.
    pub fn as_slice(&self) -> Result<&[u8]> {
        // SAFETY: the block has that many bytes, which this process writes only through `as_mut_slice`.
        self.check_is_on_host().map(|()| unsafe { std::slice::from_raw_parts(self.address() as *const u8, self.len) })
    }

    /// The same for writing. It fails while a loan of them is open. Sharing this slice sends a copy, since its holder
    /// could go on writing.
    pub fn as_mut_slice(&mut self) -> Result<&mut [u8]> {
        self.check_is_on_host()?;
        if Arc::strong_count(&self.block) > 1 {
            loans::settle(usize::MAX);
        }
        if Arc::strong_count(&self.block) > 1 {
            return Err(Error::invalid("the buffer is on loan; wait for the loan before you write it"));
        }
        // The last loan may have ended on another thread.
        fence(Acquire);
        self.block.may_be_written.store(true, Relaxed);
        // SAFETY: the block has that many bytes, and no receiver has them.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.block.address as *mut u8, self.len) })
    }

    fn check_is_on_host(&self) -> Result<()> {
        match self.block.slab().gpu {
            _ if self.block.is_inherited() => Err(Error::Forked),
            Some(gpu) => Err(Error::invalid(format!("the buffer is on {gpu:?}, where the CPU cannot reach it"))),
            None => Ok(()),
        }
    }
}

impl fmt::Debug for PoolBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PoolBuffer of {} bytes at {:#x}", self.len, self.address())
    }
}
