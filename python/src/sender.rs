use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyList;
use warpring::bindings::{Mixed, producer_keeper, send_parts};
use warpring::{Header, Producer, StreamProducer};

use crate::arguments::{Facts, Form, Place, Spec, Timeout, facts_of, header_of, parts_of, spec_of, stream_of};
use crate::errors::{Error, Outcome};
use crate::guarded::{Guarded, waiting, within};
use crate::slot::Slot;

enum End {
    Cpu(Box<Producer>),
    Stream(Box<Mixed<StreamProducer>>),
}

struct State {
    end: End,
    /// The header and the stream of a slot that Python is writing.
    reserved: Option<(Header, usize)>,
}

impl State {
    fn unreserved(&mut self, timeout: Timeout) -> Outcome<&mut End> {
        if self.reserved.is_some() {
            return Err(Error::new_err("a slot is reserved; leave its `with` block before the next message").into());
        }
        if let End::Stream(mixed) = &mut self.end {
            mixed.end.set_timeout(timeout.on_gpu());
        }
        Ok(&mut self.end)
    }
}

#[pyclass(frozen, module = "warpring._native")]
pub struct Sender {
    #[pyo3(get)]
    facts: Facts,
    state: Guarded<State>,
}

impl Sender {
    pub fn new(end: Producer, place: Place) -> Outcome<Self> {
        let gpu = place.gpu_for(end.info())?;
        let facts = facts_of(end.info(), gpu);
        let end = match gpu {
            None => End::Cpu(end.into()),
            Some(gpu) => End::Stream(Mixed::producer(end.for_streams(&gpu)?)?.into()),
        };
        Ok(Self { facts, state: Guarded::abandoned_by(State { end, reserved: None }, |state| abort(state.end)) })
    }
}

#[pymethods]
impl Sender {
    #[staticmethod]
    fn create(py: Python, name: &str, spec: Spec) -> Outcome<Self> {
        waiting(py, &false.into(), || Self::new(Producer::create(name, spec_of(spec)?)?, Place::new(None)?))
    }

    #[staticmethod]
    fn open(py: Python, name: &str, device: Option<i32>, timeout: Timeout) -> Outcome<Self> {
        waiting(py, &false.into(), || {
            Place::new(device).and_then(|place| Self::new(Producer::open(name, timeout.on_cpu())?, place))
        })
    }

    fn send(&self, py: Python, form: Form, parts: &Bound<PyList>, stream: usize, timeout: Timeout) -> Outcome {
        let (header, (parts, _exports)) = (header_of(form)?, parts_of(parts, false)?);
        self.state.run(py, timeout.on_cpu(), |state| {
            Ok(match state.unreserved(timeout)? {
                // SAFETY: the caller holds the parts' owners.
                End::Cpu(end) => unsafe { send_parts(end, &header, &parts, timeout.on_cpu()) },
                // SAFETY: as above, and it keeps GPU parts in stream order.
                End::Stream(mixed) => unsafe { mixed.send(&stream_of(stream), &header, &parts) },
            }?)
        })
    }

    /// On the CPU, the ring must be in host memory.
    fn reserve(&self, py: Python, form: Form, stream: usize, timeout: Timeout) -> Outcome<Slot> {
        let header = header_of(form)?;
        self.state.run(py, timeout.on_cpu(), |state| {
            let slot = match state.unreserved(timeout)? {
                End::Cpu(end) => {
                    let bytes = &raw mut *end.reserve(header, timeout.on_cpu())?;
                    Slot::on_host(bytes, producer_keeper(end), None)
                }
                End::Stream(mixed) => Slot::on_gpu(mixed.reserve(&stream_of(stream), &header)?, header.len()),
            };
            state.reserved = Some((header, stream));
            Ok(slot)
        })
    }

    fn end_reservation(&self, py: Python, publish: bool) -> Outcome {
        if !publish && self.state.is_closed() {
            return Ok(());
        }
        self.state.run(py, Duration::MAX, |state| {
            let Some((header, stream)) = state.reserved.take().filter(|_| publish) else { return Ok(()) };
            Ok(match &mut state.end {
                // The credit is still ours, so this is the same slot.
                End::Cpu(end) => end.reserve(header, Duration::ZERO)?.publish(),
                End::Stream(mixed) => mixed.publish(&stream_of(stream), &header),
            }?)
        })
    }

    fn consumers(&self, py: Python) -> Outcome<usize> {
        self.state.run(py, Duration::MAX, |state| match &state.end {
            End::Cpu(end) => Ok(end.consumers()),
            End::Stream(mixed) => Ok(mixed.end.consumers()),
        })
    }

    fn wait_for_consumers(&self, py: Python, count: usize, timeout: Timeout) -> Outcome {
        self.state.run(py, timeout.on_cpu(), |state| match &mut state.end {
            End::Cpu(end) => Ok(end.wait_for_consumers(count, timeout.on_cpu())?),
            End::Stream(mixed) => Ok(mixed.end.wait_for_consumers(count, timeout.on_cpu())?),
        })
    }

    fn synchronize(&self, py: Python, timeout: Timeout) -> Outcome {
        self.state.run(py, timeout.on_cpu(), |state| synchronize(&mut state.end, timeout))
    }

    fn flush(&self, py: Python, timeout: Timeout) -> Outcome {
        self.state.run(py, timeout.on_cpu(), |state| {
            synchronize(&mut state.end, timeout)?;
            match &mut state.end {
                End::Cpu(end) => Ok(end.flush(timeout.on_cpu())?),
                End::Stream(mixed) => Ok(mixed.end.flush(timeout.on_cpu())?),
            }
        })
    }

    fn wait_mode(&self, py: Python) -> Outcome<Option<(String, &'static str)>> {
        self.state.run(py, Duration::MAX, |state| match &state.end {
            End::Cpu(_) => Ok(None),
            End::Stream(mixed) => Ok(Some(crate::receiver::describe(mixed.end.wait_mode()))),
        })
    }

    fn close(&self, py: Python, timeout: Timeout) -> Outcome {
        self.state.close(py, |State { mut end, .. }| match (synchronize(&mut end, timeout), end) {
            (Ok(()), End::Cpu(end)) => Ok(end.close(timeout.on_close())?),
            (Ok(()), End::Stream(mixed)) => Ok(mixed.end.close(timeout.on_close())?),
            // Some message did not go, so the consumer must not take this for the end.
            (failed, end) => failed.inspect_err(|_| abort(end)),
        })
    }

    fn abort(&self, py: Python) -> Outcome {
        self.state.close(py, |state| {
            abort(state.end);
            Ok(())
        })
    }
}

fn synchronize(end: &mut End, timeout: Timeout) -> Outcome {
    match end {
        End::Cpu(_) => Ok(()),
        End::Stream(mixed) => within(timeout.on_cpu(), "queued sends", || mixed.end.synchronize()),
    }
}

fn abort(end: End) {
    match end {
        End::Cpu(end) => end.abort(),
        End::Stream(mixed) => mixed.end.abort(),
    }
}
