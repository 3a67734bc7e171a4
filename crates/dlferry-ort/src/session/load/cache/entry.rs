//! The files of one cache entry.
//!
//! An entry is a directory with the model, its data file, and a digest of both. It is written under
//! a temporary name and renamed atomically. It is not synced, because the digest detects data lost
//! in a power failure, like any other corruption. The lock file's modification time records the
//! last use.

use std::{
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant, SystemTime},
};

use dlferry_bridge::{Error, Result, bail};
use dlferry_codec::internal::map_file;
use tempfile::TempDir;

use super::digest::compute_digest;
use crate::cancellation::CallScope;

const MODEL: &str = "model.onnx";
/// Contains the data file's name, the [`SourceVersion`] if there is one, and the digest, a line
/// each.
const MANIFEST: &str = "manifest";
/// Separates the key from the random suffix in the name of a [`PendingEntry`].
pub(super) const PENDING_INFIX: &str = ".draft-";

/// The version of the model file that an entry was built from. It is used only for eviction.
pub(super) struct SourceVersion {
    /// A digest of the model's path and the session's settings.
    source: String,
    /// A digest of the sizes and modification times of the model's files.
    version: String,
}

impl SourceVersion {
    pub fn new(model_path: &Path, files: &[PathBuf], settings_digest: &str) -> Option<Self> {
        let path = std::path::absolute(model_path).ok()?;
        let metadata = files.iter().filter_map(|file| file.metadata().ok());
        let stamps: Vec<_> = metadata.map(|file| (file.len(), file.modified().ok())).collect();
        Some(Self {
            source: compute_digest(&[
                path.as_os_str().as_encoded_bytes(),
                settings_digest.as_bytes(),
            ]),
            version: compute_digest(&[format!("{stamps:?}").as_bytes()]),
        })
    }

    /// Returns `true` if `self` is another version of the file that `older` was built from.
    pub fn supersedes(&self, older: &Self) -> bool {
        self.source == older.source && self.version != older.version
    }
}

pub(super) struct Entry<'a> {
    pub cache: &'a Path,
    pub key: String,
}

