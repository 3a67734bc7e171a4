//! The public conversions from Python objects.

use pyo3::prelude::*;

use super::{
    dispatch::import_array,
    errors::get_type_name,
    import::{ImportOptions, reimport_tensor},
    import_result::ImportResult,
    numpy,
    shutdown::CallGuard,
    to_object::PyDlpackTensor,
};
use crate::{CopyPolicy, Tensor, error};

/// Imports an array of any library, or a DLPack capsule, as a tensor that shares its memory.
///
/// `object` may be anything with `__dlpack__`, the buffer protocol or `__array__`, including the
/// dtypes of ml_dtypes and either byte order. Extracting a [`Tensor`] calls this function with
/// [`CopyPolicy::IfNeeded`].
///
/// A device tensor stays on its device, whose default stream waits for pending writes to it.
///
/// # Errors
/// Raises `TypeError` if `object` is not a numeric array, or has a mask or nulls, and `BufferError`
/// if its export fails or `copy` forbids a required copy.
pub fn from_object(object: &Bound<'_, PyAny>, copy: CopyPolicy) -> PyResult<Tensor> {
    let import = ImportOptions::new(copy);
    let _guard = CallGuard::start(object.py());
    if let Ok(wrapper) = object.cast_exact::<PyDlpackTensor>() {
        return reimport_tensor(object.py(), &wrapper.get().0, import);
    }
    let result = match import_array(object, import)? {
        ImportResult::OnnxIr => numpy::from_array(object, copy)?,
        result => result,
    };
    match result {
        ImportResult::Tensor(tensor) => Ok(tensor),
        ImportResult::Strings(_) => {
            Err(error!(DType, "expected an array of numbers, but got strings or objects").into())
        }
        _ => {
            Err(error!(ArgumentType, "expected an array, but got {}", get_type_name(object)).into())
        }
    }
}

impl FromPyObject<'_, '_> for Tensor {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        from_object(&object, CopyPolicy::IfNeeded)
    }
}

/// Converts the array API's `copy` argument.
impl From<Option<bool>> for CopyPolicy {
    fn from(copy: Option<bool>) -> Self {
        match copy {
            None => Self::IfNeeded,
            Some(false) => Self::Never,
            Some(true) => Self::Always,
        }
    }
}
