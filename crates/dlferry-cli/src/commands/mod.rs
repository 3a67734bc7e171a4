//! The subcommands. Each module except `session` defines its arguments and a `run_command` function.

pub(crate) mod bench;
pub(crate) mod convert;
pub(crate) mod diff;
pub(crate) mod extract;
pub(crate) mod fold;
pub(crate) mod infer;
pub(crate) mod inspect;
pub(crate) mod run;
pub(crate) mod runtime;
mod session;
