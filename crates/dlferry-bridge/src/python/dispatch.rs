//! Selects the protocol through which a Python object is imported.
//!
//! A plain NumPy array is read directly. For any other object DLPack is tried first, because it
//! supports every device. The array interfaces and the buffer protocol cover objects without
//! DLPack, and arrays that DLPack cannot describe.
//!
//! An onnx-ir tensor is detected before DLPack is tried. Its `__dlpack__` exports the storage
//! array, so a packed tensor would be imported as raw bytes, with an incorrect dtype and shape.

use pyo3::{
    exceptions::{PyBufferError, PyException},
    prelude::*,
    types::PyCapsule,
};

use super::{
    buffer_import::{Buffer, from_buffer},
    cuda_array::from_cuda_array,
    errors::OrBufferError,
    import::{ImportOptions, from_capsule, from_producer},
    import_result::ImportResult,
    numpy::{STRING_KINDS, from_array, from_ml_dtypes_array},
    numpy_abi::PlainArray,
    producer_types::ProducerType,
};
use crate::{CopyPolicy, intern};

/// Imports `object` through the first protocol that it supports: DLPack,
/// `__cuda_array_interface__`, `__array_interface__`, the buffer protocol, or `__array__`.
#[inline]
pub fn import_array<'py>(
    object: &Bound<'py, PyAny>,
    import: ImportOptions,
) -> PyResult<ImportResult<'py>> {
    if import.copy != CopyPolicy::Always
        && let Some(array) = PlainArray::from_object(object)
    {
        if let Some(tensor) = array.to_tensor(import.copy) {
            return tensor.map(ImportResult::Tensor).or_buffer_error();
        }
        if STRING_KINDS.as_bytes().contains(&array.kind) {
            return Ok(ImportResult::Strings(object.clone()));
        }
        if let Some(tensor) = from_ml_dtypes_array(array) {
            return tensor.map(ImportResult::Tensor).or_buffer_error();
        }
    }
    if object.is_exact_instance_of::<PyCapsule>() {
        return from_capsule(object, import).map(ImportResult::Tensor);
    }
    let producer_type = ProducerType::from_object(object)?;
    if producer_type.is_onnx_ir_tensor {
        return Ok(ImportResult::OnnxIr);
    }
    match from_producer(object, producer_type, import) {
        Ok(Some(tensor)) => Ok(ImportResult::Tensor(tensor)),
        Ok(None) => import_without_dlpack(object, import),
        Err(dlpack_error) => import_after_dlpack_error(object, import.copy, dlpack_error),
    }
}

fn import_without_dlpack<'py>(
    object: &Bound<'py, PyAny>,
    import: ImportOptions,
) -> PyResult<ImportResult<'py>> {
    let copy = import.copy;
    if let Some(tensor) = from_cuda_array(object, import)? {
        Ok(ImportResult::Tensor(tensor))
    } else if has_array_interface(object)? {
        from_array(object, copy)
    } else if Buffer::is_supported_by(object) {
        from_buffer(object, None, copy).map(ImportResult::Tensor)
    } else if object.hasattr(intern!(object.py(), "__array__"))? {
        from_array(object, copy)
    } else {
        Ok(ImportResult::NotAnArray)
    }
}

/// Tries NumPy's protocols on an object whose DLPack export failed with `dlpack_error`.
fn import_after_dlpack_error<'py>(
    object: &Bound<'py, PyAny>,
    copy: CopyPolicy,
    dlpack_error: PyErr,
) -> PyResult<ImportResult<'py>> {
    let py = object.py();
    if !dlpack_error.is_instance_of::<PyBufferError>(py) {
        return Err(dlpack_error);
    }
    if has_array_interface(object)? {
        return from_array(object, copy);
    }
    // An error from the producer has the producer's exception as its cause. An error without a
    // cause means that dlferry rejected the exported tensor, which another protocol would not fix.
    let is_rejected_by_dlferry = dlpack_error.cause(py).is_none();
    if is_rejected_by_dlferry || !object.hasattr(intern!(py, "__array__"))? {
        return Err(dlpack_error);
    }
    match from_array(object, copy) {
        // The DLPack error is the more informative, but KeyboardInterrupt and SystemExit propagate.
        Err(error) if error.is_instance_of::<PyException>(py) => Err(dlpack_error),
        result => result,
    }
}

fn has_array_interface(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    object.hasattr(intern!(object.py(), "__array_interface__"))
}
