//! The native part of `dlferry.Model`.
//!
//! The native model is immutable. `_model.py` stores the user's edits, so that the garbage
//! collector can see a function that references its own model, and passes them to each method that
//! needs them.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use dlferry::{CopyPolicy, ErrorKind, SaveOptions, fold, proto::TensorProto};
use dlferry_bridge::internal::python::CallGuard;
use dlferry_codec::internal::{
    get_model_weights, merge_weights, strip_weights, with_model_metadata,
};
use pyo3::{prelude::*, types::PyBytes};

use crate::{
    arguments::make_read_options,
    errors::{StackLevel, from_exception, issue_warnings_at_level},
    io::weights::PyWeights,
    model::{
        edits::{PyEdits, as_weight, reraise_source},
        source::{ModelSource, is_path_or_bytes},
        value_info::PyValueInfo,
    },
    python_modules::MODEL_HELPERS,
    tensor::{from_python::AnyTensor, to_python::to_python},
};

#[pyclass(name = "_Model", module = "dlferry._native", frozen)]
pub(crate) struct PyModel(pub dlferry::Model);

/// Extracts a path, a serialized model, a `Model`, an `onnx.ModelProto` or an onnx-ir model.
/// `base_dir` is the directory of a message's external data.
pub(crate) fn extract_model_source(
    model: &Bound<'_, PyAny>,
    base_dir: Option<&PathBuf>,
) -> PyResult<ModelSource> {
    if is_path_or_bytes(model)? {
        return ModelSource::from_path_or_bytes(model);
    }
    let native = MODEL_HELPERS.get(model.py())?.call_method1("to_native", (model, base_dir))?;
    match native.cast::<PyModel>() {
        Ok(opened) => Ok(ModelSource::Opened(opened.get().0.clone().into())),
        Err(_) => ModelSource::from_path_or_bytes(&native),
    }
}

/// A tensor that is stored in a model. Calling the object reads the tensor.
#[pyclass(name = "_StoredTensor", module = "dlferry._native", frozen)]
pub(crate) struct PyStoredTensor {
    /// The model whose files contain the data that `message` references.
    owner: Arc<dlferry::Model>,
    message: TensorProto,
    /// `Always`, except for an array that the user assigned, which is shared.
    copy: CopyPolicy,
}

type NamedWeights = Vec<(String, PyStoredTensor)>;

#[pymethods]
impl PyStoredTensor {
    fn __call__(&self, py: Python<'_>) -> PyResult<AnyTensor> {
        let read = || self.owner.resolve(&self.message).to_value(self.copy);
        as_weight(&to_python(py, CallGuard::start(py).detach(py, read)?)?)
    }

    fn __deepcopy__<'py>(this: Bound<'py, Self>, _memo: &Bound<'py, PyAny>) -> Bound<'py, Self> {
        this
    }
}

#[pymethods]
impl PyModel {
    /// Opens a path or a serialized model.
    #[new]
    fn new(source: &Bound<'_, PyAny>, base_dir: Option<PathBuf>) -> PyResult<Self> {
        let py = source.py();
        let guard = CallGuard::start(py);
        let options = make_read_options(base_dir);
        let source = ModelSource::from_path_or_bytes(source)?;
        Ok(Self(guard.detach(py, || source.open_with(options))?))
    }

    fn get_weights(&self) -> PyResult<PyWeights> {
        Ok(PyWeights(get_model_weights(&self.0)?.into()))
    }

    /// Returns `weights` with the edited model's metadata. Saving the result cannot overwrite the
    /// model's data files.
    fn with_model_metadata(&self, weights: &PyWeights, edits: PyEdits) -> PyResult<PyWeights> {
        let edited = edits.0.apply_without_values(&self.0)?;
        Ok(PyWeights(with_model_metadata((*weights.0).clone(), &edited).into()))
    }

