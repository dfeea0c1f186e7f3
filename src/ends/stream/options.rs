use std::time::Duration;

use crate::ends::device::DEFAULT_TIMEOUT;

/// How a stream waits for its peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wait {
    /// In a kernel. The fastest when the two ends can run at once.
    Spin,
    /// On a doorbell, which gives the GPU away. The fastest when they take turns on one GPU.
    Park,
}

/// Settings for a stream end. The defaults need no tuning.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct StreamOptions {
    pub(super) wait: Option<Wait>,
    pub(super) blocks: Option<u32>,
    pub(super) timeout: Duration,
}

impl StreamOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self { wait: None, blocks: None, timeout: DEFAULT_TIMEOUT }
    }

    /// Forces a way to wait. Otherwise the end parks only while it may share a time-sliced GPU with
    /// its peer.
    pub fn wait(self, wait: Wait) -> Self {
        Self { wait: Some(wait), ..self }
    }

    /// The most thread blocks that one call uses, from 1 to the GPU's number of SMs. The default is
    /// half of those, which leaves room for the peer's grid and for other work; all of them when the
    /// end parks; and 16 on a host ring. A spinning end uses fewer while other waits share its GPU.
    pub fn blocks(self, blocks: u32) -> Self {
        Self { blocks: Some(blocks), ..self }
    }

    /// How long one wait on the GPU may last. The default is 60 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }
}

impl Default for StreamOptions {
    fn default() -> Self {
        Self::new()
    }
}
