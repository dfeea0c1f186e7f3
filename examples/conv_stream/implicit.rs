//! The convolution as one kernel that reads frames where they lie.

use std::sync::Arc;

use cudarc::driver::sys::{CUdevice_attribute, CUfunction_attribute};
use cudarc::driver::{CudaFunction, CudaSlice, CudaStream, LaunchConfig, PushKernelArg};
use half::f16;

use crate::common::{Device, Outcome};
use crate::errand::{self, Errand};
use crate::shape::{Batch, Shape, TAPS};

// As in wgmma.cu.
const THREADS: u32 = 256;
const TILE_SIDE: usize = 16;
const CHUNK_CHANNELS: usize = 16;
const TILE_CHANNEL_CHOICES: [usize; 2] = [160, 64];

/// A fourth would leave no shared memory for the producer's block.
const STAGES: usize = 3;
const SM_SHARED_BYTES: u32 = 228 << 10;
const LARGEST_CLUSTER: usize = 8;

pub struct Implicit {
    pub name: String,
    stream: Arc<CudaStream>,
    kernel: CudaFunction,
    launch: LaunchConfig,
    weights: CudaSlice<f16>,
}

impl Implicit {
    pub fn new(device: &Device, batch: Batch, weights: &[f16], is_portable: bool) -> Outcome<Self> {
        match TILE_CHANNEL_CHOICES.into_iter().find(|&tile| batch.shape.channels.is_multiple_of(tile)) {
            Some(tile) if !is_portable && device.capability()? == 90 => Self::for_hopper(device, batch, weights, tile),
            _ => Self::portable(device, batch, weights),
        }
    }

    fn portable(device: &Device, Batch { shape, frames }: Batch, weights: &[f16]) -> Outcome<Self> {
        let kernel = errand::compile(device, include_str!("mma.cu"), &shape.defines())?.load_function("convolve")?;
        let grid_dim = (shape.channels as u32 / 32, shape.pixels() as u32 / 256, 1 + frames as u32);
        let launch = LaunchConfig { grid_dim, block_dim: (128, 1, 1), shared_mem_bytes: 0 };
        let (stream, weights) = (device.stream.clone(), device.stream.clone_htod(weights)?);
        Ok(Self { name: "mma.sync".into(), stream, kernel, launch, weights })
    }

    /// Where there are fewer tiles than SMs, a cluster of blocks splits each tile's input channels. It takes the
    /// largest split whose clusters all run at once.
    fn for_hopper(device: &Device, batch: Batch, weights: &[f16], tile_channels: usize) -> Outcome<Self> {
        let (shape, stream) = (batch.shape, device.stream.clone());
        let tiles = batch.values() / (TILE_SIDE.pow(2) * tile_channels);
        let sms = stream.context().attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        let stage_bytes = (TAPS * tile_channels + (TILE_SIDE + 2).pow(2)) * CHUNK_CHANNELS * 2;
        let shared_mem_bytes = (STAGES * (stage_bytes + size_of::<u64>())) as u32;

        // Blocks that wait for an SM would hold up the producer's grid, so launch only as many as fit at once, with
        // the errand's. Of those, take the fewest that finish as soon.
        let room = sms * (SM_SHARED_BYTES / shared_mem_bytes) as usize - 1;
        let workers = tiles.div_ceil(tiles.div_ceil(room));

        let mut split = (sms / (tiles + 1)).clamp(1, LARGEST_CLUSTER.min(shape.channels / CHUNK_CHANNELS));
        loop {
            let tuning = [
                ("TILES", tiles),
                ("WORKERS", workers),
                ("TILE_CHANNELS", tile_channels),
                ("STAGES", STAGES),
                ("SPLIT", split),
            ];
            let mut defines = shape.defines();
            defines.extend(tuning.map(|(name, value)| format!("-D{name}={value}")));
            let kernel = errand::compile(device, include_str!("wgmma.cu"), &defines)?.load_function("convolve")?;
            let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            kernel.set_attribute(limit, shared_mem_bytes as i32)?;
            kernel.set_attribute(CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)?;
            let grid_dim = (((workers + 1) * split) as u32, 1, 1);
            let launch = LaunchConfig { grid_dim, block_dim: (THREADS, 1, 1), shared_mem_bytes };
            if split == 1 || kernel.occupancy_max_active_clusters(launch, &stream)? as usize > tiles {
                let name = if split == 1 { "wgmma".into() } else { format!("wgmma, split {split}") };
                let weights = stream.clone_htod(&pack(shape, weights, tile_channels))?;
                return Ok(Self { name, stream, kernel, launch, weights });
            }
            split -= 1;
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

/// Lays the weights out as the stages hold them: `[tile][chunk][tap][half of the chunk][column][8 input channels]`.
fn pack(shape: Shape, weights: &[f16], tile_channels: usize) -> Vec<f16> {
    // Of each 32 columns a thread holds four pairs, 8 apart. This order makes them 8 adjacent channels.
    let channel_in = |column: usize| column / 32 * 32 + column % 8 / 2 * 8 + column % 32 / 8 * 2 + column % 2;
    let mut packed = Vec::with_capacity(weights.len());
    for tile in weights.chunks(tile_channels * shape.depth()) {
        for chunk in (0..shape.channels).step_by(CHUNK_CHANNELS) {
            for term in (0..TAPS).flat_map(|tap| [0, 8].map(|half| tap * shape.channels + chunk + half)) {
                for column in 0..tile_channels {
                    packed.extend_from_slice(&tile[channel_in(column) * shape.depth() + term..][..8]);
                }
            }
        }
    }
    packed
}
