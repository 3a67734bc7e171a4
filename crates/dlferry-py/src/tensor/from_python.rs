//! Converts Python objects to tensors and values: `from_dlpack`, `as_tensor`, and a run's inputs.
//!
//! An array of any library is shared whenever its memory layout allows. Python numbers, strings and
//! lists have no dtype, so they are converted only where a model declares one.

use dlferry::{CopyPolicy, CopyReason, Error, ErrorKind, MapKey, Value, ValueType};
use dlferry_bridge::internal::python::{self, CallGuard, ImportOptions, ImportResult};
use pyo3::{
    prelude::*,
    types::{PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple},
};

use crate::{
    errors::{get_type_name, raise},
    io::decode,
    tensor::{from_list, numeric::PyTensor, strings::PyStringTensor},
};

/// A `dlferry.Tensor` or a `dlferry.StringTensor`.
#[derive(IntoPyObject)]
pub(crate) enum AnyTensor {
    Numbers(PyTensor),
    Strings(PyStringTensor),
}

impl AnyTensor {
    #[inline]
    fn from_value(value: Value) -> PyResult<Self> {
        Ok(match value {
            Value::Strings(strings) => Self::Strings(PyStringTensor(strings)),
            numbers => Self::Numbers(numbers.into_tensor()?.into()),
        })
    }

    pub fn into_value(self) -> Value {
        match self {
            Self::Numbers(numbers) => numbers.tensor.clone().into(),
            Self::Strings(strings) => strings.0.into(),
        }
    }

    /// Converts to a value in host memory.
    pub fn into_host_value(self, py: Python<'_>) -> PyResult<Value> {
        match self {
            Self::Numbers(numbers) => numbers.to_host_tensor(py).map(Value::Tensor),
            strings => Ok(strings.into_value()),
        }
    }
}

/// Import an array through DLPack, sharing its memory.
///
/// Args:
///     x: An object with `__dlpack__`, or a DLPack capsule. A read-only array stays read-only.
///     copy: True always copies, and False never does. By default `x` is copied only if it is
///         misaligned, or is a lazily conjugated or negated PyTorch tensor.
///
/// Returns:
///     A `Tensor` on the device of `x`.
///
/// Raises:
///     BufferError: The export fails, or `copy` is False and a copy is required.
///     TypeError: `x` does not support DLPack, or is a masked array.
#[pyfunction]
#[pyo3(signature = (x, *, copy=None))]
pub(crate) fn from_dlpack(x: &Bound<'_, PyAny>, copy: Option<bool>) -> PyResult<PyTensor> {
    let _guard = CallGuard::start(x.py());
    let import = ImportOptions::new(copy);
    let tensor = match x.cast_exact::<PyTensor>() {
        Ok(wrapper) => Some(python::reimport_tensor(x.py(), &wrapper.get().tensor, import)?),
        Err(_) => python::from_dlpack(x, import)?,
    };
    let Some(tensor) = tensor else {
        let name = get_type_name(x);
        raise!(ArgumentType, "{name} has no __dlpack__ and is not a DLPack capsule; try as_tensor");
    };
    python::forbid_resize(x, &tensor)?;
    Ok(tensor.into())
}

/// Import any kind of array, sharing its memory where possible.
///
/// Args:
///     x: Any object that `from_dlpack` accepts, a NumPy scalar, an ml_dtypes array, an array in
///         either byte order, a field view, an object with the buffer protocol or `__array__`, an
///         `onnx.TensorProto`, an onnx-ir tensor, or a string array.
///     copy: True always copies, and False never does. By default `x` is copied only if required.
///
/// Returns:
///     A `Tensor`, or a `StringTensor` for strings.
///
/// Raises:
///     BufferError: The export fails, or `copy` is False and a copy is required.
///     TypeError: `x` is not an array, has an unsupported dtype, or has a mask or nulls.
#[pyfunction(name = "as_tensor")]
#[pyo3(signature = (x, *, copy=None))]
pub(crate) fn as_retained_tensor(x: &Bound<'_, PyAny>, copy: Option<bool>) -> PyResult<AnyTensor> {
    let _guard = CallGuard::start(x.py());
    let tensor = as_tensor(x, copy)?;
    if let AnyTensor::Numbers(numbers) = &tensor {
        python::forbid_resize(x, &numbers.tensor)?;
    }
    Ok(tensor)
}

/// Imports `x` like [`as_retained_tensor`], for a tensor that is dropped before the call returns.
pub(crate) fn as_tensor(x: &Bound<'_, PyAny>, copy: Option<bool>) -> PyResult<AnyTensor> {
    as_tensor_for_stream(x, copy, None)
}

/// Imports `x` like [`as_tensor`]. `stream` waits for pending writes if `x` is on a device.
#[inline]
pub(crate) fn as_tensor_for_stream(
    x: &Bound<'_, PyAny>,
    copy: Option<bool>,
    stream: Option<usize>,
) -> PyResult<AnyTensor> {
    AnyTensor::from_value(import_tensor(x, ImportOptions { stream, ..ImportOptions::new(copy) })?)
}

