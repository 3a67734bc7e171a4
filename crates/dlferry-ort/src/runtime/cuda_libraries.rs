//! Preloads the NVIDIA libraries that pip installs, which are on no library search path.
//!
//! The CUDA provider opens each library by file name. The dynamic loader returns an already loaded
//! library with that name, so preloading is sufficient.
#![allow(unsafe_code)]

use std::{
    mem,
    path::{Path, PathBuf},
};

use dlferry_bridge::internal::find_loaded_library;
use libloading::Library;

/// The libraries to load, in dependency order.
const LIBRARIES: [&str; 8] =
    ["cudart", "nvJitLink", "nvrtc", "cublasLt", "cublas", "curand", "cufft", "cudnn"];
/// The library directories inside each package, such as `nvidia/cu13` or `nvidia/cublas`.
const LIBRARY_DIRECTORIES: &[&str] = if cfg!(windows) { &["bin", "bin/x86_64"] } else { &["lib"] };

/// Loads the libraries under `nvidia_directories`, except those whose name is already loaded. A
/// library that fails to load is skipped, since the provider reports a required library that is
/// missing.
pub(super) fn preload_libraries(nvidia_directories: &[PathBuf]) {
    let packages = nvidia_directories.iter().flat_map(|directory| list_directory(directory));
    let directories =
        packages.flat_map(|package| LIBRARY_DIRECTORIES.iter().map(move |name| package.join(name)));
    let files: Vec<PathBuf> =
        directories.flat_map(|directory| list_directory(&directory)).collect();
    for library in LIBRARIES {
        for file in &files {
            let name = file.file_name().and_then(|name| name.to_str()).unwrap_or_default();
            if !is_library_file(library, name) || find_loaded_library(name).is_some() {
                continue;
            }
            // SAFETY: the library is installed beside ONNX Runtime, and is equally trusted.
            match unsafe { Library::new(file) } {
                Ok(loaded) => mem::forget(loaded),
                Err(cause) => log::debug!("{} was skipped: {cause}", file.display()),
            }
        }
    }
}

fn is_library_file(library: &str, name: &str) -> bool {
    if cfg!(windows) {
        name.starts_with(library) && name.ends_with(".dll")
    } else {
        name.starts_with(&format!("lib{library}.so."))
    }
}

fn list_directory(directory: &Path) -> Vec<PathBuf> {
    directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}
