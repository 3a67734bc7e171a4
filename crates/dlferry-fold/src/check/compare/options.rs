//! The options of a comparison.

use std::{fmt, ops::ControlFlow};

use dlferry_bridge::{Result, Value};
use dlferry_codec::Model;

use crate::{
    Stage, Tolerance,
    check::{
        CheckRuns,
        rounding::{find_precision, select_least_precise},
    },
    progress::Observer,
};

/// Options for [`compare`](crate::compare()).
#[derive(Clone, Default)]
#[must_use]
pub struct CompareOptions {
    pub(super) runs: CheckRuns,
    rtol: Option<f64>,
    atol: Option<f64>,
    observer: Observer,
}

impl CompareOptions {
    /// Creates options that run neither model, with the [default tolerance](Self::rtol).
    pub fn new() -> Self {
        Self::default()
    }

    /// Runs both models on `runs` sets of inputs, and compares their outputs.
    pub fn check(mut self, runs: usize) -> Self {
        self.runs.count = runs;
        self
    }

    /// Uses `value` for the input `name` in the check, instead of random data. Implies at least one
    /// run.
    pub fn check_input(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.runs.inputs.push((name.into(), value.into()));
        self
    }

    /// Sets every input dimension called `name` to `dim` in the check. Implies at least one run.
    pub fn check_dim(mut self, name: impl Into<String>, dim: i64) -> Self {
        self.runs.dims.push((name.into(), dim));
        self
    }

    /// Sets the relative tolerance. A float in a weight or output of the second model may differ by
    /// `atol + rtol * |first|`. If both tolerances are 0, it must be bit-identical.
    ///
    /// If neither is set, floats must be bit-identical unless the precision differs, as between a
    /// float32 model and its float16 version. The rounding error of the less precise dtype is then
    /// accepted. If only one is set, the other is 0.
    pub fn rtol(self, rtol: f64) -> Self {
        Self { rtol: Some(rtol), ..self }
    }

    /// Sets the absolute tolerance. See [`rtol`](Self::rtol).
    pub fn atol(self, atol: f64) -> Self {
        Self { atol: Some(atol), ..self }
    }

    /// Returns whether the comparison runs the models, and therefore needs an executor.
    #[doc(hidden)]
    pub fn has_check(&self) -> bool {
        self.runs.get_run_count() > 0
    }

    /// Sets a progress callback, as [`FoldOptions::on_progress`](crate::FoldOptions::on_progress)
    /// does.
    pub fn on_progress(
        self,
        observer: impl Fn(Stage, usize, usize) -> ControlFlow<()> + Send + Sync + 'static,
    ) -> Self {
        Self { observer: Observer::new(observer), ..self }
    }

    /// Returns `self`, or an `InvalidArgument` error if `rtol` or `atol` is negative or NaN.
    #[doc(hidden)]
    pub fn validate(self) -> Result<Self> {
        self.get_tolerance().map(|_| self)
    }

    /// Returns the tolerance for weights.
    pub(super) fn get_tolerance(&self) -> Result<Tolerance> {
        if self.has_default_tolerance() {
            return Ok(Tolerance::CONVERSION);
        }
        let (rtol, atol) = (self.rtol.unwrap_or(0.0), self.atol.unwrap_or(0.0));
        Tolerance::from_bounds(rtol, atol).map(Tolerance::across_dtypes)
    }

    /// Returns the tolerance for the values that `models` compute.
    pub(super) fn get_output_tolerance(&self, models: [&Model; 2]) -> Result<Tolerance> {
        if !self.has_default_tolerance() {
            return self.get_tolerance();
        }
        let precision = match models.map(find_precision) {
            [Some(first), Some(second)] if first != second => {
                select_least_precise(&[first, second])
            }
            _ => None,
        };
        Ok(Tolerance::CONVERSION.with_precision(precision))
    }

    pub(super) fn has_default_tolerance(&self) -> bool {
        self.rtol.is_none() && self.atol.is_none()
    }

    pub(super) fn report_progress(&self, stage: Stage, done: usize, total: usize) -> Result<()> {
        self.observer.report_progress("comparison", stage, done, total)
    }
}

impl fmt::Debug for CompareOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompareOptions")
            .field("check", &self.runs.count)
            .field("rtol", &self.rtol)
            .field("atol", &self.atol)
            .finish_non_exhaustive()
    }
}
