//! What each side has: arrays by their keys, and where each lies in its whole.

use std::fmt::{self, Write};
use std::sync::Arc;

use smallvec::SmallVec;

use crate::ends::Share;
use crate::message::{ElementType, Incoming, Leaf, Node, Placement};
use crate::{Error, Gpu, Header, Result};

/// The keys and indices that lead to an array, as Python would write them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Path(String);

impl Path {
    pub fn with(&self, key: &Node) -> Self {
        let mut path = String::with_capacity(self.0.len() + 64);
        path.push_str(&self.0);
        path.push('[');
        write_key(&mut path, key);
        path.push(']');
        Self(path)
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

fn write_key(to: &mut String, key: &Node) {
    match key {
        Node::Text(text) => {
            match str::from_utf8(text).ok().filter(|_| !text.contains(&b'\'') && !text.contains(&b'\\')) {
                Some(plain) => to.extend(["'", plain, "'"]),
                None => _ = write!(to, "'{}'", text.escape_ascii()),
            }
        }
        Node::Int(number) => _ = write!(to, "{number}"),
        Node::Tuple(parts) => {
            to.push('(');
            parts.iter().for_each(|part| (write_key(to, part), to.push(',')).0);
            to.push(')');
        }
        other => _ = write!(to, "{other:?}"),
    }
}

/// How the messages may differ from the target.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Leeway {
    /// An array's type of floats.
    pub casts: bool,
    /// They may have only some of its keys.
    pub is_partial: bool,
}

/// An array to fill.
#[derive(Debug, Clone, PartialEq)]
pub struct Wanted {
    pub path: Path,
    pub leaf: Leaf,
    pub placement: Placement,
    pub address: u64,
    /// In bytes. `None` for row-major order with no gaps.
    pub strides: Option<SmallVec<[isize; 4]>>,
    /// Its ordinal.
    pub gpu: Option<usize>,
}

/// An array that has been sent.
#[derive(PartialEq)]
pub(super) struct Offered {
    pub path: Path,
    pub index: usize,
    pub leaf: Leaf,
    pub placement: Placement,
}

/// What a message holds. A trainer sends the same at every step, so it is decoded once.
pub(super) struct Contents {
    /// With no tag of its own.
    header: Header,
    manifest: Vec<u8>,
    pub offered: Vec<Offered>,
    /// Each leaf's offset and length.
    pub places: Vec<(usize, usize)>,
}

impl Contents {
    pub fn new(share: &Share, incoming: &Incoming, name: &str) -> Result<Self> {
        Ok(Self {
            header: share.header.with_tag(0),
            manifest: start_of(share, incoming.manifest_bytes)?,
            offered: offers_of(incoming, name)?,
            places: incoming.places().map(|(at, leaf)| (at, leaf.len)).collect(),
        })
    }

    pub fn are_those_of(&self, share: &Share) -> bool {
        (share.header.with_tag(0), share.header.kind()) == (self.header, self.header.kind())
            && start_of(share, self.manifest.len()).is_ok_and(|it| it == self.manifest)
    }
}

/// As far as a plan depends on them.
impl PartialEq for Contents {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || self.offered == other.offered
    }
}

fn start_of(share: &Share, len: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    share.read(0, &mut bytes).map(|()| bytes)
}

#[derive(PartialEq)]
pub(super) struct Layout {
    pub messages: Vec<Arc<Contents>>,
    pub wanted: Vec<Wanted>,
    pub leeway: Leeway,
}

/// The bytes from one element to the next along each dimension, if there are no gaps.
pub(super) fn dense_strides(leaf: &Leaf) -> SmallVec<[isize; 4]> {
    leaf.shape.iter().scan(leaf.len, |bytes, &len| Some((*bytes /= len.max(1), *bytes as isize).1)).collect()
}

impl Wanted {
    pub(super) fn strides(&self) -> SmallVec<[isize; 4]> {
        self.strides.clone().unwrap_or_else(|| dense_strides(&self.leaf))
    }

    /// `gpu` is the consumers'.
    pub(super) fn check(&self, gpu: Option<Gpu>) -> Result<()> {
        let strides =
            || self.strides.iter().flatten().zip(&self.leaf.shape).filter(|(_, len)| **len > 1).map(|(it, _)| *it);
        let alignment = if let ElementType::Known(dtype) = self.leaf.element { dtype.size().min(8) } else { 1 };
        let flaw = match self.gpu {
            _ if self.leaf.len == 0 => return Ok(()),
            Some(own) if Some(own) != gpu.map(|gpu| gpu.ordinal()) => {
                format!("is on cuda:{own}; open the consumers with that device")
            }
            Some(_) if !strides().fold(self.address, |bits, it| bits | it as u64).is_multiple_of(alignment as u64) => {
                "is not aligned".into()
            }
            _ if strides().any(|stride| stride == 0) => "is expanded, so its elements share memory".into(),
            _ => return Ok(()),
        };
        Err(Error::invalid(format!("target{} {flaw}", self.path)))
    }
}

/// Every array of a message. A peer's placement may not fit its leaf.
fn offers_of(incoming: &Incoming, name: &str) -> Result<Vec<Offered>> {
    let manifest = &incoming.manifest;
    let (mut offered, mut open) = (Vec::with_capacity(manifest.leaves.len()), vec![(Path::default(), &manifest.root)]);
    // A shared container is visited at each of its places.
    for _ in 0..incoming.header.len().max(1 << 20) {
        let Some((path, node)) = open.pop() else { return Ok(offered) };
        let (index, placement) = match manifest.resolve(node).bare() {
            &Node::Leaf(index) => (index, Placement::whole(&manifest.leaves[index].shape)),
            Node::Shard(index, placement) => (*index, (**placement).clone()),
            Node::List(items) | Node::Tuple(items) => {
                open.extend((0..).zip(items).map(|(at, item)| (path.with(&Node::Int(at)), item)));
                continue;
            }
            Node::Map { pairs, .. } => {
                open.extend(pairs.iter().map(|(key, item)| (path.with(key), item)));
                continue;
            }
            _ => continue,
        };
        let leaf = manifest.leaves[index].clone();
        let elements = leaf.shape.iter().try_fold(1usize, |count, &len| count.checked_mul(len));
        if !placement.fits(&leaf.shape) || !elements.is_some_and(|count| leaf.len.is_multiple_of(count)) {
            return Err(Error::corrupt(name, format_args!("{leaf} that is said to be {placement}")));
        }
        offered.push(Offered { path, index, leaf, placement });
    }
    Err(Error::invalid(format!("the message of `{name}` has containers that are in very many places at once")))
}
