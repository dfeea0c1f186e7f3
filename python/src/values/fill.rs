//! Matching a message with a value that the caller already has.

use foldhash::HashSet;
use pyo3::exceptions::PyRecursionError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString};
use warpring::RawStream;
use warpring::bindings::{Incoming, Leaf, MOST_DEPTH, Manifest, Node, Object, Part, Placement, copy_part};

use super::array::Ties;
use super::pack::pairs_of;
use super::unpack::Builder;
use super::{Access, Array, Class, Streams, blank, finished, shard, type_name};
use crate::errors::Outcome;
use crate::exceptions::Mismatch;
use crate::frameworks::helper;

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
    /// Its local array, and where that lies.
    Shard(Box<(Array<'py>, Placement)>),
    Sequence(Vec<Target<'py>>),
    Mapping(Vec<(Value<'py>, Target<'py>)>),
}

pub(super) fn check_depth(depth: usize) -> PyResult<()> {
    if depth <= MOST_DEPTH {
        return Ok(());
    }
    Err(PyRecursionError::new_err(format!("the target contains itself, or nests over {MOST_DEPTH} deep")))
}

impl<'py> Target<'py> {
    #[inline]
    pub fn read(value: Value<'py>, streams: &Streams) -> PyResult<Self> {
        Self::read_at(value, streams, 0)
    }

    fn read_at(value: Value<'py>, streams: &Streams, depth: usize) -> PyResult<Self> {
        check_depth(depth)?;
        let inner = |item| Self::read_at(item, streams, depth + 1);
        let contents = match Class::of(&value)? {
            Class::Scalar | Class::Constant => Contents::Scalar,
            Class::Shard => {
                let local = shard::local_of(&value)?;
                let array = Array::read(&local, Class::of(&local)?, Access::Write, streams)?;
                let placement = shard::placement(&value, &array.leaf().shape)?;
                Contents::Shard((array, placement).into())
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
        let ((assignments, shards, visited), manifest) = (Default::default(), &incoming.manifest);
        let builder = Builder::new(py, &manifest.shared, &[], false);
        let mut filling = Filling {
            py,
            manifest,
            leaves,
            builder,
            leeway,
            streams,
            arrays,
            sources,
            ties,
            assignments,
            shards,
            visited,
        };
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
    Attribute(&'a Value<'py>),
}

/// A place that can be given a new value.
enum Place<'py> {
    Item(Value<'py>, Value<'py>),
    Attribute(Value<'py>, Value<'py>),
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
    manifest: &'a Manifest,
    leaves: &'a [Leaf],
    builder: Builder<'a, 'py>,
    leeway: Leeway,
    streams: &'a Streams,
    pub arrays: Vec<Array<'py>>,
    /// The leaf that fills each array.
    sources: Vec<usize>,
    ties: Ties,
    assignments: Vec<(Place<'py>, Assigned<'py>)>,
    /// Those that are `DTensor`s.
    shards: Vec<Value<'py>>,
    /// Each shared container that has been matched, with the address of its target.
    visited: HashSet<(usize, usize)>,
}

impl<'py> Filling<'_, 'py> {
    fn visit(&mut self, node: &Node, target: Target<'py>, parent: Parent<'_, 'py>) -> Result<(), Stop> {
        if matches!(*node, Node::Shared(index) if !self.visited.insert((index, target.value.as_ptr().addr()))) {
            return Ok(());
        }
        let (node, value) = (self.manifest.resolve(node), target.value.clone());
        self.visit_items(node, target, parent)?;
        if let Node::Object(object) = node { self.visit_attributes(object, &value) } else { Ok(()) }
    }

    fn visit_items(&mut self, node: &Node, target: Target<'py>, parent: Parent<'_, 'py>) -> Result<(), Stop> {
        let Target { value, contents } = target;
        match (node.bare(), contents) {
            (Node::Leaf(index) | Node::Shard(index, _), Contents::Array(array)) => {
                self.visit_leaf(*index, &value, array, parent)
            }
            (node @ (Node::Leaf(index) | Node::Shard(index, _)), Contents::Shard(shard)) => {
                let ((array, placement), whole) = (*shard, Placement::whole(&self.leaves[*index].shape));
                let sent = if let Node::Shard(_, sent) = node { sent } else { &whole };
                if !sent.is_same(&placement) {
                    return differs(placement, sent);
                }
                self.shards.extend(shard::is_dtensor(&value, Class::Shard).then_some(value));
                self.visit_leaf(*index, &array.value.clone(), Ok(array), None)
            }
            (Node::Leaf(index) | Node::Shard(index, _), _) => {
                differs(format_args!("a {}", type_name(&value)), &self.leaves[*index])
            }
            (Node::List(items) | Node::Tuple(items), Contents::Sequence(targets)) => {
                if items.len() != targets.len() {
                    return differs(format_args!("{} items", targets.len()), items.len());
                }
                let mut places = items.iter().zip(targets).enumerate();
                places
                    .try_for_each(|(index, (item, target))| self.visit_inside(item, target, &value, Key::Index(index)))
            }
            (Node::Map { pairs, .. }, Contents::Mapping(targets)) => self.visit_mapping(pairs, &value, targets),
            (Node::List(_), _) => differs(format_args!("a {}", type_name(&value)), "a list"),
            (Node::Tuple(_), _) => differs(format_args!("a {}", type_name(&value)), "a tuple"),
            (Node::Map { .. }, _) => differs(format_args!("a {}", type_name(&value)), "a dict"),
            (_, contents) => {
                let sent = self.builder.build(node)?;
                match (contents, self.replaceable(parent)?) {
                    (Contents::Scalar, Some(place)) => self.assignments.push((place, Assigned::Scalar(sent))),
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
                Key::Attribute(name) => format!(".{name}{path}"),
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
            unmatched.set_item(self.builder.build(key)?, place)?;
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
        if is_immutable && let Some(place) = self.replaceable(parent)? {
            self.assignments.push((place, Assigned::Array(self.arrays.len())));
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

    fn replaceable(&self, parent: Parent<'_, 'py>) -> PyResult<Option<Place<'py>>> {
        Ok(match parent {
            Some((list, Key::Index(index))) if list.is_instance_of::<PyList>() => {
                Some(Place::Item(list.clone(), index.into_pyobject(self.py)?.into_any()))
            }
            Some((mapping, Key::Name(name)))
                if mapping.is_instance(helper!(self.py, "classes", "MutableMapping"))? =>
            {
                Some(Place::Item(mapping.clone(), name.clone()))
            }
            Some((owner, Key::Attribute(name))) => Some(Place::Attribute(owner.clone(), name.clone())),
            _ => None,
        })
    }

    /// The items have matched.
    fn visit_attributes(&mut self, object: &Object, owner: &Value<'py>) -> Result<(), Stop> {
        let sent_fields = object.class.splitn(3, ':').nth(2).filter(|_| matches!(object.items, Node::Tuple(_)));
        if let Some(sent) = sent_fields.filter(|sent| !sent.is_empty())
            && let Some(fields) = owner.getattr_opt("_fields")?
            && let fields = fields.extract::<Vec<String>>()?.join(",")
            && fields != sent
        {
            return differs(format_args!("the fields {fields}"), sent);
        }
        let mut attributes = object.own_attributes(self.manifest).peekable();
        if attributes.peek().is_none() {
            return Ok(());
        }
        let own = helper!(self.py, "classes", "attributes_of").call1((owner,))?;
        for (name, node) in attributes {
            let key = PyString::new(self.py, &String::from_utf8_lossy(name)).into_any();
            match (own.call_method1("get", (&key, &own))?, &object.items) {
                (found, _) if found.is(&own) && object.implies(name, node) => {}
                (found, _) if found.is(&own) => return differs(format_args!("no attribute `{key}`"), "one"),
                // The versions of a `state_dict`'s modules go with the new values, if all of those are new.
                (_, Node::Map { pairs, .. }) if name == b"_metadata" => {
                    if pairs.len() == owner.len()? {
                        let versions = Assigned::Scalar(self.builder.build(node)?);
                        self.assignments.push((Place::Attribute(owner.clone(), key), versions));
                    }
                }
                (found, _) => {
                    self.visit_inside(node, Target::read(found, self.streams)?, owner, Key::Attribute(&key))?
                }
            }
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

    /// Once the arrays are filled. It may be repeated.
    pub fn finish(&self) -> PyResult<()> {
        if !self.shards.is_empty() {
            helper!(self.py, "tensors", "mark_overwritten").call1((&self.shards,))?;
        }
        self.assignments.iter().try_for_each(|(place, assigned)| {
            let value = match *assigned {
                Assigned::Scalar(ref value) => value.clone(),
                Assigned::Array(index) => finished(&self.leaves[self.sources[index]], &self.arrays[index].value)?,
            };
            match place {
                Place::Item(container, key) => container.set_item(key, value),
                Place::Attribute(owner, name) => {
                    helper!(self.py, "classes", "set_attribute").call1((owner, name, value)).map(drop)
                }
            }
        })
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
