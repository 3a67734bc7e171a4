//! Cancellation of runs and loads by a timeout, a cancel token, Ctrl-C or process exit.
//!
//! A run checks the terminate flag of its run options before each node. Each thread reuses one set
//! of run options, stored in a [`CancellationFlag`]. Every source of cancellation holds a reference
//! to that flag for the duration of the run.

mod call;
mod deadline;
mod exit;
mod flag;
mod token;

pub(crate) use call::CallScope;
pub(crate) use deadline::Deadline;
pub use deadline::convert_timeout;
pub use exit::cancel_calls_at_exit;
pub(crate) use exit::register_exit_handler;
pub use flag::CancellationFlag;
pub use token::CancelToken;