    /// Reads the tensor `name`, even one that is too small to count as a weight.
    fn read_tensor<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
        let stored = self.0.tensor(name)?;
        to_python(py, stored.to_value(CopyPolicy::Always)?)
    }

    fn get_weight_names(&self) -> Vec<String> {
        self.0.weights().iter().map(|stored| stored.name().into()).collect()
    }

    /// Returns the names of all tensors.
    fn get_tensor_names(&self) -> Vec<String> {
        self.0.tensors().iter().map(|stored| stored.name().into()).collect()
    }

    fn get_metadata(&self) -> BTreeMap<String, String> {
        self.0.metadata()
    }

    /// Returns the inputs and outputs of the edited model, without computing any new weight.
    fn get_inputs_and_outputs(
        &self,
        edits: PyEdits,
    ) -> PyResult<(Vec<PyValueInfo>, Vec<PyValueInfo>)> {
        let model = &self.0;
        let wrap_all = |values: Vec<_>| values.into_iter().map(PyValueInfo).collect();
        if edits.0.is_empty() {
            return Ok((wrap_all(model.inputs()), wrap_all(model.outputs())));
        }
        let edited = edits.0.apply_without_values(model)?;
        Ok((wrap_all(edited.inputs()), wrap_all(edited.outputs())))
    }

    fn apply_edits(&self, py: Python<'_>, edits: PyEdits) -> PyResult<Self> {
        let apply = || edits.0.apply(&self.0);
        reraise_source(py, CallGuard::start(py).detach(py, apply)).map(Self)
    }

    fn save(
        &self,
        py: Python<'_>,
        edits: PyEdits,
        path: PathBuf,
        external_data: &str,
    ) -> PyResult<()> {
        let model = &self.0;
        let guard = CallGuard::start(py);
        let options = SaveOptions::new().external_data(external_data.parse()?);
        let verify = || fold::verify(&edits.0.apply_without_values(model)?);
        let add_path_context =
            |error: dlferry::Error| error.context(format_args!("{} was not saved", path.display()));
        let warnings = guard.detach(py, verify).map_err(add_path_context)?;
        issue_warnings_at_level(py, &warnings, StackLevel::CallerOfWrapper)?;
        // After Ctrl-C during the write, the existing file is not replaced.
        let approve = || {
            Python::attach(|py| py.check_signals())
                .map_err(|exception| from_exception(ErrorKind::Cancelled, exception))
        };
        let save = || edits.0.save_if_approved(model, &path, &options, &approve);
        let saved = reraise_source(py, guard.detach(py, save))?;
        issue_warnings_at_level(py, saved.warnings(), StackLevel::CallerOfWrapper)
    }

    fn extract(&self, py: Python<'_>, inputs: Vec<String>, outputs: Vec<String>) -> PyResult<Self> {
        let inputs: Vec<_> = inputs.iter().map(String::as_str).collect();
        let outputs: Vec<_> = outputs.iter().map(String::as_str).collect();
        let extract = || fold::extract(&self.0, &inputs, &outputs);
        let extracted = CallGuard::start(py).detach(py, extract)?;
        issue_warnings_at_level(py, &extracted.warnings, StackLevel::CallerOfWrapper)?;
        Ok(Self(extracted.model))
    }

    fn to_bytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let bytes = CallGuard::start(py).detach(py, || self.0.to_bytes())?;
        Ok(PyBytes::new(py, &bytes))
    }

    /// Serializes the edited model with a placeholder for each weight. Also returns each
    /// placeholder's name and weight.
    fn split_weights(&self, py: Python<'_>, edits: PyEdits) -> PyResult<(Vec<u8>, NamedWeights)> {
        let strip = || strip_weights(&self.0, &edits.0);
        let parts = reraise_source(py, CallGuard::start(py).detach(py, strip))?;
        let owner = Arc::new(parts.file_owner);
        let make_stored = |(name, message): (String, _)| {
            let is_assigned = edits.0.is_assigned(&name);
            let copy = if is_assigned { CopyPolicy::IfNeeded } else { CopyPolicy::Always };
            (name, PyStoredTensor { owner: owner.clone(), message, copy })
        };
        Ok((parts.message, parts.weights.into_iter().map(make_stored).collect()))
    }

    /// Replaces this model's placeholders by `weights`, reversing `split_weights`. Also returns
    /// each placeholder's name.
    fn merge_weights(
        &self,
        weights: Vec<Option<Bound<'_, PyStoredTensor>>>,
    ) -> PyResult<(Self, Vec<String>)> {
        let weights = weights.iter().map(|weight| {
            weight.as_ref().map(Bound::get).map(|stored| (&*stored.owner, &stored.message))
        });
        let mut model = self.0.clone();
        let names = merge_weights(&mut model, &weights.collect::<Vec<_>>())?;
        Ok((Self(model), names))
    }

    /// Returns the initializers of the main graph, in order.
    fn get_initializers(&self) -> Vec<PyStoredTensor> {
        let owner = Arc::new(self.0.clone());
        let messages = self.0.proto().graph.iter().flat_map(|graph| &graph.initializer);
        let make_stored = |message: &TensorProto| PyStoredTensor {
            owner: owner.clone(),
            message: message.clone(),
            copy: CopyPolicy::Always,
        };
        messages.map(make_stored).collect()
    }
}
