//! The input and output values of an ONNX model: tensors, and containers of them.

pub(crate) mod value_type;

use std::fmt;

use crate::{Error, Result, StringTensor, Tensor, error};

/// An input or output value of an ONNX model. A present optional is represented by its contents.
///
/// `Display` prints the type and shape, such as `float32[2, 3]`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Value {
    /// A tensor of numbers.
    Tensor(Tensor),
    /// A tensor of strings.
    Strings(StringTensor),
    /// A sequence of values of one type.
    Sequence(Vec<Value>),
    /// Key-value pairs with one key type. ONNX Runtime's map values are tensors of rank 0.
    Map(Vec<(MapKey, Value)>),
    /// An absent optional.
    None,
}

/// A key of a [`Value::Map`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum MapKey {
    /// An integer of any width.
    Int(i64),
    /// A string's bytes.
    String(Vec<u8>),
}

impl Value {
    /// Borrows the numeric tensor.
    ///
    /// # Errors
    /// `DType` if the value is not a [`Value::Tensor`].
    pub fn as_tensor(&self) -> Result<&Tensor> {
        match self {
            Self::Tensor(tensor) => Ok(tensor),
            other => Err(other.make_type_error()),
        }
    }

    /// Converts the value to its numeric tensor.
    ///
    /// # Errors
    /// `DType` if the value is not a [`Value::Tensor`].
    pub fn into_tensor(self) -> Result<Tensor> {
        match self {
            Self::Tensor(tensor) => Ok(tensor),
            other => Err(other.make_type_error()),
        }
    }

    fn make_type_error(&self) -> Error {
        error!(DType, "expected a tensor of numbers, but got {self}")
    }
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl From<StringTensor> for Value {
    fn from(strings: StringTensor) -> Self {
        Self::Strings(strings)
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tensor(tensor) => write!(f, "{}{:?}", tensor.dtype(), tensor.shape()),
            Self::Strings(strings) => write!(f, "string{:?}", strings.shape()),
            Self::Sequence(items) => write!(f, "a sequence of {}", items.len()),
            Self::Map(entries) => write!(f, "a map of {}", entries.len()),
            Self::None => f.write_str("none"),
        }
    }
}

impl fmt::Display for MapKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(key) => write!(f, "{key}"),
            Self::String(key) => write!(f, "{:?}", String::from_utf8_lossy(key)),
        }
    }
}
