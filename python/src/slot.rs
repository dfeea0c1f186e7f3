//! Memory that Python sees in place.

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use warpring::bindings::{self, MappingGuard, Part};

/// Bytes of a slot or of a pool. Views of them keep them mapped, even after they have gone back to their owner.
#[pyclass(frozen, module = "warpring._native")]
pub struct Slot {
    #[pyo3(get)]
    address: usize,
    #[pyo3(get)]
    nbytes: usize,
    pub is_on_gpu: bool,
    _guard: MappingGuard,
}

impl From<bindings::Slot> for Slot {
    fn from(bindings::Slot { part, guard, .. }: bindings::Slot) -> Self {
        let (address, is_on_gpu) = match part {
            Part::Device { address, .. } => (address as usize, true),
            Part::Host { address, .. } => (address, false),
            Part::Gap(_) => unreachable!("a slot is memory"),
        };
        Self { address, nbytes: part.len(), is_on_gpu, _guard: guard }
    }
}

#[pymethods]
impl Slot {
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
