//! From a value to a message.

use foldhash::HashMap;
use pyo3::exceptions::{PyRecursionError, PyTypeError};
use pyo3::ffi::Py_REFCNT;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBool, PyBytes, PyDict, PyFloat, PyInt, PyString, PyTuple};
use warpring::bindings::{MOST_DEPTH, Manifest, Node, Object, Outgoing};

use super::array::Ties;
use super::fill::check_depth;
use super::{Access, Array, Class, Streams, shard, type_name};
use crate::errors::Outcome;
use crate::frameworks::helper;

/// A long container may hold only scalars.
const MOST_RESERVED: usize = 1 << 16;

pub struct Packed<'py> {
    pub message: Outgoing,
    /// They own the memory of the message's parts.
    pub arrays: Vec<Array<'py>>,
}

impl<'py> Packed<'py> {
    /// With `keeps_ties`, arrays that are the same memory travel once and arrive as one, and so do containers.
    #[inline]
    pub fn new(value: &Bound<'py, PyAny>, tag: Option<u64>, keeps_ties: bool, streams: &Streams) -> Outcome<Self> {
        let class = Class::of(value)?;
        // Growing these costs a long container a tenth of its time.
        let items = if class == Class::List { value.len()? } else { value.cast::<PyDict>().map_or(0, |it| it.len()) };
        let likely = items.min(MOST_RESERVED);
        let ties = (keeps_ties && !class.is_array()).then(|| Ties::with_capacity(likely));
        let (arrays, (open, open_objects, shared, seen, deepest)) = (Vec::with_capacity(likely), Default::default());
        let mut packer = Packer { streams, arrays, ties, open, open_objects, shared, seen, deepest };
        let (root, arrays, shared) = (packer.node(value)?, packer.arrays, packer.shared);
        let manifest = Manifest { root, leaves: arrays.iter().map(|array| array.leaf().clone()).collect(), shared };
        Ok(Self { message: Outgoing::new(&manifest, arrays.iter().map(Array::part).collect(), tag)?, arrays })
    }
}

struct Packer<'a, 'py> {
    streams: &'a Streams,
    arrays: Vec<Array<'py>>,
    ties: Option<Ties>,
    /// The containers that enclose the value in hand.
    open: Vec<Bound<'py, PyAny>>,
    open_objects: usize,
    shared: Vec<Node>,
    /// By its address, each shared container's index and how deeply it nests. It is kept, and so is its address.
    seen: HashMap<usize, (usize, usize, Bound<'py, PyAny>)>,
    deepest: usize,
}

impl<'py> Packer<'_, 'py> {
    fn node(&mut self, value: &Bound<'py, PyAny>) -> PyResult<Node> {
        match Class::of_sent(value)? {
            Class::Scalar => scalar(value),
            Class::Constant => {
                let (class, attributes) =
                    (format!("torch:{}:", type_name(value)), Node::Map { pairs: Vec::new(), is_ordered: false });
                Ok(Node::Object(Box::new(Object { class, items: scalar(value.str()?.as_any())?, attributes })))
            }
            Class::Shard => {
                let local = shard::local_of(value)?;
                let index = self.leaf(&local, Class::of_sent(&local)?)?;
                Ok(Node::Shard(index, shard::placement(value, &self.arrays[index].leaf().shape)?.into()))
            }
            class if class.is_array() => self.leaf(value, class).map(Node::Leaf),
            class if self.ties.is_some() && self.may_be_shared(value) => self.share(value, class),
            class => self.inside(value, |packer| packer.container(value, class)),
        }
    }

    fn may_be_shared(&self, container: &Bound<'py, PyAny>) -> bool {
        // An object's item may be reached through its attributes too, by the same reference.
        // SAFETY: it is alive. One reference is the caller's, and one its parent's.
        self.open_objects > 0 || !self.open.is_empty() && unsafe { Py_REFCNT(container.as_ptr()) } > 2
    }

    fn share(&mut self, value: &Bound<'py, PyAny>, class: Class) -> PyResult<Node> {
        let (address, depth) = (value.as_ptr().addr(), self.open.len());
        if let Some(&(index, height, _)) = self.seen.get(&address) {
            return self.reach(depth + height, value).map(|()| Node::Shared(index));
        }
        let before = std::mem::take(&mut self.deepest);
        let node = self.inside(value, |packer| packer.container(value, class))?;
        self.seen.insert(address, (self.shared.len(), self.deepest - depth, value.clone()));
        self.deepest = self.deepest.max(before);
        self.shared.push(node);
        Ok(Node::Shared(self.shared.len() - 1))
    }

    fn reach(&mut self, depth: usize, container: &Bound<'py, PyAny>) -> PyResult<()> {
        self.deepest = self.deepest.max(depth);
        if depth <= MOST_DEPTH && !self.open.iter().any(|open| open.is(container)) {
            return Ok(());
        }
        let name = type_name(container);
        Err(PyRecursionError::new_err(format!("a {name} contains itself, or nests over {MOST_DEPTH} deep")))
    }

    #[inline]
    fn leaf(&mut self, value: &Bound<'py, PyAny>, class: Class) -> PyResult<usize> {
        let mut array = Array::read(value, class, Access::Read, self.streams)?;
        if let Some(index) = self.ties.as_mut().and_then(|ties| ties.find(&self.arrays, &array)) {
            return Ok(index);
        }
        array.prepare(self.streams)?;
        self.arrays.push(array);
        Ok(self.arrays.len() - 1)
    }

