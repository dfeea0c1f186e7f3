//! The prefill process: it starts the decoder, streams rows to it and collects its answers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::{CudaSlice, CudaStream};
use warpring::{Channel, Header, Producer, RingSpec, StreamProducer};

use crate::cache::Cache;
use crate::common::{self, Device, Outcome, TIMEOUT};
use crate::decode::control_name;
use crate::job::Job;

pub struct Prefill {
    rows: Rows,
    control: Channel,
}

enum Rows {
    Host(Box<Producer>),
    Gpu(Box<StreamProducer>, Arc<CudaStream>),
}

/// A cache as messages, in the kind of memory that the ring is in.
pub struct Resident {
    pub job: Job,
    messages: Vec<(Header, Payload)>,
}

enum Payload {
    Host(Vec<u8>),
    Gpu(CudaSlice<u8>),
}

pub struct Answer {
    pub output: Vec<f32>,
    /// From the first send until the last message has been scored.
    pub elapsed: Duration,
}

/// Runs `work` while a decode process serves a ring of that geometry.
pub fn with_decoder(device: Option<&Device>, spec: RingSpec, work: impl FnOnce(&mut Prefill) -> Outcome) -> Outcome {
    let ring = format!("kv-stream-{}", std::process::id());
    let rows = match device {
        None => Rows::Host(Producer::create(&ring, spec)?.into()),
        Some(Device { gpu, stream }) => {
            Rows::Gpu(Producer::create(&ring, spec.gpu(gpu.ordinal()))?.for_streams(gpu)?.into(), stream.clone())
        }
    };
    let decoder = common::this_program()?.args(["--decode", &ring]).spawn()?;
    let talk = || {
        let mut prefill = Prefill { rows, control: Channel::create(&control_name(&ring), RingSpec::new(), TIMEOUT)? };
        work(&mut prefill)
    };
    // Dropping our ends is what tells the decoder to stop.
    let outcome = talk();
    outcome.and(common::wait_for(decoder, "decode process"))
}

impl Prefill {
    pub fn load(&self, cache: &Cache) -> Outcome<Resident> {
        let (mut messages, mut bytes) = (Vec::new(), Vec::new());
        for chunk in cache.job.chunks() {
            cache.write_message(&chunk, &mut bytes);
            let payload = match &self.rows {
                Rows::Host(_) => Payload::Host(bytes.clone()),
                Rows::Gpu(_, stream) => Payload::Gpu(stream.clone_htod(&bytes)?),
            };
            messages.push((chunk.header(), payload));
        }
        Ok(Resident { job: cache.job.clone(), messages })
    }

    pub fn stream(&mut self, cache: &Resident) -> Outcome<Answer> {
        cache.job.send(&mut self.control)?;
        self.control.recv(TIMEOUT)?;
        let started = Instant::now();
        for (header, payload) in (0..cache.job.shape.repeats).flat_map(|_| &cache.messages) {
            match (&mut self.rows, payload) {
                (Rows::Host(ring), Payload::Host(bytes)) => ring.send_with(header, &[bytes], TIMEOUT)?,
                (Rows::Gpu(ring, stream), Payload::Gpu(bytes)) => ring.send_with(stream, header, &[bytes])?,
                _ => unreachable!("`load` follows the ring"),
            }
        }
        if let Rows::Gpu(ring, _) = &mut self.rows {
            ring.synchronize()?;
        }
        self.control.recv(TIMEOUT)?;
        let elapsed = started.elapsed();
        Ok(Answer { output: bytemuck::pod_collect_to_vec(&self.control.recv(TIMEOUT)?), elapsed })
    }
}
