//! The path to beat: copy out of the slot, im2col, then cuBLAS.

use std::sync::Arc;

use cudarc::cublas::sys::cublasOperation_t;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::{CudaFunction, CudaSlice, CudaStream, DevicePtrMut, LaunchConfig, PushKernelArg, result};
use half::f16;

use crate::common::{Device, Outcome};
use crate::errand::{self, Errand};
use crate::shape::{Batch, TAPS};

const THREADS: u32 = 256;

pub struct Explicit {
    stream: Arc<CudaStream>,
    batch: Batch,
    im2col: CudaFunction,
    blas: CudaBlas,
    weights: CudaSlice<f16>,
    copy: CudaSlice<f16>,
    columns: CudaSlice<f16>,
    /// Fewer keep the columns in L2, and more make a better GEMM.
    pub frames_at_once: usize,
}

impl Explicit {
    pub fn new(device: &Device, batch: Batch, weights: &[f16]) -> Outcome<Self> {
        let stream = device.stream.clone();
        Ok(Self {
            batch,
            im2col: errand::compile(device, include_str!("im2col.cu"), &batch.shape.defines())?
                .load_function("im2col")?,
            blas: CudaBlas::new(stream.clone())?,
            weights: stream.clone_htod(weights)?,
            copy: stream.alloc_zeros(batch.values())?,
            columns: stream.alloc_zeros(TAPS * batch.values())?,
            frames_at_once: batch.frames,
            stream,
        })
    }

    /// # Safety
    ///
    /// `input` must hold a batch until the stream has done the work.
    pub unsafe fn convolve(&mut self, input: u64, output: &mut CudaSlice<f16>, errand: Errand) -> Outcome {
        let copy = self.copy.device_ptr_mut(&self.stream).0;
        // SAFETY: `copy` holds a batch, and the caller vouches for `input`.
        unsafe { result::memcpy_dtod_async(copy, input, self.batch.bytes(), self.stream.cu_stream()) }?;

        let (shape, step) = (self.batch.shape, self.frames_at_once * self.batch.shape.values());
        for start in (0..self.batch.values()).step_by(step) {
            let part = start..self.batch.values().min(start + step);
            let (input, mut output) = (self.copy.slice(part.clone()), output.slice_mut(part));
            let grid_dim = (1 + input.len() as u32 / 8 / THREADS, 1, 1);
            let errand = if start == 0 { errand } else { Errand::NONE };
            let launch = LaunchConfig { grid_dim, block_dim: (THREADS, 1, 1), shared_mem_bytes: 0 };
            let mut im2col = self.stream.launch_builder(&self.im2col);
            // SAFETY: those are the kernel's parameters. A frame fills whole blocks, and `columns` has room for all.
            unsafe { im2col.arg(&input).arg(&mut self.columns).arg(&errand).launch(launch) }?;

            let (channels, depth) = (shape.channels as i32, shape.depth() as i32);
            // cudarc has fp16 products accumulate in f32.
            let product = GemmConfig {
                transa: cublasOperation_t::CUBLAS_OP_T,
                transb: cublasOperation_t::CUBLAS_OP_N,
                m: channels,
                n: (input.len() / shape.channels) as i32,
                k: depth,
                alpha: f16::ONE,
                lda: depth,
                ldb: depth,
                beta: f16::ZERO,
                ldc: channels,
            };
            // SAFETY: the three buffers were sized from the same shape and frames.
            unsafe { self.blas.gemm(product, &self.weights, &self.columns, &mut output) }?;
        }
        Ok(())
    }
}
