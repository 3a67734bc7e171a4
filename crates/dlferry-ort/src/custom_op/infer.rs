//! A custom operator's shape inference.
#![allow(unsafe_code)]

use std::ffi::CString;

use dlferry_bridge::{Dim, Result, ValueType, bail};

use super::{Attributes, attributes::Source, definition::Infer};
use crate::{
    api::{Owned, call, create, get, sys, to_c_string},
    value::{elements, types},
};

/// Calls `infer` with the input types of `context`, and sets the output types that it returns.
///
/// # Safety
/// `context` must be valid.
pub(super) unsafe fn infer_output_types(
    infer: &Infer,
    context: *mut sys::OrtShapeInferContext,
) -> Result<()> {
    // SAFETY: the inputs' types and the attributes belong to the context.
    unsafe {
        let read_input_type = |index| {
            let mut input_type = types::read_tensor_type(get!(
                ShapeInferContext_GetInputTypeShape(context, index)
            )?)?;
            if let ValueType::Tensor(_, shape) | ValueType::Strings(shape) = &mut input_type {
                // ONNX Runtime reports an unknown rank as rank 0.
                shape.take_if(|dims| dims.is_empty());
            }
            Ok(input_type)
        };
        let input_count = get!(ShapeInferContext_GetInputCount(context))?;
        let inputs = (0..input_count).map(read_input_type).collect::<Result<Vec<_>>>()?;
        let outputs = infer(&inputs, &Attributes::new(Source::Inference(context)))?;
        for (index, output) in outputs.iter().enumerate() {
            let type_info = create_type_info(output)
                .map_err(|error| error.context(format_args!("output {index}")));
            if let Some(info) = type_info? {
                // The call fails for an optional output that the node omits.
                let _ = call!(ShapeInferContext_SetOutputTypeShape(context, index, info.ptr()));
            }
        }
    }
    Ok(())
}

/// Converts `output` to ONNX Runtime's type info. Returns `None` if `output` has no shape.
fn create_type_info(output: &ValueType) -> Result<Option<Owned<sys::OrtTensorTypeAndShapeInfo>>> {
    let (element, dims) = match output {
        ValueType::Tensor(dtype, Some(dims)) => (elements::encode_dtype(*dtype)?, dims),
        ValueType::Strings(Some(dims)) => (elements::STRING, dims),
        ValueType::Tensor(_, None) | ValueType::Strings(None) | ValueType::Unknown => {
            return Ok(None);
        }
        other => bail!(DType, "expected a tensor type, got {other}"),
    };
    let mut sizes = Vec::new();
    let mut names: Vec<CString> = Vec::new();
    for dim in dims {
        let (size, name) = match dim {
            Dim::Fixed(..0) => {
                bail!(Shape, "{output} has a negative dimension; expected dimensions of at least 0")
            }
            Dim::Fixed(size) => (*size, ""),
            Dim::Named(name) => (-1, name.as_str()),
            Dim::Unknown => (-1, ""),
        };
        sizes.push(size);
        names.push(to_c_string(name)?);
    }
    let mut names: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
    // SAFETY: each array is passed with its length, and ONNX Runtime copies both.
    unsafe {
        let info = create!(CreateTensorTypeAndShapeInfo())?;
        call!(SetTensorElementType(info.ptr(), element))?;
        call!(SetDimensions(info.ptr(), sizes.as_ptr(), sizes.len()))?;
        call!(SetSymbolicDimensions(info.ptr(), names.as_mut_ptr(), names.len()))?;
        Ok(Some(info))
    }
}
