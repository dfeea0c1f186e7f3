//! Memory that Python sees in place.

use std::sync::Mutex;

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use warpring::Lease;
use warpring::bindings::MappingGuard;

use crate::arguments::Export;
use crate::errors::Outcome;

/// A slot's bytes. Views of it keep the ring mapped, even after the slot has gone to the peer.
#[pyclass(frozen, module = "warpring._native")]
pub struct Slot {
    #[pyo3(get)]
    address: usize,
    #[pyo3(get)]
    nbytes: usize,
    #[pyo3(get)]
    is_on_gpu: bool,
    lease: Mutex<Option<Lease>>,
    _keeper: MappingGuard,
}

impl Slot {
    pub fn on_host(bytes: *const [u8], keeper: MappingGuard, lease: Option<Lease>) -> Self {
        let (address, nbytes) = (bytes.cast::<u8>() as usize, bytes.len());
        Self { address, nbytes, is_on_gpu: false, lease: Mutex::new(lease), _keeper: keeper }
    }

    pub fn on_gpu((address, keeper): (u64, MappingGuard), nbytes: usize) -> Self {
        Self { address: address as usize, nbytes, is_on_gpu: true, lease: Mutex::default(), _keeper: keeper }
    }
}

#[pymethods]
impl Slot {
    /// Gives a borrowed host slot back.
    fn release(&self) -> Outcome {
        let lease = self.lease.lock().ok().and_then(|mut lease| lease.take());
        Ok(lease.map_or(Ok(()), Lease::release)?)
    }

    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: i32) -> PyResult<()> {
        let slot = this.get();
        if slot.is_on_gpu {
            return Err(PyBufferError::new_err("the slot is in GPU memory"));
        }
        // SAFETY: Python gave the view, which takes a reference to this object and so to the mapping.
        match unsafe {
            ffi::PyBuffer_FillInfo(view, this.as_ptr(), slot.address as *mut _, slot.nbytes as isize, 0, flags)
        } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

/// Copies row-major bytes into a buffer with any strides.
#[pyfunction]
pub fn overwrite(target: &Bound<PyAny>, dense: &Bound<PyAny>) -> PyResult<()> {
    let (mut to, from) = (Export::new(target, ffi::PyBUF_FULL)?, Export::new(dense, ffi::PyBUF_SIMPLE)?);
    // SAFETY: both are exported, and Python copies no more than the shorter holds.
    match unsafe { ffi::PyBuffer_FromContiguous(&raw mut *to.0, from.0.buf, from.0.len, b'C' as _) } {
        0 => Ok(()),
        _ => Err(PyErr::fetch(target.py())),
    }
}
