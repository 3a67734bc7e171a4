//! `dlferry diff`.

use std::path::PathBuf;

use dlferry::{
    Model, OrtExecutor, Result, Weights,
    fold::{CompareOptions, Comparison, Executor, compare, compare_weights, is_checkpoint},
};
use serde_json::json;

use super::runtime::load_runtime;
use crate::{
    arguments::{check::CheckFlags, dims::resolve_dims, inputs::load_inputs},
    console::{CommandOutput, print_warnings},
    progress::Progress,
};

#[derive(clap::Args)]
#[command(
    mut_arg("rtol", |flag| flag.help("Relative tolerance for floating-point values [default: 0, or the rounding error between two dtypes]")),
    mut_arg("atol", |flag| flag.help("Absolute tolerance for floating-point values [default: 0, or the rounding error between two dtypes]"))
)]
pub(crate) struct DiffArguments {
    /// The reference model or checkpoint
    #[arg(value_name = "A")]
    first: PathBuf,
    /// The model or checkpoint to compare with A
    #[arg(value_name = "B")]
    second: PathBuf,
    #[command(flatten)]
    check: CheckFlags,
}

pub(crate) fn run_command(arguments: &DiffArguments) -> Result<CommandOutput> {
    let DiffArguments { first, second, check: flags } = arguments;
    let progress = Progress::new();
    let mut options =
        CompareOptions::new().check(flags.check.unwrap_or(0)).on_progress(progress.make_observer());
    if let Some(rtol) = flags.rtol {
        options = options.rtol(rtol);
    }
    if let Some(atol) = flags.atol {
        options = options.atol(atol);
    }
    let comparison = if is_checkpoint(first) || is_checkpoint(second) {
        compare_weights(&Weights::open(first)?, &Weights::open(second)?, &options)?
    } else {
        compare_models(Model::open(first)?, Model::open(second)?, flags, options)?
    };
    print_warnings(comparison.warnings());
    let lines = comparison.to_string().lines().map(Into::into).collect();
    Ok(CommandOutput {
        succeeded: comparison.matches(),
        ..CommandOutput::new(lines, json!(comparison))
    })
}

fn compare_models(
    first: Model,
    second: Model,
    flags: &CheckFlags,
    mut options: CompareOptions,
) -> Result<Comparison> {
    for (name, size) in resolve_dims(&flags.check_dims, &[&first, &second]) {
        options = options.check_dim(name, *size);
    }
    for (name, value) in load_inputs(&first.inputs(), &flags.inputs)? {
        options = options.check_input(name, value);
    }
    let mut executor = None;
    if options.has_check() {
        load_runtime()?;
        executor = Some(OrtExecutor::new()?);
    }
    let executor = executor.as_ref().map(|executor| executor as &dyn Executor);
    compare(&first, &second, executor, &options)
}
