//! The check: a direct convolution on the CPU, of frames worked out afresh rather than read from the ring.

use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use crate::common::Outcome;
use crate::frames;
use crate::path::Path;
use crate::shape::Batch;

/// Times `1 + |expected|`. Rounding to fp16 takes a quarter of it at most.
const TOLERANCE: f32 = 2e-3;
/// In each frame, besides its corners.
const SAMPLED_PIXELS: usize = 8;

pub struct Reference {
    batch: Batch,
    weights: Vec<f32>,
}

impl Reference {
    pub fn new(batch: Batch, weights: &[f16]) -> Self {
        Self { batch, weights: weights.to_f32_vec() }
    }

    /// Checks all of the message's last frame.
    pub fn check_last_frame(&self, path: Path, message: u64, output: &[f16]) -> Outcome {
        let check = |pixel| self.check_pixel(path, message, self.batch.frames - 1, pixel, output);
        (0..self.batch.shape.pixels()).into_par_iter().try_for_each(check)
    }

    /// Checks the corners and some random pixels of every frame.
    pub fn check_samples(&self, path: Path, message: u64, output: &[f16]) -> Outcome {
        let (side, pixels) = (self.batch.shape.side, self.batch.shape.pixels());
        (0..self.batch.frames).into_par_iter().try_for_each(|frame| {
            let mut random = fastrand::Rng::with_seed((message << 16) + frame as u64);
            let sampled = (0..SAMPLED_PIXELS).map(|_| random.usize(..pixels));
            let mut chosen = [0, side - 1, pixels - side, pixels - 1].into_iter().chain(sampled);
            chosen.try_for_each(|pixel| self.check_pixel(path, message, frame, pixel, output))
        })
    }

    fn check_pixel(&self, path: Path, message: u64, frame: usize, pixel: usize, output: &[f16]) -> Outcome {
        let shape = self.batch.shape;
        let (y, x) = (pixel / shape.side, pixel % shape.side);
        let start_of = |y, x| frame * shape.values() + (y * shape.side + x) * shape.channels;
        let mut window = vec![f16::ZERO; shape.depth()];
        for (tap, values) in window.chunks_mut(shape.channels).enumerate() {
            let (y, x) = ((y + tap / 3).wrapping_sub(1), (x + tap % 3).wrapping_sub(1));
            if y < shape.side && x < shape.side {
                frames::paint(message, start_of(y, x), values);
            }
        }
        let window = window.to_f32_vec();
        for (channel, weights) in self.weights.chunks(shape.depth()).enumerate() {
            let (found, expected) = (output[start_of(y, x) + channel].to_f32(), dot(&window, weights));
            if found.is_nan() || (found - expected).abs() > TOLERANCE * (1.0 + expected.abs()) {
                let place = format!("message {message}, frame {frame}, row {y}, column {x}, channel {channel}");
                return Err(format!("{path} at {shape} is wrong: {place} is {found}, not {expected}").into());
            }
        }
        Ok(())
    }
}

/// Separate sums let the compiler use vectors. Every depth is a multiple of their number.
fn dot(left: &[f32], right: &[f32]) -> f32 {
    let mut sums = [0.0; 32];
    for (left, right) in left.as_chunks::<32>().0.iter().zip(right.as_chunks::<32>().0) {
        for lane in 0..32 {
            sums[lane] += left[lane] * right[lane];
        }
    }
    sums.iter().sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shape::Shape;

    /// A filter that moves the image down and right by one pixel, and what it must give.
    fn shifted() -> (Reference, Vec<f16>) {
        let batch = Batch { shape: Shape::new(16, 32), frames: 1 };
        let mut weights = vec![f16::ZERO; 32 * batch.shape.depth()];
        (0..32).for_each(|channel| weights[channel * batch.shape.depth() + channel] = f16::ONE);
        let mut output = vec![f16::ZERO; batch.values()];
        for y in 1..16 {
            frames::paint(7, (y - 1) * 16 * 32, &mut output[(y * 16 + 1) * 32..][..15 * 32]);
        }
        (Reference::new(batch, &weights), output)
    }

    #[test]
    fn a_known_result_passes_only_for_its_own_message() {
        let (reference, output) = shifted();
        reference.check_last_frame(Path::Implicit, 7, &output).unwrap();
        reference.check_samples(Path::Implicit, 7, &output).unwrap();
        assert!(reference.check_samples(Path::Implicit, 8, &output).is_err());
    }

    #[test]
    fn one_wrong_or_unwritten_value_is_named() {
        for error in [0.01, f32::NAN] {
            let (reference, mut output) = shifted();
            output[(5 * 16 + 9) * 32 + 3] += f16::from_f32(error);
            let complaint = reference.check_last_frame(Path::Implicit, 7, &output).unwrap_err().to_string();
            assert!(complaint.contains("row 5, column 9, channel 3"), "{complaint}");
        }
    }
}
