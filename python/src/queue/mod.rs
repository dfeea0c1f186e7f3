//! What lies behind `Queue`.

mod pinning;

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyTuple};
use warpring::bindings::{
    self, ElementType, FdStore, Item, Leaf, LeafKind, MappingGuard, Outgoing, Part, QueueFile, QueueHandle,
};
use warpring::{Gpu, RawStream, Readiness};

use crate::arguments::{Timeout, stream_of};
use crate::errors::{Error, Outcome};
use crate::guarded::{closed_here, waiting, waiting_on};
use crate::slot::Slot;
use crate::taken::persist;
use crate::values::{Access, Array, Class, Forecast, Packed, Room, Streams, blank, build, helper, view};

type Prepare<'a, 'py> = &'a dyn Fn(Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>>;

/// What a queue's holders have in common. A forked child goes on with its parent's.
#[pyclass(frozen, module = "warpring._native")]
pub struct QueueFiles(Arc<QueueFile>, Arc<FdStore>);

#[pymethods]
impl QueueFiles {
    /// Those of a new queue.
    #[new]
    fn new(maxsize: u64) -> Outcome<Self> {
        Ok(Self(QueueFile::create(maxsize)?.into(), FdStore::create()?.into()))
    }

    /// Takes over the copies of another process's `numbers`.
    #[staticmethod]
    fn adopt(numbers: [RawFd; 3]) -> Outcome<Self> {
        // SAFETY: the caller gives them up.
        let [file, posting, collecting] = numbers.map(|raw| unsafe { OwnedFd::from_raw_fd(raw) });
        Ok(Self(QueueFile::open(file)?.into(), FdStore { posting, collecting }.into()))
    }

    fn numbers(&self) -> [RawFd; 3] {
        [self.0.as_fd().as_raw_fd(), self.1.posting.as_raw_fd(), self.1.collecting.as_raw_fd()]
    }
}

#[pyclass(frozen, module = "warpring._native")]
pub struct QueueEnd {
    queue: Arc<QueueHandle>,
    forecast: Forecast,
    closing: AtomicBool,
    /// Made when a loop first asks.
    readiness: OnceLock<Readiness>,
}

#[pymethods]
impl QueueEnd {
    #[new]
    fn new(files: &QueueFiles) -> Outcome<Self> {
        let queue = QueueHandle::new(files.0.clone(), Some(files.1.clone()))?.into();
        Ok(Self { queue, forecast: Forecast::default(), closing: false.into(), readiness: OnceLock::new() })
    }

    fn size(&self) -> Outcome<u64> {
        Ok(self.queue.len()?)
    }

    /// Its arrays are in host memory, and among them are the labels of the payloads. False if the queue stayed full.
    #[pyo3(signature = (item, timeout, payloads = Vec::new(), /))]
    fn put(&self, item: &Bound<PyAny>, timeout: Timeout, payloads: Vec<Bound<GpuPayload>>) -> Outcome<bool> {
        // SAFETY: the arrays live through the call.
        self.with_message(item, payloads, |queue, message, payloads| unsafe {
            queue.put(message, payloads, timeout.on_cpu())
        })
    }

    fn put_back(&self, item: &Bound<PyAny>, payloads: Vec<Bound<GpuPayload>>) -> Outcome<bool> {
        // SAFETY: the arrays live through the call.
        self.with_message(item, payloads, |queue, message, payloads| unsafe { queue.put_back(message, payloads) })
    }

    fn await_room(&self, py: Python, timeout: Timeout) -> Outcome<bool> {
        self.run(py, |queue| queue.await_room(timeout.on_cpu()))
    }

