//! The online softmax: attention over some tokens, in a form that merges with attention over others.

use bytemuck::{Pod, Zeroable};

use crate::format::{BLOCK_DIM, Format, HEAD_DIM, TBQ_SIGNS};
use crate::tables::{hadamard, polar_residual};

/// Sums weighted by `exp(logit - max)`. `kernels.cu` has the same struct.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Partial {
    /// Of the rows before their Hadamard transform. It is linear, so `finish` applies it once.
    pub values: [f32; HEAD_DIM],
    /// Of polar rows' norms, signed by their residual bits.
    pub residual: f32,
    /// Of the weights alone.
    pub total: f32,
    pub max: f32,
}

impl Partial {
    /// The maximum is finite because merging two of these subtracts it from itself.
    pub const EMPTY: Self = Self { values: [0.0; HEAD_DIM], residual: 0.0, total: 0.0, max: f32::MIN };

    pub fn merge(self, other: &Self) -> Self {
        let max = self.max.max(other.max);
        let (ours, theirs) = ((self.max - max).exp(), (other.max - max).exp());
        Self {
            values: std::array::from_fn(|index| ours * self.values[index] + theirs * other.values[index]),
            residual: ours * self.residual + theirs * other.residual,
            total: ours * self.total + theirs * other.total,
            max,
        }
    }

    pub fn finish(&self, format: Format) -> [f32; HEAD_DIM] {
        let mut output = self.values;
        match format {
            Format::Tbq => {
                for block in output.chunks_mut(BLOCK_DIM) {
                    hadamard(block);
                    for (value, sign) in block.iter_mut().zip(TBQ_SIGNS) {
                        *value *= f32::from(sign) / (BLOCK_DIM as f32).sqrt();
                    }
                }
            }
            Format::Polar | Format::PolarResidual => {
                for (value, residual) in output.iter_mut().zip(polar_residual(format)) {
                    *value = (*value + self.residual * residual) / HEAD_DIM as f32;
                }
                hadamard(&mut output);
            }
            _ => {}
        }
        output.map(|value| value / self.total)
    }
}
