//! The decoder's answer against what was expected.

use crate::common::Outcome;
use crate::job::Job;

pub const FIXTURE_TOLERANCE: f64 = 1e-3;

/// Attention over many tokens averages down to small numbers, which a fixed tolerance would not test.
pub fn tolerance_for(expected: &[f64]) -> f64 {
    FIXTURE_TOLERANCE.min(1e-4 * expected.iter().fold(0.0, |largest, value| value.abs().max(largest)))
}

/// The largest error, if all are within the tolerance.
pub fn compare(job: &Job, got: &[f32], expected: &[f64], tolerance: f64) -> Outcome<f64> {
    if got.len() != expected.len() {
        return Err(format!("{job}: got {} results, expected {}", got.len(), expected.len()).into());
    }
    let errors = || got.iter().zip(expected).map(|(&got, expected)| (f64::from(got) - expected).abs());
    let is_wrong = |error: f64| error.is_nan() || error > tolerance;
    let Some(first) = errors().position(is_wrong) else { return Ok(errors().fold(0.0, f64::max)) };
    let (wrong, per_head) = (errors().filter(|&error| is_wrong(error)).count(), got.len() / job.shape.heads);
    Err(format!(
        "{job}: {wrong} of {} results are off by more than {tolerance:.1e}; \
         the first is head {}, {} {}: got {}, expected {}",
        got.len(),
        first / per_head,
        if job.attention.is_some() { "value" } else { "token" },
        first % per_head,
        got[first],
        expected[first],
    )
    .into())
}
