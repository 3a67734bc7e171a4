//! The constant folder's [`Executor`] for ONNX Runtime.

use std::path::Path;

use dlferry_bridge::{Result, Tensor, Value};
use dlferry_fold::Executor;

use crate::{OptimizationLevel, Session, SessionOptions, session::load};

/// Folds constants with ONNX Runtime's own kernels.
///
/// ```
/// use dlferry::{OrtExecutor, fold::{FoldOptions, fold_to_file}};
///
/// # let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/example/model.onnx");
/// # let directory = tempfile::tempdir()?;
/// # let folded = directory.path().join("folded.onnx");
/// let (model, options) = (dlferry::Model::open(model)?, FoldOptions::new().check(2));
/// let report = fold_to_file(model, folded, &OrtExecutor::new()?, &options)?;
/// assert_eq!(report.checked(), 2);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct OrtExecutor {
    options: SessionOptions,
    pure: Vec<(String, String)>,
}

impl OrtExecutor {
    /// Creates an executor on the CPU.
    ///
    /// # Errors
    /// As for [`Runtime::get`](crate::Runtime::get).
    pub fn new() -> Result<Self> {
        Self::with_options(SessionOptions::new())
    }

    /// Creates an executor with the providers, custom operators and configuration of `options`. It
    /// uses one thread, without optimization or prepacking, since each of those can change
    /// rounding.
    ///
    /// # Errors
    /// As for [`Runtime::get`](crate::Runtime::get), `InvalidArgument` for an invalid option,
    /// `Unsupported` if no requested provider is available, and `Io` or `Runtime` if an operator
    /// library or provider cannot be loaded.
    pub fn with_options(options: SessionOptions) -> Result<Self> {
        let options = options
            .threads(1)
            .optimization(OptimizationLevel::None)
            .config("session.disable_prepacking", "1");
        // A fold creates many sessions for small, single-use models.
        let options =
            SessionOptions { cache: None, profile: None, save_optimized: None, ..options };
        load::check_options(&options)?;
        Ok(Self { options, pure: Vec::new() })
    }

    /// Declares that the operator `op_type` in `domain` [is pure](Executor::is_pure), so that its
    /// nodes are folded. Use this for a library's operators: a [`CustomOp`](crate::CustomOp) has
    /// its own `pure`.
    #[must_use]
    pub fn pure(mut self, domain: impl Into<String>, op_type: impl Into<String>) -> Self {
        self.pure.push((domain.into(), op_type.into()));
        self
    }

    /// Loads `model` for a check. Unless `needs_kernels` is true, ONNX Runtime 1.30 and later stop
    /// before they create the kernels and plan the execution.
    fn load_for_check(&self, model: &[u8], needs_kernels: bool) -> Result<Session> {
        let is_compile_only = if needs_kernels { "0" } else { "1" };
        let options = self.options.clone().config("session.compile_only", is_compile_only);
        Session::from_bytes(model, &options)
    }
}

/// Acts as [`Executor::load`] if `needs_kernels` is true, and otherwise as
/// [`Executor::check_shapes`], but leaks the session, for a process that is about to exit.
/// Destroying a large session takes a third as long as loading it.
pub fn load_and_leak(executor: &OrtExecutor, model: &[u8], needs_kernels: bool) -> Result<()> {
    executor.load_for_check(model, needs_kernels).map(std::mem::forget)
}

impl Executor for OrtExecutor {
    fn run(&self, model: &[u8], inputs: &[(&str, Tensor)]) -> Result<Vec<Tensor>> {
        let inputs: Vec<_> =
            inputs.iter().map(|(name, tensor)| (*name, tensor.clone().into())).collect();
        self.run_values(model, &inputs)?.into_iter().map(Value::into_tensor).collect()
    }

    fn run_values(&self, model: &[u8], inputs: &[(&str, Value)]) -> Result<Vec<Value>> {
        run_session(&Session::from_bytes(model, &self.options)?, inputs)
    }

    fn load(&self, model: &[u8]) -> Result<()> {
        self.load_for_check(model, true).map(drop)
    }

    fn check_shapes(&self, model: &[u8]) -> Result<()> {
        self.load_for_check(model, false).map(drop)
    }

    fn run_file(&self, path: &Path, inputs: &[(&str, Value)]) -> Option<Result<Vec<Value>>> {
        // The data file is in the model's directory, regardless of `base_dir`.
        let options = SessionOptions { base_dir: None, ..self.options.clone() };
        Some(Session::open(path, &options).and_then(|session| run_session(&session, inputs)))
    }

    fn is_pure(&self, domain: &str, op_type: &str) -> bool {
        self.pure.iter().any(|(pure_domain, op)| pure_domain == domain && op == op_type)
            || crate::custom_op::is_pure(&self.options.ops, domain, op_type)
    }
}

fn run_session(session: &Session, inputs: &[(&str, Value)]) -> Result<Vec<Value>> {
    Ok(session.run(inputs.iter().map(|(name, value)| (*name, value)))?.into_values())
}
