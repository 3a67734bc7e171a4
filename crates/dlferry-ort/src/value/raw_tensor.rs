//! The pointer, dtype, shape and device of a numeric `OrtValue`.
#![allow(unsafe_code)]

use std::ffi::c_void;

use dlferry_bridge::{DType, Device, RawParts, Result, internal::Size};

use super::elements;
use crate::{
    api::{get, sys},
    device::memory_info,
};

/// The contiguous memory of a numeric tensor, which may be uninitialized.
#[derive(Clone, Copy)]
pub(crate) struct RawTensor<'a> {
    pub data: *mut c_void,
    pub dtype: DType,
    pub shape: &'a [i64],
    pub device: Device,
    pub nbytes: usize,
}

impl<'a> RawTensor<'a> {
    /// # Safety
    /// `value` must be a tensor that is valid during `'a`.
    pub unsafe fn from_value(value: *const sys::OrtValue) -> Result<Self> {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            let (code, shape) = elements::get_type_and_shape(value)?;
            Self::from_typed_value(value, code, shape)
        }
    }

    /// # Safety
    /// `value` must be a valid tensor with the element type `code` and with `shape`.
    #[inline]
    pub unsafe fn from_typed_value(
        value: *const sys::OrtValue,
        code: i32,
        shape: &'a [i64],
    ) -> Result<Self> {
        let dtype = elements::decode_dtype(code)?;
        let nbytes = Size::from_shape(shape, dtype.bits())?.nbytes;
        // SAFETY: the caller upholds this function's contract.
        let (device, data) =
            unsafe { (memory_info::get_value_device(value)?, get!(GetTensorData(value))?) };
        Ok(Self { data: data.cast_mut(), dtype, shape, device, nbytes })
    }

    #[inline]
    pub fn to_parts(self) -> RawParts<'a> {
        RawParts::new(self.data, self.dtype, self.shape).device(self.device)
    }
}
