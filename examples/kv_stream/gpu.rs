//! Scores rows where they lie in a GPU ring: `borrow`, one kernel, `release`.

use std::sync::Arc;

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
use cudarc::driver::{CudaFunction, CudaModule, CudaSlice, CudaStream, DeviceRepr, LaunchConfig, PushKernelArg};
use warpring::StreamConsumer;

use crate::common::Outcome;
use crate::decode::Scorer;
use crate::job::{Chunk, Job};
use crate::softmax::Partial;
use crate::tables::Tables;

pub const SOURCE: &str =
    concat!(include_str!("tile.cu"), include_str!("keys.cu"), include_str!("values.cu"), include_str!("kernels.cu"));

/// As in `tile.cu`. A block takes this many tokens at a time.
const THREADS: usize = 256;
/// About as many as are resident at once: more would only load the tables more often.
const BLOCKS_PER_SM: usize = 4;

/// As in `kernels.cu`.
#[repr(C)]
struct Message {
    slot: u64,
    key_stride: u32,
    values_at: u32,
    value_stride: u32,
    first_token: u32,
    visible: u32,
    all_tokens: u32,
    heads_per_kv_head: u32,
    softmax_scale: f32,
}

// SAFETY: it is `repr(C)` plain data.
unsafe impl DeviceRepr for Message {}

pub struct GpuScorer<'a> {
    rows: &'a mut StreamConsumer,
    stream: &'a Arc<CudaStream>,
    kernel: Kernel<'a>,
}

struct Kernel<'a> {
    job: &'a Job,
    function: CudaFunction,
    blocks_per_head: usize,
    tables: CudaSlice<f32>,
    levels: CudaSlice<f32>,
    /// The scores, or one `Partial` for each block.
    output: CudaSlice<f32>,
}

impl<'a> GpuScorer<'a> {
    pub fn new(
        rows: &'a mut StreamConsumer,
        stream: &'a Arc<CudaStream>,
        module: &Arc<CudaModule>,
        job: &'a Job,
    ) -> Outcome<Self> {
        let (shape, tables) = (job.shape, Tables::new(job));
        let sms = stream.context().attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        let blocks_per_head =
            (BLOCKS_PER_SM * sms).div_ceil(shape.heads).min(shape.tokens_per_message.div_ceil(THREADS));
        let keys = job.keys.layout_name();
        let (name, floats_per_head) = match job.attention {
            None => (format!("score_{keys}"), shape.tokens),
            Some(attention) => (
                format!("attend_{keys}_{}", attention.values.layout_name()),
                blocks_per_head * size_of::<Partial>() / size_of::<f32>(),
            ),
        };
        let mut kernel = Kernel {
            job,
            function: module.load_function(&name)?,
            blocks_per_head,
            tables: stream.clone_htod(&tables.per_head)?,
            // The driver cannot allocate nothing.
            levels: stream.clone_htod(if tables.levels.is_empty() { &[0.0][..] } else { &tables.levels })?,
            output: stream.clone_htod(&vec![f32::NAN; shape.heads * floats_per_head])?,
        };
        // A kernel's first launch would stall behind a pending wait, so it happens now, on no rows.
        kernel.launch(stream, 0, &Chunk::default())?;
        stream.synchronize()?;
        Ok(Self { rows, stream, kernel })
    }
}

impl Kernel<'_> {
    fn launch(&mut self, stream: &CudaStream, slot: u64, chunk: &Chunk) -> Outcome {
        let shape = self.job.shape;
        let message = Message {
            slot,
            key_stride: chunk.key_stride.try_into()?,
            values_at: chunk.values_at.try_into()?,
            value_stride: chunk.value_stride.try_into()?,
            first_token: chunk.first_token.try_into()?,
            visible: chunk.visible.try_into()?,
            all_tokens: shape.tokens.try_into()?,
            heads_per_kv_head: shape.heads_per_kv_head().try_into()?,
            softmax_scale: self.job.attention.map_or(0.0, |attention| attention.softmax_scale),
        };
        let grid_dim = (self.blocks_per_head.try_into()?, shape.heads.try_into()?, 1);
        let config = LaunchConfig { grid_dim, block_dim: (THREADS as u32, 1, 1), shared_mem_bytes: 0 };
        let mut launch = stream.launch_builder(&self.function);
        launch.arg(&message).arg(&self.tables).arg(&self.levels).arg(&mut self.output);
        // SAFETY: those are every kernel's parameters. The buffers were sized for this job and grid, and
        // `slot` is a borrowed slot of at least `chunk.bytes`, or the chunk has no rows.
        unsafe { launch.launch(config) }?;
        Ok(())
    }
}

impl Scorer for GpuScorer<'_> {
    fn take(&mut self, chunk: &Chunk) -> Outcome {
        let slot = self.rows.borrow(self.stream, chunk.header())?;
        if chunk.visible > 0 {
            self.kernel.launch(self.stream, slot.address(), chunk)?;
        }
        Ok(slot.release()?)
    }

    fn synchronize(&mut self) -> Outcome {
        Ok(self.rows.synchronize()?)
    }

    fn output(self) -> Outcome<Vec<f32>> {
        let output = self.stream.clone_dtoh(&self.kernel.output)?;
        let Some(attention) = self.kernel.job.attention else { return Ok(output) };
        let heads = bytemuck::cast_slice::<f32, Partial>(&output).chunks(self.kernel.blocks_per_head);
        Ok(heads
            .flat_map(|blocks| blocks.iter().fold(Partial::EMPTY, Partial::merge).finish(attention.values))
            .collect())
    }
}
