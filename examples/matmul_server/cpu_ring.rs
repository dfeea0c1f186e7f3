//! A channel that the CPU drives. The engine copies straight between its buffers and the slots.

use std::time::Duration;

use warpring::Channel;

use crate::common::{Outcome, TIMEOUT};
use crate::engine::Engine;
use crate::link::{Link, poll_ring};
use crate::protocol::Frame;

pub struct CpuRing<E> {
    engine: E,
    channel: Channel,
}

impl<E> CpuRing<E> {
    pub fn new(engine: E, channel: Channel) -> Self {
        Self { engine, channel }
    }
}

impl<E: Engine> Link<E> for CpuRing<E> {
    fn next(&mut self, timeout: Duration) -> Outcome<Option<Frame>> {
        poll_ring(timeout, |timeout| self.channel.consumer().peek(timeout))
    }

    fn take(&mut self, _: Frame, to: &mut E::Buffer, start: usize) -> Outcome {
        let slot = self.channel.consumer().try_borrow()?;
        // The slot is not pinned, so even a GPU's upload has read it by the time it returns.
        self.engine.upload(bytemuck::cast_slice(&slot), to, start)?;
        Ok(slot.release()?)
    }

    fn settle(&mut self) -> Outcome {
        self.engine.wait()
    }

    fn send(&mut self, frame: Frame, from: &E::Buffer, start: usize) -> Outcome {
        let mut slot = self.channel.producer().reserve(frame.to_header()?, TIMEOUT)?;
        self.engine.download(from, frame.range_from(start), bytemuck::cast_slice_mut(&mut slot))?;
        Ok(slot.publish()?)
    }

    fn hang_up(&mut self) -> Outcome {
        Ok(())
    }
}
