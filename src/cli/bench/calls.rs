//! A workload as calls on a group, in host memory or on a stream.

use super::Case;
use super::workload::{EPS, ROOT, WIDTH, Workload};
use crate::cli::Outcome;
use crate::cli::pair::TIMEOUT;
use crate::{DType, Group, Op, RawBuffer, RawStream, Result, StreamGroup, Wait, limits};

/// One rank of a library that runs collectives on a stream.
pub(in crate::cli) trait StreamCalls {
    /// Enqueues one call. `to` and `from` must hold the workload's output and input, and at least one element each,
    /// until it has run.
    unsafe fn enqueue(&mut self, stream: &RawStream, work: &Workload, to: u64, from: u64) -> Outcome;

    /// The first failure of the calls that have run.
    fn first_failure(&self) -> Outcome;

    /// The same on every rank.
    fn parks(&self) -> bool;
}

fn even_counts(work: &Workload) -> [usize; limits::RANKS.most as usize] {
    [work.part(); _]
}

pub(super) fn call_on_host(group: &mut Group, work: &Workload, to: &mut [f32], from: &[f32]) -> Result<()> {
    let counts = &even_counts(work)[..work.ranks];
    match work.case {
        Case::AllReduce => group.all_reduce(to, Op::Sum, TIMEOUT),
        Case::AllGather => group.all_gather(to, from, TIMEOUT),
        Case::ReduceScatter => group.reduce_scatter(to, from, Op::Sum, TIMEOUT),
        Case::AllToAll => group.all_to_all(to, counts, from, counts, TIMEOUT),
        Case::Broadcast => group.broadcast(to, ROOT, TIMEOUT),
        Case::Reduce => group.reduce(to, ROOT, Op::Sum, TIMEOUT),
        Case::Gather => group.gather(to, from, ROOT, TIMEOUT),
        Case::Scatter => group.scatter(to, from, ROOT, TIMEOUT),
        Case::Barrier => group.barrier(TIMEOUT),
        Case::AllReduceRmsNorm => {
            let ((output, residual), (input, weight)) = (to.split_at_mut(work.len), from.split_at(work.len));
            group.all_reduce_rms_norm(output, input, residual, weight, EPS, TIMEOUT)
        }
        Case::SendRecv => work.turns().into_iter().try_for_each(|sends| {
            if sends { group.send(work.next(), from, TIMEOUT) } else { group.recv(work.previous(), to, TIMEOUT) }
        }),
        case => unreachable!("`{}` is not a collective", case.name()),
    }
}

impl StreamCalls for StreamGroup {
    unsafe fn enqueue(&mut self, stream: &RawStream, work: &Workload, to: u64, from: u64) -> Outcome {
        // SAFETY: the caller's promise, since every use below stays within the workload's input or output.
        let floats = |address, len: usize| unsafe { RawBuffer::new(address, len * 4) }.with_dtype(DType::F32);
        let (output, input) = (&mut floats(to, work.output_len()), &floats(from, work.input_len()));
        let counts = &even_counts(work)[..work.ranks];
        Ok(match work.case {
            Case::AllReduce => self.all_reduce_into(stream, output, input, Op::Sum),
            Case::AllGather => self.all_gather(stream, output, input),
            Case::ReduceScatter => self.reduce_scatter(stream, output, input, Op::Sum),
            Case::AllToAll => self.all_to_all(stream, output, counts, input, counts),
            Case::Broadcast => self.broadcast(stream, output, ROOT),
            Case::Reduce => self.reduce(stream, output, ROOT, Op::Sum),
            Case::Gather => self.gather(stream, output, input, ROOT),
            Case::Scatter => self.scatter(stream, output, input, ROOT),
            Case::Barrier => self.barrier(stream),
            Case::AllReduceRmsNorm => {
                let (len, bytes) = (work.len, work.bytes() as u64);
                let (residual, weight) = (&mut floats(to + bytes, len), &floats(from + bytes, WIDTH));
                self.all_reduce_rms_norm(stream, &mut floats(to, len), &floats(from, len), residual, weight, EPS)
            }
            Case::SendRecv => work.turns().into_iter().try_for_each(|sends| {
                if sends { self.send(stream, work.next(), input) } else { self.recv(stream, work.previous(), output) }
            }),
            case => unreachable!("`{}` is not a collective", case.name()),
        }?)
    }

    fn first_failure(&self) -> Outcome {
        Ok(self.check()?)
    }

    fn parks(&self) -> bool {
        self.wait_mode().0 == Wait::Park
    }
}
