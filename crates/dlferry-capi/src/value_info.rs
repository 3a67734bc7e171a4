//! Converts the names and types of a model's values to C structs.

use std::{
    ffi::{CString, c_char},
    ptr,
};

use dlferry::{Dim, Result, ValueInfo, ValueType, proto::data_type};

use crate::arguments::{as_ptr_or_null, to_c_strings};

/// The name and type of a value, such as an input. An optional tensor is described by its element
/// type, with `is_optional` set.
///
/// Only the library allocates this struct, and a later version may append fields.
#[repr(C)]
pub struct DlferryValueInfo {
    /// The value's name in the graph.
    pub name: *const c_char,
    /// The human-readable type, such as "float32[batch, 3]" or "sequence<int64[?]>".
    pub description: *const c_char,
    /// The dtype name that dlferry_tensor_wrap() accepts, or NULL if the value is not a numeric
    /// tensor.
    pub dtype: *const c_char,
    /// The ONNX TensorProto.DataType number: 8 for strings, and 0 if the value is not a tensor.
    pub onnx_dtype: i32,
    /// The `code` of the DLDataType, whose `lanes` is 1.
    pub dlpack_code: u8,
    /// The `bits` of the DLDataType, or 0 if the value is not a numeric tensor.
    pub dlpack_bits: u8,
    /// True if the value may be absent.
    pub is_optional: bool,
    /// The number of dimensions, or -1 if the rank is unknown.
    pub rank: i32,
    /// The size of each dimension, with -1 for a dynamic one. NULL unless `rank` is positive.
    pub shape: *const i64,
    /// The name of each dynamic dimension, or an empty string. NULL unless `rank` is positive.
    pub dim_names: *const *const c_char,
}

/// A [`DlferryValueInfo`] that owns the strings and arrays behind its pointers.
pub(crate) struct OwnedValueInfo {
    pub view: DlferryValueInfo,
    _strings: [Vec<CString>; 2],
    _shape: Vec<i64>,
    _dim_names: Vec<*const c_char>,
}

impl OwnedValueInfo {
    pub fn new(info: &ValueInfo) -> Result<Self> {
        let (element_type, is_optional) = match info.value_type() {
            ValueType::Optional(inner) => (&**inner, true),
            other => (other, false),
        };
        let (dtype, onnx_dtype) = match element_type {
            ValueType::Tensor(dtype, _) => (Some(*dtype), dtype.to_onnx().unwrap_or(0)),
            ValueType::Strings(_) => (None, data_type::STRING),
            _ => (None, 0),
        };
        let dtype_name = dtype.map(|dtype| dtype.to_string()).unwrap_or_default();
        let strings = to_c_strings([info.name(), &info.value_type().to_string(), &dtype_name])?;
        let dims = element_type.shape().unwrap_or_default().iter();
        let (shape, names): (Vec<i64>, Vec<&str>) = dims
            .map(|dim| match dim {
                Dim::Fixed(size) => (*size, ""),
                Dim::Named(name) => (-1, &**name),
                Dim::Unknown => (-1, ""),
            })
            .unzip();
        let names = to_c_strings(names)?;
        let dim_names: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
        let (dlpack_code, dlpack_bits, _) = dtype.map_or((0, 0, 0), |dtype| dtype.to_dlpack());
        let view = DlferryValueInfo {
            name: strings[0].as_ptr(),
            description: strings[1].as_ptr(),
            dtype: if dtype.is_some() { strings[2].as_ptr() } else { ptr::null() },
            onnx_dtype,
            dlpack_code,
            dlpack_bits,
            is_optional,
            rank: element_type.shape().map_or(-1, |dims| dims.len() as i32),
            shape: as_ptr_or_null(&shape),
            dim_names: as_ptr_or_null(&dim_names),
        };
        Ok(Self { view, _strings: [strings, names], _shape: shape, _dim_names: dim_names })
    }
}
