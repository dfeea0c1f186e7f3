//! A box's copy on the CPU. `Cast` in cuda/kernels/stream/boxes.cuh gives the same bits.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::DType;
use crate::cuda::{Axis, BoxCopy, Element};
use crate::fp8::{E4M3, E5M2};

/// The floats that are cast at once. They stay in the first cache.
const BATCH: usize = 1024;

/// # Safety
/// Both sides of the box must be valid host memory.
pub(super) unsafe fn copy(copy: &BoxCopy) {
    let (Axis { len, .. }, mut batch) = (copy.axes[0], [0.0; BATCH]);
    walk(copy.to as *mut u8, copy.from as *const u8, &copy.axes[1..], &mut |to, from| match copy.element {
        // SAFETY: the caller's promise.
        Element::Byte => unsafe { to.copy_from(from, len) },
        Element::Cast { to: to_type, from: from_type } => {
            for at in (0..len).step_by(BATCH) {
                let values = &mut batch[..BATCH.min(len - at)];
                // SAFETY: the caller's promise.
                unsafe {
                    widen(from_type, from.add(at * from_type.size()), values);
                    narrow(to_type, values, to.add(at * to_type.size()));
                }
            }
        }
    });
}

fn walk(to: *mut u8, from: *const u8, axes: &[Axis], run: &mut impl FnMut(*mut u8, *const u8)) {
    let Some((outer, inner)) = axes.split_last() else { return run(to, from) };
    for at in 0..outer.len as isize {
        walk(to.wrapping_offset(at * outer.to), from.wrapping_offset(at * outer.from), inner, run);
    }
}

unsafe fn widen(dtype: DType, from: *const u8, values: &mut [f32]) {
    unsafe fn each<T>(from: *const u8, values: &mut [f32], widen: impl Fn(T) -> f32) {
        // SAFETY: there is an item for each value.
        (0..).zip(values).for_each(|(at, value)| *value = widen(unsafe { from.cast::<T>().add(at).read_unaligned() }));
    }
    // SAFETY: as above.
    unsafe {
        match dtype {
            DType::F64 => each(from, values, |item: f64| item as f32),
            DType::F32 => each(from, values, |item: f32| item),
            DType::F16 if from.cast::<f16>().is_aligned() => {
                std::slice::from_raw_parts(from.cast::<f16>(), values.len()).convert_to_f32_slice(values);
            }
            DType::F16 => each(from, values, f16::to_f32),
            DType::BF16 => each(from, values, bf16::to_f32),
            DType::F8E4M3 => each(from, values, E4M3::to_f32),
            _ => each(from, values, E5M2::to_f32),
        }
    }
}

unsafe fn narrow(dtype: DType, values: &[f32], to: *mut u8) {
    unsafe fn each<T>(values: &[f32], to: *mut u8, narrow: impl Fn(f32) -> T) {
        // SAFETY: there is an item for each value.
        (0..).zip(values).for_each(|(at, &value)| unsafe { to.cast::<T>().add(at).write_unaligned(narrow(value)) });
    }
    // SAFETY: as above.
    unsafe {
        match dtype {
            DType::F64 => each(values, to, f64::from),
            DType::F32 => each(values, to, |value| value),
            DType::F16 if to.cast::<f16>().is_aligned() => {
                std::slice::from_raw_parts_mut(to.cast::<f16>(), values.len()).convert_from_f32_slice(values);
            }
            DType::F16 => each(values, to, f16::from_f32),
            DType::BF16 => each(values, to, bf16::from_f32),
            DType::F8E4M3 => each(values, to, E4M3::from_f32),
            _ => each(values, to, E5M2::from_f32),
        }
    }
}
