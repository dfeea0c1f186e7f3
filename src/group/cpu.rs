use std::fmt;
use std::time::Duration;

use super::call::Kind;
use super::exchange::{Collective, Span};
use super::host::HostCollectives;
use super::member::{ByPeer, Member};
use super::mesh::Mesh;
use super::tagged::Matcher;
use super::{Number, Op, RmsNorm, StreamGroup};
use crate::{Channel, DType, Gpu, Header, Result};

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
pub struct Group {
    /// Made for the first tagged message. It closes before this rank leaves.
    pub(super) matcher: Option<Matcher>,
    pub(crate) collectives: HostCollectives,
    channels: ByPeer<Channel>,
}

fn read<T>(values: &[T]) -> Span {
    Span { address: values.as_ptr() as u64, len: size_of_val(values) }
}

fn written<T>(values: &mut [T]) -> Span {
    Span { len: size_of_val(values), address: values.as_mut_ptr() as u64 }
}

/// `u8` is plain bytes, which match any type.
fn header_of<T: Number>(values: &[T]) -> Result<Header> {
    if T::DTYPE == DType::U8 { Ok(Header::bytes(values.len())) } else { Header::elements(T::DTYPE, values.len()) }
}

impl Group {
    /// Waits until all `size` ranks have joined under `name`.
    pub fn join(name: &str, rank: usize, size: usize, timeout: Duration) -> Result<Self> {
        Self::on(Mesh::connect(Member::new(name, rank, size)?, timeout)?, timeout)
    }

    fn on(mesh: Mesh, timeout: Duration) -> Result<Self> {
        let collectives = HostCollectives::on(mesh, timeout)?;
        let channels = collectives.mesh.finish_set_up(timeout, || collectives.make_channels(timeout))?;
        Ok(Self { matcher: None, collectives, channels })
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
        let mesh = self.collectives.mesh.clone();
        mesh.end_for_shrink(stalled)?;
        self.matcher.take().inspect(|matcher| matcher.abort());
        self.channels.0.iter_mut().filter_map(Option::take).for_each(|channel| channel.split().0.abort());
        mesh.shrink(stalled, self.collectives.completed, timeout, |mesh| Self::on(mesh, timeout))
    }

    /// Each rank's number in the group that this one was shrunk from. It is empty for a group that was joined.
    pub fn old_ranks(&self) -> &[usize] {
        &self.collectives.mesh.member().old_ranks
    }

    /// The last collective of that group which all of these ranks completed, counted from 1. Some of them may have
    /// completed later ones. It is 0 if there is none.
    pub fn last_completed(&self) -> u64 {
        self.collectives.mesh.member().last_completed
    }

    pub(crate) fn without_channels(collectives: HostCollectives) -> Self {
        Self { matcher: None, channels: ByPeer::none(collectives.mesh.member()), collectives }
    }

    /// This rank, counted from 0.
    pub fn rank(&self) -> usize {
        self.collectives.mesh.member().rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.collectives.mesh.member().size
    }

    /// Makes a group of the same ranks for CUDA streams, this one on `gpu`. It is a collective, and
    /// `timeout` also bounds the new group's waits.
    pub fn for_streams(&mut self, gpu: &Gpu, timeout: Duration) -> Result<StreamGroup> {
        StreamGroup::new(&mut self.collectives, *gpu, timeout)
    }

    /// Sends to one rank, apart from the collectives. It waits only once 1 MiB or 16 messages are unread.
    pub fn send<T: Number>(&mut self, to: usize, values: &[T], timeout: Duration) -> Result<()> {
        let (header, bytes) = (header_of(values)?, bytemuck::cast_slice(values));
        let sent = self.channels.get_mut(to)?.producer().send_with(&header, &[bytes], timeout);
        sent.map_err(|error| self.collectives.mesh.explain(to, error))
    }

    /// Receives that rank's next `send`, which must have this type and length.
    pub fn recv<T: Number>(&mut self, from: usize, values: &mut [T], timeout: Duration) -> Result<()> {
        let (header, bytes) = (header_of(values)?, bytemuck::cast_slice_mut(values));
        let received = self.channels.get_mut(from)?.consumer().recv_with(&header, &mut [bytes], timeout);
        received.map(drop).map_err(|error| self.collectives.mesh.explain(from, error))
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
        unsafe { self.collectives.run_rms_norm(&norm, timeout) }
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
        // SAFETY: every caller has borrowed the spans' slices, and any bits are a valid `T`.
        unsafe { self.collectives.run(&Collective { kind, dtype: T::DTYPE, op, root, inputs, outputs }, timeout) }
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Rank {} of {} in group `{}`", self.rank(), self.size(), self.collectives.mesh.member().name)
    }
}
