//! What lies behind `Queue`.

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::PyEllipsis;
use warpring::bindings::{self, ElementType, Item, ItemFlags, Leaf, LeafKind, Mailbox, MappingGuard, Part, QueueFile};
use warpring::{Gpu, RawStream};

use crate::arguments::Timeout;
use crate::errors::Outcome;
use crate::guarded::{Guarded, waiting};
use crate::slot::Slot;
use crate::values::{Access, Array, Class, Packed, Streams, blank, build, view};

/// What a queue's holders have in common. A forked child goes on with its parent's.
#[pyclass(frozen, module = "warpring._native")]
pub struct QueueFiles(Arc<QueueFile>, Arc<Mailbox>);

#[pymethods]
impl QueueFiles {
    /// Those of a new queue, or else it takes over the copies of another process's `numbers`.
    #[new]
    fn new(numbers: Option<[RawFd; 3]>) -> Outcome<Self> {
        // SAFETY: the caller gives them up.
        let (file, mailbox) = match numbers.map(|numbers| numbers.map(|raw| unsafe { OwnedFd::from_raw_fd(raw) })) {
            Some([file, posting, collecting]) => (QueueFile::open(file)?, Mailbox { posting, collecting }),
            None => (QueueFile::create()?, Mailbox::create()?),
        };
        Ok(Self(file.into(), mailbox.into()))
    }

    fn numbers(&self) -> [RawFd; 3] {
        [self.0.as_fd().as_raw_fd(), self.1.posting.as_raw_fd(), self.1.collecting.as_raw_fd()]
    }
}

#[pyclass(frozen, module = "warpring._native")]
pub struct QueueEnd {
    queue: Arc<bindings::Queue>,
    mailbox: Arc<Mailbox>,
    most: Option<u64>,
    lends: AtomicBool,
    closing: AtomicBool,
}

#[pymethods]
impl QueueEnd {
    #[new]
    fn new(files: &QueueFiles, maxsize: u64) -> Outcome<Self> {
        let (queue, most) = (bindings::Queue::new(files.0.clone())?.into(), (maxsize > 0).then_some(maxsize));
        Ok(Self { queue, mailbox: files.1.clone(), most, lends: false.into(), closing: false.into() })
    }

    fn size(&self) -> Outcome<u64> {
        Ok(self.queue.len()?)
    }

    /// Its arrays are in host memory. False if the queue stayed full.
    fn put(&self, item: &Bound<PyAny>, timeout: Timeout, has_gpu_parts: bool) -> Outcome<bool> {
        let Packed { message, arrays: _arrays } = Packed::new(item, None, false, &Streams::new(None))?;
        let flags = ItemFlags { is_lent: self.lends.load(Relaxed), has_gpu_parts };
        // SAFETY: the arrays live through the call.
        self.run(item.py(), |queue| unsafe { queue.put(&message, flags, self.most, timeout.on_cpu()) })
    }

    fn await_room(&self, py: Python, timeout: Timeout) -> Outcome<bool> {
        self.run(py, |queue| queue.await_room(self.most, timeout.on_cpu()))
    }

    /// The host part of the next item, or `None` after the timeout. If an item has GPU parts, `prepare` is first shown it
    /// with `None` for its arrays. Without `prepare`, such an item stays in the queue and this gives `...`.
    fn get<'py>(
        &self,
        py: Python<'py>,
        timeout: Timeout,
        prepare: Option<&Bound<'py, PyAny>>,
    ) -> Outcome<Option<Bound<'py, PyAny>>> {
        let (mut left, started) = (timeout.on_cpu(), Instant::now());
        while let Some(item) = self.run(py, |queue| queue.look(left))? {
            if item.flags.has_gpu_parts {
                let Some(prepare) = prepare else { return Ok(Some(PyEllipsis::get(py).to_owned().into_any())) };
                prepare.call1((build(py, &item.message.manifest.root, &[], false)?,))?;
            }
            if let Some(value) = self.take(py, &item)? {
                return Ok(Some(value));
            }
            left = timeout.on_cpu().saturating_sub(started.elapsed());
        }
        Ok(None)
    }

    /// From now on, getters keep the large tensors of this end's items where they lie.
    fn start_lending(&self) {
        self.lends.store(true, Relaxed);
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
    }
}

