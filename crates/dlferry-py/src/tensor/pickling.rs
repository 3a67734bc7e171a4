//! Converts a tensor to and from packed little-endian bytes, for pickle and onnx-ir.
#![allow(unsafe_code)]

use dlferry::{Access, ByteOrder, Bytes, CopyPolicy, DType, RawParts, Tensor};
use dlferry_bridge::internal::python::{Buffer, detach_if_large};
use pyo3::{
    prelude::*,
    types::{PyBytes, PyMemoryView},
};

use crate::tensor::numeric::PyTensor;

/// Returns the bytes of `source` as a memoryview, sharing its memory where possible.
#[pyfunction(name = "_to_bytes")]
pub(crate) fn to_bytes<'py>(
    py: Python<'py>,
    source: &PyTensor,
) -> PyResult<Bound<'py, PyMemoryView>> {
    source.to_memoryview(py)
}

/// Unpickles a tensor. Stored pickles reference this function, so its name and signature are fixed.
#[pyfunction(name = "_rebuild_tensor")]
pub(crate) fn rebuild_tensor(
    payload: &Bound<'_, PyAny>,
    dtype: (u8, u8, u16),
    shape: Vec<i64>,
) -> PyResult<PyTensor> {
    let dtype = DType::from_dlpack(dtype.0, dtype.1, dtype.2)?;
    import_payload(payload, dtype, &shape, CopyPolicy::IfNeeded, None)
}

/// Unpickles a tensor of protocol 4 or lower, which can store only `bytes` without an extra copy.
/// Stored pickles reference this function, so its name and signature are fixed.
#[pyfunction(name = "_rebuild_writable_tensor")]
pub(crate) fn rebuild_writable_tensor(
    payload: &Bound<'_, PyBytes>,
    dtype: (u8, u8, u16),
    shape: Vec<i64>,
) -> PyResult<PyTensor> {
    // Like NumPy, the tensor adopts the object, which only the unpickler uses. Python may share
    // a short one with other code.
    const MIN_ADOPTED_BYTES: usize = 1024;
    let is_short = payload.as_bytes().len() < MIN_ADOPTED_BYTES;
    let copy = if is_short { CopyPolicy::Always } else { CopyPolicy::IfNeeded };
    let dtype = DType::from_dlpack(dtype.0, dtype.1, dtype.2)?;
    import_payload(payload, dtype, &shape, copy, Some(Access::Writable))
}

#[pyfunction(name = "_from_bytes")]
pub(crate) fn from_bytes(
    payload: &Bound<'_, PyAny>,
    dtype: &str,
    shape: Vec<i64>,
    copy: Option<bool>,
) -> PyResult<PyTensor> {
    import_payload(payload, dtype.parse()?, &shape, copy.into(), None)
}

/// Creates a tensor from the bytes of `payload`. `access` defaults to that of `payload`.
fn import_payload(
    payload: &Bound<'_, PyAny>,
    dtype: DType,
    shape: &[i64],
    copy: CopyPolicy,
    access: Option<Access>,
) -> PyResult<PyTensor> {
    let buffer = Buffer::new_contiguous(payload)?;
    let access = access.unwrap_or(buffer.access());
    let bytes = Bytes::from_owner(buffer);
    let rebuild = || {
        let tensor = Tensor::from_bytes(bytes.clone(), dtype, shape, ByteOrder::Little, copy)?;
        let is_copy = tensor.data_ptr() != bytes.as_ptr().cast() && !tensor.is_empty();
        if is_copy {
            return Ok(tensor);
        }
        // A tensor created from `Bytes` is read-only, so it is rewrapped with the buffer's access.
        let parts = RawParts::new(tensor.data_ptr(), dtype, shape);
        // SAFETY: `from_bytes` validated these parts, and the buffer or its only user grants `access`.
        unsafe { Tensor::from_raw_parts(parts, access, tensor, CopyPolicy::Never) }
    };
    Ok(detach_if_large(payload.py(), bytes.len(), rebuild)?.into())
}
