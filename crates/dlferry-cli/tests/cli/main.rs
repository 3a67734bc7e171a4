//! End-to-end tests that run the `dlferry` executable as a subprocess.

mod fold;
mod inspect;
mod interrupted;
mod paths;
mod run;
mod runtime;

use std::{ffi::OsStr, path::PathBuf, process::Command};

struct ProcessOutput {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

impl ProcessOutput {
    fn from_command(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let decode_utf8 = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            code: output.status.code(),
            stdout: decode_utf8(output.stdout),
            stderr: decode_utf8(output.stderr),
        }
    }

    /// Asserts that the exit code is `code`, and that stdout or stderr contains each of
    /// `substrings`.
    #[track_caller]
    fn assert_exit(self, code: i32, substrings: &[&str]) -> Self {
        let combined_output = format!("{}{}", self.stdout, self.stderr);
        assert!(
            self.code == Some(code)
                && substrings.iter().all(|substring| combined_output.contains(substring)),
            "{:?}: {combined_output}",
            self.code
        );
        self
    }

    #[track_caller]
    fn parse_json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|_| panic!("{}{}", self.stdout, self.stderr))
    }
}

fn make_command(arguments: &[&dyn AsRef<OsStr>]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_dlferry"));
    command.args(arguments).env("ORT_DYLIB_PATH", dlferry_support::load_runtime().path());
    command
}

fn run_dlferry(arguments: &[&dyn AsRef<OsStr>]) -> ProcessOutput {
    ProcessOutput::from_command(&mut make_command(arguments))
}

fn get_example_path(name: &str) -> PathBuf {
    dlferry_support::get_root().join("docs/example").join(name)
}

#[test]
fn usage_error_exits_with_code_2() {
    run_dlferry(&[]).assert_exit(2, &["Usage: dlferry"]);
    run_dlferry(&[&"run"]).assert_exit(2, &["MODEL"]);
    run_dlferry(&[&"run", &"m", &"--test-data", &"d", &"-i", &"x"])
        .assert_exit(2, &["--test-data"]);
}

#[test]
fn help_lists_subcommands() {
    run_dlferry(&[&"--help"]).assert_exit(0, &["inspect"]);
}
