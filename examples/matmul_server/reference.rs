//! Random matrices, and what the `ug` crate makes of them.

use ug::{CpuDevice, CpuStorage, Device, Layout};

use crate::common::Outcome;
use crate::protocol::Dims;

/// Of the reference's largest magnitude. Sums of f32 in another order differ by far less.
const TOLERANCE: f32 = 1e-4;

pub fn random_floats(seed: u64, count: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| random.f32() * 2.0 - 1.0).collect()
}

pub fn product(Dims { m, k, n }: Dims, a: &[f32], b: &[f32]) -> Outcome<Vec<f32>> {
    let (a, b) = (CpuStorage::from(a.to_vec()), CpuStorage::from(b.to_vec()));
    let mut product = CpuStorage::from(vec![0f32; m * n]);
    CpuDevice.matmul(&mut product, &a, &b, (1, m, n, k), &Layout::from_shape((m, k)), &Layout::from_shape((k, n)))?;
    Ok(product.data::<f32>()?.to_vec())
}

pub fn check(found: &[f32], expected: &[f32]) -> Outcome {
    assert_eq!(found.len(), expected.len());
    let allowed = TOLERANCE * expected.iter().fold(0.0, |most, value| value.abs().max(most));
    let is_close = |index: &usize| (found[*index] - expected[*index]).abs() <= allowed;
    match (0..found.len()).find(|index| !is_close(index)) {
        None => Ok(()),
        Some(at) => Err(format!("mismatch at value {at}: the server gave {}, ug {}", found[at], expected[at]).into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matrices_are_row_major() {
        let found = product(Dims { m: 2, k: 2, n: 3 }, &[1., 2., 3., 4.], &[5., 6., 7., 8., 9., 10.]).unwrap();
        assert_eq!(found, [21., 24., 27., 47., 54., 61.]);
    }

    #[test]
    fn rounding_passes_but_a_small_error_and_nan_do_not() {
        assert!(check(&[1.000001, 2.0], &[1.0, 2.0]).is_ok());
        assert!(check(&[1.001, 2.0], &[1.0, 2.0]).is_err());
        assert!(check(&[1.0, f32::NAN], &[1.0, 2.0]).is_err());
    }
}
