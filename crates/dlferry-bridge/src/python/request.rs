//! Calls a producer's `__dlpack__`, for any version of the protocol.
//!
//! The first call passes the arguments of the newest version. If the producer rejects them, the
//! call is retried with fewer. Only [`CopyPolicy::Never`] is forwarded, as `copy=False`.

use once_cell::race::OnceBox;
use pyo3::{
    exceptions::{PyException, PyTypeError},
    prelude::*,
    types::PyDict,
};

use super::{
    errors::{from_exception, get_type_name, to_buffer_error},
    keyword_call::KeywordCall,
};
use crate::{CopyPolicy, ErrorKind, intern};

/// The newest DLPack version whose dtypes and flags dlferry supports.
pub(super) const VERSION: (u32, u32) = (1, 4);

/// The result of a `__dlpack__` call.
pub(super) struct ExportResponse<'py> {
    pub capsule: Bound<'py, PyAny>,
    /// False if the call succeeded only without `stream`, and so may not have synchronized.
    pub accepted_stream: bool,
}

/// Requests a capsule for the default stream.
#[inline]
pub(super) fn export_for_default_stream<'py>(
    producer: &Bound<'py, PyAny>,
    copy: CopyPolicy,
) -> PyResult<ExportResponse<'py>> {
    static WITHOUT_COPY: OnceBox<KeywordCall> = OnceBox::new();
    static MAY_COPY: OnceBox<KeywordCall> = OnceBox::new();
    let py = producer.py();
    let cached = if copy == CopyPolicy::Never { &WITHOUT_COPY } else { &MAY_COPY };
    let call = cached.get_or_try_init(|| {
        let arguments = make_arguments(&py.None().into_bound(py), copy)?;
        KeywordCall::new(intern!(py, "__dlpack__"), &arguments).map(Box::new)
    })?;
    call.call_method_on(producer)
        .map(|capsule| ExportResponse { capsule, accepted_stream: true })
        .or_else(|error| {
            retry_with_fewer_arguments(producer, &py.None().into_bound(py), copy, error)
        })
}

/// Requests a capsule for `stream`, which then waits for pending writes to the tensor.
pub(super) fn export_for_stream<'py>(
    producer: &Bound<'py, PyAny>,
    stream: &Bound<'py, PyAny>,
    copy: CopyPolicy,
) -> PyResult<ExportResponse<'py>> {
    call_dlpack(producer, &make_arguments(stream, copy)?)
        .map(|capsule| ExportResponse { capsule, accepted_stream: true })
        .or_else(|error| retry_with_fewer_arguments(producer, stream, copy, error))
}

/// Requests a capsule with `stream` and `other_arguments`. A retry omits only `stream`.
pub(super) fn export_with_arguments<'py>(
    producer: &Bound<'py, PyAny>,
    stream: &Bound<'py, PyAny>,
    other_arguments: &Bound<'py, PyDict>,
) -> PyResult<ExportResponse<'py>> {
    let all_arguments = other_arguments.copy()?;
    all_arguments.set_item("stream", stream)?;
    let response = match call_dlpack(producer, &all_arguments) {
        Err(error) if stream.is_none() && error.is_instance_of::<PyTypeError>(stream.py()) => {
            call_dlpack(producer, other_arguments)
                .map(|capsule| ExportResponse { capsule, accepted_stream: false })
        }
        result => result.map(|capsule| ExportResponse { capsule, accepted_stream: true }),
    };
    response.map_err(|error| wrap_export_error(producer, error))
}

/// Builds the keyword arguments. `stream` is passed even if it is None: that is the standard's
/// default, but some producers synchronize only if it is passed explicitly.
fn make_arguments<'py>(
    stream: &Bound<'py, PyAny>,
    copy: CopyPolicy,
) -> PyResult<Bound<'py, PyDict>> {
    let py = stream.py();
    let arguments = PyDict::new(py);
    arguments.set_item(intern!(py, "stream"), stream)?;
    arguments.set_item(intern!(py, "max_version"), VERSION)?;
    if copy == CopyPolicy::Never {
        arguments.set_item(intern!(py, "copy"), false)?;
    }
    Ok(arguments)
}

fn call_dlpack<'py>(
    producer: &Bound<'py, PyAny>,
    arguments: &Bound<'py, PyDict>,
) -> PyResult<Bound<'py, PyAny>> {
    producer.call_method(intern!(producer.py(), "__dlpack__"), (), Some(arguments))
}

/// After a `TypeError`, retries with the fewer arguments that an older producer takes. `stream` is
/// omitted only if it is None.
#[cold]
fn retry_with_fewer_arguments<'py>(
    producer: &Bound<'py, PyAny>,
    stream: &Bound<'py, PyAny>,
    copy: CopyPolicy,
    mut error: PyErr,
) -> PyResult<ExportResponse<'py>> {
    let py = producer.py();
    // Each attempt lists the arguments that it omits.
    let attempts: &[&[&str]] = if stream.is_none() {
        &[&["max_version", "copy"], &["stream"], &["max_version", "copy", "stream"]]
    } else {
        &[&["max_version", "copy"]]
    };
    for &omitted_names in attempts {
        if !error.is_instance_of::<PyTypeError>(py) {
            break;
        }
        let arguments = make_arguments(stream, copy)?;
        for name in omitted_names {
            arguments.call_method1("pop", (name, py.None()))?;
        }
        let accepted_stream = !omitted_names.contains(&"stream");
        match call_dlpack(producer, &arguments) {
            Ok(capsule) => return Ok(ExportResponse { capsule, accepted_stream }),
            Err(retry_error) => error = retry_error,
        }
    }
    Err(wrap_export_error(producer, error))
}

/// Wraps the producer's exception in a `BufferError`. KeyboardInterrupt and SystemExit propagate
/// unchanged.
#[cold]
fn wrap_export_error(producer: &Bound<'_, PyAny>, error: PyErr) -> PyErr {
    if !error.is_instance_of::<PyException>(producer.py()) {
        return error;
    }
    to_buffer_error(
        from_exception(ErrorKind::Dlpack, error)
            .context(format_args!("{}.__dlpack__ failed", get_type_name(producer))),
    )
}
