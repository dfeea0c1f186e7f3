use std::fmt;
use std::time::Duration;

use super::StreamGroup;
use crate::group::control::Member;
use crate::group::p2p::tagged::Message;
use crate::group::plan::{Collective, Kind, Number, Op, RmsNorm, Span, Task};
use crate::group::{Communicator, GroupHandle, Options};
use crate::{DType, Gpu, Header, RawStream, Result};

/// Up to 8 ranks on one machine, driven by a CPU thread each.
///
/// All ranks make the same collectives in the same order. A `timeout` bounds each wait for another rank.
/// A bad argument harms nothing. Any other failure of a collective ends the group, and every rank gets
/// an error that names the rank at fault.
///
/// ```no_run
/// # use warpring::{Group, Op};
/// # let (rank, timeout) = (0, std::time::Duration::from_secs(30));
/// let mut group = Group::join("trainers", rank, 4, timeout)?;
/// let mut gradients = vec![1.0f32; 1024];
/// group.all_reduce(&mut gradients, Op::Average, timeout)?;
/// # Ok::<(), warpring::Error>(())
/// ```
pub struct Group(pub(super) Communicator);

pub(super) fn read<T>(values: &[T]) -> Span {
    Span { address: values.as_ptr() as u64, len: size_of_val(values) }
}

pub(super) fn written<T>(values: &mut [T]) -> Span {
    Span { len: size_of_val(values), address: values.as_mut_ptr() as u64 }
}

/// `u8` is plain bytes, which match any type.
fn header_of<T: Number>(values: &[T]) -> Result<Header> {
    if T::DTYPE == DType::U8 { Ok(Header::bytes(values.len())) } else { Header::elements(T::DTYPE, values.len()) }
}

impl Group {
    /// Waits until all `size` ranks have joined under `name`.
    pub fn join(name: &str, rank: usize, size: usize, timeout: Duration) -> Result<Self> {
        Communicator::join(Member::new(name, rank, size)?, Options::on(None)?, timeout).map(Self)
    }

    /// Ends this group, and makes a new one of the ranks that are left, numbered in their old order.
    ///
    /// Every survivor calls it, usually after an error. All who get a group get the same members, whoever dies meanwhile.
    /// It waits for every rank that is alive and still has the group. After a timeout, which names those, it may be
    /// called again.
    ///
    /// ```no_run
    /// # use warpring::{Error, Group, Op};
    /// # let (rank, timeout) = (0, std::time::Duration::from_secs(30));
    /// let mut group = Group::join("trainers", rank, 4, timeout)?;
    /// if let Err(Error::PeerDied { .. }) = group.all_reduce(&mut [1.0f32; 8], Op::Sum, timeout) {
    ///     group = group.shrink(timeout)?;
    ///     println!("ranks {:?} go on after collective {}", group.old_ranks(), group.last_completed());
    /// }
    /// # Ok::<(), Error>(())
    /// ```
    pub fn shrink(&mut self, timeout: Duration) -> Result<Self> {
        self.shrink_without(&[], timeout)
    }

    /// As [`shrink`](Self::shrink), but it also drops these ranks, and does not wait for them. One survivor naming a rank
    /// is enough. If that rank wakes, its calls fail.
    pub fn shrink_without(&mut self, stalled: &[usize], timeout: Duration) -> Result<Self> {
        self.0.shrink(stalled, timeout).map(Self)
    }

    /// Makes a group of the ranks that give the same `color`, numbered in the order of their keys, and then of their
    /// ranks here. A rank that gives no colour gets no group.
    ///
    /// Every rank calls it. This group goes on, and each of the groups closes and fails apart from the others.
    ///
    /// ```no_run
    /// # let (rank, timeout) = (0, std::time::Duration::from_secs(30));
    /// let mut world = warpring::Group::join("trainers", rank, 8, timeout)?;
    /// let row = world.split(Some(rank as u32 / 4), 0, timeout)?; // ranks 0 to 3, or 4 to 7
    /// # Ok::<(), warpring::Error>(())
    /// ```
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

    /// This rank, counted from 0.
    pub fn rank(&self) -> usize {
        self.0.member().rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.member().size
    }

    /// Makes a group of the same ranks for CUDA streams, this one on `gpu`. It is a collective, and
    /// `timeout` also bounds the new group's waits.
    pub fn for_streams(&mut self, gpu: &Gpu, timeout: Duration) -> Result<StreamGroup> {
        self.0.for_streams(*gpu, timeout).map(StreamGroup)
    }

