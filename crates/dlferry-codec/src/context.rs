//! Adds a file's path to an error.

use std::path::Path;

use dlferry_bridge::Error;

/// Prefixes `error` with the path `file`, if there is one.
pub(crate) fn add_path_context(file: Option<&Path>, error: Error) -> Error {
    match file {
        Some(path) => error.context(path.display()),
        None => error,
    }
}
