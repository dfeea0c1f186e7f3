//! Reductions on the CPU. cuda/kernels/collective/numbers.cuh has the same rules.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::DType;
use crate::fp8::{self, ByteFloat};
use crate::group::plan::{Op, Reduction, Span};

/// Elements at a time. So few keep every rank's loads in flight together; `benches/all_reduce.py` set it.
const BLOCK: usize = 32;
/// How far a refill prefetches. The CPU's own prefetcher stops at each page's end.
#[cfg(target_arch = "x86_64")]
const AHEAD: usize = 4 << 10;

/// Overwrites the source at `to` as the reduction leaves it behind, so that the waits for main memory and for
/// the other core's cache overlap.
#[derive(Clone, Copy, Default)]
pub(super) struct Refill {
    pub from: u64,
    pub to: u64,
}

impl Refill {
    /// # Safety
    /// Both must hold `len` bytes from `at`, and must not overlap.
    #[inline(always)]
    unsafe fn copy(self, at: usize, len: usize) {
        let (from, to) = ((self.from as *const u8).wrapping_add(at), (self.to as *mut u8).wrapping_add(at));
        #[cfg(target_arch = "x86_64")]
        for line in (AHEAD..AHEAD + len).step_by(64) {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            for start in [from, to] {
                // SAFETY: a prefetch may name any address.
                unsafe { _mm_prefetch(start.wrapping_add(line).cast(), _MM_HINT_T0) };
            }
        }
        // SAFETY: the caller's promise.
        unsafe { std::ptr::copy_nonoverlapping(from, to, len) }
    }
}

/// An accumulator.
pub(super) trait Wide: Copy + Default {
    /// Combines `values` into `totals`.
    fn fold(op: Op, totals: &mut [Self], values: &[Self]);
    fn divided(self, ranks: usize) -> Self;
    fn times(self, _factor: f64) -> Self {
        self
    }
}

#[inline]
fn fold_with<T: Copy>(totals: &mut [T], values: &[T], combine: impl Fn(T, T) -> T) {
    totals.iter_mut().zip(values).for_each(|(total, &value)| *total = combine(*total, value));
}

macro_rules! wide_floats {
    ($($type:ty),*) => {$(
        impl Wide for $type {
            #[inline(always)]
            fn fold(op: Op, totals: &mut [Self], values: &[Self]) {
                match op {
                    Op::Product => fold_with(totals, values, |a, b| a * b),
                    Op::Min => fold_with(totals, values, |a, b| if a.is_nan() || a < b { a } else { b }),
                    Op::Max => fold_with(totals, values, |a, b| if a.is_nan() || a > b { a } else { b }),
                    _ => fold_with(totals, values, |a, b| a + b),
                }
            }

            fn divided(self, ranks: usize) -> Self {
                self / ranks as Self
            }

            fn times(self, factor: f64) -> Self {
                self * factor as Self
            }
        }
    )*};
}

macro_rules! wide_integers {
    ($($type:ty),*) => {$(
        impl Wide for $type {
            #[inline(always)]
            fn fold(op: Op, totals: &mut [Self], values: &[Self]) {
                match op {
                    Op::Product => fold_with(totals, values, Self::wrapping_mul),
                    Op::Min => fold_with(totals, values, Ord::min),
                    Op::Max => fold_with(totals, values, Ord::max),
                    Op::And => fold_with(totals, values, |a, b| a & b),
                    Op::Or => fold_with(totals, values, |a, b| a | b),
                    Op::Xor => fold_with(totals, values, |a, b| a ^ b),
                    _ => fold_with(totals, values, Self::wrapping_add),
                }
            }

            fn divided(self, ranks: usize) -> Self {
                self / ranks as Self
            }
        }
    )*};
}

wide_floats!(f32, f64);
wide_integers!(i64, u64);

pub(super) trait Item: Copy {
    type Wide: Wide;

    fn widen(items: &[Self], to: &mut [Self::Wide]);
    fn narrow(totals: &[Self::Wide], to: &mut [Self]);

    /// The items themselves where they are wide already.
    #[inline]
    fn widened<'a>(items: &'a [Self], spare: &'a mut [Self::Wide]) -> &'a [Self::Wide] {
        Self::widen(items, spare);
        spare
    }
}

impl<const FRACTION: u32, const BIAS: u32, const BEYOND: u32> Item for ByteFloat<FRACTION, BIAS, BEYOND> {
    type Wide = f32;

    fn widen(items: &[Self], to: &mut [f32]) {
        to.iter_mut().zip(items).for_each(|(to, item)| *to = item.to_f32());
    }

    fn narrow(totals: &[f32], to: &mut [Self]) {
        to.iter_mut().zip(totals).for_each(|(to, &total)| *to = Self::from_f32(total));
    }
}

