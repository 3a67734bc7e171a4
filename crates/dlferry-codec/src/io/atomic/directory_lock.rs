//! Serializes the saves into one directory, across threads and processes.
//!
//! The lock is taken on a file that exists only while it is held. The directory itself cannot be
//! locked on Windows or NFS, and scripts may lock it for other purposes.

use std::{
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use dlferry_bridge::{Error, Result, internal::UninheritedFile};

const LOCK_FILE_NAME: &str = ".dlferry-lock.tmp";
/// A save holds the lock only briefly, so a process that holds it this long has been suspended.
const TIMEOUT: Duration = Duration::from_secs(600);

pub(super) struct DirectoryLock {
    /// The file is not inherited. Otherwise, if this process were killed, a forked child would
    /// keep the lock for as long as it lives.
    file: UninheritedFile,
    path: PathBuf,
}

impl DirectoryLock {
    pub fn acquire(directory: &Path) -> Result<Self> {
        let path = directory.join(LOCK_FILE_NAME);
        let start = Instant::now();
        let to_error = |cause| Error::io(&path, cause);
        while start.elapsed() < TIMEOUT {
            let file = UninheritedFile::open(|| open_lock_file(&path)).map_err(to_error)?;
            match file.try_lock() {
                // The previous holder may have removed this file after it was opened.
                Ok(()) if !is_same_file(&file, &path) => {}
                Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(2)),
                // On a file system without locks, the save proceeds without a lock.
                Ok(()) | Err(TryLockError::Error(_)) => return Ok(Self { file, path }),
            }
        }
        let cause = format!("another save has held the lock for {TIMEOUT:?}");
        Err(to_error(io::Error::new(io::ErrorKind::TimedOut, cause)))
    }
}

impl Drop for DirectoryLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
        // Closing is not enough: a child that is being spawned shares the descriptor until `exec`.
        let _ = self.file.unlock();
    }
}

/// Creates or opens the lock file. Several users may share the directory, so a new lock file is
/// writable by all of them.
fn open_lock_file(path: &Path) -> io::Result<File> {
    loop {
        match File::create_new(path) {
            Ok(file) => {
                #[cfg(unix)]
                let _ = file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
                return Ok(file);
            }
            Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => return Err(cause),
            Err(_) => {}
        }
        if path.symlink_metadata().is_ok_and(|metadata| !metadata.is_file()) {
            return Err(io::Error::other("lock file path exists and is not a regular file"));
        }
        match File::options().write(true).open(path).or_else(|_| File::open(path)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            opened => return opened,
        }
    }
}

/// Returns true if `path` still refers to the open `file`.
#[cfg(unix)]
fn is_same_file(file: &File, path: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    match (file.metadata(), path.metadata()) {
        (Ok(open), Ok(named)) => (open.dev(), open.ino()) == (named.dev(), named.ino()),
        _ => false,
    }
}

#[cfg(not(unix))]
fn is_same_file(file: &File, path: &Path) -> bool {
    let get_creation_time = |result: io::Result<fs::Metadata>| result.ok()?.created().ok();
    path.exists() && get_creation_time(file.metadata()) == get_creation_time(path.metadata())
}
