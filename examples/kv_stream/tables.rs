//! Work done once for each query, so that scoring a row is only look-ups and sums.

use std::f32::consts::FRAC_PI_2;

use crate::format::*;
use crate::job::Job;

pub struct Tables {
    /// One table of `len` entries for each head.
    pub per_head: Vec<f32>,
    pub len: usize,
    /// What codes stand for where no query is folded in: the codebook, or the values' levels.
    pub levels: Vec<f32>,
}

impl Tables {
    pub fn new(job: &Job) -> Self {
        let per_head: Vec<f32> = (0..job.shape.heads).flat_map(|head| table(job.keys, job.query(head))).collect();
        let levels = match job.attention.map(|attention| attention.values) {
            Some(Format::Tbq) => TBQ_LEVELS.map(|level| level as f32).to_vec(),
            Some(Format::Polar | Format::PolarResidual) => POLAR_LEVELS.map(|level| level as f32).to_vec(),
            _ => job.codebook.clone(),
        };
        Self { len: per_head.len() / job.shape.heads, per_head, levels }
    }

    pub fn of(&self, head: usize) -> &[f32] {
        &self.per_head[head * self.len..][..self.len]
    }
}

fn table(format: Format, query: &[f32]) -> Vec<f32> {
    match format {
        Format::Turbo3 => products(query, &TURBO3_LEVELS),
        Format::Turbo4 => products(query, &TURBO4_LEVELS),
        Format::Turbo3Tcq | Format::Fp16 => query.to_vec(),
        Format::Qjl => query.chunks(4).flat_map(|four| (0..16).map(|signs| signed_sum(four, signs))).collect(),
        Format::Polar | Format::PolarResidual => {
            // H is symmetric, so q·H(y) = H(q)·y and no row needs transforming.
            let mut rotated: Vec<f32> = query.iter().map(|value| value / HEAD_DIM as f32).collect();
            hadamard(&mut rotated);
            let residual = rotated.iter().zip(polar_residual(format)).map(|(query, residual)| query * residual).sum();
            [products(&rotated, &POLAR_LEVELS), vec![residual]].concat()
        }
        Format::Tbq => unreachable!("TBQ rows are values"),
    }
}

/// For each position, what each code there adds to the score.
fn products(query: &[f32], levels: &[f64]) -> Vec<f32> {
    query.iter().flat_map(|&value| levels.iter().map(move |level| (f64::from(value) * level) as f32)).collect()
}

/// What four of a qjl row's signs add to the score.
fn signed_sum(sketch: &[f32], signs: usize) -> f32 {
    let terms = sketch.iter().enumerate().map(|(bit, &value)| if signs >> bit & 1 == 1 { value } else { -value });
    terms.sum::<f32>() * FRAC_PI_2.sqrt() / SKETCH_DIM as f32
}

/// What a set residual bit adds to a polar row before its transform.
pub fn polar_residual(format: Format) -> [f32; HEAD_DIM] {
    let size = if format == Format::PolarResidual { 0.5 / (HEAD_DIM as f32).sqrt() } else { 0.0 };
    RESIDUAL_SIGNS.map(|sign| size * f32::from(sign))
}

/// The unscaled Walsh-Hadamard transform, in place.
pub fn hadamard(values: &mut [f32]) {
    for span in (0..values.len().ilog2()).map(|level| 1 << level) {
        for group in values.chunks_mut(2 * span) {
            let (low, high) = group.split_at_mut(span);
            low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
    }
}
