//! The plain tuples that the Python side passes, as the crate's types.

use std::time::Duration;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyList, PyTuple};
use warpring::bindings::{Part, dtype_from_code, gpu_of, kind_of, with_kind};
use warpring::{Gpu, Handles, Header, RawStream, RingInfo, RingSpec};

use crate::errors::{Outcome, invalid};

/// Nothing can interrupt a program that waits behind a GPU's wait, so that one always has a limit.
const LONGEST_GPU_WAIT: Duration = Duration::from_secs(600);

/// Seconds, or `None` for as long as the peer lives.
#[derive(Clone, Copy)]
pub struct Timeout(Option<Duration>);

impl<'py> FromPyObject<'_, 'py> for Timeout {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        match value.extract::<Option<f64>>()? {
            None => Ok(Self(None)),
            Some(seconds @ 0.0..) => Ok(Self(Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))),
            Some(seconds) => Err(invalid(format!("a timeout must be None or at least 0 seconds, not {seconds}")).0),
        }
    }
}

impl Timeout {
    pub fn on_cpu(self) -> Duration {
        self.0.unwrap_or(Duration::MAX)
    }

    /// For a consumer that may never come.
    pub fn on_close(self) -> Duration {
        self.0.unwrap_or(Duration::from_secs(60))
    }

    pub fn on_gpu(self) -> Duration {
        self.0.unwrap_or(LONGEST_GPU_WAIT)
    }
}

/// Kind, dtype code, shape, length and tag.
pub type Form = (u8, u8, Option<Vec<usize>>, usize, Option<u64>);

pub fn header_of((kind, code, shape, len, tag): Form) -> Outcome<Header> {
    let header = match (dtype_from_code(code), shape) {
        (Some(dtype), Some(shape)) => Header::tensor(dtype, &shape)?,
        (Some(dtype), None) => Header::elements(dtype, len / dtype.size())?,
        (None, _) => Header::bytes(len),
    };
    Ok(with_kind(tag.map_or(header, |tag| header.with_tag(tag)), kind))
}

pub fn form_of(header: &Header) -> Form {
    let code = header.dtype().map_or(0, |dtype| dtype as u8);
    (kind_of(header), code, header.shape().map(Vec::from), header.len(), header.tag())
}

/// Slots, slot bytes, GPU, handles, broadcast, and whether other users are admitted.
pub type Spec = (Option<usize>, Option<usize>, Option<usize>, Option<String>, bool, bool);

pub fn spec_of((slots, slot_bytes, gpu, handles, broadcast, any_user): Spec) -> Outcome<RingSpec> {
    let mut spec = RingSpec::new();
    spec = slots.map_or(spec, |slots| spec.slots(slots));
    spec = slot_bytes.map_or(spec, |bytes| spec.slot_bytes(bytes));
    spec = gpu.map_or(spec, |ordinal| spec.gpu(ordinal));
    spec = match handles.as_deref() {
        None => spec,
        Some("vmm") => spec.handles(Handles::Vmm),
        Some("ipc") => spec.handles(Handles::Ipc),
        Some(other) => return Err(invalid(format!("handles must be 'vmm' or 'ipc', not '{other}'"))),
    };
    spec = if broadcast { spec.broadcast() } else { spec };
    Ok(if any_user { spec.allow_other_users() } else { spec })
}

/// Where an end runs: an ordinal, -1 for the CPU, or `None` for wherever its ring is.
#[derive(Clone, Copy)]
pub struct Place(Option<Option<Gpu>>);

impl Place {
    /// Before the ring is touched, since an end that cannot reach its GPU would end the ring.
    pub fn new(device: Option<i32>) -> Outcome<Self> {
        let gpu = |ordinal: i32| usize::try_from(ordinal).ok().map(Gpu::new).transpose();
        Ok(Self(device.map(gpu).transpose()?))
    }

    pub fn gpu_for(self, info: &RingInfo) -> Outcome<Option<Gpu>> {
        Ok(self.0.map_or_else(|| gpu_of(info), Ok)?)
    }
}

/// Name, slots, slot bytes, whether the ring is on a GPU, a description, and the end's ordinal or -1.
pub type Facts = (String, usize, usize, bool, String, i32);

pub fn facts_of(info: &RingInfo, gpu: Option<Gpu>) -> Facts {
    let ordinal = gpu.map_or(-1, |gpu| gpu.ordinal() as i32);
    (info.name().into(), info.slots(), info.slot_bytes(), info.gpu_uuid().is_some(), info.to_string(), ordinal)
}

pub fn stream_of(handle: usize) -> RawStream {
    // SAFETY: the Python side passes a framework's stream on the end's GPU, and keeps its owner.
    unsafe { RawStream::new(handle as *mut _) }
}

/// An exported buffer, which can be neither freed nor resized while this lives.
pub struct Export(pub Box<ffi::Py_buffer>);

impl Export {
    pub fn new(value: &Bound<PyAny>, flags: i32) -> PyResult<Self> {
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: the lock is held, and the view has a fixed address.
        match unsafe { ffi::PyObject_GetBuffer(value.as_ptr(), &mut *view, flags) } {
            0 => Ok(Self(view)),
            _ => Err(PyErr::fetch(value.py())),
        }
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        // SAFETY: it was filled above, and cannot leave the thread that holds the lock.
        unsafe { ffi::PyBuffer_Release(&mut *self.0) }
    }
}

/// Each item is a length of padding, `(address, length, is_on_gpu)`, or a contiguous buffer.
pub fn parts_of(list: &Bound<PyList>, is_written: bool) -> PyResult<(Vec<Part>, Vec<Export>)> {
    let mut exports = Vec::new();
    let part = |item: Bound<PyAny>| {
        if item.is_exact_instance_of::<PyInt>() {
            return Ok(Part::Gap(item.extract()?));
        }
        if item.is_exact_instance_of::<PyTuple>() {
            let (address, len, is_on_gpu): (usize, usize, bool) = item.extract()?;
            return Ok(if is_on_gpu {
                Part::Device { address: address as u64, len }
            } else {
                Part::Host { address, len }
            });
        }
        let export = Export::new(&item, if is_written { ffi::PyBUF_WRITABLE } else { ffi::PyBUF_SIMPLE })?;
        let part = Part::Host { address: export.0.buf as usize, len: export.0.len as usize };
        exports.push(export);
        Ok(part)
    };
    Ok((list.iter().map(part).collect::<PyResult<_>>()?, exports))
}
