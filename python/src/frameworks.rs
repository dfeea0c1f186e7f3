//! Calling the package's `_values`, and asking the program's frameworks for their streams.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use warpring::{Gpu, RawStream};

/// As `get_or_try_init`, which would deadlock if a signal handler came back here from inside `make`.
pub fn cached<'a, T>(py: Python, cell: &'a PyOnceLock<T>, make: impl FnOnce() -> PyResult<T>) -> PyResult<&'a T> {
    if let Some(value) = cell.get(py) {
        return Ok(value);
    }
    let made = make()?;
    Ok(cell.get_or_init(py, || made))
}

/// A function in a module of `_values`, looked up once.
macro_rules! helper {
    ($py:expr, $module:literal, $name:literal) => {{
        static FOUND: pyo3::sync::PyOnceLock<Py<PyAny>> = pyo3::sync::PyOnceLock::new();
        let find = || Ok($py.import(concat!("warpring._values.", $module))?.getattr($name)?.unbind());
        $crate::frameworks::cached($py, &FOUND, find)?.bind($py)
    }};
}
pub(crate) use helper;

/// A stream's handle, and what must be kept for as long as that is used.
pub type Stream<'py> = (usize, Option<Bound<'py, PyAny>>);

/// PyTorch's if it uses CUDA, else CuPy's, else the default stream.
#[inline]
pub fn current_stream(py: Python, gpu: Gpu) -> PyResult<Stream> {
    static TORCH_USES_CUDA: AtomicBool = AtomicBool::new(false);
    if TORCH_USES_CUDA.load(Relaxed) || helper!(py, "frameworks", "torch_uses_cuda").call0()?.is_truthy()? {
        TORCH_USES_CUDA.store(true, Relaxed);
        return Ok((helper!(py, "tensors", "current_stream").call1((gpu.ordinal(),))?.extract()?, None));
    }
    cupy_stream(py, gpu)
}

pub fn cupy_stream(py: Python, gpu: Gpu) -> PyResult<Stream> {
    let stream = helper!(py, "frameworks", "cupy_stream").call1((gpu.ordinal(),))?;
    Ok(if stream.is_none() { (0, None) } else { (stream.getattr("ptr")?.extract()?, Some(stream)) })
}

pub fn stream_of(handle: usize) -> RawStream {
    // SAFETY: the Python side passes a framework's stream on the end's GPU, and keeps its owner.
    unsafe { RawStream::new(handle as *mut _) }
}
