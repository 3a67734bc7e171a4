//! One call of `Session.run`.
//!
//! [`Run::new`] converts the arguments while the GIL is held. [`Run::execute_request`] builds the
//! request and runs it without the GIL, and then converts the results. The request is built there
//! because a run that Ctrl-C has cancelled may be restarted.
#![allow(unsafe_code)]

use std::{collections::HashMap, time::Instant};

use dlferry::{CopyPolicy, Device, Request, Result, Session, Tensor, Value, ValueType};
use dlferry_bridge::internal::python::{CallGuard, ImportOptions, get_declared_device};
use dlferry_ort::internal::{
    convert_timeout, get_zip_map, include_buffered_outputs, mark_buffers_as_ordered,
    return_zip_map_scores,
};
use pyo3::{
    prelude::*,
    pybacked::PyBackedStr,
    types::{IntoPyDict, PyDict, PyList, PyTuple},
};
use smallvec::SmallVec;

use crate::{
    errors::{add_context, get_type_name, raise},
    interrupt::{self, Retry},
    session::{arrays::Arrays, cancel_token::PyCancelToken},
    tensor::{
        from_python::{as_tensor_for_stream, as_value},
        to_python::convert_zip_map,
    },
};

/// A list that needs no allocation for the inputs or outputs of a typical model.
type List<T> = SmallVec<[T; 4]>;

/// A loaded session, with the settings that its runs need.
pub(super) struct SessionState {
    pub session: Session,
    pub input_indices: HashMap<String, usize>,
    pub has_custom_ops: bool,
    pub arrays: Arrays,
}

impl SessionState {
    pub fn new(session: Session, has_custom_ops: bool, arrays: Arrays) -> Self {
        let names = session.inputs().iter().map(|input| input.name().to_owned());
        Self { input_indices: names.zip(0..).collect(), session, has_custom_ops, arrays }
    }

    /// Returns the declared type of the input `name`. Feeds usually follow the graph's order, so
    /// `index_hint` is tried before the hash map.
    #[inline]
    fn get_input_type(&self, name: &str, index_hint: usize) -> &ValueType {
        let inputs = self.session.inputs();
        if let Some(input) = inputs.get(index_hint)
            && input.name() == name
        {
            return input.value_type();
        }
        self.input_indices
            .get(name)
            .map_or(&ValueType::Unknown, |&index| inputs[index].value_type())
    }
}

/// An array that receives an output.
struct OutputBuffer {
    output: PyBackedStr,
    /// The input that the array also feeds, if it is updated in place.
    input: Option<PyBackedStr>,
    tensor: Tensor,
}

pub(super) struct Run<'a> {
    state: &'a SessionState,
    /// The requested output names, or `None` for all outputs.
    names: Option<Vec<PyBackedStr>>,
    inputs: List<(PyBackedStr, Value)>,
    buffers: Vec<OutputBuffer>,
    device: Option<Device>,
    copy: CopyPolicy,
}

impl<'a> Run<'a> {
    #[inline]
    pub fn new(
        state: &'a SessionState,
        names: Option<Vec<PyBackedStr>>,
        feed: &Bound<'_, PyAny>,
        out: Option<&Bound<'_, PyAny>>,
        in_place: Option<&Bound<'_, PyAny>>,
        device: Option<Device>,
        copy: Option<bool>,
    ) -> PyResult<Self> {
        let py = feed.py();
        let stream = state.session.stream();
        // Without a stream, the run waits for the whole device. Under `copy=False` an input may
        // outlive the run, as an output.
        let waits_for_device = stream.is_none() && copy != Some(false);
        let import = ImportOptions::new(copy.filter(|&copy| !copy));
        let import = ImportOptions { stream, waits_for_device, ..import };
        let mut in_place_outputs: HashMap<PyBackedStr, PyBackedStr> = HashMap::new();
        if let Some(in_place) = in_place {
            for (input, output) in collect_entries(in_place)? {
                in_place_outputs.insert(input.extract()?, output.extract()?);
            }
        }
        let feed = collect_entries(feed)?;
        let mut inputs = List::with_capacity(feed.len());
        let mut buffers = Vec::new();
        for (index, (name, object)) in feed.into_iter().enumerate() {
            let name: PyBackedStr = name.extract()?;
            let add_name = |exception| add_context(py, exception, "input", &name);
            if !in_place_outputs.is_empty()
                && let Some(output) = in_place_outputs.remove(&name)
            {
                let tensor = import_output_buffer(&object, stream).map_err(add_name)?;
                buffers.push(OutputBuffer { output, input: Some(name), tensor });
            } else {
                let declared_type = state.get_input_type(&name, index);
                // With `copy=True`, the run itself makes the only copy.
                let value = as_value(&object, declared_type, import).map_err(add_name)?;
                inputs.push((name, value));
            }
        }
        if let Some(name) = in_place_outputs.keys().min() {
            raise!(Name, "in_place names the input {:?}, which is not in input_feed", &**name);
        }
        if let Some(out) = out {
            for (name, object) in collect_entries(out)? {
                let output: PyBackedStr = name.extract()?;
                let tensor = import_output_buffer(&object, stream)
                    .map_err(|exception| add_context(py, exception, "out", &output))?;
                buffers.push(OutputBuffer { output, input: None, tensor });
            }
        }
        Ok(Self {
            state,
            names: names.filter(|names| !names.is_empty()),
            inputs,
            buffers,
            device,
            copy: copy.into(),
        })
    }

