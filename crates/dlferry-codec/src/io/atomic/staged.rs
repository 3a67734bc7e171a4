//! A file that is written under a temporary name and then renamed atomically.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::Path,
};

use dlferry_bridge::{Error, Result};
use tempfile::TempPath;

use super::{names::STAGING_PREFIX, rename, target::Target};
use crate::io::{Payload, get_parent_dir};

/// Shorter payloads are cheaper to write through the buffer.
const MIN_KERNEL_COPY_LEN: usize = 64 << 10;

/// A file that is being written. It is removed on drop.
pub(crate) struct StagedFile {
    writer: BufWriter<File>,
    temporary: TempPath,
    target: Target,
    len: u64,
}

impl StagedFile {
    /// Creates an empty file that will become `target`, or one of its data files.
    pub fn create(target: &Target) -> Result<Self> {
        let directory = target.get_staging_directory();
        // A stream is staged in the system's temporary directory, so its errors name that
        // directory.
        let path_in_errors = if target.is_stream() { &directory } else { target.path() };
        let (file, temporary) = tempfile::Builder::new()
            .prefix(STAGING_PREFIX)
            .suffix(".tmp")
            .make_in(&directory, |path| target.create_file(path))
            .map_err(|cause| Error::io(path_in_errors, cause))?
            .into_parts();
        let writer = BufWriter::with_capacity(256 << 10, file);
        Ok(Self { writer, temporary, target: target.clone(), len: 0 })
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.write_all(bytes).map_err(|cause| self.to_io_error(cause))
    }

    /// Appends `payload`. A large range of a file is copied in the kernel if possible.
    pub fn append_payload(&mut self, payload: &Payload) -> Result<()> {
        if !payload.is_from_file() || payload.len() < MIN_KERNEL_COPY_LEN {
            return self.append(&payload.read()?);
        }
        self.writer.flush().map_err(|cause| self.to_io_error(cause))?;
        payload.copy_to(self.writer.get_mut())?.map_err(|cause| self.to_io_error(cause))?;
        self.record_write(payload.len());
        Ok(())
    }

    /// Appends zeros up to `offset`.
    pub fn pad_to_offset(&mut self, offset: u64) -> Result<()> {
        self.append(&vec![0; (offset - self.len) as usize])
    }

    /// Maps the bytes that have been written from `offset` on.
    pub fn map_from_offset(&mut self, offset: u64) -> Result<Payload> {
        self.writer.flush().map_err(|cause| self.to_io_error(cause))?;
        let mut file = File::open(&self.temporary).map_err(|cause| self.to_io_error(cause))?;
        Payload::map_temporary(&mut file, &self.temporary, offset..self.len)
    }

    /// Flushes and closes the file, so that a full disk is reported before any file is renamed.
    pub fn finish(mut self) -> Result<FinishedFile> {
        self.writer.flush().map_err(|cause| self.to_io_error(cause))?;
        if self.target.needs_sync() {
            self.writer.get_ref().sync_all().map_err(|cause| self.to_io_error(cause))?;
        }
        Ok(FinishedFile { temporary: self.temporary, len: self.len })
    }

    /// Finishes a file without data files, and renames it to its target. Returns its length.
    pub fn commit(self) -> Result<u64> {
        let target = self.target.clone();
        let len = self.len;
        self.finish()?.replace_target(&target)?;
        sync_directory(&target);
        Ok(len)
    }

    fn record_write(&mut self, len: usize) {
        self.len += len as u64;
        if let Some(observe) = &self.target.observer.0 {
            observe(len as u64);
        }
    }

    fn to_io_error(&self, cause: io::Error) -> Error {
        Error::io(self.target.path(), cause)
    }
}

impl Write for StagedFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.writer.write(bytes)?;
        self.record_write(written);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}

/// A complete file that still has its temporary name. It is removed on drop.
pub(crate) struct FinishedFile {
    temporary: TempPath,
    pub len: u64,
}

impl FinishedFile {
    pub fn rename(mut self, path: &Path) -> Result<()> {
        rename::replace_file(&self.temporary, path).map_err(|cause| Error::io(path, cause))?;
        self.temporary.disable_cleanup(true);
        Ok(())
    }

    /// Replaces `target`, or copies the contents to it if it is a stream.
    pub fn replace_target(self, target: &Target) -> Result<()> {
        let path = target.path();
        if !target.is_stream() {
            return self.rename(path);
        }
        let copy_contents = || {
            let mut stream = File::options().write(true).truncate(true).open(path)?;
            io::copy(&mut File::open(&self.temporary)?, &mut stream)
        };
        copy_contents().map(drop).map_err(|cause| Error::io(path, cause))
    }
}

/// Syncs the directory of `target` if required, so that its renames survive a power failure.
pub(super) fn sync_directory(target: &Target) {
    if target.needs_sync() {
        // Some platforms cannot open or sync a directory. The renames are valid regardless.
        let _ =
            File::open(get_parent_dir(target.path())).and_then(|directory| directory.sync_all());
    }
}