    fn inside(
        &mut self,
        container: &Bound<'py, PyAny>,
        pack: impl FnOnce(&mut Self) -> PyResult<Node>,
    ) -> PyResult<Node> {
        self.reach(self.open.len() + 1, container)?;
        self.open.push(container.clone());
        let node = pack(self);
        self.open.pop();
        node
    }

    fn container(&mut self, value: &Bound<'py, PyAny>, class: Class) -> PyResult<Node> {
        let py = value.py();
        if class == Class::List || value.is_exact_instance_of::<PyTuple>() || value.is_exact_instance_of::<PyDict>() {
            return self.items(value, class, false);
        }
        let (name, is_ordered, attributes): (Option<String>, bool, Bound<PyDict>) =
            helper!(py, "classes", "describe").call1((value,))?.extract()?;
        let Some(name) = name else { return self.items(value, class, is_ordered) };
        // An object's items and attributes lie one level down.
        self.inside(attributes.as_any(), |packer| {
            packer.open_objects += 1;
            let (items, attributes) = (packer.items(value, class, is_ordered)?, packer.attributes(value, &attributes)?);
            packer.open_objects -= 1;
            Ok(Node::Object(Box::new(Object { class: name, items, attributes })))
        })
    }

    fn items(&mut self, value: &Bound<'py, PyAny>, class: Class, is_ordered: bool) -> PyResult<Node> {
        if class == Class::Mapping {
            let pairs = pairs_of(value)?.into_iter().map(|(name, item)| Ok((self.key(&name)?, self.node(&item)?)));
            return Ok(Node::Map { pairs: pairs.collect::<PyResult<_>>()?, is_ordered });
        }
        let items = value.try_iter()?.map(|item| self.node(&item?)).collect::<PyResult<_>>()?;
        Ok(if class == Class::List { Node::List(items) } else { Node::Tuple(items) })
    }

    fn attributes(&mut self, owner: &Bound<'py, PyAny>, attributes: &Bound<'py, PyDict>) -> PyResult<Node> {
        let py = owner.py();
        let pairs = attributes.iter().map(|(name, value)| {
            self.key(&name).and_then(|name| Ok((name, self.node(&value)?))).map_err(|error| {
                if !error.is_instance_of::<PyTypeError>(py) {
                    return error;
                }
                let (owner, why) = (type_name(owner), error.value(py));
                PyTypeError::new_err(format!(
                    "the attribute `{name}` of a {owner} cannot travel, so send only its items: {why}"
                ))
            })
        });
        Ok(Node::Map { pairs: pairs.collect::<PyResult<_>>()?, is_ordered: false })
    }

    fn key(&mut self, key: &Bound<'py, PyAny>) -> PyResult<Node> {
        let Ok(parts) = key.cast::<PyTuple>() else { return scalar(key) };
        self.inside(key, |packer| parts.iter().map(|part| packer.key(&part)).collect::<PyResult<_>>().map(Node::Tuple))
    }
}

/// A key of a target, at that depth in it.
pub(super) fn key_of(key: &Bound<PyAny>, depth: usize) -> PyResult<Node> {
    let Ok(parts) = key.cast::<PyTuple>() else { return scalar(key) };
    check_depth(depth)?;
    parts.iter().map(|part| key_of(&part, depth + 1)).collect::<PyResult<_>>().map(Node::Tuple)
}

/// A mapping's items as they are now.
pub(super) fn pairs_of<'py>(mapping: &Bound<'py, PyAny>) -> PyResult<Vec<(Bound<'py, PyAny>, Bound<'py, PyAny>)>> {
    match mapping.cast_exact::<PyDict>() {
        Ok(dict) => Ok(dict.iter().collect()),
        Err(_) => mapping.call_method0("items")?.try_iter()?.map(|pair| pair?.extract()).collect(),
    }
}

fn scalar(value: &Bound<PyAny>) -> PyResult<Node> {
    let bytes = |bytes: Bound<PyAny>| PyResult::Ok(bytes.cast::<PyBytes>()?.as_bytes().to_vec());
    if let Ok(text) = value.cast::<PyString>() {
        return Ok(Node::Text(match text.to_str() {
            Ok(text) => text.into(),
            Err(_) => bytes(text.call_method1("encode", ("utf-8", "surrogatepass"))?)?,
        }));
    }
    if let Ok(flag) = value.cast::<PyBool>() {
        return Ok(Node::Bool(flag.is_true()));
    }
    if value.is_instance_of::<PyInt>() {
        return value.extract().map(Node::Int).or_else(|_| {
            let len = value.call_method0("bit_length")?.extract::<usize>()? / 8 + 1;
            let signed = [("signed", true)].into_py_dict(value.py())?;
            bytes(value.call_method("to_bytes", (len, "little"), Some(&signed))?).map(Node::BigInt)
        });
    }
    match value.cast::<PyFloat>() {
        Ok(number) => Ok(Node::Float(number.value())),
        Err(_) if value.is_none() => Ok(Node::None),
        Err(_) => {
            let name = type_name(value);
            Err(PyTypeError::new_err(format!("a key must be a string, a number or a tuple of them, not a {name}")))
        }
    }
}
