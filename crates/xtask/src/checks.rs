//! The tests and the linters.

use std::{
    fs,
    io::{self, Write},
    process::Command,
};

use anyhow::{Result, ensure};

use crate::{
    python::Python,
    shell::{Run, get_root, get_target_path, make_cargo, run_concurrently},
};

/// Selects the tested crates and the Python extension. Cargo unifies their features, so every
/// command with this selection shares one build.
const SELECTION: &str = "--locked --all-features --workspace --exclude xtask --exclude codegen \
                         --exclude pyo3-example --exclude cuda-test-extension";
/// Each worker imports PyTorch and JAX, so above four the import time outweighs the speedup.
const PYTEST: &str = "pytest -q --numprocesses logical --maxprocesses 4 --dist worksteal";

/// Builds a `cargo test` command with the space-separated `arguments`, sharing the build of
/// [`run_tests`].
pub fn make_test_command(arguments: &str) -> Command {
    let mut command = make_cargo(&format!("test {SELECTION} {arguments}"));
    Python::for_tests().configure_command(&mut command);
    command
}

pub fn run_tests() -> Result<()> {
    if cfg!(windows) {
        // Elsewhere, PyO3 compiles for the stable ABI without an interpreter.
        Python::set_up()?;
    }
    let (build_result, python) =
        run_concurrently(|| make_test_command("--no-run").run(), Python::set_up);
    let python = build_result.and(python)?;
    build_extension(&python)?;
    python.install_debug_build()?;

    // Neither runner keeps every core busy, so they overlap. pytest's output is printed last.
    let (rust_result, pytest_output) = run_concurrently(
        || make_test_command("--no-fail-fast").run(),
        || python.make_module_command(PYTEST).output(),
    );
    let pytest_output = pytest_output?;
    eprintln!("$ python -m {PYTEST}");
    io::stdout().write_all(&pytest_output.stdout)?;
    io::stderr().write_all(&pytest_output.stderr)?;
    rust_result?;
    ensure!(pytest_output.status.success(), "pytest failed: {}", pytest_output.status);
    Ok(())
}

/// Builds the Python extension. Without `--tests`, Cargo would omit the features of
/// dev-dependencies and rebuild.
fn build_extension(python: &Python) -> Result<()> {
    python.configure_command(&mut make_cargo(&format!("build {SELECTION} --lib --tests"))).run()
}

/// Runs pytest on the newest Python. The extension uses the stable ABI, so it needs no rebuild.
pub fn test_newest_python() -> Result<()> {
    build_extension(&Python::set_up()?)?;
    let newest = Python::set_up_newest()?;
    newest.install_debug_build()?;
    newest.make_module_command(PYTEST).args(["-m", "not large"]).run()
}

pub fn run_linters() -> Result<()> {
    let python = Python::set_up()?;
    make_cargo("fmt --all --check").run()?;
    make_cargo("run --quiet --locked --package codegen -- --check").run()?;
    python
        .configure_command(&mut make_cargo(
            "clippy --locked --workspace --all-targets --all-features -- -D warnings",
        ))
        .run()?;
    python
        .configure_command(&mut make_cargo("doc --locked --no-deps --lib --all-features"))
        .env("RUSTDOCFLAGS", "-D warnings")
        .run()?;
    lint_fuzz_targets()?;
    python.make_module_command("ruff check").run()?;
    python.make_module_command("ruff format --check").run()?;
    python.make_module_command("mypy").run()
}

/// Lints the fuzz targets, a separate workspace that no other CI task compiles.
fn lint_fuzz_targets() -> Result<()> {
    // This pins the dependencies that the two workspaces share.
    fs::copy(get_root().join("Cargo.lock"), get_root().join("tests/fuzz/Cargo.lock"))?;
    let manifest = "--manifest-path tests/fuzz/Cargo.toml";
    make_cargo(&format!("fmt --check {manifest}")).run()?;
    let mut clippy = make_cargo(&format!("clippy {manifest} -- -D warnings"));
    // Nothing is linked, so libFuzzer need not be built.
    clippy.env("CUSTOM_LIBFUZZER_PATH", "unused/libfuzzer.a");
    clippy.env("CARGO_TARGET_DIR", get_target_path("")).run()
}
