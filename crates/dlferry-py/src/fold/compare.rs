//! `dlferry.compare`.

use std::sync::Arc;

use dlferry::{
    Result, Weights,
    fold::{self, CompareOptions, Executor},
};
use dlferry_bridge::internal::python::CallGuard;
use dlferry_codec::internal::get_model_weights;
use pyo3::{prelude::*, types::PyMapping};

use crate::{
    arguments::{self, List},
    errors::{issue_warnings, raise},
    fold::{comparison::PyComparison, executor},
    interrupt::progress::SignalCheck,
    io::weights::PyWeights,
    model::{native::extract_model_source, source::ModelSource},
};

/// A model or a checkpoint, which is opened later, without the GIL.
enum Operand {
    /// A model, or the path of any file.
    Source(ModelSource),
    Weights(Arc<Weights>),
}

impl Operand {
    fn extract(argument: &Bound<'_, PyAny>) -> PyResult<Self> {
        if argument.cast::<PyMapping>().is_err() {
            return extract_model_source(argument, None).map(Self::Source);
        }
        if let Some(to_native) = argument.getattr_opt("_to_native")? {
            return Ok(Self::Weights(to_native.call0()?.cast::<PyWeights>()?.get().0.clone()));
        }
        let Some(weights) = PyWeights::from_mapping(argument)? else {
            raise!(
                ArgumentType,
                "expected a mapping from names to arrays, but a value is callable"
            );
        };
        Ok(Self::Weights(weights.0))
    }

    fn is_model(&self) -> bool {
        match self {
            Self::Source(ModelSource::File(path)) => !fold::is_checkpoint(path),
            operand => matches!(operand, Self::Source(_)),
        }
    }

    fn open_weights(self) -> Result<Weights> {
        match self {
            Self::Source(ModelSource::File(path)) => Weights::open(path),
            Self::Source(model) => get_model_weights(&model.open()?),
            Self::Weights(weights) => Ok(Arc::unwrap_or_clone(weights)),
        }
    }
}

/// Compare the interfaces, nodes, weights and outputs of two models, or two checkpoints.
///
/// If either argument is a checkpoint, only the tensors are compared, one pair at a time.
///
/// Args:
///     a: The reference: a `Model`, any source that `Model` accepts, any path that `load_weights`
///         accepts, or a mapping from names to arrays.
///     b: The model or checkpoint to compare with `a`.
///     check: The number of runs of two models. With 0, and no `check_inputs` or `check_dims`,
///         nothing is run.
///     check_inputs: Input values by name. Other inputs are random.
///     rtol: The relative tolerance. An output element of `b` may differ from that of `a` by
///         `atol + rtol * abs(a)`. If both tolerances are 0, the outputs must be bit-identical.
///     atol: The absolute tolerance. If neither tolerance is given, floats must be bit-identical,
///         or within the rounding error of the less precise dtype if the precision differs.
///     check_dims: Values for the named dimensions of random inputs.
///     executor: A function that replaces ONNX Runtime, as in `fold`.
///     ops: Custom operators, as in `Session`.
///     on_progress: A function `on_progress(stage, completed, total)`, which is called before each
///         step. An exception that it raises stops the work.
///
/// Returns:
///     A `Comparison`, which is false if the models differ. A difference raises no exception.
///
/// Raises:
///     OSError: A model cannot be read.
///     RuntimeError: A model cannot be run.
///     TypeError: An argument has an invalid type.
///     ValueError: A model is malformed, or an argument has an invalid value.
#[pyfunction]
#[pyo3(signature = (
    a, b, *, check=1, check_inputs=None, rtol=None, atol=None, check_dims=None, executor=None,
    ops=None, on_progress=None,
))]
#[allow(clippy::too_many_arguments, reason = "they are Python's keywords")]
pub(crate) fn compare<'py>(
    a: &Bound<'py, PyAny>,
    b: &Bound<'py, PyAny>,
    check: usize,
    check_inputs: Option<&Bound<'py, PyMapping>>,
    rtol: Option<f64>,
    atol: Option<f64>,
    check_dims: Option<&Bound<'py, PyMapping>>,
    executor: Option<Bound<'py, PyAny>>,
    ops: Option<List<'py>>,
    on_progress: Option<Py<PyAny>>,
) -> PyResult<PyComparison> {
    let py = a.py();
    let guard = CallGuard::start(py);
    let signal_check = SignalCheck::default();
    let operands = [Operand::extract(a)?, Operand::extract(b)?];
    let are_models = operands.iter().all(Operand::is_model);
    // The default of one run does not apply to checkpoints.
    let check = if are_models || check != 1 { check } else { 0 };
    let mut options =
        CompareOptions::new().check(check).on_progress(signal_check.make_callback(on_progress));
    if let Some(rtol) = rtol {
        options = options.rtol(rtol);
    }
    if let Some(atol) = atol {
        options = options.atol(atol);
    }
    for (name, value) in executor::extract_check_inputs(check_inputs)? {
        options = options.check_input(name, value);
    }
    for (name, dim) in arguments::extract_dims(check_dims)? {
        options = options.check_dim(name, dim);
    }
    let executor = if are_models && options.has_check() {
        Some(executor::create_executor(py, executor, Vec::new(), &ops.unwrap_or_default().0)?)
    } else {
        None
    };
    let result = guard.detach(py, || {
        let executor = executor.as_deref().map(|executor| executor as &dyn Executor);
        match operands {
            [Operand::Source(first), Operand::Source(second)] if are_models => {
                fold::compare(&first.open()?, &second.open()?, executor, &options)
            }
            [first, second] => {
                fold::compare_weights(&first.open_weights()?, &second.open_weights()?, &options)
            }
        }
    });
    let comparison = result.map_err(|error| signal_check.to_py_err(py, error))?;
    issue_warnings(py, comparison.warnings())?;
    Ok(PyComparison(comparison))
}
