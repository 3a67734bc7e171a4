//! Compares and classifies model paths.

use std::path::{Path, PathBuf};

use dlferry_codec::internal::get_parent_dir;

use crate::SessionOptions;

/// Names the data file of an optimized model, in the model's directory.
pub(super) const DATA_FILE_KEY: &str = "session.optimized_model_external_initializers_file_name";
pub(super) const FORMAT_KEY: &str = "session.save_model_format";

/// Returns `true` if `path` has the extension of the ORT format.
pub(super) fn is_ort_format(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("ort"))
}

/// Returns `true` if `options` save the optimized model at `target` in the ORT format.
pub(super) fn saves_ort_format(options: &SessionOptions, target: &Path) -> bool {
    let format = options.config.get(FORMAT_KEY).filter(|format| !format.is_empty());
    format.map_or(is_ort_format(target), |format| format == "ORT")
}

/// Returns `true` if `a` and `b` have the same canonical path. The files need not exist.
pub(super) fn is_same_path(a: &Path, b: &Path) -> bool {
    let Some(a) = canonicalize_path(a) else { return false };
    canonicalize_path(b) == Some(a)
}

/// Returns the canonical form of `path`. For a nonexistent file, only the parent directory is
/// resolved.
fn canonicalize_path(path: &Path) -> Option<PathBuf> {
    if let Ok(canonical_path) = path.canonicalize() {
        return Some(canonical_path);
    }
    let directory = get_parent_dir(path).canonicalize().ok()?;
    Some(directory.join(path.file_name()?))
}
