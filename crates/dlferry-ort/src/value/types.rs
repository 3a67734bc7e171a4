//! Converts ONNX Runtime's type info to [`ValueType`].
#![allow(unsafe_code)]

use std::ptr;

use dlferry_bridge::{Dim, Result, ValueType};

use crate::{
    api::{call, create, get, get_code, read_c_string, sys},
    value::elements::{self, STRING},
};

pub(crate) const TENSOR: i32 = sys::ONNXType::ONNX_TYPE_TENSOR as i32;
pub(crate) const SEQUENCE: i32 = sys::ONNXType::ONNX_TYPE_SEQUENCE as i32;
pub(crate) const MAP: i32 = sys::ONNXType::ONNX_TYPE_MAP as i32;
const OPTIONAL: i32 = sys::ONNXType::ONNX_TYPE_OPTIONAL as i32;

/// # Safety
/// `info` must be valid.
pub(crate) unsafe fn read_value_type(info: *const sys::OrtTypeInfo) -> Result<ValueType> {
    // SAFETY: each cast matches the reported kind, and its result belongs to `info`.
    unsafe {
        Ok(match get_code!(GetOnnxTypeFromTypeInfo(info))? {
            TENSOR => read_tensor_type(get!(CastTypeInfoToTensorInfo(info))?)?,
            SEQUENCE => {
                let sequence = get!(CastTypeInfoToSequenceTypeInfo(info))?;
                let item = create!(GetSequenceElementType(sequence))?;
                ValueType::Sequence(read_value_type(item.ptr())?.into())
            }
            OPTIONAL => {
                let optional = get!(CastTypeInfoToOptionalTypeInfo(info))?;
                let inner = create!(GetOptionalContainedTypeInfo(optional))?;
                ValueType::Optional(read_value_type(inner.ptr())?.into())
            }
            MAP => {
                let map = get!(CastTypeInfoToMapTypeInfo(info))?;
                let key = get_code!(GetMapKeyType(map))?;
                let value = create!(GetMapValueType(map))?;
                ValueType::Map(
                    elements::decode_dtype(key).ok(),
                    read_value_type(value.ptr())?.into(),
                )
            }
            _ => ValueType::Unknown,
        })
    }
}

/// # Safety
/// `info` must be valid.
pub(crate) unsafe fn read_tensor_type(
    info: *const sys::OrtTensorTypeAndShapeInfo,
) -> Result<ValueType> {
    // SAFETY: both arrays have `rank` elements, and `info` owns the names.
    let (code, shape) = unsafe {
        let rank = get!(GetDimensionsCount(info))?;
        let (mut sizes, mut names) = (vec![0; rank], vec![ptr::null(); rank]);
        call!(GetDimensions(info, sizes.as_mut_ptr(), rank))?;
        call!(GetSymbolicDimensions(info, names.as_mut_ptr(), rank))?;
        let dims =
            sizes.into_iter().zip(names).map(|(size, name)| match (size, read_c_string(name)) {
                (0.., _) => Dim::Fixed(size),
                (_, name) if name.is_empty() => Dim::Unknown,
                (_, name) => Dim::Named(name),
            });
        // An unknown rank is reported as 0, so only this call distinguishes it from a scalar.
        let has_shape = (ort::api().TensorTypeAndShape_HasShape)(info);
        (get_code!(GetTensorElementType(info))?, has_shape.then(|| dims.collect()))
    };
    if code == STRING as i32 {
        return Ok(ValueType::Strings(shape));
    }
    Ok(elements::decode_dtype(code)
        .map_or(ValueType::Unknown, |dtype| ValueType::Tensor(dtype, shape)))
}
