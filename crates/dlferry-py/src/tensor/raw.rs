//! The tensor operations that `dlferry.onnxruntime` needs for `OrtValue` and `IOBinding`.
#![allow(unsafe_code)]

use dlferry::{Access, CopyPolicy, DType, RawParts, Tensor};
use dlferry_bridge::internal::python::CallGuard;
use dlferry_ort::internal::overwrite_elements;
use pyo3::prelude::*;

use crate::{
    arguments::parse_device, errors::raise, session::node_arg::format_element_type,
    tensor::numeric::PyTensor,
};

/// Lists the ONNX code, the name, and the name in operator schemas of each ONNX dtype.
#[pyfunction(name = "_list_onnx_dtypes")]
pub(crate) fn list_onnx_dtypes() -> Vec<(i32, String, String)> {
    let describe_dtype = |dtype: DType| {
        Some((dtype.to_onnx().ok()?, dtype.to_string(), format_element_type(Some(dtype))))
    };
    DType::all().filter_map(describe_dtype).collect()
}

/// Creates a writable tensor over the packed elements at `address`, which keeps `owner` alive.
#[pyfunction(name = "_from_address")]
pub(crate) fn from_address(
    address: usize,
    dtype: &str,
    shape: Vec<i64>,
    device: &Bound<'_, PyAny>,
    owner: Py<PyAny>,
) -> PyResult<PyTensor> {
    let data = std::ptr::with_exposed_provenance(address);
    let parts = RawParts::new(data, dtype.parse()?, &shape).device(parse_device(device)?);
    // SAFETY: as in onnxruntime's `IOBinding`, the program guarantees that the memory is valid.
    Ok(unsafe { Tensor::from_raw_parts(parts, Access::Writable, owner, CopyPolicy::Never)? }.into())
}

/// Copies the bytes of `source` into `target`. Either may be on a device.
#[pyfunction(name = "_overwrite_tensor")]
pub(crate) fn overwrite_tensor(
    py: Python<'_>,
    target: &PyTensor,
    source: &PyTensor,
) -> PyResult<()> {
    let (target, source) = (&target.tensor, &source.tensor);
    if !source.is_contiguous() || source.is_padded() || source.nbytes() != target.nbytes() {
        raise!(
            InvalidArgument,
            "expected {} contiguous, packed bytes for {}{:?}, got {}{:?}",
            target.nbytes(),
            target.dtype(),
            target.shape(),
            source.dtype(),
            source.shape()
        );
    }
    // SAFETY: concurrent access from other Python threads is the caller's responsibility.
    let overwrite = || unsafe { overwrite_elements(source, target) };
    Ok(CallGuard::start(py).detach(py, overwrite)?)
}
