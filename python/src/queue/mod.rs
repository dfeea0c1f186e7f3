//! What lies behind `Queue`.

mod items;
mod pinning;

use std::cell::RefCell;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use warpring::Readiness;
use warpring::bindings::{
    self, ElementType, FdStore, Item, Leaf, LeafKind, MappingGuard, Outgoing, Part, QueueFile, QueueHandle,
};

use crate::arguments::Timeout;
use crate::errors::Outcome;
use crate::exceptions::Error;
use crate::guarded::{closed_here, waiting};
use crate::slot::Slot;
use crate::taken::persist;
use crate::values::{Forecast, Packed, Room, Streams, blank, build, view};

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

    /// False if the queue stayed full.
    fn put(&self, value: &Bound<PyAny>, sharing: &Bound<PyAny>, timeout: Timeout) -> Outcome<bool> {
        let (item, mut left) = (items::Item::of(value, sharing)?, timeout.on_cpu());
        if item.has_payloads()? {
            let started = Instant::now();
            if !self.run(value.py(), |queue| queue.await_room(left))? {
                return Ok(false);
            }
            left = left.saturating_sub(started.elapsed());
        }
        let (message, payloads) = item.to_message(self)?;
        // SAFETY: the arrays live through the call.
        self.with_message(&message, &payloads, |queue, message, payloads| unsafe { queue.put(message, payloads, left) })
    }

    /// The get, which gives this end itself after the timeout. `Receiver::__getitem__` says why it is a subscript.
    fn __getitem__<'py>(this: &Bound<'py, Self>, timeout: Timeout) -> Outcome<Bound<'py, PyAny>> {
        let (py, end) = (this.py(), this.get());
        let Some(item) = end.get(py, timeout, |message| items::Item::from_message(end, message))? else {
            return Ok(this.clone().into_any());
        };
        let item = RefCell::new(item);
        persist(py, || item.borrow_mut().load()).or_else(|error| {
            persist(py, || Ok(end.put_back(&item.borrow())?))?;
            Err(error.into())
        })
    }

    /// For a `SimpleQueue`, whose items have no payloads. This and the next three are the steps of a put and a get.
    fn pack<'py>(&self, value: &Bound<'py, PyAny>, sharing: &Bound<'py, PyAny>) -> Outcome<Bound<'py, PyAny>> {
        Ok(items::Item::of(value, sharing)?.to_message(self)?.0)
    }

    fn put_packed(&self, message: &Bound<PyAny>) -> Outcome<bool> {
        // SAFETY: the arrays live through the call.
        self.with_message(message, &[], |queue, message, _| unsafe { queue.put(message, &[], Duration::MAX) })
    }

    /// `None` if there is none.
    fn get_packed<'py>(&self, py: Python<'py>) -> Outcome<Option<Bound<'py, PyAny>>> {
        self.get(py, Timeout::NONE.for_attempt(), Ok)
    }

    fn unpack<'py>(&self, message: Bound<'py, PyAny>) -> Outcome<Bound<'py, PyAny>> {
        Ok(items::Item::from_message(self, message)?.load()?)
    }

    fn descriptor(&self, py: Python, _is_public: bool) -> Outcome<RawFd> {
        let readiness = self.queue.readiness()?;
        let number = self.readiness.get_or_init(|| readiness).as_raw_fd();
        self.run(py, |queue| queue.is_ready())?;
        self.refuse_closed().map(|()| number)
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

    fn put_back(&self, item: &items::Item) -> Outcome<bool> {
        let (message, payloads) = item.to_message(self)?;
        // SAFETY: the arrays live through the call.
        self.with_message(&message, &payloads, |queue, message, payloads| unsafe { queue.put_back(message, payloads) })
    }

    fn with_message(
        &self,
        item: &Bound<PyAny>,
        payloads: &[bindings::GpuPayload],
        put: impl FnOnce(&QueueHandle, &Outgoing, &[&bindings::GpuPayload]) -> warpring::Result<bool> + Send,
    ) -> Outcome<bool> {
        let Packed { message, arrays: _arrays } = Packed::new(item, None, false, &Streams::new(None))?;
        let payloads = Vec::from_iter(payloads);
        self.run(item.py(), |queue| put(queue, &message, &payloads))
    }

    /// What `prepare` makes of the next item, which is taken only once that has succeeded. `None` after the timeout.
    fn get<'py, T>(
        &self,
        py: Python<'py>,
        timeout: Timeout,
        prepare: impl Fn(Bound<'py, PyAny>) -> Outcome<T>,
    ) -> Outcome<Option<T>> {
        let (mut left, started, mut got) = (timeout.on_cpu(), Instant::now(), None);
        let mut room =
            if left.is_zero() { Room::default() } else { self.forecast.make_room(py, &Streams::new(None))? };
        while got.is_none()
            && let Some(item) = self.run(py, |queue| queue.look(left))?
        {
            got = self.take(py, &item, std::mem::take(&mut room), &prepare)?;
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

    /// `None` if another getter was first.
    fn take<'py, T>(
        &self,
        py: Python<'py>,
        item: &Item,
        room: Room<'py>,
        prepare: impl Fn(Bound<'py, PyAny>) -> Outcome<T>,
    ) -> Outcome<Option<T>> {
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
        match build(py, &item.message.manifest, &values, false).and_then(|message| Ok(prepare(message)?)) {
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
