//! Where an array's elements lie. Every framework's arrays are read here.

use std::ffi::c_void;

use dlpark::DlpackFlags;
use dlpark::ffi::{
    DLDataType, DLDataTypeCode, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned, DLPACK_MAJOR_VERSION,
    DLPackDLTensorFromPyObjectNoSync, DLPackExchangeAPI, DLTensor,
};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyByteArray, PyBytes, PyCapsule, PyMemoryView};
use warpring::DType;
use warpring::bindings::{ElementType, Leaf, LeafKind};

use super::{Class, Streams, type_name};
use crate::frameworks::{cached, helper};

/// Two arrays with the same placement are tied.
#[derive(PartialEq)]
pub struct Placement {
    pub leaf: Leaf,
    pub address: u64,
    pub gpu: Option<usize>,
    /// In its framework's unit. `None` if the elements lie in row-major order with no gaps.
    pub strides: Option<Vec<i64>>,
    /// Whether PyTorch has yet to conjugate it, and to negate it.
    pub pending: [bool; 2],
    pub is_read_only: bool,
}

/// What keeps an array's memory in place, if the array itself does not.
pub enum Export<'py> {
    None,
    Buffer(PyUntypedBuffer),
    Object(Bound<'py, PyAny>),
}

pub type Reading<'py> = (Placement, Export<'py>);

pub fn read<'py>(value: &Bound<'py, PyAny>, class: Class, streams: &Streams) -> PyResult<Reading<'py>> {
    let py = value.py();
    match class {
        Class::Tensor => Ok((tensor(value)?, Export::None)),
        Class::NumPy => numpy(value, LeafKind::NumPy),
        Class::NumPyScalar => numpy(value, LeafKind::NumPyScalar),
        Class::CuPy => Ok((described(helper!(py, "arrays", "describe_cupy"), value, LeafKind::CuPy)?, Export::None)),
        Class::Jax => dlpack(value, LeafKind::Jax, streams),
        Class::DLPack => dlpack(value, LeafKind::Plain, streams),
        Class::Buffer => buffer(value),
        _ => Err(refusal(value)),
    }
}

#[cold]
fn refusal(value: &Bound<PyAny>) -> PyErr {
    let why = || -> PyResult<String> { helper!(value.py(), "frameworks", "why_refused").call1((value,))?.extract() };
    why().map_or_else(|error| error, PyTypeError::new_err)
}

/// For an array that only its framework can describe.
fn described(describe: &Bound<PyAny>, value: &Bound<PyAny>, kind: LeafKind) -> PyResult<Placement> {
    let (address, gpu, name, shape, len, strides, is_read_only): (_, i32, PyBackedStr, Vec<usize>, _, _, _) =
        describe.call1((value,))?.extract()?;
    let leaf = Leaf { kind, element: ElementType::named(Some(&name)), shape: shape.into(), len };
    Ok(Placement { leaf, address, gpu: gpu.try_into().ok(), strides, pending: [false; 2], is_read_only })
}

struct Torch {
    tensor_type: Py<PyAny>,
    /// From DLPack's C exchange API, which older releases lack.
    describe: DLPackDLTensorFromPyObjectNoSync,
    /// DLPack gives some of PyTorch's types the same code, so all but the wide floats are told apart by their objects.
    dtypes: Vec<(Py<PyAny>, DType)>,
}

