//! Where matrices live and are multiplied.

use std::ops::Range;

use warpring::Channel;

use crate::common::Outcome;
use crate::cpu_ring::CpuRing;
use crate::link::Link;
use crate::protocol::Dims;

/// Work may be queued rather than done. It then runs in the order of the calls, from any thread.
pub trait Engine: Clone + Send + Sync + 'static {
    type Buffer: Send + Sync;
    /// The host memory that this engine copies fastest.
    type Staging: AsMut<[f32]>;

    fn buffer(&self, floats: usize) -> Outcome<Self::Buffer>;
    fn staging(&self, floats: usize) -> Outcome<Self::Staging>;

    /// If `from` is staging, leave it alone until the next `wait` or `download`.
    fn upload(&self, from: &[f32], to: &mut Self::Buffer, start: usize) -> Outcome;
    fn download(&self, from: &Self::Buffer, range: Range<usize>, to: &mut [f32]) -> Outcome;
    /// The buffer itself, if the CPU can read it.
    fn on_host(buffer: &Self::Buffer) -> Option<&[f32]>;

    fn multiply(&self, dims: Dims, a: &Self::Buffer, b: &Self::Buffer, product: &mut Self::Buffer) -> Outcome;
    fn wait(&self) -> Outcome;

    /// The most direct way between a channel and this engine's buffers.
    fn attach(&self, channel: Channel) -> Outcome<Box<dyn Link<Self>>>;

    fn buffer_from(&self, values: &[f32]) -> Outcome<Self::Buffer> {
        let mut buffer = self.buffer(values.len())?;
        self.upload(values, &mut buffer, 0)?;
        self.wait().map(|()| buffer)
    }
}

#[derive(Clone)]
pub struct Cpu;

impl Engine for Cpu {
    type Buffer = Vec<f32>;
    type Staging = Vec<f32>;

    fn buffer(&self, floats: usize) -> Outcome<Vec<f32>> {
        // A client chose the size, so running out must not abort the server.
        bytemuck::allocation::try_zeroed_vec(floats).map_err(|()| format!("no memory for {floats} floats").into())
    }

    fn staging(&self, floats: usize) -> Outcome<Vec<f32>> {
        self.buffer(floats)
    }

    fn upload(&self, from: &[f32], to: &mut Vec<f32>, start: usize) -> Outcome {
        to[start..][..from.len()].copy_from_slice(from);
        Ok(())
    }

    fn download(&self, from: &Vec<f32>, range: Range<usize>, to: &mut [f32]) -> Outcome {
        to.copy_from_slice(&from[range]);
        Ok(())
    }

    fn on_host(buffer: &Vec<f32>) -> Option<&[f32]> {
        Some(buffer)
    }

    fn multiply(&self, Dims { m, k, n }: Dims, a: &Vec<f32>, b: &Vec<f32>, product: &mut Vec<f32>) -> Outcome {
        let (a, b, product) = (a[..m * k].as_ptr(), b[..k * n].as_ptr(), product[..m * n].as_mut_ptr());
        // SAFETY: the slicing above proved that each row-major matrix lies inside its buffer.
        unsafe { matrixmultiply::sgemm(m, k, n, 1.0, a, k as isize, 1, b, n as isize, 1, 0.0, product, n as isize, 1) };
        Ok(())
    }

    fn wait(&self) -> Outcome {
        Ok(())
    }

    fn attach(&self, channel: Channel) -> Outcome<Box<dyn Link<Self>>> {
        Ok(Box::new(CpuRing::new(Self, channel)?))
    }
}
