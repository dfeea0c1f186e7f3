//! Keeps a captured model from being one long chain of kernels.
//!
//! When two processes replay such chains of a few hundred together, each small kernel takes 1 to 2 µs longer, which is more
//! than a quick collective saves. A fork ends a chain. So now and then a call gets a kernel beside it that does nothing.

use crate::cuda::{Event, OwnStream, StreamHandle};
use crate::{Gpu, Result};

/// Of other libraries' nodes, between two forks. `examples/python/decode.py` set it.
const MOST_NODES: usize = 40;

pub(super) struct ChainBreaker {
    side: OwnStream,
    event: Event,
    capture: u64,
    /// The nodes that the graph would have now, if all since the last fork were this group's.
    accounted: usize,
}

impl ChainBreaker {
    pub fn new(gpu: Gpu) -> Result<Self> {
        Ok(Self { side: OwnStream::new(gpu)?, event: Event::new(gpu)?, capture: 0, accounted: 0 })
    }

    /// `stream` is capturing, and its context is current.
    #[cold]
    pub fn around(&mut self, stream: StreamHandle, launch: impl FnOnce() -> Result<()>) -> Result<()> {
        let before = stream.capture()?;
        if std::mem::replace(&mut self.capture, before.id) != before.id {
            self.accounted = 0;
        }
        let (nodes, side) = (before.count_nodes()?, self.side.handle);
        if nodes < self.accounted + MOST_NODES {
            launch()?;
            self.accounted += before.count_nodes()?.saturating_sub(nodes);
            return Ok(());
        }
        self.event.chain(stream, side)?;
        let launched = launch().and_then(|()| self.side.gpu.kernels()?.launch_nothing(side));
        self.event.chain(side, stream)?;
        self.accounted = before.count_nodes()?;
        launched
    }
}
