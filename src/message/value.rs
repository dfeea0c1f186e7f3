//! Values of many parts for Rust programs.

use std::cell::Cell;
use std::time::Duration;

use super::{Incoming, Leaf, MOST_DEPTH, Manifest, Node, Outgoing, Shard};
use crate::memory::Part;
use crate::stream::sealed::Phase;
use crate::{
    AsStream, Consumer, Error, Header, Loan, Message, Producer, Result, Source, StreamConsumer, StreamProducer, Target,
};

/// The structure of a message that holds several arrays. Python sends and receives the same as dicts, lists and tuples.
///
/// The arrays themselves go in a list beside it, and [`Array`](Self::Array) gives a place in that list.
///
/// ```
/// # use warpring::{Consumer, DType, Header, Producer, RingSpec, Value};
/// # let timeout = std::time::Duration::from_secs(5);
/// # let mut tx = Producer::create("records", RingSpec::new())?;
/// # let mut rx = Consumer::open("records", timeout)?;
/// let record = Value::Map(vec![
///     (Value::Text("step".into()), Value::Int(7)),
///     (Value::Text("mask".into()), Value::Array(0)),
/// ]);
/// tx.send_value(&record, &[(Header::tensor(DType::Bool, &[2])?, &[1, 0])], timeout)?;
///
/// let (value, arrays) = rx.recv_value(timeout)?;
/// assert_eq!((value, &*arrays[0]), (record, &[1, 0][..]));
/// # Ok::<(), warpring::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names are the usual ones")]
pub enum Value {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(String),
    /// An index into the message's arrays. Tied arrays share one, and travel once.
    Array(usize),
    /// The same for an array that is part of a larger one. Only an [`Assembly`](crate::Assembly) sees that, and any other
    /// receiver gets an `Array`.
    Shard(usize, Shard),
    List(Vec<Value>),
    Tuple(Vec<Value>),
    /// Keys and their values, in order.
    Map(Vec<(Value, Value)>),
}

impl Value {
    fn to_node(&self, arrays: &[Leaf], depth: usize) -> Result<Node> {
        if depth > MOST_DEPTH {
            return Err(Error::Limit { what: "the depth of a value", found: depth as u64, limit: MOST_DEPTH as u64 });
        }
        let inner = |value: &Self| value.to_node(arrays, depth + 1);
        Ok(match self {
            Self::None => Node::None,
            Self::Bool(value) => Node::Bool(*value),
            Self::Int(value) => Node::Int(*value),
            Self::Float(value) => Node::Float(*value),
            Self::Text(text) => Node::Text(text.clone().into()),
            Self::Array(index) | Self::Shard(index, _) if *index >= arrays.len() => {
                return Err(Error::invalid(format!("the value names array {index}, and has {}", arrays.len())));
            }
            Self::Array(index) => Node::Leaf(*index),
            Self::Shard(index, shard) => Node::Shard(*index, shard.placement(&arrays[*index].shape)?.into()),
            Self::List(items) => Node::List(items.iter().map(inner).collect::<Result<_>>()?),
            Self::Tuple(items) => Node::Tuple(items.iter().map(inner).collect::<Result<_>>()?),
            Self::Map(pairs) => {
                let pairs = pairs.iter().map(|(key, value)| Ok((inner(key)?, inner(value)?)));
                Node::Map { pairs: pairs.collect::<Result<_>>()?, is_ordered: false }
            }
        })
    }

