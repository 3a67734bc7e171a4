//! Build and test tasks. Run `cargo xtask` for the list.

mod bench;
mod checks;
mod devices;
mod free_threaded;
mod fuzz;
mod installs;
mod languages;
mod matrix;
mod platforms;
mod python;
mod runtimes;
mod sanitize;
mod shell;
mod toolchains;

use anyhow::{Context, Result, bail};

use crate::shell::{Run, make_cargo};

const USAGE: &str = "\
usage: cargo xtask TASK

CI runs these:
  test           set up Python and ONNX Runtime under target/, then run every test
  lint           rustfmt, clippy, rustdoc, ruff and mypy, and that generated code is current
  sanitize       the bridge, codec, adapter and C tests under AddressSanitizer and LeakSanitizer
  big-endian     the bridge and codec tests on s390x, under qemu
  installs       test each installation method by running the example model

The other platforms and versions:
  matrix         all of the following, which also run separately
  arm            the bridge, codec and adapter tests on aarch64, under qemu
  windows        the bridge and codec tests for Windows, under Wine
  compile        compile with the oldest Rust, for macOS and Windows, and each feature alone
  runtimes       the adapter's tests on older ONNX Runtimes
  devices        the CUDA and WebGPU providers without a GPU, and on one if there is one
  languages      the examples in C++ and Go, and the PyO3 extension
  newest-python  the Python tests on Python 3.14, with the newest NumPy
  free-threaded  races between threads, in Python 3.14 without the GIL

Tools:
  bench          benchmark dlferry against peer libraries; --help lists the groups
  bench-gpu      [checkpoint|copies|runs]...: the same on an NVIDIA GPU
  fuzz           SECONDS [TARGET]...: seed and run the fuzz targets
  codegen        regenerate the committed code from proto/, and the C header
  lock           [--upgrade]: regenerate tests/requirements.txt from tests/requirements.in";

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["test"] => checks::run_tests(),
        ["lint"] => checks::run_linters(),
        ["sanitize"] => sanitize::run_tests(),
        ["big-endian"] => platforms::test_big_endian(),
        ["installs"] => installs::run_tests(),
        ["matrix"] => matrix::run_tasks(),
        ["bench", ref rest @ ..] => bench::run_benchmarks(rest),
        ["bench-gpu", ref groups @ ..] => bench::run_on_gpu(groups),
        ["fuzz", seconds, ref targets @ ..] => fuzz::run_targets(seconds.parse()?, targets),
        ["codegen"] => make_cargo("run --quiet --locked --package codegen").run(),
        ["lock", ref uv_arguments @ ..] => python::regenerate_lock_file(uv_arguments),
        [name] => matrix::find_task(name).context(USAGE)?(),
        _ => bail!("{USAGE}"),
    }
}
