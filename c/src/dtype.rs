//! Element types.

use warpring::DType;

use crate::status::{Result, invalid};

/// The element type of a message. `warpring::DType` in warpring.cuh has the same codes.
pub type warpring_dtype = u32;

/// Plain bytes.
pub const WARPRING_UNTYPED: warpring_dtype = 0;
pub const WARPRING_F64: warpring_dtype = 1;
pub const WARPRING_F32: warpring_dtype = 2;
pub const WARPRING_F16: warpring_dtype = 3;
pub const WARPRING_BF16: warpring_dtype = 4;
pub const WARPRING_F8E4M3: warpring_dtype = 5;
pub const WARPRING_F8E5M2: warpring_dtype = 6;
pub const WARPRING_I8: warpring_dtype = 7;
pub const WARPRING_I16: warpring_dtype = 8;
pub const WARPRING_I32: warpring_dtype = 9;
pub const WARPRING_I64: warpring_dtype = 10;
pub const WARPRING_U8: warpring_dtype = 11;
pub const WARPRING_U16: warpring_dtype = 12;
pub const WARPRING_U32: warpring_dtype = 13;
pub const WARPRING_U64: warpring_dtype = 14;
pub const WARPRING_BOOL: warpring_dtype = 15;
/// Complex: two `F32`.
pub const WARPRING_C64: warpring_dtype = 16;
/// Complex: two `F64`.
pub const WARPRING_C128: warpring_dtype = 17;

pub(crate) fn dtype_from(code: warpring_dtype) -> Result<Option<DType>> {
    Ok(Some(match code {
        WARPRING_UNTYPED => return Ok(None),
        WARPRING_F64 => DType::F64,
        WARPRING_F32 => DType::F32,
        WARPRING_F16 => DType::F16,
        WARPRING_BF16 => DType::BF16,
        WARPRING_F8E4M3 => DType::F8E4M3,
        WARPRING_F8E5M2 => DType::F8E5M2,
        WARPRING_I8 => DType::I8,
        WARPRING_I16 => DType::I16,
        WARPRING_I32 => DType::I32,
        WARPRING_I64 => DType::I64,
        WARPRING_U8 => DType::U8,
        WARPRING_U16 => DType::U16,
        WARPRING_U32 => DType::U32,
        WARPRING_U64 => DType::U64,
        WARPRING_BOOL => DType::Bool,
        WARPRING_C64 => DType::C64,
        WARPRING_C128 => DType::C128,
        _ => return Err(invalid(format!("{code} is not a dtype"))),
    }))
}

pub(crate) fn dtype_code(dtype: Option<DType>) -> warpring_dtype {
    dtype.map_or(WARPRING_UNTYPED, |dtype| dtype as warpring_dtype)
}
