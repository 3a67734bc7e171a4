//! `dlferry fold`.

mod executor;
mod explain;

use std::{
    ffi::OsString,
    ops::ControlFlow,
    path::{Path, PathBuf},
};

use dlferry::{
    Error, ExternalData, Model, Result, SaveOptions, error,
    fold::{FoldOptions, MaxGrowth, Report, Stage, Tolerance, fold_to_file},
};
use serde_json::json;

use self::{
    executor::BackgroundExecutor,
    explain::{format_explanation, format_skipped_count},
};
use crate::{
    arguments::{
        check::CheckFlags,
        dims::{DimFlags, resolve_dims},
        input_value::parse_input_value,
        inputs::load_inputs,
    },
    console::{CommandOutput, print_warnings},
    format::{format_count, format_data_file},
    progress::Progress,
};

#[derive(clap::Args)]
#[command(mut_arg("rtol", |flag| flag.requires("check")), mut_arg("atol", |flag| flag.requires("check")))]
pub(crate) struct FoldArguments {
    /// The .onnx file to fold
    #[arg(value_name = "IN")]
    input_path: PathBuf,
    /// The output file. It may be the same file as IN
    #[arg(value_name = "OUT", required_unless_present = "dry_run")]
    output_path: Option<PathBuf>,
    #[command(flatten)]
    dim_flags: DimFlags,
    /// Replace an input by a constant: a number, true, false, a list, a string or a tensor file
    #[arg(long = "input-value", value_name = "NAME=VALUE")]
    input_values: Vec<OsString>,
    /// Remove each input that has an initializer, so that the initializer can be folded
    #[arg(long)]
    freeze_initializers: bool,
    /// Do not fold, rewrite or fuse the nodes of these operators, such as QuantizeLinear
    #[arg(long = "keep-op", value_name = "OP", value_delimiter = ',')]
    keep_ops: Vec<String>,
    /// Do not fold, rewrite or fuse this node. An unnamed node has the name of its first output
    #[arg(long = "keep-node", value_name = "NAME")]
    keep_nodes: Vec<String>,
    /// Do not apply these rewrites, named as in the report
    #[arg(long = "skip-rewrite", value_name = "NAME", value_delimiter = ',')]
    skip_rewrites: Vec<String>,
    /// Replace each call of a model-local function by its body
    #[arg(long)]
    inline_functions: bool,
    /// Maximum increase in model size, such as 0, 64MiB or unlimited [default: 1 MiB or 1%]
    #[arg(long, value_name = "SIZE")]
    max_growth: Option<MaxGrowth>,
    /// Maximum memory for evaluating constants, including intermediate results [default: 2GiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory_limit)]
    memory_limit: Option<u64>,
    /// Also apply rewrites that move float16 rounding points, which can change rounding on a CPU
    #[arg(long)]
    round_float16: bool,
    /// Also apply fusions that can change rounding, such as BatchNormalization into Conv
    #[arg(long)]
    fuse: bool,
    #[command(flatten)]
    check: CheckFlags,
    /// When to store weights as external data: auto, always (1 KiB or more) or never
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    external_data: ExternalData,
    /// Print the report without writing OUT
    #[arg(short = 'n', long)]
    dry_run: bool,
    /// List the fused nodes, and the reason why each remaining constant node was not folded
    #[arg(long)]
    explain: bool,
}

fn parse_memory_limit(text: &str) -> Result<u64> {
    match text.parse()? {
        MaxGrowth::Bytes(bytes) => Ok(bytes),
        MaxGrowth::Unlimited => Ok(u64::MAX),
        _ => Err(error!(InvalidArgument, "expected a size, such as 512MiB, got {text:?}")),
    }
}

