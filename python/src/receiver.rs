use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyList;
use warpring::bindings::{Mixed, consumer_keeper, peek_payload, recv_parts};
use warpring::{Consumer, StreamConsumer, Wait};

use crate::arguments::{Facts, Form, Place, Spec, Timeout, facts_of, form_of, header_of, parts_of, spec_of, stream_of};
use crate::errors::{Error, Outcome};
use crate::guarded::{Guarded, waiting, within};
use crate::slot::Slot;

enum End {
    Cpu(Box<Consumer>),
    Stream(Box<Mixed<StreamConsumer>>),
}

struct State {
    end: End,
    /// The stream that is reading a slot in place.
    borrowed_on: Option<usize>,
}

impl State {
    fn unborrowed(&mut self, timeout: Timeout) -> Outcome<&mut End> {
        if self.borrowed_on.is_some() {
            return Err(Error::new_err("a GPU end borrows one slot at a time; leave its `with` block first").into());
        }
        if let End::Stream(mixed) = &mut self.end {
            mixed.end.set_timeout(timeout.on_gpu());
        }
        Ok(&mut self.end)
    }
}

#[pyclass(frozen, module = "warpring._native")]
pub struct Receiver {
    #[pyo3(get)]
    facts: Facts,
    state: Guarded<State>,
}

pub fn describe((wait, why): (Wait, &'static str)) -> (String, &'static str) {
    (format!("{wait:?}").to_lowercase(), why)
}

impl Receiver {
    pub fn new(end: Consumer, place: Place) -> Outcome<Self> {
        let gpu = place.gpu_for(end.info())?;
        let facts = facts_of(end.info(), gpu);
        let end = match gpu {
            None => End::Cpu(end.into()),
            Some(gpu) => End::Stream(Mixed::consumer(end.for_streams(&gpu)?)?.into()),
        };
        Ok(Self { facts, state: Guarded::new(State { end, borrowed_on: None }) })
    }
}

#[pymethods]
impl Receiver {
    #[staticmethod]
    fn create(py: Python, name: &str, spec: Spec) -> Outcome<Self> {
        waiting(py, &false.into(), || Self::new(Consumer::create(name, spec_of(spec)?)?, Place::new(None)?))
    }

    #[staticmethod]
    fn open(py: Python, name: &str, device: Option<i32>, timeout: Timeout) -> Outcome<Self> {
        waiting(py, &false.into(), || {
            Place::new(device).and_then(|place| Self::new(Consumer::open(name, timeout.on_cpu())?, place))
        })
    }

    fn peek(&self, py: Python, stream: usize, timeout: Timeout) -> Outcome<Form> {
        self.state.run(py, timeout.on_cpu(), |state| {
            Ok(form_of(&match state.unborrowed(timeout)? {
                End::Cpu(end) => end.peek(timeout.on_cpu()),
                End::Stream(mixed) => mixed.end.peek(&stream_of(stream), timeout.on_cpu()),
            }?))
        })
    }

    /// The first `len` bytes of the next message. They must fit the message and the ring.
    fn peek_bytes(&self, py: Python, len: usize, stream: usize, timeout: Timeout) -> Outcome<Vec<u8>> {
        self.state.run(py, timeout.on_cpu(), |state| {
            let mut start = vec![0; len];
            match state.unborrowed(timeout)? {
                End::Cpu(end) => peek_payload(end, &mut start, timeout.on_cpu()),
                End::Stream(mixed) => mixed.peek_payload(&stream_of(stream), &mut start, timeout.on_cpu()),
            }?;
            Ok(start)
        })
    }

    fn recv(&self, py: Python, form: Form, parts: &Bound<PyList>, stream: usize, timeout: Timeout) -> Outcome {
        let (expected, (parts, _exports)) = (header_of(form)?, parts_of(parts, true)?);
        self.state.run(py, timeout.on_cpu(), |state| {
            Ok(match state.unborrowed(timeout)? {
                // SAFETY: the caller holds the parts' owners.
                End::Cpu(end) => unsafe { recv_parts(end, &expected, &parts, timeout.on_cpu()) },
                // SAFETY: as above, and it keeps GPU parts in stream order.
                End::Stream(mixed) => unsafe { mixed.recv(&stream_of(stream), &expected, &parts, timeout.on_cpu()) },
            }?)
        })
    }

    /// The message that `peek` has found. On the CPU, the ring must be in host memory.
    fn borrow(&self, py: Python, len: usize, stream: usize, timeout: Timeout) -> Outcome<Slot> {
        self.state.run(py, timeout.on_cpu(), |state| match state.unborrowed(timeout)? {
            End::Cpu(end) => {
                let lease = end.borrow(timeout.on_cpu())?;
                Ok(Slot::on_host(&raw const *lease, consumer_keeper(end), Some(lease)))
            }
            End::Stream(mixed) => {
                let slot = Slot::on_gpu(mixed.borrow(&stream_of(stream), len)?, len);
                state.borrowed_on = Some(stream);
                Ok(slot)
            }
        })
    }

    /// Gives a borrowed GPU slot back, after the work on its stream.
    fn release(&self, py: Python) -> Outcome {
        if self.state.is_closed() {
            return Ok(());
        }
        self.state.run(py, Duration::MAX, |state| match (&mut state.end, state.borrowed_on.take()) {
            (End::Stream(mixed), Some(stream)) => Ok(mixed.release(&stream_of(stream))?),
            _ => Ok(()),
        })
    }

    fn skip_to_newest(&self, py: Python, stream: usize, timeout: Timeout) -> Outcome<u64> {
        self.state.run(py, timeout.on_cpu(), |state| match state.unborrowed(timeout)? {
            End::Cpu(end) => Ok(end.skip_to_newest()?),
            End::Stream(mixed) => Ok(mixed.end.skip_to_newest(&stream_of(stream))?),
        })
    }

    fn synchronize(&self, py: Python, timeout: Timeout) -> Outcome {
        self.state.run(py, timeout.on_cpu(), |state| match &mut state.end {
            End::Cpu(_) => Ok(()),
            End::Stream(mixed) => within(timeout.on_cpu(), "queued receives", || mixed.end.synchronize()),
        })
    }

    fn wait_mode(&self, py: Python) -> Outcome<Option<(String, &'static str)>> {
        self.state.run(py, Duration::MAX, |state| match &state.end {
            End::Cpu(_) => Ok(None),
            End::Stream(mixed) => Ok(Some(describe(mixed.end.wait_mode()))),
        })
    }

    fn is_closed(&self) -> bool {
        self.state.is_closed()
    }

    fn refuse_forked(&self) -> Outcome {
        self.state.refuse_forked()
    }

    fn close(&self, py: Python) -> Outcome {
        self.state.close(py, |_| Ok(()))
    }
}
