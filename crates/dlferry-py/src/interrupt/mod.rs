//! Lets Ctrl-C cancel a call that runs without the GIL.
//!
//! A fold or a comparison has a progress callback, in which [`progress`] runs Python's signal
//! handlers. ONNX Runtime makes no callback during a run, so [`sigint`] cancels it from a C signal
//! handler.
//!
//! A fold cannot use [`sigint`], which cancels before it is known whether the Python handler
//! raises, and restarts the call if the handler returns normally. A fold cannot be restarted.

pub(crate) mod progress;
mod sigint;

pub(crate) use sigint::{Retry, run_interruptibly};
