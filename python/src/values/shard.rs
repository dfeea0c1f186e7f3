//! A `DTensor` in a message: its local shard, under a class that says which part of the whole that is.

use pyo3::prelude::*;
use warpring::bindings::{Node, Object};

use crate::frameworks::helper;

/// No module has this name, so `recv` gives the plain shard.
const CLASS_PREFIX: &str = "shard::";

/// The local shard, and its placement.
pub(super) fn split<'py>(tensor: &Bound<'py, PyAny>) -> PyResult<(Bound<'py, PyAny>, String)> {
    let py = tensor.py();
    let placement = helper!(py, "shards", "placement_of").call1((tensor,))?.extract()?;
    Ok((helper!(py, "shards", "local_of").call1((tensor,))?, placement))
}

pub(super) fn node(local: Node, placement: &str) -> Node {
    let attributes = Node::Map { pairs: Vec::new(), is_ordered: false };
    Node::Object(Box::new(Object { class: format!("{CLASS_PREFIX}{placement}"), items: local, attributes }))
}

/// A plain array is a whole tensor.
pub(super) fn placement_in(py: Python, node: &Node) -> PyResult<String> {
    let class = if let Node::Object(object) = node { object.class.strip_prefix(CLASS_PREFIX) } else { None };
    class.map_or_else(|| helper!(py, "shards", "REPLICATED").extract(), |placement| Ok(placement.into()))
}
