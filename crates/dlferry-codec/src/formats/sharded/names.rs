//! The file names of a sharded checkpoint.

use std::{ffi::OsStr, path::Path};

use dlferry_bridge::{Result, bail};

/// Returns the prefix of the shard names: `model`, or `model.fp16` for
/// `model.safetensors.index.fp16.json`, as in transformers.
pub(super) fn get_stem(index: &Path) -> Result<String> {
    let Some(name) = index.file_name().and_then(OsStr::to_str) else {
        bail!(
            InvalidArgument,
            "{}: the file name must be UTF-8, since the index is JSON",
            index.display()
        );
    };
    let is_marker = |word: &str| {
        ["safetensors", "index", "json"].iter().any(|marker| word.eq_ignore_ascii_case(marker))
    };
    let words = name
        .split('.')
        .enumerate()
        .filter(|(word_index, word)| *word_index == 0 || !is_marker(word));
    Ok(words.map(|(_, word)| word).collect::<Vec<_>>().join("."))
}

pub(super) fn format_shard_names(stem: &str, count: usize) -> Vec<String> {
    (1..=count).map(|number| format!("{stem}-{number:05}-of-{count:05}.safetensors")).collect()
}

/// Fails if a loader would open a single file beside `index` instead of the shards. Loaders look
/// for fixed names that end in `model`, such as `model` and `adapter_model`, with any variant.
pub(super) fn check_not_hidden(index: &Path, stem: &str) -> Result<()> {
    let single_file = index.with_file_name(format!("{stem}.safetensors"));
    let base_name = stem.split('.').next().unwrap_or_default();
    if base_name.to_ascii_lowercase().ends_with("model") && single_file.exists() {
        bail!(
            InvalidArgument,
            "{}: transformers would load {} instead of these shards: rename or remove that file, \
             or save to another directory",
            index.display(),
            single_file.display()
        );
    }
    Ok(())
}
