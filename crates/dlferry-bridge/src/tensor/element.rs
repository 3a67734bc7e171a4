//! Rust element types, and checked casts from bytes to them.

use bytemuck::{CheckedBitPattern, NoUninit, checked};

use crate::{DType, Error, Result, bail, error};

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that can be a tensor's element.
///
/// Dtypes without such a type are read as bytes or as [`Scalar`](crate::Scalar)s. The `half` and
/// `complex` features add the types of the `half` and `num-complex` crates.
pub trait Element: sealed::Sealed + NoUninit + CheckedBitPattern + Send + Sync {
    /// The dtype that corresponds to this Rust type.
    const DTYPE: DType;
}

macro_rules! impl_element {
    ($($rust_type:ty => $dtype:ident),* $(,)?) => {$(
        impl sealed::Sealed for $rust_type {}
        impl Element for $rust_type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

impl_element! {
    bool => BOOL, f32 => FLOAT32, f64 => FLOAT64,
    i8 => INT8, i16 => INT16, i32 => INT32, i64 => INT64,
    u8 => UINT8, u16 => UINT16, u32 => UINT32, u64 => UINT64,
}

#[cfg(feature = "half")]
impl_element! { half::f16 => FLOAT16, half::bf16 => BFLOAT16 }

#[cfg(feature = "complex")]
impl_element! { num_complex::Complex<f32> => COMPLEX64, num_complex::Complex<f64> => COMPLEX128 }

pub(crate) fn check_dtype<T: Element>(dtype: DType) -> Result<()> {
    if dtype != T::DTYPE {
        bail!(DType, "expected a tensor of {} elements, got {dtype}", T::DTYPE);
    }
    Ok(())
}

pub(crate) fn cast_slice<T: Element>(bytes: &[u8]) -> Result<&[T]> {
    if bytes.is_empty() {
        return Ok(&[]);
    }
    checked::try_cast_slice(bytes).map_err(|_| make_bool_error(bytes.iter().max().unwrap_or(&0)))
}

pub(crate) fn cast_slice_mut<T: Element>(bytes: &mut [u8]) -> Result<&mut [T]> {
    if bytes.is_empty() {
        return Ok(&mut []);
    }
    checked::try_cast_slice_mut(bytes).map_err(|_| make_bool_error("a greater value"))
}

// Length and alignment are tensor invariants, so an invalid bool is the only possible cast failure.
fn make_bool_error(actual: impl std::fmt::Display) -> Error {
    error!(OutOfRange, "expected each byte of a bool tensor to be 0 or 1, got {actual}")
}
