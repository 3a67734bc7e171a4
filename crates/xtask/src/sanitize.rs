//! Runs the tests of the crates that have `unsafe` under AddressSanitizer and LeakSanitizer.

use anyhow::Result;

use crate::{
    python::Python,
    shell::{Run, get_target_path, make_cargo, make_command},
};

pub fn run_tests() -> Result<()> {
    // With an explicit target, build scripts and macros are built without the sanitizer.
    let host = make_command("rustc", "--print host-tuple").read_stdout()?;
    let crates = "-p dlferry-bridge -p dlferry-codec -p dlferry-capi -p dlferry-support";
    let tests = "--lib --test bridge --test codec --test formats --test crate_interop \
                 --test runtime --test operators --test program --test stress";
    // With `pyo3`, the static C library would reference Python symbols from code that the sanitizer
    // retains.
    let features = "--features dlferry-bridge/complex,dlferry-bridge/half,dlferry-bridge/ndarray,\
                    dlferry-codec/onnx-protobuf";
    let mut tests =
        make_cargo(&format!("test --locked {features} --target {host} {crates} {tests}"));
    tests.env("CARGO_TARGET_DIR", get_target_path("sanitize"));
    tests.env("RUSTC_BOOTSTRAP", "1").env("RUSTFLAGS", "-Zsanitizer=address");
    // Some tests request more memory than is available, and expect an error.
    tests.env("ASAN_OPTIONS", "detect_leaks=1:allocator_may_return_null=1");
    Python::set_up()?.configure_command(&mut tests).run()
}
