use cudarc::driver::sys;

use super::{Gpu, StreamHandle, call};
use crate::Result;

/// A stream of the library's, whose work queues behind nobody else's, and gets the next SMs that are free.
pub(crate) struct OwnStream {
    pub gpu: Gpu,
    pub handle: StreamHandle,
}

impl OwnStream {
    pub fn new(gpu: Gpu) -> Result<Self> {
        let (_entered, mut stream) = (gpu.enter_aside()?, std::ptr::null_mut());
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: `stream` outlives the call. The driver clamps the priority.
        unsafe { call!(cuStreamCreateWithPriority(&mut stream, flags, -1)) }?;
        Ok(Self { gpu, handle: StreamHandle(stream) })
    }
}

impl Drop for OwnStream {
    fn drop(&mut self) {
        let _entered = self.gpu.enter_aside();
        // SAFETY: this value made it. The driver keeps it until its work is done.
        _ = unsafe { call!(cuStreamDestroy_v2(self.handle.0)) };
    }
}
