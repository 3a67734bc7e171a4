//! Converts between facts and the types that a model declares.

use std::fmt;

use dlferry_bridge::{DType, Dim, ValueType};
use dlferry_codec::proto::{TensorShapeProtoDimension, TypeProto};

use super::{Contents, Fact, Optional, Sequence, data_type};
use crate::symbols::{InferenceMode, Sym, Symbols};

/// Maps a declared dimension to its symbol.
pub type DimResolver<'a> = &'a dyn Fn(&TensorShapeProtoDimension) -> Sym;

impl Fact {
    /// Creates the fact of a declared type. If `resolver` is `None`, the declared shape is ignored.
    pub fn from_declared_type(
        declared: &TypeProto,
        resolver: Option<DimResolver<'_>>,
        symbols: &Symbols,
    ) -> Self {
        let convert_inner = |inner: &Option<Box<TypeProto>>, resolver| match inner {
            Some(inner) => Self::from_declared_type(inner, resolver, symbols),
            None => Self::default(),
        };
        if let Some(tensor) = &declared.tensor_type {
            let shape = tensor.shape.as_ref().zip(resolver);
            let dims = shape.map(|(shape, resolve)| shape.dim.iter().map(resolve).collect());
            Self {
                dtype: tensor.elem_type.unwrap_or(data_type::UNDEFINED),
                dims,
                ..Self::default()
            }
        } else if let Some(sequence) = &declared.sequence_type {
            let resolve_item_dim = |dim: &TensorShapeProtoDimension| {
                let Some(resolve) = resolver else { return Sym::VARIES };
                let symbol = resolve(dim);
                // Only a constant or named dimension is equal across all items.
                let is_shared =
                    symbol.known().is_some() || symbols.format_expression(symbol).is_some();
                if is_shared { symbol } else { Sym::VARIES }
            };
            // ONNX Runtime does not check items against their declared shape, so a fold ignores
            // that shape.
            let item = if resolver.is_some() && symbols.mode == InferenceMode::AssumeValid {
                convert_inner(&sequence.elem_type, Some(&resolve_item_dim as DimResolver<'_>))
            } else {
                convert_inner(&sequence.elem_type, None)
            };
            Sequence::new_uniform(&item, symbols.make_dim()).into()
        } else if let Some(optional) = &declared.optional_type {
            Optional { inner: convert_inner(&optional.elem_type, resolver), is_present: None }
                .into()
        } else if let Some(map) = &declared.map_type {
            Self::new_map(
                map.key_type.unwrap_or(data_type::UNDEFINED),
                convert_inner(&map.value_type, None),
            )
        } else {
            Self::default()
        }
    }

    /// Converts the fact to a `ValueType`, mapping each dimension with `to_dim`.
    pub fn to_type(&self, to_dim: &dyn Fn(Sym) -> Dim) -> ValueType {
        let dims = self.dims.as_ref().map(|dims| dims.iter().copied().map(to_dim).collect());
        match &self.contents {
            Contents::Sequence(sequence) => {
                ValueType::Sequence(sequence.item.to_type(to_dim).into())
            }
            Contents::Optional(optional) => {
                ValueType::Optional(optional.inner.to_type(to_dim).into())
            }
            Contents::Map(key, value) => {
                ValueType::Map(DType::from_onnx(*key).ok(), value.to_type(to_dim).into())
            }
            _ if self.dtype == data_type::STRING => ValueType::Strings(dims),
            _ => DType::from_onnx(self.dtype)
                .map_or(ValueType::Unknown, |dtype| ValueType::Tensor(dtype, dims)),
        }
    }
}

impl fmt::Display for Fact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_type(&|symbol| symbol.known().map_or(Dim::Unknown, Dim::Fixed)).fmt(f)
    }
}
