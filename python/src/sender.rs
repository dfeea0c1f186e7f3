use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use pyo3::prelude::*;
use warpring::bindings::{Outgoing, Producer};
use warpring::{Header, RawStream};

use crate::arguments::{EndInfo, Place, Spec, Tag, Timeout, describe_wait, drive_on, spec_of};
use crate::errors::Outcome;
use crate::exceptions::Error;
use crate::exit;
use crate::frameworks::stream_of;
use crate::guarded::{Guarded, waiting, within};
use crate::keep_alive::{self, LentArrays};
use crate::kernel_end::{End, KernelEnd};
use crate::pool::Loan;
use crate::readiness::{Watched, unless_busy};
use crate::slot::Slot;
use crate::values::{Access, Array, Packed, Streams};

struct State {
    end: Producer,
    /// The header and the stream of a slot that Python is writing.
    reserved: Option<(Header, usize)>,
}

impl State {
    #[inline]
    fn unreserved(&mut self, timeout: Timeout) -> Outcome<&mut Producer> {
        if self.reserved.is_some() {
            return Err(Error::new_err("a slot is reserved; leave its `with` block before the next message").into());
        }
        self.end.set_timeout(timeout.on_gpu());
        Ok(&mut self.end)
    }
}

impl Watched for State {
    fn readiness(&mut self) -> warpring::Result<warpring::Readiness> {
        self.end.readiness()
    }

    fn refresh(&mut self) {
        _ = self.end.has_room(0);
    }
}

#[pyclass(frozen, module = "warpring._native")]
pub struct Sender {
    #[pyo3(get)]
    pub info: EndInfo,
    state: Guarded<State>,
    /// Dropped after the end, which may still use one of its streams.
    pub streams: Streams,
    has_sent: AtomicBool,
    /// Its last send raised.
    has_failed: AtomicBool,
}

impl Sender {
    pub fn new(end: warpring::Producer, place: Place) -> Outcome<Self> {
        let gpu = place.gpu_for(end.info())?;
        Ok(Self::on(end, gpu)?)
    }

    pub fn on(end: warpring::Producer, gpu: Option<warpring::Gpu>) -> warpring::Result<Self> {
        let info = EndInfo::new(end.info(), gpu);
        let state = State { end: Producer::new(end, drive_on(gpu))?, reserved: None };
        let state = Guarded::abandoned_by(state, |state| state.end.abort()).on(gpu);
        Ok(Self { info, state, streams: Streams::new(gpu), has_sent: false.into(), has_failed: false.into() })
    }

    #[inline]
    fn note_sent(&self) {
        self.has_sent.store(true, Relaxed);
        self.has_failed.store(false, Relaxed);
    }

    /// `arrays` own the memory of the message's parts.
    #[inline]
    pub fn send_message(&self, py: Python, message: &Outgoing, arrays: &[Array], timeout: Timeout) -> Outcome {
        self.streams.run(py, arrays, |stream| {
            self.state.run(py, timeout.on_cpu(), |state| {
                // SAFETY: the arrays live through the call, and `Streams::run` keeps those on a GPU in stream order.
                unsafe { state.unreserved(timeout)?.send(stream, message, timeout.on_cpu()) }?;
                self.note_sent();
                Ok(())
            })
        })
    }

