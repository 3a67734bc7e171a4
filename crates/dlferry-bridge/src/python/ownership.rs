//! Acquires and releases the tensor that a Python object wraps.

use pyo3::prelude::*;

use super::errors::with_saved_exception;
use crate::{CopyPolicy, DType, Tensor};

/// Marks `tensor` as writable for every consumer, unless it is read-only. Call this before wrapping
/// `tensor` in a Python object.
#[inline]
pub fn make_writable_if_unshared(tensor: Tensor) -> Tensor {
    if tensor.is_readonly() {
        return tensor;
    }
    tensor.into_writable(CopyPolicy::Never).expect("the tensor is not read-only")
}

/// Drops `tensor` immediately if an exception is pending, saving that exception so that the deleter
/// cannot clear it. Call this in the `drop` of the Python object that wraps `tensor`.
#[inline]
pub fn release_tensor(tensor: &mut Tensor) {
    Python::try_attach(|py| {
        if PyErr::occurred(py)
            && let Ok(empty) = Tensor::zeros(DType::UINT8, &[0])
        {
            with_saved_exception(py, || *tensor = empty);
        }
    });
}
