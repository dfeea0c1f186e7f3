//! The two floats of one byte. `ByteFloat` in cuda/kernels/common/floats.cuh has the same steps.
//!
//! A result that is out of range becomes an infinity, or a NaN in the type that has none. The largest finite number
//! would pass for a right answer.

/// `BEYOND` is the first code that is no finite number.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct ByteFloat<const FRACTION: u32, const BIAS: u32, const BEYOND: u32>(pub u8);

pub(crate) type E4M3 = ByteFloat<3, 7, 0x7f>;
pub(crate) type E5M2 = ByteFloat<2, 15, 0x7c>;

const fn two_to(power: i32) -> f32 {
    f32::from_bits(((127 + power) as u32) << 23)
}

impl<const FRACTION: u32, const BIAS: u32, const BEYOND: u32> ByteFloat<FRACTION, BIAS, BEYOND> {
    const CUT: u32 = 23 - FRACTION;
    /// From this type's exponent to that of an f32.
    const REBIAS: u32 = (127 - BIAS) << FRACTION;
    const LEAST: f32 = two_to(1 - (BIAS + FRACTION) as i32);

    pub fn to_f32(self) -> f32 {
        let size = match u32::from(self.0 & 0x7f) {
            0x7c if BEYOND == 0x7c => f32::INFINITY,
            code if code >= BEYOND => f32::NAN,
            code if code >> FRACTION == 0 => code as f32 * Self::LEAST,
            code => f32::from_bits((code + Self::REBIAS) << Self::CUT),
        };
        if self.0 >> 7 == 0 { size } else { -size }
    }

    /// To nearest even.
    pub fn from_f32(wide: f32) -> Self {
        let (size, bits) = (wide.abs(), wide.abs().to_bits());
        let code = match size {
            _ if size.is_nan() => return Self(0x7f),
            _ if size < two_to(1 - BIAS as i32) => (size / Self::LEAST).round_ties_even() as u32,
            _ => ((bits + (1 << (Self::CUT - 1)) - 1 + (bits >> Self::CUT & 1)) >> Self::CUT) - Self::REBIAS,
        };
        Self(code.min(BEYOND) as u8 | u8::from(wide.is_sign_negative()) << 7)
    }
}
