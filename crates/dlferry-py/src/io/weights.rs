//! Named tensors, from a file or from a mapping. `_weights.py` wraps them for users.

use std::{
    collections::{BTreeMap, HashMap},
    path::PathBuf,
    sync::Arc,
};

use dlferry::{ErrorKind, SaveOptions, Value, WeightsWriter};
use dlferry_bridge::internal::python::CallGuard;
use dlferry_codec::internal::get_value_type;
use pyo3::{
    prelude::*,
    types::{PyCapsule, PyDict, PyList, PyTuple},
};

use crate::{
    arguments::{extract_byte_count, extract_text},
    errors::{
        StackLevel, add_context, add_context_or_note, from_exception, get_type_name,
        issue_warnings_at_level, raise,
    },
    io::decode::get_decode_policy,
    tensor::{dtype::parse_dtype, from_python::as_tensor, to_python::to_python},
};

#[pyclass(name = "_Weights", module = "dlferry._native", frozen)]
pub(crate) struct PyWeights(pub Arc<dlferry::Weights>);

#[pymethods]
impl PyWeights {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        Ok(Self(py.detach(|| dlferry::Weights::open(path))?.into()))
    }

    /// Creates weights from a Python mapping. A file's header lists every dtype and shape, so each
    /// tensor is inspected now. A tensor that needs no extra memory is retained. Every other
    /// tensor is fetched again when it is written, so that only one is in memory at a time.
    /// Returns None if a value is a function, whose dtype and shape are unknown until it is called.
    #[staticmethod]
    pub(crate) fn from_mapping(mapping: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let py = mapping.py();
        let _guard = CallGuard::start(py);
        let is_dict = mapping.is_instance_of::<PyDict>();
        // Inspecting a dict's capsule consumes it, so functions are detected first.
        if let Ok(dict) = mapping.cast::<PyDict>()
            && dict.values().iter().any(|value| value.is_callable())
        {
            return Ok(None);
        }
        let mut types = Vec::new();
        let mut retained_values = HashMap::new();
        for key in mapping.call_method0("keys")?.try_iter()? {
            let name = extract_text(&key?, "a tensor's name")?;
            let peek_item = if is_dict { peek_dict_item } else { peek_lazy_item };
            let item = mapping.get_item(&name)?;
            if item.is_callable() {
                return Ok(None);
            }
            let PeekedTensor { value, is_retained } = peek_item(&item)
                .map_err(|exception| add_context(py, exception, "tensor", &name))?;
            types.push((name.clone(), get_value_type(&value)?));
            if is_retained {
                retained_values.insert(name, value);
            }
        }
        let mapping = mapping.clone().unbind();
        let get_value = move |name: &str| match retained_values.get(name) {
            Some(value) => Ok(value.clone()),
            None => fetch_value(&mapping, name)
                .map_err(|exception| from_exception(ErrorKind::InvalidArgument, exception)),
        };
        Ok(Some(Self(dlferry::Weights::lazy(types, get_value)?.into())))
    }

    fn with_dtype(&self, dtype: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self((*self.0).clone().with_dtype(parse_dtype(dtype)?)?.into()))
    }

    fn get_names(&self, py: Python<'_>) -> PyResult<Vec<&str>> {
        py.detach(|| self.0.open_shards())?;
        Ok(self.0.names().collect())
    }

    fn count_tensors(&self) -> PyResult<usize> {
        self.0.open_shards()?;
        Ok(self.0.names().len())
    }

    fn get_metadata(&self) -> PyResult<&BTreeMap<String, String>> {
        self.0.open_shards()?;
        Ok(self.0.metadata())
    }

    fn get<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, py.detach(|| self.0.get(name, get_decode_policy(copy)))?)
    }

    fn save(
        &self,
        py: Python<'_>,
        path: PathBuf,
        metadata: Option<&Bound<'_, PyDict>>,
        shard_size: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let guard = CallGuard::start(py);
        let mut weights = (*self.0).clone();
        let options = make_save_options(shard_size)?;
        if let Some(metadata) = metadata {
            weights = weights.with_metadata(extract_metadata(metadata)?);
        }
        let saved = guard.detach(py, || weights.save_with(path, options))?;
        issue_warnings_at_level(py, saved.warnings(), StackLevel::CallerOfWrapper)
    }
}

