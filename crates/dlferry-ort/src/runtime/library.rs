//! Queries the dynamic loader and ONNX Runtime for the shared library's path, version and load
//! errors.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_void},
    path::{Path, PathBuf},
    ptr,
};

use dlferry_bridge::{Error, Result, error, internal::find_loaded_library};
use ort::LoadDynamicError;

use crate::api::{call, check_status, read_c_string, sys};

/// The file name by which the dynamic loader searches for ONNX Runtime.
pub(super) const SYSTEM_NAME: &str = if cfg!(windows) {
    "onnxruntime.dll"
} else if cfg!(target_os = "macos") {
    "libonnxruntime.dylib"
} else {
    "libonnxruntime.so"
};

pub(super) fn make_load_error(path: &Path, cause: &LoadDynamicError) -> Error {
    let reason = match cause {
        LoadDynamicError::BadVersion { version_str, .. } => {
            format!(
                "expected ONNX Runtime 1.{} or later, got version {version_str}",
                ort::MINOR_VERSION
            )
        }
        LoadDynamicError::Dlopen { error, .. } => get_loader_message(error),
        _ => "the file is not an ONNX Runtime library".into(),
    };
    let name = path.display().to_string();
    error!(RuntimeMissing, "{name}: {}", reason.trim_start_matches(&format!("{name}: ")))
}

/// Returns `true` if the library is too old, or requires another version of a dependency such as
/// glibc. The dynamic loader reports the second case only in its message.
pub(super) fn is_version_mismatch(cause: &LoadDynamicError) -> bool {
    match cause {
        LoadDynamicError::BadVersion { .. } => true,
        LoadDynamicError::Dlopen { error, .. } => get_loader_message(error).contains("version"),
        _ => false,
    }
}

fn get_loader_message(error: &impl std::error::Error) -> String {
    error.source().map_or(error.to_string(), ToString::to_string)
}

/// Returns the path of the library that provides ONNX Runtime's function table.
pub(super) fn get_loaded_path() -> Option<PathBuf> {
    find_containing_file(ort::api().GetBuildInfoString as *const c_void)
}

/// Returns the path of the ONNX Runtime that the program is linked against.
pub(super) fn find_linked_runtime() -> Option<PathBuf> {
    #[cfg(unix)]
    return find_api_file(&libloading::os::unix::Library::this().into());
    #[cfg(not(unix))]
    None
}

/// Returns the path of an ONNX Runtime that this process has linked or opened.
pub(super) fn find_program_runtime() -> Option<PathBuf> {
    find_linked_runtime().or_else(|| list_loaded_runtimes().into_iter().next())
}

/// Returns the path of each ONNX Runtime in this process, including those opened with `RTLD_LOCAL`.
#[cfg(target_os = "linux")]
pub(super) fn list_loaded_runtimes() -> Vec<PathBuf> {
    unsafe extern "C" fn push_name(
        object: *mut libc::dl_phdr_info,
        _: usize,
        names: *mut c_void,
    ) -> c_int {
        // SAFETY: `dl_iterate_phdr` passes a valid `object`, and `names` points to the vector
        // below.
        unsafe { (*names.cast::<Vec<String>>()).push(read_c_string((*object).dlpi_name)) };
        0
    }
    let mut names = Vec::<String>::new();
    // SAFETY: `push_name` expects a `Vec<String>`, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(push_name), (&raw mut names).cast()) };
    let is_runtime =
        |name: &&String| name.rsplit('/').next().is_some_and(|file| file.starts_with(SYSTEM_NAME));
    names
        .iter()
        .filter(is_runtime)
        .filter_map(|name| find_api_file(&find_loaded_library(name)?))
        .collect()
}

/// Returns the path of the ONNX Runtime that this process has loaded under its default name.
#[cfg(not(target_os = "linux"))]
pub(super) fn list_loaded_runtimes() -> Vec<PathBuf> {
    let get_path = |library| find_api_file(&library).unwrap_or_else(|| SYSTEM_NAME.into());
    find_loaded_library(SYSTEM_NAME).map(get_path).into_iter().collect()
}

/// Returns the path of the file that provides `OrtGetApiBase` to `library`, if there is one.
fn find_api_file(library: &libloading::Library) -> Option<PathBuf> {
    // SAFETY: only the symbol's address is used.
    let symbol = unsafe { library.get::<*const c_void>(b"OrtGetApiBase") }.ok()?;
    find_containing_file(*symbol)
}

/// Returns the path of the executable or library that contains `function`.
#[cfg(unix)]
pub(super) fn find_containing_file(function: *const c_void) -> Option<PathBuf> {
    use std::{
        ffi::{CStr, OsStr},
        os::unix::ffi::OsStrExt,
    };
    // SAFETY: `dladdr` fills the struct, whose name lives as long as the library.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(function, &mut info) == 0 || info.dli_fname.is_null() {
            return None;
        }
        Some(OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}

#[cfg(not(unix))]
pub(super) fn find_containing_file(_: *const c_void) -> Option<PathBuf> {
    None
}

/// Returns the version of the already loaded library at `path`.
pub(super) fn read_version(path: &Path) -> Option<String> {
    // SAFETY: reopening a loaded library runs no code, and the symbol has this type in every
    // version.
    unsafe {
        let library = libloading::Library::new(path).ok()?;
        let base = library
            .get::<unsafe extern "system" fn() -> *const sys::OrtApiBase>(b"OrtGetApiBase")
            .ok()?;
        Some(read_c_string((base().as_ref()?.GetVersionString)()))
    }
}

pub(super) fn list_builtin_providers() -> Result<Vec<String>> {
    let (mut names, mut len) = (ptr::null_mut(), 0);
    // SAFETY: `names` contains `len` C strings until it is released.
    unsafe {
        call!(GetAvailableProviders(&mut names, &mut len))?;
        let providers = (0..len as usize).map(|index| read_c_string(*names.add(index))).collect();
        call!(ReleaseAvailableProviders(names, len))?;
        Ok(providers)
    }
}

/// Returns the commit and build type, which distinguish two builds of one version. The library must
/// be loaded.
pub fn get_build_info() -> String {
    // SAFETY: the string is static.
    unsafe { read_c_string((ort::api().GetBuildInfoString)()) }
}

/// Appends the CPU provider to `options`. The library at `path` exports this function directly,
/// outside its function table.
///
/// # Safety
/// `options` must be valid, and the library at `path` must already be loaded.
pub(crate) unsafe fn append_cpu_provider(
    path: &Path,
    options: *mut sys::OrtSessionOptions,
    uses_arena: bool,
) -> Result<()> {
    type Append =
        unsafe extern "system" fn(*mut sys::OrtSessionOptions, c_int) -> sys::OrtStatusPtr;
    let to_load_error = |cause: libloading::Error| {
        error!(
            Runtime,
            "{}: could not load the function that adds the CPU provider: {cause}",
            path.display()
        )
    };
    // SAFETY: reopening a loaded library runs no code, and the symbol has this type in every
    // version.
    unsafe {
        let library = libloading::Library::new(path).map_err(to_load_error)?;
        let append = library.get::<Append>(b"OrtSessionOptionsAppendExecutionProvider_CPU");
        let append = append.map_err(to_load_error)?;
        check_status(append(options, uses_arena.into()))
    }
}
