//! A manifest in CBOR: the list of leaves, the list of shared containers, and then the root.

use std::convert::Infallible;

use minicbor::data::{Tag, Type};
use minicbor::decode::Error;
use minicbor::{Decoder, Encoder};

use super::leaf::Shape;
use super::{ElementType, Kind, Leaf, MOST_DEPTH, Manifest, Node, Object, Placement, Run};
use crate::DType;

// Tags that take one byte, and that CBOR leaves unassigned. A byte string is text.
const LEAF: u64 = 6;
const TUPLE: u64 = 7;
const ORDERED: u64 = 8;
const OBJECT: u64 = 9;
const BIG_INT: u64 = 10;
const SHARED: u64 = 11;
const SHARD: u64 = 12;

type Written = Result<(), minicbor::encode::Error<Infallible>>;

/// Appends to `start`.
pub(super) fn encode(manifest: &Manifest, start: Vec<u8>) -> Vec<u8> {
    let mut encoder = Encoder::new(start);
    write_manifest(&mut encoder, manifest).expect("a `Vec` takes any bytes");
    encoder.into_writer()
}

fn write_manifest(to: &mut Encoder<Vec<u8>>, manifest: &Manifest) -> Written {
    to.array(manifest.leaves.len() as u64)?;
    for Leaf { kind, element, shape, len } in &manifest.leaves {
        to.u8(*kind as u8)?;
        match element {
            ElementType::Bytes => to.null()?.encode(len)?,
            ElementType::Known(dtype) => to.u8(*dtype as u8)?.encode(&**shape)?,
            ElementType::Named(name) => to.str(name)?.encode(&**shape)?.encode(len)?,
        };
    }
    to.array(manifest.shared.len() as u64)?;
    manifest.shared.iter().chain([&manifest.root]).try_for_each(|node| write_node(to, node))
}

fn write_node(to: &mut Encoder<Vec<u8>>, node: &Node) -> Written {
    match node {
        Node::None => to.null()?.ok(),
        Node::Bool(value) => to.bool(*value)?.ok(),
        Node::Int(value) => to.i64(*value)?.ok(),
        Node::BigInt(bytes) => to.tag(Tag::new(BIG_INT))?.bytes(bytes)?.ok(),
        Node::Float(value) => to.f64(*value)?.ok(),
        Node::Text(bytes) => to.bytes(bytes)?.ok(),
        Node::Leaf(index) => to.tag(Tag::new(LEAF))?.encode(index)?.ok(),
        Node::Shard(index, placement) => match (to.tag(Tag::new(SHARD))?.encode(index)?, &**placement) {
            (to, Placement::Other(text)) => to.str(text)?.ok(),
            (to, Placement::Runs { whole, runs }) => {
                to.encode(&**whole)?.array(3 * runs.len() as u64)?;
                runs.iter().try_for_each(|run| to.encode(run.dim)?.encode(run.start)?.encode(run.len)?.ok())
            }
        },
        Node::Shared(index) => to.tag(Tag::new(SHARED))?.encode(index)?.ok(),
        Node::List(items) | Node::Tuple(items) => {
            if matches!(node, Node::Tuple(_)) {
                to.tag(Tag::new(TUPLE))?;
            }
            to.array(items.len() as u64)?;
            items.iter().try_for_each(|item| write_node(to, item))
        }
        Node::Map { pairs, is_ordered } => {
            if *is_ordered {
                to.tag(Tag::new(ORDERED))?;
            }
            to.map(pairs.len() as u64)?;
            pairs.iter().try_for_each(|(key, value)| write_node(to, key).and_then(|()| write_node(to, value)))
        }
        Node::Object(object) => {
            to.tag(Tag::new(OBJECT))?.array(3)?.str(&object.class)?;
            write_node(to, &object.items).and_then(|()| write_node(to, &object.attributes))
        }
    }
}

/// Every index in the result is in range, and nothing nests deeper than `MOST_DEPTH`, shared or not.
pub(super) fn decode(bytes: &[u8]) -> Result<Manifest, Error> {
    let mut from = Decoder::new(bytes);
    let leaves: Vec<_> = (0..counted(from.array())?).map(|_| read_leaf(&mut from)).collect::<Result<_, _>>()?;
    let mut reader = NodeReader { from, leaves: leaves.len(), heights: Vec::new(), deepest: 0 };
    let shared = (0..counted(reader.from.array())?).map(|_| reader.read_shared()).collect::<Result<_, _>>()?;
    Ok(Manifest { root: reader.read(0)?, leaves, shared })
}

