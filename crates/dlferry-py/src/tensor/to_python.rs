//! Converts values to Python objects: tensors, lists for sequences, and dicts for maps.

use dlferry::{CopyPolicy, MapKey, Scalar, Value};
use dlferry_bridge::internal::python::{decode_string, detach_if_large};
use dlferry_ort::internal::ZipMap;
use pyo3::{
    IntoPyObjectExt,
    prelude::*,
    types::{PyDict, PyList},
};
use smallvec::SmallVec;

use crate::tensor::{numeric::PyTensor, strings::PyStringTensor};

/// Converts a stored value. A tensor that maps a file stays read-only.
pub(crate) fn to_python(py: Python<'_>, value: Value) -> PyResult<Bound<'_, PyAny>> {
    convert_value(py, value, &|leaf| wrap_tensor(py, leaf))
}

/// Converts a run's output. Its tensors are writable: an output that is listed twice is copied.
#[inline]
pub(crate) fn convert_run_output(py: Python<'_>, value: Value) -> PyResult<Bound<'_, PyAny>> {
    convert_value(py, value, &|leaf| match leaf {
        Value::Tensor(tensor) if tensor.is_readonly() && tensor.device().is_host() => {
            let copy =
                detach_if_large(py, tensor.nbytes(), || tensor.into_writable(CopyPolicy::IfNeeded));
            wrap_tensor(py, copy?.into())
        }
        leaf => wrap_tensor(py, leaf),
    })
}

#[inline]
fn wrap_tensor(py: Python<'_>, leaf: Value) -> PyResult<Bound<'_, PyAny>> {
    match leaf {
        Value::Strings(strings) => PyStringTensor(strings).into_bound_py_any(py),
        numbers => PyTensor::from(numbers.into_tensor()?).into_bound_py_any(py),
    }
}

/// Converts `value` to nested lists and dicts, calling `leaf` for each numeric or string tensor.
pub(crate) fn convert_value<'py>(
    py: Python<'py>,
    value: Value,
    leaf: &impl Fn(Value) -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    match value {
        Value::Tensor(_) | Value::Strings(_) => leaf(value),
        Value::Sequence(items) => {
            let items = items.into_iter().map(|item| convert_value(py, item, leaf));
            items.collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
        }
        Value::Map(entries) => {
            let map = PyDict::new(py);
            for (key, value) in entries {
                let value = match to_builtin_scalar(py, &value)? {
                    Some(scalar) => scalar,
                    None => convert_value(py, value, leaf)?,
                };
                map.set_item(convert_map_key(py, &key)?, value)?;
            }
            Ok(map.into_any())
        }
        _ => Ok(py.None().into_bound(py)),
    }
}

/// Converts the `scores` of a ZipMap output to a list with one dict for each row.
pub(crate) fn convert_zip_map<'py>(
    py: Python<'py>,
    zip_map: &ZipMap,
    scores: &Value,
) -> PyResult<Bound<'py, PyAny>> {
    let labels = zip_map.columns.iter().map(|(label, _)| convert_map_key(py, label));
    let labels: SmallVec<[_; 8]> = labels.collect::<PyResult<_>>()?;
    let dicts = PyList::empty(py);
    let mut previous: Option<Bound<'py, PyDict>> = None;
    for row in zip_map.split_rows(scores.as_tensor()?)? {
        // Overwriting the values of a copy is faster than inserting the labels.
        let dict = previous.map_or_else(|| Ok(PyDict::new(py)), |dict| dict.copy())?;
        for (label, (_, column)) in labels.iter().zip(&zip_map.columns) {
            dict.set_item(label, row[*column])?;
        }
        dicts.append(&dict)?;
        previous = Some(dict);
    }
    Ok(dicts.into_any())
}

fn convert_map_key<'py>(py: Python<'py>, key: &MapKey) -> PyResult<Bound<'py, PyAny>> {
    match key {
        MapKey::Int(key) => key.into_bound_py_any(py),
        MapKey::String(key) => decode_string(py, key),
    }
}

/// Converts a rank-0 map value to a Python number or string, as onnxruntime does.
fn to_builtin_scalar<'py>(py: Python<'py>, value: &Value) -> PyResult<Option<Bound<'py, PyAny>>> {
    match value {
        Value::Strings(strings) if strings.shape().is_empty() => {
            let Some(string) = strings.iter().next() else { return Ok(None) };
            decode_string(py, string).map(Some)
        }
        Value::Tensor(tensor) if tensor.shape().is_empty() => {
            let Ok(mut scalars) = tensor.scalars() else { return Ok(None) };
            match scalars.next() {
                Some(Scalar::Int(number)) => number.into_bound_py_any(py).map(Some),
                Some(Scalar::Float(number)) => number.into_bound_py_any(py).map(Some),
                _ => Ok(None),
            }
        }
        _ => Ok(None),
    }
}
