//! A channel whose slots the GPU reads and writes itself, while the CPU reads only headers.
//!
//! Nothing that is queued here can wait: a receive follows a `peek` that saw the whole message, and
//! a send has a slot that is known to be free. That is what lets all clients share one stream.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaSlice, CudaStream};
use warpring::{Channel, StreamConsumer, StreamOptions, StreamProducer, Wait};

use crate::common::{Device, Outcome, TIMEOUT};
use crate::cuda::Cuda;
use crate::link::{Link, poll_ring};
use crate::protocol::{Frame, MESSAGE_FLOATS};

/// This program's timing set it: a one-token request takes 6 µs less than with the default of 16.
const BLOCKS: u32 = 1;

pub struct StreamRing {
    outbound: StreamProducer,
    inbound: StreamConsumer,
    stream: Arc<CudaStream>,
    /// May lag the peer. That only makes the ring look fuller than it is.
    free_slots: usize,
}

impl StreamRing {
    pub fn new(device: &Device, channel: Channel) -> Outcome<Self> {
        // With nothing to wait for, parking would only add its doorbell's cost.
        let options = StreamOptions::new().wait(Wait::Spin).blocks(BLOCKS);
        let (outbound, inbound) = channel.split();
        // The peer chose this ring, and `free_slots` counts one slot for each message.
        if outbound.info().slot_bytes() < 4 * MESSAGE_FLOATS {
            return Err(format!("the slots of {} are too small for a message", outbound.info()).into());
        }
        Ok(Self {
            free_slots: outbound.info().slots(),
            outbound: outbound.for_streams_with(&device.gpu, options)?,
            inbound: inbound.for_streams_with(&device.gpu, options)?,
            stream: device.stream.clone(),
        })
    }

    fn wait_for_free_slot(&mut self) -> Outcome {
        if self.free_slots == 0 {
            self.outbound.flush(TIMEOUT)?;
            self.free_slots = self.outbound.info().slots();
        }
        Ok(())
    }
}

impl Link<Cuda> for StreamRing {
    fn next(&mut self, timeout: Duration) -> Outcome<Option<Frame>> {
        // Now, while the peer is busy, rather than between the next matmul and its reply.
        self.wait_for_free_slot()?;
        poll_ring(timeout, |timeout| self.inbound.peek(&self.stream, timeout))
    }

    fn take(&mut self, frame: Frame, to: &mut CudaSlice<f32>, start: usize) -> Outcome {
        Ok(match frame.range_from(start) {
            range if range.is_empty() => self.inbound.recv_with(&self.stream, &frame.to_header()?, &mut []),
            range => self.inbound.recv_into(&self.stream, &mut to.slice_mut(range)),
        }?)
    }

    fn settle(&mut self) -> Outcome {
        Ok(self.inbound.synchronize()?)
    }

    fn send(&mut self, frame: Frame, from: &CudaSlice<f32>, start: usize) -> Outcome {
        self.wait_for_free_slot()?;
        self.free_slots -= 1;
        let header = frame.to_header()?;
        Ok(match frame.range_from(start) {
            range if range.is_empty() => self.outbound.send_with(&self.stream, &header, &[]),
            range => self.outbound.send_with(&self.stream, &header, &[&from.slice(range)]),
        }?)
    }

    fn hang_up(&mut self) -> Outcome {
        Ok(self.outbound.synchronize()?)
    }
}