pub(crate) fn run_command(arguments: &FoldArguments) -> Result<CommandOutput> {
    // Open the model first, so that an invalid path or file fails before any runtime download.
    let model = Model::open(&arguments.input_path)?;
    let options = build_options(arguments, &model)?;
    let tolerance = options.get_output_tolerance(&model)?;
    let report = match &arguments.output_path {
        Some(path) => fold_with_progress(model, path, options)?,
        // A dry run without OUT still needs a directory for its spill file.
        None => {
            let directory =
                tempfile::tempdir().map_err(|cause| Error::io(&std::env::temp_dir(), cause))?;
            fold_with_progress(model, &directory.path().join("folded.onnx"), options)?
        }
    };
    print_warnings(report.warnings());
    let output = CommandOutput::new(format_report(&report, tolerance, arguments), json!(report));
    Ok(match &arguments.output_path {
        Some(path) if !arguments.dry_run => output.with_output_file(path),
        _ => output,
    })
}

fn fold_with_progress(model: Model, output_path: &Path, options: FoldOptions) -> Result<Report> {
    let executor = BackgroundExecutor::new();
    let progress = Progress::new();
    let update_progress = progress.make_observer();
    let handle = executor.clone();
    let options = options.on_progress(move |stage, completed, total| match stage {
        // Abort before the commit if ONNX Runtime failed to load, even if no node was evaluated.
        Stage::Saving if completed == total && handle.wait_until_ready().is_err() => {
            ControlFlow::Break(())
        }
        _ => update_progress(stage, completed, total),
    });
    let result = fold_to_file(model, output_path, &executor, &options);
    // A failure to load ONNX Runtime is the root cause of any fold error, so it takes precedence.
    executor.wait_until_ready()?;
    result
}

fn build_options(arguments: &FoldArguments, model: &Model) -> Result<FoldOptions> {
    let FoldArguments { check: check_flags, dim_flags, fuse, .. } = arguments;
    let mut options = FoldOptions::new()
        .max_growth(arguments.max_growth.unwrap_or_default())
        .round_float16(arguments.round_float16)
        .fuse(*fuse)
        .freeze_initializers(arguments.freeze_initializers)
        .inline_functions(arguments.inline_functions)
        .dry_run(arguments.dry_run)
        .check(check_flags.check.unwrap_or(0));
    if let Some(rtol) = check_flags.rtol {
        options = options.rtol(rtol);
    }
    if let Some(atol) = check_flags.atol {
        options = options.atol(atol);
    }
    if let Some(bytes) = arguments.memory_limit {
        options = options.memory_limit(bytes);
    }
    options = options.save(SaveOptions::new().external_data(arguments.external_data));
    for (name, size) in resolve_dims(&dim_flags.dims, &[model]) {
        options = options.dim(name, *size);
    }
    for (name, shape) in dim_flags.resolve_input_shapes(model) {
        options = options.input_dims(name, shape);
    }
    for argument in &arguments.input_values {
        let (name, value) = parse_input_value(model, argument)?;
        options = options.input_value(name, value);
    }
    options = arguments.keep_ops.iter().map(|op| op.trim()).fold(options, FoldOptions::keep_op);
    options = arguments.keep_nodes.iter().fold(options, FoldOptions::keep_node);
    let skipped = arguments.skip_rewrites.iter().map(|name| name.trim());
    options = skipped.fold(options, FoldOptions::skip_rewrite);
    for (name, size) in resolve_dims(&check_flags.check_dims, &[model]) {
        options = options.check_dim(name, *size);
    }
    for (name, value) in load_inputs(&model.inputs(), &check_flags.inputs)? {
        options = options.check_input(name, value);
    }
    Ok(options)
}

fn format_report(report: &Report, tolerance: Tolerance, arguments: &FoldArguments) -> Vec<String> {
    let mut lines: Vec<String> = report.to_string().lines().map(Into::into).collect();
    if arguments.explain {
        lines.extend(format_explanation(report));
    } else if !report.left().is_empty() {
        lines.push(format!("{}; --explain lists the reasons", format_skipped_count(report)));
    }
    lines.extend(report.data_file().map(format_data_file));
    if let Some(difference) = report.largest_difference() {
        let runs = format_count(report.checked(), "run");
        lines.push(if tolerance == Tolerance::BITS {
            format!("outputs are bit-identical in {runs}")
        } else {
            format!("outputs are within the tolerance in {runs}; the largest difference is {difference:.2e}")
        });
    }
    if arguments.dry_run {
        lines.push("dry run: no file was written".into());
    }
    lines
}
