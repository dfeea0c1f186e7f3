//! A long broadcast or reduction, in which the root's link carries the buffer once and not once for each rank.
//!
//! The other ranks are its *helpers*. The buffer is cut into *batches*, and a batch into a *share* for each helper. The
//! root deals the shares out. In a broadcast each helper then passes its share on to the others. In a reduction the
//! helpers deal too, and each passes the sum of its share on to the root.
//!
//! Dealing and passing on use different pairs' directions. So one step deals a batch and passes on the one before, and
//! no link waits for another.

use std::array::from_fn;

use super::{Exchange, Parts, Span};

/// Only the first step and the last leave links idle, so this many batches lose an eighth at most.
const BATCHES: usize = 8;
/// Less would not pay for a step's launch.
const LEAST_SHARE: usize = 128 << 10;
const MOST_SUM: usize = 4 << 20;
/// A helper makes one sum while it sends the last.
pub(crate) const RELAY_BYTES: usize = 2 * MOST_SUM;

pub(crate) struct Relay<'a> {
    /// The same collective with no relay.
    direct: &'a Exchange,
    root: usize,
    scratch: u64,
    share: usize,
    batches: usize,
}

impl<'a> Relay<'a> {
    /// A reduction needs `RELAY_BYTES` at `scratch`, which are this rank's alone.
    pub fn new(direct: &'a Exchange, root: usize, scratch: u64) -> Self {
        let (len, helpers) = (direct.longest.unwrap_or(0), direct.size - 1);
        let most = if direct.reduction.is_some() { MOST_SUM } else { usize::MAX };
        let share = len.div_ceil(BATCHES * helpers).next_multiple_of(256).clamp(LEAST_SHARE, most);
        Self { direct, root, scratch, share, batches: len.div_ceil(share * helpers) }
    }

    pub fn steps(&self) -> impl Iterator<Item = Exchange> {
        // A kernel that scales what it sends would scale a finished sum again, so then each step does only one thing.
        let lag = if self.direct.reduction.is_some_and(|sum| sum.is_scaled()) { 2 } else { 1 };
        let batch_at =
            move |step: usize| Some(step / lag).filter(|&batch| step.is_multiple_of(lag) && batch < self.batches);
        (0..=(self.batches - 1) * lag + 1).map(move |step| {
            let (dealt, passed_on) = (batch_at(step), step.checked_sub(1).and_then(batch_at));
            if self.direct.reduction.is_some() {
                self.reduce(dealt, passed_on)
            } else {
                self.broadcast(dealt, passed_on)
            }
        })
    }

    fn broadcast(&self, dealt: Option<usize>, passed_on: Option<usize>) -> Exchange {
        let (rank, root, output) = (self.direct.rank, self.root, self.direct.receives[self.root]);
        let mut step = self.idle();
        if rank == root {
            let input = self.direct.sends[root];
            step.sends = self.shares(input, dealt);
            (step.sends[root], step.receives[root]) = (self.batch(input, dealt), self.batch(output, dealt));
        } else {
            step.receives = self.shares(output, passed_on);
            step.sends = [step.receives[rank]; _];
            (step.sends[root], step.receives[root]) = (Span::default(), self.shares(output, dealt)[rank]);
        }
        step
    }

    fn reduce(&self, dealt: Option<usize>, passed_on: Option<usize>) -> Exchange {
        let (rank, root, input) = (self.direct.rank, self.root, self.direct.sends[self.root]);
        let mut step = Exchange { sends: self.shares(input, dealt), ..self.idle() };
        let sum_of = |batch: Option<usize>| Span {
            address: self.scratch + (batch.unwrap_or(0) % 2 * MOST_SUM) as u64,
            len: self.shares(input, batch)[rank].len,
        };
        if rank == root {
            step.receives = self.shares(self.direct.receives[root], passed_on);
        } else {
            (step.sends[root], step.receives) = (sum_of(passed_on), [sum_of(dealt); _]);
        }
        // The root only copies what it receives, but it scales what it deals.
        let combines = dealt.is_some() && (rank != root || passed_on.is_none());
        Exchange { reduction: self.direct.reduction.filter(|_| combines), ..step }
    }

