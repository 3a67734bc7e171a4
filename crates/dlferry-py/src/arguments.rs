//! Conversions of arguments that several functions share.

use std::path::PathBuf;

use dlferry::{Error, ErrorKind, ReadOptions, error};
use pyo3::{
    exceptions::PyTypeError,
    prelude::*,
    types::{PyMapping, PyString},
};

use crate::errors::{add_context_or_note, get_type_name, raise};

/// The items of any sequence except a `str`, which is a common mistake for a one-element list.
#[derive(Default)]
pub(crate) struct List<'py>(pub Vec<Bound<'py, PyAny>>);

impl<'py> FromPyObject<'_, 'py> for List<'py> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        if object.is_instance_of::<PyString>() {
            raise!(ArgumentType, "expected a list, such as [{}], got a str", object.repr()?);
        }
        object.extract().map(Self)
    }
}

/// Parses a size such as `5_000_000_000`, `5e9` or `"5GB"`. Any other value is an error of `kind`.
pub(crate) fn extract_byte_count(
    size: &Bound<'_, PyAny>,
    keyword: &str,
    kind: ErrorKind,
) -> PyResult<u64> {
    if let Ok(bytes) = size.extract::<u64>() {
        return Ok(bytes);
    }
    // A fraction such as 0.05 is rejected, rather than rounded to 0 bytes.
    if let Ok(bytes) = size.extract::<f64>()
        && (bytes == 0.0 || bytes >= 1.0)
    {
        return Ok(bytes as u64);
    }
    if let Ok(text) = size.extract::<String>()
        && let Ok(dlferry::ByteSize(bytes)) = text.parse()
    {
        return Ok(bytes);
    }
    let message = format!("{keyword} must be a size such as \"500MB\", got {size:?}");
    Err(Error::new(kind, message).into())
}

/// Returns the items of a mapping with `str` keys. `None` is treated as an empty mapping.
pub(crate) fn extract_entries<'py>(
    mapping: Option<&Bound<'py, PyMapping>>,
) -> PyResult<Vec<(String, Bound<'py, PyAny>)>> {
    match mapping {
        Some(mapping) => mapping.items()?.extract(),
        None => Ok(Vec::new()),
    }
}

/// Extracts the name and value of each dimension.
pub(crate) fn extract_dims(mapping: Option<&Bound<'_, PyMapping>>) -> PyResult<Vec<(String, i64)>> {
    let mut dims = Vec::new();
    for (name, value) in extract_entries(mapping)? {
        match value.extract::<i64>() {
            Ok(dim) => dims.push((name, dim)),
            Err(error) if error.is_instance_of::<PyTypeError>(value.py()) => {
                raise!(ArgumentType, "dimension {name:?} must be an int, got {value:?}");
            }
            Err(error) => return Err(add_context_or_note(value.py(), error, "dimension", &name)),
        }
    }
    Ok(dims)
}

/// Extracts the name and shape of each input, with -1 for a dimension that is None.
pub(crate) fn extract_input_shapes(
    mapping: Option<&Bound<'_, PyMapping>>,
) -> PyResult<Vec<(String, Vec<i64>)>> {
    let mut shapes = Vec::new();
    for (name, shape) in extract_entries(mapping)? {
        let shape: Vec<Option<i64>> = shape.extract()?;
        shapes.push((name, shape.iter().map(|dim| dim.unwrap_or(-1)).collect()));
    }
    Ok(shapes)
}

/// Returns the options for reading a message whose external data is in `base_dir`.
pub(crate) fn make_read_options(base_dir: Option<PathBuf>) -> ReadOptions {
    match base_dir {
        Some(directory) => ReadOptions::new().base_dir(directory),
        None => ReadOptions::new(),
    }
}

/// Extracts a `str`. `role` describes `object` in an error, as in "a tensor's name".
pub(crate) fn extract_text(object: &Bound<'_, PyAny>, role: &str) -> PyResult<String> {
    let Ok(text) = object.cast::<PyString>() else {
        raise!(ArgumentType, "{role} must be a str, not {}", get_type_name(object));
    };
    text.extract().map_err(|cause: PyErr| {
        error!(InvalidArgument, "{role} is not valid Unicode: {cause}").into()
    })
}

/// Parses a `device` argument by its `str`, so that PyTorch's `device` objects work too.
pub(crate) fn parse_device(device: &Bound<'_, PyAny>) -> PyResult<dlferry::Device> {
    Ok(device.str()?.to_str()?.parse()?)
}
