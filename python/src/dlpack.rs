//! Reads a DLPack capsule without taking it over: its owner frees the tensor when the capsule goes.

use pyo3::prelude::*;

/// `DLTensor`, which starts a `DLManagedTensor`.
#[repr(C)]
struct Tensor {
    data: usize,
    device: [i32; 2],
    dims: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: usize,
}

/// The address, the type's code, bits and lanes, the shape, and the strides in elements if there are any.
type Description = (usize, (u8, u8, u16), Vec<i64>, Option<Vec<i64>>);

#[pyfunction]
pub fn describe_dlpack(capsule: &Bound<PyAny>) -> PyResult<Description> {
    // SAFETY: Python checks the type and the name, and a capsule of that name holds such a tensor.
    let tensor =
        unsafe { pyo3::ffi::PyCapsule_GetPointer(capsule.as_ptr(), c"dltensor".as_ptr()).cast::<Tensor>().as_ref() };
    let tensor = tensor.ok_or_else(|| PyErr::fetch(capsule.py()))?;
    // SAFETY: each list that is there has one number for each dimension.
    let list = |start: *const i64| (0..tensor.dims).map(|dim| unsafe { *start.add(dim as usize) }).collect();
    let strides = (!tensor.strides.is_null()).then(|| list(tensor.strides));
    Ok((tensor.data + tensor.byte_offset, (tensor.code, tensor.bits, tensor.lanes), list(tensor.shape), strides))
}