    /// `spare` is how many more values it may make of shared containers, which it has to copy.
    fn from_node(node: &Node, manifest: &Manifest, spare: &Cell<usize>, is_shared: bool) -> Result<Self> {
        let left = spare.get().checked_sub(is_shared.into());
        spare.set(left.ok_or_else(|| beyond_rust("containers that are in very many places at once"))?);
        let inner = |node| Self::from_node(node, manifest, spare, is_shared);
        let all = |items: &'_ [Node]| {
            items.iter().map(|item| Self::from_node(item, manifest, spare, is_shared)).collect::<Result<_>>()
        };
        Ok(match node {
            Node::None => Self::None,
            Node::Bool(value) => Self::Bool(*value),
            Node::Int(value) => Self::Int(*value),
            Node::BigInt(_) => return Err(beyond_rust("an integer of more than 64 bits")),
            Node::Float(value) => Self::Float(*value),
            Node::Text(bytes) => {
                Self::Text(str::from_utf8(bytes).map_err(|_| beyond_rust("text that is not UTF-8"))?.into())
            }
            Node::Leaf(index) | Node::Shard(index, _) => Self::Array(*index),
            Node::List(items) => Self::List(all(items)?),
            Node::Tuple(items) => Self::Tuple(all(items)?),
            Node::Map { pairs, .. } => {
                let pairs = pairs.iter().map(|(key, value)| Ok((inner(key)?, inner(value)?)));
                Self::Map(pairs.collect::<Result<_>>()?)
            }
            Node::Object(object) => match object.state(manifest) {
                Some(name) => return Err(beyond_rust(&format!("a container with the attribute `{name}`"))),
                None => inner(&object.items)?,
            },
            Node::Shared(index) => Self::from_node(&manifest.shared[*index], manifest, spare, true)?,
        })
    }

    pub(crate) fn pack_bytes(&self, arrays: &[(Header, &[u8])]) -> Result<Outgoing> {
        self.pack(arrays.iter().map(|(header, bytes)| (header, Part::of(bytes))))
    }

    fn pack<'a>(&self, arrays: impl Iterator<Item = (&'a Header, Part)>) -> Result<Outgoing> {
        let check = |(header, part): (&Header, Part)| {
            header.check_parts([part.len()].into_iter()).map(|()| (Leaf::of(header), part))
        };
        let (leaves, parts): (Vec<_>, _) = arrays.map(check).collect::<Result<_>>()?;
        Outgoing::new(&Manifest { root: self.to_node(&leaves, 0)?, leaves, shared: Vec::new() }, parts, None)
    }

    pub(crate) fn unpack(incoming: &Incoming) -> Result<(Self, Vec<Header>)> {
        let header = |leaf: &Leaf| leaf.header(None).ok_or_else(|| beyond_rust(&format!("an array of {leaf}")));
        let headers = incoming.manifest.leaves.iter().map(header).collect::<Result<_>>()?;
        let (manifest, spare) = (&incoming.manifest, Cell::new(incoming.header.len().max(1 << 20)));
        Ok((Self::from_node(&manifest.root, manifest, &spare, false)?, headers))
    }
}

fn beyond_rust(what: &str) -> Error {
    Error::invalid(format!("the message holds {what}, which a `Value` cannot; it has not been taken"))
}

impl Producer {
    /// Sends `value` and its arrays as one message. All but the arrays must fit the ring.
    pub fn send_value(&mut self, value: &Value, arrays: &[(Header, &[u8])], timeout: Duration) -> Result<()> {
        let message = value.pack_bytes(arrays)?;
        message.check_fits(self.info())?;
        // SAFETY: the parts are the borrowed arrays, and the message's own manifest.
        unsafe { self.send_parts(&message.header, &message.parts, timeout) }
    }

    /// As [`send_value`](Self::send_value), but it [shares](Self::share) the arrays.
    pub fn share_value(&mut self, value: &Value, arrays: &[(Header, &[u8])], timeout: Duration) -> Result<Loan> {
        let message = value.pack_bytes(arrays)?;
        // SAFETY: the parts are the borrowed arrays, and the message's own manifest.
        unsafe { self.share_parts(&message.header, &message.parts, Box::new(()), timeout) }
    }
}

impl Consumer {
    /// What the message that `peek` has found holds. It stays in the ring.
    #[inline]
    pub(crate) fn describe(&mut self, header: Header, timeout: Duration) -> Result<Incoming> {
        let memory = self.core().attachment.memory.clone();
        let room = if self.seen_share().is_some() { usize::MAX } else { memory.info.capacity_bytes() };
        Incoming::read(header, memory.info.name(), room, |to| self.peek_payload(to, timeout))
    }

    /// Receives a value and its arrays. A message of one array is `Value::Array(0)`.
    pub fn recv_value(&mut self, timeout: Duration) -> Result<(Value, Vec<Message>)> {
        let header = self.peek(timeout)?;
        let incoming = self.describe(header, timeout)?;
        let (value, headers) = Value::unpack(&incoming)?;
        let mut arrays = headers.into_iter().map(Message::blank).collect::<Result<Vec<_>>>()?;
        let parts = arrays.iter_mut().map(|array| Part::of_mut(array));
        // SAFETY: the parts are the new arrays.
        unsafe { self.recv_parts(&header, &incoming.parts(parts), timeout) }.map(|()| (value, arrays))
    }
}

