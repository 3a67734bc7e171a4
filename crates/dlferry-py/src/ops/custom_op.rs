//! Operators whose kernels are Python callables. `_ops.py` reads their signatures.
//!
//! When a session loads, `bind` is called with each node's attributes and returns that node's
//! kernel. Each run calls the kernel with copies of the inputs, or with views of them under
//! `borrow=True`. Every view owns a clone of one `Arc`, the borrow counter, whose strong count
//! after the call shows whether the kernel has retained a view.
#![allow(unsafe_code)]

use std::{path::PathBuf, sync::Arc};

use dlferry::{
    Access, CopyPolicy, Error, ErrorKind, KernelContext, Port, RawParts, SessionOptions, Tensor,
    Value, ValueType, error,
};
use dlferry_bridge::internal::python::detach_if_large;
use pyo3::{
    exceptions::PyException,
    prelude::*,
    types::{PyList, PyTuple},
};

use crate::{
    errors::{get_type_name, raise},
    model::value_info::{convert_dims, extract_value_type},
    ops::attributes,
    tensor::{from_python::as_tensor, to_python::to_python},
};

/// A callable, with the names of the attributes that it takes.
type Callback = (Py<PyAny>, Vec<String>);

/// The native part of a `dlferry.CustomOp`.
#[pyclass(name = "_CustomOp", module = "dlferry._native", frozen)]
pub(crate) struct PyCustomOp(dlferry::CustomOp);

#[pymethods]
impl PyCustomOp {
    #[new]
    fn new(
        name: (String, String),
        declarations: (Vec<String>, Vec<String>),
        versions: (i64, i64),
        pure: bool,
        borrow: bool,
        bind: Callback,
        infer: Option<Callback>,
    ) -> PyResult<Self> {
        let (domain, op_type) = name;
        let (input_declarations, output_declarations) = declarations;
        let (first_version, last_version) = versions;
        let (bind, bind_attributes) = bind;
        let mut op = dlferry::CustomOp::with_state(
            &domain,
            &op_type,
            move |node_attributes| {
                Python::attach(|py| {
                    let kernel = attributes::read_attributes(py, node_attributes, &bind_attributes)
                        .and_then(|attribute_dict| bind.call1(py, (attribute_dict,)));
                    kernel.map_err(|exception| to_load_error(py, exception))
                })
            },
            move |kernel, context| {
                Python::attach(|py| {
                    let kernel = kernel.bind(py);
                    if borrow {
                        compute_on_views(kernel, context)
                    } else {
                        compute_on_copies(kernel, context)
                    }
                })
            },
        );
        for text in &input_declarations {
            op = op.input(parse_port(text)?);
        }
        for text in &output_declarations {
            op = op.output(parse_port(text)?);
        }
        if let Some((infer, infer_attributes)) = infer {
            op = op.infer(move |inputs, node_attributes| {
                Python::attach(|py| {
                    let outputs =
                        attributes::read_attributes(py, node_attributes, &infer_attributes)
                            .and_then(|attribute_dict| {
                                infer_types(infer.bind(py), inputs, &attribute_dict)
                            });
                    outputs.map_err(|exception| to_load_error(py, exception))
                })
            });
        }
        Ok(Self(op.versions(first_version..=last_version).pure(pure)))
    }
}

