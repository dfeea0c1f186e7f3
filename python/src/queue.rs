//! The two sides of a `Queue`, with the calls of a sender and of a receiver.

use std::os::fd::{BorrowedFd, IntoRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyList;
use warpring::Gpu;
use warpring::bindings::{self, Inbox, Outbox, peek_payload, recv_parts};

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

    fn take_place(&self, py: Python, most: u32, timeout: Timeout) -> Outcome<bool> {
        Ok(self.0.take_place(most, Duration::ZERO)?
            || waiting(py, &AtomicBool::new(false), || Ok(self.0.take_place(most, timeout.on_cpu())?))?)
    }

    fn free_place(&self) {
        self.0.free_place();
    }
}

#[pyclass(frozen, module = "warpring._native")]
pub struct Putter(Guarded<Outbox>);

#[pymethods]
impl Putter {
    #[new]
    fn new(mailbox: &Mailbox) -> Self {
        Self(Guarded::new(Outbox::new(mailbox.0.clone())))
    }

    fn send(&self, py: Python, form: Form, parts: &Bound<PyList>, _stream: usize, timeout: Timeout) -> Outcome {
        let (header, (parts, _exports)) = (header_of(form)?, parts_of(parts, false)?);
        // SAFETY: the caller holds the parts' owners.
        self.0.run(py, Duration::MAX, |outbox| Ok(unsafe { outbox.send(header, &parts, timeout.on_cpu()) }?))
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
pub struct Getter(Guarded<Inbox>);

#[pymethods]
impl Getter {
    #[new]
    fn new(mailbox: &Mailbox) -> Outcome<Self> {
        Ok(Self(Guarded::new(Inbox::new(mailbox.0.clone())?)))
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
        // SAFETY: the caller holds the parts' owners.
        self.0.run(py, Duration::MAX, |inbox| {
            Ok(unsafe { recv_parts(inbox.chosen()?, &expected, &parts, Duration::ZERO) }?)
        })
    }

    /// The ordinal of the GPU that holds this ring.
    fn gpu_of(&self, py: Python, ring: u64) -> Outcome<usize> {
        self.0.run(py, Duration::MAX, |inbox| Ok(inbox.device(ring)?.0.ordinal()))
    }

    fn recv_device(&self, py: Python, ring: u64, form: Form, parts: &Bound<PyList>, stream: usize) -> Outcome {
        let (expected, (parts, _exports)) = (header_of(form)?, parts_of(parts, true)?);
        self.0.run(py, Duration::MAX, |inbox| {
            // SAFETY: the caller keeps the parts in stream order.
            Ok(unsafe { inbox.device(ring)?.1.recv(&stream_of(stream), &expected, &parts, Duration::ZERO) }?)
        })
    }

    fn close(&self, py: Python) -> Outcome {
        self.0.close(py, |_| Ok(()))
    }
}
