//! Runs `tests/devices` on mock and software drivers, and on an NVIDIA GPU if one is present.

use std::{env, process::Command};

use anyhow::Result;

use crate::{
    python::Python,
    shell::{
        Run, create_conda_environment, ensure_directory, get_target_path, make_cargo, make_command,
        runs_successfully,
    },
};

const CUDA_TESTS: [&str; 4] =
    ["test_cuda.py", "test_cuda_transfers.py", "test_cuda_from_c.py", "test_cuda_from_rust.py"];
const WEBGPU_PLUGIN: &str = "onnxruntime-ep-webgpu==0.4.0";

pub fn run_tests() -> Result<()> {
    let python = Python::set_up()?;
    python.install_package("dev")?;
    make_cargo("build --locked -p dlferry-capi").run()?;
    python.configure_command(&mut make_cargo("build --locked -p cuda-test-extension")).run()?;
    test_cuda_on_mock(&python)?;
    test_webgpu_on_lavapipe(&python)?;
    if !runs_successfully("nvidia-smi", "--id=0") {
        eprintln!("No NVIDIA GPU was found; skipping the hardware tests.");
        return Ok(());
    }
    let python = Python::set_up_for_gpu()?;
    python.install_package("dev")?;
    for file in CUDA_TESTS.into_iter().chain(["test_libraries.py"]) {
        make_pytest_command(&python, file).run()?;
    }
    Ok(())
}

/// Builds the pytest command for `file`. Each file needs its own process, because ONNX Runtime
/// cannot be unloaded.
fn make_pytest_command(python: &Python, file: &str) -> Command {
    let mut tests = python.make_module_command(&format!("pytest -q tests/devices/{file}"));
    tests.env("DLFERRY_C_LIBRARY", get_target_path("debug/libdlferry_capi.so"));
    tests.env("DLFERRY_TEST_EXTENSION", get_target_path("debug/libcuda_test_extension.so"));
    tests
}

fn test_cuda_on_mock(python: &Python) -> Result<()> {
    let version = python.get_runtime_version()?;
    let packages = python.unpack_packages(
        &format!("onnxruntime-gpu=={version}"),
        &format!("onnxruntime-gpu-{version}"),
    )?;
    make_command(&python.program, "tests/devices/mock_cuda/build.py").arg(&packages).run()?;
    for file in CUDA_TESTS.into_iter().chain(["test_cuda_mock.py"]) {
        let mut tests = make_pytest_command(python, file);
        tests.env("PYTHONPATH", &packages).env("LD_LIBRARY_PATH", packages.join("driver")).run()?;
    }
    Ok(())
}

/// Tests WebGPU on lavapipe, Mesa's CPU Vulkan driver. Debian 12's version is too old for the
/// plugin.
fn test_webgpu_on_lavapipe(python: &Python) -> Result<()> {
    let plugin = python.unpack_packages(WEBGPU_PLUGIN, &WEBGPU_PLUGIN.replace("==", "-"))?;
    let vulkan = ensure_directory("vulkan", |directory| {
        create_conda_environment("mesa-lavapipe libvulkan-loader", directory)
    })?;
    let driver = vulkan.join(format!("share/vulkan/icd.d/lvp_icd.{}.json", env::consts::ARCH));
    let mut tests = make_pytest_command(python, "test_webgpu.py");
    tests.env("PYTHONPATH", plugin).env("LD_PRELOAD", vulkan.join("lib/libvulkan.so.1"));
    tests.env("VK_DRIVER_FILES", driver).env("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1").run()
}
