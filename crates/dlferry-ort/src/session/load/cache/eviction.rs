//! Keeps a cache directory within its size limit.
//!
//! Only entries and pending entries are counted or deleted, so the directory may contain other
//! files. A session that has mapped an entry retains its data when the entry is deleted.

use std::{cmp::Reverse, fs, path::Path};

use super::entry::{Entry, PENDING_INFIX};

/// Deletes the entries that `newest` supersedes and the pending entries of killed writers, and then
/// the least recently used entries until the rest fit in `max_bytes`. `newest` is never deleted.
///
/// An entry that is locked or cannot be deleted is left for the next eviction.
pub(super) fn evict_entries(newest: &Entry<'_>, max_bytes: u64) {
    let source = newest.read_source_version().flatten();
    let mut candidates = Vec::new();
    for file in newest.cache.read_dir().into_iter().flatten().flatten() {
        let Ok(name) = file.file_name().into_string() else { continue };
        let pending_key = name.split_once(PENDING_INFIX).map(|(key, _)| key);
        let key = pending_key.unwrap_or(&name);
        if key == newest.key || key.len() != 32 || !key.bytes().all(|b| b.is_ascii_hexdigit()) {
            continue;
        }
        let entry = Entry { cache: newest.cache, key: key.into() };
        if pending_key.is_some() {
            entry.delete_unlocked_directory(&file.path());
        } else if let Some(other) = entry.read_source_version() {
            let is_superseded =
                source.as_ref().zip(other).is_some_and(|(new, old)| new.supersedes(&old));
            if is_superseded {
                entry.delete_unlocked_directory(&file.path());
            } else {
                candidates.push(entry);
            }
        }
    }
    candidates.sort_by_cached_key(|entry| Reverse(entry.read_last_use()));
    let mut total_bytes = compute_size(&newest.get_directory());
    for entry in candidates {
        total_bytes += compute_size(&entry.get_directory());
        if total_bytes > max_bytes {
            entry.delete_unlocked_directory(&entry.get_directory());
        }
    }
}

fn compute_size(directory: &Path) -> u64 {
    let files = fs::read_dir(directory).into_iter().flatten().flatten();
    files.filter_map(|file| file.metadata().ok()).map(|metadata| metadata.len()).sum()
}
