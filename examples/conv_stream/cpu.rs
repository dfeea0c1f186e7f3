//! The same comparison without a GPU, on a ring in host memory.

use std::time::{Duration, Instant};

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::common::{Outcome, TIMEOUT};
use crate::feed::Feed;
use crate::path::Path;
use crate::reference::Reference;
use crate::report::{self, Times};
use crate::shape::{Batch, Shape, TAPS};
use crate::{Options, filter, frames};

pub fn compare(batches: &[Batch], options: &Options) -> Outcome {
    let (mut feed, mut rx) = Feed::start(batches, None, options.stale)?;
    report::print_heading();
    for &batch in batches {
        let weights = filter::weights(batch.shape);
        let (reference, mut layer) = (Reference::new(batch, &weights), Layer::new(batch.shape, &weights));
        let (mut resident, mut output) = (vec![f16::ZERO; batch.values()], vec![f16::ZERO; batch.values()]);
        frames::paint(0, 0, &mut resident);
        let mut measure = |path| {
            let seconds_a_frame = |spent: Duration| spent.as_secs_f64() / (options.messages * batch.frames) as f64;
            let started = Instant::now();
            (0..options.messages).for_each(|_| layer.convolve(path, &resident, &mut output));
            let resident = seconds_a_frame(started.elapsed());
            reference.check_samples(path, 0, &output)?;

            let (messages, mut spent) = (feed.order(batch, options.messages)?, Duration::ZERO);
            for message in messages.clone() {
                output.fill(f16::NAN);
                let started = Instant::now();
                layer.convolve(path, bytemuck::cast_slice(&rx.borrow(TIMEOUT)?), &mut output);
                spent += started.elapsed();
                reference.check_samples(path, message, &output)?;
            }
            reference.check_last_frame(path, messages.end - 1, &output)?;
            Outcome::Ok(Times { resident, ring: seconds_a_frame(spent) })
        };
        report::print_rows(batch, "sgemm", &measure(Path::Implicit)?, &measure(Path::Explicit)?);
    }
    feed.finish()?;
    report::print_verdict();
    Ok(())
}

/// The CPU multiplies in f32, so both paths copy a frame out as they widen it.
struct Layer {
    shape: Shape,
    weights: Vec<f32>,
    /// One frame inside a border of zeros.
    padded: Vec<f32>,
    columns: Vec<f32>,
    sums: Vec<f32>,
}

impl Layer {
    fn new(shape: Shape, weights: &[f16]) -> Self {
        let padded = vec![0.0; (shape.side + 2).pow(2) * shape.channels];
        let (columns, sums) =
            (vec![0.0; TAPS * shape.values()], vec![0.0; (shape.side + 2) * shape.side * shape.channels]);
        Self { shape, weights: weights.to_f32_vec(), padded, columns, sums }
    }

    fn convolve(&mut self, path: Path, input: &[f16], output: &mut [f16]) {
        for (frame, output) in input.chunks(self.shape.values()).zip(output.chunks_mut(self.shape.values())) {
            self.widen(frame);
            self.sums.fill(0.0);
            match path {
                Path::Implicit => self.implicit(output),
                Path::Explicit => self.explicit(output),
            }
        }
    }

    /// Three taps side by side are adjacent in memory, so each row of taps is a product with overlapping rows.
    fn implicit(&mut self, output: &mut [f16]) {
        let Shape { side, channels } = self.shape;
        let (pitch, rows) = ((side + 2) * channels, (side + 2) * side - 2);
        for down in 0..3 {
            let (pixels, weights) = (&self.padded[down * pitch..], &self.weights[down * 3 * channels..]);
            multiply_add(self.shape, pixels, channels, weights, 3 * channels, &mut self.sums[..rows * channels]);
        }
        for (row, sums) in output.chunks_mut(side * channels).zip(self.sums.chunks(pitch)) {
            row.convert_from_f32_slice(&sums[..row.len()]);
        }
    }

    fn explicit(&mut self, output: &mut [f16]) {
        let (Shape { side, channels }, depth) = (self.shape, self.shape.depth());
        for (at, taps) in self.columns.chunks_mut(3 * channels).enumerate() {
            let (y, x) = (at / 3 / side + at % 3, at / 3 % side);
            taps.copy_from_slice(&self.padded[(y * (side + 2) + x) * channels..][..taps.len()]);
        }
        let sums = &mut self.sums[..output.len()];
        multiply_add(self.shape, &self.columns, depth, &self.weights, depth, sums);
        output.convert_from_f32_slice(sums);
    }

    fn widen(&mut self, frame: &[f16]) {
        let Shape { side, channels } = self.shape;
        for (row, padded) in frame.chunks(side * channels).zip(self.padded.chunks_mut((side + 2) * channels).skip(1)) {
            row.convert_to_f32_slice(&mut padded[channels..][..row.len()]);
        }
    }
}

/// Adds to each pixel of `sums` the products of `terms` of its values with as many of each channel's weights.
fn multiply_add(shape: Shape, pixels: &[f32], pixel_stride: usize, weights: &[f32], terms: usize, sums: &mut [f32]) {
    let (rows, columns, depth) = (sums.len() / shape.channels, shape.channels, shape.depth());
    assert!((rows - 1) * pixel_stride + terms <= pixels.len() && (columns - 1) * depth + terms <= weights.len());
    let (a, b, c) = (pixels.as_ptr(), weights.as_ptr(), sums.as_mut_ptr());
    let [a_stride, b_stride, c_stride] = [pixel_stride, depth, columns].map(|stride| stride as isize);
    // SAFETY: the assertion covers both operands, and `rows` was taken from the length of `sums`.
    unsafe { matrixmultiply::sgemm(rows, terms, columns, 1.0, a, a_stride, 1, b, 1, b_stride, 1.0, c, c_stride, 1) }
}
