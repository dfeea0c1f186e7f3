use std::time::Duration;

use super::layout::dense_strides;
use super::{Assembler, Leeway, Path, Supplier, Wanted};
use crate::message::{Leaf, Node, Placement};
use crate::stream::sealed::Phase;
use crate::{AsStream, Consumer, Error, Header, RawStream, Result, Shard, StreamConsumer, Target};

/// Arrays that are filled from the shards of several producers, however those have cut the wholes.
///
/// Each producer shares a map from keys to [`Value::Shard`](crate::Value::Shard)s or whole arrays. A fill takes the next
/// message of every consumer, or none. If they do not cover every array it is [`Error::Disagreement`], and writes nothing.
#[derive(Default)]
pub struct Assembly {
    /// Each with its buffer's index. Its address is an offset in that.
    arrays: Vec<(usize, Wanted)>,
    leeway: Leeway,
    assembler: Assembler,
}

impl Assembly {
    /// It has no arrays yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets floats be sent as another type of floats.
    #[must_use]
    pub fn cast(self, casts: bool) -> Self {
        Self { leeway: Leeway { casts, ..self.leeway }, ..self }
    }

    /// Lets the messages have only some of the keys. The other arrays then stay as they are.
    #[must_use]
    pub fn partial(self, is_partial: bool) -> Self {
        Self { leeway: Leeway { is_partial, ..self.leeway }, ..self }
    }

    /// Adds an array that starts the buffer with that index. With no `shard` it is a whole.
    pub fn add(&mut self, key: &str, array: &Header, shard: Option<&Shard>, buffer: usize) -> Result<()> {
        self.add_view(key, array, shard, (buffer, 0), &dense_strides(&Leaf::of(array)))
    }

    /// The same for a view, as of a fused weight. It starts at that offset in its buffer, and has those strides, in bytes.
    pub fn add_view(
        &mut self,
        key: &str,
        array: &Header,
        shard: Option<&Shard>,
        (buffer, offset): (usize, usize),
        strides: &[isize],
    ) -> Result<()> {
        let leaf = Leaf::of(array);
        if strides.len() != leaf.shape.len() {
            return Err(Error::invalid(format!("`{key}` is {leaf}, and has {} strides", strides.len())));
        }
        let placement =
            shard.map_or_else(|| Ok(Placement::whole(&leaf.shape)), |shard| shard.placement(&leaf.shape))?;
        let (path, strides) = (Path::default().with(&Node::Text(key.into())), Some(strides.into()));
        self.arrays.push((buffer, Wanted { path, leaf, placement, address: offset as u64, strides, gpu: None }));
        Ok(())
    }

    /// Waits for every consumer's next message, and fills the arrays in `buffers`. Gives the messages' tag.
    pub fn fill(
        &mut self,
        consumers: &mut [Consumer],
        buffers: &mut [&mut [u8]],
        timeout: Duration,
    ) -> Result<Option<u64>> {
        let wanted =
            self.place(&Vec::from_iter(buffers.iter_mut().map(|it| (it.as_mut_ptr() as u64, it.len()))), None)?;
        let mut suppliers = Vec::from_iter(consumers.iter_mut().map(Supplier::Cpu));
        // SAFETY: each lies in its buffer.
        unsafe { self.assembler.run(&mut suppliers, wanted, self.leeway, timeout) }
    }

    /// The same on a GPU. It waits for the messages on the CPU, and queues the copy on `stream`.
    pub fn fill_on(
        &mut self,
        stream: &impl AsStream,
        consumers: &mut [StreamConsumer],
        buffers: &mut [&mut dyn Target],
        timeout: Duration,
    ) -> Result<Option<u64>> {
        let contexts = || buffers.iter().map(|buffer| buffer.context());
        consumers.iter().try_for_each(|end| end.check_buffers(stream, contexts()))?;
        let spans = Vec::from_iter(buffers.iter_mut().map(|it| (it.write_on(stream, Phase::Before), it.bytes())));
        let wanted = self.place(&spans, consumers.first().map(|end| end.gpu().ordinal()))?;
        // SAFETY: the caller's stream lives through the call.
        let raw = unsafe { RawStream::short_lived(stream.handle()) };
        let mut suppliers = Vec::from_iter(consumers.iter_mut().map(|end| Supplier::Stream(end, &raw)));
        // SAFETY: a raw buffer's maker vouches for it, and cudarc frees its own only after the use recorded below.
        let queued = unsafe { self.assembler.run(&mut suppliers, wanted, self.leeway, timeout) };
        buffers.iter_mut().for_each(|buffer| _ = buffer.write_on(stream, Phase::After));
        queued
    }

    /// `buffers` are addresses and lengths.
    fn place(&self, buffers: &[(u64, usize)], gpu: Option<usize>) -> Result<Vec<Wanted>> {
        let place = |(index, array): &(usize, Wanted)| {
            let (mut least, count) = (i128::from(array.address), array.leaf.shape.iter().product::<usize>());
            let mut past = least + (array.leaf.len / count.max(1)) as i128;
            for (&stride, &len) in array.strides().iter().zip(&array.leaf.shape) {
                *(if stride < 0 { &mut least } else { &mut past }) += stride as i128 * (len as i128 - 1);
            }
            match buffers.get(*index) {
                Some(&(start, len)) if count == 0 || least >= 0 && past <= len as i128 => {
                    Ok(Wanted { address: start.wrapping_add(array.address), gpu, ..array.clone() })
                }
                _ => Err(Error::invalid(format!("target{} does not lie in buffer {index}", array.path))),
            }
        };
        self.arrays.iter().map(place).collect()
    }
}

impl std::fmt::Debug for Assembly {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Assembly of {} arrays", self.arrays.len())
    }
}
