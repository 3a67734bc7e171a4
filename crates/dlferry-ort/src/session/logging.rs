//! Writes ONNX Runtime's log to standard error.
#![allow(unsafe_code)]

use std::{
    ffi::{c_char, c_void},
    io::{self, Write},
    ptr,
    str::FromStr,
};

use dlferry_bridge::{Error, Result, bail};

use crate::api::{call, read_c_string, sys};

/// The names of ONNX Runtime's log levels, indexed by severity.
const LEVELS: [&str; 5] = ["verbose", "info", "warning", "error", "fatal"];
/// The default severity. Errors are returned to the caller, so they are not also logged.
const FATAL: i32 = 4;

/// The minimum severity of the ONNX Runtime messages that are logged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum LogLevel {
    /// All messages, including the provider assignment of each node.
    Verbose,
    /// The progress of loading and optimization.
    Info,
    /// Probable mistakes and performance problems.
    Warning,
    /// Errors only.
    Error,
}

impl FromStr for LogLevel {
    type Err = Error;

    /// Parses `verbose`, `info`, `warning` or `error`, case-insensitively. Any other `text`
    /// is an `InvalidArgument` error.
    fn from_str(text: &str) -> Result<Self> {
        match &*text.trim().to_ascii_lowercase() {
            "verbose" => Ok(Self::Verbose),
            "info" => Ok(Self::Info),
            "warning" => Ok(Self::Warning),
            "error" => Ok(Self::Error),
            _ => bail!(
                InvalidArgument,
                "log level must be verbose, info, warning or error, got {text:?}"
            ),
        }
    }
}

/// Sets the log severity of `options`, and installs [`write_line`] if `level` is set.
///
/// # Safety
/// `options` must be valid.
pub(crate) unsafe fn configure_logging(
    options: *mut sys::OrtSessionOptions,
    level: Option<LogLevel>,
) -> Result<()> {
    // SAFETY: the caller upholds this function's contract.
    unsafe {
        call!(SetSessionLogSeverityLevel(options, level.map_or(FATAL, |level| level as i32)))?;
        if level.is_some() {
            call!(SetUserLoggingFunction(options, write_line, ptr::null_mut()))?;
        }
    }
    Ok(())
}

/// Prints one message, with its control characters escaped.
///
/// ONNX Runtime's own logger would print a node name verbatim, including terminal escape sequences.
unsafe extern "system" fn write_line(
    _: *mut c_void,
    level: sys::OrtLoggingLevel,
    _category: *const c_char,
    _session: *const c_char,
    _location: *const c_char,
    message: *const c_char,
) {
    // SAFETY: the message is a C string that lives during this call.
    let message = unsafe { read_c_string(message) };
    let mut line = format!("onnxruntime {}: ", LEVELS.get(level as usize).unwrap_or(&"log"));
    for character in message.trim_end().chars() {
        match character {
            '"' | '\'' | '\\' => line.push(character),
            _ => line.extend(character.escape_debug()),
        }
    }
    line.push('\n');
    let _ = io::stderr().write_all(line.as_bytes());
}
