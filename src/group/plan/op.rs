//! How values combine, and which types can.

use bytemuck::Pod;

use crate::{DType, Error, RawBuffer, Result};

/// How a reduction combines the ranks' values: in rank order, so every rank gets the same bits each time.
///
/// `f16` and `bf16` accumulate in `f32`. Integers accumulate in 64 bits and wrap.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names are the usual ones")]
pub enum Op {
    Sum,
    /// Each rank multiplies its values by its own factor and rounds them to their type. Floats only.
    PreMulSum(f64),
    /// For integers it rounds towards zero.
    Average,
    Product,
    /// A NaN wins, here and in `Max`.
    Min,
    Max,
    And,
    Or,
    Xor,
    /// As `PreMulSum`, for a group on a GPU. The factor is one float in GPU memory, of any of the four types, which is
    /// read when the call runs.
    PreMulSumBy(RawBuffer),
}

impl Op {
    pub(crate) const NAMES: [&str; 9] =
        ["sum", "pre-multiplied sum", "average", "product", "min", "max", "and", "or", "xor"];

    /// Its place in `NAMES`, and in `Op` of cuda/kernels/collective/numbers.cuh.
    pub(crate) fn code(self) -> u8 {
        match self {
            Self::Sum => 0,
            Self::PreMulSum(_) | Self::PreMulSumBy(_) => 1,
            Self::Average => 2,
            Self::Product => 3,
            Self::Min => 4,
            Self::Max => 5,
            Self::And => 6,
            Self::Or => 7,
            Self::Xor => 8,
        }
    }
}

/// An operation on real numbers that both the CPU and the kernels have.
#[derive(Clone, Copy)]
pub(crate) struct Reduction {
    pub dtype: DType,
    pub op: Op,
}

impl Reduction {
    pub fn new(dtype: DType, op: Op) -> Result<Self> {
        use {DType::*, Op::*};
        let (dtype, op) = match (dtype, op) {
            (_, PreMulSumBy(factor)) => return Self::scaled_by(dtype, factor),
            (F64 | F32 | F16 | BF16, Sum | PreMulSum(_) | Average | Product | Min | Max) => (dtype, op),
            (F8E4M3 | F8E5M2, Sum | Average | Product | Min | Max) => (dtype, op),
            (C64, Sum | PreMulSum(_) | Average) => (F32, op),
            (C128, Sum | PreMulSum(_) | Average) => (F64, op),
            (Bool, Sum | Max | Or) => (U8, Or),
            (Bool, Product | Min | And) => (U8, And),
            (Bool, Xor) => (U8, Xor),
            (I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64, _) if !matches!(op, PreMulSum(_)) => (dtype, op),
            _ => return Err(Error::invalid(format!("{dtype} has no `{}`", Op::NAMES[usize::from(op.code())]))),
        };
        Ok(Self { dtype, op })
    }

    fn scaled_by(dtype: DType, factor: RawBuffer) -> Result<Self> {
        let is_one_float = |float: DType| {
            matches!(float, DType::F64 | DType::F32 | DType::F16 | DType::BF16)
                && factor.len == float.size()
                && factor.address.is_multiple_of(factor.len as u64)
        };
        if factor.address == 0 || !factor.dtype.is_some_and(is_one_float) {
            return Err(Error::invalid("a factor in GPU memory must be one aligned f64, f32, f16 or bf16"));
        }
        Ok(Self { op: Op::PreMulSumBy(factor), ..Self::new(dtype, Op::PreMulSum(1.0))? })
    }

    #[inline]
    pub fn is_scaled(&self) -> bool {
        matches!(self.op, Op::PreMulSum(_) | Op::PreMulSumBy(_))
    }

    /// `FloatSum` in the kernels. Of a power of two of ranks, a mean by a product has the same bits as by a division.
    #[inline]
    pub fn is_float_sum(&self, ranks: usize) -> bool {
        ranks > 1
            && matches!(self.dtype, DType::F64 | DType::F32 | DType::F16 | DType::BF16)
            && (self.op == Op::Sum || self.is_scaled() || self.op == Op::Average && ranks.is_power_of_two())
    }

    /// If the CPU knows it.
    pub fn factor(&self) -> Option<f64> {
        if let Op::PreMulSum(factor) = self.op { Some(factor) } else { None }
    }
}

mod sealed {
    pub trait Typed {
        const DTYPE: crate::DType;
    }
}

/// What a [`Group`](crate::Group) moves: a float, `half::f16`, `half::bf16`, or an integer.
pub trait Number: sealed::Typed + Pod {}

macro_rules! numbers {
    ($($type:ty => $dtype:ident),*) => {$(
        impl Number for $type {}
        impl sealed::Typed for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

numbers!(
    u8 => U8, u16 => U16, u32 => U32, u64 => U64, i8 => I8, i16 => I16, i32 => I32, i64 => I64,
    half::f16 => F16, half::bf16 => BF16, f32 => F32, f64 => F64
);
