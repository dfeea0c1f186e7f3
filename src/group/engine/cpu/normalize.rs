//! The CPU's residual add and RMSNorm, once the ranks' sum is in the output.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use half::{bf16, f16};

use super::reduce::Item;
use crate::DType;
use crate::group::plan::RmsNorm;

/// Elements at a time. Each has a sum of squares of its own, which vectorises and keeps a long row's error small.
const LANES: usize = 64;

/// # Safety
/// `RmsNorm::exchanges` must have passed. The weight must be readable host memory, and the output and residual writable.
pub(super) unsafe fn add_and_normalize(norm: &RmsNorm) {
    let rows = match norm.dtype {
        DType::BF16 => rows::<bf16>,
        DType::F16 => rows::<f16>,
        _ => rows::<f32>,
    };
    // An empty span may have any address, which a slice may not.
    if norm.rows() > 0 {
        // SAFETY: the caller's promise.
        unsafe { rows(norm) }
    }
}

/// # Safety
/// As for `add_and_normalize`, with at least one row.
unsafe fn rows<T: Item<Wide = f32>>(norm: &RmsNorm) {
    let (width, count) = (norm.width(), norm.rows() * norm.width());
    // SAFETY: the plan proved that the three are aligned, this long, and apart.
    let (output, residual, weight) = unsafe {
        (
            from_raw_parts_mut(norm.output.address as *mut T, count),
            from_raw_parts_mut(norm.residual.address as *mut T, count),
            from_raw_parts(norm.weight.address as *const T, width),
        )
    };
    for (output, residual) in output.chunks_mut(width).zip(residual.chunks_mut(width)) {
        let mean_square = add(residual, output) / width as f32;
        scale(output, residual, weight, (mean_square + norm.eps).sqrt().recip());
    }
}

/// Gives the sum of the new residual's squares.
fn add<T: Item<Wide = f32>>(residual: &mut [T], sum: &[T]) -> f32 {
    let [mut squares, mut totals, mut spare] = [[0.0; LANES]; 3];
    for (residual, sum) in residual.chunks_mut(LANES).zip(sum.chunks(LANES)) {
        let (totals, spare) = (&mut totals[..sum.len()], &mut spare[..sum.len()]);
        T::widen(residual, totals);
        totals.iter_mut().zip(T::widened(sum, spare)).for_each(|(total, value)| *total += value);
        T::narrow(totals, residual);
        squares.iter_mut().zip(T::widened(residual, spare)).for_each(|(square, value)| *square += value * value);
    }
    squares.iter().sum()
}

fn scale<T: Item<Wide = f32>>(output: &mut [T], residual: &[T], weight: &[T], factor: f32) {
    let [mut values, mut spare] = [[0.0; LANES]; 2];
    for ((output, residual), weight) in output.chunks_mut(LANES).zip(residual.chunks(LANES)).zip(weight.chunks(LANES)) {
        let (values, spare) = (&mut values[..weight.len()], &mut spare[..weight.len()]);
        T::widen(residual, values);
        values.iter_mut().zip(T::widened(weight, spare)).for_each(|(value, weight)| *value = *value * factor * weight);
        T::narrow(values, output);
    }
}
