//! Builds and runs the examples that use dlferry from C++, from Go and from a PyO3 extension.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};

use crate::{
    python::Python,
    shell::{
        Run, create_conda_environment, ensure_directory, get_root, get_target_path, make_cargo,
        make_command,
    },
};

/// Only this package's headers are used. A program compiled against them runs on any later version.
const HEADERS: &str = "onnxruntime-cpp=1.24.2=*cpu";

pub fn run_tests() -> Result<()> {
    let python = Python::set_up()?;
    make_cargo("build --locked -p dlferry-capi").run()?;
    let scratch = tempfile::tempdir()?;
    let includes = [
        get_root().join("crates/dlferry-capi/include"),
        python.find_package_directory("tvm_ffi")?.join("include"),
    ];
    let includes = includes.map(|directory| format!("-I{}", directory.display()));
    let libraries = get_target_path("debug").display().to_string();
    let link_flags =
        [format!("-L{libraries}"), format!("-Wl,-rpath,{libraries}"), "-ldlferry_capi".into()];
    test_cpp_example(&python, scratch.path(), &includes, &link_flags)?;
    test_go_example(&python, scratch.path(), &includes, &link_flags)?;
    test_pyo3_example(&python, scratch.path())
}

fn test_cpp_example(
    python: &Python,
    scratch: &Path,
    includes: &[String],
    link_flags: &[String],
) -> Result<()> {
    let headers = ensure_directory(&HEADERS.replace(['=', '*'], "-"), |directory| {
        create_conda_environment(&format!("--no-deps {HEADERS}"), directory)
    })?;
    // The wheel has no file with the library's SONAME, which the dynamic loader requires.
    let library = format!("capi/libonnxruntime.so.{}", python.get_runtime_version()?);
    let runtime = scratch.join("libonnxruntime.so.1");
    fs::copy(python.find_package_directory("onnxruntime")?.join(library), &runtime)?;
    let program = scratch.join("round_trip");
    let flags = "-std=c++17 -Wall -Wextra -Werror -fsanitize=address examples/cpp/round_trip.cpp";
    let mut compiler = make_command("c++", flags);
    compiler.args(includes).arg("-isystem").arg(headers.join("include/onnxruntime/core/session"));
    compiler
        .args(link_flags)
        .arg(&runtime)
        .arg("-Wl,-rpath,$ORIGIN")
        .arg("-o")
        .arg(&program)
        .run()?;

    let run_oracle = |function: &str| {
        let code = format!("import sys, c_api; c_api.{function}(sys.argv[1])");
        make_command(&python.program, "-c")
            .arg(code)
            .arg(scratch)
            .env("PYTHONPATH", "tests/oracles")
            .run()
    };
    run_oracle("write_round_trip")?;
    let make_round_trip_command = |input: &str| {
        let mut run = make_command(&program, &format!("node.onnx {input} own.pb borrowed.pb"));
        run.current_dir(scratch).env_remove("ORT_DYLIB_PATH").env("ASAN_OPTIONS", "detect_leaks=1");
        python.configure_command(&mut run);
        run
    };
    for (input, expected) in
        [("aligned.pb", "the input is shared"), ("misaligned.pb", "the input was copied once")]
    {
        let printed = make_round_trip_command(input).read_stdout()?;
        ensure!(printed == expected, "for {input}, the C++ program printed {printed:?}");
        run_oracle("check_round_trip")?;
    }

    let other_runtime = python.find_package_directory("onnxruntime")?;
    let output =
        make_round_trip_command("aligned.pb").env("ORT_DYLIB_PATH", other_runtime).output()?;
    let message = String::from_utf8_lossy(&output.stderr);
    ensure!(
        message.contains("but dlferry uses the one at"),
        "expected an error about two ONNX Runtime libraries, got {message}"
    );
    Ok(())
}

fn test_go_example(
    python: &Python,
    scratch: &Path,
    includes: &[String],
    link_flags: &[String],
) -> Result<()> {
    let go: PathBuf = match make_command("go", "version").read_stdout() {
        Ok(_) => "go".into(),
        Err(_) => {
            ensure_directory("go", |directory| create_conda_environment("go-nocgo", directory))?
                .join("bin/go")
        }
    };
    let mut build = make_command(go, "build -buildvcs=false -o");
    build.arg(scratch.join("go_example")).current_dir(get_root().join("examples/go"));
    build
        .env("CGO_ENABLED", "1")
        .env("CC", "cc")
        .env("GOCACHE", get_target_path("go-cache"))
        .env("GOTOOLCHAIN", "local");
    build.env("CGO_CFLAGS", includes.join(" ")).env("CGO_LDFLAGS", link_flags.join(" ")).run()?;
    let mut run = make_command(scratch.join("go_example"), "docs/example/model.onnx");
    let printed = python.configure_command(&mut run).read_stdout()?;
    ensure!(printed == "x: float32[batch, 3]\n[14.5 0]", "the Go program printed {printed:?}");
    Ok(())
}

fn test_pyo3_example(python: &Python, scratch: &Path) -> Result<()> {
    python.configure_command(&mut make_cargo("build --locked -p pyo3-example")).run()?;
    fs::copy(get_target_path("debug/libpyo3_example.so"), scratch.join("pyo3_example.so"))?;
    python.make_module_command("pytest -q examples/pyo3").env("PYTHONPATH", scratch).run()
}
