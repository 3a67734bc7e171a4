//! Shares one ONNX Runtime library with a C program that also calls it.
//!
//! An `OrtValue` or `OrtSession` is valid only in the copy of the library that created it.

use dlferry_bridge::{Result, bail};

use super::{Origin, RUNTIME, Runtime, library, load_runtime_once, settings};

/// Makes [`Runtime::get`] return the library that the C program has already loaded, if any, so that
/// both can share values and sessions. `ORT_DYLIB_PATH` takes precedence.
pub fn prefer_loaded_runtime() {
    if RUNTIME.get().is_none()
        && settings::get_dylib_path().is_none()
        && let Some(path) = library::find_program_runtime()
        && let Err(error) = load_runtime_once(|| Runtime::open_library(&path, Origin::Program))
    {
        log::warn!("the program's own ONNX Runtime was skipped: {error}");
    }
}

/// Fails if the program calls a library other than `runtime`, since the two cannot share objects.
pub fn check_program_runtime(runtime: &Runtime) -> Result<()> {
    let is_selected = matches!(runtime.origin, Origin::Explicit | Origin::Program);
    let program_path = match library::find_linked_runtime() {
        Some(linked) => Some(linked).filter(|linked| *linked != runtime.path),
        // A program that has selected its library may have loaded a second one for another
        // dependency. On Windows, `library::find_containing_file` cannot distinguish two libraries.
        None if is_selected || cfg!(windows) => None,
        None => library::list_loaded_runtimes().into_iter().find(|opened| *opened != runtime.path),
    };
    let Some(program_path) = program_path else { return Ok(()) };
    bail!(
        Runtime,
        "this program calls the ONNX Runtime at {}, but dlferry uses the one at {}, from {}. \
         The program's library must be version 1.{} or later, and must be passed to \
         dlferry_runtime_load() first",
        program_path.display(),
        runtime.path.display(),
        runtime.origin,
        ort::MINOR_VERSION
    )
}
