//! The open files of a model or a checkpoint: the manifest, and the data files that it references.
//!
//! The manifest is called the *owner* of the data files.

use std::{
    collections::HashMap,
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use dlferry_bridge::{CopyPolicy, Error, Result, bail, error, internal::ForkSafeMutex};

use super::{
    file_id::FileId,
    input::FileSnapshot,
    payload::{LARGE_PAYLOAD, Payload, ReadMode},
};
use crate::{
    ReadOptions,
    formats::detect,
    io::{get_parent_dir, location},
    proto::{TensorProto, Text},
};

/// Opening fails if the file is replaced during this many consecutive attempts.
const MAX_ATTEMPTS: usize = 100;

/// A cache of open files. Each is opened once, and stays readable if it is replaced or removed.
#[derive(Clone, Default)]
pub(crate) struct DataFiles {
    directory: Option<PathBuf>,
    /// The path of the manifest.
    owner: Option<PathBuf>,
    /// The contents of the owner, if it was opened.
    owner_contents: Payload,
    mode: ReadMode,
    /// Whether a save moves large inline tensors to a data file. Editing a model that has a data
    /// file sets this flag.
    pub prefers_data_file: bool,
    opened: Arc<ForkSafeMutex<OpenFiles>>,
}

#[derive(Default)]
struct OpenFiles {
    /// The data files that the owner references.
    by_path: HashMap<PathBuf, Payload>,
    /// The canonical directories that may contain a data file, computed when the first is opened.
    allowed_directories: Option<Arc<[PathBuf]>>,
}

/// Returns the value of `key` in the `external_data` of `tensor`.
pub(crate) fn get_external_data_value<'a>(tensor: &'a TensorProto, key: &str) -> Option<&'a Text> {
    let is_key = |name: &Option<Text>| name.as_ref().is_some_and(|name| name == key);
    tensor.external_data.iter().rfind(|entry| is_key(&entry.key))?.value.as_ref()
}

impl DataFiles {
    pub fn new(owner: Option<&Path>, options: &ReadOptions) -> Self {
        let directory = options.base_dir.as_deref().or(owner.map(get_parent_dir));
        let to_absolute =
            |path: &Path| std::path::absolute(Path::new(".").join(path)).unwrap_or(path.into());
        Self {
            directory: directory.map(to_absolute),
            owner: owner.map(to_absolute),
            owner_contents: Payload::default(),
            mode: options.mode,
            prefers_data_file: false,
            opened: Arc::default(),
        }
    }

    /// Opens the file at `path` and calls `decode`, which opens the referenced files. An error of
    /// `decode` is prefixed with `path`.
    ///
    /// A concurrent save replaces the owner before any of its data files. If the owner is unchanged
    /// after `decode`, the data files therefore belong to it. Otherwise the open is retried.
    pub fn open<T>(
        path: &Path,
        options: &ReadOptions,
        decode: impl Fn(Payload, &Self) -> Result<T>,
    ) -> Result<T> {
        for _ in 0..MAX_ATTEMPTS {
            let (contents, file_id) = Payload::open(path, options.mode)?;
            let files = Self { owner_contents: contents.clone(), ..Self::new(Some(path), options) };
            let decoded = decode(contents, &files);
            // A parser reports a failed read as a syntax error, so this error takes precedence.
            files.check_owner_unchanged()?;
            // The allowed directories are computed when a tensor first references a data file.
            let has_references = files.opened.lock().allowed_directories.is_some();
            if !has_references || FileId::from_path(path) == file_id {
                return decoded.map_err(|error| error.context(path.display()));
            }
        }
        let path = path.display();
        bail!(
            ExternalData,
            "{path}: file was replaced during each of {MAX_ATTEMPTS} attempts to open it"
        )
    }

    pub fn owner(&self) -> Option<&Path> {
        self.owner.as_deref()
    }

    /// Fails if the owner has been modified in place, which is how `onnx.save` writes.
    pub fn check_owner_unchanged(&self) -> Result<()> {
        self.owner_contents.check_unchanged()
    }

    /// Returns the copy policy for an inline payload of `len` bytes. The parser copies a small
    /// payload out of the file, and by default a tensor must not share that copy either.
    pub fn get_inline_policy(&self, len: usize, copy: CopyPolicy) -> CopyPolicy {
        let is_copy_of_file = len < LARGE_PAYLOAD && self.owner_contents.is_from_file();
        if is_copy_of_file && copy == CopyPolicy::IfNeeded { CopyPolicy::Always } else { copy }
    }

    /// Returns the paths of the open data files.
    pub fn list_paths(&self) -> Vec<PathBuf> {
        self.opened.lock().by_path.keys().cloned().collect()
    }

    /// Makes a save protect the files of `input` as if they were the files of `self`.
    pub fn inherit_files(&mut self, input: &Self) {
        self.add_data_files(input);
        self.owner.clone_from(&input.owner);
    }

    /// Adds the files of `other`, after some of its payloads have been moved into this message.
    pub fn merge_files(&mut self, other: &Self) {
        self.add_data_files(other);
        self.owner = self.owner.take().or(other.owner.clone());
        self.prefers_data_file |= other.prefers_data_file;
    }

