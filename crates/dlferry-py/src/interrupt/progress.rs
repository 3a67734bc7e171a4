//! Lets Ctrl-C cancel a fold or a comparison, which runs without the GIL.
//!
//! Those jobs report progress often. At each report, the callback takes the GIL and runs Python's
//! signal handlers. If a handler raises, the job is cancelled, and that exception is raised instead
//! of the job's error.

use std::{
    ops::ControlFlow,
    sync::{Arc, OnceLock},
};

use dlferry::{Error, fold::Stage};
use dlferry_bridge::internal::python::is_exit_waiting_for_this_call;
use pyo3::prelude::*;

/// Stores the exception that a signal handler has raised.
#[derive(Default)]
pub(crate) struct SignalCheck(Arc<OnceLock<PyErr>>);

impl SignalCheck {
    /// Returns a progress callback that calls `on_progress`. It cancels the job if that function or
    /// a handler raises, or if Python is exiting.
    pub fn make_callback(
        &self,
        on_progress: Option<Py<PyAny>>,
    ) -> impl Fn(Stage, usize, usize) -> ControlFlow<()> + use<> {
        let handler_exception = self.0.clone();
        let notify = move |py: Python<'_>, stage: Stage, completed: usize, total: usize| {
            py.check_signals()?;
            let Some(on_progress) = &on_progress else { return Ok(()) };
            on_progress.call1(py, (stage.to_string(), completed, total)).map(drop)
        };
        move |stage, completed, total| match Python::attach(|py| {
            notify(py, stage, completed, total)
        }) {
            Ok(()) if is_exit_waiting_for_this_call() => ControlFlow::Break(()),
            Ok(()) => ControlFlow::Continue(()),
            Err(exception) => {
                handler_exception.get_or_init(|| exception);
                ControlFlow::Break(())
            }
        }
    }

    /// Returns the handler's exception if one cancelled the job, and otherwise converts `error`.
    pub fn to_py_err(&self, py: Python<'_>, error: Error) -> PyErr {
        match self.0.get() {
            Some(exception) => exception.clone_ref(py),
            None => error.into(),
        }
    }
}
