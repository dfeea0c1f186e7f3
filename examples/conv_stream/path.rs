//! The two ways to convolve.

use std::fmt;

#[derive(Clone, Copy)]
pub enum Path {
    /// Straight from the slot.
    Implicit,
    /// Copy out, im2col, then GEMM.
    Explicit,
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Implicit => "implicit",
            Self::Explicit => "explicit",
        })
    }
}
