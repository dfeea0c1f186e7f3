//! What one rank gives a collective and must get back. All values are `f32`, and rank 0 is the root.

use super::Case;
use crate::cli::Outcome;

pub(in crate::cli) const ROOT: usize = 0;
/// The most calls in a pass. `reduce` and the norm add to their output in every one, and those sums must stay under 2^24.
pub(super) const MOST_CALLS: usize = 1000;
/// The elements in a row of the norm.
pub(super) const WIDTH: usize = 1024;
pub(super) const EPS: f32 = 1e-5;
/// Relative. A row's squares are rounded as they are summed, in an order that differs between the paths.
const NORM_TOLERANCE: f64 = 1e-5;

#[derive(Clone, Copy)]
pub(in crate::cli) struct Workload {
    pub case: Case,
    pub rank: usize,
    pub ranks: usize,
    /// The elements of the larger buffer.
    pub len: usize,
    seed: usize,
}

impl Workload {
    /// Rounds `bytes` up to whole elements or rows, or to 16 bytes for each rank where the buffer is shared out.
    pub fn new(case: Case, rank: usize, ranks: usize, bytes: usize) -> Self {
        let unit = match case {
            Case::AllReduce | Case::Broadcast | Case::Reduce | Case::SendRecv => 4,
            Case::AllReduceRmsNorm => 4 * WIDTH,
            _ => 16 * ranks,
        };
        Self { case, rank, ranks, len: bytes.next_multiple_of(unit) / 4, seed: 0 }
    }

    /// The same call on other values, so that what an earlier call left on the way cannot pass for its result.
    pub fn with_seed(self, seed: usize) -> Self {
        Self { seed, ..self }
    }

    /// A whole number from 1 to 256, so that every sum is exact and no value looks like a cleared buffer.
    #[inline]
    fn base(&self, at: usize) -> f32 {
        ((((self.seed + at) as u32).wrapping_mul(2_654_435_761) >> 24) + 1) as f32
    }

    /// The rank that this one sends to.
    pub fn next(&self) -> usize {
        (self.rank + 1) % self.ranks
    }

    /// The rank that this one receives from.
    pub fn previous(&self) -> usize {
        (self.rank + self.ranks - 1) % self.ranks
    }

    /// Whether each of this rank's two turns is its send. A long send waits for its receiver, so not all can begin so.
    pub fn turns(&self) -> [bool; 2] {
        [self.rank.is_multiple_of(2), !self.rank.is_multiple_of(2)]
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

    /// Without the norm's weight.
    pub fn input_len(&self) -> usize {
        if matches!(self.case, Case::AllGather | Case::Gather) { self.part() } else { self.len }
    }

    /// The norm's weight follows its values.
    pub fn input(&self) -> Vec<f32> {
        let weight = (0..if self.case == Case::AllReduceRmsNorm { WIDTH } else { 0 }).map(|at| self.base(at));
        (0..self.input_len()).map(|at| self.base(at) * (self.rank + 1) as f32).chain(weight).collect()
    }

    /// The norm's residual follows its output.
    pub fn output_len(&self) -> usize {
        match self.case {
            Case::ReduceScatter | Case::Scatter => self.part(),
            Case::AllReduceRmsNorm => 2 * self.len,
            _ => self.len,
        }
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
            Case::SendRecv => vec![(0, self.previous() + 1)],
            Case::AllReduceRmsNorm => return self.check_norm(output, calls * all),
            _ => return Ok(()),
        };
        let len = output.len() / stretches.len();
        for (index, (values, (start, times))) in output.chunks(len).zip(stretches).enumerate() {
            let expected = |at| self.base(start + at) * times as f32;
            if let Some(at) = (0..len).find(|&at| values[at] != expected(at)) {
                return self.refuse("result", index * len + at, values[at], expected(at));
            }
        }
        Ok(())
    }

    /// The residual must be exactly `base` that many `times`.
    fn check_norm(&self, output: &[f32], times: usize) -> Outcome {
        let (normalized, residual) = output.split_at(self.len);
        let sum = |at| self.base(at) * times as f32;
        if let Some(at) = (0..self.len).find(|&at| residual[at] != sum(at)) {
            return self.refuse("residual", at, residual[at], sum(at));
        }
        for (row, (found, residual)) in normalized.chunks(WIDTH).zip(residual.chunks(WIDTH)).enumerate() {
            let squares: f64 = residual.iter().map(|&value| f64::from(value) * f64::from(value)).sum();
            let scale = (squares / WIDTH as f64 + f64::from(EPS)).sqrt().recip();
            let expected = |at: usize| f64::from(residual[at]) * scale * f64::from(self.base(at));
            let is_near = |at: usize| (f64::from(found[at]) - expected(at)).abs() <= expected(at) * NORM_TOLERANCE;
            if let Some(at) = (0..WIDTH).find(|&at| !is_near(at)) {
                return self.refuse("result", row * WIDTH + at, found[at], expected(at) as f32);
            }
        }
        Ok(())
    }

    fn refuse(&self, what: &str, at: usize, found: f32, expected: f32) -> Outcome {
        Err(format!("element {at} of rank {}'s {what} is {found}, not {expected}", self.rank).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_result_that_was_never_written_or_is_out_of_order_is_refused() {
        let of = |case, rank| Workload::new(case, rank, 3, 4096);
        for case in Case::group_calls().filter(|&case| case != Case::Barrier) {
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
    fn a_message_from_another_rank_or_an_earlier_call_is_refused() {
        let of = |rank, seed| Workload::new(Case::SendRecv, rank, 3, 4096).with_seed(seed);
        of(0, 2).check(&of(2, 2).input(), 1).unwrap();
        assert!(of(0, 2).check(&of(1, 2).input(), 1).is_err());
        assert!(of(0, 2).check(&of(2, 1).input(), 1).is_err());
    }

    #[test]
    fn a_norm_needs_an_exact_residual_and_a_near_output() {
        let work = Workload::new(Case::AllReduceRmsNorm, 0, 2, 4 * WIDTH);
        let input = work.input();
        let residual: Vec<_> = input[..WIDTH].iter().map(|value| 3.0 * value).collect();
        let root = (residual.iter().map(|value| value * value).sum::<f32>() / WIDTH as f32).sqrt();
        let normalized = residual.iter().zip(&input[WIDTH..]).map(|(value, weight)| value / root * weight);
        let right: Vec<_> = normalized.chain(residual.iter().copied()).collect();
        work.check(&right, 1).unwrap();
        let spoilt = [
            (5, right[5] * 1.0001, "result"),
            (5, f32::NAN, "result"),
            (WIDTH + 5, right[WIDTH + 5].next_up(), "residual"),
        ];
        for (at, value, what) in spoilt {
            let mut output = right.clone();
            output[at] = value;
            let error = work.check(&output, 1).unwrap_err().to_string();
            assert!(error.starts_with(&format!("element 5 of rank 0's {what} is")), "{error}");
        }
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
