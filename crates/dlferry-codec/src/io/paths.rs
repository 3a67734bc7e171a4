//! Paths of directory entries, and the symbolic links between them.

use std::path::{Path, PathBuf};

/// Linux follows this many symbolic links before it fails with `ELOOP`.
const MAX_LINKS: usize = 40;

/// Returns the directory that contains `path`, which is `.` for a bare file name.
pub fn get_parent_dir(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Returns the last component of `path`.
pub(super) fn get_file_name(path: &Path) -> &Path {
    path.file_name().unwrap_or_default().as_ref()
}

/// Canonicalizes `path`, except that its last component may be a symbolic link or may not exist.
pub(super) fn canonicalize_entry(path: &Path) -> PathBuf {
    let file = if path.is_symlink() { None } else { path.canonicalize().ok() };
    file.or_else(|| Some(get_parent_dir(path).canonicalize().ok()?.join(get_file_name(path))))
        .unwrap_or_else(|| path.into())
}

/// Yields `path`, and then the target of each symbolic link in turn.
pub(super) fn follow_links(path: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let follow = |link: &PathBuf| Some(get_parent_dir(link).join(link.read_link().ok()?));
    std::iter::successors(Some(path.into()), follow).take(MAX_LINKS)
}

/// Returns true if replacing the directory entry `entry` changes the file that `path` opens. A hard
/// link is unaffected, since it keeps the old file.
pub(super) fn resolves_through(path: &Path, entry: &Path) -> bool {
    let entry = canonicalize_entry(entry);
    follow_links(path).any(|link| canonicalize_entry(&link) == entry)
}
