//! Matching a message with a value that the caller already has.

use pyo3::exceptions::PyRecursionError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList};
use warpring::RawStream;
use warpring::bindings::{Incoming, Leaf, MOST_DEPTH, Node, Part, copy_part};

use super::array::Ties;
use super::pack::pairs_of;
use super::{Access, Array, Class, Streams, blank, build, finished, helper, shard, type_name};
use crate::errors::{Mismatch, Outcome};

type Value<'py> = Bound<'py, PyAny>;

/// How a message may differ from its target.
#[derive(Clone, Copy)]
pub struct Leeway {
    /// An array's type of floats.
    pub casts: bool,
    /// A mapping may have only some of the target's keys.
    pub is_partial: bool,
}

/// A value as it was read before its message came, so that the two sides' work overlaps.
pub struct Target<'py> {
    value: Value<'py>,
    contents: Contents<'py>,
}

enum Contents<'py> {
    Scalar,
    /// It is an error only if the message has an array there, and the target cannot be replaced.
    Array(PyResult<Array<'py>>),
    /// A `DTensor`'s local shard, and its placement.
    Shard(Box<Target<'py>>, String),
    Sequence(Vec<Target<'py>>),
    Mapping(Vec<(Value<'py>, Target<'py>)>),
}

impl<'py> Target<'py> {
    #[inline]
    pub fn read(value: Value<'py>, streams: &Streams) -> PyResult<Self> {
        Self::read_at(value, streams, 0)
    }

    fn read_at(value: Value<'py>, streams: &Streams, depth: usize) -> PyResult<Self> {
        if depth > MOST_DEPTH {
            return Err(PyRecursionError::new_err(format!(
                "the target contains itself, or nests over {MOST_DEPTH} deep"
            )));
        }
        let inner = |item| Self::read_at(item, streams, depth + 1);
        let contents = match Class::of(&value)? {
            Class::Scalar => Contents::Scalar,
            Class::Shard => {
                let (local, placement) = shard::split(&value)?;
                Contents::Shard(Self::read_at(local, streams, depth)?.into(), placement)
            }
            Class::List | Class::Tuple => {
                Contents::Sequence(value.try_iter()?.map(|item| inner(item?)).collect::<PyResult<_>>()?)
            }
            Class::Mapping => {
                let pairs = pairs_of(&value)?.into_iter().map(|(key, item)| Ok((key, inner(item)?)));
                Contents::Mapping(pairs.collect::<PyResult<_>>()?)
            }
            class => Contents::Array(match Array::read(&value, class, Access::Write, streams) {
                // A signal handler's exception must not wait for the message.
                Err(error) if depth == 0 || !error.is_instance_of::<pyo3::exceptions::PyTypeError>(value.py()) => {
                    return Err(error);
                }
                array => array,
            }),
        };
        Ok(Self { value, contents })
    }

    /// The target if it is one array, which a header can describe.
    #[inline]
    pub fn lone_array(&mut self) -> Option<&mut Array<'py>> {
        let Contents::Array(Ok(array)) = &mut self.contents else { return None };
        array.leaf().header(None).map(|_| array)
    }

    /// Changes nothing yet, so a mismatch leaves the target as it is.
    pub fn plan<'a>(self, incoming: &'a Incoming, leeway: Leeway, streams: &'a Streams) -> PyResult<Filling<'a, 'py>> {
        let leaves = &*incoming.manifest.leaves;
        if !incoming.is_container() && !matches!(self.contents, Contents::Array(_) | Contents::Shard(..)) {
            return Err(Mismatch::new_err(format!(
                "expected a {}, but the message is {}",
                type_name(&self.value),
                leaves[0]
            )));
        }
        let (py, ties) = (self.value.py(), Ties::with_capacity(leaves.len()));
        let (arrays, sources) = (Vec::with_capacity(leaves.len()), Vec::with_capacity(leaves.len()));
        let (assignments, versions, shards) = Default::default();
        let mut filling = Filling { py, leaves, leeway, streams, arrays, sources, ties, assignments, versions, shards };
        filling.visit(&incoming.manifest.root, self, None).map_err(|stop| match stop {
            Stop::Failed(error) => error,
            Stop::Differs { path, expected, found } => {
                Mismatch::new_err(format!("at target{path}: expected {expected}, but the message has {found}"))
            }
        })?;
        Ok(filling)
    }
}

enum Stop {
    Failed(PyErr),
    Differs { path: String, expected: String, found: String },
}

impl From<PyErr> for Stop {
    fn from(error: PyErr) -> Self {
        Self::Failed(error)
    }
}

fn differs<T>(expected: impl ToString, found: impl ToString) -> Result<T, Stop> {
    Err(Stop::Differs { path: String::new(), expected: expected.to_string(), found: found.to_string() })
}

#[derive(Clone, Copy)]
enum Key<'a, 'py> {
    Index(usize),
    Name(&'a Value<'py>),
}

