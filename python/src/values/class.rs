//! What a value is, by its exact type.

use std::sync::Mutex;

use foldhash::HashMap;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyType;

use crate::frameworks::helper;
use crate::sync::lock;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Scalar,
    /// PyTorch's dtypes and devices, which travel by name.
    Constant,
    List,
    Tuple,
    Mapping,
    Tensor,
    /// A `DTensor` or a `warpring.Shard`. Only a ring takes one.
    Shard,
    NumPy,
    NumPyScalar,
    CuPy,
    Jax,
    DLPack,
    /// It has the buffer protocol, or cannot go at all.
    Buffer,
    /// An array that would lose its meaning.
    Refused,
}

/// By the type's address. Each type is kept, so that no other can get that address. The flag says that it is a
/// subclass, whose values would arrive as its base.
type Known = HashMap<usize, ((Class, bool), Py<PyType>)>;

static KNOWN: Mutex<Option<Known>> = Mutex::new(None);

impl Class {
    #[inline]
    pub fn of(value: &Bound<PyAny>) -> PyResult<Self> {
        Self::look_up(value).map(|(class, _)| class)
    }

    /// The same for a value that is to be sent. It refuses one that would lose some of its meaning.
    #[inline]
    pub(super) fn of_sent(value: &Bound<PyAny>) -> PyResult<Self> {
        let (class, is_derived) = Self::look_up(value)?;
        if is_derived {
            helper!(value.py(), "frameworks", "check_derived").call1((value,))?;
        }
        Ok(class)
    }

    #[inline]
    fn look_up(value: &Bound<PyAny>) -> PyResult<(Self, bool)> {
        let known = lock(&KNOWN).as_ref().and_then(|known| Some(known.get(&(value.get_type_ptr() as usize))?.0));
        known.map_or_else(|| Self::find(value.get_type()), Ok)
    }

    #[cold]
    fn find(cls: Bound<PyType>) -> PyResult<(Self, bool)> {
        let name: PyBackedStr = helper!(cls.py(), "frameworks", "classify").call1((&cls,))?.extract()?;
        let is_derived = helper!(cls.py(), "frameworks", "is_derived").call1((&cls,))?.is_truthy()?;
        let class = match &*name {
            "scalar" => Self::Scalar,
            "constant" => Self::Constant,
            "list" => Self::List,
            "tuple" => Self::Tuple,
            "mapping" => Self::Mapping,
            "torch" => Self::Tensor,
            "shard" => Self::Shard,
            "numpy" => Self::NumPy,
            "numpy scalar" => Self::NumPyScalar,
            "cupy" => Self::CuPy,
            "jax" => Self::Jax,
            "dlpack" => Self::DLPack,
            "buffer" => Self::Buffer,
            _ => Self::Refused,
        };
        lock(&KNOWN)
            .get_or_insert_default()
            .entry(cls.as_ptr() as usize)
            .or_insert_with(|| ((class, is_derived), cls.clone().unbind()));
        Ok((class, is_derived))
    }

    pub fn is_array(self) -> bool {
        !matches!(self, Self::Scalar | Self::Constant | Self::List | Self::Tuple | Self::Mapping)
    }
}
