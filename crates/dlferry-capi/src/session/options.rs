//! Session options.

use std::ffi::c_char;

use dlferry::SessionOptions;

use crate::{
    arguments::{free_handle, into_handle, read_key_values, read_path, read_str, update_options},
    status::DlferryStatus,
};

/// Options for creating a session.
pub struct DlferrySessionOptions(pub(super) SessionOptions);

impl AsMut<SessionOptions> for DlferrySessionOptions {
    fn as_mut(&mut self) -> &mut SessionOptions {
        &mut self.0
    }
}

/// Creates options that use the CPU, all cores and all graph optimizations. The caller owns the
/// result, and frees it with dlferry_session_options_free().
#[unsafe(no_mangle)]
pub extern "C" fn dlferry_session_options_new() -> *mut DlferrySessionOptions {
    into_handle(DlferrySessionOptions(SessionOptions::new()))
}

/// Sets the number of intra-op threads. With 0, ONNX Runtime uses one thread per core.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_options_threads(
    options: *mut DlferrySessionOptions,
    threads: usize,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { update_options(options, |options| Ok(options.threads(threads))) }
}

/// Appends an execution provider, such as "cuda", in order of preference. `name` is copied. A
/// provider that is unavailable or fails is skipped with a warning, as long as another provider
/// remains.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_options_provider(
    options: *mut DlferrySessionOptions,
    name: *const c_char,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { update_options(options, |options| Ok(options.provider(read_str(name, "name")?))) }
}

/// Like dlferry_session_options_provider(), with `count` provider-specific options, such as
/// "device_id" or "user_compute_stream". All strings are copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_options_provider_with(
    options: *mut DlferrySessionOptions,
    name: *const c_char,
    keys: *const *const c_char,
    values: *const *const c_char,
    count: usize,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe {
        update_options(options, |options| {
            Ok(options
                .provider_with(read_str(name, "name")?, read_key_values(keys, values, count)?))
        })
    }
}

/// Registers the custom operator library at `path`. `path` is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_options_op_library(
    options: *mut DlferrySessionOptions,
    path: *const c_char,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { update_options(options, |options| Ok(options.op_library(read_path(path, "path")?))) }
}

/// Sets the graph optimization level: "none", "basic", "extended" or "all".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_options_optimization(
    options: *mut DlferrySessionOptions,
    level: *const c_char,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe {
        update_options(options, |options| {
            Ok(options.optimization(read_str(level, "level")?.parse()?))
        })
    }
}

/// Sets an ONNX Runtime session configuration entry. `key` and `value` are copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_options_config(
    options: *mut DlferrySessionOptions,
    key: *const c_char,
    value: *const c_char,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe {
        update_options(options, |options| {
            Ok(options.config(read_str(key, "key")?, read_str(value, "value")?))
        })
    }
}

/// Fixes each dynamic input dimension with the name or denotation `name` to `size`. `name` is
/// copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_options_dim(
    options: *mut DlferrySessionOptions,
    name: *const c_char,
    size: i64,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { update_options(options, |options| Ok(options.dim(read_str(name, "name")?, size))) }
}

/// Sets the directory of the model's external data. The default is the model's directory. A model
/// that is loaded from bytes requires this option if it has external data.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_options_base_dir(
    options: *mut DlferrySessionOptions,
    directory: *const c_char,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe {
        update_options(options, |options| Ok(options.base_dir(read_path(directory, "directory")?)))
    }
}

/// Caches the optimized model in `directory`, so that later sessions start faster and share their
/// weights. If the cache cannot be used, the session reports a warning.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_options_cache(
    options: *mut DlferrySessionOptions,
    directory: *const c_char,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe {
        update_options(options, |options| Ok(options.cache(read_path(directory, "directory")?)))
    }
}

/// Sets the size limit of the cache in bytes, 10 GiB by default. Writing an entry deletes those for
/// earlier versions of its model's file, and then the least recently used ones until the rest fit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_options_cache_size(
    options: *mut DlferrySessionOptions,
    bytes: u64,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { update_options(options, |options| Ok(options.cache_size(bytes))) }
}

/// Prints ONNX Runtime's log messages of at least `level` to standard error: "verbose", "info",
/// "warning" or "error".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_options_log(
    options: *mut DlferrySessionOptions,
    level: *const c_char,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe {
        update_options(options, |options| Ok(options.log(read_str(level, "level")?.parse()?)))
    }
}

/// Enables per-node profiling. dlferry_session_end_profiling() or dlferry_session_free() writes the
/// profile to `path`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_options_profile(
    options: *mut DlferrySessionOptions,
    path: *const c_char,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { update_options(options, |options| Ok(options.profile(read_path(path, "path")?))) }
}

/// Saves the model that ONNX Runtime has optimized to `path`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_options_save_optimized(
    options: *mut DlferrySessionOptions,
    path: *const c_char,
) -> DlferryStatus {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe {
        update_options(options, |options| Ok(options.save_optimized(read_path(path, "path")?)))
    }
}

/// Frees `options`, which may be NULL. Existing sessions do not reference `options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlferry_session_options_free(options: *mut DlferrySessionOptions) {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe { free_handle(options) }
}
