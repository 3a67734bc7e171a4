//! ONNX Runtime's element type codes.
//!
//! The codes equal ONNX's, except for uint2, int2 and float8_e8m0fnu. For these three dtypes, the
//! codes that ONNX Runtime *reports* are the same in every version. The codes that it *accepts* to
//! create a value changed after 1.30, so they are probed at run time.
#![allow(unsafe_code)]

use std::ptr;

use dlferry_bridge::{DType, DTypeKind, Result, bail, error};
use once_cell::race::OnceBox;
use sys::ONNXTensorElementDataType as Element;

use crate::{
    api::{call, create, sys},
    device::memory_info,
};

pub(crate) const BOOL: Element = Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL;
pub(crate) const STRING: Element = Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING;

/// The dtypes that ONNX Runtime reports as 24, 25 and 26.
const RENUMBERED: [DType; 3] = [DType::UINT2, DType::INT2, DType::FLOAT8_E8M0FNU];
const FIRST_RENUMBERED: i32 = 24;

/// Returns the dtype that ONNX Runtime reports as `code`.
#[inline]
pub(crate) fn decode_dtype(code: i32) -> Result<DType> {
    if let Ok(index) = usize::try_from(code - FIRST_RENUMBERED)
        && let Some(dtype) = RENUMBERED.get(index)
    {
        return Ok(*dtype);
    }
    DType::from_onnx(code)
}

/// Returns the element type that creates a value of `dtype`.
#[inline]
pub(crate) fn encode_dtype(dtype: DType) -> Result<Element> {
    let make_unsupported_error = || error!(DType, "ONNX Runtime has no {dtype} tensors");
    let code = dtype.to_onnx().map_err(|_| make_unsupported_error())?;
    if dtype.kind() == DTypeKind::Complex {
        return Err(make_unsupported_error());
    }
    if code < FIRST_RENUMBERED {
        return to_element_type(code);
    }
    let probed = get_creation_codes().iter().find(|(probed_dtype, _)| *probed_dtype == dtype);
    probed.map(|(_, code)| *code).ok_or_else(make_unsupported_error)
}

#[inline]
fn to_element_type(code: i32) -> Result<Element> {
    if !(0..=26).contains(&code) {
        bail!(DType, "ONNX Runtime has no element type {code}; expected a code in 0..=26");
    }
    // SAFETY: `Element` has a variant for each code in `0..=26`.
    Ok(unsafe { std::mem::transmute::<i32, Element>(code) })
}

/// Returns the creation code of each renumbered dtype, probed once by creating a scalar with each
/// code.
fn get_creation_codes() -> &'static [(DType, Element)] {
    static CODES: OnceBox<Vec<(DType, Element)>> = OnceBox::new();
    let probe_code = |code| -> Result<(DType, Element)> {
        let code = to_element_type(code)?;
        let mut byte = 0u8;
        // SAFETY: a scalar of any of these types fits in `byte`, which outlives the value.
        unsafe {
            let value = create!(CreateTensorWithDataAsOrtValue(
                memory_info::get_host_info()?,
                (&raw mut byte).cast(),
                1,
                ptr::null(),
                0,
                code
            ))?;
            let (reported, _) = get_type_and_shape(value.ptr())?;
            Ok((decode_dtype(reported)?, code))
        }
    };
    let codes = FIRST_RENUMBERED..FIRST_RENUMBERED + 3;
    CODES.get_or_init(|| Box::new(codes.filter_map(|code| probe_code(code).ok()).collect()))
}

/// Returns the reported element type code and the shape of the tensor `value`.
///
/// # Safety
/// `value` must be a tensor that lives during `'a`.
#[inline]
pub(crate) unsafe fn get_type_and_shape<'a>(
    value: *const sys::OrtValue,
) -> Result<(i32, &'a [i64])> {
    let mut code = 0i32;
    let (mut dims, mut rank) = (ptr::null(), 0);
    // SAFETY: the dimensions belong to the value.
    unsafe {
        call!(GetTensorElementTypeAndShapeDataReference(
            value,
            (&raw mut code).cast(),
            &mut dims,
            &mut rank
        ))?;
        Ok((code, if rank == 0 { &[] } else { std::slice::from_raw_parts(dims, rank) }))
    }
}
