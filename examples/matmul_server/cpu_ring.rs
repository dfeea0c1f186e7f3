//! A channel that the CPU drives. An engine on a GPU goes through pinned staging, which its copy engines
//! reach with no kernel, and so with no context switch.

use std::time::Duration;

use warpring::Channel;

use crate::common::{Outcome, TIMEOUT};
use crate::engine::Engine;
use crate::link::{Link, poll_ring};
use crate::protocol::{Frame, MESSAGE_FLOATS};

pub struct CpuRing<E: Engine> {
    engine: E,
    channel: Channel,
    /// Inbound and outbound.
    staging: Option<[E::Staging; 2]>,
}

impl<E: Engine> CpuRing<E> {
    pub fn new(engine: E, channel: Channel) -> Outcome<Self> {
        let is_on_gpu = E::on_host(&engine.buffer(1)?).is_none();
        let staging =
            if is_on_gpu { Some([engine.staging(MESSAGE_FLOATS)?, engine.staging(MESSAGE_FLOATS)?]) } else { None };
        Ok(Self { engine, channel, staging })
    }
}

impl<E: Engine> Link<E> for CpuRing<E> {
    fn next(&mut self, timeout: Duration) -> Outcome<Option<Frame>> {
        poll_ring(timeout, |timeout| self.channel.consumer().peek(timeout))
    }

    fn take(&mut self, _: Frame, to: &mut E::Buffer, start: usize) -> Outcome {
        let slot = self.channel.consumer().try_borrow()?;
        let mut floats: &[f32] = bytemuck::cast_slice(&slot);
        if let Some([staging, _]) = &mut self.staging {
            let staged = staging.as_mut().get_mut(..floats.len()).ok_or("the message is too long")?;
            staged.copy_from_slice(floats);
            floats = staged;
        }
        self.engine.upload(floats, to, start)?;
        Ok(slot.release()?)
    }

    fn settle(&mut self) -> Outcome {
        self.engine.wait()
    }

    fn send(&mut self, frame: Frame, from: &E::Buffer, start: usize) -> Outcome {
        let mut slot = self.channel.producer().reserve(frame.to_header()?, TIMEOUT)?;
        let (range, floats) = (frame.range_from(start), bytemuck::cast_slice_mut(&mut slot));
        if let Some([_, staging]) = &mut self.staging {
            let staged = &mut staging.as_mut()[..floats.len()];
            self.engine.download(from, range, staged)?;
            floats.copy_from_slice(staged);
        } else {
            self.engine.download(from, range, floats)?;
        }
        Ok(slot.publish()?)
    }

    fn hang_up(&mut self) -> Outcome {
        Ok(())
    }
}
