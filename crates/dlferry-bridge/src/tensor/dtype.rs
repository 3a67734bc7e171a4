//! Element types.
//!
//! A [`DType`] is DLPack's code, bits and lanes. One table defines each named dtype's constant, its
//! NumPy name, its ONNX code and name, and its format if it is a signed float of at most 8 bits.

use std::{fmt, str::FromStr};

use crate::{Error, Result, bail, error};

// DLPack's type codes. Codes 7 to 17 each identify one float format of eight bits or fewer.
const INT: u8 = 0;
const UINT: u8 = 1;
const FLOAT: u8 = 2;
const HANDLE: u8 = 3;
const BFLOAT: u8 = 4;
const COMPLEX: u8 = 5;
const BOOL: u8 = 6;
const BCOMPLEX: u8 = 18;

/// The element type of a tensor. Every type that DLPack can describe is supported.
///
/// `Display` uses the NumPy and ml_dtypes name. `FromStr` accepts that name or the ONNX name,
/// case-insensitively; `float` is ONNX's name for float32.
///
/// ```
/// use dlferry::DType;
///
/// assert_eq!("FLOAT8E4M3FN".parse::<DType>()?, DType::FLOAT8_E4M3FN);
/// assert_eq!(DType::FLOAT8_E4M3FN.to_string(), "float8_e4m3fn");
/// assert_eq!(DType::INT4.bits(), 4);
/// # Ok::<(), dlferry::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DType {
    code: u8,
    bits: u8,
    lanes: u16,
}

/// The category of a [`DType`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DTypeKind {
    /// A boolean, stored as one byte that is 0 or 1.
    Bool,
    /// A two's complement integer.
    Int,
    /// An unsigned integer.
    UInt,
    /// A floating-point number of any width.
    Float,
    /// A pair of floating-point numbers: the real part, then the imaginary part.
    Complex,
    /// An opaque handle, whose meaning the producer and consumer define.
    Opaque,
}

/// The encoding of infinities and NaNs in a float format of eight bits or fewer.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SpecialValues {
    /// The maximum exponent encodes the infinities and NaNs.
    Ieee,
    /// The format has no infinity, and an all-ones magnitude is NaN.
    AllOnesNan,
    /// The format has no infinity, and the negative-zero pattern is NaN.
    NegativeZeroNan,
    /// Every bit pattern is finite.
    Finite,
}

/// Exponent bits, mantissa bits, exponent bias and special values.
pub(crate) type SmallFloatFormat = (u32, u32, i32, SpecialValues);

