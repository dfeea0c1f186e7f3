//! The library's kernels, from the checked-in PTX of `cuda/kernels/stream.cu`.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys;

use super::{StreamHandle, call};
use crate::Result;

const PTX: &str = concat!(include_str!("../../cuda/ptx/stream.ptx"), "\0");

#[derive(Clone, Copy)]
pub(crate) struct Kernel(sys::CUfunction);

// SAFETY: a function may be launched from any thread, and its module is never unloaded.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

pub(crate) struct Kernels {
    pub send: Kernel,
    pub gather: Kernel,
    pub recv: Kernel,
    pub scatter: Kernel,
    pub send_small: Kernel,
    pub recv_small: Kernel,
    pub reserve: Kernel,
    pub publish: Kernel,
    pub borrow: Kernel,
    pub release: Kernel,
    pub leave: Kernel,
    pub relay: Kernel,
}

impl Kernels {
    /// Loads every kernel into the current context now: a lazy load would stall behind a pending wait.
    pub(super) fn load() -> Result<Self> {
        let mut module = null_mut();
        // SAFETY: the text ends in a NUL.
        unsafe { call!(cuModuleLoadData(&mut module, PTX.as_ptr().cast())) }?;
        let get = |name: &CStr| -> Result<Kernel> {
            let mut function = null_mut();
            // SAFETY: the module was just loaded.
            unsafe { call!(cuModuleGetFunction(&mut function, module, name.as_ptr())) }?;
            // SAFETY: the function was just found.
            unsafe { call!(cuFuncLoad(function)) }?;
            Ok(Kernel(function))
        };
        Ok(Self {
            send: get(c"warpring_send")?,
            gather: get(c"warpring_gather")?,
            recv: get(c"warpring_recv")?,
            scatter: get(c"warpring_scatter")?,
            send_small: get(c"warpring_send_small")?,
            recv_small: get(c"warpring_recv_small")?,
            reserve: get(c"warpring_reserve")?,
            publish: get(c"warpring_publish")?,
            borrow: get(c"warpring_borrow")?,
            release: get(c"warpring_release")?,
            leave: get(c"warpring_leave")?,
            relay: get(c"warpring_relay")?,
        })
    }
}

#[inline]
pub(crate) fn argument<T>(value: &T) -> *mut c_void {
    std::ptr::from_ref(value).cast_mut().cast()
}

impl Kernel {
    /// # Safety
    /// Its context must be current, `arguments` must match its parameters, and every address in them
    /// must stay valid until it has run.
    #[inline]
    pub unsafe fn launch(
        self,
        stream: StreamHandle,
        blocks: u32,
        threads: u32,
        arguments: &[*mut c_void],
    ) -> Result<()> {
        let arguments = arguments.as_ptr().cast_mut();
        // SAFETY: the caller's promise. The driver only reads the arguments.
        unsafe { call!(cuLaunchKernel(self.0, blocks, 1, 1, threads, 1, 1, 0, stream.0, arguments, null_mut())) }
    }
}
