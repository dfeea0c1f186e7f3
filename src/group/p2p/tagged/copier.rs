//! Copies that the CPU waits for, between host and GPU memory.

use crate::cuda::{OwnStream, StreamHandle, call};
use crate::{Error, Gpu, Result, wait};

#[derive(Clone, Copy)]
pub(super) struct Location {
    pub address: u64,
    /// `None` in host memory.
    pub gpu: Option<Gpu>,
}

impl Location {
    pub fn of(bytes: &[u8]) -> Self {
        Self { address: bytes.as_ptr() as u64, gpu: None }
    }

    pub fn of_mut(bytes: &mut [u8]) -> Self {
        Self { address: bytes.as_mut_ptr() as u64, gpu: None }
    }

    pub fn plus(self, bytes: usize) -> Self {
        Self { address: self.address + bytes as u64, ..self }
    }
}

/// It has a stream of its own on each GPU that it has used, so its copies queue behind nothing.
#[derive(Default)]
pub(super) struct Copier {
    streams: Vec<OwnStream>,
}

impl Copier {
    /// Returns once the copy is done. `runner` is the GPU that makes it, or `None` between two host buffers.
    ///
    /// # Safety
    /// `from` must be readable and `to` writable for `len` bytes, apart from each other and with nothing racing.
    pub unsafe fn copy(&mut self, runner: Option<Gpu>, to: Location, from: Location, len: usize) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        let Some(gpu) = runner else {
            // SAFETY: the caller's promise.
            unsafe { std::ptr::copy_nonoverlapping(from.address as *const u8, to.address as *mut u8, len) };
            return Ok(());
        };
        let _entered = gpu.enter_aside()?;
        let stream = self.stream_on(gpu)?;
        match (to.gpu, from.gpu) {
            // SAFETY: the caller's promise, and the copy is done before this returns.
            (None, _) => unsafe { call!(cuMemcpyDtoHAsync_v2(to.address as *mut _, from.address, len, stream.0)) },
            // SAFETY: as above.
            (_, None) => unsafe { call!(cuMemcpyHtoDAsync_v2(to.address, from.address as *const _, len, stream.0)) },
            // SAFETY: as above.
            _ => unsafe { call!(cuMemcpyDtoDAsync_v2(to.address, from.address, len, stream.0)) },
        }?;
        wait::interrupt::uninterrupted(|| wait::for_gpu(|| stream.is_done()))
    }

    pub fn stream_on(&mut self, gpu: Gpu) -> Result<StreamHandle> {
        if let Some(stream) = self.streams.iter().find(|stream| stream.gpu == gpu) {
            return Ok(stream.handle);
        }
        let stream = OwnStream::new(gpu)?;
        let handle = stream.handle;
        self.streams.push(stream);
        Ok(handle)
    }
}

pub(super) fn zeroed_bytes(len: usize) -> Result<Vec<u8>> {
    let reason = || "the allocator refused them, for a message that no receive has asked for yet".into();
    bytemuck::allocation::try_zeroed_vec(len).map_err(|()| Error::OutOfMemory {
        bytes: len as u64,
        kind: "host",
        reason: reason(),
    })
}
