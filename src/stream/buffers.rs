//! What stream calls take. The raw kinds are `unsafe` to make, so that the calls themselves are safe.

use std::ffi::c_void;

pub(crate) mod sealed {
    use std::any::Any;
    use std::ffi::c_void;
    use std::sync::Arc;

    /// When a call asks for a buffer's address.
    #[derive(Clone, Copy, PartialEq)]
    pub enum Phase {
        /// Before the launch: the stream is made to wait for the buffer's earlier uses.
        Before,
        /// After it: the use is recorded, so that later ones and the free wait for it.
        After,
    }

    pub trait Stream {
        fn handle(&self) -> *mut c_void;
        /// `None` for a raw stream.
        fn context(&self) -> Option<*mut c_void>;
        fn keep_alive(&self) -> Option<Arc<dyn Any + Send + Sync>>;
        /// It may be destroyed once the call has returned.
        fn is_short_lived(&self) -> bool {
            false
        }
        /// What must follow a call on a short-lived stream anyway, so that the call needs no event of its own.
        fn mark(&self) -> Option<&crate::stream::Progress> {
            None
        }
        #[cfg(feature = "cudarc-019")]
        fn cudarc(&self) -> Option<&cudarc::driver::CudaStream> {
            None
        }
    }

    pub trait Buffer {
        fn bytes(&self) -> usize;
        fn dtype(&self) -> Option<crate::DType>;
        /// `None` for a raw buffer.
        fn context(&self) -> Option<*mut c_void>;
        fn read_on(&self, stream: &dyn Stream, phase: Phase) -> u64;
    }

    pub trait BufferMut {
        fn write_on(&mut self, stream: &dyn Stream, phase: Phase) -> u64;
    }
}

/// A CUDA stream: cudarc's `Arc<CudaStream>`, or a [`RawStream`].
pub trait AsStream: sealed::Stream {}

/// Device memory to send: a cudarc slice or view, or a [`RawBuffer`].
pub trait Source: sealed::Buffer {}

/// Device memory to receive into: a cudarc slice or mutable view, or a [`RawBuffer`].
pub trait Target: Source + sealed::BufferMut {}

/// A `CUstream` or `cudaStream_t`. Only calls on raw streams and raw buffers can be captured in a graph.
#[derive(Debug, Clone, Copy)]
pub struct RawStream {
    handle: *mut c_void,
    is_short_lived: bool,
}

impl RawStream {
    pub(crate) const DEFAULT: Self = Self { handle: std::ptr::null_mut(), is_short_lived: false };

    /// # Safety
    /// `handle` must be null (the default stream), the per-thread stream, or a stream in the primary context of the
    /// end's GPU. That must live until the end is dropped, or has had an uncaptured call on another stream.
    ///
    /// If calls on it are captured, the graph must not be launched after the end is dropped, and each
    /// launch must be ordered with the end's other work: on the same stream, by events, or by waiting.
    pub unsafe fn new(handle: *mut c_void) -> Self {
        Self { handle, is_short_lived: false }
    }

    /// A stream that may be destroyed as soon as a call on it has returned. Each such call also records an event.
    ///
    /// # Safety
    /// As for [`new`](Self::new), but the stream need only live while this value is in use.
    pub unsafe fn short_lived(handle: *mut c_void) -> Self {
        Self { handle, is_short_lived: true }
    }

    #[inline]
    pub(crate) fn raw(&self) -> crate::cuda::StreamHandle {
        crate::cuda::StreamHandle(self.handle.cast())
    }
}

// SAFETY: the driver's stream calls are thread-safe.
unsafe impl Send for RawStream {}
// SAFETY: as above.
unsafe impl Sync for RawStream {}

impl AsStream for RawStream {}

impl sealed::Stream for RawStream {
    fn handle(&self) -> *mut c_void {
        self.handle
    }

    fn is_short_lived(&self) -> bool {
        self.is_short_lived
    }

    fn context(&self) -> Option<*mut c_void> {
        None
    }

    fn keep_alive(&self) -> Option<std::sync::Arc<dyn std::any::Any + Send + Sync>> {
        None
    }
}

/// Plain bytes at a device address, with any alignment.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RawBuffer {
    pub(crate) address: u64,
    pub(crate) len: usize,
    pub(crate) dtype: Option<crate::DType>,
}

impl RawBuffer {
    /// # Safety
    /// The end's GPU must be able to read those bytes, and to write them in a receive, until every
    /// call given this buffer has run, graph replays included. Nothing may race with those calls.
    pub unsafe fn new(address: u64, len: usize) -> Self {
        Self { address, len, dtype: None }
    }

    /// Says what the bytes are, as a reduction needs.
    #[must_use]
    pub fn with_dtype(self, dtype: crate::DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }
}

impl Source for RawBuffer {}
impl Target for RawBuffer {}

impl sealed::Buffer for RawBuffer {
    fn bytes(&self) -> usize {
        self.len
    }

    fn dtype(&self) -> Option<crate::DType> {
        self.dtype
    }

    fn context(&self) -> Option<*mut c_void> {
        None
    }

    fn read_on(&self, _: &dyn sealed::Stream, _: sealed::Phase) -> u64 {
        self.address
    }
}

impl sealed::BufferMut for RawBuffer {
    fn write_on(&mut self, _: &dyn sealed::Stream, _: sealed::Phase) -> u64 {
        self.address
    }
}

/// The header of a message that is one whole buffer.
#[inline]
pub(crate) fn header_of(buffer: &(impl Source + ?Sized)) -> crate::Result<crate::Header> {
    match buffer.dtype() {
        Some(dtype) => crate::Header::elements(dtype, buffer.bytes() / dtype.size()),
        None => Ok(crate::Header::bytes(buffer.bytes())),
    }
}
