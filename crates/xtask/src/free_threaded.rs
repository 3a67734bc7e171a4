//! Builds the package for free-threaded Python, and runs the race condition tests.

use anyhow::Result;

use crate::{python::Python, shell::Run};

pub fn run_tests() -> Result<()> {
    let python = Python::set_up_free_threaded()?;
    python.install_package("dev")?;
    python.make_module_command("pytest -q tests/free_threaded").run()
}
