//! A value's structure, and where its leaves lie in its message.

use super::{Kind, Leaf, Placement, codec};
use crate::memory::Part;
use crate::{DType, Error, Header, Result, RingInfo};

/// How deeply containers may nest. It bounds every recursion over a peer's manifest.
pub const MOST_DEPTH: usize = 500;
/// A GPU copies fastest between addresses that are equally far from a multiple of this.
const LEAF_ALIGNMENT: usize = 16;
/// The manifest's own length comes first.
const LENGTH_BYTES: usize = size_of::<u64>();

#[derive(Debug, Clone, PartialEq)]
pub enum Node {
    None,
    Bool(bool),
    Int(i64),
    /// Two's complement, with the low byte first.
    BigInt(Vec<u8>),
    Float(f64),
    /// UTF-8, but for the lone surrogates that Python allows.
    Text(Vec<u8>),
    /// An index into the manifest's leaves. Tied arrays share one.
    Leaf(usize),
    /// A leaf that is part of a larger array.
    Shard(usize, Box<Placement>),
    List(Vec<Node>),
    Tuple(Vec<Node>),
    Map {
        pairs: Vec<(Node, Node)>,
        is_ordered: bool,
    },
    Object(Box<Object>),
    /// An index into the manifest's shared containers.
    Shared(usize),
}

/// A tuple or a map of a class of its own, or with attributes. A receiver that lacks the class takes the items,
/// if they are all that there is to it.
#[derive(Debug, Clone, PartialEq)]
pub struct Object {
    pub class: String,
    pub items: Node,
    pub attributes: Node,
}

impl Object {
    /// Each name and value, but for a mapping that only stores the items, as in a `UserDict`.
    pub fn own_attributes<'a>(&'a self, manifest: &'a Manifest) -> impl Iterator<Item = (&'a [u8], &'a Node)> {
        let is_storage = |value: &Node| {
            let items = self.items.pairs();
            matches!(manifest.resolve(value), Node::Map { pairs, .. } if pairs == items && !self.is_tuple())
        };
        let named =
            |(name, value): &'a (Node, Node)| if let Node::Text(name) = name { Some((&**name, value)) } else { None };
        self.attributes.pairs().iter().filter_map(named).filter(move |(_, value)| !is_storage(value))
    }

    /// Whether the items, with no class, say all that this attribute does.
    pub fn implies(&self, name: &[u8], value: &Node) -> bool {
        let is_item = |(key, item): &(Node, Node)| matches!(key, Node::Text(key) if key == name) && item == value;
        // These two say only how to load a `state_dict`, and what a missing key gives.
        *value == Node::None
            || matches!(name, b"_metadata" | b"default_factory")
            || self.items.pairs().iter().any(is_item)
    }

    /// An attribute that a receiver with no such class would lose.
    pub fn state(&self, manifest: &Manifest) -> Option<String> {
        let lost = self.own_attributes(manifest).find(|(name, value)| !self.implies(name, value));
        lost.map(|(name, _)| String::from_utf8_lossy(name).into())
    }

    fn is_tuple(&self) -> bool {
        matches!(self.items, Node::Tuple(_))
    }
}

impl Node {
    /// Without its class, if it has one.
    pub fn bare(&self) -> &Self {
        if let Self::Object(object) = self { object.items.bare() } else { self }
    }

