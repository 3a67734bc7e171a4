//! Runs the adapter's tests on older ONNX Runtimes than the pinned one.

use anyhow::Result;

use crate::{checks::make_test_command, python::Python, shell::Run};

/// The oldest supported version, and the last version before three dtype codes changed.
const VERSIONS: [&str; 2] = ["1.25.0", "1.30.0"];

pub fn run_tests() -> Result<()> {
    let python = Python::set_up()?;
    for version in VERSIONS {
        let directory = python.unpack_packages(
            &format!("onnxruntime=={version}"),
            &format!("onnxruntime-{version}"),
        )?;
        make_test_command("--test runtime --test operators --test host_environment")
            .env("ORT_DYLIB_PATH", directory.join("onnxruntime"))
            .env("DLFERRY_EXPECTED_RUNTIME", version)
            .run()?;
    }
    Ok(())
}