    fn pack_to_lend<'py>(&self, value: &Bound<'py, PyAny>, tag: Tag) -> Outcome<(Packed<'py>, LentArrays)> {
        self.state.refuse_forked()?;
        let mut packed = Packed::new(value, tag.0, true, &self.streams)?;
        // PyTorch reuses a tensor's memory without telling the pool.
        let owner = LentArrays(packed.arrays.iter().map(Array::owner).collect::<PyResult<_>>()?);
        packed.arrays.iter_mut().for_each(|array| array.access = Access::Lent);
        keep_alive::drop_returned(value.py());
        Ok((packed, owner))
    }

    fn lend(
        &self,
        state: &mut State,
        stream: &RawStream,
        message: &Outgoing,
        owner: LentArrays,
        timeout: Timeout,
    ) -> Outcome<Loan> {
        // SAFETY: the owner keeps the message's parts until the loan ends.
        let loan = unsafe { state.unreserved(timeout)?.share(stream, message, Box::new(owner), timeout.on_cpu()) }?;
        self.note_sent();
        Ok(Loan { loan, uses_gpu: self.info.gpu >= 0 })
    }

    pub fn reserve(&self, py: Python, header: Header, timeout: Timeout) -> Outcome<Slot> {
        let stream = self.streams.current(py)?;
        self.state.run(py, timeout.on_cpu(), |state| {
            let slot = state.unreserved(timeout)?.reserve(&stream_of(stream), &header, timeout.on_cpu())?;
            state.reserved = Some((header, stream));
            Ok(slot.into())
        })
    }

    pub fn end_reservation(&self, py: Python, publishes: bool) -> Outcome {
        if !publishes && self.state.is_closed() {
            return Ok(());
        }
        self.state.run(py, Duration::MAX, |state| {
            let Some((header, stream)) = state.reserved.take().filter(|_| publishes) else { return Ok(()) };
            state.end.publish(&stream_of(stream), &header)?;
            self.note_sent();
            Ok(())
        })
    }
}

#[derive(IntoPyObject)]
enum Attempted {
    Lent(Loan),
    Lacks(usize),
}

#[pymethods]
impl Sender {
    #[staticmethod]
    fn create(py: Python, name: &str, spec: Spec) -> Outcome<Self> {
        waiting(py, &false.into(), || Self::new(warpring::Producer::create(name, spec_of(spec)?)?, Place::new(None)?))
    }

    #[staticmethod]
    fn open(py: Python, name: &str, device: Option<i32>, timeout: Timeout) -> Outcome<Self> {
        waiting(py, &false.into(), || {
            Place::new(device).and_then(|place| Self::new(warpring::Producer::open(name, timeout.on_cpu())?, place))
        })
    }

    /// The send. See `Receiver::__getitem__` for why it is a subscript.
    fn __setitem__(&self, options: (Tag, Timeout), value: &Bound<PyAny>) -> Outcome {
        let (tag, timeout) = options;
        self.state.refuse_forked()?;
        self.has_failed.store(true, Relaxed);
        let Packed { message, arrays } = Packed::new(value, tag.0, true, &self.streams)?;
        self.send_message(value.py(), &message, &arrays, timeout)
    }

    /// `None` once it is sent, or else the length for which there was no room.
    fn try_send(&self, value: &Bound<PyAny>, tag: Tag, timeout: Timeout) -> Outcome<Option<usize>> {
        self.state.refuse_forked()?;
        let (py, Packed { message, arrays }) = (value.py(), Packed::new(value, tag.0, true, &self.streams)?);
        let turn = unless_busy(py, self.state.turn(py, Duration::ZERO))?;
        let is_sent = self.streams.run(py, &arrays, |stream| {
            // SAFETY: as in `send_message`.
            turn.run(|state| Ok(unsafe { state.unreserved(timeout)?.send_if_room(stream, &message) }?))
        })?;
        is_sent.then(|| self.note_sent());
        Ok((!is_sent).then_some(message.header.len()))
    }

    fn has_room(&self, py: Python, len: usize) -> Outcome<bool> {
        self.state.attempt(py, |state| Ok(state.end.has_room(len)?))
    }

    fn is_drained(&self, py: Python) -> Outcome<bool> {
        self.state.attempt(py, |state| Ok(state.end.is_drained()?))
    }

    fn descriptor(&self, py: Python, is_public: bool) -> Outcome<RawFd> {
        self.state.descriptor(py, is_public)
    }

    fn share(&self, value: &Bound<PyAny>, tag: Tag, timeout: Timeout) -> Outcome<Loan> {
        self.has_failed.store(true, Relaxed);
        let (Packed { message, arrays }, owner) = self.pack_to_lend(value, tag)?;
        self.streams.run(value.py(), &arrays, |stream| {
            self.state.run(value.py(), timeout.on_cpu(), |state| self.lend(state, stream, &message, owner, timeout))
        })
    }