macro_rules! items {
    (wide: $($wide:ty),*; half: $($half:ty),*; narrow: $($narrow:ty),*) => {
        $(impl Item for $wide {
            type Wide = Self;

            fn widen(items: &[Self], to: &mut [Self]) {
                to.copy_from_slice(items);
            }

            fn narrow(totals: &[Self], to: &mut [Self]) {
                to.copy_from_slice(totals);
            }

            fn widened<'a>(items: &'a [Self], _: &'a mut [Self]) -> &'a [Self] {
                items
            }
        })*
        $(impl Item for $half {
            type Wide = f32;

            fn widen(items: &[Self], to: &mut [f32]) {
                items.convert_to_f32_slice(to);
            }

            fn narrow(totals: &[f32], to: &mut [Self]) {
                to.convert_from_f32_slice(totals);
            }
        })*
        $(impl Item for $narrow {
            type Wide = i64;

            fn widen(items: &[Self], to: &mut [i64]) {
                to.iter_mut().zip(items).for_each(|(to, &item)| *to = item.into());
            }

            fn narrow(totals: &[i64], to: &mut [Self]) {
                to.iter_mut().zip(totals).for_each(|(to, &total)| *to = total as Self);
            }
        })*
    };
}

items!(wide: f32, f64, i64, u64; half: f16, bf16; narrow: i8, i16, i32, u8, u16, u32);

impl Reduction {
    /// Combines `sources` in order into `output`, after multiplying by `factor` if there is one.
    ///
    /// # Safety
    /// Each source must be readable for the output's length, and the output writable. All are aligned for
    /// the dtype, and the output either is a source or overlaps none. Each refill copies the output's length, and
    /// neither of its sides overlaps the other or the output.
    pub(super) unsafe fn apply(&self, sources: &[u64], factor: Option<f64>, output: Span, refills: &[Refill]) {
        let apply = match self.dtype {
            DType::F64 => apply::<f64>,
            DType::F32 => apply::<f32>,
            DType::F16 => apply::<f16>,
            DType::BF16 => apply::<bf16>,
            DType::F8E4M3 => apply::<fp8::E4M3>,
            DType::F8E5M2 => apply::<fp8::E5M2>,
            DType::I8 => apply::<i8>,
            DType::I16 => apply::<i16>,
            DType::I32 => apply::<i32>,
            DType::I64 => apply::<i64>,
            DType::U16 => apply::<u16>,
            DType::U32 => apply::<u32>,
            DType::U64 => apply::<u64>,
            _ => apply::<u8>,
        };
        // SAFETY: the caller's promise.
        unsafe { apply(self.op, sources, factor, output, refills) }
    }
}

/// # Safety
/// As for `Reduction::apply`.
unsafe fn apply<T: Item>(op: Op, sources: &[u64], factor: Option<f64>, output: Span, refills: &[Refill]) {
    let count = output.len / size_of::<T>();
    let whole = count / BLOCK * BLOCK;
    let starts = (0..whole).step_by(BLOCK);
    // SAFETY: the caller's promise. The plain sum has a loop of its own, with no choice left in it.
    unsafe {
        match (op, factor) {
            (Op::Sum, None) => starts.for_each(|at| block::<T>(Op::Sum, sources, None, output, refills, at, BLOCK)),
            _ => starts.for_each(|at| block::<T>(op, sources, factor, output, refills, at, BLOCK)),
        }
        if whole < count {
            block::<T>(op, sources, factor, output, refills, whole, count - whole);
        }
    }
}

/// # Safety
/// As for `Reduction::apply`, which must cover `len` elements from `at`.
#[inline(always)]
unsafe fn block<T: Item>(
    op: Op,
    sources: &[u64],
    factor: Option<f64>,
    output: Span,
    refills: &[Refill],
    at: usize,
    len: usize,
) {
    let (mut totals, mut spare) = ([T::Wide::default(); BLOCK], [T::Wide::default(); BLOCK]);
    let totals = &mut totals[..len];
    // SAFETY: the caller's promise. No such slice is left when anything is written.
    let items = |&address: &u64| unsafe { from_raw_parts((address as *const T).add(at), len) };
    T::widen(items(&sources[0]), totals);
    for source in &sources[1..] {
        T::Wide::fold(op, totals, T::widened(items(source), &mut spare[..len]));
    }
    if let Some(factor) = factor {
        totals.iter_mut().for_each(|total| *total = total.times(factor));
    } else if op == Op::Average {
        totals.iter_mut().for_each(|total| *total = total.divided(sources.len()));
    }
    // SAFETY: the caller's promise.
    T::narrow(totals, unsafe { from_raw_parts_mut((output.address as *mut T).add(at), len) });
    for refill in refills {
        // SAFETY: the caller's promise.
        unsafe { refill.copy(at * size_of::<T>(), len * size_of::<T>()) };
    }
}
