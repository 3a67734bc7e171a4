//! The environment variables that locate ONNX Runtime and control its download.

use std::{
    env::{self, consts},
    ffi::OsString,
    path::PathBuf,
};

use etcetera::base_strategy::{BaseStrategy, choose_native_strategy};

/// The version of ONNX Runtime that is downloaded into the cache.
pub(super) const PINNED_VERSION: &str = "1.32.0";

pub(super) fn is_offline() -> bool {
    read_variable("DLFERRY_OFFLINE").is_some_and(|value| value != "0")
}

/// Returns the cache directory of the pinned version, which may not exist yet.
pub(super) fn get_cache_directory() -> Option<PathBuf> {
    let root = match read_variable("DLFERRY_CACHE") {
        Some(root) => PathBuf::from(root),
        // On macOS the native strategy returns `~/Library/Caches`, whereas the default returns
        // `~/.cache`.
        None => choose_native_strategy().ok()?.cache_dir().join("dlferry"),
    };
    std::path::absolute(root.join(format!("onnxruntime-{PINNED_VERSION}-{}", consts::ARCH))).ok()
}

pub(super) fn get_dylib_path() -> Option<PathBuf> {
    read_variable("ORT_DYLIB_PATH").map(PathBuf::from)
}

/// Returns the interpreter commands to try, in order of preference.
pub(super) fn list_python_commands() -> Vec<OsString> {
    match read_variable("DLFERRY_PYTHON") {
        Some(interpreter) => vec![interpreter],
        None => vec!["python3".into(), "python".into()],
    }
}

/// Returns the environment variable `name`. An empty value counts as unset.
fn read_variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}
