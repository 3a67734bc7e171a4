//! The options of a fold.

use std::{fmt, ops::ControlFlow, str::FromStr};

use dlferry_bridge::{Dim, Error, Result, Value, error};
use dlferry_codec::{ByteSize, Model, SaveOptions};

use crate::{
    Tolerance,
    check::{CheckRuns, find_precision},
    controls::Controls,
    progress::{Observer, Stage},
};

/// The limit on how much a fold may enlarge the model, net of the weights that it removes.
///
/// It is parsed from `unlimited`, `auto`, or a size such as `0`, `500k`, `64MiB` or `1.5 GB`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum MaxGrowth {
    /// 1 MiB or 1% of the model's size, whichever is larger.
    #[default]
    Auto,
    /// A limit in bytes.
    Bytes(u64),
    /// No limit. Only this setting allows a result to duplicate a weight that stays in use.
    Unlimited,
}

impl MaxGrowth {
    /// Returns the bytes by which a model of `model_bytes` may grow, or `None` if there is no
    /// limit.
    pub(crate) fn get_budget(self, model_bytes: u64) -> Option<u64> {
        match self {
            Self::Auto => Some((model_bytes / 100).max(1 << 20)),
            Self::Bytes(bytes) => Some(bytes),
            Self::Unlimited => None,
        }
    }
}

impl FromStr for MaxGrowth {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match &*text.trim().to_ascii_lowercase() {
            "unlimited" => Ok(Self::Unlimited),
            "auto" => Ok(Self::Auto),
            size => size.parse().map(|ByteSize(bytes)| Self::Bytes(bytes)).map_err(|_| {
                let examples = "such as 0, 500k or 64MiB, or \"unlimited\"";
                error!(InvalidArgument, "{text:?} is not a size, {examples}")
            }),
        }
    }
}

/// The default of [`FoldOptions::memory_limit`].
pub(crate) const MEMORY_LIMIT: u64 = 2 << 30;

/// Options for [`fold`](crate::fold()) and [`fold_to_file`](crate::fold_to_file).
#[derive(Clone)]
#[must_use]
pub struct FoldOptions {
    pub(crate) input_shapes: Vec<(String, Vec<Dim>)>,
    pub(crate) dims: Vec<(String, i64)>,
    pub(crate) input_values: Vec<(String, Value)>,
    pub(crate) freeze_initializers: bool,
    pub(crate) inline_functions: bool,
    pub(crate) controls: Controls,
    pub(crate) max_growth: MaxGrowth,
    pub(crate) memory_limit: u64,
    pub(crate) round_float16: bool,
    pub(crate) fuse: bool,
    pub(crate) dry_run: bool,
    pub(crate) check: CheckRuns,
    rtol: Option<f64>,
    atol: Option<f64>,
    pub(crate) save: SaveOptions,
    observer: Observer,
}

impl Default for FoldOptions {
    fn default() -> Self {
        Self {
            input_shapes: Vec::new(),
            dims: Vec::new(),
            input_values: Vec::new(),
            freeze_initializers: false,
            inline_functions: false,
            controls: Controls::default(),
            max_growth: MaxGrowth::Auto,
            memory_limit: MEMORY_LIMIT,
            round_float16: false,
            fuse: false,
            dry_run: false,
            check: CheckRuns::default(),
            rtol: None,
            atol: None,
            save: SaveOptions::new(),
            observer: Observer::default(),
        }
    }
}

impl FoldOptions {
    /// Creates options with no fixed dimensions, [`MaxGrowth::Auto`], a memory limit of 2 GiB, and
    /// no check.
    pub fn new() -> Self {
        Self::default()
    }

    /// Fixes the shape of the input `name`, like [`input_dims`](Self::input_dims). A dimension of
    /// -1 keeps the model's declaration.
    pub fn input_shape(self, name: impl Into<String>, shape: &[i64]) -> Self {
        let to_dim = |&dim: &i64| if dim == -1 { Dim::Unknown } else { Dim::Fixed(dim) };
        self.input_dims(name, &shape.iter().map(to_dim).collect::<Vec<_>>())
    }

