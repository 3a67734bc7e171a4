//! The pending edits of a `Model`, which Python stores until the model is used.
//!
//! A new weight is a tensor, or a function that creates one. A function is called only when its
//! weight is needed, so that a save has few weights in memory at a time. A function may reuse one
//! array for the next weight, so this module also decides whether a result must be copied.
#![allow(unsafe_code)]

use dlferry::{Device, ErrorKind, ModelEditor, Result, Value};
use dlferry_bridge::{
    intern,
    internal::{python::detach_if_large, to_read_only},
};
use dlferry_codec::internal::Ownership;
use pyo3::{ffi, prelude::*, types::PyDict};

use crate::{
    arguments::extract_text,
    errors::{add_context, from_exception},
    tensor::{
        from_python::{AnyTensor, as_retained_tensor},
        numeric::PyTensor,
        to_python::to_python,
    },
};

/// The edits, which Python passes as a pair of dicts. The first maps a weight's name to a tensor,
/// to a function without arguments that creates one, or to None if it is deleted. The second maps a
/// metadata key to its new value, or to None.
pub(crate) struct PyEdits(pub ModelEditor<'static>);

impl FromPyObject<'_, '_> for PyEdits {
    type Error = PyErr;

    fn extract(pair: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (weights, metadata): (Bound<'_, PyDict>, Bound<'_, PyDict>) = pair.extract()?;
        let mut editor = ModelEditor::new();
        for (name, source) in weights.copy()? {
            let name = extract_text(&name, "a weight's name")?;
            if source.is_none() {
                editor.remove_weight(name);
            } else if let Ok(wrapper) = source.cast_exact::<PyTensor>()
                && let tensor = &*wrapper.get().tensor
                && tensor.device() == Device::CPU
                && tensor.is_readonly()
            {
                // Such a tensor is already a weight, so using it does not need the GIL.
                editor.set_weight(name, tensor.clone());
            } else {
                let source = source.unbind();
                editor.set_weight_source(name.clone(), move || compute_value(&name, &source));
            }
        }
        for (key, value) in metadata.copy()? {
            let key = extract_text(&key, "a key of the metadata")?;
            if value.is_none() {
                editor.remove_metadata(key);
            } else {
                editor.set_metadata(&key, extract_text(&value, &format!("the metadata {key:?}"))?);
            }
        }
        Ok(Self(editor))
    }
}

/// Computes the new value of the weight `name`. An exception is stored as the error's source, for
/// [`reraise_source`] to raise unchanged.
fn compute_value(name: &str, source: &Py<PyAny>) -> Result<(Value, Ownership)> {
    Python::attach(|py| {
        py.check_signals()
            .and_then(|()| evaluate_source(source.bind(py)))
            .map_err(|exception| add_context(py, exception, "weight", name))
    })
    .map_err(|exception| from_exception(ErrorKind::Cancelled, exception))
}

/// Raises the exception from the weight's function if there is one, and otherwise the error itself.
pub(crate) fn reraise_source<T>(py: Python<'_>, result: Result<T>) -> PyResult<T> {
    result.map_err(|error| {
        let source = std::error::Error::source(&error);
        match source.and_then(|source| source.downcast_ref::<PyErr>()) {
            Some(exception) => exception.clone_ref(py),
            None => error.into(),
        }
    })
}

fn evaluate_source(source: &Bound<'_, PyAny>) -> PyResult<(Value, Ownership)> {
    let (array, ownership) = if source.is_callable() {
        let result = source.call0()?;
        let ownership =
            if is_safe_from_writes(&result)? { Ownership::Owned } else { Ownership::Borrowed };
        (result, ownership)
    } else {
        (source.clone(), Ownership::Shared)
    };
    match as_weight(&array)? {
        AnyTensor::Numbers(numbers) if !numbers.tensor.device().is_host() => {
            Ok((numbers.to_host_tensor(source.py())?.into(), Ownership::Owned))
        }
        host_tensor => Ok((host_tensor.into_value(), ownership)),
    }
}

/// Returns whether a function's result cannot be overwritten. The function may reuse the array for
/// the next weight, unless the caller has the only reference to it and to the array that owns its
/// memory. A read-only `dlferry.Tensor` is assumed to be a weight or a view of one, which
/// [`compute_weight`] makes immutable.
fn is_safe_from_writes(result: &Bound<'_, PyAny>) -> PyResult<bool> {
    if let Ok(wrapper) = result.cast_exact::<PyTensor>() {
        return Ok(wrapper.get().tensor.is_readonly());
    }
    let py = result.py();
    let mut array = result.clone();
    // An unshared array has two references: `array`, and either the caller's or that of the view
    // whose base it is.
    // SAFETY: the object is live.
    while unsafe { ffi::Py_REFCNT(array.as_ptr()) } == 2
        && array.get_type().fully_qualified_name()? == "numpy.ndarray"
    {
        let base = array.getattr(intern!(py, "base"))?;
        if base.is_none() {
            return array
                .getattr(intern!(py, "flags"))?
                .getattr(intern!(py, "owndata"))?
                .is_truthy();
        }
        array = base;
    }
    Ok(false)
}

/// Calls `function`, and returns its result as an immutable weight in host memory.
#[pyfunction(name = "_compute_weight")]
pub(crate) fn compute_weight<'py>(function: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let py = function.py();
    let value = match evaluate_source(function)? {
        (Value::Tensor(borrowed), Ownership::Borrowed) => {
            to_read_only(&detach_if_large(py, borrowed.nbytes(), || borrowed.deep_copy())?).into()
        }
        (Value::Tensor(tensor), _) => to_read_only(&tensor).into(),
        (strings, _) => strings,
    };
    to_python(py, value)
}

/// Converts `x` to a weight: a read-only tensor of a dtype that ONNX supports.
#[pyfunction(name = "_as_weight")]
pub(crate) fn as_weight(x: &Bound<'_, PyAny>) -> PyResult<AnyTensor> {
    let mut weight = as_retained_tensor(x, None)?;
    if let AnyTensor::Numbers(numbers) = &mut weight {
        numbers.tensor.dtype().to_onnx()?;
        *numbers = to_read_only(&numbers.tensor).into();
    }
    Ok(weight)
}
