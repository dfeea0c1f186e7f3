//! Checks that turn C's arguments into Rust's. Each error names the parameter.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::time::Duration;
use std::{ptr, slice};

use warpring::DType;
use warpring::bindings::Span;

use crate::status::{Result, invalid};

/// A larger `size` is far more likely to be uninitialised than to come from a later header.
const MOST_STRUCT_BYTES: usize = 4096;

#[inline]
pub(crate) fn required<T>(argument: Option<T>, what: &str) -> Result<T> {
    argument.ok_or_else(|| invalid(format!("`{what}` is NULL")))
}

/// Where a new handle goes. It holds NULL until then.
pub(crate) fn cleared<'a, T>(out: Option<&'a mut MaybeUninit<*mut T>>, what: &str) -> Result<&'a mut *mut T> {
    Ok(required(out, what)?.write(ptr::null_mut()))
}

pub(crate) fn handle<T>(value: impl Into<T>) -> *mut T {
    Box::into_raw(Box::new(value.into()))
}

#[inline]
pub(crate) fn seconds(timeout: f64) -> Result<Duration> {
    if timeout >= 0.0 {
        Ok(Duration::try_from_secs_f64(timeout).unwrap_or(Duration::MAX))
    } else {
        Err(invalid(format!("`timeout` is {timeout}; it must be zero or more seconds")))
    }
}

pub(crate) fn check_flags(flags: u32, known: u32, what: &str) -> Result {
    match flags & !known {
        0 => Ok(()),
        unknown => Err(invalid(format!("`{what}` has the unknown flags {unknown:#x}"))),
    }
}

/// # Safety
/// `text` is null, or a C string that lasts for `'a`.
pub(crate) unsafe fn text<'a>(text: *const c_char, what: &str) -> Result<&'a str> {
    // SAFETY: it is not null, so it is a C string.
    let text = required((!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }), what)?;
    text.to_str().map_err(|_| invalid(format!("`{what}` is not UTF-8")))
}

/// Refuses what cannot be a buffer. An empty one gets an address that a slice may have.
#[inline]
pub(crate) fn span(start: *const c_void, length: usize, what: &str) -> Result<*mut u8> {
    if length == 0 {
        return Ok(ptr::dangling_mut());
    }
    if isize::try_from(length).is_err() {
        return Err(invalid(format!("`{what}` cannot be {length} bytes long")));
    }
    required((!start.is_null()).then_some(start.cast_mut().cast()), what)
}

/// # Safety
/// `start` is null, or `length` bytes there are readable for `'a`.
#[inline]
pub(crate) unsafe fn bytes<'a>(start: *const c_void, length: usize, what: &str) -> Result<&'a [u8]> {
    // SAFETY: `span` refuses null and lengths that no slice can have.
    Ok(unsafe { slice::from_raw_parts(span(start, length, what)?, length) })
}

/// # Safety
/// `start` is null, or `length` bytes there are ours to write for `'a`.
#[inline]
pub(crate) unsafe fn bytes_mut<'a>(start: *mut c_void, length: usize, what: &str) -> Result<&'a mut [u8]> {
    // SAFETY: `span` refuses null and lengths that no slice can have.
    Ok(unsafe { slice::from_raw_parts_mut(span(start, length, what)?, length) })
}

/// A struct that starts with its size as a `u32`, and that later releases may lengthen.
///
/// # Safety
/// It has no padding, and any bytes are a valid value.
pub(crate) unsafe trait Growing: Default {
    /// Its size in the release that introduced it.
    const FIRST_SIZE: usize;
}

/// # Safety
/// `at` points to a `size` field.
unsafe fn stated_size<T: Growing>(at: *const T, what: &str) -> Result<usize> {
    // SAFETY: the caller says so.
    let size = unsafe { at.cast::<u32>().read() } as usize;
    if (T::FIRST_SIZE..=MOST_STRUCT_BYTES).contains(&size) {
        Ok(size)
    } else {
        Err(invalid(format!("`{what}->size` is {size}; set it to the size of the struct")))
    }
}

/// Fields that the caller's header lacks are zero, as is every field if `from` is null.
///
/// # Safety
/// `from` is null, or as long as its `size` says.
pub(crate) unsafe fn read_growing<T: Growing>(from: *const T, what: &str) -> Result<T> {
    let mut value = T::default();
    if from.is_null() {
        return Ok(value);
    }
    // SAFETY: it is not null.
    let size = unsafe { stated_size(from, what) }?;
    // SAFETY: the caller vouches for that size.
    let (known, later) = unsafe { bytes(from.cast(), size, what) }?.split_at(size.min(size_of::<T>()));
    if later.iter().any(|&byte| byte != 0) {
        return Err(invalid(format!("`{what}` sets a field that this release of the library does not have")));
    }
    // SAFETY: `known` is no longer than `value`, which any bytes fit.
    unsafe { ptr::copy_nonoverlapping(known.as_ptr(), (&raw mut value).cast(), known.len()) };
    Ok(value)
}

/// Keeps the caller's `size`, and zeroes the fields that this release lacks.
///
/// # Safety
/// `to` is null, or as long as its `size` says.
pub(crate) unsafe fn write_growing<T: Growing>(to: *mut T, value: &T, what: &str) -> Result {
    required((!to.is_null()).then_some(()), what)?;
    // SAFETY: it is not null.
    let size = unsafe { stated_size(to, what) }?;
    // SAFETY: the caller vouches for that size.
    let (known, later) = unsafe { bytes_mut(to.cast(), size, what) }?.split_at_mut(size.min(size_of::<T>()));
    // SAFETY: `known` is no longer than `value`, which has no padding.
    let value = unsafe { bytes(ptr::from_ref(value).cast(), known.len(), what) }?;
    known[size_of::<u32>()..].copy_from_slice(&value[size_of::<u32>()..]);
    later.fill(0);
    Ok(())
}

pub(crate) fn elements(start: *const c_void, count: usize, dtype: DType, what: &str) -> Result<Span> {
    let len = count.saturating_mul(dtype.size());
    Ok(Span { address: span(start, len, what)? as u64, len })
}
