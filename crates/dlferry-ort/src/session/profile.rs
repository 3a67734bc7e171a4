//! A session's profile. ONNX Runtime accepts only a path prefix and appends a timestamp, so the
//! profile is written to a temporary directory and then copied to the requested path.
#![allow(unsafe_code)]

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
};

use dlferry_bridge::{Error, Result, error};
use tempfile::TempDir;

use crate::api::{call, get, get_default_allocator, sys, take_c_string, to_os_path};

pub(crate) struct Profile {
    target: PathBuf,
    scratch: TempDir,
}

impl Profile {
    /// Enables profiling in `options`. The profile is later written to `target`.
    ///
    /// # Safety
    /// `options` must be valid.
    pub unsafe fn start_profiling(
        options: *mut sys::OrtSessionOptions,
        target: &Path,
    ) -> Result<Self> {
        let to_io_error = |cause| Error::io(target, cause);
        // An unwritable `target` is reported now, instead of after the runs.
        let existed = target.symlink_metadata().is_ok();
        // A pipe or a device is not opened for this check, since opening it may block.
        if !existed || target.is_file() || target.is_dir() {
            File::options().append(true).create(true).open(target).map_err(to_io_error)?;
        }
        if !existed {
            std::fs::remove_file(target).map_err(to_io_error)?;
        }
        let scratch =
            tempfile::tempdir().map_err(|cause| Error::io(&std::env::temp_dir(), cause))?;
        // SAFETY: the path ends in a NUL, and ONNX Runtime copies it.
        unsafe { call!(EnableProfiling(options, to_os_path(&scratch.path().join("p")).as_ptr()))? };
        Ok(Self { target: std::path::absolute(target).map_err(to_io_error)?, scratch })
    }

    /// Writes the file, and returns its path.
    ///
    /// # Safety
    /// `session` must be valid, and must be created from the options passed to `start_profiling`.
    pub unsafe fn end_profiling(self, session: *mut sys::OrtSession) -> Result<PathBuf> {
        // SAFETY: the default allocator allocates the returned name, which the caller owns.
        let name = unsafe {
            take_c_string(get!(SessionEndProfiling(session, get_default_allocator()?))?)?
        };
        let name = Path::new(&name).file_name();
        let name = name.ok_or_else(|| error!(Runtime, "ONNX Runtime wrote no profile: expected a file name from SessionEndProfiling, got none"))?;
        let scratch_path = self.scratch.path().join(name);
        let mut source =
            File::open(&scratch_path).map_err(|cause| Error::io(&scratch_path, cause))?;
        File::create(&self.target)
            .and_then(|mut target| io::copy(&mut source, &mut target))
            .map_err(|cause| Error::io(&self.target, cause))?;
        Ok(self.target)
    }
}
