//! Lists the candidate paths of ONNX Runtime's shared library, in the order that
//! [`Runtime`](crate::Runtime) documents.
//!
//! Each candidate is computed only after the previous ones have failed to load, since computing it
//! may start a Python interpreter.

use std::{
    fmt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use once_cell::race::OnceBox;

use super::{library::SYSTEM_NAME, settings};

/// The source from which ONNX Runtime was loaded. `Display` prints a short description.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Origin {
    /// The path passed to [`Runtime::load`](crate::Runtime::load).
    Explicit,
    /// The environment variable `ORT_DYLIB_PATH`.
    Variable,
    /// An installed `onnxruntime` Python package.
    Python,
    /// dlferry's cache directory.
    Cache,
    /// The system's library path.
    System,
    /// The program's own use of the `ort` crate.
    Host,
    /// A C program that loaded the library before dlferry did.
    Program,
    /// The fallback CPU library that dlferry's Python package bundles.
    Bundled,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Explicit => "an explicit path",
            Self::Variable => "ORT_DYLIB_PATH",
            Self::Python => "the onnxruntime Python package",
            Self::Cache => "dlferry's cache",
            Self::System => "the system's library path",
            Self::Host => "this program's own use of ort",
            Self::Program => "this program, which had loaded it",
            Self::Bundled => "the dlferry Python package",
        })
    }
}

/// A script that prints the directory of the package `sys.argv[1]`, without importing it. The
/// working directory is excluded from the search, so that a library in it is never loaded.
const FIND_PACKAGE: &str = "\
import sys
sys.path = [entry for entry in sys.path if entry]
from importlib.machinery import PathFinder
sys.stdout.buffer.write(PathFinder.find_spec(sys.argv[1]).submodule_search_locations[0].encode())";

/// The directory in dlferry's Python package that contains the bundled library.
const BUNDLED_DIRECTORY: &str = "_onnxruntime";

/// The directories of the packages that the running interpreter would import.
#[derive(Debug)]
pub struct PythonPackagePaths {
    /// The directory of `onnxruntime`, if it is installed.
    pub onnxruntime: Option<PathBuf>,
    /// The directory of `dlferry`.
    pub dlferry: PathBuf,
    /// The directories of the namespace package `nvidia`.
    pub nvidia: Vec<PathBuf>,
}

/// Set if this process is a Python interpreter, so that no subprocess is needed.
pub(super) static PYTHON_PACKAGE_PATHS: OnceBox<PythonPackagePaths> = OnceBox::new();

/// Records the package directories of the running interpreter, so that no subprocess is needed.
pub fn set_python_package_paths(paths: PythonPackagePaths) {
    let _ = PYTHON_PACKAGE_PATHS.set(Box::new(paths));
}

/// Computes one candidate path of the library.
type Candidate = fn() -> Option<PathBuf>;

pub(super) const CANDIDATES: [(Origin, Candidate); 5] = [
    (Origin::Python, find_library_in_onnxruntime_package),
    (Origin::Cache, || find_library_file(&settings::get_cache_directory()?)),
    (Origin::System, || Some(SYSTEM_NAME.into())),
    (Origin::System, || cfg!(target_os = "linux").then(|| format!("{SYSTEM_NAME}.1").into())),
    (Origin::Bundled, find_library_in_dlferry_package),
];

fn find_library_in_onnxruntime_package() -> Option<PathBuf> {
    let package = match PYTHON_PACKAGE_PATHS.get() {
        Some(paths) => paths.onnxruntime.clone()?,
        None => find_python_package("onnxruntime")?,
    };
    find_library_file(&package.join("capi"))
}

fn find_library_in_dlferry_package() -> Option<PathBuf> {
    let package = match PYTHON_PACKAGE_PATHS.get() {
        Some(paths) => paths.dlferry.clone(),
        None => find_python_package("dlferry")?,
    };
    find_library_file(&package.join(BUNDLED_DIRECTORY))
}

/// Resolves `path`, which is a library file, a directory that contains one, or a bare file name.
pub(super) fn resolve_library_path(path: &Path) -> PathBuf {
    let library =
        ["", "lib", "capi"].iter().find_map(|directory| find_library_file(&path.join(directory)));
    let path = library.unwrap_or_else(|| path.into());
    if path.exists() { std::path::absolute(&path).unwrap_or(path) } else { path }
}

/// Returns the library in `directory`. Wheels include the version in the file name.
pub(super) fn find_library_file(directory: &Path) -> Option<PathBuf> {
    let is_runtime = |name: &str| {
        name == SYSTEM_NAME
            || name.starts_with("libonnxruntime.so.")
            || (name.starts_with("libonnxruntime.") && name.ends_with(".dylib"))
    };
    let entries = directory.read_dir().ok()?.flatten();
    entries
        .filter(|entry| entry.file_name().to_str().is_some_and(is_runtime))
        .map(|entry| entry.path())
        .max()
}

/// Returns the directory of the package `name`, from the first interpreter that finds it. A command
/// may start and not be an interpreter, such as Windows' `python3` stub.
fn find_python_package(name: &str) -> Option<PathBuf> {
    for python in settings::list_python_commands() {
        let mut command = Command::new(python);
        command.args(["-c", FIND_PACKAGE, name]).stdin(Stdio::null());
        if let Ok(output) = command.output()
            && output.status.success()
        {
            return String::from_utf8(output.stdout).ok().map(PathBuf::from);
        }
    }
    None
}
