//! The stream on which the backend runs a group's asynchronous calls, without the cost of PyTorch's events.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use warpring::Gpu;
use warpring::bindings::Progress;

use crate::errors::{Outcome, invalid};
use crate::frameworks::stream_of;
use crate::group::NativeGroup;
use crate::values::{Access, Array, Class};

#[pyclass(frozen, module = "warpring._native")]
pub struct SideStream {
    gpu: Gpu,
    handle: usize,
    /// Moved to the caller's stream for each call.
    start: Progress,
}

#[pymethods]
impl SideStream {
    /// The caller keeps the stream, and every tensor that `group` uses on it until its call has run.
    #[new]
    fn new(group: &NativeGroup, handle: usize) -> Outcome<Self> {
        let gpu = group.streams.gpu().ok_or_else(|| invalid("only a group on a GPU has streams"))?;
        group.streams.leave_to_caller(handle);
        Ok(Self { gpu, handle, start: Progress::record(gpu, &stream_of(handle))? })
    }

    /// Puts its next work behind `stream`'s work so far. Says whether that is being captured.
    fn follow(&self, py: Python, stream: usize) -> Outcome<bool> {
        Ok(py.detach(|| self.start.chain(&stream_of(stream), &stream_of(self.handle)))?)
    }

    /// The end of `stream`'s work so far.
    fn mark(&self, py: Python, stream: usize) -> Outcome<Mark> {
        Ok(Mark(py.detach(|| Progress::record(self.gpu, &stream_of(stream)))?))
    }
}

/// The point after one call.
#[pyclass(frozen, module = "warpring._native")]
pub struct Mark(Progress);

#[pymethods]
impl Mark {
    /// Puts the current stream's next work behind it. From then on that stream protects `tensors`.
    fn precede(&self, py: Python, group: &NativeGroup, tensors: Vec<Bound<PyAny>>) -> Outcome {
        // The call has used dense tensors in place of any that cannot be read, such as a sparse one.
        let read = |tensor| match Array::read(tensor, Class::Tensor, Access::Read, &group.streams) {
            Err(error) if error.is_instance_of::<PyTypeError>(py) || error.is_instance_of::<PyValueError>(py) => None,
            array => Some(array),
        };
        let arrays = tensors.iter().filter_map(read).collect::<PyResult<Vec<_>>>()?;
        group.streams.run(py, &arrays, |stream| Ok(py.detach(|| self.0.precede(stream))?))
    }

    fn has_passed(&self) -> bool {
        self.0.has_passed()
    }
}
