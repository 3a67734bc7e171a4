//! Builds in release mode, installs the peer libraries, and runs `benches/peers`.

use anyhow::Result;

use crate::{
    python::Python,
    shell::{Run, get_target_path, make_cargo, make_command},
};

/// Runs the benchmarks that need an NVIDIA GPU, in the GPU Python environment.
pub fn run_on_gpu(groups: &[&str]) -> Result<()> {
    let python = Python::set_up_for_gpu()?;
    python.install_package("release")?;
    make_command(&python.program, "benches/peers/device_rows.py").args(groups).run()
}

pub fn run_benchmarks(arguments: &[&str]) -> Result<()> {
    let python = Python::set_up_for_benchmarks()?;
    python.install_package("release")?;
    make_cargo("build --locked --release -p dlferry-cli").run()?;
    let mut peers = make_command(&python.program, "benches/peers");
    // The tests' environment has PyTorch, which exports some of the models.
    peers.env("DLFERRY_PYTHON", Python::set_up()?.program);
    peers.args(arguments).env("DLFERRY_BENCH_COMMAND", get_target_path("release/dlferry")).run()
}