    /// The get, which gives this end itself after the timeout. `Receiver::__getitem__` says why it is a subscript.
    fn __getitem__<'py>(this: &Bound<'py, Self>, timeout: Timeout) -> Outcome<Bound<'py, PyAny>> {
        let py = this.py();
        let prepare = |packed: Bound<'py, PyAny>| match packed.is_exact_instance_of::<PyList>() {
            true => helper!(py, "items", "prepare").call1((this, packed)),
            false => Ok(packed),
        };
        let Some(ready) = this.get().get(py, timeout, &prepare)? else { return Ok(this.clone().into_any()) };
        if !(ready.is_instance_of::<PyBytes>() || ready.is_instance_of::<PyTuple>()) {
            return Ok(ready);
        }
        // Unpickling can have effects, so only the getter that has taken the item may do it.
        persist(py, || helper!(py, "items", "load").call1((&ready,))).or_else(|error| {
            persist(py, || helper!(py, "items", "put_back").call1((this, &ready)))?;
            Err(error.into())
        })
    }

    /// The next item as it was put, or `None`.
    fn get_packed<'py>(&self, py: Python<'py>) -> Outcome<Option<Bound<'py, PyAny>>> {
        self.get(py, Timeout::NONE.for_attempt(), &Ok)
    }

    /// `None` if too many descriptors wait already.
    fn enclose(&self, py: Python, descriptors: Vec<RawFd>) -> Outcome<Option<GpuPayload>> {
        // SAFETY: the caller keeps them open.
        let descriptors = Vec::from_iter(descriptors.into_iter().map(|raw| unsafe { BorrowedFd::borrow_raw(raw) }));
        Ok(self.run(py, |queue| queue.enclose(&descriptors))?.map(GpuPayload))
    }

    /// The caller must close them.
    fn open_enclosure(&self, py: Python, label: [u8; 8]) -> Outcome<Vec<RawFd>> {
        let found = self.run(py, |queue| queue.open_enclosure(u64::from_le_bytes(label)))?;
        let found = found.ok_or_else(|| Error::new_err("the shared memory of the queue's next item has gone"))?;
        Ok(found.into_iter().map(OwnedFd::into_raw_fd).collect())
    }

    fn descriptor(&self, py: Python, _is_public: bool) -> Outcome<RawFd> {
        let readiness = self.queue.readiness()?;
        let number = self.readiness.get_or_init(|| readiness).as_raw_fd();
        self.run(py, |queue| queue.is_ready())?;
        self.refuse_closed().map(|()| number)
    }

    fn stow(&self, py: Python, gpu: usize, tensors: Vec<Bound<PyAny>>) -> Outcome<GpuPayload> {
        // SAFETY: the tensors live through the call, which waits for the stream.
        let stow = |gpu, stream: &_, parts: &_| unsafe { self.queue.stow(gpu, stream, parts) };
        self.on_gpu(py, gpu, &tensors, Access::Read, stow).map(GpuPayload)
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
    fn run<R: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&Arc<QueueHandle>) -> warpring::Result<R> + Send,
    ) -> Outcome<R> {
        waiting(py, &self.closing, || Ok(work(&self.queue)?))
    }

    fn with_message(
        &self,
        item: &Bound<PyAny>,
        payloads: Vec<Bound<GpuPayload>>,
        put: impl FnOnce(&QueueHandle, &Outgoing, &[&bindings::GpuPayload]) -> warpring::Result<bool> + Send,
    ) -> Outcome<bool> {
        let Packed { message, arrays: _arrays } = Packed::new(item, None, false, &Streams::new(None))?;
        let payloads: Vec<_> = payloads.iter().map(|payload| &payload.get().0).collect();
        self.run(item.py(), |queue| put(queue, &message, &payloads))
    }

    /// What `prepare` makes of the next item, which is taken only once that has succeeded. `None` after the timeout.
    fn get<'py>(
        &self,
        py: Python<'py>,
        timeout: Timeout,
        prepare: Prepare<'_, 'py>,
    ) -> Outcome<Option<Bound<'py, PyAny>>> {
        let (mut left, started, mut got) = (timeout.on_cpu(), Instant::now(), None);
        let mut room =
            if left.is_zero() { Room::default() } else { self.forecast.make_room(py, &Streams::new(None))? };
        while got.is_none()
            && let Some(item) = self.run(py, |queue| queue.look(left))?
        {
            got = self.take(py, &item, std::mem::take(&mut room), prepare)?;
            left = timeout.on_cpu().saturating_sub(started.elapsed());
        }
        if self.readiness.get().is_some() {
            // An error leaves the descriptor readable, and must not cost the item.
            _ = py.detach(|| self.queue.is_ready());
        }
        if got.is_none() { self.refuse_closed().map(|()| None) } else { Ok(got) }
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
        prepare: Prepare<'_, 'py>,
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
        if !self.run(py, |queue| unsafe { queue.copy(item, &targets) })? {
            return Ok(None);
        }
        match build(py, &item.message.manifest, &values, false).and_then(prepare) {
            Err(error) if error.is_instance_of::<Error>(py) && !self.queue.is_waiting(item) => Ok(None),
            ready => {
                Ok(Some(ready.and_then(|ready| py.check_signals().map(|()| ready))?).filter(|_| self.queue.take(item)))
            }
        }
    }
}

impl Drop for QueueEnd {
    fn drop(&mut self) {
        self.queue.close();
    }
}

fn tensor_in<'py>(py: Python<'py>, part: Part, guard: MappingGuard, leaf: &Leaf) -> PyResult<Bound<'py, PyAny>> {
    view(&Bound::new(py, Slot::from(bindings::Slot { part, guard, lease: None }))?, 0, leaf, -1)
}

#[pyclass(frozen, module = "warpring._native")]
pub struct GpuPayload(bindings::GpuPayload);

#[pymethods]
impl GpuPayload {
    #[getter]
    fn label(&self) -> &[u8] {
        &self.0.label
    }

    #[staticmethod]
    fn gpu_of(label: &[u8]) -> Outcome<usize> {
        Ok(bindings::GpuPayload::gpu_of(label)?.ordinal())
    }
}