struct DTypeRow {
    dtype: DType,
    name: &'static str,
    onnx: Option<(i32, &'static str)>,
    small_float: Option<SmallFloatFormat>,
}

macro_rules! define_dtypes {
    (@maybe) => { None };
    (@maybe $value:expr) => { Some($value) };
    ($($constant:ident = $name:literal, $code:expr, $bits:literal
        $(, onnx $onnx:expr)? $(, float $float:expr)?;)*) => {
        impl DType {
            $(#[doc = concat!("The `", $name, "` element type.")]
            pub const $constant: Self = Self { code: $code, bits: $bits, lanes: 1 };)*
        }
        const TABLE: &[DTypeRow] = {
            use SpecialValues::*;
            &[$(DTypeRow {
                dtype: DType::$constant,
                name: $name,
                onnx: define_dtypes!(@maybe $($onnx)?),
                small_float: define_dtypes!(@maybe $($float)?),
            }),*]
        };
    };
}

define_dtypes! {
    FLOAT32 = "float32", FLOAT, 32, onnx (1, "FLOAT");
    UINT8 = "uint8", UINT, 8, onnx (2, "UINT8");
    INT8 = "int8", INT, 8, onnx (3, "INT8");
    UINT16 = "uint16", UINT, 16, onnx (4, "UINT16");
    INT16 = "int16", INT, 16, onnx (5, "INT16");
    INT32 = "int32", INT, 32, onnx (6, "INT32");
    INT64 = "int64", INT, 64, onnx (7, "INT64");
    BOOL = "bool", BOOL, 8, onnx (9, "BOOL");
    FLOAT16 = "float16", FLOAT, 16, onnx (10, "FLOAT16");
    FLOAT64 = "float64", FLOAT, 64, onnx (11, "DOUBLE");
    UINT32 = "uint32", UINT, 32, onnx (12, "UINT32");
    UINT64 = "uint64", UINT, 64, onnx (13, "UINT64");
    COMPLEX64 = "complex64", COMPLEX, 64, onnx (14, "COMPLEX64");
    COMPLEX128 = "complex128", COMPLEX, 128, onnx (15, "COMPLEX128");
    BFLOAT16 = "bfloat16", BFLOAT, 16, onnx (16, "BFLOAT16");
    FLOAT8_E4M3FN = "float8_e4m3fn", 10, 8, onnx (17, "FLOAT8E4M3FN"), float (4, 3, 7, AllOnesNan);
    FLOAT8_E4M3FNUZ = "float8_e4m3fnuz", 11, 8, onnx (18, "FLOAT8E4M3FNUZ"),
        float (4, 3, 8, NegativeZeroNan);
    FLOAT8_E5M2 = "float8_e5m2", 12, 8, onnx (19, "FLOAT8E5M2"), float (5, 2, 15, Ieee);
    FLOAT8_E5M2FNUZ = "float8_e5m2fnuz", 13, 8, onnx (20, "FLOAT8E5M2FNUZ"),
        float (5, 2, 16, NegativeZeroNan);
    UINT4 = "uint4", UINT, 4, onnx (21, "UINT4");
    INT4 = "int4", INT, 4, onnx (22, "INT4");
    FLOAT4_E2M1FN = "float4_e2m1fn", 17, 4, onnx (23, "FLOAT4E2M1"), float (2, 1, 1, Finite);
    FLOAT8_E8M0FNU = "float8_e8m0fnu", 14, 8, onnx (24, "FLOAT8E8M0");
    UINT2 = "uint2", UINT, 2, onnx (25, "UINT2");
    INT2 = "int2", INT, 2, onnx (26, "INT2");
    FLOAT6_E2M3FN = "float6_e2m3fn", 15, 6, onnx (27, "FLOAT6E2M3"), float (2, 3, 1, Finite);
    FLOAT6_E3M2FN = "float6_e3m2fn", 16, 6, onnx (28, "FLOAT6E3M2"), float (3, 2, 3, Finite);
    FLOAT8_E3M4 = "float8_e3m4", 7, 8, float (3, 4, 3, Ieee);
    FLOAT8_E4M3 = "float8_e4m3", 8, 8, float (4, 3, 7, Ieee);
    FLOAT8_E4M3B11FNUZ = "float8_e4m3b11fnuz", 9, 8, float (4, 3, 11, NegativeZeroNan);
    COMPLEX32 = "complex32", COMPLEX, 32;
    BCOMPLEX32 = "bcomplex32", BCOMPLEX, 32;
}

impl DType {
    /// Iterates over the dtypes that have a constant: ONNX's in code order, then the others.
    pub fn all() -> impl Iterator<Item = Self> {
        TABLE.iter().map(|row| row.dtype)
    }

    /// Returns the dtype for a `TensorProto.DataType` code.
    ///
    /// # Errors
    /// `DType` if `code` is unknown, undefined (0) or string (8). Strings are represented by
    /// [`StringTensor`](crate::StringTensor).
    pub fn from_onnx(code: i32) -> Result<Self> {
        let row = TABLE.iter().find(|row| row.onnx.is_some_and(|(row_code, _)| row_code == code));
        match row {
            Some(row) => Ok(row.dtype),
            None if code == 0 => {
                bail!(DType, "expected an ONNX data type, got UNDEFINED (not set)")
            }
            None if code == 8 => bail!(DType, "expected a numeric ONNX data type, got strings"),
            None => bail!(DType, "expected a known ONNX data type, got code {code}"),
        }
    }

    /// Returns the `TensorProto.DataType` code.
    ///
    /// # Errors
    /// `DType` if ONNX has no such data type.
    pub fn to_onnx(self) -> Result<i32> {
        match self.find_row().and_then(|row| row.onnx) {
            Some((code, _)) => Ok(code),
            None => bail!(DType, "ONNX has no data type for {self}"),
        }
    }

    /// Returns the dtype for the fields of a `DLDataType`.
    ///
    /// # Errors
    /// `DType` if the combination of `code`, `bits` and `lanes` is not a known type.
    #[inline]
    pub fn from_dlpack(code: u8, bits: u8, lanes: u16) -> Result<Self> {
        let dtype = Self { code, bits, lanes };
        let is_known = match code {
            INT | UINT => bits.is_power_of_two() || (bits > 0 && bits < 8),
            FLOAT => matches!(bits, 16 | 32 | 64 | 128),
            HANDLE => bits >= 8 && bits.is_power_of_two(),
            _ => dtype.get_lane_dtype().find_row().is_some(),
        };
        if !is_known || lanes == 0 || (lanes > 1 && !dtype.bits().is_multiple_of(8)) {
            bail!(
                DType,
                "expected a known DLPack type, got code {code}, bits {bits}, lanes {lanes}"
            );
        }
        Ok(dtype)
    }

