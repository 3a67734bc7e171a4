//! Converts a session's outputs to dlferry tensors, NumPy arrays or PyTorch tensors.

use dlferry::{
    CopyPolicy, Device, ErrorKind, Session, Tensor, Value,
    python::{ExportOptions, to_capsule},
};
use dlferry_bridge::internal::python::{
    TensorBuffer, copy_to_array_if_small, detach_if_large, get_buffer_format,
};
use dlferry_ort::internal::copy_output;
use pyo3::{IntoPyObjectExt, exceptions::PyException, prelude::*, types::PyInt};

use crate::{
    errors::{from_exception, raise},
    tensor::{
        numeric::PyTensor,
        strings::PyStringTensor,
        to_python::{convert_run_output, convert_value, to_python},
    },
};

/// The `arrays` argument of a session.
pub(crate) enum Arrays {
    Tensor,
    Numpy,
    /// Contains `torch.from_dlpack`.
    Torch(Py<PyAny>),
}

impl Arrays {
    /// Imports the library immediately, so that a missing one is reported before the first run.
    pub fn from_name(py: Python<'_>, name: &str) -> PyResult<Self> {
        match name {
            "tensor" => Ok(Self::Tensor),
            "numpy" => py.import(name).map(|_| Self::Numpy),
            "torch" => Ok(Self::Torch(py.import(name)?.getattr("from_dlpack")?.unbind())),
            _ => raise!(
                InvalidArgument,
                r#"arrays must be "tensor", "numpy" or "torch", got {name:?}"#
            ),
        }
    }

    /// Converts a run's result. Unless `copy` is `Never`, a NumPy or PyTorch array never
    /// aliases another output, because programs written for onnxruntime rely on distinct arrays.
    #[inline]
    pub fn convert_result<'py>(
        &self,
        py: Python<'py>,
        session: &Session,
        value: Value,
        copy: CopyPolicy,
    ) -> PyResult<Bound<'py, PyAny>> {
        if let Self::Tensor = self {
            return if copy == CopyPolicy::Never {
                to_python(py, value)
            } else {
                convert_run_output(py, value)
            };
        }
        convert_value(py, value, &|leaf| match leaf {
            Value::Strings(strings) => PyStringTensor(strings).numpy(py),
            numbers if copy == CopyPolicy::Never => self.wrap_tensor(py, numbers.into_tensor()?),
            numbers => {
                let tensor = numbers.into_tensor()?;
                if let Self::Numpy = self
                    && let Some(array) = copy_to_array_if_small(py, &tensor)?
                {
                    return Ok(array);
                }
                self.wrap_tensor(py, copy_shared_output(py, session, tensor)?)
            }
        })
    }

    /// Wraps `tensor` in an array, sharing its memory whenever the library supports it.
    #[inline]
    pub fn wrap_tensor<'py>(&self, py: Python<'py>, tensor: Tensor) -> PyResult<Bound<'py, PyAny>> {
        if let Self::Numpy = self
            && get_buffer_format(tensor.dtype()).is_some()
        {
            return TensorBuffer::new(tensor)?.into_array(py);
        }
        let tensor = PyTensor::from(tensor);
        match self {
            Self::Tensor => tensor.into_bound_py_any(py),
            Self::Numpy => tensor.numpy(py),
            Self::Torch(from_dlpack) => {
                let dtype = tensor.tensor.dtype();
                // A run's results are complete, so passing a capsule avoids a stream
                // synchronization. Every PyTorch version accepts a legacy capsule, which has no
                // sub-byte dtypes.
                let exported = if tensor.tensor.device().is_host() || dtype.is_sub_byte() {
                    tensor.into_bound_py_any(py)?
                } else {
                    let no_stream = Some(PyInt::new(py, -1).into_any());
                    to_capsule(
                        py,
                        &tensor.tensor,
                        &ExportOptions::new(no_stream, None, None, None),
                    )?
                };
                from_dlpack.bind(py).call1((exported,)).map_err(|error| {
                    if !error.is_instance_of::<PyException>(py) {
                        return error;
                    }
                    let context = format_args!("PyTorch rejected dtype {dtype}");
                    from_exception(ErrorKind::DType, error).context(context).into()
                })
            }
        }
    }
}

/// Copies an output unless it is writable and the only owner of its memory.
fn copy_shared_output(py: Python<'_>, session: &Session, mut tensor: Tensor) -> PyResult<Tensor> {
    if tensor.view_mut(CopyPolicy::Never).is_ok() {
        return Ok(tensor);
    }
    let copy = || copy_output(session, &tensor);
    // A copy on a device may wait for another thread's run, whose operator may need the GIL.
    let copied = if tensor.device() == Device::CPU {
        detach_if_large(py, tensor.nbytes(), copy)
    } else {
        py.detach(copy)
    };
    Ok(copied?)
}
