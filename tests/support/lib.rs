//! Helpers shared by the workspace's tests and benchmarks.

pub mod allocations;
pub mod models;

use std::{
    env,
    ffi::OsStr,
    path::{Path, PathBuf},
    process::Command,
};

use dlferry::{ErrorKind, Result, Runtime};

/// Returns the workspace's root directory.
pub fn get_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// Loads ONNX Runtime, downloading it if none is installed.
pub fn load_runtime() -> &'static Runtime {
    Runtime::get_or_fetch(|message| eprintln!("{message}")).expect("the tests need ONNX Runtime")
}

/// Compiles `stub_runtime.c` into `directory`, and returns the library's path.
pub fn compile_stub_runtime(directory: &Path) -> PathBuf {
    let (library, source) =
        (directory.join("libstub.so"), get_root().join("tests/support/stub_runtime.c"));
    let mut compiler = Command::new(env::var_os("DLFERRY_TEST_CC").unwrap_or("cc".into()));
    let status = compiler.args(["-shared", "-fPIC", "-o"]).args([&library, &source]).status();
    assert!(status.expect("a C compiler must be on PATH").success());
    library
}

/// Builds a command that starts this test executable again, under the same emulator if any.
pub fn make_current_test_command() -> Command {
    let runner = env::var("DLFERRY_TEST_RUNNER").unwrap_or_default();
    let executable = env::current_exe().expect("the test executable must have a path");
    let mut words = runner.split_whitespace().map(OsStr::new).chain([executable.as_os_str()]);
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words);
    command
}

/// Returns the path of the Python interpreter that `cargo xtask test` sets up for the oracles.
pub fn get_python_path() -> PathBuf {
    let get_default_path = || {
        get_root().join("target/venv").join(if cfg!(windows) {
            "Scripts/python.exe"
        } else {
            "bin/python"
        })
    };
    env::var_os("DLFERRY_PYTHON").map_or_else(get_default_path, PathBuf::from)
}

/// Calls `function` in `tests/oracles/{script}.py` and returns its standard output. Panics if the
/// call fails.
#[track_caller]
pub fn run_oracle(script: &str, function: &str, arguments: &[&dyn AsRef<OsStr>]) -> String {
    let output = Command::new(get_python_path())
        .args(["-c", &format!("import sys, {script}; {script}.{function}(*sys.argv[1:])")])
        .args(arguments)
        .env("PYTHONPATH", get_root().join("tests/oracles"))
        .env("ORT_DISABLE_TELEMETRY", "1")
        .output()
        .expect("the oracle Python environment is missing; run `cargo xtask test`");
    assert!(
        output.status.success(),
        "{script}.{function}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).expect("oracle output must be UTF-8").trim().to_owned()
}

/// Asserts that `result` is an error of `kind` whose message contains all of `fragments`.
#[track_caller]
pub fn assert_fails<T>(result: Result<T>, kind: ErrorKind, fragments: &[&str]) {
    let error = result.err().expect("expected an error, got `Ok`");
    assert_eq!(error.kind(), kind, "{error}");
    assert!(
        fragments.iter().all(|fragment| error.to_string().contains(fragment)),
        "expected the message to contain all of {fragments:?}, got: {error}"
    );
}

/// Returns the resident set size of this process in bytes. Requires Linux.
pub fn get_resident_bytes() -> usize {
    let status =
        std::fs::read_to_string("/proc/self/status").expect("reading /proc/self requires Linux");
    let kibibytes = status
        .lines()
        .find_map(|line| line.strip_prefix("VmRSS:")?.trim().strip_suffix(" kB")?.parse().ok());
    kibibytes.map(|kibibytes: usize| kibibytes << 10).expect("/proc/self/status must contain VmRSS")
}

/// Returns the number of minor page faults of this process. Requires Linux.
pub fn count_page_faults() -> usize {
    let stat =
        std::fs::read_to_string("/proc/self/stat").expect("reading /proc/self requires Linux");
    let fields = stat.rsplit(") ").next().unwrap_or_default();
    let minor_faults = fields.split(' ').nth(7).and_then(|field| field.parse().ok());
    minor_faults.expect("field 10 of /proc/self/stat must be the minor fault count")
}
