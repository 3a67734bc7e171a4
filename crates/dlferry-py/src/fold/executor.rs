//! The executor and check inputs of `fold` and `compare`.

use std::io;

use dlferry::{Error, ErrorKind, OrtExecutor, Result, Tensor, Value, error, fold::Executor};
use pyo3::{
    exceptions::PyException,
    prelude::*,
    types::{PyBytes, PyDict, PyList, PyMapping, PyTuple},
};

use crate::{
    arguments::extract_entries,
    errors::{add_context_or_note, from_exception, get_type_name, raise},
    ops::custom_op::with_ops,
    session::runtime,
    tensor::{from_python::as_undeclared_value, to_python::to_python},
};

/// Extracts the name and value of each entry of the `check_inputs` argument.
pub(crate) fn extract_check_inputs(
    mapping: Option<&Bound<'_, PyMapping>>,
) -> PyResult<Vec<(String, Value)>> {
    let mut inputs = Vec::new();
    for (name, object) in extract_entries(mapping)? {
        let value = as_undeclared_value(&object)
            .map_err(|exception| add_context_or_note(object.py(), exception, "input", &name))?;
        inputs.push((name, value));
    }
    Ok(inputs)
}

/// Creates an executor that calls `callable`, or else ONNX Runtime with the custom operators `ops`.
/// `pure_ops` lists the domain and name of each custom operator that may be folded.
pub(crate) fn create_executor(
    py: Python<'_>,
    callable: Option<Bound<'_, PyAny>>,
    pure_ops: Vec<(String, String)>,
    ops: &[Bound<'_, PyAny>],
) -> PyResult<Box<dyn Executor + Sync>> {
    match callable {
        Some(_) if !ops.is_empty() => {
            raise!(
                InvalidArgument,
                "ops configures ONNX Runtime, and cannot be combined with executor"
            )
        }
        Some(callable) if callable.is_callable() => {
            Ok(Box::new(CallableExecutor { callable: callable.unbind(), pure_ops }))
        }
        Some(other) => {
            raise!(ArgumentType, "executor must be callable, not {}", get_type_name(&other))
        }
        None => {
            runtime::load_runtime(py)?;
            let options = with_ops(dlferry::SessionOptions::new(), ops)?;
            let mut executor = OrtExecutor::with_options(options)?;
            for (domain, op_type) in pure_ops {
                executor = executor.pure(domain, op_type);
            }
            Ok(Box::new(executor))
        }
    }
}

struct CallableExecutor {
    callable: Py<PyAny>,
    pure_ops: Vec<(String, String)>,
}

impl CallableExecutor {
    fn call_function<'py>(
        &self,
        py: Python<'py>,
        model: &[u8],
        inputs: &[(&str, Value)],
    ) -> PyResult<Bound<'py, PyAny>> {
        let feeds = PyDict::new(py);
        for (name, value) in inputs {
            feeds.set_item(name, to_python(py, value.clone())?)?;
        }
        self.callable.bind(py).call1((PyBytes::new(py, model), feeds))
    }
}

fn extract_outputs(outputs: &Bound<'_, PyAny>) -> PyResult<Vec<Value>> {
    outputs.try_iter()?.map(|output| as_undeclared_value(&output?)).collect()
}

/// Converts an executor's exception. KeyboardInterrupt and SystemExit abort the fold. Any other
/// exception only leaves its node unfolded.
fn to_executor_error(py: Python<'_>, exception: PyErr) -> Error {
    if exception.is_instance_of::<PyException>(py) {
        from_exception(ErrorKind::Runtime, exception)
    } else {
        from_exception(ErrorKind::Io(io::ErrorKind::Interrupted), exception)
    }
}

impl Executor for CallableExecutor {
    fn run(&self, model: &[u8], inputs: &[(&str, Tensor)]) -> Result<Vec<Tensor>> {
        let inputs: Vec<_> =
            inputs.iter().map(|(name, tensor)| (*name, tensor.clone().into())).collect();
        self.run_values(model, &inputs)?.into_iter().map(Value::into_tensor).collect()
    }

    fn run_values(&self, model: &[u8], inputs: &[(&str, Value)]) -> Result<Vec<Value>> {
        Python::attach(|py| {
            let outputs = self
                .call_function(py, model, inputs)
                .map_err(|exception| to_executor_error(py, exception))?;
            // An array is iterable too, but iterating would split it into rows.
            if !outputs.is_instance_of::<PyList>() && !outputs.is_instance_of::<PyTuple>() {
                return Err(error!(
                    ArgumentType,
                    "executor must return a list, got {}",
                    get_type_name(&outputs)
                ));
            }
            extract_outputs(&outputs).map_err(|exception| to_executor_error(py, exception))
        })
    }

    fn is_pure(&self, domain: &str, op_type: &str) -> bool {
        self.pure_ops
            .iter()
            .any(|(pure_domain, pure_op)| pure_domain == domain && pure_op == op_type)
    }
}
