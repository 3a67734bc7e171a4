//! Progress reporting and cancellation for a fold or a comparison.

use std::{fmt, ops::ControlFlow, sync::Arc};

use dlferry_bridge::{Error, Result};
use dlferry_graph::errors::INTERRUPTED;

/// The current stage of a fold or a comparison. It is displayed as one word, for a progress bar.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// Inferring shapes and removing nodes.
    Analysing,
    /// Running constant nodes.
    Evaluating,
    /// Comparing the two models.
    Checking,
    /// Writing the result.
    Saving,
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

type Callback = dyn Fn(Stage, usize, usize) -> ControlFlow<()> + Send + Sync;

/// The caller's optional progress callback.
#[derive(Clone, Default)]
pub(crate) struct Observer(Option<Arc<Callback>>);

impl Observer {
    pub fn new(
        callback: impl Fn(Stage, usize, usize) -> ControlFlow<()> + Send + Sync + 'static,
    ) -> Self {
        Self(Some(Arc::new(callback)))
    }

    /// Calls the callback. If it returns `Break`, returns an `Interrupted` error that names `job`.
    pub fn report_progress(
        &self,
        job: &str,
        stage: Stage,
        done: usize,
        total: usize,
    ) -> Result<()> {
        if let Some(callback) = &self.0
            && callback(stage, done, total).is_break()
        {
            return Err(Error::new(INTERRUPTED, format!("the {job} was interrupted")));
        }
        Ok(())
    }
}