    /// Sends to one rank, apart from the collectives. It waits only once 1 MiB or 16 messages are unread.
    pub fn send<T: Number>(&mut self, to: usize, values: &[T], timeout: Duration) -> Result<()> {
        self.0.channels.send_on_cpu(to, &header_of(values)?, bytemuck::cast_slice(values), timeout)
    }

    /// Receives that rank's next `send`, which must have this type and length.
    pub fn recv<T: Number>(&mut self, from: usize, values: &mut [T], timeout: Duration) -> Result<()> {
        self.0.channels.recv_on_cpu(from, &header_of(values)?, bytemuck::cast_slice_mut(values), timeout)
    }

    /// Sends to any rank, this one included, for a [`recv_tagged`](Self::recv_tagged) with the same `tag`.
    ///
    /// It waits only once 1 MiB or 16 tagged messages to that rank are unread. The message arrives even if this
    /// process then exits. Timeouts are as for `recv_tagged`.
    pub fn send_tagged<T: Number>(&mut self, to: usize, tag: u64, values: &[T], timeout: Duration) -> Result<()> {
        self.0.matcher()?.send_slice(to, tag, values, timeout)
    }

    /// Receives the oldest message with this `tag` from the rank `from`, or from any if that is `None`, and
    /// returns its sender. Messages with other tags that are in its way are kept for later.
    ///
    /// The message must have this type and length, where `u8` matches any type. Otherwise the error is
    /// [`Error::Mismatch`](crate::Error::Mismatch), and the message waits for the next receive.
    ///
    /// A call that times out before its message has begun to move may be repeated. Once it has begun, each wait
    /// gets at least a second, and a timeout ends the group.
    ///
    /// ```no_run
    /// # let timeout = std::time::Duration::from_secs(30);
    /// # let mut group = warpring::Group::join("workers", 0, 4, timeout)?;
    /// const LOSS: u64 = 1;
    /// let mut loss = [0.5f32];
    /// if group.rank() == 0 {
    ///     for _ in 1..group.size() {
    ///         let sender = group.recv_tagged(None, LOSS, &mut loss, timeout)?;
    ///         println!("rank {sender} has a loss of {}", loss[0]);
    ///     }
    /// } else {
    ///     group.send_tagged(0, LOSS, &loss, timeout)?;
    /// }
    /// # Ok::<(), warpring::Error>(())
    /// ```
    pub fn recv_tagged<T: Number>(
        &mut self,
        from: Option<usize>,
        tag: u64,
        values: &mut [T],
        timeout: Duration,
    ) -> Result<usize> {
        self.0.matcher()?.recv_slice(from, tag, values, timeout)
    }

    /// Sends each of `sends` to its rank, and fills each of `receives` from its rank, which may be this one. All of them
    /// move together, so no order or size can deadlock. Only ranks with messages call it.
    ///
    /// They are [tagged messages](Self::recv_tagged) with the tag 0.
    pub fn send_recv<T: Number>(
        &mut self,
        sends: &[(usize, &[T])],
        receives: &mut [(usize, &mut [T])],
        timeout: Duration,
    ) -> Result<()> {
        let message = |is_send, peer, span| Message { is_send, peer, span, dtype: T::DTYPE };
        let going = sends.iter().map(|(to, values)| message(true, *to, read(values)));
        let coming = receives.iter_mut().map(|(from, values)| message(false, *from, written(values)));
        // SAFETY: the slices are borrowed until every message has finished.
        unsafe { self.0.send_recv(&Vec::from_iter(going.chain(coming)), &RawStream::DEFAULT, timeout) }
    }

    /// Returns once every rank has called it.
    pub fn barrier(&mut self, timeout: Duration) -> Result<()> {
        self.run::<u8>(Kind::Barrier, Op::Sum, 0, &[], &[], timeout)
    }

    /// Gives every rank the root's values.
    pub fn broadcast<T: Number>(&mut self, values: &mut [T], root: usize, timeout: Duration) -> Result<()> {
        let values = [written(values)];
        self.run::<T>(Kind::Broadcast, Op::Sum, root, &values, &values, timeout)
    }

