use std::os::fd::RawFd;
use std::time::Duration;

use pyo3::prelude::*;
use warpring::bindings::{Assembler, Consumer, Incoming, Leaf, LeafKind, Part};
use warpring::{Header, RawStream};

use crate::arguments::{EndInfo, Place, Spec, Tag, Timeout, describe_wait, drive_on, spec_of};
use crate::errors::{Failure, Outcome};
use crate::exceptions::{Error, Mismatch};
use crate::frameworks::stream_of;
use crate::guarded::{Guarded, Turn, waiting, within};
use crate::holds;
use crate::kernel_end::{End, KernelEnd};
use crate::readiness::{Watched, not_yet, unless_busy};
use crate::slot::Slot;
use crate::taken::persist;
use crate::values::{
    Access, Array, Forecast, Leeway, Streams, Target, build, check_classes, finished, mark_overwritten,
};

/// What a message that cannot be put back gets for its rest, however short the caller's timeout.
const LEAST_PATIENCE: Duration = Duration::from_secs(1);

pub struct State {
    pub end: Consumer,
    /// For the assemblies in which it is the first.
    pub assembler: Assembler,
    /// The stream that is reading a slot in place.
    borrowed_on: Option<usize>,
}

impl State {
    #[inline]
    pub fn unborrowed(&mut self, timeout: Timeout) -> Outcome<&mut Consumer> {
        if self.borrowed_on.is_some() {
            return Err(Error::new_err("a GPU end borrows one slot at a time; leave its `with` block first").into());
        }
        self.end.set_timeout(timeout.on_gpu());
        Ok(&mut self.end)
    }

    #[inline]
    fn peek(&mut self, stream: &RawStream, tag: Option<u64>, timeout: Timeout) -> Outcome<Header> {
        let header = self.unborrowed(timeout)?.peek(stream, timeout.on_cpu())?;
        let Some(tag) = tag.filter(|&tag| header.tag() != Some(tag)) else { return Ok(header) };
        let (ring, found) =
            (self.end.info().name(), header.tag().map_or("no tag".into(), |found| format!("tag {found}")));
        Err(Mismatch::new_err(format!("ring `{ring}`: expected tag {tag}, but the message has {found}")).into())
    }

    /// The next message, and whether its sender may name classes.
    #[inline]
    fn look(&mut self, stream: &RawStream, tag: Option<u64>, timeout: Timeout) -> Outcome<(Incoming, bool)> {
        let header = self.peek(stream, tag, timeout)?;
        Ok((self.end.describe(stream, header, timeout.on_cpu())?, !self.end.has_foreign_peer()))
    }

    /// Takes a message whose start has arrived. On a GPU, `await_whole` must follow.
    ///
    /// # Safety
    /// As for `Consumer::recv`.
    #[inline]
    unsafe fn take(&mut self, stream: &RawStream, header: &Header, parts: &[Part], timeout: Timeout) -> Outcome {
        let ring = self.end.info();
        let can_be_put_back = header.len() <= ring.slots() * ring.slot_bytes() && matches!(self.end, Consumer::Cpu(_));
        let timeout = if can_be_put_back { timeout } else { timeout.at_least(LEAST_PATIENCE) };
        // SAFETY: the caller's promise.
        let taken = unsafe { self.unborrowed(timeout)?.recv(stream, header, parts, timeout.on_cpu()) };
        taken.map_err(|error| if can_be_put_back { error.into() } else { cut_short(error) })
    }

    #[inline]
    fn await_whole(&mut self, header: &Header) -> Outcome {
        self.end.await_whole(header).map_err(cut_short)
    }
}

impl Watched for State {
    fn readiness(&mut self) -> warpring::Result<warpring::Readiness> {
        self.end.readiness()
    }

    fn refresh(&mut self) {
        // The cursor has not moved past a slot that a stream is reading.
        if self.borrowed_on.is_none() {
            _ = self.end.is_ready();
        }
    }
}

/// A timeout elsewhere means that the call may be made again.
fn cut_short(error: warpring::Error) -> Failure {
    if !matches!(error, warpring::Error::TimedOut { .. }) {
        return error.into();
    }
    holds::note_raised(&error);
    Error::new_err(format!("the producer stopped inside a message, so this end is over: {error}")).into()
}

