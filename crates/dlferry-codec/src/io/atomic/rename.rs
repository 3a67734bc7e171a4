//! Replaces or removes a file that may be mapped.
//!
//! Unix allows both, and so does NTFS since Windows 10. On other Windows file systems, a file that
//! is in use keeps its name until it is closed, but can be renamed, so it gets a temporary name
//! first.

use std::{fs, io, path::Path};

use tempfile::TempPath;

use super::names::STAGING_PREFIX;
use crate::io::{get_parent_dir, paths::get_file_name};

/// Renames `new` to `path`, replacing any existing file.
pub(super) fn replace_file(new: &Path, path: &Path) -> io::Result<()> {
    let Err(first_error) = fs::rename(new, path) else { return Ok(()) };
    if !cfg!(windows) || first_error.kind() != io::ErrorKind::PermissionDenied || is_read_only(path)
    {
        return Err(first_error);
    }
    let mut old = rename_to_temporary(path).map_err(|_| first_error)?;
    let Err(second_error) = fs::rename(new, path) else { return Ok(()) };
    // The old file must not be deleted, even if restoring its name fails.
    old.disable_cleanup(true);
    match fs::rename(&old, path) {
        Ok(()) => Err(second_error),
        Err(_) => {
            Err(io::Error::other(format!("{second_error}; the old file is now {}", old.display())))
        }
    }
}

/// Removes the file at `path` so that the name is immediately available.
pub(super) fn remove_file(path: &Path) -> io::Result<()> {
    if cfg!(windows) && !is_read_only(path) && rename_to_temporary(path).is_ok() {
        return Ok(());
    }
    fs::remove_file(path)
}

/// Renames `path` to a temporary name. Dropping the result removes the file once it is no longer in
/// use. The temporary name ends in the old name, so that the file is identifiable after a kill.
fn rename_to_temporary(path: &Path) -> io::Result<TempPath> {
    let mut suffix = std::ffi::OsString::from(".");
    suffix.push(get_file_name(path));
    let mut names = tempfile::Builder::new();
    let moved = names
        .prefix(STAGING_PREFIX)
        .suffix(&suffix)
        .make_in(get_parent_dir(path), |temporary| fs::rename(path, temporary));
    Ok(moved?.into_temp_path())
}

/// Returns true for a directory or a read-only file. Windows reports `PermissionDenied` for these
/// too, and they must not be renamed.
fn is_read_only(path: &Path) -> bool {
    path.symlink_metadata()
        .is_ok_and(|metadata| metadata.is_dir() || metadata.permissions().readonly())
}