    fn add_data_files(&self, other: &Self) {
        let mut by_path = other.opened.lock().by_path.clone();
        // Dropping a payload takes another lock, so replaced entries are dropped after the unlock.
        let replaced: Vec<_> = {
            let mut opened = self.opened.lock();
            by_path.drain().map(|(path, file)| opened.by_path.insert(path, file)).collect()
        };
        drop(replaced);
    }

    /// Returns the unread bytes of the external `tensor`.
    pub fn get_payload(&self, tensor: &TensorProto) -> Result<Payload> {
        let location = get_external_data_value(tensor, "location").ok_or_else(|| {
            error!(
                ExternalData,
                "the tensor is marked as external, but has no location in `external_data`"
            )
        })?;
        let payload = self.open_data_file(location).and_then(|file| slice_data_file(tensor, &file));
        payload.map_err(|error| error.context(format_args!("external data {location:?}")))
    }

    /// Returns true if files may be read after the call that opened the owner has returned.
    pub fn is_lazy(&self) -> bool {
        self.mode == ReadMode::Lazy
    }

    /// Records the state of the file at `location`, without opening it.
    pub fn take_snapshot(&self, location: &[u8]) -> Result<FileSnapshot> {
        let directory = self.get_directory()?;
        let path = location::resolve_location(directory, location)?;
        // This marks the owner as having references, so that `open` checks that it is unchanged.
        self.get_allowed_directories(directory);
        FileSnapshot::new(path)
    }

    fn get_directory(&self) -> Result<&Path> {
        self.directory.as_deref().ok_or_else(|| {
            error!(ExternalData, "the message was not loaded from a file, so base_dir is required")
        })
    }

    /// Returns the whole file at `location`, and opens it on first use.
    pub fn open_data_file(&self, location: &[u8]) -> Result<Payload> {
        self.open_matching_file(location, None)
    }

    /// Like [`open_data_file`](Self::open_data_file), but fails unless the file matches `snapshot`.
    /// A file that does not match is never cached, since the original may be moved back.
    pub fn open_matching_file(
        &self,
        location: &[u8],
        snapshot: Option<&FileSnapshot>,
    ) -> Result<Payload> {
        let check_snapshot = || snapshot.map_or(Ok(()), FileSnapshot::check_unchanged);
        let directory = self.get_directory()?;
        let path = location::resolve_location(directory, location)?;
        if let Some(contents) = self.opened.lock().by_path.get(&path) {
            return Ok(contents.clone());
        }
        check_snapshot()?;
        let allowed_directories = self.get_allowed_directories(directory);
        let canonical_path = path.canonicalize().map_err(|cause| Error::io(&path, cause))?;
        if !allowed_directories.iter().any(|allowed| canonical_path.starts_with(allowed)) {
            bail!(
                ExternalData,
                "the location is a link to {}, outside the model's directory",
                canonical_path.display()
            );
        }
        if !canonical_path.is_file() {
            bail!(ExternalData, "the location is not a regular file: {canonical_path:?}");
        }
        let (contents, _) = Payload::open(&canonical_path, self.mode)?;
        check_snapshot()?;
        // If another thread has opened the file in the meantime, both use that thread's copy.
        Ok(self.opened.lock().by_path.entry(path).or_insert_with(|| contents.clone()).clone())
    }

    /// Returns the directories that may contain a data file: `directory` and, if the owner is a
    /// symbolic link as in the Hugging Face cache, the directory of the link's target.
    fn get_allowed_directories(&self, directory: &Path) -> Arc<[PathBuf]> {
        if let Some(allowed) = &self.opened.lock().allowed_directories {
            return allowed.clone();
        }
        let owner = self.owner.as_ref().and_then(|owner| owner.canonicalize().ok());
        let owner_directory = owner.map(|owner| get_parent_dir(&owner).into());
        let allowed: Arc<[_]> =
            directory.canonicalize().into_iter().chain(owner_directory).collect();
        self.opened.lock().allowed_directories = Some(allowed.clone());
        allowed
    }
}

impl fmt::Debug for DataFiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DataFiles").field("owner", &self.owner).finish_non_exhaustive()
    }
}

/// Returns the range of `contents` that the `offset` and `length` of `tensor` select.
fn slice_data_file(tensor: &TensorProto, contents: &Payload) -> Result<Payload> {
    let parse_number = |key| {
        let Some(text) = get_external_data_value(tensor, key) else { return Ok(None) };
        match text.to_str_lossy().trim().parse::<u64>() {
            Ok(number) => Ok(Some(number)),
            Err(_) => Err(error!(ExternalData, "{key} must be a number of bytes, got {text:?}")),
        }
    };
    let file_len = contents.len() as u64;
    let offset = parse_number("offset")?.unwrap_or(0);
    // For an unknown dtype, the default length is the rest of the file.
    let default_len =
        tensor.get_decoded_size().map_or(file_len.saturating_sub(offset), |len| len as u64);
    // Other readers treat a length of 0 as absent.
    let length = parse_number("length")?.filter(|length| *length > 0).unwrap_or(default_len);
    match offset.checked_add(length) {
        Some(end) if end <= file_len => Ok(contents.slice(offset as usize..end as usize)),
        _ if detect::is_lfs_pointer(&contents.read_prefix(detect::SIGNATURE_LEN)?) => {
            bail!(WrongFormat, "{}", detect::LFS_POINTER)
        }
        _ => bail!(
            ExternalData,
            "{length} bytes at offset {offset} extend past the file's end at {file_len}"
        ),
    }
}
