//! The arrays of a value that is to be assembled.

use pyo3::prelude::*;
use warpring::bindings::{KeyPath, Node, Placement, Wanted};

use super::fill::check_depth;
use super::pack::{key_of, pairs_of};
use super::{Access, Array, Class, Streams, mark_overwritten, shard, type_name};
use crate::errors::{Failure, Outcome, invalid};
use crate::frameworks::helper;

#[derive(Default)]
pub struct Wants<'py> {
    pub wanted: Vec<Wanted>,
    /// They own its memory.
    pub arrays: Vec<Array<'py>>,
    dtensors: Vec<Bound<'py, PyAny>>,
}

impl<'py> Wants<'py> {
    pub fn of(target: &Bound<'py, PyAny>, streams: &Streams) -> Outcome<Self> {
        let mut wants = Self::default();
        wants.visit(target, KeyPath::default(), streams, 0).map(|()| wants)
    }

    fn visit(&mut self, value: &Bound<'py, PyAny>, path: KeyPath, streams: &Streams, depth: usize) -> Outcome {
        check_depth(depth)?;
        let mut inner = |key: Node, item| self.visit(&item, path.with(&key), streams, depth + 1);
        match Class::of(value)? {
            Class::Scalar | Class::Constant => Ok(()),
            Class::List | Class::Tuple => {
                (0..).zip(value.try_iter()?).try_for_each(|(index, item)| inner(Node::Int(index), item?))
            }
            Class::Mapping => {
                pairs_of(value)?.into_iter().try_for_each(|(key, item)| inner(key_of(&key, depth)?, item))
            }
            class => self.add(value, class, path, streams),
        }
    }

    fn add(&mut self, value: &Bound<'py, PyAny>, class: Class, path: KeyPath, streams: &Streams) -> Outcome {
        let local = if class == Class::Shard { shard::local_of(value)? } else { value.clone() };
        let array = Array::read(&local, Class::of(&local)?, Access::Write, streams)?;
        let (found, leaf) = (&array.placement, array.leaf().clone());
        let refusal = |why| -> Failure { invalid(format!("target{path} is a {} that {why}", type_name(&local))) };
        if found.is_read_only {
            return Err(refusal("is read-only"));
        }
        if found.pending != [false; 2] {
            return Err(refusal("has yet to be conjugated or negated"));
        }
        let strides = array.strides_in_bytes();
        if strides.as_ref().is_some_and(|strides| strides.len() != leaf.shape.len()) {
            return Err(refusal("has gaps, and no known type"));
        }
        let placement =
            if class == Class::Shard { shard::placement(value, &leaf.shape)? } else { Placement::whole(&leaf.shape) };
        let (address, gpu, strides) = (found.address, found.gpu, strides.map(Into::into));
        self.wanted.push(Wanted { path, leaf, placement, address, strides, gpu });
        self.arrays.push(array);
        self.dtensors.extend(shard::is_dtensor(value, class).then(|| value.clone()));
        Ok(())
    }

    pub fn mark_overwritten(&self, py: Python) -> PyResult<()> {
        if !self.dtensors.is_empty() {
            helper!(py, "tensors", "mark_overwritten").call1((&self.dtensors,))?;
        }
        mark_overwritten(py, &self.arrays)
    }
}
