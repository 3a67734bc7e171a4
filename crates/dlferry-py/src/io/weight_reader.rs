//! The lookups of the mapping that `load_weights` returns.

use std::sync::Arc;

use dlferry::{CopyPolicy, Device, Value, Weights};
use pyo3::{exceptions::PyKeyError, prelude::*};

use crate::{
    arguments::parse_device,
    errors::{add_context, raise},
    io::{decode::get_decode_policy, weights::PyWeights},
    session::arrays::Arrays,
    tensor::{strings::PyStringTensor, to_python::to_python},
};

/// Weights, with the options that apply to each lookup.
#[pyclass(name = "_WeightReader", module = "dlferry._native", frozen)]
pub(crate) struct PyWeightReader {
    weights: Arc<Weights>,
    copy: CopyPolicy,
    arrays: Arrays,
    device: Option<Device>,
}

#[pymethods]
impl PyWeightReader {
    #[new]
    #[pyo3(signature = (weights, copy, arrays, device))]
    fn new(
        py: Python<'_>,
        weights: &PyWeights,
        copy: Option<bool>,
        arrays: &str,
        device: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let device = device.map(parse_device).transpose()?.filter(|device| *device != Device::CPU);
        let arrays = Arrays::from_name(py, arrays)?;
        if let Some(device) = device {
            if copy == Some(false) {
                raise!(InvalidArgument, "copy=False maps the file, which {device} cannot share");
            }
            if let Arrays::Numpy = arrays {
                raise!(InvalidArgument, r#"arrays="numpy" requires the CPU, got device {device}"#);
            }
        }
        Ok(Self { weights: weights.0.clone(), copy: get_decode_policy(copy), arrays, device })
    }

    fn get<'py>(&self, key: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = key.py();
        let make_key_error = || PyKeyError::new_err((key.clone().unbind(),));
        let name: &str = key.extract().map_err(|_| make_key_error())?;
        let result = py.detach(|| match self.device {
            Some(device) => self.weights.get_on_device(name, device),
            None => self.weights.get(name, self.copy),
        });
        match (result, &self.arrays) {
            (Err(_), _) if !self.contains(key)? => Err(make_key_error()),
            (Ok(Value::Tensor(tensor)), arrays) => arrays
                .wrap_tensor(py, tensor)
                .map_err(|exception| add_context(py, exception, "tensor", name)),
            (Ok(Value::Strings(strings)), Arrays::Numpy | Arrays::Torch(..)) => {
                PyStringTensor(strings).numpy(py)
            }
            (result, _) => to_python(py, result?),
        }
    }

    fn contains(&self, key: &Bound<'_, PyAny>) -> PyResult<bool> {
        let Ok(name) = key.extract::<&str>() else { return Ok(false) };
        // A shard that cannot be opened may contain the tensor.
        Ok(self.weights.contains(name) || self.weights.open_shards().map(|()| false)?)
    }
}
