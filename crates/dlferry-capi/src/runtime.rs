//! Loads ONNX Runtime, and exchanges OrtValues with a program that also calls it directly.

use std::{
    ffi::{CString, c_char},
    ptr,
    sync::OnceLock,
};

use dlferry::{
    CopyPolicy, Result, Runtime,
    dlpack::DLManagedTensorVersioned,
    interop::{self, BorrowedValue, ort::sys::OrtValue},
};
use dlferry_ort::internal::{check_program_runtime, prefer_loaded_runtime};

use crate::{
    arguments::{
        borrow_tensor, deref_out_pointer, export_tensor, read_path, read_str, require_non_null,
    },
    status::{DlferryStatus, catch_errors},
};

/// Returns the loaded ONNX Runtime. On first use, prefers a library that the program has loaded.
///
/// Opening a session and folding do not call this function. It creates the process-wide OrtEnv, so
/// the settings of an OrtEnv that the program creates later would be ignored.
fn get_runtime() -> Result<&'static Runtime> {
    prefer_loaded_runtime();
    Runtime::get()
}

/// Checks that dlferry and the program use the same ONNX Runtime library. Must be called before an
/// OrtValue or an OrtSession passes between them.
pub(crate) fn require_shared_runtime() -> Result<()> {
    check_program_runtime(get_runtime()?)
}

/// Loads ONNX Runtime from `path`, which is the shared library or its directory. Fails if a
/// different ONNX Runtime library is already loaded.
///
/// If `path` is NULL, the search order is ORT_DYLIB_PATH, a library that the program has linked or
/// opened, and the library that `dlferry runtime` finds. A program that shares values or sessions
/// with dlferry must create its OrtEnv first, and call this function before opening a session or
/// folding.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_runtime_load(path: *const c_char) -> DlferryStatus {
    if path.is_null() {
        return catch_errors(|| get_runtime().map(drop));
    }
    // SAFETY: the caller upholds the crate's pointer contract.
    catch_errors(|| Runtime::load(unsafe { read_path(path, "path")? }).map(drop))
}

/// Returns the path of the ONNX Runtime library as a static string, loading the library if
/// necessary. Returns NULL if loading fails, and dlferry_last_error() then returns the reason.
#[unsafe(no_mangle)]
pub extern "C" fn dlferry_runtime_path() -> *const c_char {
    static PATH: OnceLock<CString> = OnceLock::new();
    let mut path_pointer = ptr::null();
    catch_errors(|| {
        let path = get_runtime()?.path().as_os_str().as_encoded_bytes();
        path_pointer = PATH.get_or_init(|| CString::new(path).unwrap_or_default()).as_ptr();
        Ok(())
    });
    path_pointer
}

/// Loads the execution provider plugin `library` into this process, so that sessions can select its
/// providers. `name` is an arbitrary registration name, which some plugins use as the provider
/// name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_runtime_register_provider(
    name: *const c_char,
    library: *const c_char,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    catch_errors(|| unsafe {
        let name = read_str(name, "name")?;
        let library = read_path(library, "library")?;
        get_runtime()?.register_provider(name, library)
    })
}

/// Creates an OrtValue in `*out` that shares the memory of `tensor`, on the same device.
///
/// `tensor` must be contiguous: see dlferry_tensor_contiguous(). The caller keeps ownership of
/// `tensor`, which must outlive the value, and releases `*out` with ONNX Runtime's ReleaseValue().
/// ONNX Runtime must not write to the value if `tensor` is read-only.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_to_ort_value(
    tensor: *const DLManagedTensorVersioned,
    out: *mut *mut OrtValue,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    catch_errors(|| unsafe {
        let out = deref_out_pointer(out)?;
        let tensor = borrow_tensor(tensor, CopyPolicy::Never)?;
        require_shared_runtime()?;
        out.write(BorrowedValue::new(&tensor.view())?.into_raw());
        Ok(())
    })
}

/// Converts a numeric OrtValue to a tensor in `*out`, on the same device. The caller owns `*out`.
/// Only misaligned memory is copied. The call takes ownership of `value`, even on failure, except
/// for DLFERRY_RUNTIME and DLFERRY_RUNTIME_MISSING, where no ONNX Runtime is available to release
/// it.
///
/// If `value` borrows its memory, the tensor borrows it too, and is never flagged read-only. This
/// applies to the result of dlferry_to_ort_value(), and to a model output that is also an input,
/// which dlferry_session_run() would copy. For a value on a device, its session must outlive the
/// tensor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_from_ort_value(
    value: *mut OrtValue,
    out: *mut *mut DLManagedTensorVersioned,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    catch_errors(|| unsafe {
        require_non_null(value, "value")?;
        require_shared_runtime()?;
        let tensor = interop::raw_into_tensor(value)?;
        deref_out_pointer(out)?.write(export_tensor(tensor)?);
        Ok(())
    })
}
