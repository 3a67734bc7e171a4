//! Converts dtypes to and from Python's `DTypeName`, which is in `_dtype.py`, and NumPy dtypes.

use std::sync::OnceLock;

use dlferry::DType;
use dlferry_bridge::{
    intern,
    internal::python::{self, CallGuard, LazyModule},
};
use pyo3::{prelude::*, types::PyString};

use crate::errors::raise;

static DTYPE: LazyModule = LazyModule::new("dlferry._dtype");

pub(crate) fn make_dtype_name(py: Python<'_>, name: impl ToString) -> PyResult<Bound<'_, PyAny>> {
    DTYPE.get(py)?.call_method1(intern!(py, "DTypeName"), (name.to_string(),))
}

/// Like [`make_dtype_name`], but caches the names of [`DType::all`].
pub(crate) fn get_dtype_name(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyAny>> {
    static NAMES: [OnceLock<Py<PyAny>>; 64] = [const { OnceLock::new() }; 64];
    let Some((_, cached)) = DType::all().zip(&NAMES).find(|(named, _)| *named == dtype) else {
        return make_dtype_name(py, dtype);
    };
    if let Some(name) = cached.get() {
        return Ok(name.bind(py).clone());
    }
    // No Python code runs while the cell is locked.
    make_dtype_name(py, dtype).inspect(|name| drop(cached.set(name.clone().unbind())))
}

/// Parses a dtype argument: a name, a built-in number type, or a NumPy, ml_dtypes or PyTorch dtype.
pub(crate) fn parse_dtype(dtype: &Bound<'_, PyAny>) -> PyResult<DType> {
    if let Ok(name) = dtype.cast::<PyString>() {
        return Ok(name.to_str()?.parse()?);
    }
    let py = dtype.py();
    let _guard = CallGuard::start(py);
    let name = DTYPE.get(py)?.call_method1(intern!(py, "_get_dtype_name"), (dtype,))?;
    if name.is_none() {
        raise!(
            ArgumentType,
            "dtype must be a name, or a NumPy or PyTorch dtype in native byte order, got {dtype:?}"
        );
    }
    parse_dtype(&name)
}

/// Returns the NumPy or ml_dtypes dtype for the dlferry dtype `name`.
#[pyfunction(name = "_get_numpy_dtype")]
pub(crate) fn get_numpy_dtype<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    let _guard = CallGuard::start(py);
    python::get_numpy_dtype(py, name)
}
