//! Helpers for running subprocesses.

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

/// Returns the workspace's root directory.
pub fn get_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("xtask must be in crates/xtask")
}

/// Returns the path of `name` under `target/`, which contains all build outputs and downloads.
pub fn get_target_path(name: &str) -> PathBuf {
    get_root().join("target").join(name)
}

/// Returns the only file in `directory`.
pub fn get_only_file(directory: &Path) -> Result<PathBuf> {
    Ok(directory
        .read_dir()?
        .next()
        .with_context(|| format!("{} is empty", directory.display()))??
        .path())
}

/// Builds a command that runs `program` with the space-separated `arguments` in the workspace root.
pub fn make_command(program: impl AsRef<OsStr>, arguments: &str) -> Command {
    let mut command = Command::new(program);
    command.args(arguments.split_whitespace()).current_dir(get_root());
    command.env("ORT_DISABLE_TELEMETRY", "1");
    // The variables that Cargo sets for xtask would make some build scripts rerun on every build.
    for (name, _) in std::env::vars_os() {
        let name = name.to_string_lossy();
        if name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") {
            command.env_remove(&*name);
        }
    }
    command
}

/// Builds a Cargo command with the space-separated `arguments`.
pub fn make_cargo(arguments: &str) -> Command {
    make_command(std::env::var_os("CARGO").unwrap_or("cargo".into()), arguments)
}

/// Methods that run a command and convert a nonzero exit status into an error.
pub trait Run {
    /// Prints the command line and runs the command.
    fn run(&mut self) -> Result<()>;
    /// Runs the command and returns its trimmed standard output.
    fn read_stdout(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let line = format_command(self);
        eprintln!("$ {line}");
        let status = self.status().with_context(|| format!("could not start `{line}`"))?;
        ensure!(status.success(), "`{line}` failed: {status}");
        Ok(())
    }

    fn read_stdout(&mut self) -> Result<String> {
        let line = format_command(self);
        let output = self.stderr(Stdio::inherit()).output();
        let output = output.with_context(|| format!("could not start `{line}`"))?;
        ensure!(output.status.success(), "`{line}` failed: {}", output.status);
        Ok(String::from_utf8(output.stdout)?.trim().to_owned())
    }
}

fn format_command(command: &Command) -> String {
    let program = Path::new(command.get_program()).file_name().unwrap_or_default();
    let words = [program].into_iter().chain(command.get_args());
    words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
}

/// Returns whether `program` exits successfully with `arguments`. Its output is discarded.
pub fn runs_successfully(program: &str, arguments: &str) -> bool {
    make_command(program, arguments).output().is_ok_and(|output| output.status.success())
}

/// Returns whether `program --version` succeeds.
pub fn is_installed(program: &str) -> bool {
    runs_successfully(program, "--version")
}

/// Creates an environment in `directory` with the space-separated conda-forge `packages`.
pub fn create_conda_environment(packages: &str, directory: &Path) -> Result<()> {
    ensure!(
        is_installed("micromamba"),
        "micromamba must be on PATH to install conda-forge's {packages}"
    );
    let _ = std::fs::remove_dir_all(directory);
    let arguments = format!("create --yes --quiet --override-channels -c conda-forge {packages}");
    make_command("micromamba", &arguments).arg("--prefix").arg(directory).run()
}

/// Returns `target/{name}`, calling `populate` to create it unless an earlier call succeeded.
pub fn ensure_directory(name: &str, populate: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let directory = get_target_path(name);
    let stamp = directory.join("complete");
    if !stamp.exists() {
        let _ = std::fs::remove_dir_all(&directory);
        populate(&directory)?;
        std::fs::write(stamp, "")?;
    }
    Ok(directory)
}

/// Calls both functions concurrently, and returns both results.
pub fn run_concurrently<A, B: Send>(
    first: impl FnOnce() -> A,
    second: impl FnOnce() -> B + Send,
) -> (A, B) {
    std::thread::scope(|scope| {
        let thread = scope.spawn(second);
        (first(), thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