    /// The loan, or else the length for which there was no room.
    fn try_share(&self, value: &Bound<PyAny>, tag: Tag, timeout: Timeout) -> Outcome<Attempted> {
        let (py, (Packed { message, arrays }, owner)) = (value.py(), self.pack_to_lend(value, tag)?);
        let turn = unless_busy(py, self.state.turn(py, Duration::ZERO))?;
        self.streams.run(py, &arrays, |stream| {
            turn.run(|state| match state.end.room_to_share(&message) {
                len if !state.unreserved(timeout)?.has_room(len)? => Ok(Attempted::Lacks(len)),
                _ => self.lend(state, stream, &message, owner, timeout.for_attempt()).map(Attempted::Lent),
            })
        })
    }

    fn for_kernels(&self, py: Python, gpu: usize) -> Outcome<KernelEnd> {
        let prepare = |state: &mut State, gpu| Ok(state.unreserved(Timeout::NONE)?.prepare_for_kernels(gpu)?);
        KernelEnd::take(py, (&self.state, gpu), prepare, |state, gpu| state.end.for_kernels(gpu).map(End::Producer))
    }

    #[getter]
    fn has_sent(&self) -> bool {
        self.has_sent.load(Relaxed)
    }

    #[getter]
    fn has_failed(&self) -> bool {
        self.has_failed.load(Relaxed)
    }

    fn consumers(&self, py: Python) -> Outcome<usize> {
        self.state.run(py, Duration::MAX, |state| Ok(state.end.consumers()))
    }

    fn wait_for_consumers(&self, py: Python, count: usize, timeout: Timeout) -> Outcome {
        self.state.run(py, timeout.on_cpu(), |state| Ok(state.end.wait_for_consumers(count, timeout.on_cpu())?))
    }

    pub fn synchronize(&self, py: Python, timeout: Timeout) -> Outcome {
        let waited = self.state.run(py, timeout.on_cpu(), |state| synchronize(&mut state.end, timeout));
        self.streams.let_go();
        waited
    }

    fn flush(&self, py: Python, timeout: Timeout) -> Outcome {
        self.synchronize(py, timeout)?;
        self.state.run(py, timeout.on_cpu(), |state| Ok(state.end.flush(timeout.on_cpu())?))
    }

    fn wait_mode(&self, py: Python) -> Outcome<Option<(String, &'static str)>> {
        self.state.run(py, Duration::MAX, |state| Ok(state.end.wait_mode().map(describe_wait)))
    }

    pub fn close(&self, py: Python, timeout: Timeout) -> Outcome {
        let closed = self.state.close(py, |State { mut end, .. }| match synchronize(&mut end, timeout) {
            Ok(()) => Ok(end.close(timeout.on_close())?),
            // Some message did not go, so the consumer must not take this for the end.
            failed => failed.inspect_err(|_| end.abort()),
        });
        self.streams.let_go();
        keep_alive::drop_returned(py);
        closed
    }

    /// As `close`, but the ring ends only with the process, and as a failure unless its status is zero.
    fn close_at_exit(this: Bound<Self>, timeout: Timeout) -> Outcome {
        let (py, sender, kept) = (this.py(), this.get(), this.clone().unbind());
        let has_sent = sender.has_sent();
        sender.state.close(py, |State { mut end, .. }| match synchronize(&mut end, timeout) {
            // The end may still use one of its streams.
            Ok(()) => exit::close_with_process(end, timeout.on_close(), has_sent, kept),
            failed => failed.inspect_err(|_| end.abort()),
        })
    }

    pub fn abort(&self, py: Python) -> Outcome {
        self.state.close(py, |state| {
            state.end.abort();
            Ok(())
        })
    }
}

fn synchronize(end: &mut Producer, timeout: Timeout) -> Outcome {
    within(timeout.on_cpu(), "queued sends", || end.synchronize())
}
