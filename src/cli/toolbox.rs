//! One GPU with a stream, and the command's own kernels.

use std::sync::Arc;

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{
    CudaContext, CudaFunction, CudaGraph, CudaSlice, CudaStream, DevicePtr, LaunchConfig, PushKernelArg,
};
use cudarc::nvrtc::Ptx;

use super::Outcome;
use crate::cuda::image::TOOLS;
use crate::{Gpu, RawBuffer, RawStream, RingConfig};

const KERNELS: [&str; 8] =
    ["fill", "check", "ping_word", "echo_word", "ping_bytes", "echo_bytes", "send_one", "recv_one"];

pub struct Toolbox {
    pub gpu: Gpu,
    pub stream: Arc<CudaStream>,
    kernels: Vec<CudaFunction>,
    wrong: CudaSlice<u64>,
}

impl Toolbox {
    /// Loads every kernel now, since a later load would stall behind a pending wait.
    pub fn new(ordinal: usize) -> Outcome<Self> {
        let gpu = Gpu::new(ordinal)?;
        gpu.kernels()?;
        let context = CudaContext::new(ordinal)?;
        let (module, _) = TOOLS.load(gpu, |code| -> Outcome<_> { Ok(context.load_module(Ptx::from_binary(code))?) })?;
        let kernels = KERNELS.iter().map(|name| module.load_function(name)).collect::<Result<_, _>>()?;
        let stream = context.new_stream()?;
        Ok(Self { gpu, wrong: stream.alloc_zeros(1)?, stream, kernels })
    }

    /// Never empty, so that it has an address.
    pub fn alloc(&self, bytes: usize) -> Outcome<CudaSlice<u8>> {
        Ok(self.stream.alloc_zeros(bytes.max(1))?)
    }

    pub fn address<T>(&self, buffer: &CudaSlice<T>) -> u64 {
        buffer.device_ptr(&self.stream).0
    }

    /// The toolbox must outlive the ends that use the result, and its graphs must run on its stream.
    pub unsafe fn raw_stream(&self) -> RawStream {
        // SAFETY: the caller's promise.
        unsafe { RawStream::new(self.stream.cu_stream().cast()) }
    }

    /// `buffer` must outlive the work that uses the result.
    pub unsafe fn raw(&self, buffer: &CudaSlice<u8>, bytes: usize) -> RawBuffer {
        assert!(bytes <= buffer.len());
        // SAFETY: the caller's promise.
        unsafe { RawBuffer::new(self.address(buffer), bytes) }
    }

    /// The kernel's parameters must be `rings` and then `words`, and the addresses among them valid.
    pub unsafe fn launch(&self, name: &str, grid: (u32, u32), rings: &[RingConfig], words: &[u64]) -> Outcome {
        let index = KERNELS.iter().position(|kernel| *kernel == name).expect("one of the toolbox's kernels");
        let mut launch = self.stream.launch_builder(&self.kernels[index]);
        rings.iter().for_each(|ring| _ = launch.arg(ring));
        words.iter().for_each(|word| _ = launch.arg(word));
        // SAFETY: the caller's promise.
        unsafe {
            launch.launch(LaunchConfig { grid_dim: (grid.0, 1, 1), block_dim: (grid.1, 1, 1), shared_mem_bytes: 0 })
        }?;
        Ok(())
    }

    /// Enqueues a fill with the pattern. The range must be writable and aligned to 8 bytes.
    pub unsafe fn fill(&self, address: u64, bytes: usize, seed: u64) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe { self.launch("fill", grid_for(bytes), &[], &[address, bytes as u64, seed]) }
    }

    /// Enqueues a comparison with the pattern, for `verdict`. The range must be readable and aligned.
    pub unsafe fn check(&self, address: u64, bytes: usize, seed: u64) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe { self.launch("check", grid_for(bytes), &[], &[address, bytes as u64, seed, self.wrong_address()]) }
    }

    pub fn wrong_address(&self) -> u64 {
        self.address(&self.wrong)
    }

    /// Waits for the stream, and fails if any check so far found a difference.
    pub fn verdict(&self) -> Outcome {
        self.stream.synchronize()?;
        match self.stream.clone_dtoh(&self.wrong)?[0] {
            0 => Ok(()),
            wrong => Err(format!("{wrong} words arrived with the wrong contents").into()),
        }
    }

    pub fn capture(&self, work: impl FnOnce() -> Outcome) -> Outcome<CudaGraph> {
        self.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let outcome = work();
        let graph = self.stream.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
        outcome?;
        Ok(graph?.ok_or("nothing was captured")?)
    }
}

fn grid_for(bytes: usize) -> (u32, u32) {
    (bytes.div_ceil(8192).clamp(1, 1024) as u32, 256)
}
