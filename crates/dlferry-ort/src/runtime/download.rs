//! Downloads the library of the official wheel into dlferry's cache.
//!
//! pip performs the download, so the user's index, proxy and certificates apply. Concurrent
//! downloads are serialized by a lock file, and the directory is renamed atomically.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    process::{Command, Output, Stdio},
};

use dlferry_bridge::{Error, Result, bail, error};

use super::{
    locate::find_library_file,
    settings::{PINNED_VERSION, get_cache_directory, list_python_commands},
};

/// Downloads the library unless it is already cached, and returns its path.
pub(super) fn ensure_cached_library(announce: impl FnOnce(&str)) -> Result<PathBuf> {
    let directory = get_cache_directory().ok_or_else(|| {
        error!(RuntimeMissing, "the home directory is unknown: set DLFERRY_CACHE")
    })?;
    let root = directory.parent().unwrap_or(&directory);
    let to_io_error = |cause| Error::io(root, cause);
    fs::create_dir_all(root).map_err(to_io_error)?;
    let lock = File::create(root.join("lock")).map_err(to_io_error)?;
    lock.lock().map_err(to_io_error)?;
    let library = match find_library_file(&directory) {
        Some(library) => Ok(library),
        None => download_library(&directory, root, announce),
    };
    // Closing the file would not release the lock if a forked child has inherited the descriptor.
    let _ = lock.unlock();
    library
}

fn download_library(directory: &Path, root: &Path, announce: impl FnOnce(&str)) -> Result<PathBuf> {
    let to_io_error = |cause| Error::io(root, cause);
    announce(&format!(
        "fetching ONNX Runtime {PINNED_VERSION} with pip into {}",
        directory.display()
    ));
    let scratch = tempfile::tempdir_in(root).map_err(to_io_error)?;
    let package = scratch.path().join("onnxruntime");
    let staging_directory = scratch.path().join("staging");
    install_wheel(scratch.path())?;
    fs::create_dir(&staging_directory).map_err(to_io_error)?;
    for source in [package.join("capi"), package] {
        for entry in source.read_dir().map_err(to_io_error)?.flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let is_library = name.starts_with("libonnxruntime") || name.ends_with(".dll");
            if is_library || matches!(&*name, "LICENSE" | "Privacy.md" | "ThirdPartyNotices.txt") {
                fs::rename(entry.path(), staging_directory.join(name)).map_err(to_io_error)?;
            }
        }
    }
    // The directory may exist without the library, if the cache was partly deleted.
    let _ = fs::remove_dir_all(directory);
    fs::rename(&staging_directory, directory).map_err(to_io_error)?;
    find_library_file(directory).ok_or_else(|| {
        error!(
            RuntimeMissing,
            "the onnxruntime wheel for this platform has no shared library in {directory:?}"
        )
    })
}

fn install_wheel(target: &Path) -> Result<()> {
    let hint = "set ORT_DYLIB_PATH to an ONNX Runtime library instead";
    let python = list_python_commands().into_iter().find(|python| has_pip(python, target));
    let Some(output) = python.and_then(|python| run_pip_install(&python, target).ok()) else {
        bail!(
            RuntimeMissing,
            "fetching ONNX Runtime requires Python with pip, which was not found; {hint}"
        );
    };
    if output.status.success() {
        return Ok(());
    }
    let log = String::from_utf8_lossy(&output.stderr);
    let last_line = log.lines().rfind(|line| !line.trim().is_empty() && !line.contains("[notice]"));
    bail!(
        RuntimeMissing,
        "pip could not fetch ONNX Runtime ({}); {hint}",
        last_line.unwrap_or("no error output")
    )
}

/// Returns `true` if `python` can run pip. Windows' `python3` stub, for example, starts but cannot.
fn has_pip(python: &OsStr, working_directory: &Path) -> bool {
    let mut command = Command::new(python);
    command.args(["-m", "pip", "--version"]).current_dir(working_directory).stdin(Stdio::null());
    command.output().is_ok_and(|output| output.status.success())
}

fn run_pip_install(python: &OsStr, target: &Path) -> io::Result<Output> {
    Command::new(python)
        .args(["-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--no-user"])
        // Only the library is used, so the wheel need not match this interpreter's version.
        .args(["--only-binary=:all:", "--python-version=3.12"])
        .arg("--target")
        .arg(target)
        .arg(format!("onnxruntime=={PINNED_VERSION}"))
        .env("PIP_REQUIRE_VIRTUALENV", "0")
        .current_dir(target)
        .stdin(Stdio::null())
        .output()
}
