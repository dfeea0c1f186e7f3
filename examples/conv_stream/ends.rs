//! The two ends of the frames' ring on a GPU.
//!
//! Under MPS the kernels do the waiting. Time-sliced, a kernel that waits would keep its whole slice from the peer,
//! so the ends are stream ends, which park.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use warpring::{Consumer, KernelConsumer, KernelProducer, Producer, StreamConsumer, StreamProducer};

use crate::common::{Device, Outcome};
use crate::errand::{Errand, Errands};
use crate::shape::Batch;

#[expect(clippy::large_enum_variant, reason = "there is one")]
pub enum Sender {
    Kernels(KernelProducer, Errands),
    Streams(StreamProducer, Arc<CudaStream>),
}

impl Sender {
    pub fn new(device: &Device, tx: Producer) -> Outcome<Self> {
        if !device.gpu.is_under_mps() {
            return Ok(Self::Streams(tx.for_streams(&device.gpu)?, device.stream.clone()));
        }
        let tx = tx.for_kernels(&device.gpu)?;
        Errands::of_producer(device, &tx).map(|errands| Self::Kernels(tx, errands))
    }

    /// The work that `enqueue` puts on the device's stream may write a batch at the address, and must do the errand.
    pub fn send(
        &mut self,
        batch: Batch,
        pass: &Range<u64>,
        message: u64,
        enqueue: impl FnOnce(u64, Errand) -> Outcome,
    ) -> Outcome {
        match self {
            Self::Kernels(_, errands) => errands.with_slot(batch, pass, message, enqueue),
            Self::Streams(tx, stream) => {
                let slot = tx.reserve(stream, batch.header()?.with_tag(message))?;
                enqueue(slot.address(), Errand::NONE)?;
                Ok(slot.publish()?)
            }
        }
    }

    /// The first failure of the work that has run.
    pub fn check(&self) -> warpring::Result<()> {
        match self {
            Self::Kernels(tx, _) => tx.check(),
            Self::Streams(tx, _) => tx.check(),
        }
    }
}

#[allow(clippy::large_enum_variant, reason = "a program has one")]
pub enum Receiver {
    Kernels(KernelConsumer, Errands),
    Streams(StreamConsumer, Arc<CudaStream>),
}

impl Receiver {
    pub fn new(device: &Device, rx: Consumer) -> Outcome<Self> {
        if !device.gpu.is_under_mps() {
            return Ok(Self::Streams(rx.for_streams(&device.gpu)?, device.stream.clone()));
        }
        let rx = rx.for_kernels(&device.gpu)?;
        Errands::of_consumer(device, &rx).map(|errands| Self::Kernels(rx, errands))
    }

    /// The work that `enqueue` puts on the device's stream may read a batch at the address, and must do the errand.
    pub fn receive(
        &mut self,
        batch: Batch,
        pass: &Range<u64>,
        message: u64,
        enqueue: impl FnOnce(u64, Errand) -> Outcome,
    ) -> Outcome {
        match self {
            Self::Kernels(_, errands) => errands.with_slot(batch, pass, message, enqueue),
            Self::Streams(rx, stream) => {
                let slot = rx.borrow(stream, batch.header()?.with_tag(message))?;
                enqueue(slot.address(), Errand::NONE)?;
                Ok(slot.release()?)
            }
        }
    }

    /// The first failure of the work that has run.
    pub fn check(&self) -> warpring::Result<()> {
        match self {
            Self::Kernels(rx, _) => rx.check(),
            Self::Streams(rx, _) => rx.check(),
        }
    }
}