fn counted(count: Result<Option<u64>, Error>) -> Result<u64, Error> {
    count?.ok_or_else(|| Error::message("a container with no length"))
}

fn read_shape(from: &mut Decoder) -> Result<Shape, Error> {
    from.array_iter()?.collect()
}

fn read_leaf(from: &mut Decoder) -> Result<Leaf, Error> {
    let kind = Kind::from_code(from.u8()?);
    Ok(match from.datatype()? {
        Type::Null => from.null().and_then(|()| from.decode()).map(|len| Leaf::bytes(kind, len))?,
        Type::String => {
            Leaf { kind, element: ElementType::Named(from.decode()?), shape: read_shape(from)?, len: from.decode()? }
        }
        _ => {
            let dtype = DType::from_code(from.u8()?).ok_or_else(|| Error::message("an unknown element type"))?;
            Leaf::array(kind, dtype, read_shape(from)?)
        }
    })
}

struct NodeReader<'a> {
    from: Decoder<'a>,
    leaves: usize,
    /// How deeply each shared container nests.
    heights: Vec<usize>,
    deepest: usize,
}

impl NodeReader<'_> {
    fn read_shared(&mut self) -> Result<Node, Error> {
        self.deepest = 0;
        match self.read(0)? {
            Node::Shared(_) => Err(Error::message("a shared container that only names another")),
            node => Ok((self.heights.push(self.deepest), node).1),
        }
    }

    fn reach(&mut self, depth: usize) -> Result<(), Error> {
        self.deepest = self.deepest.max(depth);
        if depth > MOST_DEPTH { Err(Error::message("containers nested too deeply")) } else { Ok(()) }
    }

    fn read(&mut self, depth: usize) -> Result<Node, Error> {
        self.reach(depth)?;
        Ok(match self.from.datatype()? {
            Type::Null => self.from.null().map(|()| Node::None)?,
            Type::Bool => Node::Bool(self.from.bool()?),
            Type::F64 => Node::Float(self.from.f64()?),
            Type::Bytes => Node::Text(self.from.bytes()?.into()),
            Type::Array => Node::List(self.items(depth)?),
            Type::Map => self.map(depth, false)?,
            Type::Tag => match self.from.tag()?.as_u64() {
                LEAF => Node::Leaf(self.leaf()?),
                SHARD => Node::Shard(self.leaf()?, self.placement()?.into()),
                SHARED => {
                    let index: usize = self.from.decode()?;
                    let height =
                        self.heights.get(index).ok_or_else(|| Error::message("a container that comes later"))?;
                    self.reach(depth + height).map(|()| Node::Shared(index))?
                }
                TUPLE => Node::Tuple(self.items(depth)?),
                ORDERED => self.map(depth, true)?,
                BIG_INT => Node::BigInt(self.from.bytes()?.into()),
                OBJECT if self.from.array()? == Some(3) => {
                    let class = self.from.decode()?;
                    Node::Object(Box::new(Object {
                        class,
                        items: self.read(depth + 1)?,
                        attributes: self.read(depth + 1)?,
                    }))
                }
                _ => return Err(Error::message("an unknown tag")),
            },
            _ => Node::Int(self.from.i64()?),
        })
    }

    fn leaf(&mut self) -> Result<usize, Error> {
        let index = Some(self.from.decode()?).filter(|&index| index < self.leaves);
        index.ok_or_else(|| Error::message("an array that the message does not have"))
    }

    fn placement(&mut self) -> Result<Placement, Error> {
        let from = &mut self.from;
        if from.datatype()? == Type::String {
            return Ok(Placement::Other(from.decode()?));
        }
        let (whole, numbers) = (read_shape(from)?, counted(from.array())?);
        let run = |_| Ok(Run { dim: from.decode()?, start: from.decode()?, len: from.decode()? });
        Ok(Placement::Runs { whole, runs: (0..numbers / 3).map(run).collect::<Result<_, Error>>()? })
    }

    fn items(&mut self, depth: usize) -> Result<Vec<Node>, Error> {
        (0..counted(self.from.array())?).map(|_| self.read(depth + 1)).collect()
    }

    fn map(&mut self, depth: usize, is_ordered: bool) -> Result<Node, Error> {
        let pairs = (0..counted(self.from.map())?).map(|_| Ok((self.read(depth + 1)?, self.read(depth + 1)?)));
        Ok(Node::Map { pairs: pairs.collect::<Result<_, Error>>()?, is_ordered })
    }
}
