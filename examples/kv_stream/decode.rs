//! The decode process: it takes jobs from the control channel and scores their rows in the ring.

use std::time::Duration;

use warpring::{Channel, Consumer, Error, RingSpec};

use crate::common::{Device, Outcome, TIMEOUT};
use crate::cpu::CpuScorer;
use crate::gpu::{self, GpuScorer};
use crate::job::{Chunk, Job};

/// One job in progress.
pub trait Scorer {
    /// Scores the next message in its slot, and frees the slot. It may only enqueue that.
    fn take(&mut self, chunk: &Chunk) -> Outcome;
    fn synchronize(&mut self) -> Outcome;
    fn output(self) -> Outcome<Vec<f32>>;
}

pub fn control_name(ring: &str) -> String {
    format!("{ring}-control")
}

pub fn serve(ring: &str) -> Outcome {
    // First, so that the prefill process hears at once of any failure after it.
    let mut control = Channel::open(&control_name(ring), RingSpec::new(), TIMEOUT)?;
    let mut rows = Consumer::open(ring, TIMEOUT)?;
    if rows.info().gpu_uuid().is_none() {
        while let Some(job) = next_job(&mut control)? {
            work(&mut control, &job, CpuScorer::new(&mut rows, &job))?;
        }
    } else {
        let device = Device::find()?;
        let module = device.compile(gpu::SOURCE, &[])?;
        let mut rows = rows.for_streams(&device.gpu)?;
        while let Some(job) = next_job(&mut control)? {
            work(&mut control, &job, GpuScorer::new(&mut rows, &device.stream, &module, &job)?)?;
        }
    }
    Ok(())
}

fn next_job(control: &mut Channel) -> Outcome<Option<Job>> {
    // A reference may take any time to compute, and the other side's death ends this wait anyway.
    match control.recv(Duration::MAX) {
        Err(Error::Closed { .. }) => Ok(None),
        message => Job::from_message(&message?).map(Some),
    }
}

/// The two empty messages start and stop the prefill process's clock.
fn work(control: &mut Channel, job: &Job, mut scorer: impl Scorer) -> Outcome {
    control.send(&[], TIMEOUT)?;
    for _ in 0..job.shape.repeats {
        job.chunks().try_for_each(|chunk| scorer.take(&chunk))?;
    }
    scorer.synchronize()?;
    control.send(&[], TIMEOUT)?;
    Ok(control.send(bytemuck::cast_slice(&scorer.output()?), TIMEOUT)?)
}
