//! The `dlferry` command.

use std::{env, process::ExitCode};

fn main() -> ExitCode {
    dlferry_cli::main(env::args_os().skip(1)).into()
}