/// A container, and a place in it.
type Parent<'a, 'py> = Option<(&'a Value<'py>, Key<'a, 'py>)>;

enum Assigned<'py> {
    Scalar(Value<'py>),
    /// An index into the arrays.
    Array(usize),
}

pub struct Filling<'a, 'py> {
    py: Python<'py>,
    leaves: &'a [Leaf],
    leeway: Leeway,
    streams: &'a Streams,
    pub arrays: Vec<Array<'py>>,
    /// The leaf that fills each array.
    sources: Vec<usize>,
    ties: Ties,
    /// A container, a key, and what goes there.
    assignments: Vec<(Value<'py>, Value<'py>, Assigned<'py>)>,
    /// A `state_dict`, and the versions of its modules that go with the new values.
    versions: Vec<(Value<'py>, Value<'py>)>,
    /// Autograd counts a `DTensor`'s changes apart from its shard's.
    shards: Vec<Value<'py>>,
}

impl<'py> Filling<'_, 'py> {
    fn visit(&mut self, node: &Node, target: Target<'py>, parent: Parent<'_, 'py>) -> Result<(), Stop> {
        let Target { value, contents } = target;
        match (node.bare(), contents) {
            (Node::Leaf(index), Contents::Array(array)) => self.visit_leaf(*index, &value, array, parent),
            (Node::Leaf(_), Contents::Shard(local, placement)) => {
                let sent = shard::placement_in(self.py, node)?;
                if sent != placement {
                    return differs(placement, sent);
                }
                self.shards.push(value);
                self.visit(node, *local, None)
            }
            (Node::Leaf(index), _) => differs(format_args!("a {}", type_name(&value)), &self.leaves[*index]),
            (Node::List(items) | Node::Tuple(items), Contents::Sequence(targets)) => {
                if items.len() != targets.len() {
                    return differs(format_args!("{} items", targets.len()), items.len());
                }
                let mut places = items.iter().zip(targets).enumerate();
                places
                    .try_for_each(|(index, (item, target))| self.visit_inside(item, target, &value, Key::Index(index)))
            }
            (Node::Map { pairs, .. }, Contents::Mapping(targets)) => {
                if pairs.len() == targets.len() {
                    self.note_versions(node, &value)?;
                }
                self.visit_mapping(pairs, &value, targets)
            }
            (Node::List(_), _) => differs(format_args!("a {}", type_name(&value)), "a list"),
            (Node::Tuple(_), _) => differs(format_args!("a {}", type_name(&value)), "a tuple"),
            (Node::Map { .. }, _) => differs(format_args!("a {}", type_name(&value)), "a dict"),
            (scalar, contents) => {
                let sent = build(self.py, scalar, &[], false)?;
                match (contents, self.replaceable(parent)?) {
                    (Contents::Scalar, Some((container, key))) => {
                        self.assignments.push((container, key, Assigned::Scalar(sent)))
                    }
                    (Contents::Scalar, None) if value.eq(&sent)? => {}
                    (Contents::Scalar, None) => {
                        return differs(format_args!("{value:?}, which cannot be replaced"), format_args!("{sent:?}"));
                    }
                    _ => return differs(format_args!("a {}", type_name(&value)), format_args!("{sent:?}")),
                }
                Ok(())
            }
        }
    }

    fn visit_inside(
        &mut self,
        node: &Node,
        target: Target<'py>,
        container: &Value<'py>,
        key: Key<'_, 'py>,
    ) -> Result<(), Stop> {
        let mut visited = self.visit(node, target, Some((container, key)));
        if let Err(Stop::Differs { path, .. }) = &mut visited {
            *path = match key {
                Key::Index(index) => format!("[{index}]{path}"),
                Key::Name(name) => format!("[{name:?}]{path}"),
            };
        }
        visited
    }

    fn visit_mapping(
        &mut self,
        pairs: &[(Node, Node)],
        mapping: &Value<'py>,
        targets: Vec<(Value<'py>, Target<'py>)>,
    ) -> Result<(), Stop> {
        let (unmatched, mut extra, mut places) = (PyDict::new(self.py), Vec::new(), Vec::with_capacity(targets.len()));
        for (place, (key, _)) in pairs.iter().enumerate() {
            unmatched.set_item(build(self.py, key, &[], false)?, place)?;
        }
        for (key, _) in &targets {
            let place = unmatched.get_item(key)?.map(|place| place.extract::<usize>()).transpose()?;
            match place {
                Some(_) => unmatched.del_item(key)?,
                None if self.leeway.is_partial => {}
                None => extra.push(key.clone()),
            }
            places.push(place);
        }
        if !extra.is_empty() || !unmatched.is_empty() {
            let (ours, theirs) = (PyList::new(self.py, extra)?.get_slice(0, 5), unmatched.keys().get_slice(0, 5));
            if self.leeway.is_partial {
                return differs("only keys that it has", format_args!("the keys {theirs} too"));
            }
            return differs(format_args!("the keys {ours}"), format_args!("the keys {theirs} in their place"));
        }
        let mut children = targets.into_iter().zip(places).filter_map(|(target, place)| Some((target, place?)));
        children
            .try_for_each(|((key, target), place)| self.visit_inside(&pairs[place].1, target, mapping, Key::Name(&key)))
    }

