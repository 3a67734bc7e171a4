//! Converts node attributes to and from Python objects.

use dlferry::{Attribute, Attributes, Value};
use dlferry_bridge::internal::to_read_only;
use pyo3::{
    IntoPyObjectExt,
    prelude::*,
    types::{PyBytes, PyDict, PyList, PyString, PyTuple},
};

use crate::{
    errors::{get_type_name, raise},
    tensor::{from_python::as_tensor, to_python::to_python},
};

/// Returns a dict of the attributes in `names` that the node has. Strings are returned as bytes.
pub(crate) fn read_attributes<'py>(
    py: Python<'py>,
    attributes: &Attributes<'_>,
    names: &[String],
) -> PyResult<Bound<'py, PyDict>> {
    let attribute_dict = PyDict::new(py);
    for name in names {
        let value = match attributes.find(name)? {
            Some(Attribute::Float(value)) => value.into_bound_py_any(py),
            Some(Attribute::Int(value)) => value.into_bound_py_any(py),
            Some(Attribute::String(value)) => value.into_bound_py_any(py),
            Some(Attribute::Floats(values)) => values.into_bound_py_any(py),
            Some(Attribute::Ints(values)) => values.into_bound_py_any(py),
            Some(Attribute::Strings(values)) => values.into_bound_py_any(py),
            // Every run of a node shares the attribute, so it is read-only.
            Some(Attribute::Tensor(tensor)) => to_python(py, to_read_only(&tensor).into()),
            Some(Attribute::StringTensor(strings)) => to_python(py, strings.into()),
            Some(other) => {
                raise!(Unsupported, "attribute {name:?} has an unsupported type: {other:?}")
            }
            None => continue,
        };
        attribute_dict.set_item(name, value?)?;
    }
    Ok(attribute_dict)
}

/// Converts a number, a string, a list of either, or an array.
pub(crate) fn from_python(object: &Bound<'_, PyAny>) -> PyResult<Attribute> {
    if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
        return convert_list(&object.try_iter()?.collect::<PyResult<Vec<_>>>()?);
    }
    if let Some(attribute) = convert_scalar(object)? {
        return Ok(attribute);
    }
    match as_tensor(object, None)?.into_host_value(object.py())? {
        Value::Strings(strings) => Ok(strings.into()),
        value => Ok(value.into_tensor()?.into()),
    }
}

/// Converts one number or string. Returns `None` for any other object.
fn convert_scalar(object: &Bound<'_, PyAny>) -> PyResult<Option<Attribute>> {
    if let Ok(text) = object.cast::<PyString>() {
        return Ok(Some(text.to_str()?.into()));
    }
    if let Ok(bytes) = object.cast::<PyBytes>() {
        return Ok(Some(bytes.as_bytes().to_vec().into()));
    }
    // The classes of `numbers` include NumPy's scalars, but not its arrays of rank 0.
    let is_number = |class| object.is_instance(&object.py().import("numbers")?.getattr(class)?);
    if is_number("Integral")? {
        return Ok(Some(Attribute::Int(object.extract()?)));
    }
    if is_number("Real")? {
        return Ok(Some(Attribute::Float(object.extract()?)));
    }
    Ok(None)
}

/// Converts a list of ints, floats or strings. One float among ints makes them all floats.
fn convert_list(items: &[Bound<'_, PyAny>]) -> PyResult<Attribute> {
    let (mut ints, mut floats, mut strings) = (Vec::new(), Vec::new(), Vec::new());
    for item in items {
        match convert_scalar(item)? {
            Some(Attribute::Int(value)) if strings.is_empty() => {
                ints.push(value);
                floats.push(value as f32);
            }
            Some(Attribute::Float(value)) if strings.is_empty() => floats.push(value),
            Some(Attribute::String(value)) if floats.is_empty() => strings.push(value),
            _ => raise!(
                ArgumentType,
                "expected all numbers or all strings, but got {}",
                get_type_name(item)
            ),
        }
    }
    if ints.len() == items.len() {
        Ok(ints.into())
    } else if floats.len() == items.len() {
        Ok(floats.into())
    } else {
        Ok(strings.into())
    }
}
