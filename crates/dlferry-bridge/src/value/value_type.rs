//! The declared types of a model's inputs and outputs.

use std::fmt;

use crate::DType;

/// One dimension of a declared shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Dim {
    /// A dimension with a fixed value.
    Fixed(i64),
    /// A dynamic dimension with a symbolic name.
    Named(String),
    /// A dynamic dimension without a name.
    Unknown,
}

/// The declared type of a model's input or output. A shape of `None` has an unknown rank.
///
/// `Display` prints the type as `float32[batch, 3, ?]` or `sequence<string[...]>`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ValueType {
    /// A tensor of numbers, with its dtype and shape.
    Tensor(DType, Option<Vec<Dim>>),
    /// A tensor of strings, with its shape.
    Strings(Option<Vec<Dim>>),
    /// A sequence, with its element type.
    Sequence(Box<ValueType>),
    /// A map, with its integer key dtype (`None` for string keys) and its value type.
    Map(Option<DType>, Box<ValueType>),
    /// An optional, with its element type.
    Optional(Box<ValueType>),
    /// An undeclared type, or one that dlferry cannot represent, such as an opaque type.
    Unknown,
}

/// The name and declared type of a model's input or output.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ValueInfo {
    name: String,
    value_type: ValueType,
}

impl ValueInfo {
    /// Creates the description of an input or output from its `name` and `value_type`.
    pub fn new(name: impl Into<String>, value_type: ValueType) -> Self {
        Self { name: name.into(), value_type }
    }

    /// Returns the name of the value in the graph.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the declared type.
    pub fn value_type(&self) -> &ValueType {
        &self.value_type
    }
}

impl ValueType {
    /// Creates the type of a `dtype` tensor with the static `shape`.
    pub fn fixed(dtype: DType, shape: &[i64]) -> Self {
        Self::Tensor(dtype, Some(shape.iter().copied().map(Dim::Fixed).collect()))
    }

    /// Returns the shape of a numeric or string tensor, or `None` for an unknown rank or another
    /// type.
    pub fn shape(&self) -> Option<&[Dim]> {
        match self {
            Self::Tensor(_, shape) | Self::Strings(shape) => shape.as_deref(),
            _ => None,
        }
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(f, "{size}"),
            Self::Named(name) => f.write_str(name),
            Self::Unknown => f.write_str("?"),
        }
    }
}

impl fmt::Display for ValueType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dims = match self.shape() {
            Some(dims) => dims.iter().map(Dim::to_string).collect::<Vec<_>>().join(", "),
            None => "...".into(),
        };
        match self {
            Self::Tensor(dtype, _) => write!(f, "{dtype}[{dims}]"),
            Self::Strings(_) => write!(f, "string[{dims}]"),
            Self::Sequence(item) => write!(f, "sequence<{item}>"),
            Self::Map(Some(key), value) => write!(f, "map<{key}, {value}>"),
            Self::Map(None, value) => write!(f, "map<string, {value}>"),
            Self::Optional(inner) => write!(f, "optional<{inner}>"),
            Self::Unknown => f.write_str("unknown"),
        }
    }
}
