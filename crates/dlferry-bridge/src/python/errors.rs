//! Converts dlferry's errors to Python exceptions.

use std::{error::Error as _, io};

use once_cell::race::OnceBox;
use pyo3::{
    exceptions::{
        PyBufferError, PyException, PyMemoryError, PyRuntimeError, PyTimeoutError, PyTypeError,
        PyValueError,
    },
    prelude::*,
};

use crate::{Error, ErrorKind, Result, error};

static EXCEPTION_MODULE: OnceBox<Py<PyModule>> = OnceBox::new();

/// Makes this extension raise the classes in `module`, which subclass the built-in exceptions.
pub fn set_exception_module(module: Bound<'_, PyModule>) {
    let _ = EXCEPTION_MODULE.set(Box::new(module.unbind()));
}

/// Returns the built-in exception for `kind`, and the name of its subclass in the exception module.
fn map_error_kind(kind: ErrorKind, message: String) -> (PyErr, &'static str) {
    use ErrorKind::*;
    match kind {
        CopyRequired(_) => (PyBufferError::new_err(message), "CopyRequiredError"),
        Device | Dlpack => (PyBufferError::new_err(message), "ExchangeError"),
        DType | ArgumentType => (PyTypeError::new_err(message), "InvalidTypeError"),
        OutOfMemory => (PyMemoryError::new_err(message), "OutOfMemoryError"),
        Io(kind @ io::ErrorKind::NotFound) => {
            (io::Error::new(kind, message).into(), "PathNotFoundError")
        }
        Io(kind) => (io::Error::new(kind, message).into(), "FileError"),
        Runtime | RuntimeMissing => (PyRuntimeError::new_err(message), "RunError"),
        Cancelled => (PyRuntimeError::new_err(message), "CancelledError"),
        TimedOut => (PyTimeoutError::new_err(message), "TimedOutError"),
        _ => (PyValueError::new_err(message), "InvalidValueError"),
    }
}

/// Converts to the built-in exception for the error's kind: `BufferError` for a forbidden copy or a
/// failed DLPack exchange, and otherwise `TypeError`, `ValueError`, `OSError`, `MemoryError`,
/// `TimeoutError` or `RuntimeError`.
impl From<Error> for PyErr {
    #[cold]
    fn from(error: Error) -> Self {
        make_exception(error.kind(), &error)
    }
}

/// Converts `error` to a `BufferError`, as the DLPack and buffer protocols require. An allocation
/// failure remains a `MemoryError`.
#[cold]
pub fn to_buffer_error(error: Error) -> PyErr {
    match error.kind() {
        ErrorKind::OutOfMemory | ErrorKind::CopyRequired(_) => error.into(),
        _ => make_exception(ErrorKind::Dlpack, &error),
    }
}

fn make_exception(kind: ErrorKind, error: &Error) -> PyErr {
    Python::attach(|py| {
        let cause = error.source().and_then(|source| source.downcast_ref::<PyErr>());
        let cause = cause.map(|cause| cause.clone_ref(py));
        // KeyboardInterrupt and SystemExit from a callback propagate unchanged.
        if let Some(cause) = &cause
            && !cause.is_instance_of::<PyException>(py)
        {
            return cause.clone_ref(py);
        }
        let (mut exception, subclass) = map_error_kind(kind, error.to_string());
        if let Some(module) = EXCEPTION_MODULE.get() {
            let instance = module.bind(py).call_method1(subclass, (error.to_string(),));
            let instance = instance.and_then(|instance| {
                instance.setattr("_kind", format!("{kind:?}"))?;
                instance.setattr("_runtime_code", error.runtime_code())?;
                Ok(instance)
            });
            exception = instance.map_or_else(|error| error, PyErr::from_value);
        }
        exception.set_cause(py, cause);
        exception
    })
}

/// Converts a result's error as the DLPack and buffer protocols require.
pub trait OrBufferError<T> {
    /// Maps the error with `to_buffer_error`.
    fn or_buffer_error(self) -> PyResult<T>;
}

impl<T> OrBufferError<T> for Result<T> {
    #[inline]
    fn or_buffer_error(self) -> PyResult<T> {
        self.map_err(to_buffer_error)
    }
}

/// Wraps `exception` in an [`Error`]. When that error is raised, `exception` is its `__cause__`.
pub fn from_exception(kind: ErrorKind, exception: PyErr) -> Error {
    Error::new(kind, exception.to_string()).with_source(exception)
}

/// Runs `delete` with any pending exception saved and then restored, because a foreign deleter may
/// call into Python, which would clear the exception.
#[inline]
pub(super) fn with_saved_exception(py: Python<'_>, delete: impl FnOnce()) {
    if !PyErr::occurred(py) {
        return delete();
    }
    let [mut class, mut value, mut traceback] = [std::ptr::null_mut(); 3];
    #[allow(unsafe_code, deprecated)]
    // SAFETY: the GIL is held, and `PyErr_Restore` takes back the three fetched references.
    unsafe {
        pyo3::ffi::PyErr_Fetch(&mut class, &mut value, &mut traceback);
        delete();
        pyo3::ffi::PyErr_Restore(class, value, traceback);
    }
}

#[cold]
pub(super) fn make_masked_array_error() -> PyErr {
    error!(DType, "masked arrays are not supported: pass the array's filled() or data").into()
}

/// Returns the name of the type of `object`, for error messages.
pub fn get_type_name(object: &Bound<'_, PyAny>) -> String {
    object.get_type().name().map_or_else(|_| "object".into(), |name| name.to_string())
}
