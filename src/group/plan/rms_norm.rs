//! An all-reduce fused with a residual add and RMSNorm: its checks and its exchanges.

use super::{Call, Collective, Exchange, Kind, STRIP, Span};
use crate::{DType, Error, Result, limits};

/// Adds the sum of every rank's `input` to `residual`, and writes the RMSNorm of each row of that to `output`.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct RmsNorm {
    pub dtype: DType,
    /// It may be exactly `input`. Nothing else overlaps.
    pub output: Span,
    pub input: Span,
    pub residual: Span,
    /// As long as a row.
    pub weight: Span,
    pub eps: f32,
}

impl RmsNorm {
    pub(crate) const NAME: &str = "all_reduce_rms_norm";

    pub(crate) fn invalid(reason: impl std::fmt::Display) -> Error {
        Error::invalid(format!("{}: {reason}", Self::NAME))
    }

    /// Elements in a row.
    pub(crate) fn width(&self) -> usize {
        self.weight.len / self.dtype.size()
    }

    /// Only once `exchanges` has passed, here and below.
    pub(crate) fn rows(&self) -> usize {
        self.input.len / self.weight.len
    }

    /// In a row, on a GPU.
    pub(crate) fn strips(&self) -> usize {
        self.weight.len.div_ceil(STRIP)
    }

    pub(crate) fn padded_bytes(&self) -> usize {
        self.rows() * self.strips() * STRIP
    }

    /// Checks every argument, and gives the exchanges that sum the inputs into `output`, under this call's own name.
    pub(crate) fn exchanges(
        &self,
        rank: usize,
        size: usize,
        two_shot_from: usize,
    ) -> Result<(Exchange, Option<Exchange>)> {
        self.check()?;
        let (inputs, outputs) = (&[self.input], &[self.output]);
        let sum = Collective { kind: Kind::AllReduce, dtype: self.dtype, inputs, outputs, ..Collective::BARRIER };
        let (first, second) = sum.exchanges(rank, size, two_shot_from)?;
        let calls = [Call::rms_norm(self.dtype, self.rows(), self.width()); _];
        let renamed = |exchange| Exchange { calls, expected: calls, ..exchange };
        Ok((renamed(first), second.map(renamed)))
    }

    fn check(&self) -> Result<()> {
        let Self { dtype, output, input, residual, weight, eps } = *self;
        if !matches!(dtype, DType::BF16 | DType::F16 | DType::F32) {
            return Err(Self::invalid(format_args!("the dtype must be bf16, f16 or f32, not {dtype}")));
        }
        if !(eps.is_finite() && eps >= 0.0) {
            return Err(Self::invalid(format_args!("eps must be finite and at least 0, not {eps}")));
        }
        let (item, spans) =
            (dtype.size(), [("input", input), ("output", output), ("residual", residual), ("weight", weight)]);
        for (what, Span { address, len }) in spans.into_iter().filter(|(_, span)| span.len > 0) {
            limits::MESSAGE_BYTES.check(len as u64)?;
            if !len.is_multiple_of(item) {
                return Err(Self::invalid(format_args!("the {what}'s {len} bytes are not a whole number of {dtype}")));
            }
            if !address.is_multiple_of(item as u64) {
                return Err(Self::invalid(format_args!("the {what} of {dtype} must be aligned to {item} bytes")));
            }
        }
        let (count, width) = (input.len / item, self.width());
        if width == 0 {
            return Err(Self::invalid("the weight is empty, and a row needs at least one element"));
        }
        if let Some((what, other)) = spans[1..3].iter().find(|(_, span)| span.len != input.len) {
            let found = other.len / item;
            return Err(Self::invalid(format_args!("the input has {count} elements and the {what} {found}")));
        }
        if !count.is_multiple_of(width) {
            return Err(Self::invalid(format_args!(
                "the input's {count} elements are not whole rows of the weight's {width}"
            )));
        }
        let distinct = &spans[usize::from(input == output)..];
        for (at, (what, span)) in distinct.iter().enumerate() {
            if let Some((other, _)) = distinct[at + 1..].iter().find(|(_, other)| span.overlaps(*other)) {
                return Err(Self::invalid(format_args!(
                    "the {what} and the {other} overlap; only the output may be exactly the input"
                )));
            }
        }
        Ok(())
    }
}
