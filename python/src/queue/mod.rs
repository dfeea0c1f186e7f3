//! What lies behind `Queue`.

mod pinning;

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use pyo3::prelude::*;
use warpring::bindings::{self, ElementType, Holder, Item, Leaf, LeafKind, Mailbox, MappingGuard, Part, QueueFile};
use warpring::{Gpu, RawStream, Readiness};

use crate::arguments::{Timeout, stream_of};
use crate::errors::Outcome;
use crate::guarded::{closed_here, waiting, waiting_on};
use crate::slot::Slot;
use crate::values::{Access, Array, Class, Forecast, Packed, Room, Streams, blank, build, view};

/// What a queue's holders have in common. A forked child goes on with its parent's.
#[pyclass(frozen, module = "warpring._native")]
pub struct QueueFiles(Arc<QueueFile>, Arc<Mailbox>);

#[pymethods]
impl QueueFiles {
    /// Those of a new queue.
    #[new]
    fn new(maxsize: u64) -> Outcome<Self> {
        Ok(Self(QueueFile::create(maxsize)?.into(), Mailbox::create()?.into()))
    }

    /// Takes over the copies of another process's `numbers`.
    #[staticmethod]
    fn adopt(numbers: [RawFd; 3]) -> Outcome<Self> {
        // SAFETY: the caller gives them up.
        let [file, posting, collecting] = numbers.map(|raw| unsafe { OwnedFd::from_raw_fd(raw) });
        Ok(Self(QueueFile::open(file)?.into(), Mailbox { posting, collecting }.into()))
    }

    fn numbers(&self) -> [RawFd; 3] {
        [self.0.as_fd().as_raw_fd(), self.1.posting.as_raw_fd(), self.1.collecting.as_raw_fd()]
    }
}

#[pyclass(frozen, module = "warpring._native")]
pub struct QueueEnd {
    queue: Arc<Holder>,
    forecast: Forecast,
    closing: AtomicBool,
    /// Made when a loop first asks.
    readiness: OnceLock<Readiness>,
}

#[pymethods]
impl QueueEnd {
    #[new]
    fn new(files: &QueueFiles) -> Outcome<Self> {
        let queue = Holder::new(files.0.clone(), Some(files.1.clone()))?.into();
        Ok(Self { queue, forecast: Forecast::default(), closing: false.into(), readiness: OnceLock::new() })
    }

    fn size(&self) -> Outcome<u64> {
        Ok(self.queue.len()?)
    }

    /// Its arrays are in host memory, and among them are the labels of the parcels. False if the queue stayed full.
    #[pyo3(signature = (item, timeout, parcels = Vec::new(), /))]
    fn put(&self, item: &Bound<PyAny>, timeout: Timeout, parcels: Vec<Bound<Parcel>>) -> Outcome<bool> {
        let Packed { message, arrays: _arrays } = Packed::new(item, None, false, &Streams::new(None))?;
        let parcels: Vec<_> = parcels.iter().map(|parcel| &parcel.get().0).collect();
        // SAFETY: the arrays live through the call.
        self.run(item.py(), |queue| unsafe { queue.put(&message, &parcels, timeout.on_cpu()) })
    }

    fn await_room(&self, py: Python, timeout: Timeout) -> Outcome<bool> {
        self.run(py, |queue| queue.await_room(timeout.on_cpu()))
    }

    /// The next item, or `None` after the timeout. One with parcels is taken only after `fetch(self, item)`.
    fn get<'py>(
        this: &Bound<'py, Self>,
        timeout: Timeout,
        fetch: &Bound<'py, PyAny>,
    ) -> Outcome<Option<Bound<'py, PyAny>>> {
        let (py, end, mut left, started) = (this.py(), this.get(), timeout.on_cpu(), Instant::now());
        let mut room =
            if left.is_zero() { Room::default() } else { end.forecast.make_room(py, &Streams::new(None))? };
        let mut got = None;
        while got.is_none()
            && let Some(item) = end.run(py, |queue| queue.look(left))?
        {
            got = end.take(py, &item, std::mem::take(&mut room), |value| fetch.call1((this, value)).map(drop))?;
            left = timeout.on_cpu().saturating_sub(started.elapsed());
        }
        if end.readiness.get().is_some() {
            // An error leaves the descriptor readable, and must not cost the item.
            _ = py.detach(|| end.queue.is_ready());
        }
        if got.is_none() { end.refuse_closed().map(|()| None) } else { Ok(got) }
    }

    fn descriptor(&self, py: Python, _is_public: bool) -> Outcome<RawFd> {
        let readiness = self.queue.readiness()?;
        let number = self.readiness.get_or_init(|| readiness).as_raw_fd();
        self.run(py, |queue| queue.is_ready())?;
        self.refuse_closed().map(|()| number)
    }

    fn stow(&self, py: Python, gpu: usize, tensors: Vec<Bound<PyAny>>) -> Outcome<Parcel> {
        // SAFETY: the tensors live through the call, which waits for the stream.
        let stow = |gpu, stream: &_, parts: &_| unsafe { self.queue.stow(gpu, stream, parts) };
        self.on_gpu(py, gpu, &tensors, Access::Read, stow).map(Parcel)
    }

    /// The tensors are new.
    fn fetch(&self, py: Python, label: &[u8], gpu: usize, tensors: Vec<Bound<PyAny>>) -> Outcome {
        // SAFETY: the tensors belong to that stream, and the label is Python's own memory.
        let fetch = |gpu, stream: &_, parts: &_| unsafe { self.queue.fetch(label, gpu, stream, parts) };
        self.on_gpu(py, gpu, &tensors, Access::New, fetch)
    }

    /// From now on, getters keep the large tensors of this end's items where they lie.
    fn start_lending(&self) {
        self.queue.start_lending();
    }

    /// A tensor that its first `put` need not copy. `None` if that would gain nothing.
    fn empty<'py>(&self, py: Python<'py>, dtype: &str, shape: Vec<usize>) -> Outcome<Option<Bound<'py, PyAny>>> {
        let ElementType::Known(known) = ElementType::named(Some(dtype)) else { return Ok(None) };
        let leaf = Leaf::array(LeafKind::Torch, known, shape);
        let room = self.run(py, |queue| queue.room(leaf.len))?;
        Ok(room.map(|room| tensor_in(py, room.part, Arc::new(room), &leaf)).transpose()?)
    }

    fn finish_task(&self) -> Outcome<bool> {
        Ok(self.queue.finish_task()?)
    }

    fn await_tasks(&self, py: Python) -> Outcome {
        self.run(py, |queue| queue.await_tasks())
    }

    /// Ends the calls that wait.
    fn close(&self) {
        self.closing.store(true, Relaxed);
        self.readiness.get().inspect(|readiness| bindings::raise_readiness(readiness));
    }
}

