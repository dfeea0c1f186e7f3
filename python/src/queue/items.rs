//! A queue's items as messages. docs/protocol.md says how those travel.
//!
//! An item is a CPU tensor, a pickle, `(large bytes,)` or `[pickle, pieces, layouts, buffers]`. `_values/storages.py`
//! explains pieces and layouts. If it has memory outside the queue's file, two more entries follow:
//!
//! - for each GPU, the label of its payload, and then `(place among the pieces, dtype, shape)` for each piece there
//! - the label of its enclosure and the length of each shared storage; or else a pickle of those, or `None`

use std::collections::BTreeMap;
use std::os::fd::{BorrowedFd, IntoRawFd, OwnedFd, RawFd};

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyTuple};
use pyo3::{IntoPyObjectExt, intern};
use warpring::bindings::{GpuPayload, Part};
use warpring::{Gpu, RawStream};

use super::QueueEnd;
use crate::errors::Outcome;
use crate::exceptions::Error;
use crate::frameworks::{helper, stream_of};
use crate::guarded::waiting_on;
use crate::values::{Access, Array, Class, Streams, is_plain_tensor};

/// Unpickling more than this could run out of memory, after the item has been taken.
const LARGE_BYTES: usize = 64 << 10;

type Any<'py> = Bound<'py, PyAny>;
/// A GPU payload's label, and its pieces.
type OnGpu<'py> = (Bound<'py, PyBytes>, Vec<(usize, Any<'py>, Any<'py>)>);

pub enum Item<'py> {
    /// It travels as it is.
    Plain(Any<'py>),
    Parts(Parts<'py>),
}

pub struct Parts<'py> {
    pickle: Any<'py>,
    pieces: Vec<Any<'py>>,
    layouts: Any<'py>,
    buffers: Any<'py>,
    shared: Shared<'py>,
    /// What the pickle's numbers stand for, once the item has all its memory.
    tensors: Vec<Any<'py>>,
}

