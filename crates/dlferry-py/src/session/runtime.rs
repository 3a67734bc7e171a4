//! Loads ONNX Runtime from Python, and runs the `dlferry` command.

use std::{
    ffi::OsString,
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering},
};

use dlferry::Runtime;
use dlferry_ort::internal::{PythonPackagePaths, is_telemetry_enabled, set_python_package_paths};
use pyo3::prelude::*;

/// Disables telemetry, unless the user has enabled it. The variable is set through `os.environ`,
/// which would miss a change from Rust. Rust also cannot set it safely once NumPy starts threads.
pub(crate) fn disable_telemetry(py: Python<'_>) -> PyResult<()> {
    if is_telemetry_enabled() {
        return Ok(());
    }
    py.import("os")?.getattr("environ")?.set_item("ORT_DISABLE_TELEMETRY", "1")
}

/// Disables telemetry, and registers the package directories in which to search for ONNX Runtime.
fn configure_runtime(py: Python<'_>) -> PyResult<()> {
    static IS_CONFIGURED: AtomicBool = AtomicBool::new(false);
    if IS_CONFIGURED.load(Ordering::Acquire) {
        return Ok(());
    }
    disable_telemetry(py)?;
    let (onnxruntime, dlferry, nvidia) =
        py.import("dlferry._runtime")?.call_method0("find_library_directories")?.extract()?;
    set_python_package_paths(PythonPackagePaths { onnxruntime, dlferry, nvidia });
    IS_CONFIGURED.store(true, Ordering::Release);
    Ok(())
}

/// Returns ONNX Runtime, loading it on the first call.
pub(crate) fn load_runtime(py: Python<'_>) -> PyResult<&'static Runtime> {
    configure_runtime(py)?;
    Ok(py.detach(Runtime::get)?)
}

/// Load a plugin library with execution providers, such as WebGPU's or OpenVINO's.
///
/// A session can then use any of `available_providers()`, with the option `device_id` to select one
/// of several devices. The plugin's code runs in this process.
///
/// Args:
///     name: A registration name, which some plugins use as their provider's name. Registering the
///         same file under the same name again does nothing.
///     library: The path of the plugin library.
///
/// Raises:
///     OSError: `library` does not exist.
///     RuntimeError: ONNX Runtime or the plugin cannot be loaded.
///     ValueError: `name` is already registered for another file.
#[pyfunction]
pub(crate) fn register_provider(py: Python<'_>, name: &str, library: PathBuf) -> PyResult<()> {
    let runtime = load_runtime(py)?;
    Ok(py.detach(|| runtime.register_provider(name, library))?)
}

/// List the execution providers that a session can use.
///
/// Returns:
///     The providers that ONNX Runtime was built with, followed by those of registered plugins that
///     have found a device.
///
/// Raises:
///     RuntimeError: ONNX Runtime cannot be loaded.
#[pyfunction]
pub(crate) fn available_providers(py: Python<'_>) -> PyResult<Vec<String>> {
    let runtime = load_runtime(py)?;
    Ok(py.detach(|| runtime.providers())?)
}

/// Returns the version and the build information of ONNX Runtime.
#[pyfunction(name = "_describe_runtime")]
pub(crate) fn describe_runtime(py: Python<'_>) -> PyResult<(&'static str, String)> {
    Ok((load_runtime(py)?.version(), dlferry_ort::internal::get_build_info()))
}

/// Runs the `dlferry` command, and returns its exit code.
#[pyfunction(name = "_run_command")]
pub(crate) fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> PyResult<u8> {
    configure_runtime(py)?;
    Ok(py.detach(|| dlferry_cli::main(arguments)))
}