#[pyclass(frozen, module = "warpring._native")]
pub struct Receiver {
    #[pyo3(get)]
    pub info: EndInfo,
    pub state: Guarded<State>,
    forecast: Forecast,
    /// Dropped after the end, which may still use one of its streams.
    pub streams: Streams,
}

impl Receiver {
    pub fn new(end: warpring::Consumer, place: Place) -> Outcome<Self> {
        let gpu = place.gpu_for(end.info())?;
        Ok(Self::on(end, gpu)?)
    }

    pub fn on(end: warpring::Consumer, gpu: Option<warpring::Gpu>) -> warpring::Result<Self> {
        let info = EndInfo::new(end.info(), gpu);
        let end = Consumer::new(end, drive_on(gpu))?;
        let state = Guarded::new(State { end, assembler: Assembler::default(), borrowed_on: None }).on(gpu);
        Ok(Self { info, state, forecast: Forecast::default(), streams: Streams::new(gpu) })
    }

    /// A receive is a look and then a take, and no other thread may come between them.
    #[inline]
    fn turn<'a>(&'a self, py: Python<'a>, timeout: Timeout) -> Outcome<(Turn<'a, State>, RawStream)> {
        Ok((self.state.turn(py, timeout.on_cpu())?, stream_of(self.streams.current(py)?)))
    }

    /// One array on the GPU is filled with no wait on the CPU.
    #[inline]
    fn fill_array(&self, array: &mut Array, tag: Option<u64>, timeout: Timeout) -> Outcome {
        if self.info.gpu >= 0 && array.is_on_gpu() {
            // If the receive fails there, a stand-in is written back all the same.
            array.access = Access::Update;
        }
        array.prepare(&self.streams)?;
        let (py, arrays, parts) = (array.value.py(), std::slice::from_ref(&*array), [array.part()]);
        let header = array.leaf().header(tag).expect("a lone array has a header");
        let must_begin = matches!(parts[0], Part::Host { len, .. } if len > self.info.slots * self.info.slot_bytes);
        mark_overwritten(py, arrays)?;
        self.streams.run(py, arrays, |stream| {
            self.state.run(py, timeout.on_cpu(), |state| {
                if must_begin {
                    state.peek(stream, tag, timeout)?;
                    // SAFETY: the array lives through the call.
                    return unsafe { state.take(stream, &header, &parts, timeout) };
                }
                if timeout.is_attempt && self.info.gpu >= 0 {
                    // The CPU has seen the message, so a mismatch need not be final.
                    state.unborrowed(timeout)?.expect(stream, &header, Duration::ZERO)?;
                }
                // SAFETY: as above, and `Streams::run` keeps one on a GPU in stream order.
                Ok(unsafe { state.unborrowed(timeout)?.recv(stream, &header, &parts, timeout.on_cpu()) }?)
            })
        })
    }

    pub fn recv<'py>(&self, py: Python<'py>, tag: Tag, newest: bool, timeout: Timeout) -> Outcome<Bound<'py, PyAny>> {
        let (turn, stream) = self.turn(py, timeout)?;
        let room = self.forecast.make_room(py, &self.streams)?;
        let (incoming, is_trusted) = turn.run(|state| {
            if newest {
                state.unborrowed(timeout)?.skip_to_newest(&stream)?;
            }
            state.look(&stream, tag.0, timeout)
        })?;
        check_classes(py, &incoming.manifest, is_trusted)?;
        let (header, leaves) = (&incoming.header, &incoming.manifest.leaves);
        let arrays = self.forecast.arrays_for(py, leaves, room, &self.streams)?;
        let parts = incoming.parts(arrays.iter().map(Array::part));
        self.streams.run(py, &arrays, |stream| {
            turn.run(|state| {
                // SAFETY: the arrays live through the call, and `Streams::run` keeps those on a GPU in stream order.
                unsafe { state.take(stream, header, &parts, timeout) }.and_then(|()| state.await_whole(header))
            })
        })?;
        drop(turn);
        Ok(persist(py, || {
            let values = leaves.iter().zip(&arrays).map(|(leaf, array)| finished(leaf, &array.value));
            build(py, &incoming.manifest, &values.collect::<PyResult<Vec<_>>>()?, is_trusted)
        })?)
    }

    fn recv_into(&self, target: Bound<PyAny>, tag: Tag, timeout: Timeout, casts: bool, is_partial: bool) -> Outcome {
        self.state.refuse_forked()?;
        let (py, streams) = (target.py(), &self.streams);
        let mut target = Target::read(target, streams)?;
        if let Some(array) = target.lone_array().filter(|_| !casts) {
            return self.fill_array(array, tag.0, timeout);
        }
        let (turn, stream) = self.turn(py, timeout)?;
        let (incoming, _) = turn.run(|state| state.look(&stream, tag.0, timeout))?;
        let filling = target.plan(&incoming, Leeway { casts, is_partial }, streams)?;
        let (targets, repeats) = filling.routes();
        let parts = incoming.parts(targets);
        streams.run(py, &filling.arrays, |stream| {
            let taken = turn.run(|state| {
                // SAFETY: the arrays live through the call, and `Streams::run` keeps those on a GPU in stream order.
                unsafe { state.take(stream, &incoming.header, &parts, timeout) }?;
                // SAFETY: as above.
                repeats.iter().try_for_each(|repeat| unsafe { repeat.run(streams, stream) })
            });
            // While the GPU copies. A receive that fails may have changed them too.
            let marked = mark_overwritten(py, &filling.arrays);
            taken.and_then(|()| turn.run(|state| state.await_whole(&incoming.header))).and(marked.map_err(Failure))
        })?;
        drop(turn);
        Ok(persist(py, || filling.finish())?)
    }

    /// `None` if the message can only be copied, and then it is still in the ring.
    pub fn borrow(&self, py: Python, tag: Option<u64>, timeout: Timeout) -> Outcome<Option<Borrowed>> {
        let (turn, stream) = (self.state.turn(py, timeout.on_cpu())?, self.streams.current(py)?);
        let (incoming, is_trusted) = turn.run(|state| state.look(&stream_of(stream), tag, timeout))?;
        check_classes(py, &incoming.manifest, is_trusted)?;
        turn.run(|state| {
            let end = state.unborrowed(Timeout::NONE)?;
            let (memory, lease) = if end.sees_a_share() {
                let Some((slots, lease)) = end.borrow_share(&incoming)? else { return Ok(None) };
                (Memory::Leaves(slots.into_iter().map(Slot::from).collect()), lease)
            } else if let Some(mut slot) = end.borrow(&stream_of(stream), incoming.header.len())? {
                let lease = slot.lease.take();
                (Memory::Message(slot.into()), lease)
            } else {
                return Ok(None);
            };
            state.borrowed_on = lease.is_none().then_some(stream);
            Ok(Some(Borrowed { incoming, memory, lease, is_trusted }))
        })
    }

    /// Gives a borrowed GPU slot back, after the work on its stream.
    pub fn release(&self, py: Python) -> Outcome {
        if self.state.is_closed() {
            return Ok(());
        }
        self.state.run(py, Duration::MAX, |state| {
            Ok(state.borrowed_on.take().map_or(Ok(()), |stream| state.end.release(&stream_of(stream)))?)
        })
    }
}

