//! The error type that all dlferry crates share, and the macros that build it.
//!
//! Executors and custom kernels call back across crates, and the C and Python bindings each map one
//! list of kinds, so per-crate error types would only be converted back and forth.

use std::{error, fmt, io, path::Path};

use crate::CopyReason;

/// The result of any fallible dlferry call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The machine-readable category of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A copy was necessary, but [`CopyPolicy::Never`](crate::CopyPolicy::Never) forbade it.
    CopyRequired(CopyReason),
    /// A dtype or value type is unknown, mismatched, or unsupported by the operation.
    DType,
    /// A shape or strides are invalid or mismatched.
    Shape,
    /// The length of the data does not match the shape.
    Length,
    /// A stored value is out of range for its dtype.
    OutOfRange,
    /// The memory's device does not support the operation, or a device call failed.
    Device,
    /// A DLPack descriptor violates the specification.
    Dlpack,
    /// An allocation failed.
    OutOfMemory,
    /// The input exceeds a documented limit.
    Limit,
    /// A file operation failed with this I/O error.
    Io(io::ErrorKind),
    /// A file or message is corrupt or truncated.
    Malformed,
    /// A file has a different format than the one requested.
    WrongFormat,
    /// A tensor's external data has a forbidden location or an invalid range.
    ExternalData,
    /// The input is valid, but uses a feature that dlferry does not support.
    Unsupported,
    /// A name is unknown, missing or duplicated.
    Name,
    /// An argument is invalid in a way that no other kind covers.
    InvalidArgument,
    /// ONNX Runtime could not be found or loaded.
    RuntimeMissing,
    /// ONNX Runtime rejected a model or failed to run it.
    Runtime,
    /// A run exceeded its timeout.
    TimedOut,
    /// A run was cancelled by its cancel token, or because the process is exiting.
    Cancelled,
    /// An argument from a dynamically typed caller, such as Python, has an unexpected type.
    ArgumentType,
}

/// The error type of every fallible dlferry call: an [`ErrorKind`], and a message that names the
/// file, tensor or node and the cause.
pub struct Error(Box<Details>);

struct Details {
    kind: ErrorKind,
    message: String,
    runtime_code: Option<i32>,
    source: Option<Box<dyn error::Error + Send + Sync>>,
}

impl Error {
    /// Creates an error from its `kind` and `message`.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details { kind, message: message.into(), runtime_code: None, source: None }))
    }

    /// Creates an `Io` error for a failed operation on the file at `path`.
    #[cold]
    pub fn io(path: &Path, cause: io::Error) -> Self {
        Self::new(ErrorKind::Io(cause.kind()), format!("{}: {cause}", path.display()))
            .with_source(cause)
    }

    /// Prefixes the message with `context`, such as a path or tensor name.
    #[cold]
    #[must_use]
    pub fn context(mut self, context: impl fmt::Display) -> Self {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }

    /// Attaches the underlying error, for [`std::error::Error::source`].
    #[must_use]
    pub fn with_source(mut self, source: impl error::Error + Send + Sync + 'static) -> Self {
        self.0.source = Some(Box::new(source));
        self
    }

    /// Attaches ONNX Runtime's `OrtErrorCode`, which selects a class in `dlferry.onnxruntime`.
    #[doc(hidden)]
    #[must_use]
    pub fn with_runtime_code(mut self, code: i32) -> Self {
        self.0.runtime_code = Some(code);
        self
    }

    /// Returns the code from [`with_runtime_code`](Self::with_runtime_code).
    #[doc(hidden)]
    pub fn runtime_code(&self) -> Option<i32> {
        self.0.runtime_code
    }

    /// Returns the error's category.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }
}

/// Lets `?` propagate an `io::Error`. [`Error::io`] also adds the path to the message.
///
/// ```
/// use dlferry::{ErrorKind, Result};
///
/// fn read_labels() -> Result<String> {
///     Ok(std::fs::read_to_string("no such file")?)
/// }
/// assert_eq!(read_labels().unwrap_err().kind(), ErrorKind::Io(std::io::ErrorKind::NotFound));
/// ```
impl From<io::Error> for Error {
    #[cold]
    fn from(cause: io::Error) -> Self {
        Self::new(ErrorKind::Io(cause.kind()), cause.to_string()).with_source(cause)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl error::Error for Error {
    fn source(&self) -> Option<&(dyn error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

/// Builds an [`Error`] from a kind and a format string.
#[doc(hidden)]
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns early with the [`error!`] built from these arguments.
#[doc(hidden)]
#[macro_export]
macro_rules! bail {
    ($($arguments:tt)+) => { return Err($crate::error!($($arguments)+)) };
}
