use std::fmt;
use std::time::Duration;

use crate::group::p2p::tagged::Message;
use crate::group::plan::{Collective, Kind, Op, RmsNorm, Span, Task};
use crate::group::{Communicator, GroupHandle};
use crate::stream::sealed::Phase;
use crate::stream::{Capture, Order};
use crate::{AsStream, DType, Error, MemoryPool, RawStream, Result, Source, Target, Wait};

/// A [`Group`](crate::Group) driven by CUDA streams, whose calls mean the same. Each enqueues its work and
/// returns, and calls on raw streams and buffers can be captured in a graph.
///
/// Collectives run in the order they were made, also across streams. A failure is final, and surfaces at
/// the next call or at [`synchronize`](Self::synchronize). The part of the output that a failed
/// collective did not finish is filled with 0xFF bytes, which read as NaN.
///
/// So that no later work uses that, a call that fails holds its stream until a call on this group has returned the
/// error, or the group is dropped. So wait by `synchronize`, or let another thread [`check`](GroupHandle::check). If neither
/// happens within the call's timeout, or 10 s if that is longer, the process ends and prints the cause. A caller that
/// gets 128 collectives ahead of the GPU waits for it.
///
/// Dropping it fails the work that is still queued, so synchronise first.
pub struct StreamGroup(pub(crate) Communicator);

/// What a call does, apart from its buffers.
struct Job<'a> {
    kind: Kind,
    op: Op,
    root: usize,
    /// Of the output's parts and the input's.
    counts: Option<(&'a [usize], &'a [usize])>,
}

impl Job<'_> {
    fn of(kind: Kind) -> Self {
        Self { kind, op: Op::Sum, root: 0, counts: None }
    }
}

impl StreamGroup {
    /// This rank, counted from 0.
    pub fn rank(&self) -> usize {
        self.0.member().rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.member().size
    }

    /// As [`Group::shrink`](crate::Group::shrink). It fails the work that is still queued, lets a held stream go, and
    /// waits on the CPU until that work has ended. Replays of a graph count as collectives.
    ///
    /// The new group has no pool registered, and holds its stream on a failure if this one did.
    pub fn shrink(&mut self, timeout: Duration) -> Result<Self> {
        self.shrink_without(&[], timeout)
    }

    /// As [`Group::shrink_without`](crate::Group::shrink_without).
    pub fn shrink_without(&mut self, stalled: &[usize], timeout: Duration) -> Result<Self> {
        self.0.shrink(stalled, timeout).map(Self)
    }

    /// As [`Group::split`](crate::Group::split). It waits on the CPU, and the new group has no pool registered.
    pub fn split(&mut self, color: Option<u32>, key: i64, timeout: Duration) -> Result<Option<Self>> {
        Ok(self.0.split(color, key, timeout)?.map(Self))
    }

    /// For other threads, which can check or abort the group with it.
    pub fn handle(&self) -> GroupHandle {
        self.0.handle()
    }

    /// Each rank's number in the group that this one was shrunk or split from. It is empty for a group that was joined.
    pub fn old_ranks(&self) -> &[usize] {
        &self.0.member().old_ranks
    }

    /// The last collective of that group which all of these ranks completed, counted from 1. Some of them may have
    /// completed later ones. It is 0 if there is none.
    pub fn last_completed(&self) -> u64 {
        self.0.member().last_completed
    }

    /// Lets a large [`all_reduce`](Self::all_reduce) work in the ranks' own buffers, when all of them lie in the memory
    /// that their pools have now. Other calls give the same results as before.
    ///
    /// Every rank calls it, with a pool on its own GPU, and it waits for them on the CPU. Call it again after a pool
    /// has grown. The group keeps that memory, and every rank can read and write it, until the group is dropped.
    pub fn register(&mut self, pool: &MemoryPool, timeout: Duration) -> Result<()> {
        self.0.register(pool, timeout)
    }

    /// How collectives wait, and why.
    pub fn wait_mode(&self) -> (Wait, &'static str) {
        self.0.wait_mode().expect("it is on a GPU")
    }

