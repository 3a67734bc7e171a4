//! `dlferry.fold`.

use std::path::PathBuf;

use dlferry::{
    CopyPolicy, DType, Dim, ErrorKind, ExternalData, Result, SaveOptions, Value, ValueType,
    fold::{self as folding, Executor, FoldOptions, MaxGrowth},
};
use dlferry_bridge::internal::python::{CallGuard, ImportOptions};
use pyo3::{
    prelude::*,
    types::{PyMapping, PyString},
};

use crate::{
    arguments::{self, List},
    errors::{add_context_or_note, issue_warnings, raise},
    fold::{executor, report::PyReport},
    interrupt::progress::SignalCheck,
    model::{
        native::{PyModel, extract_model_source},
        source::ModelSource,
    },
    python_modules::MODEL_HELPERS,
    tensor::from_python::as_value,
};

/// Parses a number of bytes, or a string such as "64MiB" or "unlimited".
fn parse_limit(size: &Bound<'_, PyAny>, keyword: &str) -> PyResult<MaxGrowth> {
    match size.extract::<String>() {
        Ok(text) => Ok(text.parse()?),
        Err(_) => Ok(MaxGrowth::Bytes(arguments::extract_byte_count(
            size,
            keyword,
            ErrorKind::ArgumentType,
        )?)),
    }
}

/// Extracts a number, a name, or None or -1 for a dimension that stays as declared.
fn extract_dim(dim: &Bound<'_, PyAny>) -> PyResult<Dim> {
    if dim.is_instance_of::<PyString>() {
        return dim.extract().map(Dim::Named);
    }
    Ok(dim.extract::<Option<i64>>()?.filter(|&value| value != -1).map_or(Dim::Unknown, Dim::Fixed))
}

/// Extracts an array, or Python numbers or strings. The fold casts them to the input's dtype.
fn extract_input_value(object: &Bound<'_, PyAny>) -> PyResult<Value> {
    let convert = |declared| as_value(object, &declared, ImportOptions::new(CopyPolicy::IfNeeded));
    convert(ValueType::Tensor(DType::INT64, None))
        .or_else(|_| convert(ValueType::Tensor(DType::FLOAT64, None)))
        .or_else(|exception| convert(ValueType::Strings(None)).map_err(|_| exception))
}

