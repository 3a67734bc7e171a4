//! Detects from metadata alone that a file has been replaced or modified.

use std::{fs::Metadata, path::Path, time::SystemTime};

/// Distinguishes a file from another file, or a later version, at the same path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileId {
    /// The device and inode numbers, on platforms that have them.
    inode: Option<(u64, u64)>,
    len: u64,
    modified: Option<SystemTime>,
}

impl FileId {
    /// Returns the ID of the regular file at `path`, if there is one.
    pub fn from_path(path: &Path) -> Option<Self> {
        Self::from_metadata(&path.metadata().ok()?)
    }

    pub(super) fn from_metadata(metadata: &Metadata) -> Option<Self> {
        #[cfg(unix)]
        let inode = {
            use std::os::unix::fs::MetadataExt;
            Some((metadata.dev(), metadata.ino()))
        };
        #[cfg(not(unix))]
        let inode = None;
        metadata.is_file().then(|| Self {
            inode,
            len: metadata.len(),
            modified: metadata.modified().ok(),
        })
    }
}
