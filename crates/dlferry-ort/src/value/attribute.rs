//! The value of a node's attribute, and its conversions from and to plain Rust types.

use dlferry_bridge::{Error, Result, StringTensor, Tensor, error};

/// The value of a node attribute. It converts from and to the Rust type of each variant, and from
/// `&str`, `bool` and arrays.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Attribute {
    /// One float.
    Float(f32),
    /// One integer.
    Int(i64),
    /// One string. ONNX specifies UTF-8, but arbitrary bytes are preserved.
    String(Vec<u8>),
    /// A list of floats.
    Floats(Vec<f32>),
    /// A list of integers.
    Ints(Vec<i64>),
    /// A list of strings.
    Strings(Vec<Vec<u8>>),
    /// A tensor of numbers.
    Tensor(Tensor),
    /// A tensor of strings.
    StringTensor(StringTensor),
}

impl Attribute {
    pub(crate) fn is_empty_list(&self) -> bool {
        match self {
            Self::Floats(list) => list.is_empty(),
            Self::Ints(list) => list.is_empty(),
            Self::Strings(list) => list.is_empty(),
            _ => false,
        }
    }

    fn make_type_error(&self, expected: &str) -> Error {
        let actual = match self {
            Self::Float(_) => "a float",
            Self::Int(_) => "an integer",
            Self::String(_) => "a string",
            Self::Floats(_) => "a list of floats",
            Self::Ints(_) => "a list of integers",
            Self::Strings(_) => "a list of strings",
            Self::Tensor(_) => "a tensor",
            Self::StringTensor(_) => "a tensor of strings",
        };
        error!(DType, "expected {expected}, got {actual}")
    }
}

/// Implements `From` and `TryFrom` between a variant and its payload type. `$expected` names the
/// type in error messages, and `$empty` is the result for an empty list of any element type.
macro_rules! impl_conversions {
    ($($variant:ident($rust:ty) = $expected:literal $(, or $empty:expr)?;)*) => {$(
        impl From<$rust> for Attribute {
            fn from(value: $rust) -> Self {
                Self::$variant(value)
            }
        }

        impl TryFrom<Attribute> for $rust {
            type Error = Error;

            fn try_from(attribute: Attribute) -> Result<Self> {
                match attribute {
                    Attribute::$variant(value) => Ok(value),
                    // ONNX Runtime does not always report the element type of an empty list.
                    $(other if other.is_empty_list() => Ok($empty),)?
                    other => Err(other.make_type_error($expected)),
                }
            }
        }
    )*};
}

impl_conversions! {
    Float(f32) = "a float";
    Int(i64) = "an integer";
    String(Vec<u8>) = "a string";
    Floats(Vec<f32>) = "a list of floats", or Vec::new();
    Ints(Vec<i64>) = "a list of integers", or Vec::new();
    Strings(Vec<Vec<u8>>) = "a list of strings", or Vec::new();
    Tensor(Tensor) = "a tensor";
    StringTensor(StringTensor) = "a tensor of strings";
}

/// Implements `From` for a type that is not the payload type of any variant.
macro_rules! impl_from {
    ($($(<$len:ident>)? |$value:ident: $rust:ty| $attribute:expr;)*) => {$(
        impl$(<const $len: usize>)? From<$rust> for Attribute {
            fn from($value: $rust) -> Self {
                $attribute
            }
        }
    )*};
}

impl_from! {
    |flag: bool| Self::Int(flag.into());
    |text: &str| Self::String(text.into());
    |text: String| Self::String(text.into());
    |list: Vec<String>| Self::Strings(list.into_iter().map(Into::into).collect());
    <N> |list: [f32; N]| Self::Floats(list.into());
    <N> |list: [i64; N]| Self::Ints(list.into());
    <N> |list: [&str; N]| Self::Strings(list.map(Into::into).into());
}

fn decode_utf8(bytes: Vec<u8>) -> Result<String> {
    String::from_utf8(bytes).map_err(|cause| {
        error!(
            DType,
            "expected a UTF-8 string, got invalid UTF-8 at byte {}",
            cause.utf8_error().valid_up_to()
        )
    })
}

impl TryFrom<Attribute> for String {
    type Error = Error;

    fn try_from(attribute: Attribute) -> Result<Self> {
        decode_utf8(attribute.try_into()?)
    }
}

impl TryFrom<Attribute> for Vec<String> {
    type Error = Error;

    fn try_from(attribute: Attribute) -> Result<Self> {
        Vec::<Vec<u8>>::try_from(attribute)?.into_iter().map(decode_utf8).collect()
    }
}
