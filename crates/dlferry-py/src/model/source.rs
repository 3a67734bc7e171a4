//! The model argument of `Session`, `fold`, `infer` and `compare`.
//!
//! The argument is converted while the GIL is held, and the model is opened later, without it.

use std::path::PathBuf;

use dlferry::{Bytes, Model, ReadOptions, Result, error};
use dlferry_bridge::internal::python::Buffer;
use pyo3::{
    prelude::*,
    types::{PyBytes, PyString},
};

use crate::errors::{get_type_name, raise};

pub(crate) enum ModelSource {
    File(PathBuf),
    Serialized(Bytes),
    /// A serialized model in any buffer except `bytes`. Even a read-only view may change later.
    MutableBuffer(Bytes),
    Opened(Box<Model>),
}

/// Returns whether `model` is a path or a serialized model.
pub(crate) fn is_path_or_bytes(model: &Bound<'_, PyAny>) -> PyResult<bool> {
    Ok(Buffer::is_supported_by(model)
        || model.is_instance_of::<PyString>()
        || model.hasattr("__fspath__")?)
}

impl ModelSource {
    /// Extracts a path or a serialized model. `extract_model_source` also accepts Python model
    /// objects.
    pub(crate) fn from_path_or_bytes(model: &Bound<'_, PyAny>) -> PyResult<Self> {
        if !is_path_or_bytes(model)? {
            raise!(
                ArgumentType,
                "a model must be a path, bytes, a dlferry.Model, an onnx.ModelProto or an onnx_ir.Model, not {}",
                get_type_name(model)
            );
        }
        if Buffer::is_supported_by(model) {
            let bytes = Bytes::from_owner(Buffer::new_contiguous(model)?);
            let is_immutable = model.is_instance_of::<PyBytes>();
            Ok(if is_immutable { Self::Serialized(bytes) } else { Self::MutableBuffer(bytes) })
        } else {
            Ok(Self::File(model.extract()?))
        }
    }

    pub(crate) fn open(self) -> Result<Model> {
        self.open_with(ReadOptions::new())
    }

    pub(crate) fn open_with(self, options: ReadOptions) -> Result<Model> {
        match self {
            Self::File(path) => Model::open_with(path, options),
            Self::Serialized(bytes) => Model::from_bytes(bytes, options),
            Self::MutableBuffer(bytes) => {
                let (mut copy, len) = (Vec::new(), bytes.len());
                copy.try_reserve_exact(len).map_err(|_| {
                    error!(OutOfMemory, "could not allocate {len} bytes for the model")
                })?;
                copy.extend_from_slice(&bytes);
                Model::from_bytes(copy, options)
            }
            Self::Opened(model) => Ok(*model),
        }
    }
}
