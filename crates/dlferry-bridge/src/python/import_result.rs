//! The result of importing a Python object as an array.

use pyo3::prelude::*;

use crate::Tensor;

/// The kind of array that an object was recognized as.
pub enum ImportResult<'py> {
    /// An array of numbers.
    Tensor(Tensor),
    /// A NumPy array of strings or objects.
    Strings(Bound<'py, PyAny>),
    /// An onnx-ir tensor, which has not been read.
    OnnxIr,
    /// An object that supports none of the array protocols.
    NotAnArray,
}
