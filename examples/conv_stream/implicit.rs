//! The convolution as one kernel that reads frames where they lie.

use std::sync::Arc;

use cudarc::driver::sys::{CUdevice_attribute, CUfunction_attribute};
use cudarc::driver::{CudaFunction, CudaSlice, CudaStream, LaunchConfig, PushKernelArg};
use half::f16;

use crate::common::{Device, Outcome};
use crate::errand::{self, Errand};
use crate::shape::{Batch, Shape};
use crate::tiling::Tiling;

pub struct Implicit {
    pub name: String,
    stream: Arc<CudaStream>,
    kernel: CudaFunction,
    launch: LaunchConfig,
    weights: CudaSlice<f16>,
}

impl Implicit {
    /// The kernels worth timing for this batch: at least one.
    pub fn candidates(device: &Device, batch: Batch, weights: &[f16], is_portable: bool) -> Outcome<Vec<Self>> {
        let mut candidates = Vec::new();
        if !is_portable && device.capability()? == 90 {
            let sms =
                device.stream.context().attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
            for tiling in Tiling::all(batch, sms as usize) {
                candidates.push(Self::for_hopper(device, batch.shape, weights, tiling)?);
            }
        }
        if candidates.is_empty() {
            candidates.push(Self::portable(device, batch, weights)?);
        }
        Ok(candidates)
    }

    fn portable(device: &Device, Batch { shape, frames }: Batch, weights: &[f16]) -> Outcome<Self> {
        let kernel = errand::compile(device, include_str!("mma.cu"), &shape.defines())?.load_function("convolve")?;
        let grid_dim = (shape.channels as u32 / 32, shape.pixels() as u32 / 256, 1 + frames as u32);
        let launch = LaunchConfig { grid_dim, block_dim: (128, 1, 1), shared_mem_bytes: 0 };
        let (stream, weights) = (device.stream.clone(), device.stream.clone_htod(weights)?);
        Ok(Self { name: "mma.sync".into(), stream, kernel, launch, weights })
    }

    /// Lowers the split until all the clusters fit at once, which depends on how this GPU groups its SMs.
    fn for_hopper(device: &Device, shape: Shape, weights: &[f16], mut tiling: Tiling) -> Outcome<Self> {
        let stream = device.stream.clone();
        loop {
            let (defines, launch) = ([shape.defines(), tiling.defines()].concat(), tiling.launch());
            let kernel = errand::compile(device, include_str!("wgmma.cu"), &defines)?.load_function("convolve")?;
            let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            kernel.set_attribute(limit, launch.shared_mem_bytes as i32)?;
            kernel.set_attribute(CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)?;
            if tiling.split == 1 || kernel.occupancy_max_active_clusters(launch, &stream)? as usize >= tiling.clusters()
            {
                let name = format!("wgmma, {} wide, split {}", tiling.channels, tiling.split);
                let weights = stream.clone_htod(&tiling.pack(shape, weights))?;
                return Ok(Self { name, stream, kernel, launch, weights });
            }
            tiling.split -= 1;
        }
    }

    /// # Safety
    ///
    /// `input` must be aligned to 16 bytes. It and `output` must hold a batch until the stream has done the work.
    pub unsafe fn convolve(&self, input: u64, output: &mut CudaSlice<f16>, errand: Errand) -> Outcome {
        let mut launch = self.stream.launch_builder(&self.kernel);
        // SAFETY: those are both kernels' parameters, and the caller vouches for their sizes.
        unsafe { launch.arg(&input).arg(&self.weights).arg(output).arg(&errand).launch(self.launch) }?;
        Ok(())
    }
}
