//! The names of the files that a save creates.
//!
//! | name | use |
//! |---|---|
//! | `.dlferry-*` | a file that is being written, and the lock |
//! | `m.onnx.data` | the default final name of a data file |
//! | `m.onnx.1.data` | a numbered final name, if another model references the default |
//! | `m.onnx.saving-1.data` | a temporary name, between the two steps of a commit |

use std::path::{Path, PathBuf};

use crate::io::paths::get_file_name;

pub(super) const STAGING_PREFIX: &str = ".dlferry-";
const TEMPORARY_TAG: &str = "saving-";

/// Yields `path` with `1`, `2` and so on before its extension.
pub(super) fn iter_numbered_paths(path: &Path) -> impl Iterator<Item = PathBuf> {
    (1u64..).map(|number| insert_tag(path, &number.to_string()))
}

/// Yields the temporary names for the final name `path`.
pub(super) fn iter_temporary_paths(path: &Path) -> impl Iterator<Item = PathBuf> {
    (1u64..).map(|number| insert_tag(path, &format!("{TEMPORARY_TAG}{number}")))
}

fn insert_tag(path: &Path, tag: &str) -> PathBuf {
    path.with_extension(tag).with_added_extension(path.extension().unwrap_or_default())
}

/// Returns true if `path` is one of the names that [`iter_temporary_paths`] yields.
pub(super) fn is_temporary(path: &Path) -> bool {
    let tag = path.with_extension("");
    let number = tag.extension().and_then(|tag| tag.to_str()?.strip_prefix(TEMPORARY_TAG));
    number.is_some_and(|number| number.parse::<u64>().is_ok())
}

/// Returns true if `path` is a file that a save is writing, or that a killed save left behind.
pub(super) fn is_staged(path: &Path) -> bool {
    get_file_name(path).to_string_lossy().starts_with(STAGING_PREFIX)
}

/// Returns true if `path` has a name like `model-00001-of-00002.safetensors`.
pub(super) fn is_shard(path: &Path) -> bool {
    let name = get_file_name(path).to_string_lossy();
    has_shard_number(&name) && name.ends_with(".safetensors")
}

/// Returns true if `name` contains a part like `00001-of-00002`.
pub(crate) fn has_shard_number(name: &str) -> bool {
    let is_digit = |character: char| character.is_ascii_digit();
    let parts = name.rsplit_once("-of-");
    parts.is_some_and(|(start, end)| start.ends_with(is_digit) && end.starts_with(is_digit))
}