impl Torch {
    fn get(py: Python) -> PyResult<&'static Self> {
        static FOUND: PyOnceLock<Torch> = PyOnceLock::new();
        cached(py, &FOUND, || {
            let torch = py.import("torch")?;
            let dtype = |dtype| Some((torch.getattr(ElementType::Known(dtype).name()?).ok()?.unbind(), dtype));
            let tensor_type = torch.getattr("Tensor")?;
            let capsule =
                tensor_type.getattr_opt("__dlpack_c_exchange_api__")?.and_then(|api| api.cast_into::<PyCapsule>().ok());
            let api = capsule.and_then(|capsule| capsule.pointer_checked(Some(c"dlpack_exchange_api")).ok());
            // SAFETY: a capsule of that name holds the table, whose header is the same in every version.
            let api = api.map(|api| unsafe { api.cast::<DLPackExchangeAPI>().as_ref() });
            let api = api.filter(|api| api.header.version.major == DLPACK_MAJOR_VERSION);
            Ok(Self {
                tensor_type: tensor_type.unbind(),
                describe: api.and_then(|api| api.dltensor_from_py_object_no_sync),
                dtypes: ElementType::all_known().filter_map(dtype).collect(),
            })
        })
    }

    #[inline]
    fn description(&self, tensor: &Bound<PyAny>) -> Option<DLTensor> {
        let (describe, mut found) = (self.describe?, std::mem::MaybeUninit::uninit());
        // SAFETY: it is a tensor, and the interpreter's lock is held.
        if unsafe { describe(tensor.as_ptr().cast::<c_void>(), found.as_mut_ptr()) } != 0 {
            drop(PyErr::take(tensor.py()));
            return None;
        }
        // SAFETY: the call has filled it.
        Some(unsafe { found.assume_init() })
    }

    /// `None` unless it is a usual tensor of a usual type.
    #[inline]
    fn exchange(&self, tensor: &Bound<PyAny>) -> PyResult<Option<(DLTensor, DType)>> {
        let Some(found) = self.description(tensor) else { return Ok(None) };
        let DLDataType { code, bits, lanes } = found.dtype;
        if bits > 8 && lanes == 1 && [DLDataTypeCode::FLOAT, DLDataTypeCode::BFLOAT].contains(&code) {
            return Ok(dlpack_dtype(code, bits).map(|dtype| (found, dtype)));
        }
        // A subclass's attribute can run Python code, after which the description might not hold.
        let dtype = tensor.getattr(intern!(tensor.py(), "dtype"))?;
        let Some(&(_, dtype)) = self.dtypes.iter().find(|(known, _)| known.is(&dtype)) else { return Ok(None) };
        Ok(self.description(tensor).map(|found| (found, dtype)))
    }
}

#[inline]
fn tensor(tensor: &Bound<PyAny>) -> PyResult<Placement> {
    let py = tensor.py();
    // SAFETY: no Python code has run since the description was made, so its lists are still the tensor's.
    let found =
        Torch::get(py)?.exchange(tensor)?.and_then(|(found, dtype)| unsafe { place(&found, dtype, LeafKind::Torch) });
    let mut placement =
        found.map_or_else(|| described(helper!(py, "tensors", "describe"), tensor, LeafKind::Torch), Ok)?;
    let may_be_complex =
        matches!(placement.leaf.element, ElementType::Known(DType::C64 | DType::C128) | ElementType::Named(_));
    let asks = |method| tensor.call_method0(method)?.is_truthy();
    placement.pending = [may_be_complex && asks(intern!(py, "is_conj"))?, asks(intern!(py, "is_neg"))?];
    Ok(placement)
}

/// Whether a ring's message carries all that there is to this value: it is a CPU tensor of no subclass, with the
/// strides of a new one, no gradient and no attributes, and it is not in shared memory.
#[pyfunction]
pub fn is_plain_tensor(value: &Bound<PyAny>) -> PyResult<bool> {
    let py = value.py();
    if Class::of(value)? != Class::Tensor || !value.get_type().is(&Torch::get(py)?.tensor_type) {
        return Ok(false);
    }
    let Some((found, _)) = Torch::get(py)?.exchange(value)? else { return Ok(false) };
    // SAFETY: no Python code has run since the description was made.
    let (shape, strides) = unsafe { lists_of(&found) };
    let as_new = |step: i64, (&size, &stride): (&i64, &i64)| (stride == step).then(|| step.saturating_mul(size.max(1)));
    let is_as_new = shape.iter().zip(strides).rev().try_fold(1, as_new).is_some();
    let has = |name| value.getattr(name)?.is_truthy();
    Ok(is_as_new
        && found.device.device_type == DLDeviceType::CPU
        && !has(intern!(py, "requires_grad"))?
        && !has(intern!(py, "__dict__"))?
        && !is_in_shared_memory(value, &found)?)
}

fn is_in_shared_memory(tensor: &Bound<PyAny>, found: &DLTensor) -> PyResult<bool> {
    /// Such a storage starts a mapping, or follows a count of its users there.
    const MOST_BYTES_INTO_A_PAGE: u64 = 64;
    let py = tensor.py();
    let offset: u64 = tensor.call_method0(intern!(py, "storage_offset"))?.extract()?;
    let element_bytes = u64::from(found.dtype.bits) * u64::from(found.dtype.lanes) / 8;
    let start = (found.data.addr() as u64 + found.byte_offset).wrapping_sub(offset * element_bytes);
    // Asking the storage makes an object of it, which takes a tenth of a small put.
    Ok((found.data.is_null() || start % 4096 <= MOST_BYTES_INTO_A_PAGE)
        && tensor.call_method0(intern!(py, "untyped_storage"))?.call_method0(intern!(py, "is_shared"))?.is_truthy()?)
}

