//! Converts tensors to and from Python objects, for extensions that are written with PyO3.
//!
//! With the feature `pyo3`, a [`Tensor`](crate::Tensor) can be a function's argument or result, and
//! `?` converts an [`Error`](crate::Error) to the corresponding built-in exception.
//!
//! ```no_run
//! use dlferry::{CopyPolicy, Tensor, python};
//! use pyo3::prelude::*;
//!
//! /// Takes an array of any library, and returns one of the same library.
//! #[pyfunction]
//! fn slice_rows<'py>(array: &Bound<'py, PyAny>, count: i64) -> PyResult<Bound<'py, PyAny>> {
//!     let tensor: Tensor = array.extract()?;
//!     python::to_array_like(tensor.slice_axis(0, ..count, CopyPolicy::IfNeeded)?, array)
//! }
//! ```
//!
//! The extension needs PyO3 0.30 and Python 3.11 or later, and does not need dlferry's Python
//! package. Python code can write to the memory of an imported tensor, so it must not run while
//! Rust borrows a slice of that tensor.

// This module is in the bridge because the orphan rule lets only the crate that defines `Tensor`
// implement PyO3's traits for it.

pub(crate) mod buffer_export;
pub(crate) mod buffer_import;
mod capsules;
pub(crate) mod cuda_array;
pub(crate) mod dispatch;
pub(crate) mod errors;
pub(crate) mod export;
mod from_object;
pub(crate) mod gil;
pub(crate) mod import;
pub(crate) mod import_result;
mod keyword_call;
mod ml_dtypes;
pub(crate) mod numpy;
mod numpy_abi;
pub(crate) mod once;
pub(crate) mod ownership;
pub(crate) mod producer;
mod producer_types;
pub(crate) mod pytorch;
mod request;
pub(crate) mod shutdown;
pub(crate) mod strings;
mod to_object;

pub use export::{ExportOptions, to_capsule};
pub use from_object::from_object;
pub use numpy::to_numpy;
pub use to_object::to_array_like;