    /// Sets each dimension of the input `name` to a number or a name. `Dim::Unknown` keeps the
    /// model's declaration.
    ///
    /// If this replaces a fixed dimension, the constants that contain it are resized, and the
    /// result is checked against the original on each sample of a batch.
    pub fn input_dims(mut self, name: impl Into<String>, dims: &[Dim]) -> Self {
        self.input_shapes.push((name.into(), dims.to_vec()));
        self
    }

    /// Fixes every input dimension called `name` to `dim`, also where it is part of an expression.
    pub fn dim(mut self, name: impl Into<String>, dim: i64) -> Self {
        self.dims.push((name.into(), dim));
        self
    }

    /// Replaces the input `name` by the constant `value`, cast to the input's dtype. A scalar fills
    /// the input's shape, which must then be fixed.
    pub fn input_value(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.input_values.push((name.into(), value.into()));
        self
    }

    /// Removes each input that has an initializer, so that the initializer can be folded.
    pub fn freeze_initializers(self, freeze_initializers: bool) -> Self {
        Self { freeze_initializers, ..self }
    }

    /// Replaces each call of a model-local function by the function's body, before the fold.
    pub fn inline_functions(self, inline_functions: bool) -> Self {
        Self { inline_functions, ..self }
    }

    /// Keeps every node of the operator `op_type`, like [`keep_node`](Self::keep_node). The name
    /// may start with the domain and a dot.
    pub fn keep_op(mut self, op_type: impl Into<String>) -> Self {
        self.controls.keep_ops.push(op_type.into());
        self
    }

    /// Keeps the node `name`: it is not folded, rewritten, merged, fused or inlined. An unnamed
    /// node has the name of its first output.
    pub fn keep_node(mut self, name: impl Into<String>) -> Self {
        self.controls.keep_nodes.push(name.into());
        self
    }

    /// Disables the rewrite that a [report](crate::Report::rewrites) calls `name`.
    pub fn skip_rewrite(mut self, name: impl Into<String>) -> Self {
        self.controls.skip_rewrites.push(name.into());
        self
    }

    pub(crate) fn has_fixed_dims(&self) -> bool {
        !self.input_shapes.is_empty() || !self.dims.is_empty()
    }

    pub(crate) fn edits_interface(&self) -> bool {
        self.has_fixed_dims()
            || !self.input_values.is_empty()
            || self.freeze_initializers
            || self.inline_functions
    }

    /// Sets the growth budget, which is checked before a result is allocated.
    pub fn max_growth(self, max_growth: MaxGrowth) -> Self {
        Self { max_growth, ..self }
    }

    /// Sets the limit, in bytes, on a node's results and scratch memory plus the results that later
    /// nodes need. A node that would exceed it is not folded. It also limits the check's random
    /// inputs.
    pub fn memory_limit(self, bytes: u64) -> Self {
        Self { memory_limit: bytes, ..self }
    }

    /// Allows edits that may move a float16 rounding point, such as folding a weight's Cast or
    /// removing a node between float16 nodes.
    ///
    /// These edits are exact by the ONNX specification. However, ONNX Runtime's CPU kernels pass
    /// float32 between some such nodes, so the edits change its rounding. By default the nodes are
    /// not folded, and are reported with [`Reason::Precision`](crate::Reason::Precision).
    pub fn round_float16(self, round_float16: bool) -> Self {
        Self { round_float16, ..self }
    }

    pub(crate) fn preserves_rounding(&self) -> bool {
        !self.round_float16 && !self.fuse
    }

    /// Enables rewrites that may change rounding, such as fusing a BatchNormalization into the
    /// weights of a Conv. Implies [`round_float16`](Self::round_float16).
    pub fn fuse(self, fuse: bool) -> Self {
        Self { fuse, ..self }
    }

    /// Makes [`fold_to_file`](crate::fold_to_file) report its result without writing the file.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }

    /// Runs the original and the folded model on `runs` sets of inputs. The fold fails unless every
    /// output is bit-identical, or within [`rtol`](Self::rtol) and [`atol`](Self::atol).
    pub fn check(mut self, runs: usize) -> Self {
        self.check.count = runs;
        self
    }

