//! What one rank gives a collective and must get back. All values are `f32`, and rank 0 is the root.

use super::Case;
use crate::cli::Outcome;

pub(super) const ROOT: usize = 0;
/// The most calls in a pass. `reduce` adds to its root in every one, and those sums must stay under 2^24.
pub(super) const MOST_CALLS: usize = 1000;

#[derive(Clone, Copy)]
pub(super) struct Workload {
    pub case: Case,
    pub rank: usize,
    pub ranks: usize,
    /// The elements of the larger buffer.
    len: usize,
}

/// A whole number from 1 to 256, so that every sum is exact and no value looks like a cleared buffer.
fn base(at: usize) -> f32 {
    (((at as u32).wrapping_mul(2_654_435_761) >> 24) + 1) as f32
}

impl Workload {
    /// Rounds `bytes` up to whole elements, or to 16 bytes for each rank where the buffer is shared out.
    pub fn new(case: Case, rank: usize, ranks: usize, bytes: usize) -> Self {
        let is_whole = matches!(case, Case::AllReduce | Case::Broadcast | Case::Reduce);
        Self { case, rank, ranks, len: bytes.next_multiple_of(if is_whole { 4 } else { 16 * ranks }) / 4 }
    }

    /// Of the larger buffer, which is the size that nccl-tests reports.
    pub fn bytes(&self) -> usize {
        self.len * 4
    }

    /// The elements of one rank's part.
    pub fn part(&self) -> usize {
        self.len / self.ranks
    }

    /// Bus bandwidth over algorithm bandwidth. From nccl-tests: `doc/PERFORMANCE.md`, and its gather and scatter tests.
    pub fn bus_factor(&self) -> f64 {
        let others = (self.ranks - 1) as f64 / self.ranks as f64;
        match self.case {
            Case::AllReduce => 2.0 * others,
            Case::Broadcast | Case::Reduce => 1.0,
            _ => others,
        }
    }

    pub fn input(&self) -> Vec<f32> {
        let len = if matches!(self.case, Case::AllGather | Case::Gather) { self.part() } else { self.len };
        (0..len).map(|at| base(at) * (self.rank + 1) as f32).collect()
    }

    pub fn output_len(&self) -> usize {
        if matches!(self.case, Case::ReduceScatter | Case::Scatter) { self.part() } else { self.len }
    }

    /// `output` has been through `calls` calls. It began as the input if they work in place, and else as zeros.
    pub fn check(&self, output: &[f32], calls: usize) -> Outcome {
        let (all, own) = (self.ranks * (self.ranks + 1) / 2, self.rank * self.part());
        // Each stretch of the output is a stretch of `base`, from this start, times a whole number.
        let stretches: Vec<(usize, usize)> = match self.case {
            Case::AllReduce => vec![(0, all)],
            Case::Reduce if self.rank == ROOT => vec![(0, ROOT + 1 + calls * (all - ROOT - 1))],
            Case::Reduce => vec![(0, self.rank + 1)],
            Case::ReduceScatter => vec![(own, all)],
            Case::Broadcast => vec![(0, ROOT + 1)],
            Case::Scatter => vec![(own, ROOT + 1)],
            Case::Gather if self.rank != ROOT => vec![(0, 0)],
            Case::AllGather | Case::Gather => (1..=self.ranks).map(|times| (0, times)).collect(),
            Case::AllToAll => (1..=self.ranks).map(|times| (own, times)).collect(),
            _ => return Ok(()),
        };
        let len = output.len() / stretches.len();
        for (index, (values, (start, times))) in output.chunks(len).zip(stretches).enumerate() {
            let expected = |at| base(start + at) * times as f32;
            if let Some(at) = (0..len).find(|&at| values[at] != expected(at)) {
                let (found, expected, at) = (values[at], expected(at), index * len + at);
                return Err(format!("element {at} of rank {}'s result is {found}, not {expected}", self.rank).into());
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_result_that_was_never_written_or_is_out_of_order_is_refused() {
        let of = |case, rank| Workload::new(case, rank, 3, 4096);
        for case in Case::collectives().filter(|&case| case != Case::Barrier) {
            assert!(of(case, ROOT).check(&vec![0.0; of(case, ROOT).output_len()], 1).is_err(), "{}", case.name());
        }
        for (case, rank) in [(Case::AllReduce, 1), (Case::Broadcast, 1), (Case::Reduce, ROOT)] {
            assert!(of(case, rank).check(&of(case, rank).input(), 1).is_err(), "{}", case.name());
        }
        let gathered = |order: [usize; 3]| order.map(|rank| of(Case::AllGather, rank).input()).concat();
        of(Case::AllGather, 1).check(&gathered([0, 1, 2]), 1).unwrap();
        let swapped = of(Case::AllGather, 1).check(&gathered([0, 2, 1]), 1).unwrap_err();
        assert_eq!(swapped.to_string(), "element 344 of rank 1's result is 3, not 2");
    }

    #[test]
    fn the_longest_pass_of_reduce_stays_exact() {
        let of = |rank| Workload::new(Case::Reduce, rank, 8, 4096);
        let (mut sum, others) = (of(ROOT).input(), (1..8).map(|rank| of(rank).input()).collect::<Vec<_>>());
        for input in others.iter().cycle().take(MOST_CALLS * others.len()) {
            sum.iter_mut().zip(input).for_each(|(sum, value)| *sum += value);
        }
        of(ROOT).check(&sum, MOST_CALLS).unwrap();
    }
}