    fn idle(&self) -> Exchange {
        let (none, longest) = (Parts::default(), Some(self.share));
        Exchange { sends: none, receives: none, longest, reduction: None, has_one_payload: false, ..*self.direct }
    }

    fn batch(&self, whole: Span, batch: Option<usize>) -> Span {
        let len = self.share * (self.direct.size - 1);
        batch.map_or(Span::default(), |batch| whole.cut(batch * len, len))
    }

    /// By rank. The root has none.
    fn shares(&self, whole: Span, batch: Option<usize>) -> Parts {
        let share = |helper: usize| self.batch(whole, batch).cut(helper * self.share, self.share);
        from_fn(|rank| if rank == self.root { Span::default() } else { share(rank - usize::from(rank > self.root)) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;
    use crate::group::{Collective, Kind, Op};

    /// An element here stands for this many bytes.
    const GRAIN: usize = 256;

    /// Plays the steps as the kernels would, and gives every rank's buffer. Rank r starts with `value(r, _)`.
    fn play(
        kind: Kind,
        op: Op,
        (size, root, len): (usize, usize, usize),
        value: fn(usize, usize) -> f64,
    ) -> Vec<Vec<f64>> {
        let whole = [Span { address: 0, len: len * GRAIN }];
        let call = Collective { kind, dtype: DType::F64, op, root, inputs: &whole, outputs: &whole };
        let steps_of = |rank| {
            let direct = call.exchanges(rank, size, usize::MAX).unwrap().0;
            Relay::new(&direct, root, whole[0].len as u64).steps().collect::<Vec<_>>()
        };
        let steps: Vec<_> = (0..size).map(steps_of).collect();
        let start = |rank| (0..len).map(|at| value(rank, at)).chain([f64::NAN; RELAY_BYTES / GRAIN]).collect();
        let mut memories: Vec<Vec<_>> = (0..size).map(start).collect();
        let range = |part: Span| part.address as usize / GRAIN..(part.address as usize + part.len) / GRAIN;
        for step in (0..steps[0].len()).map(|index| steps.iter().map(|steps| steps[index]).collect::<Vec<_>>()) {
            let before = memories.clone();
            for (to, from) in (0..size).flat_map(|to| (0..size).map(move |from| (to, from))) {
                let (sender, receiver) = (&step[from], &step[to]);
                let (part, place) = (sender.sends[to], receiver.receives[from]);
                assert!(
                    part.len == place.len && (from == to || !receiver.sends.iter().any(|read| read.overlaps(place)))
                );
                let factor = sender.reduction.and_then(|sum| sum.factor()).unwrap_or(1.0);
                for (target, sent) in memories[to][range(place)].iter_mut().zip(&before[from][range(part)]) {
                    *target = factor * sent + if receiver.reduction.is_some() && from > 0 { *target } else { 0.0 };
                }
            }
        }
        memories.into_iter().map(|memory| memory[..len].to_vec()).collect()
    }

    const SHAPES: [(usize, usize, usize); 5] = [(3, 0, 1), (3, 2, 270_001), (4, 1, 4097), (8, 7, 3584), (8, 2, 40_001)];

    fn value(rank: usize, at: usize) -> f64 {
        ((rank + 1) * (at + 1)) as f64
    }

    #[test]
    fn a_broadcast_reaches_every_rank_whole() {
        for shape @ (_, root, len) in SHAPES {
            let buffers = play(Kind::Broadcast, Op::Sum, shape, value);
            assert!(buffers.iter().all(|buffer| buffer.iter().copied().eq((0..len).map(|at| value(root, at)))));
        }
    }

    #[test]
    fn a_reduction_counts_each_rank_once_and_changes_only_the_root() {
        for (shape @ (size, root, len), factor) in SHAPES.into_iter().flat_map(|shape| [(shape, 1.0), (shape, 0.5)]) {
            let op = if factor == 1.0 { Op::Sum } else { Op::PreMulSum(factor) };
            let sum = |at| factor * (0..size).map(|rank| value(rank, at)).sum::<f64>();
            for (rank, buffer) in play(Kind::Reduce, op, shape, value).into_iter().enumerate() {
                let expected = (0..len).map(|at| if rank == root { sum(at) } else { value(rank, at) });
                assert!(buffer.into_iter().eq(expected), "rank {rank} of {shape:?}, {op:?}");
            }
        }
    }
}
