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
use crate::protocol::Frame;

pub struct StreamRing {
    outbound: StreamProducer,
    inbound: StreamConsumer,
    stream: Arc<CudaStream>,
}

impl StreamRing {
    pub fn new(device: &Device, channel: Channel) -> Outcome<Self> {
        // With nothing to wait for, parking would only add its doorbell's cost.
        let options = StreamOptions::new().wait(Wait::Spin);
        let (outbound, inbound) = channel.split();
        Ok(Self {
            outbound: outbound.for_streams_with(&device.gpu, options)?,
            inbound: inbound.for_streams_with(&device.gpu, options)?,
            stream: device.stream.clone(),
        })
    }
}

impl Link<Cuda> for StreamRing {
    fn next(&mut self, timeout: Duration) -> Outcome<Option<Frame>> {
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
        let header = frame.to_header()?;
        self.outbound.wait_for_room(&self.stream, header.len(), TIMEOUT)?;
        Ok(match frame.range_from(start) {
            range if range.is_empty() => self.outbound.send_with(&self.stream, &header, &[]),
            range => self.outbound.send_with(&self.stream, &header, &[&from.slice(range)]),
        }?)
    }

    fn hang_up(&mut self) -> Outcome {
        Ok(self.outbound.synchronize()?)
    }
}
