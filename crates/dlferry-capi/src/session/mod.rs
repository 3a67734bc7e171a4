//! Creates sessions and describes their models.
//!
//! The caller borrows names and descriptions from the session, so they are converted to C strings
//! once, when the session is created.

mod metadata;
mod options;
mod run;
mod run_options;

use std::{
    ffi::{CString, c_char},
    ptr,
};

use dlferry::{
    Result, Session, SessionOptions, ValueInfo,
    interop::{self, ort::sys::OrtSession},
};

use self::{
    metadata::{DlferryModelMetadata, OwnedMetadata},
    options::DlferrySessionOptions,
};
use crate::{
    arguments::{
        deref_out_pointer, deref_pointer, free_handle, get_string_ptr, into_handle, read_path,
        read_slice, require_non_null, to_c_messages, to_c_strings,
    },
    runtime::require_shared_runtime,
    status::{DlferryStatus, catch_errors},
    value_info::{DlferryValueInfo, OwnedValueInfo},
};

/// A model that ONNX Runtime has loaded.
pub struct DlferrySession {
    session: Session,
    inputs: Vec<OwnedValueInfo>,
    outputs: Vec<OwnedValueInfo>,
    providers: Vec<CString>,
    warnings: Vec<CString>,
    metadata: OwnedMetadata,
}

/// Calls `load` with `options`, or with the defaults if that is null, and writes the session to
/// `out`.
unsafe fn create_session(
    options: *const DlferrySessionOptions,
    out: *mut *mut DlferrySession,
    load: impl FnOnce(&SessionOptions) -> Result<Session>,
) -> DlferryStatus {
    catch_errors(|| {
        // SAFETY: the caller upholds the crate's pointer contract.
        let out = unsafe { deref_out_pointer(out)? };
        // SAFETY: the caller upholds the crate's pointer contract.
        let options = unsafe { options.as_ref() };
        let session = load(options.map_or(&SessionOptions::new(), |options| &options.0))?;
        let convert_infos =
            |infos: &[ValueInfo]| infos.iter().map(OwnedValueInfo::new).collect::<Result<_>>();
        out.write(into_handle(DlferrySession {
            inputs: convert_infos(session.inputs())?,
            outputs: convert_infos(session.outputs())?,
            providers: to_c_strings(session.providers())?,
            warnings: to_c_messages(session.warnings()),
            metadata: OwnedMetadata::new(&session.metadata()?)?,
            session,
        }));
        Ok(())
    })
}

/// Loads the model at `path`. `options` may be NULL. The caller owns `*out`, and frees it with
/// dlferry_session_free().
///
/// The first session loads ONNX Runtime, with its telemetry off unless ORT_DISABLE_TELEMETRY is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_open(
    path: *const c_char,
    options: *const DlferrySessionOptions,
    out: *mut *mut DlferrySession,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe {
        create_session(options, out, |options| Session::open(read_path(path, "path")?, options))
    }
}

/// Like dlferry_session_open(), but reads the serialized model from the borrowed bytes `model`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_from_bytes(
    model: *const u8,
    len: usize,
    options: *const DlferrySessionOptions,
    out: *mut *mut DlferrySession,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe {
        create_session(options, out, |options| {
            Session::from_bytes(read_slice(model, len, "model")?, options)
        })
    }
}

/// Creates a session in `*out` that runs the caller's OrtSession. The caller keeps ownership of
/// `session`, which must outlive `*out` and any output on a device, and frees `*out` with
/// dlferry_session_free().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_borrow(
    session: *mut OrtSession,
    out: *mut *mut DlferrySession,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe {
        create_session(ptr::null(), out, |_| {
            require_non_null(session, "session")?;
            require_shared_runtime()?;
            interop::borrow_session(session)
        })
    }
}

/// Returns the number of model inputs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_input_count(session: *const DlferrySession) -> usize {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { session.as_ref() }.map_or(0, |session| session.inputs.len())
}

/// Returns the name of the input at `index`, or NULL if `index` is out of range. `session` owns the
/// string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_input_name(
    session: *const DlferrySession,
    index: usize,
) -> *const c_char {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { dlferry_session_input(session, index).as_ref() }.map_or(ptr::null(), |info| info.name)
}

/// Returns the name, dtype and shape of the input at `index`, or NULL if `index` is out of range.
/// `session` owns the result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_input(
    session: *const DlferrySession,
    index: usize,
) -> *const DlferryValueInfo {
    // SAFETY: the caller upholds the crate's pointer contract.
    let info = unsafe { session.as_ref() }.and_then(|session| session.inputs.get(index));
    info.map_or(ptr::null(), |info| &info.view)
}

/// Returns the number of model outputs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_output_count(session: *const DlferrySession) -> usize {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { session.as_ref() }.map_or(0, |session| session.outputs.len())
}

/// Returns the name of the output at `index`, or NULL if `index` is out of range. `session` owns
/// the string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_output_name(
    session: *const DlferrySession,
    index: usize,
) -> *const c_char {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { dlferry_session_output(session, index).as_ref() }.map_or(ptr::null(), |info| info.name)
}

/// Returns the name, dtype and shape of the output at `index`, or NULL if `index` is out of range.
/// `session` owns the result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_output(
    session: *const DlferrySession,
    index: usize,
) -> *const DlferryValueInfo {
    // SAFETY: the caller upholds the crate's pointer contract.
    let info = unsafe { session.as_ref() }.and_then(|session| session.outputs.get(index));
    info.map_or(ptr::null(), |info| &info.view)
}

/// Returns the name of the active execution provider at `index`, in order of preference, or NULL if
/// `index` is out of range. `session` owns the string. A borrowed session lists no providers,
/// because ONNX Runtime does not report them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_provider(
    session: *const DlferrySession,
    index: usize,
) -> *const c_char {
    // SAFETY: the caller upholds the crate's pointer contract.
    get_string_ptr(unsafe { session.as_ref() }.map_or(&[], |session| &session.providers), index)
}

/// Returns a warning from loading the model, or NULL if `index` is out of range. `session` owns the
/// string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_warning(
    session: *const DlferrySession,
    index: usize,
) -> *const c_char {
    // SAFETY: the caller upholds the crate's pointer contract.
    get_string_ptr(unsafe { session.as_ref() }.map_or(&[], |session| &session.warnings), index)
}

/// Returns the model's metadata, or NULL if `session` is NULL. `session` owns the result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_metadata(
    session: *const DlferrySession,
) -> *const DlferryModelMetadata {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { session.as_ref() }.map_or(ptr::null(), |session| &session.metadata.view)
}

/// Stops profiling, and writes the file that was set with dlferry_session_options_profile().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_end_profiling(
    session: *const DlferrySession,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    catch_errors(|| unsafe { deref_pointer(session, "session") }?.session.end_profiling().map(drop))
}

/// Frees `session`, which may be NULL and must not be running. Its outputs stay valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_free(session: *mut DlferrySession) {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { free_handle(session) }
}
