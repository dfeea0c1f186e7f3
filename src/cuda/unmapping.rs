//! Whether `cuMemUnmap` waits for the GPU's other work. Its documents allow that, and drivers differ.

use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use super::{Allocation, Gpu, OwnStream};
use crate::Result;

/// Far longer than an unmapping takes that does not wait.
const PATIENCE: Duration = Duration::from_millis(100);

/// Keeps a stream busy until its sender has gone.
struct Obstacle(Receiver<()>);

impl Drop for Obstacle {
    fn drop(&mut self) {
        _ = self.0.recv_timeout(PATIENCE);
    }
}

/// Tries it. None of the library's waits may be pending on `gpu`.
pub(super) fn waits(gpu: Gpu) -> Result<bool> {
    if !gpu.has_vmm() {
        return Ok(false);
    }
    let (_entered, stream) = (gpu.enter_aside()?, OwnStream::new(gpu)?);
    let (memory, (_sender, receiver)) = (Allocation::create_private(gpu, 1)?, channel());
    stream.handle.drop_in_order(Obstacle(receiver))?;
    drop(memory);
    stream.handle.is_done()
}
