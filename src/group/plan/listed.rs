//! Many calls of one kind as one exchange.
//!
//! Their buffers are laid end to end at made-up addresses, each padded to a unit. Such an address has its top bit set,
//! then a bit that is set for an output, a part's number from bit 48, and an offset within the part.

use bytemuck::{Pod, Zeroable};

use super::{Call, Collective, Kind, Plan, Span, Task, Topology, UNIT, select};
use crate::Result;

pub(crate) const MOST_LISTED: usize = 256;
const MADE_UP: u64 = 1 << 63;
const OUTPUT: u64 = 1 << 62;
const PART_SHIFT: u32 = 48;

/// `List::Entry` in cuda/kernels/collective/listed.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Entry {
    input: u64,
    output: u64,
    start: u64,
    bytes: u64,
}

impl Span {
    #[inline]
    pub(crate) fn is_made_up(self) -> bool {
        self.address & MADE_UP != 0
    }
}

impl Task<'_> {
    fn listable(&self) -> Option<(&Collective<'_>, Span, Span)> {
        let Self::Collective(call @ Collective { inputs: [input], outputs: [output], .. }) = self else { return None };
        call.kind.coalesces().then_some((call, *input, *output))
    }

    /// Whether none of them writes what another uses, as a batch requires.
    pub fn are_independent(tasks: &[Self]) -> bool {
        let mut uses = Vec::with_capacity(2 * tasks.len());
        for task in tasks {
            match task.listable() {
                // One lies inside the other, or else the task is refused.
                Some((_, input, output)) if input.overlaps(output) => {
                    uses.push((if input.len > output.len { input } else { output }, true));
                }
                Some((_, input, output)) => uses.extend([(input, false), (output, true)]),
                None => return tasks.len() < 2,
            }
        }
        Span::are_apart(uses)
    }
}

/// The launches of a batch, each with the list that its plan needs. It checks every argument.
pub(crate) fn select_batch(topology: &Topology, rank: usize, tasks: &[Task]) -> Result<Vec<(Plan, Vec<Entry>)>> {
    let way_of = |task: &Task| task.listable().map(|(call, ..)| (call.kind, call.dtype, call.op));
    let runs = tasks.chunk_by(|one, next| topology.is_on_gpus && way_of(one).is_some() && way_of(one) == way_of(next));
    let plan_of = |run: &[Task]| match run {
        [task] => Ok((select(topology, rank, task)?, vec![])),
        _ => select_listed(topology, rank, run),
    };
    runs.flat_map(|run| run.chunks(MOST_LISTED)).map(plan_of).collect()
}

/// The standard library's hashes may differ between the Rust releases that two ranks were built with.
pub(crate) fn mix(word: u64) -> u64 {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    (word ^ word >> 32).wrapping_add(1).wrapping_mul(GOLDEN_RATIO)
}

fn select_listed(topology: &Topology, rank: usize, run: &[Task]) -> Result<(Plan, Vec<Entry>)> {
    let (mut entries, mut total, mut lengths) = (Vec::with_capacity(run.len()), 0, 0);
    for (call, input, output) in run.iter().filter_map(Task::listable) {
        call.exchanges(rank, topology.size, usize::MAX)?;
        let bytes = input.len.min(output.len);
        lengths = mix(lengths ^ bytes as u64);
        if bytes > 0 {
            entries.push(Entry {
                input: input.address,
                output: output.address,
                start: total as u64,
                bytes: bytes as u64,
            });
        }
        total += bytes.next_multiple_of(UNIT);
    }
    let (first, ..) = run[0].listable().expect("a run has only such tasks");
    let side = |address, is_by_rank: bool| [Span { address, len: total * if is_by_rank { topology.size } else { 1 } }];
    let inputs = &side(MADE_UP, first.kind == Kind::ReduceScatter);
    let outputs = &side(MADE_UP | OUTPUT, first.kind == Kind::AllGather);
    let whole = Task::Collective(Collective { inputs, outputs, ..*first });
    let mut plan = select(&Topology { has_pools: false, can_copy: false, ..*topology }, rank, &whole)?;
    let call = Call::listed(first.kind, first.op, first.dtype, run.len(), lengths);
    plan.call = call;
    for exchange in [&mut plan.first].into_iter().chain(&mut plan.second) {
        (exchange.calls, exchange.expected) = ([call; _], [call; _]);
        for span in exchange.sends.iter_mut().chain(&mut exchange.receives).filter(|span| span.len > 0) {
            let (side, at) = (span.address & (MADE_UP | OUTPUT), span.address & !(MADE_UP | OUTPUT));
            span.address = side | (at / total as u64) << PART_SHIFT | (at % total as u64);
        }
    }
    Ok((plan, entries))
}

#[cfg(test)]
mod tests {
    use super::super::topology::tests::topology;
    use super::*;
    use crate::{DType, Op};

    fn in_place<'a>(spans: &'a [Span], dtype_of: impl Fn(usize) -> DType) -> Vec<Task<'a>> {
        let task = |(index, span)| {
            let span = std::slice::from_ref(span);
            let (kind, dtype) = (Kind::AllReduce, dtype_of(index));
            Task::Collective(Collective { kind, dtype, op: Op::Sum, root: 0, inputs: span, outputs: span })
        };
        spans.iter().enumerate().map(task).collect()
    }

    fn spans(lengths: impl IntoIterator<Item = usize>) -> Vec<Span> {
        lengths.into_iter().zip(1..).map(|(len, at)| Span { address: at << 20, len }).collect()
    }

    #[test]
    fn a_run_of_one_type_is_one_plan_on_gpus_and_its_call_tells_the_lists_apart() {
        let (gpus, many) = (topology(&[1, 2, 3], 0, false), spans([8; 300]));
        let launches = |topology, tasks: Vec<Task>| select_batch(&topology, 0, &tasks).unwrap().len();
        assert_eq!(launches(gpus, in_place(&many[..64], |_| DType::F32)), 1);
        assert_eq!(launches(gpus, in_place(&many, |_| DType::F32)), 2);
        assert_eq!(launches(gpus, in_place(&many[..9], |at| if at < 4 { DType::F32 } else { DType::I32 })), 2);
        assert_eq!(launches(Topology::of_cpus(3), in_place(&many[..9], |_| DType::F32)), 9);
        let call =
            |lengths| select_batch(&gpus, 0, &in_place(&spans(lengths), |_| DType::F32)).unwrap()[0].0.first.calls[1];
        assert!(call([4, 8]) == call([4, 8]) && call([4, 8]) != call([8, 4]) && call([4, 8]) != call([4, 12]));
        assert!(call([4, 8]).to_string().starts_with("2 coalesced all_reduce (sum) of f32, whose lengths hash to "));
    }

    #[test]
    fn tasks_that_share_memory_are_not_independent() {
        let of = |spans: &[(u64, usize)]| {
            let spans = Vec::from_iter(spans.iter().map(|&(address, len)| Span { address, len }));
            Task::are_independent(&in_place(&spans, |_| DType::U8))
        };
        assert!(of(&[(8, 8), (0, 8), (4, 0)]) && !of(&[(8, 8), (0, 9)]) && !of(&[(0, 99), (200, 1), (98, 1)]));
    }
}