/// The shape, and the strides if there are any.
///
/// # Safety
/// Each list that is there must have a number for each dimension, while `tensor` is borrowed.
unsafe fn lists_of(tensor: &DLTensor) -> (&[i64], &[i64]) {
    let list = |start: *mut i64| match usize::try_from(tensor.ndim) {
        // SAFETY: the caller's promise.
        Ok(dims @ 1..) if !start.is_null() => unsafe { std::slice::from_raw_parts(start, dims) },
        _ => &[],
    };
    (list(tensor.shape), list(tensor.strides))
}

/// `None` if its elements are in neither host nor CUDA memory.
///
/// # Safety
/// As for `lists_of`.
#[inline]
unsafe fn place(tensor: &DLTensor, dtype: DType, kind: LeafKind) -> Option<Placement> {
    let gpu = match tensor.device.device_type {
        DLDeviceType::CPU | DLDeviceType::CUDAHOST => None,
        DLDeviceType::CUDA | DLDeviceType::CUDAMANAGED => Some(tensor.device.device_id as usize),
        _ => return None,
    };
    // SAFETY: the caller's promise.
    let (shape, strides) = unsafe { lists_of(tensor) };
    let leaf = Leaf::array(kind, dtype, shape.iter().map(|&size| size as usize));
    let follows =
        |step: i64, (&size, &stride): (&i64, &i64)| (size == 1 || stride == step).then(|| step.saturating_mul(size));
    let is_dense = leaf.len == 0 || shape.iter().zip(strides).rev().try_fold(1, follows).is_some();
    let (address, strides) = (tensor.data as u64 + tensor.byte_offset, (!is_dense).then(|| strides.into()));
    (leaf.len == 0 || !tensor.data.is_null()).then_some(Placement {
        leaf,
        address,
        gpu,
        strides,
        pending: [false; 2],
        is_read_only: false,
    })
}

fn dlpack<'py>(value: &Bound<'py, PyAny>, kind: LeafKind, streams: &Streams) -> PyResult<Reading<'py>> {
    let (py, name) = (value.py(), || type_name(value));
    let exported = helper!(py, "dlpack", "export").call1((value, streams.ordinal(), streams.current(py)?))?;
    let capsule = exported.cast::<PyCapsule>()?;
    // The capsule is not taken over, so its maker frees the tensor when it goes.
    let (tensor, flags) = if capsule.is_valid_checked(Some(c"dltensor_versioned")) {
        // SAFETY: a capsule of that name holds one, whose version comes first in every version.
        let managed = unsafe {
            capsule.pointer_checked(Some(c"dltensor_versioned"))?.cast::<DLManagedTensorVersioned>().as_ref()
        };
        if managed.version.major != DLPACK_MAJOR_VERSION {
            return Err(PyTypeError::new_err(format!("the {} speaks only DLPack {}", name(), managed.version.major)));
        }
        (&managed.dl_tensor, managed.flags)
    } else {
        // SAFETY: a capsule of that name holds one.
        (
            &unsafe { capsule.pointer_checked(Some(c"dltensor"))?.cast::<DLManagedTensor>().as_ref() }.dl_tensor,
            DlpackFlags::empty(),
        )
    };
    let DLDataType { code, bits, lanes } = tensor.dtype;
    let Some(dtype) = dlpack_dtype(code, bits).filter(|_| lanes == 1) else {
        let found = format!("DLPack code {}, {bits} bits, {lanes} lanes", code.0);
        return Err(PyTypeError::new_err(format!("the {} has an unknown element type ({found})", name())));
    };
    // SAFETY: the capsule owns the lists.
    let Some(mut placement) = (unsafe { place(tensor, dtype, kind) }) else {
        let device = tensor.device.device_type.0;
        return Err(PyTypeError::new_err(format!(
            "the {} is in neither host nor CUDA memory (DLPack device type {device})",
            name()
        )));
    };
    placement.is_read_only = kind == LeafKind::Jax || flags.intersects(DlpackFlags::READ_ONLY | DlpackFlags::IS_COPIED);
    Ok((placement, Export::Object(exported)))
}