    /// Gives every rank the root's input. Other ranks' inputs are not used.
    pub fn broadcast_into<T: Number>(
        &mut self,
        output: &mut [T],
        input: &[T],
        root: usize,
        timeout: Duration,
    ) -> Result<()> {
        self.run::<T>(Kind::Broadcast, Op::Sum, root, &[read(input)], &[written(output)], timeout)
    }

    /// Replaces every rank's values with their reduction.
    pub fn all_reduce<T: Number>(&mut self, values: &mut [T], op: Op, timeout: Duration) -> Result<()> {
        let values = [written(values)];
        self.run::<T>(Kind::AllReduce, op, 0, &values, &values, timeout)
    }

    /// Adds the sum of every rank's `input` to `residual`, and writes the RMSNorm of each row of that to `output`.
    ///
    /// A row is as long as `weight`, and its output is `residual / sqrt(mean(residual²) + eps) * weight`, computed in
    /// `f32`. `T` is `bf16`, `f16` or `f32`. The residual gets the same bits as from an all-reduce and an addition.
    pub fn all_reduce_rms_norm<T: Number>(
        &mut self,
        output: &mut [T],
        input: &[T],
        residual: &mut [T],
        weight: &[T],
        eps: f32,
        timeout: Duration,
    ) -> Result<()> {
        let (output, input, residual, weight) = (written(output), read(input), written(residual), read(weight));
        let norm = RmsNorm { dtype: T::DTYPE, output, input, residual, weight, eps };
        // SAFETY: the spans' slices are borrowed, and any bits are a valid `T`.
        unsafe { self.0.submit(&[Task::RmsNorm(norm)], &RawStream::DEFAULT, timeout) }
    }

    /// Replaces the root's values with the reduction, and leaves the others'.
    pub fn reduce<T: Number>(&mut self, values: &mut [T], root: usize, op: Op, timeout: Duration) -> Result<()> {
        let values = [written(values)];
        self.run::<T>(Kind::Reduce, op, root, &values, &values, timeout)
    }

    /// Gives rank r the reduction of part r of the inputs, which are `size` times as long as the output.
    pub fn reduce_scatter<T: Number>(
        &mut self,
        output: &mut [T],
        input: &[T],
        op: Op,
        timeout: Duration,
    ) -> Result<()> {
        self.run::<T>(Kind::ReduceScatter, op, 0, &[read(input)], &[written(output)], timeout)
    }

    /// Gives every rank all the inputs, in rank order.
    pub fn all_gather<T: Number>(&mut self, output: &mut [T], input: &[T], timeout: Duration) -> Result<()> {
        self.run::<T>(Kind::AllGather, Op::Sum, 0, &[read(input)], &[written(output)], timeout)
    }

    /// Gives the root all the inputs, in rank order. Other ranks' outputs are not used.
    pub fn gather<T: Number>(&mut self, output: &mut [T], input: &[T], root: usize, timeout: Duration) -> Result<()> {
        self.run::<T>(Kind::Gather, Op::Sum, root, &[read(input)], &[written(output)], timeout)
    }

    /// Gives rank r part r of the root's input. Other ranks' inputs are not used.
    pub fn scatter<T: Number>(&mut self, output: &mut [T], input: &[T], root: usize, timeout: Duration) -> Result<()> {
        self.run::<T>(Kind::Scatter, Op::Sum, root, &[read(input)], &[written(output)], timeout)
    }

    /// Sends part r of the input to rank r, and puts what rank r sends in part r of the output. The counts
    /// give each part's elements.
    pub fn all_to_all<T: Number>(
        &mut self,
        output: &mut [T],
        output_counts: &[usize],
        input: &[T],
        input_counts: &[usize],
        timeout: Duration,
    ) -> Result<()> {
        let inputs = read(input).split(input_counts, self.size(), T::DTYPE)?;
        let outputs = written(output).split(output_counts, self.size(), T::DTYPE)?;
        self.run::<T>(Kind::AllToAll, Op::Sum, 0, &inputs, &outputs, timeout)
    }

    fn run<T: Number>(
        &mut self,
        kind: Kind,
        op: Op,
        root: usize,
        inputs: &[Span],
        outputs: &[Span],
        timeout: Duration,
    ) -> Result<()> {
        let task = Task::Collective(Collective { kind, dtype: T::DTYPE, op, root, inputs, outputs });
        // SAFETY: every caller has borrowed the spans' slices, and any bits are a valid `T`.
        unsafe { self.0.submit(&[task], &RawStream::DEFAULT, timeout) }
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0.member())
    }
}
