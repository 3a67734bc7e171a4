//! Drives one fold from start to end. The [pipeline] runs steps 2 to 7 for the main graph, and then
//! for each function.
//!
//! 1. Edit the [interface] as the caller requests, and open a spill file for large results.
//! 2. Import the graph: resolve names, sort the nodes, and convert Constant nodes to constants.
//! 3. Remove dead nodes, and merge equal constants.
//! 4. Traverse the nodes in topological order: infer each, evaluate the small constants that shapes
//!    need, and apply the rewrites.
//! 5. Plan which results fit the budget, and evaluate them in batches within the memory limit.
//! 6. Repeat from step 4 until nothing changes, at most 16 times. Record why each remaining
//!    constant node was not folded.
//! 7. Correct the declared types, verify the graph, and export it.
//! 8. [Load](load) a changed model in the executor, without its weights, and repair it if rejected.
//! 9. If a check is requested, [compare](check::folded) the outputs of both models.
//!    [`fold_to_file`] replaces the output file only after every step has passed.

use std::{
    mem::take,
    path::Path,
    sync::{OnceLock, mpsc},
    thread,
};

use dlferry_bridge::{Result, error, internal::PoolHandle};
use dlferry_codec::{
    Model, ModelWriter, SaveOptions, Saved,
    internal::{
        check_unchanged, estimate_padding_len, get_encoded_len, get_external_data_len, get_file_len,
    },
};
use dlferry_graph::{errors::add_model_path, weights::WeightReader};

use crate::{
    Executor, FoldOptions, Report, Stage,
    check::{
        self,
        load::{self, LoadDepth},
    },
    evaluate::Spill,
    interface::{self, Reference},
    pipeline,
    report::Side,
};

struct Job<'a> {
    original: Model,
    reference: Reference,
    folded: Model,
    executor: &'a dyn Executor,
    options: &'a FoldOptions,
    report: Report,
    /// True if the folded model must still be loaded in the executor.
    needs_load_check: bool,
    load_depth: LoadDepth,
}

/// Folds `model` in memory. The result shares the unchanged weights with `model`, and owns the new
/// ones.
///
/// # Errors
///
/// - `Malformed` if the graph is invalid, and `Length` if a weight's data does not match its shape.
/// - `Limit` if subgraphs or function calls are nested too deeply, or a function is recursive.
/// - `Shape` if a node outside any branch cannot run with the known or fixed dimensions, or
///   combines the samples of a batch whose size is replaced.
/// - `Name`, `DType` or `InvalidArgument` if `options` has an unknown name or an invalid value.
/// - `Unsupported` if a repair that the runtime needs may move a float16 rounding point.
/// - `Runtime` if the check finds a mismatch.
/// - `Io` if a weight cannot be read, or with `Interrupted` if the progress callback stops the
///   fold.
/// - The executor's error, if it is [fatal](Executor), the folded model cannot be made to load, or
///   a run of the check fails.
pub fn fold(
    model: Model,
    executor: &dyn Executor,
    options: &FoldOptions,
) -> Result<(Model, Report)> {
    let bytes = get_total_len(&model);
    let mut job = Job::new(model, bytes, executor, options);
    let result = job
        .fold_model(None)
        .and_then(|()| job.ensure_loadable())
        .and_then(|()| job.check_outputs(None));
    result.map_err(|error| add_model_path(&job.original, error))?;
    job.report.record_model(Side::After, job.folded.proto(), get_total_len(&job.folded));
    Ok((job.folded, job.report))
}

/// Folds `model` and writes it to `path`, which may be the file from which it was opened.
///
/// Unchanged weights are copied from file to file, and large results are written as they are
/// computed. If any step fails, including the check, `path` is not modified.
///
/// # Errors
///
/// The errors of [`fold`], and those of saving a [`Model`], such as `Io` if `path` cannot be
/// written.
pub fn fold_to_file(
    model: Model,
    path: impl AsRef<Path>,
    executor: &dyn Executor,
    options: &FoldOptions,
) -> Result<Report> {
    let model_bytes = get_file_len(&model).unwrap_or_else(|| get_encoded_len(model.proto()) as u64);
    let external_bytes = get_external_data_len(&model);
    let mut spill = Spill::new(ModelWriter::new(&model, path.as_ref())?);
    let mut job = Job::new(model, model_bytes.saturating_add(external_bytes), executor, options);
    job.fold_model(Some(&mut spill)).map_err(|error| add_model_path(&job.original, error))?;
    let saved = job.save_model(spill.into_writer()?)?;

    let mut report = job.report;
    report.record_model(Side::After, job.folded.proto(), saved.bytes());
    report.warnings.extend_from_slice(saved.warnings());
    report.data_file = saved.data_file().map(Into::into);
    Ok(report)
}

impl<'a> Job<'a> {
    fn new(model: Model, bytes: u64, executor: &'a dyn Executor, options: &'a FoldOptions) -> Self {
        let mut report = Report::default();
        report.record_model(Side::Before, model.proto(), bytes);
        Self {
            original: model.clone(),
            reference: Reference { model: model.clone(), fixed_inputs: Vec::new() },
            folded: model,
            executor,
            options,
            report,
            needs_load_check: false,
            load_depth: LoadDepth::Kernels,
        }
    }

