//! `dlferry.Session`: its options, its model descriptions, and its methods.

use std::{collections::BTreeMap, ffi::OsString, path::PathBuf};

use dlferry::{Device, ErrorKind, SessionOptions};
use dlferry_bridge::internal::python::{CallGuard, LazyModule};
use pyo3::{
    prelude::*,
    pybacked::PyBackedStr,
    types::{PyDict, PyList, PyMapping, PyString},
};

use crate::{
    arguments::{List, extract_byte_count, extract_dims, extract_entries},
    errors::{issue_warnings, raise},
    interrupt::{self, Retry},
    model::{native::extract_model_source, source::ModelSource, value_info::PyValueInfo},
    ops::custom_op::with_ops,
    session::{
        arrays::Arrays, cancel_token::PyCancelToken, metadata::PyModelMetadata, node_arg::NodeArg,
        runtime,
    },
};

use crate::session::run::{self, Run, SessionState};

/// A model that is loaded by ONNX Runtime. Any number of threads may run it concurrently.
///
/// Args:
///     model: A path, a serialized model, an `onnx.ModelProto`, a `Model` or an onnx-ir model. The
///         weights of the last two are borrowed, not copied.
///     threads: The number of threads that one operator may use. By default, one per core.
///     optimize: The optimization level: "none", "basic", "extended" or "all".
///     providers: Execution providers in order of preference, each a name or a pair of a name and
///         its options, as in onnxruntime. A provider that is missing or fails is skipped with a
///         warning, as long as another remains.
///     ops: Custom operators, each created by `custom_op` or the path of a compiled library.
///     base_dir: The directory of the model's external data.
///     cache: A directory in which to store the optimized model, so that later sessions start
///         faster and share their weights.
///     cache_size: The size limit of `cache`, in bytes or as a string such as the default, "10GiB".
///     config: ONNX Runtime's session configuration entries.
///     dims: Fixed sizes for dynamic input dimensions, by name or denotation.
///     log: The minimum severity of ONNX Runtime's messages to print on standard error: "verbose",
///         "info", "warning" or "error".
///     profile: A file for per-node timings, written by `end_profiling` or when the session is
///         destroyed.
///     save_optimized: A file to write the optimized model to.
///     arrays: The type of the arrays that runs return: "tensor", "numpy" or "torch".
///
/// Raises:
///     OSError: A file cannot be read or written.
///     RuntimeError: ONNX Runtime cannot be loaded, or rejects the model.
///     TypeError: An argument has an invalid type.
///     ValueError: An argument has an invalid value.
#[pyclass(name = "Session", module = "dlferry", frozen)]
pub(crate) struct PySession(SessionState);

/// The output names, from any iterable, such as a dict's keys.
struct OutputNames(Vec<PyBackedStr>);

impl FromPyObject<'_, '_> for OutputNames {
    type Error = PyErr;

    #[inline]
    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if let Ok(list) = object.cast_exact::<PyList>() {
            return list.iter().map(|name| name.extract()).collect::<PyResult<_>>().map(Self);
        }
        if object.is_instance_of::<PyString>() {
            raise!(
                ArgumentType,
                "output_names must be a list of names, got a str: {}",
                object.repr()?
            );
        }
        object.try_iter()?.map(|name| name?.extract()).collect::<PyResult<_>>().map(Self)
    }
}

impl PySession {
    /// Parses the `device` argument of a run.
    #[inline]
    fn parse_output_device(&self, name: Option<&Bound<'_, PyAny>>) -> PyResult<Option<Device>> {
        let Some(name) = name else { return Ok(None) };
        let device = crate::arguments::parse_device(name)?;
        if !device.is_host() && matches!(self.0.arrays, Arrays::Numpy) {
            raise!(
                InvalidArgument,
                r#"device must be the CPU if arrays="numpy", got {device}: use arrays="tensor" or "torch""#
            );
        }
        Ok(Some(device))
    }
}