/// Imports an array as a [`Value::Tensor`] or a [`Value::Strings`].
#[inline]
fn import_tensor(x: &Bound<'_, PyAny>, import: ImportOptions) -> PyResult<Value> {
    let py = x.py();
    let get_copy_argument =
        || (import.copy != CopyPolicy::IfNeeded).then_some(import.copy == CopyPolicy::Always);
    let _guard = CallGuard::start(py);
    if let Ok(wrapper) = x.cast_exact::<PyTensor>() {
        return Ok(python::reimport_tensor(py, &wrapper.get().tensor, import)?.into());
    }
    if let Ok(wrapper) = x.cast_exact::<PyStringTensor>() {
        return Ok(wrapper.get().0.clone().into());
    }
    let converted = match python::import_array(x, import)? {
        ImportResult::Tensor(tensor) => return Ok(tensor.into()),
        ImportResult::Strings(array) => {
            if import.copy == CopyPolicy::Never {
                let message = "a copy is needed but not allowed: strings cannot be shared";
                return Err(
                    Error::new(ErrorKind::CopyRequired(CopyReason::TypedField), message).into()
                );
            }
            return Ok(python::from_string_array(&array)?.into());
        }
        ImportResult::OnnxIr => py
            .import("dlferry._ir_tensors")?
            .call_method1("from_ir_tensor", (x, get_copy_argument()))?,
        ImportResult::NotAnArray if decode::is_tensor_message(x)? => {
            decode::decode(x, None, get_copy_argument())?
        }
        ImportResult::NotAnArray => {
            raise!(ArgumentType, "expected an array, but got {}", get_type_name(x))
        }
    };
    import_tensor(&converted, ImportOptions { stream: import.stream, ..ImportOptions::new(None) })
}

/// Converts an array, a list of arrays or None, for an input without a declared type.
pub(crate) fn as_undeclared_value(object: &Bound<'_, PyAny>) -> PyResult<Value> {
    as_value(object, &ValueType::Unknown, ImportOptions::new(CopyPolicy::IfNeeded))
}

/// Converts `object` for an input of type `declared_type`. `import` applies to numeric arrays.
#[inline]
pub(crate) fn as_value(
    object: &Bound<'_, PyAny>,
    declared_type: &ValueType,
    import: ImportOptions,
) -> PyResult<Value> {
    let is_list = object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>();
    let is_scalar = || {
        object.is_instance_of::<PyInt>()
            || object.is_exact_instance_of::<PyFloat>()
            || object.is_instance_of::<PyString>()
    };
    Ok(match declared_type {
        _ if object.is_none() => Value::None,
        ValueType::Optional(inner) => as_value(object, inner, import)?,
        // As in onnxruntime, plain Python values take the declared dtype.
        ValueType::Tensor(dtype, _) if is_list || is_scalar() => {
            from_list::convert_numbers(object, *dtype)?
        }
        ValueType::Strings(_) if is_list || is_scalar() || object.is_instance_of::<PyBytes>() => {
            from_list::convert_strings(object)?.into()
        }
        ValueType::Sequence(item) if is_list => convert_sequence(object, item, import)?,
        ValueType::Unknown if is_list => convert_sequence(object, declared_type, import)?,
        ValueType::Map(_, value_type) if object.is_instance_of::<PyDict>() => {
            convert_map(object.cast()?, value_type, import)?
        }
        ValueType::Strings(_) => import_tensor(object, ImportOptions::new(None))?,
        _ => import_tensor(object, import)?,
    })
}

fn convert_sequence(
    items: &Bound<'_, PyAny>,
    declared_type: &ValueType,
    import: ImportOptions,
) -> PyResult<Value> {
    // A list may contain itself, so the conversion recurses only as deep as the declared type.
    let convert_item = |item: Bound<'_, PyAny>| match declared_type {
        ValueType::Unknown => import_tensor(&item, import),
        _ => as_value(&item, declared_type, import),
    };
    let mut values = Vec::new();
    for item in items.try_iter()? {
        values.push(convert_item(item?)?);
    }
    Ok(Value::Sequence(values))
}

fn convert_map(
    dict: &Bound<'_, PyDict>,
    declared_type: &ValueType,
    import: ImportOptions,
) -> PyResult<Value> {
    let convert_entry = |(key, value)| {
        Ok((extract_map_key(&key)?, as_value(&to_builtin_float(value), declared_type, import)?))
    };
    dict.copy()?.iter().map(convert_entry).collect::<PyResult<_>>().map(Value::Map)
}

/// Converts a subclass of `float`, such as NumPy's float64, to `float`, as onnxruntime does in a
/// map.
fn to_builtin_float(value: Bound<'_, PyAny>) -> Bound<'_, PyAny> {
    match value.cast::<PyFloat>() {
        Ok(float) => PyFloat::new(value.py(), float.value()).into_any(),
        Err(_) => value,
    }
}

fn extract_map_key(key: &Bound<'_, PyAny>) -> PyResult<MapKey> {
    match key.cast::<PyString>() {
        Ok(text) => Ok(MapKey::String(text.to_str()?.into())),
        Err(_) => key.extract().map(MapKey::Int),
    }
}
