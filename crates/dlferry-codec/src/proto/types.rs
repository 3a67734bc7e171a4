//! Converts declared types between `TypeProto` and [`ValueType`].

use dlferry_bridge::{DType, Dim, Result, ValueInfo, ValueType};

use super::find::to_str_lossy;
use super::*;

impl ValueInfoProto {
    /// Creates a declaration of `name` with `value_type`.
    ///
    /// # Errors
    /// `DType` if ONNX has no equivalent of the dtype.
    pub fn new(name: impl Into<Text>, value_type: &ValueType) -> Result<Self> {
        Ok(Self { name: Some(name.into()), r#type: encode_type(value_type)?, ..Self::default() })
    }

    /// Returns the declared type. A sparse tensor is reported as the equivalent dense tensor.
    pub fn value_type(&self) -> ValueType {
        decode_type(&self.r#type)
    }

    pub(crate) fn to_info(&self) -> ValueInfo {
        ValueInfo::new(to_str_lossy(&self.name), self.value_type())
    }
}

fn decode_type(declared: &Option<Box<TypeProto>>) -> ValueType {
    let Some(declared) = declared else { return ValueType::Unknown };
    if let Some(tensor) = &declared.tensor_type {
        decode_tensor_type(tensor.elem_type, &tensor.shape)
    } else if let Some(sparse) = &declared.sparse_tensor_type {
        decode_tensor_type(sparse.elem_type, &sparse.shape)
    } else if let Some(sequence) = &declared.sequence_type {
        ValueType::Sequence(decode_type(&sequence.elem_type).into())
    } else if let Some(optional) = &declared.optional_type {
        ValueType::Optional(decode_type(&optional.elem_type).into())
    } else if let Some(map) = &declared.map_type {
        ValueType::Map(
            DType::from_onnx(map.key_type.unwrap_or(0)).ok(),
            decode_type(&map.value_type).into(),
        )
    } else {
        ValueType::Unknown
    }
}

fn decode_tensor_type(code: Option<i32>, shape: &Option<Box<TensorShapeProto>>) -> ValueType {
    // Some exporters write -1 for an unknown dimension.
    let decode_dim = |dim: &TensorShapeProtoDimension| match (dim.dim_value, &dim.dim_param) {
        (Some(size @ 0..), _) => Dim::Fixed(size),
        (_, Some(name)) if !name.is_empty() => Dim::Named(name.to_string()),
        _ => Dim::Unknown,
    };
    let shape = shape.as_ref().map(|shape| shape.dim.iter().map(decode_dim).collect());
    match code.unwrap_or(0) {
        data_type::STRING => ValueType::Strings(shape),
        code => DType::from_onnx(code)
            .map_or(ValueType::Unknown, |dtype| ValueType::Tensor(dtype, shape)),
    }
}

fn encode_type(value_type: &ValueType) -> Result<Option<Box<TypeProto>>> {
    let mut declared = Box::<TypeProto>::default();
    match value_type {
        ValueType::Tensor(dtype, shape) => {
            declared.tensor_type = Some(encode_tensor_type(dtype.to_onnx()?, shape))
        }
        ValueType::Strings(shape) => {
            declared.tensor_type = Some(encode_tensor_type(data_type::STRING, shape))
        }
        ValueType::Sequence(item) => {
            declared.sequence_type.get_or_insert_default().elem_type = encode_type(item)?
        }
        ValueType::Optional(inner) => {
            declared.optional_type.get_or_insert_default().elem_type = encode_type(inner)?
        }
        ValueType::Map(key, value) => {
            let map = declared.map_type.get_or_insert_default();
            map.key_type = Some(key.map_or(Ok(data_type::STRING), DType::to_onnx)?);
            map.value_type = encode_type(value)?;
        }
        _ => return Ok(None),
    }
    Ok(Some(declared))
}

fn encode_tensor_type(code: i32, shape: &Option<Vec<Dim>>) -> Box<TypeProtoTensor> {
    let dim = |dim: &Dim| match dim {
        Dim::Fixed(size) => {
            TensorShapeProtoDimension { dim_value: Some(*size), ..Default::default() }
        }
        Dim::Named(name) => TensorShapeProtoDimension {
            dim_param: Some(name.as_str().into()),
            ..Default::default()
        },
        Dim::Unknown => TensorShapeProtoDimension::default(),
    };
    let shape = shape.as_ref().map(|dims| {
        Box::new(TensorShapeProto { dim: dims.iter().map(dim).collect(), ..Default::default() })
    });
    Box::new(TypeProtoTensor { elem_type: Some(code), shape, ..Default::default() })
}
