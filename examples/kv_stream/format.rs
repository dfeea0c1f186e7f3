//! The row formats: their sizes and their constants. `docs/examples/kv_stream.md` has the layouts.

/// Values in a row.
pub const HEAD_DIM: usize = 128;
/// Signs in a qjl row, and values in the query's sketch.
pub const SKETCH_DIM: usize = 256;
/// Values in one block of a four-block row.
pub const BLOCK_DIM: usize = 32;
pub const CODEBOOK_LEN: usize = 512;

pub const TURBO3_LEVELS: [f64; 8] =
    [-0.190685, -0.117832, -0.065717, -0.021460, 0.021460, 0.065717, 0.117832, 0.190685];
pub const TURBO4_LEVELS: [f64; 16] = [
    -2.7321365, -2.0685055, -1.6175243, -1.2557391, -0.9419147, -0.6564307, -0.3878412, -0.1283243, 0.1283243,
    0.3878412, 0.6564307, 0.9419147, 1.2557391, 1.6175243, 2.0685055, 2.7321365,
];
#[rustfmt::skip]
pub const POLAR_LEVELS: [f64; 16] = [
    -2.754354807, -2.093562707, -1.643041510, -1.279739752, -0.962640978, -0.672392117, -0.397897103, -0.131757782,
    0.131757782, 0.397897103, 0.672392117, 0.962640978, 1.279739752, 1.643041510, 2.093562707, 2.754354807,
];
pub const TBQ_LEVELS: [f64; 8] =
    [-2.1519457, -1.3439093, -0.7560053, -0.2450942, 0.2450942, 0.7560053, 1.3439093, 2.1519457];
pub const TBQ_SIGNS: [i8; BLOCK_DIM] =
    [1, -1, 1, 1, -1, 1, -1, -1, 1, 1, -1, 1, -1, -1, 1, -1, -1, 1, 1, -1, 1, -1, -1, 1, 1, -1, 1, -1, -1, 1, -1, 1];

/// The direction of every polar row's residual: the low bits of xorshift32 from seed 42.
pub const RESIDUAL_SIGNS: [i8; HEAD_DIM] = {
    let (mut signs, mut state, mut index) = ([0; HEAD_DIM], 42u32, 0);
    while index < HEAD_DIM {
        state ^= state << 13;
        state ^= state >> 17;
        state ^= state << 5;
        signs[index] = if state % 2 == 1 { 1 } else { -1 };
        index += 1;
    }
    signs
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Turbo3,
    Turbo4,
    Turbo3Tcq,
    Qjl,
    Polar,
    PolarResidual,
    /// For values only.
    Tbq,
    Fp16,
}

use Format::*;

impl Format {
    /// In the order of their discriminants.
    pub const ALL: [Self; 8] = [Turbo3, Turbo4, Turbo3Tcq, Qjl, Polar, PolarResidual, Tbq, Fp16];
    pub const QUANTISED_KEYS: [Self; 6] = [Turbo3, Turbo4, Turbo3Tcq, Qjl, Polar, PolarResidual];
    pub const QUANTISED_VALUES: [Self; 3] = [Tbq, Polar, PolarResidual];

    /// As fixtures and kernels call it. The two polar formats share their layout, and so their kernels.
    pub fn layout_name(self) -> &'static str {
        match self {
            Turbo3 => "turbo3",
            Turbo4 => "turbo4",
            Turbo3Tcq => "turbo3_tcq",
            Qjl => "qjl",
            Polar | PolarResidual => "polar",
            Tbq => "tbq",
            Fp16 => "fp16",
        }
    }

    pub fn blocks(self) -> usize {
        if matches!(self, Turbo3 | Turbo4 | Tbq) { HEAD_DIM / BLOCK_DIM } else { 1 }
    }

    pub fn block_bytes(self) -> usize {
        match self {
            Turbo3 | Tbq => 14,
            Turbo4 => 18,
            Turbo3Tcq => 52,
            Qjl => 34,
            Polar | PolarResidual => 82,
            Fp16 => 2 * HEAD_DIM,
        }
    }

    pub fn row_bytes(self) -> usize {
        self.blocks() * self.block_bytes()
    }

    pub fn query_len(self) -> usize {
        if self == Qjl { SKETCH_DIM } else { HEAD_DIM }
    }
}

impl std::fmt::Display for Format {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(if *self == PolarResidual { "polar+residual" } else { self.layout_name() })
    }
}