fn dlpack_dtype(code: DLDataTypeCode, bits: u8) -> Option<DType> {
    let family: &[DType] = match code {
        DLDataTypeCode::INT => SIGNED,
        DLDataTypeCode::UINT => UNSIGNED,
        DLDataTypeCode::FLOAT => FLOATS,
        DLDataTypeCode::COMPLEX => COMPLEX,
        DLDataTypeCode::BFLOAT => &[DType::BF16],
        DLDataTypeCode::BOOL => &[DType::Bool],
        DLDataTypeCode::FLOAT8_E4M3FN => &[DType::F8E4M3],
        DLDataTypeCode::FLOAT8_E5M2 => &[DType::F8E5M2],
        _ => &[],
    };
    family.iter().copied().find(|dtype| 8 * dtype.size() == usize::from(bits))
}

const SIGNED: &[DType] = &[DType::I8, DType::I16, DType::I32, DType::I64];
const UNSIGNED: &[DType] = &[DType::U8, DType::U16, DType::U32, DType::U64];
const FLOATS: &[DType] = &[DType::F16, DType::F32, DType::F64];
const COMPLEX: &[DType] = &[DType::C64, DType::C128];

/// From a format of the `struct` module, in this machine's byte order.
fn buffer_dtype(format: &[u8], item_bytes: usize) -> Option<DType> {
    let family = match format {
        [b'@' | b'=' | b'<', rest @ ..] => return buffer_dtype(rest, item_bytes),
        [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => SIGNED,
        [b'B' | b'H' | b'I' | b'L' | b'Q' | b'N'] => UNSIGNED,
        [b'e' | b'f' | b'd'] => FLOATS,
        [b'Z', b'f' | b'd'] => COMPLEX,
        [b'?'] => &[DType::Bool],
        _ => &[],
    };
    family.iter().copied().find(|dtype| dtype.size() == item_bytes)
}

fn exported(buffer: PyUntypedBuffer, leaf: Leaf) -> Reading<'static> {
    let strides = (!buffer.is_c_contiguous()).then(|| buffer.strides().iter().map(|&stride| stride as i64).collect());
    let (address, is_read_only) = (buffer.buf_ptr() as u64, buffer.readonly());
    (Placement { leaf, address, gpu: None, strides, pending: [false; 2], is_read_only }, Export::Buffer(buffer))
}

fn numpy<'py>(value: &Bound<'py, PyAny>, kind: LeafKind) -> PyResult<Reading<'py>> {
    let py = value.py();
    if kind == LeafKind::NumPyScalar {
        let array = helper!(py, "arrays", "of_scalar").call1((value,))?;
        return Ok((described(helper!(py, "arrays", "describe"), &array, kind)?, Export::Object(array)));
    }
    if let Ok(buffer) = PyUntypedBuffer::get(value)
        && let Some(dtype) = buffer_dtype(buffer.format().to_bytes(), buffer.item_size())
    {
        let leaf = Leaf::array(kind, dtype, buffer.shape().iter().copied());
        return Ok(exported(buffer, leaf));
    }
    Ok((described(helper!(py, "arrays", "describe"), value, kind)?, Export::None))
}

fn buffer<'py>(value: &Bound<'py, PyAny>) -> PyResult<Reading<'py>> {
    let py = value.py();
    if value.is_exact_instance_of::<PyBytes>() || value.is_exact_instance_of::<PyByteArray>() {
        let buffer = PyUntypedBuffer::get(value)?;
        let leaf =
            Leaf::bytes(if buffer.readonly() { LeafKind::Plain } else { LeafKind::ByteArray }, buffer.len_bytes());
        return Ok(exported(buffer, leaf));
    }
    // A memoryview supplies the strides that some exporters leave out.
    let view = PyMemoryView::from(value)
        .map_err(|error| if error.is_instance_of::<PyTypeError>(py) { refusal(value) } else { error })?;
    let kind =
        if value.get_type().is(helper!(py, "buffers", "ARRAY")) { LeafKind::Array } else { LeafKind::MemoryView };
    let (format, shape): (PyBackedStr, Vec<usize>) =
        (view.getattr("format")?.extract()?, view.getattr("shape")?.extract()?);
    // PyO3 takes no buffer without dimensions.
    let buffer =
        PyUntypedBuffer::get(&if shape.is_empty() { view.call_method1("cast", ("B",))? } else { view.into_any() })?;
    let item_bytes = if shape.is_empty() { buffer.len_bytes() } else { buffer.item_size() };
    let is_plain = kind != LeafKind::Array && &*format == "B" && shape.len() == 1;
    let leaf = match buffer_dtype(format.as_bytes(), item_bytes).filter(|_| !is_plain) {
        Some(dtype) => Leaf::array(kind, dtype, shape),
        None => Leaf::bytes(kind, buffer.len_bytes()),
    };
    Ok(exported(buffer, leaf))
}
