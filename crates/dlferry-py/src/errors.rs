//! Helpers for raising exceptions and issuing warnings. The exception classes are in `_errors.py`.
//!
//! The bridge converts each `dlferry::Error` to one of those classes, so `?` raises it.

pub(crate) use dlferry_bridge::internal::python::{from_exception, get_type_name};
use pyo3::{
    exceptions::{PyException, PyRuntimeWarning},
    prelude::*,
};

use crate::python_modules::ERRORS;

/// Returns early from the enclosing function, with an exception of the given kind and message.
macro_rules! raise {
    ($($arguments:tt)+) => { return Err(dlferry::error!($($arguments)+).into()) };
}
pub(crate) use raise;

/// Converts `exception` to a `dlferry.Error` whose message starts with `role` and `name`, as in
/// `input "x": ...`. KeyboardInterrupt and SystemExit are returned unchanged.
#[cold]
pub(crate) fn add_context(py: Python<'_>, exception: PyErr, role: &str, name: &str) -> PyErr {
    call_with_context(py, "add_context", exception, role, name)
}

/// Adds context like [`add_context`], but another library's exception keeps its class and gets a
/// note.
#[cold]
pub(crate) fn add_context_or_note(
    py: Python<'_>,
    exception: PyErr,
    role: &str,
    name: &str,
) -> PyErr {
    call_with_context(py, "add_context_or_note", exception, role, name)
}

fn call_with_context(
    py: Python<'_>,
    function: &str,
    exception: PyErr,
    role: &str,
    name: &str,
) -> PyErr {
    if !exception.is_instance_of::<PyException>(py) {
        return exception;
    }
    let arguments = (exception.value(py), format!("{role} {name:?}"));
    let result = ERRORS.get(py).and_then(|errors| errors.call_method1(function, arguments));
    result.map_or(exception, PyErr::from_value)
}

/// The Python line that a warning is attributed to, as the `stacklevel` of `warnings.warn`.
#[derive(Clone, Copy)]
pub(crate) enum StackLevel {
    /// The line that called the native function.
    Caller = 1,
    /// The line that called the Python wrapper around the native function.
    CallerOfWrapper = 2,
}

/// Issues each warning as a `RuntimeWarning`, from the caller's line.
pub(crate) fn issue_warnings(py: Python<'_>, warnings: &[String]) -> PyResult<()> {
    issue_warnings_at_level(py, warnings, StackLevel::Caller)
}

/// Issues each warning as a `RuntimeWarning`, from the line at `level`.
pub(crate) fn issue_warnings_at_level(
    py: Python<'_>,
    warnings: &[String],
    level: StackLevel,
) -> PyResult<()> {
    for warning in warnings {
        let category = py.get_type::<PyRuntimeWarning>();
        py.import("warnings")?.call_method1("warn", (warning, category, level as usize))?;
    }
    Ok(())
}
