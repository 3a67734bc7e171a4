//! Encodes, saves and loads a single tensor.

use std::path::PathBuf;

use dlferry::{Bytes, Value, ValueFile, ValueType};
use dlferry_bridge::internal::python::{detach_if_large, share_unicode_array};
use pyo3::{prelude::*, types::PyBytes};

use crate::{
    errors::issue_warnings,
    tensor::{from_python::as_tensor, to_python::to_python},
};

fn extract_host_value(x: &Bound<'_, PyAny>) -> PyResult<Value> {
    as_tensor(x, None)?.into_host_value(x.py())
}

/// Serialize an array as a TensorProto.
///
/// Args:
///     x: Any array that `as_tensor` accepts. A device tensor is copied to the host first.
///     name: The tensor's name in the message.
///
/// Returns:
///     The serialized message.
///
/// Raises:
///     TypeError: `x` is not an array, or ONNX has no type for its dtype.
///     ValueError: The message would exceed 2 GiB. Use `save_tensor` instead.
#[pyfunction]
#[pyo3(signature = (x, *, name=None))]
pub(crate) fn encode<'py>(
    x: &Bound<'py, PyAny>,
    name: Option<&str>,
) -> PyResult<Bound<'py, PyBytes>> {
    let py = x.py();
    let value = extract_host_value(x)?;
    let nbytes = value.as_tensor().map_or(0, |tensor| tensor.nbytes());
    let chunks = detach_if_large(py, nbytes, || {
        ValueFile::new(name.unwrap_or(""), &value, &ValueType::Unknown)?.to_chunks()
    })?;
    concatenate_chunks(py, &chunks)
}

/// Copies `chunks` into a new `bytes` object, which is not zeroed first.
#[allow(unsafe_code)]
fn concatenate_chunks<'py>(py: Python<'py>, chunks: &[Bytes]) -> PyResult<Bound<'py, PyBytes>> {
    let len: usize = chunks.iter().map(Bytes::len).sum();
    // SAFETY: a new bytes object may be written until it is shared, and the chunks fill it exactly.
    unsafe {
        let bytes = Bound::from_owned_ptr_or_err(
            py,
            pyo3::ffi::PyBytes_FromStringAndSize(std::ptr::null(), len as isize),
        )?;
        let start = pyo3::ffi::PyBytes_AsString(bytes.as_ptr()).cast::<std::mem::MaybeUninit<u8>>();
        let mut remaining = std::slice::from_raw_parts_mut(start, len);
        detach_if_large(py, len, || {
            for chunk in chunks {
                remaining
                    .as_mut_ptr()
                    .cast::<u8>()
                    .copy_from_nonoverlapping(chunk.as_ptr(), chunk.len());
                remaining = &mut std::mem::take(&mut remaining)[chunk.len()..];
            }
        });
        Ok(bytes.cast_into_unchecked())
    }
}

/// Load a file that contains one tensor.
///
/// Args:
///     path: A `.pb`, `.npy`, `.npz` or `.safetensors` file.
///     copy: With False, the tensor is a read-only mapping of the file, which must then not be
///         modified in place. Otherwise it is writable, and owns its memory.
///
/// Returns:
///     A `Tensor`, or a `StringTensor` for strings.
///
/// Raises:
///     BufferError: `copy` is False, and the data cannot be mapped.
///     OSError: The file cannot be read.
///     ValueError: The file is malformed, or does not contain exactly one tensor.
#[pyfunction]
#[pyo3(signature = (path, *, copy=None))]
pub(crate) fn load_tensor(
    py: Python<'_>,
    path: PathBuf,
    copy: Option<bool>,
) -> PyResult<Bound<'_, PyAny>> {
    to_python(py, py.detach(|| dlferry::load_value(path, copy.into()))?)
}

/// Write an array to a file, directly from its memory. The file is replaced atomically.
///
/// Args:
///     x: Any array that `as_tensor` accepts.
///     path: The file. Its extension selects the format: `.pb`, `.npy`, `.npz` or `.safetensors`,
///         and `.pb` if it is unknown. A `.pb` above 2 GiB gets a data file, with a warning.
///     name: The tensor's name in the file.
///
/// Raises:
///     OSError: The file cannot be written.
///     TypeError: `x` is not an array, or the format does not support its dtype.
#[pyfunction]
#[pyo3(signature = (x, path, *, name=None))]
pub(crate) fn save_tensor(x: &Bound<'_, PyAny>, path: PathBuf, name: Option<&str>) -> PyResult<()> {
    let py = x.py();
    let value = match share_unicode_array(x) {
        Some(strings) => strings.into(),
        None => extract_host_value(x)?,
    };
    let saved = py.detach(|| dlferry::save_value(&value, path, name.unwrap_or("")))?;
    issue_warnings(py, saved.warnings())
}
