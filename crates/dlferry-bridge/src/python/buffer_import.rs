//! Imports tensors and bytes through Python's buffer protocol.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_int},
    slice,
};

use pyo3::{ffi, prelude::*};

use super::gil::detach_if_large;
use crate::{Access, ByteOrder, CopyPolicy, CopyReason, DType, RawParts, Result, Tensor, bail};

/// A view of an object's memory, which may be dropped on any thread and at any time.
pub struct Buffer(Box<ffi::Py_buffer>);

// SAFETY: the view is only read, and is released with the GIL held.
unsafe impl Send for Buffer {}

impl Buffer {
    /// Requests a contiguous byte view of `object`.
    pub fn new_contiguous(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::from_object(object, ffi::PyBUF_SIMPLE)
    }

    /// Returns whether `object` supports the buffer protocol.
    pub fn is_supported_by(object: &Bound<'_, PyAny>) -> bool {
        // SAFETY: the object is live.
        unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) != 0 }
    }

    fn from_object(object: &Bound<'_, PyAny>, flags: c_int) -> PyResult<Self> {
        // The view is boxed before it is filled, because it may point into itself.
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: `object` is live, and `view` is exclusively owned.
        match unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *view, flags) } {
            0 => Ok(Self(view)),
            _ => Err(PyErr::fetch(object.py())),
        }
    }

    /// Returns whether the memory is writable.
    pub fn access(&self) -> Access {
        if self.0.readonly == 0 { Access::Writable } else { Access::Protected }
    }

    /// Copies the view's shape or strides. Returns `None` if `values` is null.
    ///
    /// # Safety
    /// `values` must be this view's `shape` or `strides`.
    unsafe fn read_dims(&self, values: *const isize) -> Option<Vec<i64>> {
        if values.is_null() {
            return None;
        }
        // SAFETY: a shape or strides that is not null has `ndim` entries.
        let values = unsafe { slice::from_raw_parts(values, self.0.ndim as usize) };
        Some(values.iter().map(|&value| value as i64).collect())
    }

    /// Parses the view's format string into a dtype and a byte order.
    fn parse_format(&self) -> Result<(DType, ByteOrder)> {
        let format = if self.0.format.is_null() {
            c"B"
        } else {
            // SAFETY: a format that is not null is a C string.
            unsafe { CStr::from_ptr(self.0.format) }
        };
        let (order, code) = match format.to_bytes() {
            [b'<', code @ ..] => (ByteOrder::Little, code),
            [b'>' | b'!', code @ ..] => (ByteOrder::Big, code),
            [b'@' | b'=' | b'^', code @ ..] | code => (ByteOrder::HOST, code),
        };
        let kind = match code {
            b"?" => return Ok((DType::BOOL, order)),
            b"b" | b"h" | b"i" | b"l" | b"q" | b"n" => "int",
            b"B" | b"H" | b"I" | b"L" | b"Q" | b"N" | b"c" => "uint",
            b"e" | b"f" | b"d" => "float",
            b"Zf" | b"Zd" | b"F" | b"D" => "complex",
            _ => bail!(DType, "expected a buffer with a numeric format, got format {format:?}"),
        };
        Ok((format!("{kind}{}", self.0.itemsize * 8).parse()?, order))
    }

    fn into_tensor(
        self,
        element_type: Option<(DType, ByteOrder)>,
        copy: CopyPolicy,
    ) -> Result<Tensor> {
        let (dtype, order) = match element_type {
            Some(element_type) => element_type,
            None => self.parse_format()?,
        };
        if self.0.itemsize as usize != dtype.bits().div_ceil(8) {
            bail!(
                DType,
                "buffer item size of {} bytes does not match {dtype}: expected {}",
                self.0.itemsize,
                dtype.bits().div_ceil(8)
            );
        }
        // SAFETY: the pointers are the `shape` and `strides` of this view.
        let (shape, strides) =
            unsafe { (self.read_dims(self.0.shape), self.read_dims(self.0.strides)) };
        let shape = shape.unwrap_or_default();
        let mut parts = RawParts::new(self.0.buf, dtype, &shape).byte_order(order).padded(true);
        if let Some(strides) = &strides {
            parts = parts.byte_strides(strides);
        }
        // Most consumers ignore DLPack's flag for padded elements, so the import packs them.
        let must_pack = dtype.is_sub_byte() && self.0.len > 0;
        let copy = if copy.must_copy(must_pack.then_some(CopyReason::Packing))? {
            CopyPolicy::Always
        } else {
            copy
        };
        let access = self.access();
        // SAFETY: the exporter guarantees that the memory is valid until the view is released.
        let tensor = unsafe { Tensor::from_raw_parts(parts, access, self, copy)? };
        if tensor.is_padded() { tensor.contiguous(copy) } else { Ok(tensor) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        if self.0.len == 0 {
            return &[];
        }
        // SAFETY: other modules get a view only from `new_contiguous`: `len` bytes at `buf`.
        unsafe { slice::from_raw_parts(self.0.buf.cast(), self.0.len as usize) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: `from_object` filled the view. After finalization, nothing needs to be released.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&mut *self.0) });
    }
}

/// Imports the buffer of `object`. `element_type`, if given, overrides the buffer's format.
pub(super) fn from_buffer(
    object: &Bound<'_, PyAny>,
    element_type: Option<(DType, ByteOrder)>,
    copy: CopyPolicy,
) -> PyResult<Tensor> {
    let buffer = Buffer::from_object(object, ffi::PyBUF_RECORDS_RO)?;
    Ok(detach_if_large(object.py(), buffer.0.len as usize, || {
        buffer.into_tensor(element_type, copy)
    })?)
}