/// Fold the constants of a model, preserving its arithmetic, inputs, outputs and metadata.
///
/// Args:
///     src: A `Model`, or any source that `Model` accepts. It is not modified.
///     dst: The file to write, which may be `src`. With None, the result is the report's `model`.
///     input_shapes: Shapes by input name. A dimension is a number, a name, or None to leave it
///         unchanged. If a fixed dimension is replaced, the result is checked against the original
///         on each sample of a batch.
///     dims: Fixed values for dynamic dimensions, by dimension name.
///     max_growth: How much the model may grow, in bytes or as a string such as "64MiB" or
///         "unlimited".
///     memory_limit: The memory budget for evaluating nodes, in the same form as `max_growth`.
///     round_float16: Whether to also apply rewrites that change where float16 values are rounded.
///     check: The number of runs in which both models must produce bit-identical outputs.
///     check_inputs: Input values for the check, by name. Other inputs are random.
///     external_data: Which weights go to a data file beside `dst`: "auto", "always" (those of
///         1 KiB or more) or "never".
///     executor: A function `executor(model, feeds)` that replaces ONNX Runtime. It receives a
///         serialized model and a dict of tensors, and returns a list of the outputs.
///     pure_ops: The custom operators that may be folded, each as a `(domain, name)` pair.
///     ops: Custom operators, as in `Session`. Those created with `pure=True` are folded without
///         being listed in `pure_ops`.
///     check_dims: Values for the named dimensions of the check's random inputs.
///     fuse: Whether to also apply rewrites that may change rounding, such as fusing a
///         BatchNormalization into a Conv. The check then uses `rtol` and `atol`.
///     rtol: The check's relative tolerance, by default 1e-3 with `fuse`. Requires a check.
///     atol: The check's absolute tolerance, by default 1e-4 with `fuse`. Requires a check. Without
///         either, `fuse` and `round_float16` also accept a float16 model's rounding error.
///     dry_run: Whether to only report what would be written to `dst`.
///     freeze_initializers: Whether to remove each input that has an initializer, so that the
///         initializer can be folded.
///     input_values: Constants that replace inputs, by input name. A scalar fills the input's
///         shape.
///     keep_ops: The operators whose nodes are not folded, rewritten, merged, fused or inlined.
///     keep_nodes: The names of other such nodes.
///     skip_rewrites: The rewrites to disable, named as in `Report.rewrites`.
///     inline_functions: Whether to replace each call of a model-local function by its body.
///     on_progress: A function `on_progress(stage, completed, total)`, which is called before each
///         step. An exception that it raises stops the work.
///
/// Returns:
///     A `Report`.
///
/// Raises:
///     OSError: A file cannot be read or written.
///     RuntimeError: ONNX Runtime cannot be loaded, or the check fails.
///     TypeError: An argument has an invalid type.
///     ValueError: The model is malformed, or an argument has an invalid value.
#[pyfunction]
#[pyo3(signature = (
    src, dst=None, *, input_shapes=None, dims=None, max_growth=None, memory_limit=None,
    round_float16=false, check=0, check_inputs=None, external_data="auto", executor=None,
    pure_ops=None, ops=None, check_dims=None, fuse=false, rtol=None, atol=None, dry_run=false,
    freeze_initializers=false, input_values=None, keep_ops=None, keep_nodes=None,
    skip_rewrites=None, inline_functions=false, on_progress=None,
))]
#[allow(clippy::too_many_arguments, reason = "they are Python's keywords")]
pub(crate) fn fold<'py>(
    src: &Bound<'py, PyAny>,
    dst: Option<PathBuf>,
    input_shapes: Option<&Bound<'py, PyMapping>>,
    dims: Option<&Bound<'py, PyMapping>>,
    max_growth: Option<&Bound<'py, PyAny>>,
    memory_limit: Option<&Bound<'py, PyAny>>,
    round_float16: bool,
    check: usize,
    check_inputs: Option<&Bound<'py, PyMapping>>,
    external_data: &str,
    executor: Option<Bound<'py, PyAny>>,
    pure_ops: Option<Vec<(String, String)>>,
    ops: Option<List<'py>>,
    check_dims: Option<&Bound<'py, PyMapping>>,
    fuse: bool,
    rtol: Option<f64>,
    atol: Option<f64>,
    dry_run: bool,
    freeze_initializers: bool,
    input_values: Option<&Bound<'py, PyMapping>>,
    keep_ops: Option<List<'py>>,
    keep_nodes: Option<List<'py>>,
    skip_rewrites: Option<List<'py>>,
    inline_functions: bool,
    on_progress: Option<Py<PyAny>>,
) -> PyResult<PyReport> {
    let py = src.py();
    let guard = CallGuard::start(py);
    let external: ExternalData = external_data.parse()?;
    if external == ExternalData::Always && dst.is_none() && !dry_run {
        raise!(InvalidArgument, r#"external_data="always" needs a dst, got dst=None"#);
    }
    let save = SaveOptions::new().external_data(external);
    let mut options = FoldOptions::new().round_float16(round_float16).check(check).save(save);
    options = options.fuse(fuse).dry_run(dry_run);
    if let Some(rtol) = rtol {
        options = options.rtol(rtol);
    }
    if let Some(atol) = atol {
        options = options.atol(atol);
    }
    let max_growth = max_growth.map(|size| parse_limit(size, "max_growth")).transpose()?;
    options = options.max_growth(max_growth.unwrap_or_default());
    match memory_limit.map(|size| parse_limit(size, "memory_limit")).transpose()? {
        Some(MaxGrowth::Bytes(bytes)) => options = options.memory_limit(bytes),
        Some(MaxGrowth::Unlimited) => options = options.memory_limit(u64::MAX),
        _ => {}
    }
    options = options.freeze_initializers(freeze_initializers).inline_functions(inline_functions);
    for (name, shape) in arguments::extract_entries(input_shapes)? {
        let dims: PyResult<Vec<_>> =
            shape.extract::<List<'_>>()?.0.iter().map(extract_dim).collect();
        options = options.input_dims(name, &dims?);
    }
    for (name, object) in arguments::extract_entries(input_values)? {
        let value = extract_input_value(&object)
            .map_err(|exception| add_context_or_note(py, exception, "input", &name))?;
        options = options.input_value(name, value);
    }
    for op_type in keep_ops.unwrap_or_default().0 {
        options = options.keep_op(arguments::extract_text(&op_type, "an item of keep_ops")?);
    }
    for name in keep_nodes.unwrap_or_default().0 {
        options = options.keep_node(arguments::extract_text(&name, "an item of keep_nodes")?);
    }
    for name in skip_rewrites.unwrap_or_default().0 {
        options = options.skip_rewrite(arguments::extract_text(&name, "an item of skip_rewrites")?);
    }
    for (name, dim) in arguments::extract_dims(dims)? {
        options = options.dim(name, dim);
    }
    for (name, dim) in arguments::extract_dims(check_dims)? {
        options = options.check_dim(name, dim);
    }
    for (name, value) in executor::extract_check_inputs(check_inputs)? {
        options = options.check_input(name, value);
    }
    if !options.has_check() && (rtol.is_some() || atol.is_some()) {
        raise!(
            InvalidArgument,
            "rtol and atol need a check: pass check, check_inputs or check_dims"
        );
    }
    let signal_check = SignalCheck::default();
    options = options.on_progress(signal_check.make_callback(on_progress));

    let source = extract_model_source(src, None)?;
    let executor = executor::create_executor(
        py,
        executor,
        pure_ops.unwrap_or_default(),
        &ops.unwrap_or_default().0,
    )?;
    let result = guard.detach(py, || run_fold(source, dst, &*executor, &options));
    let (report, folded) = result.map_err(|error| signal_check.to_py_err(py, error))?;

    issue_warnings(py, report.warnings())?;
    let Some(folded) = folded else { return Ok(PyReport { report, model: None }) };
    let model = MODEL_HELPERS.get(py)?.call_method1("to_source_type", (src, PyModel(folded)))?;
    Ok(PyReport { report, model: Some(model.unbind()) })
}

/// Folds to the file `target`. Without a target, returns the folded model.
fn run_fold(
    source: ModelSource,
    target: Option<PathBuf>,
    executor: &dyn Executor,
    options: &FoldOptions,
) -> Result<(folding::Report, Option<dlferry::Model>)> {
    let model = source.open()?;
    match target {
        Some(target) => Ok((folding::fold_to_file(model, target, executor, options)?, None)),
        None => {
            let (folded, report) = folding::fold(model, executor, options)?;
            Ok((report, Some(folded)))
        }
    }
}
