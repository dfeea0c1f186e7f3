//! From a value to a message.

use pyo3::exceptions::{PyRecursionError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBool, PyBytes, PyDict, PyFloat, PyInt, PyString, PyTuple};
use warpring::bindings::{MOST_DEPTH, Manifest, Node, Object, Outgoing};

use super::array::Ties;
use super::{Access, Array, Class, Streams, helper, shard, type_name};
use crate::errors::Outcome;

/// A long list may hold only scalars.
const MOST_RESERVED: usize = 1 << 16;

pub struct Packed<'py> {
    pub message: Outgoing,
    /// They own the memory of the message's parts.
    pub arrays: Vec<Array<'py>>,
}

impl<'py> Packed<'py> {
    /// With `keeps_ties`, arrays that are the same memory travel once, and arrive as one.
    #[inline]
    pub fn new(value: &Bound<'py, PyAny>, tag: Option<u64>, keeps_ties: bool, streams: &Streams) -> Outcome<Self> {
        let class = Class::of(value)?;
        // Growing these costs a long list a tenth of its time.
        let likely = if class == Class::List { value.len()?.min(MOST_RESERVED) } else { 0 };
        let ties = (keeps_ties && !class.is_array()).then(|| Ties::with_capacity(likely));
        let mut packer = Packer { streams, arrays: Vec::with_capacity(likely), ties, open: Vec::new() };
        let (root, arrays) = (packer.node(value)?, packer.arrays);
        let manifest = Manifest { root, leaves: arrays.iter().map(|array| array.leaf().clone()).collect() };
        Ok(Self { message: Outgoing::new(&manifest, arrays.iter().map(Array::part).collect(), tag)?, arrays })
    }
}

struct Packer<'a, 'py> {
    streams: &'a Streams,
    arrays: Vec<Array<'py>>,
    ties: Option<Ties>,
    /// The containers that enclose the value in hand.
    open: Vec<Bound<'py, PyAny>>,
}

impl<'py> Packer<'_, 'py> {
    fn node(&mut self, value: &Bound<'py, PyAny>) -> PyResult<Node> {
        match Class::of(value)? {
            Class::Scalar => scalar(value),
            Class::Shard => {
                let (local, placement) = shard::split(value)?;
                Ok(shard::node(self.leaf(&local, Class::of(&local)?)?, &placement))
            }
            class if class.is_array() => self.leaf(value, class),
            class => self.inside(value, |packer| packer.container(value, class)),
        }
    }

    #[inline]
    fn leaf(&mut self, value: &Bound<'py, PyAny>, class: Class) -> PyResult<Node> {
        let mut array = Array::read(value, class, Access::Read, self.streams)?;
        if let Some(index) = self.ties.as_mut().and_then(|ties| ties.find(&self.arrays, &array)) {
            return Ok(Node::Leaf(index));
        }
        array.prepare(self.streams)?;
        self.arrays.push(array);
        Ok(Node::Leaf(self.arrays.len() - 1))
    }

    fn inside(
        &mut self,
        container: &Bound<'py, PyAny>,
        pack: impl FnOnce(&mut Self) -> PyResult<Node>,
    ) -> PyResult<Node> {
        if self.open.len() >= MOST_DEPTH || self.open.iter().any(|open| open.is(container)) {
            let name = type_name(container);
            return Err(PyRecursionError::new_err(format!(
                "a {name} contains itself, or nests over {MOST_DEPTH} deep"
            )));
        }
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
            let (items, attributes) = (packer.items(value, class, is_ordered)?, packer.attributes(&attributes)?);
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

    /// One that cannot go is left out, since the items are what was sent.
    fn attributes(&mut self, attributes: &Bound<'py, PyDict>) -> PyResult<Node> {
        let (py, mut pairs) = (attributes.py(), Vec::new());
        for (name, value) in attributes {
            let before = self.arrays.len();
            match self.key(&name).and_then(|name| Ok((name, self.node(&value)?))) {
                Ok(pair) => pairs.push(pair),
                Err(error)
                    if error.is_instance_of::<PyTypeError>(py) || error.is_instance_of::<PyRecursionError>(py) =>
                {
                    self.arrays.truncate(before)
                }
                Err(error) => return Err(error),
            }
        }
        Ok(Node::Map { pairs, is_ordered: false })
    }

    fn key(&mut self, key: &Bound<'py, PyAny>) -> PyResult<Node> {
        let Ok(parts) = key.cast::<PyTuple>() else { return scalar(key) };
        self.inside(key, |packer| parts.iter().map(|part| packer.key(&part)).collect::<PyResult<_>>().map(Node::Tuple))
    }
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
