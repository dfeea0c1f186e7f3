use std::ffi::{CStr, c_void};
use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use cudarc::driver::sys;

use super::{library, status_of};
use crate::os::fork::PerProcess;
use crate::{Error, Result};

/// Calls a driver function and names it in the error. Needs `unsafe` around it.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::outcome(stringify!($function), $crate::cuda::status_of!($function($($argument),*)))
    };
}
pub(crate) use call;

/// Loads and starts the driver.
pub(super) fn start() -> Result<()> {
    static STARTED: PerProcess<OnceLock<Result<()>>> = PerProcess::new();
    STARTED.get().get_or_init(probe).clone()
}

/// The newest CUDA release that the driver supports.
pub(crate) fn driver_version() -> Result<(i32, i32)> {
    if library::driver().is_none() {
        return Err(Error::no_gpu(format!("the NVIDIA driver ({}) was not found", library::DRIVER)));
    }
    let mut version = 0;
    // SAFETY: every driver has this function, and it needs no context.
    unsafe { call!(cuDriverGetVersion(&mut version)) }.map_err(failure_to_start)?;
    Ok((version / 1000, version % 1000 / 10))
}

fn probe() -> Result<()> {
    let (major, minor) = driver_version()?;
    if (major, minor) < (12, 4) {
        return Err(Error::no_gpu(format!("the driver supports CUDA {major}.{minor}, and 12.4 is needed")));
    }
    // SAFETY: it takes no pointers.
    unsafe { call!(cuInit(0)) }.map_err(failure_to_start)
}

fn failure_to_start(error: Error) -> Error {
    Error::no_gpu(match error {
        Error::Cuda { code: 3, .. } => "CUDA cannot start in the child of a process that used it".into(),
        Error::Cuda { code: 34, .. } => {
            format!("{} is the toolkit's stub, and no driver; take its folder off LD_LIBRARY_PATH", library::DRIVER)
        }
        error => error.to_string(),
    })
}

/// A `CUstream`. Whoever makes one keeps the stream alive while the handle is in use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct StreamHandle(pub sys::CUstream);

// SAFETY: the driver's stream calls are thread-safe.
unsafe impl Send for StreamHandle {}
// SAFETY: as above.
unsafe impl Sync for StreamHandle {}

impl StreamHandle {
    /// `CU_STREAM_PER_THREAD`, which means another stream in each thread.
    #[inline]
    pub fn is_per_thread(self) -> bool {
        self.0 as usize == 2
    }

    pub fn is_capturing(self) -> Result<bool> {
        let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is alive, and `status` outlives the call.
        unsafe { call!(cuStreamIsCapturing(self.0, &mut status)) }?;
        Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// No other stream of this process ever has it. The stream must not be capturing.
    #[inline]
    pub fn id(self) -> Result<u64> {
        let mut id = 0;
        // SAFETY: the stream is alive, and `id` outlives the call.
        unsafe { call!(cuStreamGetId(self.0, &mut id)) }.map(|()| id)
    }

    /// The stream must be capturing.
    pub fn capture(self) -> Result<CaptureState> {
        let (mut status, mut id) = (sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, 0);
        let (mut graph, mut nodes, mut edges, mut count) =
            (std::ptr::null_mut(), std::ptr::null(), std::ptr::null(), 0);
        // SAFETY: the stream is alive, and all of those outlive the call.
        unsafe {
            call!(cuStreamGetCaptureInfo_v3(
                self.0,
                &mut status,
                &mut id,
                &mut graph,
                &mut nodes,
                &mut edges,
                &mut count
            ))
        }?;
        // SAFETY: the driver's list has that many, until the next call on the stream.
        let frontier = (0..count).map(|at| unsafe { *nodes.add(at) }.addr()).collect();
        Ok(CaptureState { id, graph: graph as usize, frontier })
    }

    /// The stream must not be capturing: a query would break the capture.
    pub fn is_done(self) -> Result<bool> {
        // SAFETY: the stream is alive.
        is_done("cuStreamQuery", unsafe { status_of!(cuStreamQuery(self.0)) })
    }

    /// A stream that has failed runs nothing any more.
    pub fn is_idle(self) -> bool {
        matches!(self.is_capturing(), Ok(false)) && self.is_done().unwrap_or(true)
    }

    /// Drops `value` on a driver thread once the stream gets there. That drop must make no CUDA call.
    pub fn drop_in_order<T: Send + 'static>(self, value: T) -> Result<()> {
        let value = Box::into_raw(Box::new(value)).cast();
        // SAFETY: the stream is alive. If the driver refuses the call, it will not make it itself.
        unsafe { call!(cuLaunchHostFunc(self.0, Some(drop_box::<T>), value)).inspect_err(|_| drop_box::<T>(value)) }
    }

