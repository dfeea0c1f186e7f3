//! From a message to a new value.

use std::cell::OnceCell;
use std::sync::Mutex;

use foldhash::HashMap;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBytes, PyDict, PyInt, PyList, PyString, PyTuple};
use warpring::bindings::{ElementType, Leaf, LeafKind, Manifest, Node};

use super::{Access, Array, Class, Streams};
use crate::exceptions::Error;
use crate::frameworks::helper;
use crate::slot::Slot;
use crate::sync::lock;

/// What makes an array from a shape, by kind, element type, whether it is empty, and GPU.
type Makers = HashMap<(LeafKind, ElementType, bool, i32), Py<PyAny>>;

static MAKERS: Mutex<Option<Makers>> = Mutex::new(None);

/// Room for a leaf. `finished` makes the caller's value of it.
pub fn blank<'py>(py: Python<'py>, leaf: &Leaf, streams: &Streams) -> PyResult<Array<'py>> {
    let is_bytes =
        leaf.element == ElementType::Bytes && !matches!(leaf.kind, LeafKind::ByteArray | LeafKind::MemoryView);
    let value = if is_bytes {
        let len = leaf.len.try_into()?;
        // SAFETY: a null source makes a new object whose contents are left to its maker.
        unsafe { Bound::from_owned_ptr_or_err(py, pyo3::ffi::PyBytes_FromStringAndSize(std::ptr::null(), len)) }?
    } else {
        maker(py, leaf, streams.ordinal())?.call1((PyTuple::new(py, &leaf.shape)?,))?
    };
    let array = Array::read(&value, Class::of(&value)?, Access::New, streams)?;
    if array.leaf().len != leaf.len {
        return Err(Error::new_err(format!("the peer broke the protocol: {leaf} is not {} bytes", leaf.len)));
    }
    Ok(array)
}

fn maker<'py>(py: Python<'py>, leaf: &Leaf, gpu: i32) -> PyResult<Bound<'py, PyAny>> {
    let key = (leaf.kind, leaf.element.clone(), leaf.len == 0, gpu);
    if let Some(maker) = lock(&MAKERS).get_or_insert_default().get(&key) {
        return Ok(maker.bind(py).clone());
    }
    let maker =
        helper!(py, "frameworks", "maker").call1((leaf.kind.name(), leaf.element.name(), leaf.len == 0, gpu))?;
    lock(&MAKERS).get_or_insert_default().entry(key).or_insert_with(|| maker.clone().unbind());
    Ok(maker)
}

/// These kinds are immutable, so they are received as another kind first.
#[inline]
pub fn finished<'py>(leaf: &Leaf, value: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    match leaf.kind {
        LeafKind::NumPyScalar | LeafKind::Jax => {
            helper!(value.py(), "frameworks", "finished").call1((leaf.kind.name(), value))
        }
        _ => Ok(value.clone()),
    }
}

/// A leaf where it lies in a slot.
pub fn view<'py>(slot: &Bound<'py, Slot>, offset: usize, leaf: &Leaf, gpu: i32) -> PyResult<Bound<'py, PyAny>> {
    let shape = PyTuple::new(slot.py(), &leaf.shape)?;
    helper!(slot.py(), "frameworks", "view").call1((
        slot,
        offset,
        leaf.kind.name(),
        leaf.element.name(),
        shape,
        leaf.len,
        gpu,
    ))
}

/// Refuses a message with an object that could only arrive without its attributes.
#[inline]
pub fn check_classes(py: Python, manifest: &Manifest, is_trusted: bool) -> PyResult<()> {
    manifest.check_objects(&mut |object| match object.state(manifest) {
        Some(name) if helper!(py, "classes", "has_class").call1((&object.class, is_trusted))?.is_none() => {
            let class = object.class.trim_end_matches(':').replacen(':', ".", 1);
            let why = if is_trusted { "this process has not imported that class" } else { "its sender is another user" };
            Err(PyTypeError::new_err(format!(
                "the message holds a {class}, which would lose its attribute `{name}`, since {why}; it has not been taken"
            )))
        }
        _ => Ok(()),
    })
}

/// Only a sender that `is_trusted` may name the classes of its containers.
#[inline]
pub fn build<'py>(
    py: Python<'py>,
    manifest: &Manifest,
    leaves: &[Bound<'py, PyAny>],
    is_trusted: bool,
) -> PyResult<Bound<'py, PyAny>> {
    Builder::new(py, &manifest.shared, leaves, is_trusted).build(&manifest.root)
}

pub(super) struct Builder<'a, 'py> {
    py: Python<'py>,
    /// Each is built when it is first needed.
    shared: Vec<(&'a Node, OnceCell<Bound<'py, PyAny>>)>,
    leaves: &'a [Bound<'py, PyAny>],
    is_trusted: bool,
}

impl<'a, 'py> Builder<'a, 'py> {
    pub fn new(py: Python<'py>, shared: &'a [Node], leaves: &'a [Bound<'py, PyAny>], is_trusted: bool) -> Self {
        Self { py, shared: shared.iter().map(|node| (node, OnceCell::new())).collect(), leaves, is_trusted }
    }

    pub fn build(&self, node: &Node) -> PyResult<Bound<'py, PyAny>> {
        let (&Self { py, leaves, is_trusted, .. }, inner) = (self, |node| self.build(node));
        match node {
            Node::Leaf(index) | Node::Shard(index, _) => {
                leaves.get(*index).map_or_else(|| py.None().into_bound_py_any(py), |leaf| Ok(leaf.clone()))
            }
            Node::Shared(index) => {
                let (node, built) = &self.shared[*index];
                built.get().cloned().map_or_else(|| inner(node).inspect(|value| _ = built.set(value.clone())), Ok)
            }
            Node::None => py.None().into_bound_py_any(py),
            Node::Bool(value) => value.into_bound_py_any(py),
            Node::Int(value) => value.into_bound_py_any(py),
            Node::Float(value) => value.into_bound_py_any(py),
            Node::BigInt(bytes) => {
                let signed = [("signed", true)].into_py_dict(py)?;
                py.get_type::<PyInt>().call_method("from_bytes", (PyBytes::new(py, bytes), "little"), Some(&signed))
            }
            Node::Text(bytes) => match str::from_utf8(bytes) {
                Ok(text) => Ok(PyString::new(py, text).into_any()),
                Err(_) => PyBytes::new(py, bytes).call_method1("decode", ("utf-8", "surrogatepass")),
            },
            Node::List(items) => {
                Ok(PyList::new(py, items.iter().map(inner).collect::<PyResult<Vec<_>>>()?)?.into_any())
            }
            Node::Tuple(items) => {
                Ok(PyTuple::new(py, items.iter().map(inner).collect::<PyResult<Vec<_>>>()?)?.into_any())
            }
            Node::Map { pairs, is_ordered } => {
                let dict = PyDict::new(py);
                pairs.iter().try_for_each(|(key, value)| dict.set_item(inner(key)?, inner(value)?))?;
                if *is_ordered { helper!(py, "classes", "OrderedDict").call1((dict,)) } else { Ok(dict.into_any()) }
            }
            Node::Object(object) => {
                let parts = (&object.class, inner(&object.items)?, inner(&object.attributes)?, is_trusted);
                helper!(py, "classes", "rebuild").call1(parts)
            }
        }
    }
}