impl Entry<'_> {
    pub fn get_directory(&self) -> PathBuf {
        self.cache.join(&self.key)
    }

    pub fn exists(&self) -> bool {
        self.get_directory().symlink_metadata().is_ok()
    }

    /// Verifies the digest of the entry's files, and returns the model's path.
    pub fn verify_model(&self) -> Result<PathBuf> {
        let directory = self.get_directory();
        let path = directory.join(MANIFEST);
        let stored_manifest = fs::read_to_string(&path).map_err(|cause| Error::io(&path, cause))?;
        let [data_name, source] =
            [0, 1].map(|index| stored_manifest.lines().nth(index).unwrap_or_default());
        if stored_manifest != self.format_manifest(&directory, data_name, source)? {
            bail!(
                Malformed,
                "the cache entry's files do not match the digest in the manifest {path:?}"
            );
        }
        Ok(directory.join(MODEL))
    }

    /// Formats the manifest for the files in `directory`. The digest includes the key, so a renamed
    /// entry fails verification.
    fn format_manifest(&self, directory: &Path, data_name: &str, source: &str) -> Result<String> {
        let model = map_file(&directory.join(MODEL))?;
        let data_path = directory.join(data_name);
        // A model with only small weights has no data file.
        let data = if data_path.is_file() { map_file(&data_path)? } else { Default::default() };
        let parts = [self.key.as_bytes(), data_name.as_bytes(), source.as_bytes(), &model, &data];
        Ok(format!("{data_name}\n{source}\n{}\n", compute_digest(&parts)))
    }

    /// Returns `None` if the directory is not an entry, and `Some(None)` for a model without a
    /// file.
    pub fn read_source_version(&self) -> Option<Option<SourceVersion>> {
        let manifest = fs::read_to_string(self.get_directory().join(MANIFEST)).ok()?;
        let mut lines = manifest.lines();
        lines.next().filter(|data_name| data_name.ends_with(".data"))?;
        let digests = lines.next()?.split_once(' ');
        Some(digests.map(|(source, version)| SourceVersion {
            source: source.into(),
            version: version.into(),
        }))
    }

    fn get_lock_path(&self) -> PathBuf {
        self.get_directory().with_extension("lock")
    }

    fn open_lock_file(&self) -> io::Result<File> {
        let path = self.get_lock_path();
        // In a directory that several users share, the file may belong to another user and be
        // read-only.
        let file = File::options().append(true).create(true).open(&path);
        file.or_else(|cause| File::open(&path).map_err(|_| cause))
    }

    /// Sets the time of the last use. A read-only cache is still usable, so a failure is ignored.
    pub fn record_use(&self) {
        let _ = self.open_lock_file().and_then(|file| file.set_modified(SystemTime::now()));
    }

    pub fn read_last_use(&self) -> Option<SystemTime> {
        self.get_lock_path().metadata().and_then(|metadata| metadata.modified()).ok()
    }

    /// Deletes `directory`, which is this entry or a pending entry for it, unless a writer holds
    /// the lock.
    pub fn delete_unlocked_directory(&self, directory: &Path) {
        let Ok(file) = self.open_lock_file() else { return };
        if file.try_lock().is_ok() {
            let _lock = EntryLock(file);
            if fs::remove_dir_all(directory).is_ok() && !self.exists() {
                let _ = fs::remove_file(self.get_lock_path());
            }
        }
    }

    /// Acquires the entry's write lock. Fails after `timeout`, or if `call` is cancelled.
    pub fn acquire_lock(&self, timeout: Duration, call: &CallScope) -> Result<EntryLock> {
        fs::create_dir_all(self.cache).map_err(|cause| Error::io(self.cache, cause))?;
        let path = self.get_lock_path();
        let to_io_error = |cause| Error::io(&path, cause);
        let file = self.open_lock_file().map_err(to_io_error)?;
        let start = Instant::now();
        while start.elapsed() < timeout {
            match file.try_lock() {
                Ok(()) => return Ok(EntryLock(file)),
                Err(TryLockError::Error(cause)) => return Err(to_io_error(cause)),
                Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(5)),
            }
            call.check_cancellation()?;
        }
        bail!(
            Runtime,
            "{}: timed out after {timeout:?} waiting for another worker to release the lock",
            path.display()
        )
    }

    /// Removes the entry and any pending entries of killed writers, and creates a pending entry for
    /// the weights in the files `sources`.
    pub fn create_pending_entry(&self, _: &EntryLock, sources: &[PathBuf]) -> Result<PendingEntry> {
        let to_io_error = |cause| Error::io(self.cache, cause);
        let prefix = format!("{}{PENDING_INFIX}", self.key);
        for dir_entry in self.cache.read_dir().map_err(to_io_error)?.flatten() {
            let name = dir_entry.file_name();
            if name == *self.key || name.as_encoded_bytes().starts_with(prefix.as_bytes()) {
                let is_directory = dir_entry.file_type().is_ok_and(|kind| kind.is_dir());
                let remove = if is_directory { fs::remove_dir_all } else { fs::remove_file };
                remove(dir_entry.path()).map_err(|cause| Error::io(&dir_entry.path(), cause))?;
            }
        }
        let mut builder = tempfile::Builder::new();
        if let Some(permissions) = get_restricted_permissions(sources) {
            builder.permissions(permissions);
        }
        let directory = builder.prefix(&prefix).tempdir_in(self.cache).map_err(to_io_error)?;
        // The data file has the same random suffix as the directory. If the entry is replaced
        // during a load, the old model therefore cannot be paired with the new data.
        let name = directory.path().file_name().unwrap_or_default().to_string_lossy();
        let data_name = format!("{}.data", name.trim_start_matches(&prefix));
        Ok(PendingEntry { model: directory.path().join(MODEL), data_name, directory })
    }

    pub fn commit_entry(
        &self,
        pending_entry: PendingEntry,
        source: Option<SourceVersion>,
    ) -> Result<PathBuf> {
        let pending_directory = pending_entry.directory.path();
        let target = self.get_directory();
        let source = source.map(|SourceVersion { source, version }| format!("{source} {version}"));
        let manifest = self.format_manifest(
            pending_directory,
            &pending_entry.data_name,
            &source.unwrap_or_default(),
        )?;
        fs::write(pending_directory.join(MANIFEST), manifest)
            .and_then(|()| fs::rename(pending_directory, &target))
            .map_err(|cause| Error::io(&target, cause))?;
        Ok(target.join(MODEL))
    }
}

/// Returns mode 0700 for an entry's directory, so that it does not expose weights to a user who
/// cannot read `files`. Returns `None`, for the default mode, if `files` is non-empty and all are
/// world-readable.
#[cfg(unix)]
fn get_restricted_permissions(files: &[PathBuf]) -> Option<fs::Permissions> {
    use std::os::unix::fs::PermissionsExt;
    let is_public = |file: &PathBuf| {
        file.metadata().is_ok_and(|metadata| metadata.permissions().mode() & 0o044 == 0o044)
    };
    let is_private = files.is_empty() || !files.iter().all(is_public);
    if is_private { Some(fs::Permissions::from_mode(0o700)) } else { None }
}

#[cfg(not(unix))]
fn get_restricted_permissions(_: &[PathBuf]) -> Option<fs::Permissions> {
    None
}

/// An entry that is being written. Its directory is deleted on drop.
pub(super) struct PendingEntry {
    pub model: PathBuf,
    pub data_name: String,
    directory: TempDir,
}

pub(super) struct EntryLock(File);

impl Drop for EntryLock {
    fn drop(&mut self) {
        // Closing the file would not release the lock if a forked child has inherited the
        // descriptor.
        let _ = self.0.unlock();
    }
}
