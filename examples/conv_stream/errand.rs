//! A ring's end whose waits ride along in the kernels that use its slots.
//!
//! Enqueued apart, a wait and a release would each leave the GPU idle for microseconds. So while a kernel works on
//! one message, a spare block of it hands on the message before and waits for the one after.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::{CudaFunction, CudaModule, CudaStream, DeviceRepr, LaunchConfig, PushKernelArg};
use warpring::{KernelConsumer, KernelProducer, RingConfig};

use crate::common::{Device, Outcome};
use crate::shape::Batch;

const NO_POSITION: u64 = u64::MAX;
const TWO_WARPS: LaunchConfig = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (64, 1, 1), shared_mem_bytes: 0 };

/// Compiles a source whose kernels take an [`Errand`].
pub fn compile(device: &Device, source: &str, defines: &[String]) -> Outcome<Arc<CudaModule>> {
    let defines: Vec<_> = defines.iter().map(String::as_str).collect();
    device.compile(&[include_str!("errand.cu"), source].concat(), &defines)
}

/// As in errand.cu. A message takes one slot, so its number is its position.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Errand {
    ring: MaybeUninit<RingConfig>,
    finished: u64,
    next: u64,
    message_bytes: u64,
}

// SAFETY: it is plain data, laid out as the kernels expect.
unsafe impl DeviceRepr for Errand {}

impl Errand {
    pub const NONE: Self =
        Self { ring: MaybeUninit::zeroed(), finished: NO_POSITION, next: NO_POSITION, message_bytes: 0 };
}

/// Hands out the errands of one end, which must outlive them.
pub struct Errands {
    ring: RingConfig,
    slots: Vec<u64>,
    stream: Arc<CudaStream>,
    alone: CudaFunction,
}

impl Errands {
    pub fn of_producer(device: &Device, tx: &KernelProducer) -> Outcome<Self> {
        let slots = (0..tx.info().slots() as u64).map(|slot| tx.slot_address(slot)).collect();
        Self::new(device, tx.config(), slots, "publish_and_wait")
    }

    pub fn of_consumer(device: &Device, rx: &KernelConsumer) -> Outcome<Self> {
        let slots = (0..rx.info().slots() as u64).map(|slot| rx.slot_address(slot)).collect();
        Self::new(device, rx.config(), slots, "release_and_wait")
    }

    fn new(device: &Device, ring: RingConfig, slots: Vec<u64>, steps: &str) -> Outcome<Self> {
        let (module, stream) = (compile(device, "", &[format!("-DALONE={steps}")])?, device.stream.clone());
        Ok(Self { ring, slots, alone: module.load_function("errand_alone")?, stream })
    }

    /// Gives `enqueue` the slot of `message`, and an errand for one of its kernels. A pass's first wait and last
    /// hand-over have no kernel to ride in, and run alone.
    pub fn with_slot(
        &self,
        batch: Batch,
        pass: &Range<u64>,
        message: u64,
        enqueue: impl FnOnce(u64, Errand) -> Outcome,
    ) -> Outcome {
        let (ring, message_bytes) = (MaybeUninit::new(self.ring), batch.bytes() as u64);
        let in_pass = |position| if pass.contains(&position) { position } else { NO_POSITION };
        let around = |message: u64| Errand {
            ring,
            finished: in_pass(message.wrapping_sub(1)),
            next: in_pass(message.wrapping_add(1)),
            message_bytes,
        };
        if message == pass.start {
            self.run_alone(around(message.wrapping_sub(1)))?;
        }
        enqueue(self.slots[message as usize % self.slots.len()], around(message))?;
        if message + 1 == pass.end {
            self.run_alone(around(pass.end))?;
        }
        Ok(())
    }

    fn run_alone(&self, errand: Errand) -> Outcome {
        // SAFETY: that is the kernel's parameter.
        unsafe { self.stream.launch_builder(&self.alone).arg(&errand).launch(TWO_WARPS) }?;
        Ok(())
    }
}
