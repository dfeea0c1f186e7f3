//! The engine on a GPU: one stream for every client, and cuBLAS.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{self, CudaBlas, Gemm, GemmConfig};
use cudarc::driver::{CudaSlice, PinnedHostSlice};
use warpring::Channel;

use crate::common::{Device, Outcome};
use crate::engine::Engine;
use crate::link::Link;
use crate::protocol::Dims;
use crate::stream_ring::StreamRing;

#[derive(Clone)]
pub struct Cuda {
    pub device: Arc<Device>,
    /// Made by the first multiplication, so never in a client.
    blas: Arc<Mutex<Option<CudaBlas>>>,
}

impl Cuda {
    /// The error says why the program must use the CPU instead.
    pub fn find() -> Outcome<Self> {
        let device = Device::find()?;
        // SAFETY: loading the library runs only its own initialisers.
        if !unsafe { cublas::sys::is_culib_present() } {
            return Err("libcublas.so was not found; it comes with the CUDA toolkit".into());
        }
        // SAFETY: every buffer is made, used and freed on the one stream, which orders all of that.
        unsafe { device.stream.context().disable_event_tracking() };
        Ok(Self { device: Arc::new(device), blas: Arc::default() })
    }
}

pub struct Pinned {
    floats: *mut [f32],
    _owner: PinnedHostSlice<f32>,
}

impl AsMut<[f32]> for Pinned {
    fn as_mut(&mut self) -> &mut [f32] {
        // SAFETY: `_owner` keeps the memory, and `staging` filled it. Asking cudarc each time costs a driver call.
        unsafe { &mut *self.floats }
    }
}

impl Engine for Cuda {
    type Buffer = CudaSlice<f32>;
    type Staging = Pinned;

    fn buffer(&self, floats: usize) -> Outcome<Self::Buffer> {
        Ok(self.device.stream.alloc_zeros(floats)?)
    }

    fn staging(&self, floats: usize) -> Outcome<Pinned> {
        // Without flags, since cudarc's default is write-combined memory, which a socket reads very slowly.
        // SAFETY: it is filled below, before anything reads it.
        let mut owner = unsafe { self.device.stream.context().alloc_pinned_with_flags::<f32>(floats, 0) }?;
        let start = owner.as_mut_ptr()?;
        // SAFETY: that many floats were allocated.
        unsafe { start.write_bytes(0, floats) };
        Ok(Pinned { floats: std::ptr::slice_from_raw_parts_mut(start, floats), _owner: owner })
    }

    fn upload(&self, from: &[f32], to: &mut Self::Buffer, start: usize) -> Outcome {
        if !from.is_empty() {
            self.device.stream.memcpy_htod(from, &mut to.slice_mut(start..start + from.len()))?;
        }
        Ok(())
    }

    fn download(&self, from: &Self::Buffer, range: Range<usize>, to: &mut [f32]) -> Outcome {
        if !range.is_empty() {
            self.device.stream.memcpy_dtoh(&from.slice(range), to)?;
        }
        self.wait()
    }

    fn on_host(_: &Self::Buffer) -> Option<&[f32]> {
        None
    }

    fn multiply(&self, dims: Dims, a: &Self::Buffer, b: &Self::Buffer, product: &mut Self::Buffer) -> Outcome {
        let Dims { m, k, n } = dims;
        assert!(a.len() >= m * k && b.len() >= k * n && product.len() >= m * n);
        let (m, k, n) = (i32::try_from(m)?, i32::try_from(k)?, i32::try_from(n)?);
        // cuBLAS is column-major, so it sees each matrix transposed and computes Bᵀ × Aᵀ.
        let (transa, transb) = (CUBLAS_OP_N, CUBLAS_OP_N);
        let config = GemmConfig { transa, transb, m: n, n: m, k, alpha: 1.0, lda: n, ldb: k, beta: 0.0, ldc: n };
        self.device.stream.context().bind_to_thread()?;
        let blas = &mut *self.blas.lock().unwrap();
        let blas = match blas {
            Some(blas) => blas,
            None => blas.insert(CudaBlas::new(self.device.stream.clone())?),
        };
        // SAFETY: the assertion above proved that each matrix lies inside its buffer.
        Ok(unsafe { blas.gemm(config, b, a, product) }?)
    }

    fn wait(&self) -> Outcome {
        Ok(self.device.stream.synchronize()?)
    }

    fn attach(&self, channel: Channel) -> Outcome<Box<dyn Link<Self>>> {
        Ok(Box::new(StreamRing::new(&self.device, channel)?))
    }
}
