use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use crate::{ProcessOutput, make_command};

/// Builds a `dlferry runtime --json` command that uses `python` and `cache`, without
/// ORT_DYLIB_PATH.
fn make_runtime_command(python: &Path, cache: &Path) -> Command {
    let mut command = make_command(&[&"runtime", &"--json"]);
    command
        .env_remove("ORT_DYLIB_PATH")
        .env_remove("DLFERRY_OFFLINE")
        .env("DLFERRY_PYTHON", python)
        .env("DLFERRY_CACHE", cache);
    command
}

#[cfg(unix)]
#[test]
fn runtime_disables_telemetry_if_variable_is_empty() {
    let directory = tempfile::tempdir().unwrap();
    let mut command = make_command(&[&"runtime"]);
    command.env("ORT_DYLIB_PATH", dlferry_support::compile_stub_runtime(directory.path()));
    let output = command.envs([("ORT_DISABLE_TELEMETRY", ""), ("STUB_VERSION", "1.30.0")]).output();
    assert_eq!(output.unwrap().stderr, b"load=1 disable=1 create=1 disable=1 ");
}

#[test]
fn runtime_prefers_ort_dylib_path() {
    let report =
        ProcessOutput::from_command(&mut make_command(&[&"runtime", &"--json"])).parse_json();
    assert_eq!((&report["origin"], &report["telemetry_off"]), (&"variable".into(), &true.into()));
    assert_eq!(report["version"], dlferry_support::load_runtime().version());
}

#[test]
fn runtime_rejects_invalid_ort_dylib_path() {
    ProcessOutput::from_command(make_command(&[&"runtime"]).env("ORT_DYLIB_PATH", "nowhere.so"))
        .assert_exit(1, &["ORT_DYLIB_PATH", "nowhere.so"]);
    #[cfg(target_os = "linux")]
    ProcessOutput::from_command(make_command(&[&"runtime"]).env("ORT_DYLIB_PATH", "libm.so.6"))
        .assert_exit(1, &["not an ONNX Runtime library"]);
}

#[test]
fn runtime_uses_installed_python_package_without_download() {
    let cache = tempfile::tempdir().unwrap();
    assert_eq!(
        ProcessOutput::from_command(&mut make_runtime_command(
            &dlferry_support::get_python_path(),
            cache.path()
        ))
        .parse_json()["origin"],
        "python"
    );
    assert_eq!(cache.path().read_dir().unwrap().count(), 0);
}

/// Creates a virtual environment without onnxruntime in `directory`, and returns its interpreter.
fn create_empty_venv(directory: &Path) -> PathBuf {
    let venv = directory.join("venv");
    let status =
        Command::new(dlferry_support::get_python_path()).args(["-m", "venv"]).arg(&venv).status();
    assert!(status.unwrap().success());
    venv.join(if cfg!(windows) { "Scripts/python.exe" } else { "bin/python" })
}

#[test]
fn runtime_does_not_download_when_offline() {
    let directory = tempfile::tempdir().unwrap();
    let (python, cache) = (create_empty_venv(directory.path()), directory.path().join("cache"));
    ProcessOutput::from_command(make_runtime_command(&python, &cache).env("DLFERRY_OFFLINE", "1"))
        .assert_exit(1, &["DLFERRY_OFFLINE", "pip install onnxruntime"]);
}

#[test]
fn runtime_download_requires_python() {
    let directory = tempfile::tempdir().unwrap();
    ProcessOutput::from_command(&mut make_runtime_command(
        &directory.path().join("no-python"),
        &directory.path().join("cache"),
    ))
    .assert_exit(1, &["requires Python with pip"]);
}

#[test]
fn runtime_downloads_wheel_once_for_concurrent_processes() {
    let directory = tempfile::tempdir().unwrap();
    let (python, cache) = (create_empty_venv(directory.path()), directory.path().join("cache"));
    let spawn_process = || {
        make_runtime_command(&python, &cache)
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let outputs = [spawn_process(), spawn_process()].map(|child| child.wait_with_output().unwrap());
    let notes: String =
        outputs.iter().map(|output| String::from_utf8_lossy(&output.stderr)).collect();
    assert!(
        outputs.iter().all(|output| output.status.success())
            && notes.matches("fetching").count() == 1,
        "{notes}"
    );
    let report = ProcessOutput::from_command(
        make_runtime_command(&python, &cache).env("DLFERRY_OFFLINE", "1"),
    )
    .parse_json();
    assert_eq!((&report["origin"], &report["version"]), (&"cache".into(), &"1.32.0".into()));
}

/// On Windows, `python3` is often a stub that only opens the Microsoft Store.
#[cfg(unix)]
#[test]
fn runtime_skips_non_functional_python3() {
    use std::{fs, os::unix::fs::PermissionsExt};

    let directory = tempfile::tempdir().unwrap();
    let write_script = |name: &str, body: &str| {
        fs::write(directory.path().join(name), format!("#!/bin/sh\n{body}\n")).unwrap();
        fs::set_permissions(directory.path().join(name), fs::Permissions::from_mode(0o755))
            .unwrap();
    };
    let find_runtime = || {
        let mut command = make_runtime_command(Path::new(""), &directory.path().join("cache"));
        ProcessOutput::from_command(command.env("PATH", directory.path()))
    };
    write_script("python3", "echo 'Python was not found' >&2; exit 49");
    write_script(
        "python",
        &format!("exec {} \"$@\"", dlferry_support::get_python_path().display()),
    );
    assert_eq!(find_runtime().parse_json()["origin"], "python");

    // This interpreter has pip but no onnxruntime, so the download must use it.
    write_script("python", "[ \"$3\" = --version ] || { echo 'mock pip was called' >&2; exit 1; }");
    find_runtime().assert_exit(1, &["mock pip was called"]);
}