#[pymethods]
impl PySession {
    #[new]
    #[pyo3(signature = (
        model, /, *, threads=None, optimize="all", providers=None, ops=List::default(),
        base_dir=None, cache=None, cache_size=None, config=None, dims=None, log=None, profile=None,
        save_optimized=None, arrays="tensor",
    ))]
    #[pyo3(text_signature = "(model, /, *, threads=None, optimize='all', providers=None, ops=(), \
        base_dir=None, cache=None, cache_size=None, config=None, dims=None, log=None, profile=None, \
        save_optimized=None, arrays='tensor')")]
    #[allow(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        model: &Bound<'_, PyAny>,
        threads: Option<usize>,
        optimize: &str,
        providers: Option<List<'_>>,
        ops: List<'_>,
        base_dir: Option<PathBuf>,
        cache: Option<PathBuf>,
        cache_size: Option<&Bound<'_, PyAny>>,
        config: Option<&Bound<'_, PyMapping>>,
        dims: Option<&Bound<'_, PyMapping>>,
        log: Option<&str>,
        profile: Option<PathBuf>,
        save_optimized: Option<PathBuf>,
        arrays: &str,
    ) -> PyResult<Self> {
        let py = model.py();
        let List(ops) = ops;
        let guard = CallGuard::start(py);
        let arrays = Arrays::from_name(py, arrays)?;
        let mut options = SessionOptions::new().threads(threads.unwrap_or(0));
        options = options.optimization(optimize.parse()?);
        for provider in &providers.unwrap_or_default().0 {
            options = with_provider(options, provider)?;
        }
        options = with_ops(options, &ops)?;
        for (key, value) in extract_config(config)? {
            options = options.config(key, value);
        }
        for (name, size) in extract_dims(dims)? {
            options = options.dim(name, size);
        }
        if let Some(level) = log {
            options = options.log(level.parse()?);
        }
        let source = extract_model_source(model, base_dir.as_ref())?;
        if let Some(directory) = base_dir {
            options = options.base_dir(directory);
        }
        if let Some(directory) = cache {
            options = options.cache(directory);
        }
        if let Some(size) = cache_size {
            options = options.cache_size(extract_byte_count(
                size,
                "cache_size",
                ErrorKind::InvalidArgument,
            )?);
        }
        if let Some(path) = profile {
            options = options.profile(path);
        }
        if let Some(path) = save_optimized {
            options = options.save_optimized(path);
        }
        runtime::load_runtime(py)?;
        let retry = if ops.is_empty() { Retry::Idempotent } else { Retry::Never };
        let session = interrupt::run_interruptibly(py, &guard, retry, || match &source {
            ModelSource::File(path) => dlferry::Session::open(path, &options),
            ModelSource::Serialized(bytes) | ModelSource::MutableBuffer(bytes) => {
                dlferry::Session::from_bytes(bytes, &options)
            }
            ModelSource::Opened(model) => dlferry::Session::from_model(model, &options),
        })?;
        issue_warnings(py, session.warnings())?;
        Ok(Self(SessionState::new(session, !ops.is_empty(), arrays)))
    }

    /// Returns a handle to the same session, whose runs return another type of `arrays`.
    fn _with_arrays(&self, py: Python<'_>, arrays: &str) -> PyResult<Self> {
        let arrays = Arrays::from_name(py, arrays)?;
        Ok(Self(SessionState::new(self.0.session.clone(), self.0.has_custom_ops, arrays)))
    }

    /// Returns the time at which profiling started, in nanoseconds.
    fn _get_profiling_start_time(&self) -> PyResult<u64> {
        Ok(dlferry_ort::internal::get_profiling_start_time(&self.0.session)?)
    }

    /// The inputs, in the graph's order.
    #[getter(inputs)]
    fn get_input_infos(&self) -> Vec<PyValueInfo> {
        self.0.session.inputs().iter().cloned().map(PyValueInfo).collect()
    }

    /// The outputs, in the graph's order.
    #[getter(outputs)]
    fn get_output_infos(&self) -> Vec<PyValueInfo> {
        self.0.session.outputs().iter().cloned().map(PyValueInfo).collect()
    }

    /// The model's `metadata_props`, as a dict.
    #[getter]
    fn metadata(&self) -> PyResult<BTreeMap<String, String>> {
        Ok(self.0.session.metadata()?.custom)
    }

    /// Describe the inputs as onnxruntime does.
    ///
    /// Returns:
    ///     A `NodeArg` for each input, in the graph's order.
    fn get_inputs(&self) -> Vec<NodeArg> {
        self.0.session.inputs().iter().cloned().map(NodeArg).collect()
    }

    /// Describe the outputs as onnxruntime does.
    ///
    /// Returns:
    ///     A `NodeArg` for each output, in the graph's order.
    fn get_outputs(&self) -> Vec<NodeArg> {
        self.0.session.outputs().iter().cloned().map(NodeArg).collect()
    }

    /// Describe the initializers that a run may override, as onnxruntime does.
    ///
    /// Returns:
    ///     A `NodeArg` for each initializer that is also a graph input.
    fn get_overridable_initializers(&self) -> Vec<NodeArg> {
        self.0.session.overridable_initializers().iter().cloned().map(NodeArg).collect()
    }

    /// Read the model's metadata.
    ///
    /// Returns:
    ///     A `ModelMetadata` with the producer, description and `metadata_props`.
    ///
    /// Raises:
    ///     RuntimeError: ONNX Runtime cannot read the metadata.
    fn get_modelmeta(&self) -> PyResult<PyModelMetadata> {
        Ok(self.0.session.metadata()?.into())
    }

    /// List the execution providers in use.
    ///
    /// Returns:
    ///     The provider names, in order of preference.
    fn get_providers(&self) -> Vec<String> {
        self.0.session.providers().to_vec()
    }

    /// Stop profiling, and write the file that `profile` named.
    ///
    /// Returns:
    ///     The path of the profile.
    ///
    /// Raises:
    ///     OSError: The file cannot be written.
    ///     RuntimeError: ONNX Runtime wrote no profile.
    ///     ValueError: The session is not profiling.
    fn end_profiling(&self, py: Python<'_>) -> PyResult<OsString> {
        Ok(py.detach(|| self.0.session.end_profiling())?.into_os_string())
    }

    /// Run the model. A timeout, a cancellation or Ctrl-C stops the run before its next node.
    ///
    /// Args:
    ///     output_names: The outputs to compute, or None for all.
    ///     input_feed: A mapping from input names to any arrays that `as_tensor` accepts.
    ///     run_options: A `dlferry.onnxruntime.RunOptions`. onnxruntime's own class cannot list its
    ///         settings, so it is rejected if unknown ones could affect the run.
    ///     out: A mapping from output names to contiguous, writable arrays that receive them.
    ///     in_place: A mapping from input names to output names. The array that feeds the input
    ///         also receives the output, without a copy if TensorScatter or an attention kernel
    ///         such as GroupQueryAttention connects the two.
    ///     device: The device of the returned tensors, such as "cuda:0", so that they can feed the
    ///         next run without a copy. The default is the CPU. Values other than numeric tensors
    ///         are always returned on the CPU.
    ///     timeout: The maximum duration of the run, in seconds.
    ///     cancel: A `CancelToken` that stops the run.
    ///     config: ONNX Runtime's run configuration entries.
    ///     copy: True copies every input. False forbids copies, and lets an output share an input's
    ///         memory. By default such an output is copied.
    ///
    /// Returns:
    ///     A list of the outputs. Each is a writable array of the type that `arrays` selects, a
    ///     list for a sequence, a dict for a map, or None for an absent optional.
    ///
    /// Raises:
    ///     BufferError: `copy` is False, and an array would have to be copied.
    ///     CancelledError: `cancel` was cancelled, or `run_options.terminate` is set.
    ///     RuntimeError: ONNX Runtime fails to run the model.
    ///     TimeoutError: `timeout` expired.
    ///     TypeError: An input has an unexpected type or dtype.
    ///     ValueError: A name is unknown or missing, or an input has an unexpected shape.
    #[pyo3(signature = (
        output_names, input_feed, run_options=None, *, out=None, in_place=None, device=None, timeout=None, cancel=None, config=None, copy=None,
    ))]
    #[allow(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn run<'py>(
        this: &Bound<'py, Self>,
        output_names: Option<OutputNames>,
        input_feed: &Bound<'py, PyAny>,
        run_options: Option<&Bound<'py, PyAny>>,
        out: Option<&Bound<'py, PyAny>>,
        in_place: Option<&Bound<'py, PyAny>>,
        device: Option<&Bound<'py, PyAny>>,
        timeout: Option<f64>,
        cancel: Option<&Bound<'py, PyCancelToken>>,
        config: Option<&Bound<'py, PyMapping>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyList>> {
        let guard = CallGuard::start(input_feed.py());
        let combined = apply_run_options(this, run_options, input_feed, cancel, config)?;
        let (input_feed, cancel, config) = match &combined {
            Some((feed, cancel, config)) => (feed, cancel.as_ref(), Some(config)),
            None => (input_feed, cancel, config),
        };
        let deadline = run::compute_deadline(timeout)?;
        let names = output_names.map(|names| names.0);
        let device = this.get().parse_output_device(device)?;
        let run = Run::new(&this.get().0, names, input_feed, out, in_place, device, copy)?;
        let (cancel, config) = (cancel.map(Bound::get), extract_config(config)?);
        run.execute_request(input_feed.py(), &guard, deadline, cancel, &config)
    }

    /// Run the model on a thread of the asyncio event loop's default executor.
    ///
    /// Cancelling the task stops the run, and waits until it has stopped.
    ///
    /// Args:
    ///     output_names, input_feed, run_options, out, in_place, device, cancel, config, copy: As in
    ///         `run`.
    ///     timeout: The maximum duration in seconds, including the wait for a thread.
    ///
    /// Returns:
    ///     A coroutine whose result is the list that `run` returns.
    ///
    /// Raises:
    ///     dlferry.Error: In the same cases as `run`.
    #[pyo3(signature = (
        output_names, input_feed, run_options=None, *, out=None, in_place=None, device=None, timeout=None, cancel=None, config=None, copy=None,
    ))]
    #[allow(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn run_async<'py>(
        this: &Bound<'py, Self>,
        output_names: Option<OutputNames>,
        input_feed: &Bound<'py, PyAny>,
        run_options: Option<&Bound<'py, PyAny>>,
        out: Option<&Bound<'py, PyAny>>,
        in_place: Option<&Bound<'py, PyAny>>,
        device: Option<&Bound<'py, PyAny>>,
        timeout: Option<f64>,
        cancel: Option<&Bound<'py, PyCancelToken>>,
        config: Option<&Bound<'py, PyMapping>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let _guard = CallGuard::start(this.py());
        let (input_feed, cancel, config) =
            match apply_run_options(this, run_options, input_feed, cancel, config)? {
                Some((feed, cancel, config)) => (feed, cancel, Some(config)),
                None => (input_feed.clone(), cancel.cloned(), config.cloned()),
            };
        // An invalid timeout raises immediately, not when the run is awaited.
        run::compute_deadline(timeout)?;
        // The caller may reuse the same dicts for its next run.
        let feed = run::copy_to_dict(&input_feed)?;
        let config = config.map(|config| run::copy_to_dict(&config)).transpose()?;
        let out = out.map(run::copy_to_dict).transpose()?;
        let in_place = in_place.map(run::copy_to_dict).transpose()?;
        let device = this.get().parse_output_device(device)?.map(|device| device.to_string());
        if let Some(stream) = this.get().0.session.stream() {
            run::make_stream_wait(&feed, stream)?;
            if let Some(out) = &out {
                run::make_stream_wait(out, stream)?;
            }
        }
        let timeout = timeout.filter(|seconds| seconds.is_finite());
        let arguments = (
            this,
            output_names.map(|names| names.0),
            feed,
            out,
            in_place,
            device,
            timeout,
            cancel,
            config,
            copy,
        );
        this.py().import("dlferry._async")?.call_method1("run_async", arguments)
    }

    fn __repr__(&self) -> String {
        let format_values = |values: &[dlferry::ValueInfo]| {
            let format =
                |value: &dlferry::ValueInfo| format!("{}: {}", value.name(), value.value_type());
            values.iter().map(format).collect::<Vec<_>>().join(", ")
        };
        let inputs = format_values(self.0.session.inputs());
        let outputs = format_values(self.0.session.outputs());
        format!("<dlferry.Session ({inputs}) -> ({outputs})>")
    }
}

