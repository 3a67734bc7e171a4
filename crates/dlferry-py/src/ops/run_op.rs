//! The native part of `dlferry.run_op`.

use dlferry::{Op, OptimizationLevel, SessionOptions};
use dlferry_bridge::internal::python::CallGuard;
use pyo3::prelude::*;

use crate::{
    arguments::List,
    errors::add_context,
    interrupt::{self, Retry},
    ops::{attributes, custom_op::with_ops},
    session::runtime,
    tensor::{from_python::as_undeclared_value, to_python::convert_run_output},
};

#[pyfunction(name = "_run_op")]
pub(crate) fn run_op<'py>(
    py: Python<'py>,
    name: (String, String),
    inputs: Vec<Bound<'py, PyAny>>,
    attributes: Vec<(String, Bound<'py, PyAny>)>,
    opset: Option<i64>,
    outputs: Option<usize>,
    ops: List<'py>,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let List(ops) = ops;
    let guard = CallGuard::start(py);
    let options =
        with_ops(SessionOptions::new().threads(1).optimization(OptimizationLevel::None), &ops)?;
    let (domain, op_type) = &name;
    let mut op = Op::new(op_type).domain(domain).options(options);
    if let Some(version) = opset {
        op = op.opset(version);
    }
    if let Some(count) = outputs {
        op = op.outputs(count);
    }
    for (name, value) in attributes.iter().filter(|(_, value)| !value.is_none()) {
        let value = attributes::from_python(value)
            .map_err(|exception| add_context(py, exception, "attribute", name))?;
        op = op.attribute(name, value);
    }
    let convert_input = |(index, input): (usize, _)| {
        as_undeclared_value(input)
            .map_err(|exception| add_context(py, exception, "input", &index.to_string()))
    };
    let inputs = inputs.iter().enumerate().map(convert_input).collect::<PyResult<Vec<_>>>()?;
    runtime::load_runtime(py)?;
    let retry = if ops.is_empty() { Retry::Idempotent } else { Retry::Never };
    let results =
        interrupt::run_interruptibly(py, &guard, retry, || dlferry::run_op(&op, &inputs))?;
    results.into_iter().map(|value| convert_run_output(py, value)).collect()
}
