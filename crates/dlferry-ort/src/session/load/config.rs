//! Validates the options and configuration keys that ONNX Runtime does not validate.

use std::path::{Path, PathBuf};

use dlferry_bridge::{Result, bail};
use dlferry_codec::internal::{FileId, get_parent_dir};

use super::paths::{DATA_FILE_KEY, FORMAT_KEY, is_ort_format, is_same_path, saves_ort_format};
use crate::{SessionOptions, session::options::LEVEL_KEY};

/// ONNX Runtime aborts when it cannot start a thread.
const MAX_THREADS: usize = 1024;

/// The suffixes of the configuration keys whose value is a file that ONNX Runtime may write.
const FILE_KEY_SUFFIXES: [&str; 3] = ["_file", "_file_name", "_file_path"];
const CONTEXT_FILE_KEY: &str = "ep.context_file_path";

/// Checks each thread count, and rejects a value that [`SessionOptions::config`] could not parse.
pub(super) fn check_values(options: &SessionOptions) -> Result<()> {
    if options.threads > MAX_THREADS {
        bail!(InvalidArgument, "`threads` must be at most {MAX_THREADS}, got {}", options.threads);
    }
    if let Some((name, size)) = options.dims.iter().find(|(_, size)| **size < 0) {
        bail!(InvalidArgument, "dimension {name:?} must be at least 0, got {size}");
    }
    for (key, value) in &options.config {
        let is_thread_count = key.ends_with("threads");
        if is_thread_count && !value.trim().parse().is_ok_and(|count: usize| count <= MAX_THREADS) {
            bail!(
                InvalidArgument,
                "configuration key {key:?}: expected 0 to {MAX_THREADS} threads, got {value:?}"
            );
        }
        if key == LEVEL_KEY {
            bail!(
                InvalidArgument,
                "configuration key {key:?}: expected disable_all, enable_basic, enable_extended, \
                 enable_layout or enable_all, got {value:?}"
            );
        }
    }
    Ok(())
}

/// Rejects options that would overwrite the model at `model_path` or one of its `data_files`. Only
/// `save_optimized` may replace the model, in the same format.
pub(super) fn check_output_files(
    options: &SessionOptions,
    model_path: Option<&Path>,
    data_files: &[PathBuf],
) -> Result<()> {
    let mut outputs: Vec<(String, PathBuf)> =
        options.profile.iter().map(|path| ("the profile".into(), path.clone())).collect();
    // The base directory of a relative path depends on the key.
    let context_directory =
        options.config.get(CONTEXT_FILE_KEY).map(|path| get_parent_dir(path.as_ref()));
    let directories = [
        Some(Path::new("")),
        model_path.map(get_parent_dir),
        options.base_dir.as_deref(),
        context_directory,
    ];
    let optimized_path = options.save_optimized.as_deref();
    for (key, value) in &options.config {
        if let Some(target) = optimized_path.filter(|_| key == DATA_FILE_KEY) {
            outputs.push((format!("configuration key {key:?}"), target.with_file_name(value)));
        } else if FILE_KEY_SUFFIXES.iter().any(|suffix| key.ends_with(suffix)) {
            let paths = directories.iter().flatten().map(|directory| directory.join(value));
            outputs.extend(paths.map(|path| (format!("configuration key {key:?}"), path)));
        }
    }
    if let (Some(target), Some(model)) = (optimized_path, model_path)
        && saves_ort_format(options, target) != is_ort_format(model)
        && is_same_path(target, model)
    {
        bail!(
            InvalidArgument,
            "{}: configuration key {FORMAT_KEY:?} would replace the model with another format",
            target.display()
        );
    }
    for (option, path) in &outputs {
        if optimized_path.into_iter().chain(model_path).any(|model| is_same_file(path, model)) {
            bail!(InvalidArgument, "{}: {option} would replace the model", path.display());
        }
    }
    for path in outputs.iter().map(|(_, path)| &**path).chain(optimized_path) {
        if data_files.iter().any(|file| is_same_file(path, file)) {
            bail!(
                InvalidArgument,
                "{}: the output file contains the model's weights; expected a different path",
                path.display()
            );
        }
    }
    Ok(())
}

/// Returns `true` if `a` and `b` refer to the same file, including through hard links.
fn is_same_file(a: &Path, b: &Path) -> bool {
    // A file identity includes the inode only on Unix.
    is_same_path(a, b)
        || (cfg!(unix) && FileId::from_path(a).is_some_and(|a| FileId::from_path(b) == Some(a)))
}