    #[inline]
    fn visit_leaf(
        &mut self,
        index: usize,
        value: &Value<'py>,
        array: PyResult<Array<'py>>,
        parent: Parent<'_, 'py>,
    ) -> Result<(), Stop> {
        let leaf = &self.leaves[index];
        let is_immutable =
            value.is_instance_of::<PyBytes>() || array.as_ref().is_ok_and(|array| array.class == Class::NumPyScalar);
        if is_immutable && let Some((container, key)) = self.replaceable(parent)? {
            self.assignments.push((container, key, Assigned::Array(self.arrays.len())));
            self.arrays.push(blank(self.py, leaf, self.streams)?);
            self.sources.push(index);
            return Ok(());
        }
        let mut array = array?;
        let to_cast = (!array.leaf().is_filled_by(leaf)).then_some(leaf);
        if to_cast.is_some() && !(self.leeway.casts && array.can_cast(leaf)?) {
            return differs(array.leaf(), leaf);
        }
        match self.ties.find(&self.arrays, &array) {
            Some(tied) if self.sources[tied] == index => {}
            // As in `load_state_dict`, the last of several values for one tensor wins.
            Some(tied) => {
                array.prepare_for(to_cast, self.streams)?;
                (self.arrays[tied], self.sources[tied]) = (array, index);
            }
            None => {
                array.prepare_for(to_cast, self.streams)?;
                self.arrays.push(array);
                self.sources.push(index);
            }
        }
        Ok(())
    }

    fn replaceable(&self, parent: Parent<'_, 'py>) -> PyResult<Option<(Value<'py>, Value<'py>)>> {
        Ok(match parent {
            Some((list, Key::Index(index))) if list.is_instance_of::<PyList>() => {
                Some((list.clone(), index.into_pyobject(self.py)?.into_any()))
            }
            Some((mapping, Key::Name(name)))
                if mapping.is_instance(helper!(self.py, "classes", "MutableMapping"))? =>
            {
                Some((mapping.clone(), name.clone()))
            }
            _ => None,
        })
    }

    fn note_versions(&mut self, node: &Node, mapping: &Value<'py>) -> PyResult<()> {
        if let Node::Object(object) = node
            && let Node::Map { pairs, .. } = &object.attributes
            && let Some((_, versions)) =
                pairs.iter().find(|(name, _)| matches!(name, Node::Text(name) if name == b"_metadata"))
            && mapping.hasattr("_metadata")?
        {
            self.versions.push((mapping.clone(), build(self.py, versions, &[], false)?));
        }
        Ok(())
    }

    /// Where each leaf goes, and the copies that then fill the other arrays for which one leaf was sent.
    pub fn routes(&self) -> (Vec<Part>, Vec<Repeat>) {
        let (mut targets, mut repeats): (Vec<_>, _) =
            (self.leaves.iter().map(|leaf| Part::Gap(leaf.len)).collect(), Vec::new());
        for (array, &leaf) in self.arrays.iter().zip(&self.sources) {
            match targets[leaf] {
                Part::Gap(_) => targets[leaf] = array.part(),
                first => repeats.push(Repeat(first, array.part())),
            }
        }
        (targets, repeats)
    }

    /// Once the arrays are filled.
    pub fn finish(self) -> PyResult<()> {
        if !self.shards.is_empty() {
            helper!(self.py, "tensors", "mark_overwritten").call1((&self.shards,))?;
        }
        for (container, key, assigned) in self.assignments {
            container.set_item(
                key,
                match assigned {
                    Assigned::Scalar(value) => value,
                    Assigned::Array(index) => finished(&self.leaves[self.sources[index]], &self.arrays[index].value)?,
                },
            )?;
        }
        self.versions.into_iter().try_for_each(|(mapping, versions)| mapping.setattr("_metadata", versions))
    }
}

/// A copy from the array that a leaf has filled to another.
pub struct Repeat(Part, Part);

impl Repeat {
    /// # Safety
    /// Both arrays must stay until the copy has run.
    pub unsafe fn run(&self, streams: &Streams, stream: &RawStream) -> Outcome {
        // SAFETY: the caller's promise.
        Ok(unsafe { copy_part(streams.gpu(), stream, self.0, self.1) }?)
    }
}

/// So that autograd refuses a saved tensor that a receive changes.
#[inline]
pub fn mark_overwritten(py: Python, arrays: &[Array]) -> PyResult<()> {
    let tensors = arrays.iter().filter(|array| array.class == Class::Tensor && array.is_callers_target());
    let tensors: Vec<_> = tensors.map(|array| &array.value).collect();
    if tensors.is_empty() { Ok(()) } else { helper!(py, "tensors", "mark_overwritten").call1((tensors,)).map(drop) }
}
