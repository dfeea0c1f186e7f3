//! What a message says about itself.

use warpring::Header;

use crate::arguments::check_flags;
use crate::dtype::{dtype_code, dtype_from, warpring_dtype};
use crate::status::{Result, invalid, past_limit};

pub const WARPRING_MAX_DIMS: usize = 16;
/// In a header's `flags`: `tag` is set.
pub const WARPRING_HAS_TAG: u32 = 1;
/// In a header's `flags`: `dims` and `shape` are set. It needs a dtype.
pub const WARPRING_HAS_SHAPE: u32 = 2;

/// What a message says about itself. All zeros, or a NULL pointer to one, means plain bytes.
///
/// A receiver passes one to say what it expects. Dtypes and shapes must be equal if both sides give
/// one, and a tag that the receiver gives must be on the message.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct warpring_header {
    /// In bytes. The library writes it and never reads it, since each call takes a length.
    pub length: usize,
    pub tag: u64,
    pub dtype: warpring_dtype,
    pub flags: u32,
    pub dims: usize,
    /// Dense and row-major.
    pub shape: [usize; WARPRING_MAX_DIMS],
}

/// The header of `length` bytes that `given` describes.
#[inline]
pub(crate) fn header_from(given: Option<&warpring_header>, length: usize) -> Result<Header> {
    let Some(given) = given else { return Ok(Header::bytes(length)) };
    check_flags(given.flags, WARPRING_HAS_TAG | WARPRING_HAS_SHAPE, "header")?;
    let has_shape = given.flags & WARPRING_HAS_SHAPE != 0;
    let header = match dtype_from(given.dtype)? {
        Some(dtype) if has_shape => {
            let too_many = || past_limit("the number of dimensions", given.dims, WARPRING_MAX_DIMS);
            Header::tensor(dtype, given.shape.get(..given.dims).ok_or_else(too_many)?)?
        }
        Some(dtype) => Header::elements(dtype, length / dtype.size())?,
        None if has_shape => return Err(invalid("a header with a shape needs a dtype")),
        None => Header::bytes(length),
    };
    if header.len() != length {
        return Err(invalid(format!("the header describes {header}, but `length` is {length}")));
    }
    Ok(if given.flags & WARPRING_HAS_TAG != 0 { header.with_tag(given.tag) } else { header })
}

impl From<&Header> for warpring_header {
    fn from(header: &Header) -> Self {
        let (given, mut shape) = (header.shape().unwrap_or_default(), [0; WARPRING_MAX_DIMS]);
        shape[..given.len()].copy_from_slice(given);
        Self {
            length: header.len(),
            tag: header.tag().unwrap_or(0),
            dtype: dtype_code(header.dtype()),
            flags: header.tag().map_or(0, |_| WARPRING_HAS_TAG) | header.shape().map_or(0, |_| WARPRING_HAS_SHAPE),
            dims: given.len(),
            shape,
        }
    }
}
