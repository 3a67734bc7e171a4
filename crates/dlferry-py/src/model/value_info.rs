//! `dlferry.ValueInfo`.

use dlferry::{Dim, ValueType};
use pyo3::{IntoPyObjectExt, prelude::*, types::PyTuple};

use crate::tensor::dtype;

/// The name and type of one of a model's values, such as an input.
#[pyclass(name = "ValueInfo", module = "dlferry", frozen)]
pub(crate) struct PyValueInfo(pub dlferry::ValueInfo);

#[pymethods]
impl PyValueInfo {
    /// The value's name in the graph.
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    /// The full type, such as "float32[batch, 3]" or "sequence<int64[...]>".
    #[getter]
    fn r#type(&self) -> String {
        self.0.value_type().to_string()
    }

    /// A tensor's dtype, which may be "string". None for any other type.
    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        match self.0.value_type() {
            ValueType::Tensor(element, _) => dtype::make_dtype_name(py, element).map(Some),
            ValueType::Strings(_) => dtype::make_dtype_name(py, "string").map(Some),
            _ => Ok(None),
        }
    }

    /// A tensor's dimensions, each an int, a name or None. None if the rank is unknown.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyTuple>>> {
        let Some(dims) = self.0.value_type().shape() else { return Ok(None) };
        PyTuple::new(py, convert_dims(py, dims)?).map(Some)
    }

    fn __repr__(&self) -> String {
        format!("<dlferry.ValueInfo {}: {}>", self.name(), self.r#type())
    }
}

/// Converts each dimension to an int, a name or None.
pub(crate) fn convert_dims(py: Python<'_>, dims: &[Dim]) -> PyResult<Vec<Py<PyAny>>> {
    let convert_dim = |dim: &Dim| match dim {
        Dim::Fixed(value) => value.into_py_any(py),
        Dim::Named(name) => name.into_py_any(py),
        Dim::Unknown => Ok(py.None()),
    };
    dims.iter().map(convert_dim).collect()
}

/// Extracts a type from a `(dtype, shape)` pair. Either item may be None.
pub(crate) fn extract_value_type(pair: &Bound<'_, PyAny>) -> PyResult<ValueType> {
    let extract_dim = |dim: Bound<'_, PyAny>| match dim.extract() {
        Ok(name) => Ok(Dim::Named(name)),
        Err(_) if dim.is_none() => Ok(Dim::Unknown),
        Err(_) => dim.extract().map(Dim::Fixed),
    };
    let (dtype, shape): (Option<String>, Option<Vec<Bound<'_, PyAny>>>) = pair.extract()?;
    let shape = shape.map(|dims| dims.into_iter().map(extract_dim).collect()).transpose()?;
    Ok(match dtype.as_deref() {
        None => ValueType::Unknown,
        Some("string") => ValueType::Strings(shape),
        Some(dtype) => ValueType::Tensor(dtype.parse()?, shape),
    })
}