impl QueueEnd {
    #[inline]
    fn run<R: Send>(&self, py: Python, work: impl FnOnce(&Arc<Holder>) -> warpring::Result<R> + Send) -> Outcome<R> {
        waiting(py, &self.closing, || Ok(work(&self.queue)?))
    }

    /// After the descriptor was lowered, which may have undone the close's raising it.
    fn refuse_closed(&self) -> Outcome {
        if !self.closing.load(Relaxed) {
            return Ok(());
        }
        self.close();
        Err(closed_here().into())
    }

    fn on_gpu<R: Send>(
        &self,
        py: Python,
        gpu: usize,
        tensors: &[Bound<PyAny>],
        access: Access,
        work: impl FnOnce(Gpu, &RawStream, &[Part]) -> warpring::Result<R> + Send,
    ) -> Outcome<R> {
        let gpu = Gpu::new(gpu)?;
        let streams = Streams::new(Some(gpu));
        let arrays = tensors.iter().map(|tensor| Array::prepared(tensor, Class::of(tensor)?, access, &streams));
        let arrays = arrays.collect::<PyResult<Vec<_>>>()?;
        let (parts, stream) = (Vec::from_iter(arrays.iter().map(Array::part)), streams.current(py)?);
        waiting_on(py, true, &self.closing, || Ok(work(gpu, &stream_of(stream), &parts)?))
    }

    /// `None` if another getter was first.
    fn take<'py>(
        &self,
        py: Python<'py>,
        item: &Item,
        room: Room<'py>,
        fetch: impl FnOnce(&Bound<'py, PyAny>) -> PyResult<()>,
    ) -> Outcome<Option<Bound<'py, PyAny>>> {
        let (streams, mut values, mut targets) = (Streams::new(None), Vec::new(), Vec::new());
        let mut arrays = Vec::new();
        if item.is_lent {
            for (at, leaf) in item.message.places() {
                let can_view = leaf.kind == LeafKind::Torch && matches!(leaf.element, ElementType::Known(_));
                if can_view && let Some(held) = self.queue.view(item, at, leaf.len)? {
                    let (part, guard) = pinning::pinned_if_wanted(py, &self.queue, item, held)?;
                    values.push(tensor_in(py, part, guard, leaf)?);
                    targets.push(Part::Gap(leaf.len));
                } else {
                    let array = blank(py, leaf, &streams)?;
                    values.push(array.value.clone());
                    targets.push(array.part());
                    arrays.push(array);
                }
            }
        } else {
            arrays = self.forecast.arrays_for(py, &item.message.manifest.leaves, room, &streams)?;
            (values, targets) = arrays.iter().map(|array| (array.value.clone(), array.part())).unzip();
        }
        // SAFETY: the arrays live through the call.
        let copy = |queue: &Holder| unsafe { queue.copy(item, &targets) };
        if !self.run(py, |queue| Ok(copy(queue)? && (item.has_gpu_parts || queue.take(item))))? {
            return Ok(None);
        }
        let value = build(py, &item.message.manifest.root, &values, false)?;
        if item.has_gpu_parts {
            fetch(&value)?;
            return Ok(self.queue.take(item).then_some(value));
        }
        Ok(Some(value))
    }
}

impl Drop for QueueEnd {
    fn drop(&mut self) {
        self.queue.close();
        Python::try_attach(pinning::fence_unless_capturing);
    }
}

fn tensor_in<'py>(py: Python<'py>, part: Part, guard: MappingGuard, leaf: &Leaf) -> PyResult<Bound<'py, PyAny>> {
    view(&Bound::new(py, Slot::from(bindings::Slot { part, guard, lease: None }))?, 0, leaf, -1)
}

#[pyclass(frozen, module = "warpring._native")]
pub struct Parcel(bindings::Parcel);

#[pymethods]
impl Parcel {
    #[getter]
    fn label(&self) -> &[u8] {
        &self.0.label
    }

    #[staticmethod]
    fn gpu_of(label: &[u8]) -> Outcome<usize> {
        Ok(bindings::Parcel::gpu_of(label)?.ordinal())
    }
}