    /// Sets the check's relative tolerance: a float may differ by `atol + rtol * |original|`. The
    /// default is 0, or 1e-3 with [`fuse`](Self::fuse). If both tolerances are 0, floats must be
    /// bit-identical. If neither is set, `fuse` and [`round_float16`](Self::round_float16) also
    /// accept the rounding error of a float16 or bfloat16 model.
    pub fn rtol(self, rtol: f64) -> Self {
        Self { rtol: Some(rtol), ..self }
    }

    /// Sets the check's absolute tolerance; see [`rtol`](Self::rtol). The default is 0, or 1e-4
    /// with [`fuse`](Self::fuse).
    pub fn atol(self, atol: f64) -> Self {
        Self { atol: Some(atol), ..self }
    }

    /// Uses `value` for the input `name` in the check, instead of random data. Implies at least one
    /// run.
    pub fn check_input(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.check.inputs.push((name.into(), value.into()));
        self
    }

    /// Sets every input dimension called `name` to `dim`, in the check only. Implies at least one
    /// run.
    pub fn check_dim(mut self, name: impl Into<String>, dim: i64) -> Self {
        self.check.dims.push((name.into(), dim));
        self
    }

    /// Sets the options with which [`fold_to_file`](crate::fold_to_file) writes the result.
    pub fn save(self, save: SaveOptions) -> Self {
        Self { save, ..self }
    }

    /// Sets a callback that receives the stage, the number of completed steps and the total.
    /// Returning `Break` aborts the fold with an `Io(Interrupted)` error, before any file is
    /// replaced.
    pub fn on_progress(
        self,
        observer: impl Fn(Stage, usize, usize) -> ControlFlow<()> + Send + Sync + 'static,
    ) -> Self {
        Self { observer: Observer::new(observer), ..self }
    }

    /// Returns whether the fold runs both models to compare their outputs.
    #[doc(hidden)]
    pub fn has_check(&self) -> bool {
        self.check.get_run_count() > 0
    }

    /// Returns `self`, or an `InvalidArgument` error if `rtol` or `atol` is negative or NaN.
    #[doc(hidden)]
    pub fn validate(self) -> Result<Self> {
        self.get_tolerance().map(|_| self)
    }

    /// Returns the tolerance of the check, with the defaults that depend on `fuse` applied.
    pub(crate) fn get_tolerance(&self) -> Result<Tolerance> {
        let (rtol, atol) = if self.fuse { (1e-3, 1e-4) } else { (0.0, 0.0) };
        Tolerance::from_bounds(self.rtol.unwrap_or(rtol), self.atol.unwrap_or(atol))
    }

    /// Returns the tolerance for the outputs of `model`. By default it includes the rounding error
    /// of float16 or bfloat16, if `model` uses one and the fold may change its rounding.
    #[doc(hidden)]
    pub fn get_output_tolerance(&self, model: &Model) -> Result<Tolerance> {
        let tolerance = self.get_tolerance()?;
        if self.preserves_rounding() || self.rtol.is_some() || self.atol.is_some() {
            return Ok(tolerance);
        }
        Ok(match find_precision(model) {
            Some(dtype) if dtype.bits() == 16 => tolerance.with_precision(Some(dtype)),
            _ => tolerance,
        })
    }

    /// Returns the tolerance between a sample of a batch and the output of `model` for that sample
    /// alone. A kernel's summation order may depend on the batch size.
    pub(crate) fn get_sample_tolerance(&self, model: &Model) -> Result<Tolerance> {
        let has_bounds = self.rtol.is_some() || self.atol.is_some();
        let tolerance = if has_bounds { self.get_tolerance()? } else { Tolerance::BITS };
        // Kernels round differently for another batch size, so even bounds of 0 must accept that.
        Ok(tolerance.with_precision(find_precision(model)))
    }

    pub(crate) fn report_progress(&self, stage: Stage, done: usize, total: usize) -> Result<()> {
        self.observer.report_progress("fold", stage, done, total)
    }
}

impl fmt::Debug for FoldOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FoldOptions")
            .field("input_shapes", &self.input_shapes)
            .field("dims", &self.dims)
            .field("controls", &self.controls)
            .field("max_growth", &self.max_growth)
            .field("memory_limit", &self.memory_limit)
            .field("round_float16", &self.round_float16)
            .field("fuse", &self.fuse)
            .field("check", &self.check.count)
            .finish_non_exhaustive()
    }
}
