//! The two sides of a `Queue`.

use std::os::fd::{BorrowedFd, IntoRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use pyo3::prelude::*;
use warpring::bindings::{self, Inbox, Outbox, Part};
use warpring::{Gpu, RawStream};

use crate::arguments::Timeout;
use crate::errors::Outcome;
use crate::guarded::{Guarded, waiting};
use crate::values::{Access, Array, Class, Packed, Streams, blank, build};

#[pyclass(frozen, module = "warpring._native")]
pub struct Mailbox(Arc<bindings::Mailbox>);

#[pymethods]
impl Mailbox {
    /// The caller owns the descriptors.
    #[staticmethod]
    fn create_files() -> Outcome<Vec<RawFd>> {
        Ok(bindings::Mailbox::create_files()?.into_iter().map(IntoRawFd::into_raw_fd).collect())
    }

    #[new]
    fn new(files: [RawFd; 4]) -> Outcome<Self> {
        // SAFETY: the caller keeps them open during the call.
        Ok(Self(Arc::new(bindings::Mailbox::attach(files.map(|file| unsafe { BorrowedFd::borrow_raw(file) }))?)))
    }

    fn __len__(&self) -> usize {
        self.0.len() as usize
    }
}

/// Room for one item. Python can raise between any two calls, so the count is kept here.
#[pyclass(frozen, module = "warpring._native")]
pub struct Place {
    putter: Py<Putter>,
    is_settled: AtomicBool,
}

impl Place {
    fn settle(&self, was_sent: bool) {
        if !self.is_settled.swap(true, Relaxed) {
            self.putter.get().1.settle(was_sent);
        }
    }
}

#[pymethods]
impl Place {
    /// Its arrays are in host memory.
    fn send(&self, item: &Bound<PyAny>, timeout: Timeout) -> Outcome {
        let Packed { message, arrays: _arrays } = Packed::new(item, None, false, &Streams::new(None))?;
        self.putter.get().0.run(item.py(), Duration::MAX, |outbox| {
            // SAFETY: the arrays live through the call.
            Ok(unsafe { outbox.send(&message, timeout.on_cpu()) }.map(|()| self.settle(true))?)
        })
    }

    /// Gives the room back, unless the item has gone.
    fn cancel(&self) {
        self.settle(false);
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.settle(false);
    }
}

#[pyclass(frozen, module = "warpring._native")]
pub struct Putter(Guarded<Outbox>, Arc<bindings::Mailbox>);

#[pymethods]
impl Putter {
    #[new]
    fn new(mailbox: &Mailbox) -> Self {
        Self(Guarded::new(Outbox::new(mailbox.0.clone())), mailbox.0.clone())
    }

    /// `None` if the queue stayed full.
    fn take_place(this: Bound<Self>, most: u32, timeout: Timeout) -> Outcome<Option<Place>> {
        let mailbox = &this.get().1;
        let is_taken = mailbox.take_place(most, Duration::ZERO)?
            || waiting(this.py(), &AtomicBool::new(false), || Ok(mailbox.take_place(most, timeout.on_cpu())?))?;
        Ok(is_taken.then(|| Place { putter: this.unbind(), is_settled: false.into() }))
    }

    /// Returns the number of the ring that holds them.
    fn send_device(&self, py: Python, gpu: usize, tag: u64, tensors: Vec<Bound<PyAny>>) -> Outcome<u64> {
        let gpu = Gpu::new(gpu)?;
        on_gpu(py, gpu, &tensors, Access::Read, |stream, parts| {
            self.0.run(py, Duration::MAX, |outbox| {
                // SAFETY: the tensors live through the call, which waits for the stream.
                Ok(unsafe { outbox.send_device(gpu, stream, tag, parts, Duration::MAX) }?)
            })
        })
    }

    fn abandon_device_rings(&self, py: Python) -> Outcome {
        self.0.run(py, Duration::MAX, |outbox| {
            outbox.abandon_device_rings();
            Ok(())
        })
    }

    fn close(&self, py: Python) -> Outcome {
        self.0.close(py, |_| Ok(()))
    }
}

/// The caller makes one thread's calls at a time.
#[pyclass(frozen, module = "warpring._native")]
pub struct Getter(Guarded<Inbox>);

#[pymethods]
impl Getter {
    #[new]
    fn new(mailbox: &Mailbox) -> Outcome<Self> {
        Ok(Self(Guarded::new(Inbox::new(mailbox.0.clone())?)))
    }

    /// The host part of the next item, or `None` after the timeout. While a container is still in the queue,
    /// `prepare` is shown it with `None` for its arrays.
    fn get<'py>(&self, timeout: Timeout, prepare: &Bound<'py, PyAny>) -> Outcome<Option<Bound<'py, PyAny>>> {
        let (py, streams) = (prepare.py(), Streams::new(None));
        let Some(item) = self.0.run(py, Duration::MAX, |inbox| Ok(inbox.look(timeout.on_cpu())?))? else {
            return Ok(None);
        };
        if item.is_container() {
            prepare.call1((build(py, &item.manifest.root, &[], false)?,))?;
        }
        let arrays = item.manifest.leaves.iter().map(|leaf| blank(py, leaf, &streams)).collect::<PyResult<Vec<_>>>()?;
        let targets = arrays.iter().map(Array::part).collect();
        // SAFETY: the arrays live through the call.
        self.0.run(py, Duration::MAX, |inbox| Ok(unsafe { inbox.take(&item, targets) }?))?;
        let values: Vec<_> = arrays.into_iter().map(|array| array.value).collect();
        Ok(Some(build(py, &item.manifest.root, &values, false)?))
    }

    /// The ordinal of the GPU that holds this ring.
    fn gpu_of(&self, py: Python, ring: u64) -> Outcome<usize> {
        self.0.run(py, Duration::MAX, |inbox| Ok(inbox.gpu_of(ring)?.ordinal()))
    }

    /// The tensors are new.
    fn recv_device(&self, py: Python, ring: u64, tag: u64, tensors: Vec<Bound<PyAny>>) -> Outcome {
        on_gpu(py, Gpu::new(self.gpu_of(py, ring)?)?, &tensors, Access::New, |stream, parts| {
            // SAFETY: the tensors belong to that stream.
            self.0.run(py, Duration::MAX, |inbox| Ok(unsafe { inbox.take_device(ring, stream, tag, parts) }?))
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
