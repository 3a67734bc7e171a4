//! Console output. Results go to stdout, and diagnostics to stderr.

use std::{
    fmt::Display,
    io::{self, Write},
    path::Path,
};

use dlferry::{Error, Result};

use crate::format::{escape_controls, escape_text};

/// The result of a subcommand, as human-readable lines and as JSON.
pub(crate) struct CommandOutput {
    pub lines: Vec<String>,
    pub json: serde_json::Value,
    /// `false` for a mismatch, which is printed as a result but sets the exit code to 1.
    pub succeeded: bool,
    /// `true` if the subcommand wrote its output file to stdout, so the result goes to stderr.
    pub uses_stderr: bool,
}

impl CommandOutput {
    pub fn new(lines: Vec<String>, json: serde_json::Value) -> Self {
        Self { lines, json, succeeded: true, uses_stderr: false }
    }

    /// Redirects the result to stderr if `output_path` is stdout, to keep it out of that file.
    pub fn with_output_file(self, output_path: &Path) -> Self {
        Self { uses_stderr: is_stdout(output_path), ..self }
    }

    pub fn print_lines(&self) -> Result<()> {
        self.write_lines(self.lines.iter().map(|line| escape_text(line)))
    }

    pub fn print_json(&self) -> Result<()> {
        let escape = |c: char| format!("\\u{:04x}", u32::from(c));
        let text = format!("{:#}", self.json);
        self.write_lines(text.lines().map(|line| escape_controls(line, escape)))
    }

    /// Writes `lines` to the result stream. Ignores a broken pipe, which readers like `head` cause.
    fn write_lines(&self, mut lines: impl Iterator<Item = String>) -> Result<()> {
        let stream: &mut dyn Write =
            if self.uses_stderr { &mut io::stderr().lock() } else { &mut io::stdout().lock() };
        let mut writer = io::BufWriter::new(stream);
        let result = lines.try_for_each(|line| writeln!(writer, "{line}"));
        match result.and_then(|()| writer.flush()) {
            Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
                Err(Error::io(Path::new("standard output"), cause))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(unix)]
fn is_stdout(path: &Path) -> bool {
    use std::os::{fd::AsFd, unix::fs::MetadataExt};
    let stdout = io::stdout().as_fd().try_clone_to_owned().map(std::fs::File::from);
    match (stdout.and_then(|stdout| stdout.metadata()), path.metadata()) {
        (Ok(stdout), Ok(file)) => (stdout.dev(), stdout.ino()) == (file.dev(), file.ino()),
        _ => false,
    }
}

#[cfg(not(unix))]
fn is_stdout(_: &Path) -> bool {
    false
}

pub(crate) fn print_warnings(messages: &[String]) {
    for message in messages {
        print_diagnostic("warning", message);
    }
}

/// Prints `message` as a single line on stderr, prefixed with `severity`.
pub(crate) fn print_diagnostic(severity: &str, message: impl Display) {
    let message = message.to_string().split('\n').map(str::trim).collect::<Vec<_>>().join(" ");
    let _ = writeln!(io::stderr(), "{severity}: {}", escape_text(&message));
}
