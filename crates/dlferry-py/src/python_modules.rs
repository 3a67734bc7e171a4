//! The Python modules that the native code calls often. Each is imported on first use.

use dlferry_bridge::internal::python::LazyModule;

/// This extension module, whose functions a pickle references.
pub(crate) static NATIVE: LazyModule = LazyModule::new("dlferry._native");

pub(crate) static PICKLE: LazyModule = LazyModule::new("pickle");

/// `_errors.py`, which defines the exception classes.
pub(crate) static ERRORS: LazyModule = LazyModule::new("dlferry._errors");

/// `_numpy.py`, the Python part of the NumPy conversions. Importing it imports NumPy.
pub(crate) static NUMPY_HELPERS: LazyModule = LazyModule::new("dlferry._numpy");

/// `_model.py`, which converts Python model objects.
pub(crate) static MODEL_HELPERS: LazyModule = LazyModule::new("dlferry._model");
