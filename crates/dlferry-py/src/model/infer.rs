//! The native part of `dlferry.infer`.

use std::path::PathBuf;

use dlferry::{
    CopyPolicy, ErrorKind, ExternalData, Model, Result, SaveOptions, ValueType,
    fold::{self, InferOptions},
    proto::{AttributeProto, NodeProto},
};
use dlferry_bridge::internal::python::CallGuard;
use pyo3::{
    IntoPyObjectExt,
    prelude::*,
    types::{PyBytes, PyDict, PyMapping},
};

use crate::{
    arguments,
    errors::{StackLevel, from_exception, issue_warnings_at_level},
    model::{
        native::extract_model_source,
        value_info::{PyValueInfo, extract_value_type},
    },
    tensor::to_python::to_python,
};

/// A node whose input types are fully known, but that has an output whose type is not.
#[pyclass(name = "Loss", module = "dlferry", frozen)]
pub(crate) struct PyLoss(fold::Loss);

#[pymethods]
impl PyLoss {
    /// The node's name, or that of its first output if it has none.
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    /// The operator, prefixed with its domain and a dot unless it is a standard one.
    #[getter]
    fn op_type(&self) -> &str {
        self.0.op_type()
    }

    /// The name of the first output whose type is not fully known.
    #[getter]
    fn output(&self) -> &str {
        self.0.output()
    }

    /// A human-readable reason why the type of `output` is unknown.
    #[getter]
    fn message(&self) -> &str {
        self.0.message()
    }

    fn __repr__(&self) -> String {
        format!("<{}>", self.0)
    }
}

/// A model with the inferred types of its values.
#[pyclass(module = "dlferry._native", name = "_Inference", frozen)]
pub(crate) struct PyInference {
    model: Model,
    inference: fold::Inference,
}

#[pymethods]
impl PyInference {
    /// Each of `rules` is an operator's domain, its name, and a function that takes a list of the
    /// inputs and a dict of the attributes.
    #[new]
    fn new(
        model: &Bound<'_, PyAny>,
        input_shapes: Option<&Bound<'_, PyMapping>>,
        dims: Option<&Bound<'_, PyMapping>>,
        rules: Vec<(String, String, Py<PyAny>)>,
    ) -> PyResult<Self> {
        let py = model.py();
        let guard = CallGuard::start(py);
        let mut options = InferOptions::new();
        for (name, shape) in arguments::extract_input_shapes(input_shapes)? {
            options = options.input_shape(name, &shape);
        }
        for (name, dim) in arguments::extract_dims(dims)? {
            options = options.dim(name, dim);
        }
        for (domain, op_type, rule) in rules {
            options = options.rule(domain, op_type, move |node, inputs| {
                Python::attach(|py| apply_rule(rule.bind(py), node, inputs))
                    .map_err(|exception| from_exception(ErrorKind::InvalidArgument, exception))
            });
        }
        let source = extract_model_source(model, None)?;
        let infer = || -> Result<Self> {
            let model = source.open()?;
            Ok(Self { inference: fold::infer(&model, &options)?, model })
        };
        Ok(guard.detach(py, infer)?)
    }

    fn get_names(&self) -> Vec<&str> {
        self.inference.values().iter().map(dlferry::ValueInfo::name).collect()
    }

    fn __len__(&self) -> usize {
        self.inference.values().len()
    }

    fn get(&self, name: &str) -> Option<PyValueInfo> {
        let value_type = self.inference.get(name)?;
        Some(PyValueInfo(dlferry::ValueInfo::new(name, value_type.clone())))
    }

    fn get_losses(&self) -> Vec<PyLoss> {
        self.inference.losses().iter().cloned().map(PyLoss).collect()
    }

    fn save(&self, py: Python<'_>, path: PathBuf, external_data: &str) -> PyResult<()> {
        let external: ExternalData = external_data.parse()?;
        let model = self.annotate_model(py)?;
        let save = || model.save(path, SaveOptions::new().external_data(external));
        let saved = CallGuard::start(py).detach(py, save)?;
        issue_warnings_at_level(py, saved.warnings(), StackLevel::CallerOfWrapper)
    }

    fn to_bytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let model = self.annotate_model(py)?;
        let bytes = CallGuard::start(py).detach(py, || model.to_bytes())?;
        Ok(PyBytes::new(py, &bytes))
    }
}

impl PyInference {
    fn annotate_model(&self, py: Python<'_>) -> PyResult<Model> {
        let mut model = self.model.clone();
        let warnings = self.inference.annotate(&mut model)?;
        issue_warnings_at_level(py, &warnings, StackLevel::CallerOfWrapper)?;
        Ok(model)
    }
}

/// Calls a user's `rule` to infer the output types of `node`.
fn apply_rule(
    rule: &Bound<'_, PyAny>,
    node: &NodeProto,
    inputs: &[ValueType],
) -> PyResult<Vec<ValueType>> {
    let py = rule.py();
    let attributes = PyDict::new(py);
    for attribute in &node.attribute {
        if let Some(value) = convert_attribute(py, attribute)?
            && let Some(name) = &attribute.name
        {
            attributes.set_item(name.to_string(), value)?;
        }
    }
    let describe = |input: &ValueType| PyValueInfo(dlferry::ValueInfo::new("", input.clone()));
    let outputs = rule.call1((inputs.iter().map(describe).collect::<Vec<_>>(), attributes))?;
    outputs.try_iter()?.map(|output| extract_value_type(&output?)).collect()
}

/// Converts an attribute as for a custom operator. Returns `None` for a graph or a type.
fn convert_attribute<'py>(
    py: Python<'py>,
    attribute: &AttributeProto,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    use dlferry::proto::attribute_type::{FLOAT, FLOATS, INT, INTS, STRING, STRINGS, TENSOR};

    let value = match (attribute.r#type.unwrap_or(0), &attribute.t) {
        (FLOAT, _) => attribute.f.unwrap_or(0.0).into_bound_py_any(py),
        (INT, _) => attribute.i.unwrap_or(0).into_bound_py_any(py),
        (STRING, _) => attribute.s.as_deref().unwrap_or_default().into_bound_py_any(py),
        (TENSOR, Some(tensor)) => to_python(py, tensor.to_value(CopyPolicy::Always)?),
        (FLOATS, _) => attribute.floats.to_vec().into_bound_py_any(py),
        (INTS, _) => attribute.ints.to_vec().into_bound_py_any(py),
        (STRINGS, _) => {
            attribute.strings.iter().map(|s| &s[..]).collect::<Vec<_>>().into_bound_py_any(py)
        }
        _ => return Ok(None),
    };
    value.map(Some)
}
