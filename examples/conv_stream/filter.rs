//! The convolution's weights.

use half::f16;

use crate::shape::Shape;

/// Laid out as `[output channel][tap][input channel]`, and scaled so that outputs are about 1 in size.
pub fn weights(shape: Shape) -> Vec<f16> {
    let (mut random, scale) = (fastrand::Rng::with_seed(1), 4.0 / (shape.depth() as f32).sqrt());
    (0..shape.channels * shape.depth()).map(|_| f16::from_f32((random.f32() - 0.5) * scale)).collect()
}