    /// Returns the code, bits and lanes of the `DLDataType`.
    pub const fn to_dlpack(self) -> (u8, u8, u16) {
        (self.code, self.bits, self.lanes)
    }

    /// Returns the width of one element in bits, including all lanes.
    pub const fn bits(self) -> usize {
        self.bits as usize * self.lanes as usize
    }

    /// Returns the category of this dtype, or of each lane of a vector dtype.
    pub const fn kind(self) -> DTypeKind {
        match self.code {
            INT => DTypeKind::Int,
            UINT => DTypeKind::UInt,
            BOOL => DTypeKind::Bool,
            HANDLE => DTypeKind::Opaque,
            COMPLEX | BCOMPLEX => DTypeKind::Complex,
            _ => DTypeKind::Float,
        }
    }

    /// Returns `true` if an element is narrower than a byte.
    pub const fn is_sub_byte(self) -> bool {
        self.bits() < 8
    }

    /// Returns `true` for bool, and for a single number whose components have at most 64 bits.
    pub(crate) const fn is_numeric(self) -> bool {
        self.code != HANDLE && self.lanes == 1 && self.get_component_bytes() <= 8
    }

    /// Returns the byte width of one scalar component, the unit of byte swapping and alignment.
    pub(crate) const fn get_component_bytes(self) -> usize {
        let component_count = if matches!(self.kind(), DTypeKind::Complex) { 2 } else { 1 };
        (self.bits as usize / component_count).div_ceil(8)
    }

    /// Returns the dtype of a complex number's real part, or `self` for any other dtype.
    pub(crate) const fn get_component_dtype(self) -> Self {
        match self.code {
            COMPLEX => Self { code: FLOAT, bits: self.bits / 2, ..self },
            BCOMPLEX => Self { code: BFLOAT, bits: self.bits / 2, ..self },
            _ => self,
        }
    }

    /// Returns the byte width of one element, if sub-byte elements are padded.
    pub(crate) const fn get_padded_bytes(self) -> usize {
        self.bits().div_ceil(8)
    }

    /// Returns the dtype of one lane.
    pub(crate) const fn get_lane_dtype(self) -> Self {
        Self { lanes: 1, ..self }
    }

    /// Returns the machine epsilon and the smallest positive number of a float dtype.
    #[doc(hidden)]
    pub fn get_float_spacing(self) -> Option<(f64, f64)> {
        let (mantissa_bits, bias) = match self {
            Self::FLOAT16 => (10, 15),
            Self::BFLOAT16 => (7, 127),
            Self::FLOAT32 => (23, 127),
            Self::FLOAT64 => (52, 1023),
            _ => self.get_small_float_format().map(|(_, bits, bias, _)| (bits as i32, bias))?,
        };
        let epsilon = 0.5f64.powi(mantissa_bits);
        Some((epsilon, epsilon * 0.5f64.powi(bias - 1)))
    }

    pub(crate) fn get_small_float_format(self) -> Option<SmallFloatFormat> {
        if self.bits > 8 || self.code <= BOOL {
            return None;
        }
        self.find_row()?.small_float
    }

    fn find_row(self) -> Option<&'static DTypeRow> {
        TABLE.iter().find(|row| row.dtype == self)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(row) = self.find_row() {
            return f.pad(row.name);
        }
        f.pad(&match (self.lanes, self.code) {
            (2.., _) => format!("{}_x{}", self.get_lane_dtype(), self.lanes),
            (_, INT) => format!("int{}", self.bits),
            (_, UINT) => format!("uint{}", self.bits),
            (_, FLOAT) => format!("float{}", self.bits),
            _ => format!("handle{}", self.bits),
        })
    }
}

impl fmt::Debug for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_match = |name: &str| name.eq_ignore_ascii_case(text.trim());
        TABLE
            .iter()
            .find(|row| is_match(row.name) || row.onnx.is_some_and(|(_, name)| is_match(name)))
            .map(|row| row.dtype)
            .ok_or_else(|| {
                error!(DType, "expected a dtype such as float32, bfloat16 or int4, got {text:?}")
            })
    }
}
