//! The `dlferry` command, built as a library so that the Python package can include it.
//!
//! Each subcommand returns its result both as lines of text and as JSON, and [`main`] prints the
//! requested format. The doc comments on arguments are the `--help` text.

mod arguments;
mod commands;
mod console;
mod format;
mod json;
mod progress;

use std::ffi::OsString;

use clap::{Parser, Subcommand};

use crate::{
    arguments::multi_value::expand_multi_value_flags,
    commands::{bench, convert, diff, extract, fold, infer, inspect, run, runtime},
};

/// Move tensors between ONNX files, DLPack and ONNX Runtime, without copies.
#[derive(Parser)]
#[command(name = "dlferry", bin_name = "dlferry", version, no_binary_name = true)]
struct CommandLine {
    #[command(subcommand)]
    command: Command,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Run a model on tensor files
    Run(run::RunArguments),
    /// Measure a model's start-up time, latency and peak memory, on generated inputs
    Bench(bench::BenchArguments),
    /// Describe a model, a tensor file or a checkpoint
    Inspect(inspect::InspectArguments),
    /// Convert tensors or a model to the format given by the output file's extension
    Convert(convert::ConvertArguments),
    /// Fold a model's constants without changing its results
    Fold(fold::FoldArguments),
    /// Infer the dtype and shape of every value in a model, and list or save them
    Infer(infer::InferArguments),
    /// Compare the structure and weights of two models and, with --check, their outputs, or
    /// the tensors of two checkpoints
    Diff(diff::DiffArguments),
    /// Extract the subgraph between named values
    Extract(extract::ExtractArguments),
    /// Print the ONNX Runtime version and location, downloading it if none is installed
    Runtime,
}

/// Runs the command line `arguments`, which exclude the program name. Returns the exit code: 0 for
/// success, 1 for a failure or a mismatch, and 2 for a usage error.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    match CommandLine::try_parse_from(expand_multi_value_flags(arguments)) {
        Ok(command_line) => run_subcommand(command_line).unwrap_or_else(|error| {
            console::print_diagnostic("error", error);
            1
        }),
        Err(error) => {
            let _ = error.print();
            if error.use_stderr() { 2 } else { 0 }
        }
    }
}

/// Runs `command`, prints its result and returns the exit code.
fn run_subcommand(CommandLine { command, json }: CommandLine) -> dlferry::Result<u8> {
    let output = match command {
        Command::Run(arguments) => run::run_command(&arguments),
        Command::Bench(arguments) => bench::run_command(&arguments),
        Command::Inspect(arguments) => inspect::run_command(&arguments),
        Command::Convert(arguments) => convert::run_command(&arguments),
        Command::Fold(arguments) => fold::run_command(&arguments),
        Command::Infer(arguments) => infer::run_command(&arguments),
        Command::Diff(arguments) => diff::run_command(&arguments),
        Command::Extract(arguments) => extract::run_command(&arguments),
        Command::Runtime => runtime::run_command(),
    }?;
    if json { output.print_json() } else { output.print_lines() }?;
    Ok(if output.succeeded { 0 } else { 1 })
}