impl StreamProducer {
    /// Sends `value` and its arrays as one message. All but the arrays must fit the ring.
    ///
    /// A container cannot be captured. The call waits on the CPU when it is more than 128 calls ahead of the GPU.
    pub fn send_value(
        &mut self,
        stream: &impl AsStream,
        value: &Value,
        arrays: &[(Header, &dyn Source)],
    ) -> Result<()> {
        // SAFETY: the parts are as `with_packed` says.
        self.with_packed(stream, value, arrays, |end, message| unsafe {
            message.check_fits(end.info()).and_then(|()| end.send_parts(stream, &message.header, &message.parts))
        })
    }

    /// As [`send_value`](Self::send_value), but it [shares](Self::share) the arrays.
    pub fn share_value(
        &mut self,
        stream: &impl AsStream,
        value: &Value,
        arrays: &[(Header, &dyn Source)],
    ) -> Result<Loan> {
        // SAFETY: the parts are as `with_packed` says.
        self.with_packed(stream, value, arrays, |end, message| unsafe {
            end.share_parts(stream, &message.header, &message.parts, Box::new(()))
        })
    }

    /// The parts are valid for what `queue` puts on `stream`. A raw buffer's maker vouches for it, and cudarc frees its
    /// own only after the use that this records.
    fn with_packed<T>(
        &mut self,
        stream: &impl AsStream,
        value: &Value,
        arrays: &[(Header, &dyn Source)],
        queue: impl FnOnce(&mut Self, &Outgoing) -> Result<T>,
    ) -> Result<T> {
        self.check_buffers(stream, arrays.iter().map(|(_, array)| array.context()))?;
        let part =
            |array: &dyn Source| Part::Device { address: array.read_on(stream, Phase::Before), len: array.bytes() };
        let message = value.pack(arrays.iter().map(|(header, array)| (header, part(*array))))?;
        let queued = queue(self, &message);
        arrays.iter().for_each(|(_, array)| _ = array.read_on(stream, Phase::After));
        queued
    }
}

impl StreamConsumer {
    /// As `Consumer::describe`.
    #[inline]
    pub(crate) fn describe(&mut self, stream: &impl AsStream, header: Header, timeout: Duration) -> Result<Incoming> {
        let memory = self.ring_memory().clone();
        let room = if self.seen_share().is_some() { usize::MAX } else { memory.info.capacity_bytes() };
        Incoming::read(header, memory.info.name(), room, |to| self.peek_payload(stream, to, timeout))
    }

    /// Waits on the CPU for a value, asks `allocate` for a buffer for each of its arrays, and fills those in one
    /// launch. The arrays are for work on `stream`. If `allocate` fails, the message stays in the ring.
    pub fn recv_value<T: Target, E: From<Error>>(
        &mut self,
        stream: &impl AsStream,
        timeout: Duration,
        mut allocate: impl FnMut(&Header) -> Result<T, E>,
    ) -> Result<(Value, Vec<(Header, T)>), E> {
        let header = self.peek(stream, timeout)?;
        let incoming = self.describe(stream, header, timeout)?;
        let (value, headers) = Value::unpack(&incoming)?;
        let room = |header: Header| {
            let array = allocate(&header)?;
            header.check_parts([array.bytes()].into_iter())?;
            Ok((header, array))
        };
        let mut arrays = headers.into_iter().map(room).collect::<Result<Vec<_>, E>>()?;
        self.check_buffers(stream, arrays.iter().map(|(_, array)| array.context()))?;
        let part = |(_, array): &mut (_, T)| Part::Device {
            address: array.write_on(stream, Phase::Before),
            len: array.bytes(),
        };
        let parts = incoming.parts(arrays.iter_mut().map(part));
        // SAFETY: a raw buffer's maker vouches for it, and cudarc frees its own only after the use recorded below.
        let queued = unsafe { self.recv_parts(stream, &header, &parts, timeout) };
        arrays.iter_mut().for_each(|(_, array)| _ = array.write_on(stream, Phase::After));
        Ok(queued.and_then(|()| self.await_whole(&header)).map(|()| (value, arrays))?)
    }
}