/// The storages in shared memory that the pickle names.
enum Shared<'py> {
    Storages(Vec<Any<'py>>),
    /// Their putter serves the descriptors, as it does for PyTorch's own queue, and only once.
    Served(Any<'py>),
}

impl<'py> Item<'py> {
    /// `sharing` is one of `_values/pickling.py`'s.
    #[inline]
    pub fn of(value: &Any<'py>, sharing: &Any<'py>) -> PyResult<Self> {
        let py = value.py();
        if is_plain_tensor(value)? {
            return Ok(Self::Plain(value.clone()));
        }
        if value.is_exact_instance_of::<PyBytes>()
            && value.len()? >= LARGE_BYTES
            && sharing.getattr("name")?.eq("HOST")?
        {
            return Ok(Self::Plain(PyTuple::new(py, [value])?.into_any()));
        }
        let (pickle, tensors, buffers, shared): (_, Any, Any, Vec<_>) =
            helper!(py, "pickling", "dump").call1((value, sharing))?.extract()?;
        let (pieces, layouts) = match tensors.is_truthy()? {
            true => helper!(py, "storages", "split").call1((tensors,))?.extract()?,
            false if shared.is_empty() && !buffers.is_truthy()? => return Ok(Self::Plain(pickle)),
            false => (Vec::new(), tensors),
        };
        Ok(Self::Parts(Parts {
            pickle,
            pieces,
            layouts,
            buffers,
            shared: Shared::Storages(shared),
            tensors: Vec::new(),
        }))
    }

    /// All that needs memory. It runs before the item is taken, so that a failure leaves that in the queue.
    #[inline]
    pub fn from_message(end: &QueueEnd, message: Any<'py>) -> Outcome<Self> {
        let Ok(entries) = message.cast_exact::<PyList>() else { return Ok(Self::Plain(message)) };
        let (py, entry) = (message.py(), |at| entries.get_item(at));
        let (mut pieces, layouts): (Vec<Any>, _) = (entry(1)?.extract()?, entry(2)?);
        let mut shared = Shared::Storages(Vec::new());
        if entries.len() > 4 {
            entry(4)?.extract::<Vec<OnGpu>>()?.iter().try_for_each(|on_gpu| fetch(end, on_gpu, &mut pieces))?;
            shared = match entry(5)? {
                none if none.is_none() => shared,
                served if served.is_instance_of::<PyBytes>() => Shared::Served(served),
                enclosure => Shared::Storages(open_enclosure(end, &enclosure)?),
            };
        }
        let all = PyList::new(py, &pieces)?;
        let tensors = layouts.try_iter()?.map(|layout| helper!(py, "storages", "join").call1((&all, layout?)));
        let tensors = tensors.collect::<PyResult<_>>()?;
        Ok(Self::Parts(Parts { pickle: entry(0)?, pieces, layouts, buffers: entry(3)?, shared, tensors }))
    }

    /// Whether `to_message` would take memory of the queue's.
    pub fn has_payloads(&self) -> PyResult<bool> {
        let Self::Parts(parts) = self else { return Ok(false) };
        Ok(!matches!(&parts.shared, Shared::Storages(storages) if storages.is_empty()) || !parts.by_gpu()?.is_empty())
    }

    /// Its arrays are in host memory, and among them are the labels of the payloads.
    pub fn to_message(&self, end: &QueueEnd) -> Outcome<(Any<'py>, Vec<GpuPayload>)> {
        let parts = match self {
            Self::Plain(message) => return Ok((message.clone(), Vec::new())),
            Self::Parts(parts) => parts,
        };
        let (py, mut pieces, mut payloads) = (parts.pickle.py(), parts.pieces.clone(), Vec::new());
        let mut on_gpus: Vec<OnGpu> = Vec::new();
        for (gpu, places) in parts.by_gpu()? {
            let there =
                Vec::from_iter(places.iter().map(|&at| std::mem::replace(&mut pieces[at], py.None().into_bound(py))));
            // SAFETY: the tensors live through the call, which waits for the stream.
            let stow = |gpu, stream: &_, parts: &_| unsafe { end.queue.stow(gpu, stream, parts) };
            let payload = on_gpu(end, py, Gpu::new(gpu)?, &there, Access::Read, stow)?;
            let describe = |(at, piece): (usize, &Any<'py>)| {
                let dtype = helper!(py, "tensors", "NAMES").get_item(piece.getattr(intern!(py, "dtype"))?)?;
                Ok((at, dtype, piece.getattr(intern!(py, "shape"))?.extract::<Vec<usize>>()?.into_bound_py_any(py)?))
            };
            let contents = places.into_iter().zip(&there).map(describe).collect::<PyResult<_>>()?;
            on_gpus.push((PyBytes::new(py, &payload.label), contents));
            payloads.push(payload);
        }
        let enclosed = parts.enclose(end, &mut payloads)?;
        let entries =
            [parts.pickle.clone(), pieces.into_bound_py_any(py)?, parts.layouts.clone(), parts.buffers.clone()];
        let message = PyList::new(py, entries)?;
        if !(on_gpus.is_empty() && enclosed.is_none()) {
            message.append(on_gpus).and_then(|()| message.append(enclosed))?;
        }
        Ok((message.into_any(), payloads))
    }

    /// Unpickling can have effects, so only the getter that has taken the item may do it. It may be repeated.
    #[inline]
    pub fn load(&mut self) -> PyResult<Any<'py>> {
        match self {
            Self::Plain(pickle) if pickle.is_instance_of::<PyBytes>() => unpickle(pickle),
            Self::Plain(large) if large.is_instance_of::<PyTuple>() => large.get_item(0),
            Self::Plain(tensor) => Ok(tensor.clone()),
            Self::Parts(Parts { pickle, buffers, shared, tensors, .. }) => {
                let storages: Vec<Any> = match shared {
                    Shared::Storages(storages) => storages.clone(),
                    Shared::Served(served) => unpickle(served)?.extract()?,
                };
                *shared = Shared::Storages(storages.clone());
                helper!(pickle.py(), "pickling", "load").call1((&*pickle, &*tensors, &*buffers, storages))
            }
        }
    }
}

