//! What the producer sends. Each value follows from its message's number and its place, so that either process can
//! work out any frame and no two frames are alike.

use std::sync::Arc;

use cudarc::driver::sys::{CUdevice_attribute, CUfunction_attribute};
use cudarc::driver::{CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use half::f16;

use crate::common::{Device, Outcome};
use crate::errand::{self, Errand};
use crate::shape::Batch;

/// Unused. One block with this much fits beside the convolution, and only a few on an SM that it leaves empty, where
/// they would otherwise all gather.
const SHARED_BYTES: u32 = 40 << 10;

fn seed_of(message: u64) -> u32 {
    fastrand::Rng::with_seed(message).u32(..)
}

/// Two fp16 values of either sign, from 0.5 to 1 in size. The same as `two_values` in frames.cu.
fn two_values(seed: u32, word: u32) -> u32 {
    let spread = word.wrapping_mul(0x9e37_79b1) ^ seed;
    let mixed = (spread ^ (spread >> 15)).wrapping_mul(0x85eb_ca6b);
    ((mixed ^ (mixed >> 13)) & 0x83ff_83ff) | 0x3800_3800
}

/// Fills `values` with those of a message from the even index `first` on.
pub fn paint(message: u64, first: usize, values: &mut [f16]) {
    let seed = seed_of(message);
    for (pair, word) in values.as_chunks_mut().0.iter_mut().zip(first as u32 / 2..) {
        *pair = bytemuck::cast::<u32, [f16; 2]>(two_values(seed, word));
    }
}

/// Writes whole messages on the GPU, with blocks small enough to run beside the convolution's.
pub struct Painter {
    stream: Arc<CudaStream>,
    kernel: CudaFunction,
    launch: LaunchConfig,
}

impl Painter {
    pub fn new(device: &Device) -> Outcome<Self> {
        let kernel = errand::compile(device, include_str!("frames.cu"), &[])?.load_function("paint")?;
        // An SM keeps its split between cache and shared memory while it runs a block, so ask for the convolution's.
        kernel.set_attribute(CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)?;
        let sms = device.stream.context().attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let launch = LaunchConfig {
            grid_dim: (sms.max(2) as u32, 1, 1),
            block_dim: (128, 1, 1),
            shared_mem_bytes: SHARED_BYTES,
        };
        Ok(Self { stream: device.stream.clone(), kernel, launch })
    }

    /// Does the errand and writes nothing.
    pub fn skip(&self, errand: Errand) -> Outcome {
        // SAFETY: no address is used.
        unsafe { self.launch(0, 0, 0, errand) }
    }

    /// # Safety
    ///
    /// `address` must be aligned to 16 bytes and have room for `batch` until the stream has done the work.
    pub unsafe fn paint(&self, message: u64, batch: Batch, address: u64, errand: Errand) -> Outcome {
        // SAFETY: the caller vouches for the address.
        unsafe { self.launch(address, batch.bytes() as u32 / 16, seed_of(message), errand) }
    }

    unsafe fn launch(&self, address: u64, vectors: u32, seed: u32, errand: Errand) -> Outcome {
        let mut launch = self.stream.launch_builder(&self.kernel);
        // SAFETY: those are the kernel's parameters, and the caller vouches for the address.
        unsafe { launch.arg(&address).arg(&vectors).arg(&seed).arg(&errand).launch(self.launch) }?;
        Ok(())
    }
}