    /// How long one wait on the GPU may last, for calls from now on.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.0.channels.set_timeout(timeout);
    }

    /// Limits the thread blocks that this rank's collectives have on the GPU at once, for calls from now on. That leaves
    /// SMs to arithmetic on other streams. The ranks need not agree, and a group that parks has no limit.
    pub fn set_max_blocks(&mut self, blocks: Option<u32>) -> Result<()> {
        self.0.set_max_blocks(blocks)
    }

    /// Makes a collective or a `recv` that fails hold its stream, even under `WARPRING_ON_FAILURE=fill`.
    pub fn hold_on_failure(&mut self) -> Result<()> {
        self.0.hold_on_failure()
    }

    /// The first failure so far. It does not wait for the GPU.
    pub fn check(&self) -> Result<()> {
        self.0.check()
    }

    /// Waits for everything this rank has enqueued, and reports its first failure. For graph replays, wait
    /// for their stream first.
    pub fn synchronize(&mut self) -> Result<()> {
        self.0.synchronize()
    }

    /// Sends to one rank, apart from the collectives. It waits only once 8 MiB or 512 messages are unread.
    pub fn send(&mut self, stream: &impl AsStream, to: usize, buffer: &impl Source) -> Result<()> {
        self.0.channels.send_on_gpu(stream, to, buffer)
    }

    /// Receives that rank's next `send`, which must have this type and length. It returns once that rank has made the
    /// call.
    pub fn recv(&mut self, stream: &impl AsStream, from: usize, buffer: &mut impl Target) -> Result<()> {
        self.0.channels.recv_on_gpu(stream, from, buffer)
    }

    /// Sends each of `sends` to its rank, and fills each of `receives` from its rank, which may be this one. All of them
    /// move together, so no order or size can deadlock. Only ranks with messages call it.
    ///
    /// Between two ranks its messages keep their order, and are independent of [`send`](Self::send) and the collectives.
    /// It returns once its messages are queued, for which their other sides must have been posted. A message of another
    /// type or length gives [`Error::Mismatch`], and stays.
    ///
    /// It can be captured once each of its directions has carried a message. A captured message needs a captured receive.
    pub fn send_recv(
        &mut self,
        stream: &impl AsStream,
        sends: &[(usize, &dyn Source)],
        receives: &mut [(usize, &mut dyn Target)],
    ) -> Result<()> {
        let contexts = sends.iter().map(|(_, it)| it.context()).chain(receives.iter().map(|(_, it)| it.context()));
        let capture = self.order().check_buffers(stream, contexts)?;
        self.order().gpu.enter().and_then(|_entered| self.order().check_stream(stream, capture))?;
        let mut messages = |phase| {
            let message = |is_send, peer, address, len, dtype: Option<DType>| Message {
                is_send,
                peer,
                span: Span { address, len },
                dtype: dtype.unwrap_or(DType::U8),
            };
            let going =
                sends.iter().map(|(to, it)| message(true, *to, it.read_on(stream, phase), it.bytes(), it.dtype()));
            let coming = receives
                .iter_mut()
                .map(|(from, it)| message(false, *from, it.write_on(stream, phase), it.bytes(), it.dtype()));
            Vec::from_iter(going.chain(coming))
        };
        // SAFETY: the stream is borrowed. A raw buffer's maker vouches for it, and cudarc frees its own only after the use
        // recorded below.
        let queued = unsafe {
            self.0.send_recv(
                &messages(Phase::Before),
                &RawStream::short_lived(stream.handle()),
                self.0.channels.timeout(),
            )
        };
        messages(Phase::After);
        queued
    }

    /// Holds the stream until every rank's has come this far.
    pub fn barrier(&mut self, stream: &impl AsStream) -> Result<()> {
        // SAFETY: it has no spans.
        unsafe { self.submit(Task::Collective(Collective::BARRIER), stream, Capture::Allowed) }
    }

    /// Gives every rank the root's values.
    pub fn broadcast(&mut self, stream: &impl AsStream, buffer: &mut impl Target, root: usize) -> Result<()> {
        self.run(stream, buffer, None, Job { root, ..Job::of(Kind::Broadcast) })
    }

    /// Gives every rank the root's input. Other ranks' inputs are not used.
    pub fn broadcast_into(
        &mut self,
        stream: &impl AsStream,
        output: &mut impl Target,
        input: &impl Source,
        root: usize,
    ) -> Result<()> {
        self.run(stream, output, Some(input), Job { root, ..Job::of(Kind::Broadcast) })
    }

    /// Replaces every rank's values with their reduction.
    pub fn all_reduce(&mut self, stream: &impl AsStream, buffer: &mut impl Target, op: Op) -> Result<()> {
        self.run(stream, buffer, None, Job { op, ..Job::of(Kind::AllReduce) })
    }

    /// As [`all_reduce`](Self::all_reduce), but leaves the input as it is.
    pub fn all_reduce_into(
        &mut self,
        stream: &impl AsStream,
        output: &mut impl Target,
        input: &impl Source,
        op: Op,
    ) -> Result<()> {
        self.run(stream, output, Some(input), Job { op, ..Job::of(Kind::AllReduce) })
    }

    /// Adds the sum of every rank's `input` to `residual`, and writes the RMSNorm of each row of that to `output`, as
    /// [`Group::all_reduce_rms_norm`](crate::Group::all_reduce_rms_norm) does.
    ///
    /// A raw output may be exactly the input. No other buffers may overlap.
    pub fn all_reduce_rms_norm(
        &mut self,
        stream: &impl AsStream,
        output: &mut impl Target,
        input: &impl Source,
        residual: &mut impl Target,
        weight: &impl Source,
        eps: f32,
    ) -> Result<()> {
        let mut dtypes = [input.dtype(), output.dtype(), residual.dtype(), weight.dtype()].into_iter().flatten();
        let dtype = dtypes.next().ok_or_else(|| {
            RmsNorm::invalid("no buffer has the type bf16, f16 or f32; give it by `RawBuffer::with_dtype`")
        })?;
        if let Some(other) = dtypes.find(|&other| other != dtype) {
            return Err(RmsNorm::invalid(format_args!("one buffer is {dtype} and another {other}")));
        }
        let contexts = [input.context(), output.context(), residual.context(), weight.context()];
        let capture = self.order().check_buffers(stream, contexts.into_iter())?;
        let mut spans = |phase| {
            [
                target(output, stream, phase),
                source(input, stream, phase),
                target(residual, stream, phase),
                source(weight, stream, phase),
            ]
        };
        let [output, input, residual, weight] = spans(Phase::Before);
        let norm = RmsNorm { dtype, output, input, residual, weight, eps };
        // SAFETY: a raw buffer's maker vouches for it, and cudarc frees its own only after the use recorded below.
        let queued = unsafe { self.submit(Task::RmsNorm(norm), stream, capture) };
        spans(Phase::After);
        queued
    }

    /// Replaces the root's values with the reduction, and leaves the others'.
    pub fn reduce(&mut self, stream: &impl AsStream, buffer: &mut impl Target, root: usize, op: Op) -> Result<()> {
        self.run(stream, buffer, None, Job { op, root, ..Job::of(Kind::Reduce) })
    }

    /// Gives rank r the reduction of part r of the inputs, which are `size` times as long as the output.
    pub fn reduce_scatter(
        &mut self,
        stream: &impl AsStream,
        output: &mut impl Target,
        input: &impl Source,
        op: Op,
    ) -> Result<()> {
        self.run(stream, output, Some(input), Job { op, ..Job::of(Kind::ReduceScatter) })
    }

    /// Gives every rank all the inputs, in rank order.
    pub fn all_gather(&mut self, stream: &impl AsStream, output: &mut impl Target, input: &impl Source) -> Result<()> {
        self.run(stream, output, Some(input), Job::of(Kind::AllGather))
    }

    /// Gives the root all the inputs, in rank order. Other ranks' outputs are not used.
    pub fn gather(
        &mut self,
        stream: &impl AsStream,
        output: &mut impl Target,
        input: &impl Source,
        root: usize,
    ) -> Result<()> {
        self.run(stream, output, Some(input), Job { root, ..Job::of(Kind::Gather) })
    }

    /// Gives rank r part r of the root's input. Other ranks' inputs are not used.
    pub fn scatter(
        &mut self,
        stream: &impl AsStream,
        output: &mut impl Target,
        input: &impl Source,
        root: usize,
    ) -> Result<()> {
        self.run(stream, output, Some(input), Job { root, ..Job::of(Kind::Scatter) })
    }

    /// Sends part r of the input to rank r, and puts what rank r sends in part r of the output. The counts
    /// give each part's elements.
    pub fn all_to_all(
        &mut self,
        stream: &impl AsStream,
        output: &mut impl Target,
        output_counts: &[usize],
        input: &impl Source,
        input_counts: &[usize],
    ) -> Result<()> {
        self.run(
            stream,
            output,
            Some(input),
            Job { counts: Some((output_counts, input_counts)), ..Job::of(Kind::AllToAll) },
        )
    }

    /// With no `input` it works in place.
    fn run(
        &mut self,
        stream: &impl AsStream,
        output: &mut dyn Target,
        input: Option<&dyn Source>,
        job: Job,
    ) -> Result<()> {
        let Job { kind, op, root, counts } = job;
        let dtype = match common_dtype(kind.name(), output.dtype(), input.and_then(|input| input.dtype()))? {
            None if kind.reduces() && output.context().is_none() => {
                return Err(Error::invalid(format!(
                    "{} needs a type; give it by `RawBuffer::with_dtype`",
                    kind.name()
                )));
            }
            dtype => dtype.unwrap_or(DType::U8),
        };
        let contexts = [output.context(), input.and_then(|input| input.context())];
        let capture = self.order().check_buffers(stream, contexts.into_iter())?;
        let to = target(output, stream, Phase::Before);
        let from = input.map_or(to, |input| source(input, stream, Phase::Before));
        let size = self.size();
        let parts = counts.map(|(outputs, inputs)| {
            Ok::<_, Error>((to.split(outputs, size, dtype)?, from.split(inputs, size, dtype)?))
        });
        let (parts, whole) = (parts.transpose()?, ([to], [from]));
        let (outputs, inputs) = parts.as_ref().map_or((&whole.0[..], &whole.1[..]), |parts| (&parts.0, &parts.1));
        // SAFETY: a raw buffer's maker vouches for it, and cudarc frees its own only after the use recorded below.
        let queued = unsafe {
            self.submit(Task::Collective(Collective { kind, dtype, op, root, inputs, outputs }), stream, capture)
        };
        output.write_on(stream, Phase::After);
        input.map(|input| input.read_on(stream, Phase::After));
        queued
    }

    /// # Safety
    /// As for `Communicator::submit`.
    #[inline]
    unsafe fn submit(&mut self, task: Task, stream: &impl AsStream, capture: Capture) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.submit_on(&[task], stream, capture, self.0.channels.timeout()) }
    }

    #[inline]
    pub(super) fn order(&self) -> &Order {
        &self.0.kernels().expect("it is on a GPU").order
    }
}

#[inline]
pub(super) fn source(buffer: &(impl Source + ?Sized), stream: &impl AsStream, phase: Phase) -> Span {
    Span { address: buffer.read_on(stream, phase), len: buffer.bytes() }
}

#[inline]
pub(super) fn target(buffer: &mut (impl Target + ?Sized), stream: &impl AsStream, phase: Phase) -> Span {
    Span { address: buffer.write_on(stream, phase), len: buffer.bytes() }
}

/// `None` if neither has one.
#[inline]
pub(super) fn common_dtype(call: &str, output: Option<DType>, input: Option<DType>) -> Result<Option<DType>> {
    match (output, input) {
        (Some(to), Some(from)) if to != from => {
            Err(Error::invalid(format!("{call}: the input is {from} and the output {to}")))
        }
        _ => Ok(output.or(input)),
    }
}

impl fmt::Debug for StreamGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, on {:?}", self.0.member(), self.order().gpu)
    }
}
