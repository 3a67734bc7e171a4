//! Compiles C and C++ programs against the upstream dlpack.h, and runs them under LeakSanitizer.

use std::{
    ffi::OsString,
    fs,
    mem::offset_of,
    path::{Path, PathBuf},
    process::{Command, Output},
};

use dlferry::{Model, SaveOptions};
use dlferry_support::{get_root, load_runtime, models, run_oracle};
use dlpark::ffi::*;
use tempfile::TempDir;

/// Generates static assertions that the C and Rust DLPack structs have the same layout.
fn generate_layout_assertions() -> String {
    macro_rules! assertions {
        ($($name:ident { $($field:ident)* })*) => {[$(
            format!("sizeof({}) == {}", stringify!($name), size_of::<$name>()),
            $(format!("offsetof({}, {}) == {}", stringify!($name), stringify!($field), offset_of!($name, $field)),)*
        )*]};
    }
    let assertions = assertions! {
        DLPackVersion { major minor }
        DLDevice { device_type device_id }
        DLDataType { code bits lanes }
        DLTensor { data device ndim dtype shape strides byte_offset }
        DLManagedTensor { dl_tensor manager_ctx deleter }
        DLManagedTensorVersioned { version manager_ctx deleter flags dl_tensor }
    };
    assertions.map(|condition| format!("static_assert({condition}, \"{condition}\");\n")).concat()
}

/// Returns the directory of the test executable, which also contains the built libraries.
fn get_library_directory() -> PathBuf {
    std::env::current_exe().unwrap().parent().unwrap().into()
}

fn get_shared_link_flags() -> Vec<OsString> {
    let directory = get_library_directory().display().to_string();
    // DT_RPATH, unlike DT_RUNPATH, overrides Cargo's LD_LIBRARY_PATH, which may contain a stale
    // build.
    let rpath_flag = format!("-Wl,--disable-new-dtags,-rpath,{directory}");
    [format!("-L{directory}"), rpath_flag, "-ldlferry_capi".into()].map(Into::into).into()
}

/// Copies docs/example to a temporary directory, and compiles `source` there as `program`.
fn compile_program(compiler: &str, source: &str, link_flags: &[OsString]) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    for name in ["model.onnx", "input_0.pb"] {
        fs::copy(get_root().join("docs/example").join(name), directory.path().join(name)).unwrap();
    }
    Model::new(models::make_counter_model())
        .save(directory.path().join("counter.onnx"), SaveOptions::new())
        .unwrap();
    run_oracle("c_api", "write_models", &[&directory.path()]);
    fs::write(directory.path().join("layout.h"), generate_layout_assertions()).unwrap();
    fs::write(directory.path().join("program.c"), source).unwrap();
    let mut compiler_arguments = compiler.split(' ');
    let output = Command::new(compiler_arguments.next().unwrap())
        .args(compiler_arguments)
        .args(
            "-Wall -Wextra -Wpedantic -Werror -pthread -fsanitize=address program.c -o program"
                .split(' '),
        )
        .args(["-I", &run_oracle("c_api", "print_dlpack_include_directory", &[]), "-I"])
        .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("include"))
        .args(link_flags)
        .current_dir(&directory)
        .output()
        .expect("these tests require a C compiler and a C++ compiler");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    directory
}

fn run_program(directory: &TempDir, arguments: &[&str]) -> Output {
    let mut program = Command::new(directory.path().join("program"));
    program.args(arguments).current_dir(directory).env("ORT_DYLIB_PATH", load_runtime().path());
    program
        .env("ASAN_OPTIONS", "detect_leaks=1")
        .env("ORT_DISABLE_TELEMETRY", "1")
        .output()
        .unwrap()
}

