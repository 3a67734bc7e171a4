//! An executor that initializes ONNX Runtime on a background thread during graph analysis.
//!
//! Initializing ONNX Runtime takes about as long as copying a 50 MB model.

use std::{
    path::Path,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    thread,
};

use dlferry::{Error, OrtExecutor, Result, Tensor, Value, fold::Executor};
use dlferry_ort::internal::load_and_leak;

use crate::commands::runtime::load_runtime;

#[derive(Clone, Default)]
pub(crate) struct BackgroundExecutor {
    executor: Arc<OnceLock<Result<OrtExecutor>>>,
    has_loaded: Arc<AtomicBool>,
}

impl BackgroundExecutor {
    pub fn new() -> Self {
        let executor = Self::default();
        let handle = executor.clone();
        // If the thread cannot be spawned, the first `wait_until_ready` call initializes instead.
        drop(thread::Builder::new().spawn(move || drop(handle.wait_until_ready())));
        executor
    }

    /// Blocks until ONNX Runtime is initialized, and returns the executor or the load error.
    pub fn wait_until_ready(&self) -> Result<&OrtExecutor> {
        let result = self.executor.get_or_init(|| load_runtime().and_then(|_| OrtExecutor::new()));
        result.as_ref().map_err(|error| Error::new(error.kind(), error.to_string()))
    }

    /// Returns true on the first call only. Most folds load one model, so that session is leaked to
    /// skip its teardown. A fold that repairs its result loads many, so later sessions are freed.
    fn claim_leak(&self) -> bool {
        !self.has_loaded.swap(true, Ordering::Relaxed)
    }
}

impl Executor for BackgroundExecutor {
    fn run(&self, model: &[u8], inputs: &[(&str, Tensor)]) -> Result<Vec<Tensor>> {
        self.wait_until_ready()?.run(model, inputs)
    }

    fn run_values(&self, model: &[u8], inputs: &[(&str, Value)]) -> Result<Vec<Value>> {
        self.wait_until_ready()?.run_values(model, inputs)
    }

    fn load(&self, model: &[u8]) -> Result<()> {
        let executor = self.wait_until_ready()?;
        if self.claim_leak() { load_and_leak(executor, model, true) } else { executor.load(model) }
    }

    fn check_shapes(&self, model: &[u8]) -> Result<()> {
        let executor = self.wait_until_ready()?;
        if self.claim_leak() {
            load_and_leak(executor, model, false)
        } else {
            executor.check_shapes(model)
        }
    }

    fn run_file(&self, path: &Path, inputs: &[(&str, Value)]) -> Option<Result<Vec<Value>>> {
        match self.wait_until_ready() {
            Ok(executor) => executor.run_file(path, inputs),
            Err(error) => Some(Err(error)),
        }
    }
}
