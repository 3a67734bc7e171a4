//! Converts one float32 to and from bfloat16 and the floats of eight bits or fewer, with the values
//! of ml_dtypes. The functions have no branches, so loops over them are vectorized.

use crate::{
    DType,
    tensor::dtype::{SmallFloatFormat, SpecialValues},
};

// Bit patterns of float32. They are signed because AVX2 has only signed comparisons.
const MANTISSA_BITS: u32 = 23;
const BIAS: i32 = 127;
const INFINITY: i32 = 0x7F80_0000;
const QUIET_BIT: i32 = 0x0040_0000;
const NAN: i32 = INFINITY | QUIET_BIT;

/// The constants that encode and decode a signed float of eight bits or fewer.
///
/// A *code* is a bit pattern of that float, and a field that ends in `_value` is one of float32.
#[derive(Clone, Copy, Default)]
pub(crate) struct SmallFloat {
    /// The number of mantissa bits that float32 has in addition.
    shift: u32,
    sign_index: u32,
    min_normal_value: i32,
    min_subnormal: f32,
    max_finite_code: i32,
    /// The code of infinity, or -1 if the format has none.
    infinity_code: i32,
    nan_code: i32,
    /// The value that larger magnitudes are clamped to. It encodes as infinity or NaN, or as the
    /// largest finite value if the format has neither.
    overflow_value: i32,
    /// 1 if negative zero encodes NaN, and otherwise 0.
    min_signed_code: i32,
}

impl SmallFloat {
    /// Returns the constants of `dtype`, or `None` if it is not such a float.
    pub fn from_dtype(dtype: DType) -> Option<Self> {
        dtype.get_small_float_format().map(Self::new)
    }

    fn new((exponent_bits, mantissa_bits, bias, special_values): SmallFloatFormat) -> Self {
        let sign_index = exponent_bits + mantissa_bits;
        let sign = 1 << sign_index;
        let unit = 1 << mantissa_bits;
        let (max_finite_code, infinity_code, nan_code) = match special_values {
            SpecialValues::Ieee => (sign - unit - 1, sign - unit, sign - unit / 2),
            SpecialValues::AllOnesNan => (sign - 2, -1, sign - 1),
            // Without a NaN, ml_dtypes encodes a positive NaN as negative zero.
            SpecialValues::NegativeZeroNan | SpecialValues::Finite => (sign - 1, -1, sign),
        };
        let overflow_code = max_finite_code + i32::from(special_values != SpecialValues::Finite);
        let shift = MANTISSA_BITS - mantissa_bits;
        let min_normal_value = (BIAS + 1 - bias) << MANTISSA_BITS;
        Self {
            shift,
            sign_index,
            min_normal_value,
            min_subnormal: from_bits(min_normal_value) / unit as f32,
            max_finite_code,
            infinity_code,
            nan_code,
            overflow_value: min_normal_value + ((overflow_code - unit) << shift),
            min_signed_code: (special_values == SpecialValues::NegativeZeroNan).into(),
        }
    }

    /// Returns the value halfway between the largest finite value and its successor.
    pub fn get_overflow_threshold(self) -> f32 {
        from_bits(to_bits(self.decode(self.max_finite_code as u8)) + (1 << (self.shift - 1)))
    }

    /// Returns the value of `code`. Bits above the sign bit are ignored.
    #[inline(always)]
    pub fn decode(self, code: u8) -> f32 {
        let code = i32::from(code);
        let magnitude = code & ((1 << self.sign_index) - 1);
        let sign = (code << (31 - self.sign_index)) & i32::MIN;
        let normal = (magnitude << self.shift) + (self.min_normal_value - (1 << MANTISSA_BITS));
        let subnormal = to_bits(magnitude as f32 * self.min_subnormal);
        let finite = if normal < self.min_normal_value { subnormal } else { normal };
        let special = if magnitude == self.infinity_code { INFINITY } else { NAN };
        let unsigned_nan_code = if self.min_signed_code == 1 { self.nan_code } else { -1 };
        let is_special = (magnitude > self.max_finite_code) | (code == unsigned_nan_code);
        from_bits(sign | if is_special { special } else { finite })
    }

    /// Returns the code nearest to `value`, with ties to even.
    #[inline(always)]
    pub fn encode(self, value: f32) -> u8 {
        let magnitude = to_bits(value) & i32::MAX;
        let clamped = magnitude.min(self.overflow_value);
        let exponent = (clamped & INFINITY).max(self.min_normal_value);
        // The last bit of `addend` has the weight of the code's last bit, so the addition rounds.
        let addend = exponent + (self.shift << MANTISSA_BITS) as i32;
        let significand = to_bits(from_bits(clamped) + from_bits(addend)) - addend;
        let code = significand + ((exponent - self.min_normal_value) >> self.shift);
        let code = if magnitude > INFINITY { self.nan_code } else { code };
        let sign = 1 << self.sign_index;
        let is_signed = (to_bits(value) < 0) & (code & (sign - 1) >= self.min_signed_code);
        (code ^ if is_signed { sign } else { 0 }) as u8
    }
}

#[inline(always)]
pub(crate) fn decode_bfloat16(code: u16) -> f32 {
    f32::from_bits(u32::from(code) << 16)
}

#[inline(always)]
pub(super) fn encode_bfloat16(value: f32) -> u16 {
    let bits = to_bits(value);
    let rounded = bits.wrapping_add(0x7FFF + (bits >> 16 & 1));
    (if value.is_nan() { bits & i32::MIN | NAN } else { rounded } >> 16) as u16
}

/// Decodes float8_e8m0fnu, which is an exponent without a sign, a mantissa or a zero.
#[inline(always)]
pub(crate) fn decode_exponent(code: u8) -> f32 {
    // 2^-127 is subnormal in float32.
    let is_extreme = (code == 0) | (code == u8::MAX);
    from_bits(i32::from(code) << MANTISSA_BITS | if is_extreme { QUIET_BIT } else { 0 })
}

/// Encodes float8_e8m0fnu. Ties round up.
#[inline(always)]
pub(super) fn encode_exponent(value: f32) -> u8 {
    let bits = to_bits(value);
    let is_subnormal = bits < 1 << MANTISSA_BITS;
    let code = bits.wrapping_add(QUIET_BIT >> i32::from(is_subnormal)) >> MANTISSA_BITS;
    if (bits > 0) & (bits < INFINITY) { code as u8 } else { u8::MAX }
}

/// Like [`round_to_odd`], for an integer that float64 may not represent.
#[inline(always)]
pub(super) fn round_integer_to_odd(value: u64) -> f32 {
    let dropped_bits = (u64::BITS - f32::MANTISSA_DIGITS).saturating_sub(value.leading_zeros());
    let is_inexact = value.trailing_zeros() < dropped_bits;
    (((value >> dropped_bits) | u64::from(is_inexact)) << dropped_bits) as f32
}

/// Truncates `value` and sets the last bit if that was inexact. Rounding the result to a narrower
/// float equals rounding `value` directly.
#[inline(always)]
pub(super) fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    let is_rounded_up = f64::from(nearest).abs() > value.abs();
    let is_inexact = f64::from(nearest) != value;
    from_bits((to_bits(nearest) - i32::from(is_rounded_up)) | i32::from(is_inexact))
}

#[inline(always)]
fn to_bits(value: f32) -> i32 {
    value.to_bits() as i32
}

#[inline(always)]
fn from_bits(bits: i32) -> f32 {
    f32::from_bits(bits as u32)
}