#[track_caller]
fn run_and_get_stdout(directory: &TempDir) -> String {
    let output = run_program(directory, &[]);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

#[test]
fn c_program_with_shared_library_matches_onnxruntime_without_leaks() {
    let directory =
        compile_program("cc -std=c11", include_str!("program.c"), &get_shared_link_flags());
    assert_eq!(run_and_get_stdout(&directory), env!("CARGO_PKG_VERSION"));
    run_oracle("c_api", "check_outputs", &[&directory.path()]);
    // Verify that leak detection is active: with an argument, the program leaks a tensor.
    let leak_output = run_program(&directory, &["input_0.pb"]);
    assert!(String::from_utf8_lossy(&leak_output.stderr).contains("detected memory leaks"));
}

fn get_static_link_flags() -> Vec<OsString> {
    vec![
        get_library_directory().join("libdlferry_capi.a").into(),
        // Tests enable every feature, and code that the C API never calls references Python
        // symbols.
        "-Wl,--gc-sections".into(),
        "-ldl".into(),
        "-lpthread".into(),
        "-lm".into(),
    ]
}

#[test]
fn runtime_load_disables_telemetry_in_multithreaded_program() {
    for link_flags in [get_shared_link_flags(), get_static_link_flags()] {
        let directory =
            compile_program("cc -std=gnu11", include_str!("threaded_load.c"), &link_flags);
        let mut program = Command::new(directory.path().join("program"));
        program.env("ORT_DYLIB_PATH", dlferry_support::compile_stub_runtime(directory.path()));
        let output =
            program.env_remove("ORT_DISABLE_TELEMETRY").env("STUB_VERSION", "1.30.0").output();
        let log = String::from_utf8(output.unwrap().stderr).unwrap();
        assert_eq!(log, "load=1 disable=1 create=1 disable=1 ");
    }
}

#[test]
fn cpp_program_with_static_library_matches_onnxruntime() {
    let directory =
        compile_program("c++ -std=c++17", include_str!("program.c"), &get_static_link_flags());
    assert_eq!(run_and_get_stdout(&directory), env!("CARGO_PKG_VERSION"));
    run_oracle("c_api", "check_outputs", &[&directory.path()]);
}

#[test]
fn manual_example_prints_expected_output() {
    let manual = fs::read_to_string(get_root().join("docs/c.md")).unwrap();
    let (example, _) =
        manual.split_once("```c\n").and_then(|(_, rest)| rest.split_once("```")).unwrap();
    assert_eq!(
        run_and_get_stdout(&compile_program("cc -std=c11", example, &get_shared_link_flags())),
        "14.5 0"
    );
}

#[test]
fn process_exit_cancels_loads_and_runs_on_other_threads() {
    // A cancelled load throws a C++ exception, and AddressSanitizer resolves libstdc++ only at
    // startup.
    let link_flags =
        [get_shared_link_flags(), vec!["-Wl,--no-as-needed".into(), "-lstdc++".into()]].concat();
    let directory = compile_program("cc -std=gnu11", include_str!("exit.c"), &link_flags);
    for _ in 0..5 {
        assert_eq!(run_and_get_stdout(&directory), "stopped: 3");
    }
}

/// Compiles `two_runtimes.c`. Returns its directory and the path of a second copy of ONNX Runtime.
fn build_with_runtime_copy() -> (TempDir, String) {
    let directory =
        compile_program("cc -std=gnu11", include_str!("two_runtimes.c"), &get_shared_link_flags());
    let library_path = directory.path().join("libonnxruntime.so");
    fs::copy(load_runtime().path(), &library_path).unwrap();
    (directory, library_path.to_str().unwrap().into())
}

#[test]
fn to_ort_value_rejects_different_runtime_library() {
    let (directory, library_path) = build_with_runtime_copy();
    let message = String::from_utf8(run_program(&directory, &[&library_path]).stdout).unwrap();
    assert!(
        message.contains(&format!("calls the ONNX Runtime at {library_path}, but")),
        "{message}"
    );
}

#[test]
fn to_ort_value_uses_runtime_library_opened_by_program() {
    let (directory, library_path) = build_with_runtime_copy();
    let mut program = Command::new(directory.path().join("program"));
    let stdout = program.arg(&library_path).env_remove("ORT_DYLIB_PATH").output().unwrap().stdout;
    assert_eq!(String::from_utf8(stdout).unwrap(), format!("shared with {library_path}\n"));
}
