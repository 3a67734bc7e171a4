//! Creates an `OrtValue` that borrows a tensor's memory.
//!
//! Tensors, views and mutable views have the same methods but no common trait, so the entry points
//! here are macros.
#![allow(unsafe_code)]

use std::ffi::c_void;

use dlferry_bridge::{DType, Device, Result, bail};

use crate::{
    api::{OwnedValue, create},
    device::memory_info,
    value::elements,
};

/// Creates an `OrtValue` that borrows the contiguous, packed elements at `data`.
///
/// # Safety
/// The memory must outlive the value, and every value that ONNX Runtime derives from it.
#[inline]
pub(crate) unsafe fn create_borrowed_value(
    data: *const c_void,
    byte_offset: u64,
    nbytes: usize,
    dtype: DType,
    shape: &[i64],
    device: Device,
) -> Result<OwnedValue> {
    if byte_offset != 0 {
        bail!(
            Device,
            "ONNX Runtime requires byte offset 0 for a buffer on {device}, got {byte_offset}"
        );
    }
    let code = elements::encode_dtype(dtype)?;
    let device_info = if device.is_host() { None } else { Some(memory_info::create_info(device)?) };
    let info = match &device_info {
        Some(info) => info.ptr().cast_const(),
        None => memory_info::get_host_info()?,
    };
    // Some kernels assert that even an empty tensor has a pointer.
    static EMPTY_DATA: u128 = 0;
    let data = if nbytes == 0 { (&raw const EMPTY_DATA).cast() } else { data }.cast_mut();
    // SAFETY: ONNX Runtime copies `shape` and `info`, and the caller guarantees that `data` is
    // valid.
    unsafe {
        create!(CreateTensorWithDataAsOrtValue(
            info,
            data,
            nbytes,
            shape.as_ptr(),
            shape.len(),
            code
        ))
    }
}

/// Returns the reason why the layout of a tensor or view requires a copy, or `None`.
macro_rules! get_layout_copy_reason {
    ($tensor:expr) => {
        if $tensor.is_padded() && !$tensor.is_empty() {
            Some(dlferry_bridge::CopyReason::Packing)
        } else if !$tensor.is_contiguous() {
            Some(dlferry_bridge::CopyReason::Strided)
        } else {
            None
        }
    };
}

/// Calls the unsafe [`create_borrowed_value`] on a tensor or view.
macro_rules! borrow_as_value {
    ($tensor:expr) => {
        $crate::value::borrow::create_borrowed_value(
            $tensor.data_ptr(),
            $tensor.byte_offset(),
            $tensor.nbytes(),
            $tensor.dtype(),
            $tensor.shape(),
            $tensor.device(),
        )
    };
}
pub(crate) use {borrow_as_value, get_layout_copy_reason};
