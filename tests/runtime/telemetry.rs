//! Each case runs in a child process that loads only a stub, never the real ONNX Runtime.

use std::{env, mem::ManuallyDrop, thread};

use dlferry::{
    Runtime,
    interop::{self, ort},
};
use dlferry_support::{compile_stub_runtime, make_current_test_command};

const TELEMETRY_VARIABLE: &str = "ORT_DISABLE_TELEMETRY";

/// Runs [`load_stub`] in a child process with `ORT_DISABLE_TELEMETRY` set to `value`, and returns
/// the stub's log.
fn run_child(version: &str, value: Option<&str>, scenario: &str) -> String {
    let directory = tempfile::tempdir().unwrap();
    let mut child = make_current_test_command();
    child.args(["--exact", "--nocapture", "telemetry::load_disables_telemetry_by_default"]);
    child
        .env("ORT_DYLIB_PATH", compile_stub_runtime(directory.path()))
        .env_remove(TELEMETRY_VARIABLE);
    child.envs([("STUB_VERSION", version), ("STUB_SCENARIO", scenario)]);
    let output = child.envs(value.map(|value| (TELEMETRY_VARIABLE, value))).output().unwrap();
    String::from_utf8(output.stderr).unwrap().trim().into()
}

/// Loads the stub in the child process. The `scenario` "late" simulates a library that a
/// multithreaded program has already opened, and "host" a program that creates the environment.
#[allow(unsafe_code)]
fn load_stub(scenario: &str) {
    thread::spawn(|| {
        loop {
            thread::park()
        }
    });
    if scenario.contains("late") {
        // SAFETY: the other threads are blocked.
        unsafe { env::remove_var(TELEMETRY_VARIABLE) };
    }
    let path = env::var_os("ORT_DYLIB_PATH").unwrap();
    let result = if scenario.contains("host") {
        // Releasing the environment would end the process.
        let environment = ManuallyDrop::new(ort::init_from(path).unwrap().build().unwrap());
        interop::use_environment(&environment)
    } else {
        Runtime::load(path)
    };
    eprintln!("{}", result.unwrap_err());
    std::process::exit(0);
}

#[test]
fn load_disables_telemetry_by_default() {
    if let Ok(scenario) = env::var("STUB_SCENARIO") {
        return load_stub(&scenario);
    }
    for (version, value) in [("1.29.0", None), ("1.30.0", Some("")), ("1.32.0", Some("disabled"))] {
        assert_eq!(run_child(version, value, ""), "load=1 disable=1 create=1 disable=1");
    }
}

#[test]
fn load_keeps_telemetry_that_the_user_enabled() {
    assert_eq!(run_child("1.30.0", Some("0"), ""), "load=0 create=0 enable=0");
}

#[test]
fn load_without_variable_disables_events_before_creating_the_environment() {
    for version in ["1.25.0", "1.31.0"] {
        let expected = "load=unset disable=unset create=unset disable=unset";
        assert_eq!(run_child(version, None, "late"), expected);
    }
}

#[test]
fn load_without_variable_fails_on_versions_that_need_it() {
    for version in ["1.29.0", "1.30.1"] {
        let log = run_child(version, None, "late");
        assert!(
            log.starts_with("load=unset ONNX Runtime") && log.contains(TELEMETRY_VARIABLE),
            "{log}"
        );
    }
}

#[test]
fn use_environment_disables_telemetry_or_fails() {
    assert_eq!(run_child("1.30.0", None, "host"), "load=1 create=1 enable=1 disable=1");
    assert!(run_child("1.30.0", None, "late host").contains(TELEMETRY_VARIABLE));
}
