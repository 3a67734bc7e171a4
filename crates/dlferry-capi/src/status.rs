//! Converts errors and panics to status codes with a thread-local message.

use std::{
    any::Any,
    cell::RefCell,
    ffi::{CString, c_char},
    fmt::Display,
    panic::{AssertUnwindSafe, catch_unwind},
};

use dlferry::{ErrorKind, Result};

/// The result of a call. dlferry_last_error() returns the details. Later versions may add codes.
#[repr(C)]
#[allow(non_camel_case_types)]
pub enum DlferryStatus {
    /// The call succeeded.
    DLFERRY_OK = 0,
    /// An argument is NULL, or invalid in a way that no other code covers.
    DLFERRY_INVALID_ARGUMENT = 1,
    /// A copy is required, but the copy policy is DLFERRY_COPY_NEVER.
    DLFERRY_COPY_REQUIRED = 2,
    /// A dtype or value kind is unknown, mismatched, or not supported by the destination.
    DLFERRY_DTYPE = 3,
    /// The shape or strides are invalid or mismatched.
    DLFERRY_SHAPE = 4,
    /// The length of the data does not match the shape.
    DLFERRY_LENGTH = 5,
    /// A stored value does not fit its dtype.
    DLFERRY_OUT_OF_RANGE = 6,
    /// The operation is not supported on the tensor's device.
    DLFERRY_DEVICE = 7,
    /// A DLPack descriptor violates the specification.
    DLFERRY_DLPACK = 8,
    /// An allocation failed.
    DLFERRY_OUT_OF_MEMORY = 9,
    /// The input exceeds a documented limit.
    DLFERRY_LIMIT = 10,
    /// Reading or writing a file failed.
    DLFERRY_IO = 11,
    /// The file or message is corrupt or truncated.
    DLFERRY_MALFORMED = 12,
    /// The file is not in the expected format.
    DLFERRY_WRONG_FORMAT = 13,
    /// A tensor's external data has a forbidden location or an invalid byte range.
    DLFERRY_EXTERNAL_DATA = 14,
    /// The input is valid, but uses a feature that dlferry does not support.
    DLFERRY_UNSUPPORTED = 15,
    /// A name is unknown, missing or duplicated.
    DLFERRY_NAME = 16,
    /// ONNX Runtime could not be found or loaded.
    DLFERRY_RUNTIME_MISSING = 17,
    /// ONNX Runtime failed to load or run a model, or a fold's check found a mismatch.
    DLFERRY_RUNTIME = 18,
    /// An internal error occurred, which is a bug in dlferry.
    DLFERRY_INTERNAL = 19,
    /// The run exceeded its timeout.
    DLFERRY_TIMED_OUT = 20,
    /// The run was cancelled by its token, or because the process is exiting.
    DLFERRY_CANCELLED = 21,
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Returns the message of this thread's last failure, or an empty string. The library owns the
/// string, which is valid until this thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn dlferry_last_error() -> *const c_char {
    LAST_ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Returns the library's version, such as "0.1.0", as a static string.
#[unsafe(no_mangle)]
pub extern "C" fn dlferry_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Runs the `body` of a C function. Converts an error or a panic to a status code, and stores the
/// message for `dlferry_last_error`.
pub(crate) fn catch_errors(body: impl FnOnce() -> Result<()>) -> DlferryStatus {
    let (status, message) = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return DlferryStatus::DLFERRY_OK,
        Ok(Err(error)) => (to_status(error.kind()), error.to_string()),
        Err(panic) => {
            let message = format!("dlferry panicked: {}", get_panic_message(&*panic));
            (DlferryStatus::DLFERRY_INTERNAL, message)
        }
    };
    let _ = LAST_ERROR.try_with(|last_error| last_error.replace(to_c_message(message)));
    status
}

/// Converts a human-readable `message` to a C string, escaping each NUL.
pub(crate) fn to_c_message(message: impl Display) -> CString {
    CString::new(message.to_string().replace('\0', "\\0")).unwrap_or_default()
}

fn get_panic_message(payload: &(dyn Any + Send)) -> &str {
    if let Some(message) = payload.downcast_ref::<String>() {
        return message;
    }
    payload.downcast_ref::<&str>().copied().unwrap_or("no message")
}

fn to_status(kind: ErrorKind) -> DlferryStatus {
    use DlferryStatus::*;
    match kind {
        ErrorKind::CopyRequired(_) => DLFERRY_COPY_REQUIRED,
        ErrorKind::DType => DLFERRY_DTYPE,
        ErrorKind::Shape => DLFERRY_SHAPE,
        ErrorKind::Length => DLFERRY_LENGTH,
        ErrorKind::OutOfRange => DLFERRY_OUT_OF_RANGE,
        ErrorKind::Device => DLFERRY_DEVICE,
        ErrorKind::Dlpack => DLFERRY_DLPACK,
        ErrorKind::OutOfMemory => DLFERRY_OUT_OF_MEMORY,
        ErrorKind::Limit => DLFERRY_LIMIT,
        ErrorKind::Io(_) => DLFERRY_IO,
        ErrorKind::Malformed => DLFERRY_MALFORMED,
        ErrorKind::WrongFormat => DLFERRY_WRONG_FORMAT,
        ErrorKind::ExternalData => DLFERRY_EXTERNAL_DATA,
        ErrorKind::Unsupported => DLFERRY_UNSUPPORTED,
        ErrorKind::Name => DLFERRY_NAME,
        ErrorKind::RuntimeMissing => DLFERRY_RUNTIME_MISSING,
        ErrorKind::Runtime => DLFERRY_RUNTIME,
        ErrorKind::TimedOut => DLFERRY_TIMED_OUT,
        ErrorKind::Cancelled => DLFERRY_CANCELLED,
        _ => DLFERRY_INVALID_ARGUMENT,
    }
}
