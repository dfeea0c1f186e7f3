//! The `with` blocks of `reserve` and `borrow`. They are native, so that no signal handler's exception can come
//! between taking a slot and the promise to give it back.

use std::sync::Mutex;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use warpring::bindings::{ElementType, Leaf, LeafKind, Manifest, Outgoing};
use warpring::{Header, Lease};

use crate::arguments::{Tag, Timeout};
use crate::errors::{Outcome, invalid};
use crate::receiver::{Borrowed, Memory, Receiver};
use crate::sender::Sender;
use crate::slot::Slot;
use crate::sync::lock;
use crate::taken::persist;
use crate::values::{Access, Array, Class, blank, build, view};

enum Reserved {
    Slot,
    /// An array to send, where the CPU cannot see the slot.
    Staged(Py<PyAny>),
}

#[pyclass(frozen, module = "warpring._native")]
pub struct Reservation {
    sender: Py<Sender>,
    leaf: Leaf,
    header: Header,
    timeout: Timeout,
    reserved: Mutex<Option<Reserved>>,
}

#[pymethods]
impl Reservation {
    #[new]
    fn new(
        sender: Py<Sender>,
        kind: &str,
        dtype: Option<&str>,
        shape: Vec<usize>,
        tag: Tag,
        timeout: Timeout,
    ) -> Outcome<Self> {
        let kind = LeafKind::named(kind).unwrap_or(LeafKind::Plain);
        let leaf = match (ElementType::named(dtype), &*shape) {
            (ElementType::Bytes, &[len]) => Leaf::bytes(kind, len),
            (ElementType::Known(dtype), _) => Header::tensor(dtype, &shape).map(|_| Leaf::array(kind, dtype, shape))?,
            _ => {
                let dtype = dtype.unwrap_or("bytes");
                return Err(invalid(format!(
                    "cannot reserve {shape:?} of {dtype}: give a length in bytes, or a shape and a usual dtype"
                )));
            }
        };
        let header = leaf.header(tag.0).expect("its type and shape were just checked");
        Ok(Self { sender, leaf, header, timeout, reserved: Mutex::default() })
    }

    fn __enter__<'py>(&self, py: Python<'py>) -> Outcome<Bound<'py, PyAny>> {
        let sender = self.sender.get();
        if !sender.info.sees_slots {
            let kind = if self.leaf.element == ElementType::Bytes { LeafKind::MemoryView } else { self.leaf.kind };
            let staged = blank(py, &Leaf { kind, ..self.leaf.clone() }, &sender.streams)?.value;
            self.replace(Some(Reserved::Staged(staged.clone().unbind())));
            return Ok(staged);
        }
        let slot = sender.reserve(py, self.header, self.timeout)?;
        self.replace(Some(Reserved::Slot));
        let viewed = Bound::new(py, slot).and_then(|slot| view(&slot, 0, &self.leaf, sender.info.gpu));
        Ok(viewed.inspect_err(|_| _ = self.leave(py, false))?)
    }

    #[pyo3(signature = (failure, *_details))]
    fn __exit__(&self, failure: &Bound<PyAny>, _details: &Bound<PyTuple>) -> Outcome {
        self.leave(failure.py(), failure.is_none())
    }
}

impl Reservation {
    fn replace(&self, reserved: Option<Reserved>) -> Option<Reserved> {
        std::mem::replace(&mut *lock(&self.reserved), reserved)
    }

    fn leave(&self, py: Python, publishes: bool) -> Outcome {
        let sender = self.sender.get();
        match self.replace(None) {
            Some(Reserved::Slot) => sender.end_reservation(py, publishes),
            Some(Reserved::Staged(staged)) if publishes => {
                let staged = staged.bind(py);
                let array = Array::prepared(staged, Class::of(staged)?, Access::Read, &sender.streams)?;
                let manifest = Manifest::of_leaf(self.leaf.clone());
                let message = Outgoing::new(&manifest, vec![array.part()], self.header.tag())?;
                sender.send_message(py, &message, &[array], self.timeout)
            }
            _ => Ok(()),
        }
    }
}

/// `ExitStack` and its like can be interrupted between `__enter__` and noting `__exit__`.
impl Drop for Reservation {
    fn drop(&mut self) {
        _ = Python::try_attach(|py| self.leave(py, false));
    }
}

#[pyclass(frozen, module = "warpring._native")]
pub struct Borrowing {
    receiver: Py<Receiver>,
    tag: Option<u64>,
    timeout: Timeout,
    /// While it has a message: the lease of a CPU end, or none for a stream's.
    held: Mutex<Option<Option<Lease>>>,
}

#[pymethods]
impl Borrowing {
    #[new]
    fn new(receiver: Py<Receiver>, tag: Tag, timeout: Timeout) -> Self {
        Self { receiver, tag: tag.0, timeout, held: Mutex::default() }
    }

    fn __enter__<'py>(&self, py: Python<'py>) -> Outcome<Bound<'py, PyAny>> {
        let receiver = self.receiver.get();
        let Some(Borrowed { incoming, memory, lease, is_trusted }) = receiver.borrow(py, self.tag, self.timeout)?
        else {
            return receiver.recv(py, Tag(self.tag), false, self.timeout);
        };
        let _earlier = lock(&self.held).replace(lease);
        let (slots, is_whole) = match memory {
            Memory::Message(slot) => (vec![slot], true),
            Memory::Leaves(slots) => (slots, false),
        };
        let value =
            slots.into_iter().map(|slot| Bound::new(py, slot)).collect::<PyResult<Vec<_>>>().and_then(|slots| {
                let view_of = |(index, (offset, leaf))| {
                    let (slot, offset): (&Bound<Slot>, _) =
                        if is_whole { (&slots[0], offset) } else { (&slots[index], 0) };
                    view(slot, offset, leaf, if slot.get().is_on_gpu { receiver.info.gpu } else { -1 })
                };
                let views = || incoming.places().enumerate().map(view_of).collect::<PyResult<Vec<_>>>();
                persist(py, || build(py, &incoming.manifest, &views()?, is_trusted))
            });
        Ok(value.inspect_err(|_| _ = self.leave(py))?)
    }

    #[pyo3(signature = (*details))]
    fn __exit__(&self, details: &Bound<PyTuple>) -> Outcome {
        self.leave(details.py())
    }
}

impl Borrowing {
    fn leave(&self, py: Python) -> Outcome {
        let held = lock(&self.held).take();
        match held {
            Some(Some(lease)) => Ok(lease.release()?),
            Some(None) => self.receiver.get().release(py),
            None => Ok(()),
        }
    }
}

impl Drop for Borrowing {
    fn drop(&mut self) {
        _ = Python::try_attach(|py| self.leave(py));
    }
}
