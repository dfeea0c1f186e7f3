//! The two sides of a `Queue`, with the calls of a sender and of a receiver.

use std::os::fd::{BorrowedFd, IntoRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyList;
use warpring::Gpu;
use warpring::bindings::{self, Inbox, Outbox, Part, peek_payload, recv_parts};

use crate::arguments::{Form, Timeout, form_of, header_of, parts_of, stream_of};
use crate::errors::Outcome;
use crate::guarded::{Guarded, waiting};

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
    fn send(&self, py: Python, form: Form, parts: &Bound<PyList>, _stream: usize, timeout: Timeout) -> Outcome {
        let (header, (parts, _exports)) = (header_of(form)?, parts_of(parts, false)?);
        self.putter.get().0.run(py, Duration::MAX, |outbox| {
            // SAFETY: the caller holds the parts' owners.
            Ok(unsafe { outbox.send(header, &parts, timeout.on_cpu()) }.map(|()| self.settle(true))?)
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

    fn send_device(&self, py: Python, gpu: usize, form: Form, parts: &Bound<PyList>, stream: usize) -> Outcome<u64> {
        let (header, (parts, _exports)) = (header_of(form)?, parts_of(parts, false)?);
        self.0.run(py, Duration::MAX, |outbox| {
            // SAFETY: the caller holds the parts' owners, and the call waits for the stream.
            Ok(unsafe { outbox.send_device(Gpu::new(gpu)?, &stream_of(stream), header, &parts, Duration::MAX) }?)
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

/// The caller makes one thread's calls at a time, from `choose` to `recv`.
#[pyclass(frozen, module = "warpring._native")]
pub struct Getter(Guarded<Inbox>, Arc<bindings::Mailbox>);

#[pymethods]
impl Getter {
    #[new]
    fn new(mailbox: &Mailbox) -> Outcome<Self> {
        Ok(Self(Guarded::new(Inbox::new(mailbox.0.clone())?), mailbox.0.clone()))
    }

    /// The next item, or `None` after the timeout.
    fn choose(&self, py: Python, timeout: Timeout) -> Outcome<Option<Form>> {
        self.0.run(py, Duration::MAX, |inbox| Ok(inbox.choose(timeout.on_cpu())?.as_ref().map(form_of)))
    }

    fn peek_bytes(&self, py: Python, len: usize, _stream: usize, _timeout: Timeout) -> Outcome<Vec<u8>> {
        self.0.run(py, Duration::MAX, |inbox| {
            let mut start = vec![0; len];
            peek_payload(inbox.chosen()?, &mut start, Duration::ZERO)?;
            Ok(start)
        })
    }

    fn recv(&self, py: Python, form: Form, parts: &Bound<PyList>, _stream: usize, _timeout: Timeout) -> Outcome {
        let (expected, (parts, _exports)) = (header_of(form)?, parts_of(parts, true)?);
        self.0.run(py, Duration::MAX, |inbox| {
            // SAFETY: the caller holds the parts' owners.
            Ok(unsafe { recv_parts(inbox.chosen()?, &expected, &parts, Duration::ZERO) }
                .map(|()| self.1.free_place())?)
        })
    }

    /// The ordinal of the GPU that holds this ring.
    fn gpu_of(&self, py: Python, ring: u64) -> Outcome<usize> {
        self.0.run(py, Duration::MAX, |inbox| Ok(inbox.device(ring)?.0.ordinal()))
    }

    fn recv_device(&self, py: Python, ring: u64, form: Form, parts: &Bound<PyList>, stream: usize) -> Outcome {
        let (expected, (parts, _exports)) = (header_of(form)?, parts_of(parts, true)?);
        self.0.run(py, Duration::MAX, |inbox| {
            let (ring, stream) = (&mut inbox.device(ring)?.1, stream_of(stream));
            // A `get` that was interrupted has left its tensors behind.
            while let Some(stale) =
                Some(ring.end.peek(&stream, Duration::ZERO)?).filter(|next| next.tag() < expected.tag())
            {
                // SAFETY: address 0 drops a message.
                unsafe {
                    ring.recv(&stream, &stale, &[Part::Device { address: 0, len: stale.len() }], Duration::ZERO)
                }?;
            }
            // SAFETY: the caller keeps the parts in stream order.
            Ok(unsafe { ring.recv(&stream, &expected, &parts, Duration::ZERO) }?)
        })
    }

    fn close(&self, py: Python) -> Outcome {
        self.0.close(py, |_| Ok(()))
    }
}