    fn pairs(&self) -> &[(Self, Self)] {
        if let Self::Map { pairs, .. } = self { pairs } else { &[] }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Manifest {
    pub root: Node,
    pub leaves: Vec<Leaf>,
    /// The containers that may be in several places. Each names only earlier ones.
    pub shared: Vec<Node>,
}

impl Manifest {
    pub fn of_leaf(leaf: Leaf) -> Self {
        Self { root: Node::Leaf(0), leaves: vec![leaf], shared: Vec::new() }
    }

    pub fn resolve<'a>(&'a self, node: &'a Node) -> &'a Node {
        if let Node::Shared(index) = node { self.resolve(&self.shared[*index]) } else { node }
    }

    /// Tries `check` on each of its objects.
    pub fn check_objects<E>(&self, check: &mut impl FnMut(&Object) -> Result<(), E>) -> Result<(), E> {
        fn visit<E>(node: &Node, check: &mut impl FnMut(&Object) -> Result<(), E>) -> Result<(), E> {
            match node {
                Node::List(items) | Node::Tuple(items) => items.iter().try_for_each(|item| visit(item, check)),
                Node::Map { pairs, .. } => pairs.iter().try_for_each(|(_, value)| visit(value, check)),
                Node::Object(object) => {
                    check(object)?;
                    visit(&object.items, check).and_then(|()| visit(&object.attributes, check))
                }
                _ => Ok(()),
            }
        }
        self.shared.iter().chain([&self.root]).try_for_each(|node| visit(node, check))
    }
}

/// `parts` with the gaps that put each at a multiple of 16, after `start`. Gives the
/// whole length too.
fn lay_out(start: Part, parts: impl IntoIterator<Item = Part>) -> (Vec<Part>, usize) {
    let parts = parts.into_iter();
    let (mut laid, mut len) = (Vec::with_capacity(parts.size_hint().0 + 2), start.len());
    laid.extend((len > 0).then_some(start));
    for part in parts {
        let gap = len.wrapping_neg() % LEAF_ALIGNMENT;
        laid.extend((gap > 0).then_some(Part::Gap(gap)));
        laid.push(part);
        len = len.saturating_add(gap).saturating_add(part.len());
    }
    (laid, len)
}

/// A message that is ready to send.
pub struct Outgoing {
    pub header: Header,
    /// They point into the leaves' memory, and into `encoded`.
    pub parts: Vec<Part>,
    encoded: Vec<u8>,
}

impl Outgoing {
    /// `parts` are the leaves'. A value that is one leaf goes with no manifest, if a header can describe it.
    #[inline]
    pub fn new(manifest: &Manifest, parts: Vec<Part>, tag: Option<u64>) -> Result<Self> {
        if let (Node::Leaf(0), [leaf]) = (&manifest.root, &*manifest.leaves)
            && let Some(header) = leaf.header(tag)
        {
            return Ok(Self { header, parts, encoded: Vec::new() });
        }
        let mut encoded = codec::encode(manifest, vec![0; LENGTH_BYTES]);
        let length = (encoded.len() - LENGTH_BYTES) as u64;
        encoded[..LENGTH_BYTES].copy_from_slice(&length.to_le_bytes());
        let (parts, len) = lay_out(Part::Host { address: encoded.as_ptr() as usize, len: encoded.len() }, parts);
        // With a type, so that a container never passes for an array of the same length.
        let header = Header::elements(DType::U8, len)?.with_kind(Kind::Container as u8);
        Ok(Self { header: tag.map_or(header, |tag| header.with_tag(tag)), parts, encoded })
    }

    /// For a message that is sent as a copy.
    #[inline]
    pub fn check_fits(&self, ring: &RingInfo) -> Result<()> {
        ring.check_fits_manifest(self.encoded.len())
    }
}

/// A message that has begun to arrive, and is still in its ring.
pub struct Incoming {
    pub header: Header,
    pub manifest: Manifest,
    /// What lies before the first leaf.
    pub(crate) manifest_bytes: usize,
}

impl Incoming {
    /// `peek` copies the start of the message. It is asked for no more than the message or `room` holds.
    #[inline]
    pub fn read(
        header: Header,
        name: &str,
        room: usize,
        mut peek: impl FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        if Kind::of(&header) != Kind::Container {
            return Ok(Self { header, manifest: Manifest::of_leaf(Leaf::of(&header)), manifest_bytes: 0 });
        }
        let unreadable = |why: &dyn std::fmt::Display| Error::corrupt(name, format_args!("a manifest that {why}"));
        let (most, mut length) = (header.len().min(room), [0; LENGTH_BYTES]);
        peek(&mut length[..most.min(LENGTH_BYTES)])?;
        let manifest_bytes = (u64::from_le_bytes(length) as usize).saturating_add(LENGTH_BYTES);
        if manifest_bytes > most {
            return Err(unreadable(&"is longer than its message or its ring"));
        }
        let mut encoded = vec![0; manifest_bytes];
        peek(&mut encoded)?;
        let manifest = codec::decode(&encoded[LENGTH_BYTES..])
            .map_err(|why| unreadable(&format_args!("cannot be read: {why}")))?;
        let incoming = Self { header, manifest, manifest_bytes };
        let end = incoming.places().last().map_or(manifest_bytes, |(offset, leaf)| offset.saturating_add(leaf.len));
        if end == header.len() { Ok(incoming) } else { Err(unreadable(&"does not fit its message's length")) }
    }

    pub fn is_container(&self) -> bool {
        self.manifest_bytes > 0
    }

    /// Each leaf, with its offset in the message.
    pub fn places(&self) -> impl Iterator<Item = (usize, &Leaf)> {
        self.manifest.leaves.iter().scan(self.manifest_bytes, |end, leaf| {
            let offset = end.saturating_add(end.wrapping_neg() % LEAF_ALIGNMENT);
            *end = offset.saturating_add(leaf.len);
            Some((offset, leaf))
        })
    }

    /// What a receive takes, given where each leaf goes.
    #[inline]
    pub fn parts(&self, targets: impl IntoIterator<Item = Part>) -> Vec<Part> {
        lay_out(Part::Gap(self.manifest_bytes), targets).0
    }
}
