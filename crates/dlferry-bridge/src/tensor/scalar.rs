//! Decodes one element of any dtype to a [`Scalar`], for printing and comparing.

use std::fmt;

use half::f16;

use super::descriptor::Descriptor;
use crate::{
    DType, DTypeKind, Result, bail,
    kernels::cast::floats::{SmallFloat, decode_bfloat16, decode_exponent},
};

/// One element of any dtype, widened without loss.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Scalar {
    /// A boolean. Any nonzero byte is `true`.
    Bool(bool),
    /// A signed integer.
    Int(i64),
    /// An unsigned integer.
    UInt(u64),
    /// A floating-point number.
    Float(f64),
    /// A complex number: the real part and the imaginary part.
    Complex(f64, f64),
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Bool(value) => write!(f, "{value}"),
            Self::Int(value) => write!(f, "{value}"),
            Self::UInt(value) => write!(f, "{value}"),
            // A widened float32 prints as 0.1, not as 0.10000000149011612.
            Self::Float(value) if f64::from(value as f32) == value => {
                write!(f, "{:?}", value as f32)
            }
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Complex(re, im) => {
                let sign = if im.is_sign_negative() { '-' } else { '+' };
                write!(f, "{}{sign}{}j", Self::Float(re), Self::Float(im.abs()))
            }
        }
    }
}

pub(crate) fn iterate_scalars(
    descriptor: &Descriptor,
) -> Result<impl ExactSizeIterator<Item = Scalar>> {
    descriptor.device.check_host()?;
    let dtype = descriptor.dtype;
    if !dtype.is_numeric() {
        bail!(DType, "expected a numeric dtype, got {dtype}, which can only be read as bytes");
    }
    let decode = make_decoder(dtype);
    Ok((0..descriptor.layout.size.len)
        .map(move |index| decode(descriptor.read_element_bits(index))))
}

/// Returns a function that decodes the bits of an element of `dtype`.
pub(super) fn make_decoder(dtype: DType) -> impl Fn(u128) -> Scalar {
    let component_dtype = dtype.get_component_dtype();
    let small_float = SmallFloat::from_dtype(dtype).unwrap_or_default();
    let decode_float = move |bits: u128| match component_dtype {
        DType::FLOAT64 => f64::from_bits(bits as u64),
        DType::FLOAT32 => f32::from_bits(bits as u32).into(),
        DType::FLOAT16 => f16::from_bits(bits as u16).to_f64(),
        DType::BFLOAT16 => decode_bfloat16(bits as u16).into(),
        DType::FLOAT8_E8M0FNU => decode_exponent(bits as u8).into(),
        _ => small_float.decode(bits as u8).into(),
    };
    move |bits| match dtype.kind() {
        DTypeKind::Bool => Scalar::Bool(bits != 0),
        DTypeKind::Int => {
            // The arithmetic right shift sign-extends the value.
            let unused_bits = 64 - dtype.bits();
            Scalar::Int((bits as i64) << unused_bits >> unused_bits)
        }
        DTypeKind::UInt | DTypeKind::Opaque => Scalar::UInt(bits as u64),
        DTypeKind::Float => Scalar::Float(decode_float(bits)),
        DTypeKind::Complex => {
            Scalar::Complex(decode_float(bits), decode_float(bits >> (dtype.bits() / 2)))
        }
    }
}