impl<'py> Parts<'py> {
    /// The places of the pieces on each.
    fn by_gpu(&self) -> PyResult<BTreeMap<usize, Vec<usize>>> {
        let mut places = BTreeMap::<_, Vec<_>>::new();
        for (at, piece) in self.pieces.iter().enumerate() {
            let device: i64 = piece.call_method0(intern!(piece.py(), "get_device"))?.extract()?;
            _ = usize::try_from(device).map(|gpu| places.entry(gpu).or_default().push(at));
        }
        Ok(places)
    }

    fn enclose(&self, end: &QueueEnd, payloads: &mut Vec<GpuPayload>) -> Outcome<Option<Any<'py>>> {
        let (py, storages) = match &self.shared {
            Shared::Served(served) => return Ok(Some(served.clone())),
            Shared::Storages(storages) if storages.is_empty() => return Ok(None),
            Shared::Storages(storages) => (self.pickle.py(), storages),
        };
        let ask = |method| {
            storages.iter().map(|storage| storage.call_method0(method)?.extract()).collect::<PyResult<Vec<i64>>>()
        };
        // SAFETY: the storages keep them open.
        let descriptors = Vec::from_iter(
            ask("_get_shared_fd")?.into_iter().map(|raw| unsafe { BorrowedFd::borrow_raw(raw as RawFd) }),
        );
        // Too many may be waiting already.
        let Some(enclosure) = end.run(py, |queue| queue.enclose(&descriptors))? else {
            return Ok(Some(helper!(py, "pickling", "serve").call1((storages,))?));
        };
        let entry = (PyBytes::new(py, &enclosure.label), ask("nbytes")?).into_bound_py_any(py)?;
        payloads.push(enclosure);
        Ok(Some(entry))
    }
}

fn unpickle<'py>(pickle: &Any<'py>) -> PyResult<Any<'py>> {
    helper!(pickle.py(), "pickling", "loads").call1((pickle,))
}

fn fetch<'py>(end: &QueueEnd, (label, contents): &OnGpu<'py>, pieces: &mut [Any<'py>]) -> Outcome {
    let (py, label) = (label.py(), label.as_bytes());
    let gpu = GpuPayload::gpu_of(label)?;
    let make = |(at, dtype, shape): &(usize, Any<'py>, Any<'py>)| {
        let piece =
            pieces.get_mut(*at).ok_or_else(|| Error::new_err("the queue's next item names a piece that it lacks"))?;
        *piece = helper!(py, "tensors", "new").call1((dtype, gpu.ordinal(), shape))?;
        Ok(piece.clone())
    };
    let made = contents.iter().map(make).collect::<PyResult<Vec<_>>>()?;
    // SAFETY: the tensors are new and belong to that stream, and the label is Python's own memory.
    on_gpu(end, py, gpu, &made, Access::New, |gpu, stream, parts| unsafe { end.queue.fetch(label, gpu, stream, parts) })
}

fn open_enclosure<'py>(end: &QueueEnd, entry: &Any<'py>) -> Outcome<Vec<Any<'py>>> {
    let (py, (label, lengths)) = (entry.py(), entry.extract::<([u8; 8], Any)>()?);
    let map = helper!(py, "storages", "map_shared");
    let found = end.run(py, |queue| queue.open_enclosure(u64::from_le_bytes(label)))?;
    let found = found.ok_or_else(|| Error::new_err("the shared memory of the queue's next item has gone"))?;
    Ok(map.call1((Vec::from_iter(found.into_iter().map(OwnedFd::into_raw_fd)), lengths))?.extract()?)
}

fn on_gpu<R: Send>(
    end: &QueueEnd,
    py: Python,
    gpu: Gpu,
    tensors: &[Any],
    access: Access,
    work: impl FnOnce(Gpu, &RawStream, &[Part]) -> warpring::Result<R> + Send,
) -> Outcome<R> {
    let streams = Streams::new(Some(gpu));
    let arrays = tensors.iter().map(|tensor| Array::prepared(tensor, Class::of(tensor)?, access, &streams));
    let arrays = arrays.collect::<PyResult<Vec<_>>>()?;
    let (parts, stream) = (Vec::from_iter(arrays.iter().map(Array::part)), streams.current(py)?);
    waiting_on(py, true, &end.closing, || Ok(work(gpu, &stream_of(stream), &parts)?))
}