    fn fold_model(&mut self, spill: Option<&mut Spill>) -> Result<()> {
        let pool_handle = PoolHandle::new();
        let _run = pool_handle.start_single_run();
        let Self { original, folded, executor, options, report, .. } = self;
        check_unchanged(original)?;
        // An invalid tolerance is rejected before any work is done.
        options.get_tolerance()?;
        options.controls.check_names(original.proto())?;
        self.reference = interface::edit_interface(folded, *executor, options, report)?;
        report.overridable_initializers = interface::count_overridable_initializers(folded.proto());
        let mut proto = take(folded.proto_mut());
        let result = pipeline::fold_model(
            &mut proto,
            WeightReader(folded),
            spill,
            *executor,
            options,
            report,
        );
        // The rewrites read memory-mapped weights, whose file may have been modified meanwhile.
        check_unchanged(original)?;
        let status = result?;
        *folded.proto_mut() = proto;
        self.needs_load_check = status.is_changed || options.edits_interface();
        if status.has_original_kernels {
            self.load_depth = LoadDepth::Shapes;
        }
        Ok(())
    }

    /// Loads the folded model in the executor, unless the model is unchanged or was already loaded.
    fn ensure_loadable(&mut self) -> Result<()> {
        if !take(&mut self.needs_load_check) {
            return Ok(());
        }
        let options = &self.make_check_options();
        load::ensure_loadable(
            &self.reference.model,
            &mut self.folded,
            self.load_depth,
            self.executor,
            options,
            &mut self.report,
        )
    }

    /// Compares the outputs of both models if a check was requested. `file` contains the folded
    /// model as it will be saved.
    fn check_outputs(&mut self, file: Option<&Path>) -> Result<()> {
        if !self.options.has_check() {
            return Ok(());
        }
        let options = &self.make_check_options();
        let Self { reference, folded, executor, report, .. } = self;
        check::folded::check_outputs(&reference.model, folded, file, *executor, options, report)
    }

    /// Returns the caller's options, with the fixed input values among the inputs of the check.
    fn make_check_options(&self) -> FoldOptions {
        let mut options = self.options.clone();
        options.check.inputs.extend_from_slice(&self.reference.fixed_inputs);
        options
    }

    /// Loads, checks and saves the folded model. A dry run only measures the file.
    fn save_model(&mut self, mut writer: ModelWriter) -> Result<Saved> {
        let has_check = self.options.has_check();
        if self.needs_load_check && !has_check && !self.options.dry_run && !writer.is_for_stream() {
            // A rejected model must be repaired and then saved, which needs a second writer.
            let spare_writer = writer.duplicate();
            if let Some(saved) = self.save_while_loading(writer)? {
                return Ok(saved);
            }
            writer = spare_writer;
        }
        self.ensure_loadable().map_err(|error| add_model_path(&self.original, error))?;
        let save = self.make_save_options();
        if has_check {
            let seeded = take(check::add_seeds(&self.folded).proto_mut());
            let temp_model = writer.save_temp_copy(seeded, &save)?;
            self.check_outputs(Some(&temp_model.get_path()))
                .map_err(|error| add_model_path(&self.original, error))?;
        }
        if self.options.dry_run {
            return writer.measure_save(self.folded.proto().clone(), &save);
        }
        self.options.report_progress(Stage::Saving, 0, 1)?;
        let approve = || self.options.report_progress(Stage::Saving, 1, 1);
        writer.save_if_approved(self.folded.proto().clone(), &save, &approve)
    }

    /// Writes the model on another thread while the executor loads it, since loading takes about as
    /// long as writing and rarely fails. Returns `None`, with nothing saved, if the executor
    /// rejects the model or no thread can be started.
    fn save_while_loading(&mut self, writer: ModelWriter) -> Result<Option<Saved>> {
        self.options.report_progress(Stage::Saving, 0, 1)?;
        let save = self.make_save_options();
        let proto = self.folded.proto().clone();
        let (approval, approved) = mpsc::channel();
        let write = move || {
            // The save may request approval more than once, but it is sent only once.
            let response = OnceLock::new();
            let wait_for_approval = || match response.get_or_init(|| approved.recv()) {
                Ok(()) => Ok(()),
                Err(_) => Err(error!(
                    Cancelled,
                    "the save was cancelled: loading the folded model failed or was interrupted"
                )),
            };
            writer.save_if_approved(proto, &save, &wait_for_approval)
        };
        let Ok(save_thread) = thread::Builder::new().spawn(write) else {
            return Ok(None);
        };
        let load_error = load::get_load_error(&self.folded, self.load_depth, self.executor)
            .and_then(|load_error| {
                self.options.report_progress(Stage::Saving, 1, 1)?;
                Ok(load_error)
            });
        let is_loaded = matches!(load_error, Ok(None));
        if is_loaded {
            // If the writer has already failed, joining it returns the error.
            let _ = approval.send(());
        }
        drop(approval);
        let saved = save_thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        load_error.map_err(|error| add_model_path(&self.original, error))?;
        if is_loaded { saved.map(Some) } else { Ok(None) }
    }

    /// Returns the caller's save options, with alignment disabled if the padding would exceed the
    /// growth budget, as it can with thousands of small weights.
    fn make_save_options(&self) -> SaveOptions {
        let before = self.report.bytes_before();
        let padding = estimate_padding_len(&self.folded);
        if padding > 0
            && let Some(budget) = self.options.max_growth.get_budget(before)
            && get_total_len(&self.folded).saturating_add(padding) > before.saturating_add(budget)
        {
            return self.options.save.clone().align(false);
        }
        self.options.save.clone()
    }
}

/// Returns the size of `model` on disk, including its external data.
fn get_total_len(model: &Model) -> u64 {
    (get_encoded_len(model.proto()) as u64).saturating_add(get_external_data_len(model))
}
