//! Determines which files a save must not replace or remove.

use std::{
    collections::HashMap,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use dlferry_bridge::{Result, bail};

use super::{
    manifest::{is_protobuf, read_references},
    names,
    target::Target,
};
use crate::{
    Format,
    io::{
        DataFiles, get_parent_dir,
        paths::{canonicalize_entry, follow_links, resolves_through},
    },
};

/// Identifies a directory entry regardless of letter case, Unicode normalization, or links in the
/// path of its directory.
#[derive(PartialEq, Eq, Hash)]
enum EntryId {
    #[cfg(unix)]
    Inode(u64, u64),
    /// The canonical path, if the entry does not exist or has no inode number.
    Path(PathBuf),
}

impl EntryId {
    fn from_path(path: &Path) -> Self {
        #[cfg(unix)]
        if let Ok(metadata) = path.symlink_metadata() {
            use std::os::unix::fs::MetadataExt;
            if metadata.ino() != 0 {
                return Self::Inode(metadata.dev(), metadata.ino());
            }
        }
        Self::Path(path.canonicalize().unwrap_or_else(|_| canonicalize_entry(path)))
    }
}

/// A set of referenced files, each with a description of a manifest that references it.
#[derive(Default)]
pub(super) struct References {
    referrers: HashMap<EntryId, String>,
    /// Describes an unreadable file, which is assumed to reference every existing file.
    unreadable: Option<String>,
}

impl References {
    /// Collects the references of every file in the directory of `target`, except `target` itself.
    pub fn scan_directory(target: &Path) -> Self {
        let mut references = Self::default();
        let directory = get_parent_dir(target);
        let listing: io::Result<Vec<_>> = directory
            .read_dir()
            .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut paths = listing.unwrap_or_else(|cause| {
            references.add_unreadable(directory, &cause);
            Vec::new()
        });
        // If `target` is a symbolic link, the save leaves the link's target in place.
        paths.extend(follow_links(target).skip(1));
        let include_index = is_index(target);
        for path in paths.iter().filter(|path| !names::is_staged(path)) {
            match read_references(path, include_index) {
                Ok(paths) if paths.is_empty() => {}
                _ if resolves_through(path, target) => {}
                Ok(paths) => references.add_paths(path, &paths),
                // Shared directories such as /tmp always have files of other users.
                Err(cause)
                    if matches!(
                        cause.kind(),
                        ErrorKind::NotFound | ErrorKind::PermissionDenied
                    ) => {}
                Err(cause) => references.add_unreadable(path, &cause),
            }
        }
        references
    }

    /// Adds `paths`, and every symbolic link and file that they resolve through.
    pub fn add_paths(&mut self, referrer: &Path, paths: &[PathBuf]) {
        for path in paths.iter().flat_map(|path| follow_links(path)) {
            self.referrers.insert(EntryId::from_path(&path), referrer.display().to_string());
        }
    }

    pub fn add_unreadable(&mut self, path: &Path, cause: &io::Error) {
        self.unreadable = Some(format!("{}, which cannot be checked: {cause}", path.display()));
    }

    /// Adds the data files of the save's `input`, unless the save to `target` replaces that input.
    pub fn add_input(&mut self, input: &DataFiles, target: &Path) {
        if !input.owner().is_some_and(|owner| resolves_through(owner, target)) {
            self.add_paths(input.owner().unwrap_or(Path::new("the input")), &input.list_paths());
        }
    }

    /// Describes a manifest that references `path`, if there is one.
    pub fn find_referrer(&self, path: &Path) -> Option<&str> {
        let unreadable = || self.unreadable.as_ref().filter(|_| entry_exists(path));
        self.referrers.get(&EntryId::from_path(path)).or_else(unreadable).map(String::as_str)
    }
}

/// Fails if `target` contains the weights of `input`, or of an ONNX model in its directory.
pub(crate) fn check_overwrite(target: &Target, input: &DataFiles) -> Result<()> {
    let path = target.path();
    if target.is_stream() || !path.exists() {
        return Ok(());
    }
    let may_be_data_file = match Format::of(path) {
        Some(Format::Npy | Format::Npz | Format::SafetensorsIndex) => false,
        // onnx-ir and others can store a model's external data as safetensors, under any name.
        Some(Format::Safetensors) => names::is_shard(path) || contains_model(get_parent_dir(path)),
        Some(Format::Onnx | Format::Pb | Format::PyTorch) | None => !is_protobuf(path),
    };
    let mut references =
        if may_be_data_file { References::scan_directory(path) } else { References::default() };
    references.add_input(input, path);
    match references.find_referrer(path) {
        Some(referrer) => {
            bail!(InvalidArgument, "{}: cannot overwrite the weights of {referrer}", path.display())
        }
        None => Ok(()),
    }
}

/// Returns true if `directory` contains an `.onnx` file. No file is read.
fn contains_model(directory: &Path) -> bool {
    let mut entries = directory.read_dir().into_iter().flatten().map_while(io::Result::ok);
    entries.any(|entry| Format::of(entry.file_name()) == Some(Format::Onnx))
}

pub(super) fn is_index(path: &Path) -> bool {
    Format::of(path) == Some(Format::SafetensorsIndex)
}

/// Returns true if `path` exists, even as a dangling symbolic link.
pub(super) fn entry_exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}
