//! `dlferry.NodeArg`.

use dlferry::{DType, ValueType};
use pyo3::{prelude::*, types::PyList};

use crate::model::value_info::convert_dims;

/// A model input or output, with the attributes of onnxruntime's `NodeArg`.
#[pyclass(module = "dlferry", frozen)]
pub(crate) struct NodeArg(pub dlferry::ValueInfo);

#[pymethods]
impl NodeArg {
    /// The value's name in the graph.
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    /// The type without the shape, such as "tensor(float)" or "seq(tensor(int64))".
    #[getter]
    fn r#type(&self) -> String {
        format_schema_type(self.0.value_type())
    }

    /// A new list of a tensor's dimensions, each an int, a name or None. It is empty if the rank is
    /// unknown, and for any other type.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        let value_type = match self.0.value_type() {
            ValueType::Optional(inner) => inner,
            other => other,
        };
        PyList::new(py, convert_dims(py, value_type.shape().unwrap_or_default())?)
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        let name = self.name();
        let shape = self.shape(py)?;
        Ok(format!("NodeArg(name='{name}', type='{}', shape={shape})", self.r#type()))
    }
}

/// Formats a type as in ONNX's operator schemas.
fn format_schema_type(value_type: &ValueType) -> String {
    match value_type {
        ValueType::Tensor(dtype, _) => format!("tensor({})", format_element_type(Some(*dtype))),
        ValueType::Strings(_) => format!("tensor({})", format_element_type(None)),
        ValueType::Sequence(item) => format!("seq({})", format_schema_type(item)),
        ValueType::Optional(inner) => format!("optional({})", format_schema_type(inner)),
        ValueType::Map(key, value) => {
            format!("map({},{})", format_element_type(*key), format_schema_type(value))
        }
        _ => "unknown".into(),
    }
}

/// Formats an element type as in ONNX's operator schemas. `None` means strings.
pub(crate) fn format_element_type(dtype: Option<DType>) -> String {
    match dtype {
        None => "string".into(),
        Some(DType::FLOAT32) => "float".into(),
        Some(DType::FLOAT64) => "double".into(),
        Some(DType::FLOAT8_E8M0FNU) => "float8e8m0".into(),
        Some(dtype) if dtype.is_sub_byte() => dtype.to_string().replace('_', "").replace("fn", ""),
        Some(dtype) => dtype.to_string().replace('_', ""),
    }
}