    #[inline]
    pub fn execute_request<'py>(
        &self,
        py: Python<'py>,
        guard: &CallGuard,
        deadline: Option<Instant>,
        cancel: Option<&PyCancelToken>,
        config: &[(String, String)],
    ) -> PyResult<Bound<'py, PyList>> {
        let buffers: HashMap<&str, &Tensor> =
            self.buffers.iter().map(|buffer| (&*buffer.output, &buffer.tensor)).collect();
        let has_side_effects = !self.buffers.is_empty() || self.state.has_custom_ops;
        let retry = if has_side_effects { Retry::Never } else { Retry::Idempotent };
        let outputs = interrupt::run_interruptibly(py, guard, retry, || {
            let mut request = self.build_request()?;
            if let Some(deadline) = deadline {
                request = request.timeout(deadline.saturating_duration_since(Instant::now()));
            }
            if let Some(cancel) = cancel {
                for token in cancel.get_tokens() {
                    request = request.cancel(token);
                }
            }
            for (key, value) in config {
                request = request.config(key, value);
            }
            self.state.session.run_with(request)
        })?;

        let mut values = outputs.into_values().into_iter();
        let mut results = List::with_capacity(values.len());
        let mut append_result = |name: &str| -> PyResult<()> {
            let value = values.next().unwrap_or(Value::None);
            let SessionState { session, arrays, .. } = self.state;
            let result = match (buffers.get(name), get_zip_map(session, name)) {
                (Some(&buffer), _) => arrays.wrap_tensor(py, buffer.clone()),
                (None, Some(zip_map)) => convert_zip_map(py, zip_map, &value),
                (None, None) => arrays.convert_result(py, session, value, self.copy),
            };
            results.push(result.map_err(|exception| add_context(py, exception, "output", name))?);
            Ok(())
        };
        match &self.names {
            Some(names) => names.iter().try_for_each(|name| append_result(name))?,
            None => self
                .state
                .session
                .outputs()
                .iter()
                .try_for_each(|output| append_result(output.name()))?,
        }
        PyList::new(py, results)
    }

    #[inline]
    fn build_request(&self) -> Result<Request<'_>> {
        let mut request = return_zip_map_scores(include_buffered_outputs(Request::new()))
            .copy(self.copy)
            .inputs(self.inputs.iter().map(|(name, value)| (&**name, value)));
        if let Some(names) = &self.names {
            request = request.outputs(names.iter().map(|name| &**name));
        }
        if let Some(device) = self.device {
            request = request.output_device(device);
        }
        for OutputBuffer { output, input, tensor } in &self.buffers {
            // SAFETY: the run rejects a buffer that overlaps an input or another buffer. Concurrent
            // access from other Python threads is the caller's responsibility.
            let view = unsafe { tensor.foreign_view_mut() };
            request = match input {
                Some(input) => {
                    let add_name =
                        |error: dlferry::Error| error.context(format_args!("input {:?}", &**input));
                    request.in_place(input, output, view.map_err(add_name)?)
                }
                None => {
                    let add_name =
                        |error: dlferry::Error| error.context(format_args!("out {:?}", &**output));
                    request.output_into(output, view.map_err(add_name)?)
                }
            };
        }
        // Importing each buffer has already synchronized the session's stream with it.
        Ok(mark_buffers_as_ordered(request))
    }
}

/// Returns the instant `timeout` seconds from now, or `None` if `timeout` is absent or infinite.
#[inline]
pub(super) fn compute_deadline(timeout: Option<f64>) -> PyResult<Option<Instant>> {
    let Some(seconds) = timeout else { return Ok(None) };
    Ok(convert_timeout(seconds)?.and_then(|timeout| Instant::now().checked_add(timeout)))
}

/// Makes `stream` wait for pending writes to each device array in `arrays`. A library's current
/// stream is thread-local, so a run on another thread cannot do this itself.
pub(super) fn make_stream_wait(arrays: &Bound<'_, PyDict>, stream: usize) -> PyResult<()> {
    for value in arrays.values() {
        let is_list = value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>();
        let items = if is_list { value.extract()? } else { vec![value] };
        for item in items {
            if get_declared_device(&item).is_some_and(|device| !device.is_host()) {
                // Importing the array synchronizes the stream.
                as_tensor_for_stream(&item, None, Some(stream))?;
            }
        }
    }
    Ok(())
}

/// Copies the entries of `mapping` to a new dict.
pub(super) fn copy_to_dict<'py>(mapping: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
    collect_entries(mapping)?.into_py_dict(mapping.py())
}

/// Collects the items of `mapping` before any is converted, because a conversion runs Python code
/// that could modify a dict.
#[inline]
fn collect_entries<'py>(
    mapping: &Bound<'py, PyAny>,
) -> PyResult<List<(Bound<'py, PyAny>, Bound<'py, PyAny>)>> {
    match mapping.cast::<PyDict>() {
        Ok(dict) => Ok(dict.iter().collect()),
        Err(_) if mapping.hasattr("items")? => {
            mapping.call_method0("items")?.try_iter()?.map(|entry| entry?.extract()).collect()
        }
        Err(_) => raise!(
            ArgumentType,
            "expected a mapping with str keys, but got {}",
            get_type_name(mapping)
        ),
    }
}

/// Imports an array that receives an output. Never copies, because a write to a copy would be lost.
fn import_output_buffer(object: &Bound<'_, PyAny>, stream: Option<usize>) -> PyResult<Tensor> {
    Ok(as_tensor_for_stream(object, Some(false), stream)?.into_value().into_tensor()?)
}