/// The `input_feed`, `cancel` and `config` arguments of a run.
type RunArguments<'py> =
    (Bound<'py, PyAny>, Option<Bound<'py, PyCancelToken>>, Bound<'py, PyMapping>);

/// Combines `run_options`, if there are any, with the other arguments of a run.
#[inline]
fn apply_run_options<'py>(
    session: &Bound<'py, PySession>,
    run_options: Option<&Bound<'py, PyAny>>,
    input_feed: &Bound<'py, PyAny>,
    cancel: Option<&Bound<'py, PyCancelToken>>,
    config: Option<&Bound<'py, PyMapping>>,
) -> PyResult<Option<RunArguments<'py>>> {
    static RUN_OPTIONS: LazyModule = LazyModule::new("dlferry._run_options");
    let Some(options) = run_options else { return Ok(None) };
    let arguments = (session, options, input_feed, cancel, config);
    RUN_OPTIONS.get(session.py())?.call_method1("apply_run_options", arguments)?.extract().map(Some)
}

/// Extracts configuration entries, and converts each value to a string.
#[inline]
fn extract_config(config: Option<&Bound<'_, PyMapping>>) -> PyResult<Vec<(String, String)>> {
    if config.is_none() {
        return Ok(Vec::new());
    }
    let entries = extract_entries(config)?.into_iter();
    entries.map(|(key, value)| Ok((key, value.str()?.to_str()?.into()))).collect()
}

fn with_provider(options: SessionOptions, provider: &Bound<'_, PyAny>) -> PyResult<SessionOptions> {
    if let Ok(name) = provider.cast::<PyString>() {
        return Ok(options.provider(name.to_str()?));
    }
    let (name, settings): (String, Bound<'_, PyDict>) = provider.extract()?;
    Ok(options.provider_with(
        &name,
        settings.copy()?.iter().map(|(key, value)| (key.to_string(), value.to_string())),
    ))
}