impl QueueEnd {
    #[inline]
    fn run<R: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&Arc<bindings::Queue>) -> warpring::Result<R> + Send,
    ) -> Outcome<R> {
        waiting(py, &self.closing, || Ok(work(&self.queue)?))
    }

    /// `None` if another getter was first.
    fn take<'py>(&self, py: Python<'py>, item: &Item) -> Outcome<Option<Bound<'py, PyAny>>> {
        let (streams, mut values, mut targets, mut exports) = (Streams::new(None), Vec::new(), Vec::new(), Vec::new());
        for (at, leaf) in item.message.places() {
            let can_view =
                item.flags.is_lent && leaf.kind == LeafKind::Torch && matches!(leaf.element, ElementType::Known(_));
            if can_view && let Some(held) = self.queue.view(item, at, leaf.len)? {
                values.push(tensor_in(py, held.part, Arc::new(held), leaf)?);
                targets.push(Part::Gap(leaf.len));
            } else {
                let array = blank(py, leaf, &streams)?;
                values.push(array.value.clone());
                targets.push(array.part());
                exports.push(array);
            }
        }
        // SAFETY: the arrays live through the call.
        let is_taken = self.run(py, |queue| unsafe { queue.take(item, &targets) })?;
        Ok(is_taken.then(|| build(py, &item.message.manifest.root, &values, false)).transpose()?)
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
pub struct GpuOutbox(Guarded<bindings::GpuOutbox>);

#[pymethods]
impl GpuOutbox {
    #[new]
    fn new(end: &QueueEnd) -> Self {
        Self(Guarded::new(bindings::GpuOutbox::new(end.queue.clone(), end.mailbox.clone())))
    }

    /// Returns the number of the ring that holds them, and their tag.
    fn send(&self, py: Python, gpu: usize, tensors: Vec<Bound<PyAny>>) -> Outcome<(u64, u64)> {
        let gpu = Gpu::new(gpu)?;
        on_gpu(py, gpu, &tensors, Access::Read, |stream, parts| {
            // SAFETY: the tensors live through the call, which waits for the stream.
            self.0.run(py, Duration::MAX, |outbox| Ok(unsafe { outbox.send(gpu, stream, parts) }?))
        })
    }

    fn close(&self, py: Python) -> Outcome {
        self.0.close(py, |_| Ok(()))
    }
}

#[pyclass(frozen, module = "warpring._native")]
pub struct GpuInbox(Guarded<bindings::GpuInbox>);

#[pymethods]
impl GpuInbox {
    #[new]
    fn new(end: &QueueEnd) -> Outcome<Self> {
        Ok(Self(Guarded::new(bindings::GpuInbox::new(&end.queue, end.mailbox.clone())?)))
    }

    /// The ordinal of the GPU that holds this ring. `None` if an earlier getter had it.
    fn open(&self, py: Python, ring: u64) -> Outcome<Option<usize>> {
        self.0.run(py, Duration::MAX, |inbox| Ok(inbox.open(ring)?.map(|gpu| gpu.ordinal())))
    }

    /// The tensors are new.
    fn take(&self, py: Python, gpu: usize, ring: u64, tag: u64, tensors: Vec<Bound<PyAny>>) -> Outcome {
        on_gpu(py, Gpu::new(gpu)?, &tensors, Access::New, |stream, parts| {
            // SAFETY: the tensors belong to that stream.
            self.0.run(py, Duration::MAX, |inbox| Ok(unsafe { inbox.take(ring, stream, tag, parts) }?))
        })
    }

    fn close(&self, py: Python) -> Outcome {
        self.0.close(py, |_| Ok(()))
    }
}

fn on_gpu<R>(
    py: Python,
    gpu: Gpu,
    tensors: &[Bound<PyAny>],
    access: Access,
    work: impl FnOnce(&RawStream, &[Part]) -> Outcome<R>,
) -> Outcome<R> {
    let streams = Streams::new(Some(gpu));
    let arrays = tensors.iter().map(|tensor| Array::prepared(tensor, Class::of(tensor)?, access, &streams));
    let arrays = arrays.collect::<PyResult<Vec<_>>>()?;
    streams.run(py, &arrays, |stream| work(stream, &arrays.iter().map(Array::part).collect::<Vec<_>>()))
}