pub struct Borrowed {
    pub incoming: Incoming,
    pub memory: Memory,
    /// A stream's is given back by `release` instead.
    pub lease: Option<warpring::Lease>,
    /// Its sender may name classes.
    pub is_trusted: bool,
}

pub enum Memory {
    Message(Slot),
    /// Of a share.
    Leaves(Vec<Slot>),
}

/// Length, tag, element type and shape.
type Peeked = (usize, Option<u64>, Option<String>, Option<Vec<usize>>);

#[pymethods]
impl Receiver {
    #[staticmethod]
    fn create(py: Python, name: &str, spec: Spec) -> Outcome<Self> {
        waiting(py, &false.into(), || Self::new(warpring::Consumer::create(name, spec_of(spec)?)?, Place::new(None)?))
    }

    #[staticmethod]
    fn open(py: Python, name: &str, device: Option<i32>, timeout: Timeout) -> Outcome<Self> {
        waiting(py, &false.into(), || {
            Place::new(device).and_then(|place| Self::new(warpring::Consumer::open(name, timeout.on_cpu())?, place))
        })
    }

    /// The receive. Python runs signal handlers right after a call, where one that raised would lose the message. It
    /// runs none after a subscript.
    fn __getitem__<'py>(&self, py: Python<'py>, options: (Tag, bool, Timeout)) -> Outcome<Bound<'py, PyAny>> {
        self.recv(py, options.0, options.1, options.2)
    }

    /// The same into a target.
    fn __setitem__(&self, target: Bound<PyAny>, options: (Tag, Timeout, bool, bool)) -> Outcome {
        let (tag, timeout, casts, is_partial) = options;
        self.recv_into(target, tag, timeout, casts, is_partial)
    }

    #[inline]
    pub fn is_ready(&self, py: Python, newest: bool) -> Outcome<bool> {
        let stream = newest.then(|| self.streams.current(py)).transpose()?;
        self.state.attempt(py, |state| {
            let end = state.unborrowed(Timeout::NONE)?;
            stream.map(|stream| end.skip_to_newest(&stream_of(stream))).transpose()?;
            Ok(end.is_ready()?)
        })
    }

    fn try_recv<'py>(&self, py: Python<'py>, tag: Tag, newest: bool, timeout: Timeout) -> Outcome<Bound<'py, PyAny>> {
        if !self.is_ready(py, newest)? {
            return Ok(not_yet(py));
        }
        unless_busy(py, self.recv(py, tag, false, timeout.for_attempt()))
    }

    fn try_recv_into<'py>(
        &self,
        target: Bound<'py, PyAny>,
        tag: Tag,
        timeout: Timeout,
        casts: bool,
        is_partial: bool,
    ) -> Outcome<Option<Bound<'py, PyAny>>> {
        let py = target.py();
        if !self.is_ready(py, false)? {
            return Ok(Some(not_yet(py)));
        }
        unless_busy(py, self.recv_into(target, tag, timeout.for_attempt(), casts, is_partial)).map(|()| None)
    }

    fn set_post_ahead(&self, py: Python, posts_ahead: bool) -> Outcome {
        self.state.run(py, Duration::MAX, |state| {
            state.end.set_post_ahead(posts_ahead);
            Ok(())
        })
    }

    fn descriptor(&self, py: Python, is_public: bool) -> Outcome<RawFd> {
        self.state.descriptor(py, is_public)
    }

    fn peek(&self, py: Python, timeout: Timeout) -> Outcome<Peeked> {
        let (turn, stream) = self.turn(py, timeout)?;
        let header = turn.run(|state| state.peek(&stream, None, timeout))?;
        let leaf = Leaf::of(&header);
        let dtype = leaf.element.name().filter(|_| leaf.kind != LeafKind::Container).map(String::from);
        Ok((header.len(), header.tag(), dtype, header.shape().map(Vec::from)))
    }

    fn skip_to_newest(&self, py: Python, timeout: Timeout) -> Outcome<u64> {
        let (turn, stream) = self.turn(py, timeout)?;
        turn.run(|state| Ok(state.unborrowed(timeout)?.skip_to_newest(&stream)?))
    }

    pub fn synchronize(&self, py: Python, timeout: Timeout) -> Outcome {
        let wait = |state: &mut State| within(timeout.on_cpu(), "queued receives", || state.end.synchronize());
        let waited = self.state.run(py, timeout.on_cpu(), wait);
        self.streams.let_go();
        waited
    }

    fn wait_mode(&self, py: Python) -> Outcome<Option<(String, &'static str)>> {
        self.state.run(py, Duration::MAX, |state| Ok(state.end.wait_mode().map(describe_wait)))
    }

    fn for_kernels(&self, py: Python, gpu: usize) -> Outcome<KernelEnd> {
        let prepare = |state: &mut State, gpu| Ok(state.unborrowed(Timeout::NONE)?.prepare_for_kernels(gpu)?);
        KernelEnd::take(py, (&self.state, gpu), prepare, |state, gpu| state.end.for_kernels(gpu).map(End::Consumer))
    }

    pub fn is_closed(&self) -> bool {
        self.state.is_closed()
    }

    pub fn close(&self, py: Python) -> Outcome {
        let closed = self.state.close(py, |_| Ok(()));
        self.streams.let_go();
        closed
    }
}