    /// Stops it until the result is dropped. Quick calls then run back to back, as a graph's do, and not at the pace of the
    /// slowest CPU. A capture would do that too, but would fail another thread's `cudaDeviceSynchronize`.
    pub fn pause(self) -> Result<mpsc::Sender<()>> {
        struct Paused(mpsc::Receiver<()>);
        impl Drop for Paused {
            fn drop(&mut self) {
                // Under `CUDA_LAUNCH_BLOCKING` the launches wait for the stream.
                _ = self.0.recv_timeout(Duration::from_millis(20));
            }
        }
        let (resume, paused) = mpsc::channel();
        self.drop_in_order(Paused(paused)).map(|()| resume)
    }

    /// The GPU gets through one batch sooner than separate calls.
    ///
    /// # Safety
    /// The addresses must stay mapped until the stream has passed.
    #[inline]
    pub unsafe fn run_steps<const N: usize>(self, steps: [MemoryStep; N]) -> Result<()> {
        // SAFETY: the caller's promise. The driver copies the batch, and runs it in order.
        unsafe { call!(cuStreamBatchMemOp_v2(self.0, N as u32, steps.map(MemoryStep::params).as_mut_ptr(), 0)) }
    }

    pub fn synchronize(self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamSynchronize(self.0)) }
    }
}

/// Where a capturing stream stands.
#[derive(Clone, PartialEq)]
pub(crate) struct CaptureState {
    pub id: u64,
    pub(super) graph: usize,
    /// The nodes that its next work will follow.
    pub(super) frontier: Vec<usize>,
}

impl CaptureState {
    /// Of the whole graph as it is now. The capture must still be going on.
    pub fn count_nodes(&self) -> Result<usize> {
        let mut count = 0;
        // SAFETY: the graph lives while it is captured, and the list may be null.
        unsafe { call!(cuGraphGetNodes(self.graph as _, std::ptr::null_mut(), &mut count)) }.map(|()| count)
    }

    /// Drops `value` on a driver thread once the graph and all made from it are gone, and have run. That drop must make no
    /// CUDA call. After an error it is never dropped. The capture must still be going on.
    pub fn keep<T: Send + 'static>(&self, value: T) -> Result<()> {
        let (value, mut object) = (Box::into_raw(Box::new(value)).cast(), std::ptr::null_mut());
        let unordered = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        let moves = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        // SAFETY: the graph lives while it is captured, and takes the object's only reference.
        unsafe {
            call!(cuUserObjectCreate(&mut object, value, Some(drop_box::<T>), 1, unordered))?;
            call!(cuGraphRetainUserObject(self.graph as _, object, 1, moves))
        }
    }
}

/// # Safety
/// It must be from `Box::into_raw`, and be given only once.
unsafe extern "C" fn drop_box<T>(value: *mut c_void) {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw(value.cast::<T>()) });
}

/// What a stream can do to a word at an address, with no kernel.
#[derive(Clone, Copy)]
pub(crate) enum MemoryStep {
    Write(u64, u64),
    WriteHalf(u64, u32),
    /// Until it is at least that.
    Await(u64, u64),
}

impl MemoryStep {
    #[inline]
    fn params(self) -> sys::CUstreamBatchMemOpParams {
        use sys::CUstreamBatchMemOpType::*;
        let mut params = sys::CUstreamBatchMemOpParams { pad: [0; 6] };
        match self {
            Self::Write(address, value) => {
                (params.writeValue.operation, params.writeValue.address) = (CU_STREAM_MEM_OP_WRITE_VALUE_64, address);
                params.writeValue.__bindgen_anon_1.value64 = value;
            }
            Self::WriteHalf(address, value) => {
                (params.writeValue.operation, params.writeValue.address) = (CU_STREAM_MEM_OP_WRITE_VALUE_32, address);
                params.writeValue.__bindgen_anon_1.value = value;
            }
            Self::Await(address, level) => {
                (params.waitValue.operation, params.waitValue.address) = (CU_STREAM_MEM_OP_WAIT_VALUE_64, address);
                params.waitValue.__bindgen_anon_1.value64 = level;
                params.waitValue.flags = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
            }
        }
        params
    }
}

pub(super) fn is_done(query: &'static str, result: sys::CUresult) -> Result<bool> {
    if result == sys::CUresult::CUDA_ERROR_NOT_READY { Ok(false) } else { outcome(query, result).map(|()| true) }
}

#[inline]
pub(crate) fn outcome(call: &'static str, result: sys::CUresult) -> Result<()> {
    if result == sys::CUresult::CUDA_SUCCESS { Ok(()) } else { Err(describe(call, result)) }
}

#[cold]
fn describe(call: &'static str, result: sys::CUresult) -> Error {
    let mut text = std::ptr::null();
    // SAFETY: the driver stores null or a pointer to a static string.
    let text = unsafe {
        status_of!(cuGetErrorString(result, &mut text));
        text.as_ref().map(|text| CStr::from_ptr(text).to_string_lossy())
    };
    let (code, text) = (result as u32, text.unwrap_or("unknown error".into()));
    let cause = match result {
        sys::CUresult::CUDA_ERROR_LAUNCH_TIMEOUT => "; the display's watchdog ended a kernel, see `warpring doctor`",
        _ => "",
    };
    Error::Cuda { call, code, description: format!("{text} (CUDA error {code}){cause}") }
}