/// Adds each of `ops` to `options`. Each is a `dlferry.CustomOp` or the path of a compiled library.
pub(crate) fn with_ops(
    mut options: SessionOptions,
    ops: &[Bound<'_, PyAny>],
) -> PyResult<SessionOptions> {
    for op in ops {
        if let Some(native) = op.getattr_opt("_native_op")? {
            options = options.op(native.cast::<PyCustomOp>()?.get().0.clone());
        } else if let Ok(path) = op.extract::<PathBuf>() {
            options = options.op_library(path);
        } else {
            raise!(
                ArgumentType,
                "expected a CustomOp or a library's path, but got {}",
                get_type_name(op)
            );
        }
    }
    Ok(options)
}

/// Parses the declaration of an input or output, such as "float32", "any?" or "mixed+".
fn parse_port(text: &str) -> dlferry::Result<Port> {
    let (element, suffix) = text.split_at(text.find(['?', '*', '+']).unwrap_or(text.len()));
    let port = match element {
        "any" => Port::any(),
        "mixed" => Port::any().mixed(),
        "string" => Port::strings(),
        dtype => Port::new(dtype.parse()?),
    };
    match suffix {
        "" => Ok(port),
        "?" => Ok(port.optional()),
        "*" => Ok(port.variadic(0)),
        "+" => Ok(port.variadic(1)),
        _ => Err(error!(
            InvalidArgument,
            "the suffix of {text:?} must be one of ?, * and +, got {suffix}"
        )),
    }
}

fn compute_on_copies(
    kernel: &Bound<'_, PyAny>,
    context: &mut KernelContext<'_>,
) -> dlferry::Result<()> {
    call_kernel(kernel, context, None).map_err(|exception| {
        Error::new(ErrorKind::Runtime, format_traceback(kernel.py(), &exception))
            .with_source(exception)
    })
}

/// Calls the kernel on views of ONNX Runtime's memory, and fails if the kernel retains a view.
fn compute_on_views(
    kernel: &Bound<'_, PyAny>,
    context: &mut KernelContext<'_>,
) -> dlferry::Result<()> {
    let py = kernel.py();
    let borrow_counter = Arc::new(());
    if let Err(exception) = call_kernel(kernel, context, Some(&borrow_counter)) {
        let error = Error::new(ErrorKind::Runtime, format_traceback(py, &exception));
        // The traceback's frames reference the borrowed inputs, so they must not outlive this call.
        exception.set_traceback(py, None);
        if exception.is_instance_of::<PyException>(py) {
            return Err(error);
        }
        // KeyboardInterrupt and SystemExit are attached as the source, so that they are re-raised.
        return Err(error.with_source(exception));
    }
    let is_retained = || Arc::strong_count(&borrow_counter) > 1;
    if is_retained() {
        // The view may be referenced only by an unreachable reference cycle.
        let _ = py.import("gc").and_then(|gc| gc.call_method0("collect"));
        if is_retained() {
            return Err(error!(
                Runtime,
                "the kernel kept a borrowed input, which must not be read again: copy the input, or omit borrow=True"
            ));
        }
    }
    Ok(())
}

/// Calls the kernel and stores its results. The inputs are views if `borrow_counter` is given, and
/// otherwise copies.
fn call_kernel(
    kernel: &Bound<'_, PyAny>,
    context: &mut KernelContext<'_>,
    borrow_counter: Option<&Arc<()>>,
) -> PyResult<()> {
    let py = kernel.py();
    let convert_input = |index| {
        let value = match (borrow_counter, context.input(index)) {
            (Some(borrow_counter), Ok(view)) => {
                let parts = RawParts::new(view.data_ptr(), view.dtype(), view.shape())
                    .device(view.device());
                // SAFETY: the memory is valid during this call. `borrow=True` requires the kernel
                // to retain no view, and `compute_on_views` fails the run otherwise.
                unsafe {
                    Tensor::from_raw_parts(
                        parts,
                        Access::ReadOnly,
                        borrow_counter.clone(),
                        CopyPolicy::Never,
                    )
                }
                .map(Value::Tensor)
            }
            (None, Ok(view)) => {
                detach_if_large(py, view.nbytes(), || view.deep_copy()).map(Value::Tensor)
            }
            // Strings and absent inputs have no view. `input_copy` reports any other error again.
            (_, Err(_)) => context.input_copy(index),
        };
        to_python(py, value?)
    };
    let inputs = (0..context.input_count()).map(convert_input).collect::<PyResult<Vec<_>>>()?;
    let results = kernel.call1((inputs, context.output_count()))?;
    for (index, result) in results.try_iter()?.enumerate() {
        let result = result?;
        if context.has_output(index) && !result.is_none() {
            context.set_output(index, &as_tensor(&result, None)?.into_host_value(py)?)?;
        }
    }
    Ok(())
}

fn infer_types(
    function: &Bound<'_, PyAny>,
    inputs: &[ValueType],
    attributes: &Bound<'_, PyAny>,
) -> PyResult<Vec<ValueType>> {
    let py = function.py();
    let input_types = PyList::empty(py);
    for input in inputs {
        let dtype = match input {
            ValueType::Tensor(dtype, _) => dtype.to_string(),
            _ => "string".into(),
        };
        let shape = match input.shape() {
            Some(dims) => Some(PyTuple::new(py, convert_dims(py, dims)?)?),
            None => None,
        };
        input_types.append((dtype, shape))?;
    }
    function
        .call1((input_types, attributes))?
        .try_iter()?
        .map(|output| extract_value_type(&output?))
        .collect()
}

/// Converts an exception from `bind` or `infer`. dlferry's own errors about attributes retain their
/// kind and message. Any other exception is reported with its traceback.
fn to_load_error(py: Python<'_>, exception: PyErr) -> Error {
    let message = || exception.value(py).to_string();
    let class = exception.get_type(py).fully_qualified_name();
    match &*class.map(|name| name.to_string()).unwrap_or_default() {
        "dlferry._errors.InvalidTypeError" => Error::new(ErrorKind::ArgumentType, message()),
        "dlferry._errors.InvalidValueError" => Error::new(ErrorKind::InvalidArgument, message()),
        _ => {
            Error::new(ErrorKind::Runtime, format_traceback(py, &exception)).with_source(exception)
        }
    }
}

/// Formats an exception with its message before the frames, so that a one-line log shows the cause.
fn format_traceback(py: Python<'_>, exception: &PyErr) -> String {
    let frames =
        exception.traceback(py).and_then(|frames| frames.format().ok()).unwrap_or_default();
    format!("{exception}\n{frames}").trim_end().into()
}