/// Saves an iterable of `(name, value)` pairs, where a value is an array or a function without
/// arguments that returns one. Each array is released before the next pair is requested.
#[pyfunction(name = "_save_weight_stream")]
pub(crate) fn save_weight_stream(
    pairs: &Bound<'_, PyAny>,
    path: PathBuf,
    metadata: Option<&Bound<'_, PyDict>>,
    shard_size: Option<&Bound<'_, PyAny>>,
) -> PyResult<()> {
    let py = pairs.py();
    let guard = CallGuard::start(py);
    let mut writer = WeightsWriter::new(&path, make_save_options(shard_size)?)?;
    for (key, value) in metadata.map(extract_metadata).transpose()?.unwrap_or_default() {
        writer.set_metadata(key, value);
    }
    let iterator = pairs.try_iter()?;
    // An exhausted iterator must not replace a checkpoint with an empty one.
    let mut would_erase = iterator.is(pairs) && path.is_file();
    for pair in iterator {
        let pair = pair?;
        would_erase = false;
        let is_sequence = pair.is_instance_of::<PyTuple>() || pair.is_instance_of::<PyList>();
        if !is_sequence || pair.len()? != 2 {
            let mut actual = get_type_name(&pair).to_string();
            if is_sequence {
                actual = format!("{actual} of length {}", pair.len()?);
            }
            raise!(ArgumentType, "`weights` must yield (name, array) pairs, got {actual}");
        }
        let name = extract_text(&pair.get_item(0)?, "a tensor's name")?;
        let mut array = pair.get_item(1)?;
        if array.is_callable() {
            let result = array.call0();
            array = result.map_err(|raised| add_context_or_note(py, raised, "tensor", &name))?;
        }
        let value = as_tensor(&array, None).and_then(|tensor| tensor.into_host_value(py));
        let value = value.map_err(|exception| add_context(py, exception, "tensor", &name))?;
        guard.detach(py, || writer.write_tensor(name, value))?;
        py.check_signals()?;
    }
    if would_erase {
        raise!(
            InvalidArgument,
            "{}: `weights` is an empty or exhausted iterator: pass an empty dict to replace the \
             file with no tensors",
            path.display()
        );
    }
    let saved = guard.detach(py, || writer.finish())?;
    issue_warnings_at_level(py, saved.warnings(), StackLevel::CallerOfWrapper)
}

fn make_save_options(shard_size: Option<&Bound<'_, PyAny>>) -> PyResult<SaveOptions> {
    let Some(size) = shard_size else { return Ok(SaveOptions::new()) };
    let bytes = extract_byte_count(size, "shard_size", ErrorKind::InvalidArgument)?;
    Ok(SaveOptions::new().shard_size(bytes))
}

/// A mapping's value that was fetched to read its dtype and shape.
struct PeekedTensor {
    value: Value,
    /// Whether `value` is retained until it is written, so that it is not fetched again.
    is_retained: bool,
}

/// Inspects a dict's value. The dict keeps it alive, so retaining a shared view needs no memory.
fn peek_dict_item(item: &Bound<'_, PyAny>) -> PyResult<PeekedTensor> {
    // A capsule can be imported only once.
    if item.is_instance_of::<PyCapsule>() {
        let value = as_tensor(item, None)?.into_host_value(item.py())?;
        return Ok(PeekedTensor { value, is_retained: true });
    }
    if let Ok(shared) = as_tensor(item, Some(false)) {
        let value = shared.into_value();
        let is_on_host = value.as_tensor().ok().is_none_or(|tensor| tensor.device().is_host());
        return Ok(PeekedTensor { value, is_retained: is_on_host });
    }
    peek_lazy_item(item)
}

/// Inspects a value of a mapping that may create its values on demand, and does not retain it.
fn peek_lazy_item(item: &Bound<'_, PyAny>) -> PyResult<PeekedTensor> {
    Ok(PeekedTensor { value: as_tensor(item, None)?.into_value(), is_retained: false })
}

fn fetch_value(mapping: &Py<PyAny>, name: &str) -> PyResult<Value> {
    Python::attach(|py| as_tensor(&mapping.bind(py).get_item(name)?, None)?.into_host_value(py))
}

fn extract_metadata(metadata: &Bound<'_, PyDict>) -> PyResult<Vec<(String, String)>> {
    let extract_entry = |(key, value)| {
        let key = extract_text(&key, "a key of the metadata")?;
        let value = extract_text(&value, &format!("the metadata {key:?}"))?;
        Ok((key, value))
    };
    metadata.iter().map(extract_entry).collect()
}
