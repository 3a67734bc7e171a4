//! The check of a fold: the folded model must produce the same outputs as the original.

use std::{cell::Cell, path::Path};

use dlferry_bridge::{Result, Value, bail};
use dlferry_codec::Model;
use dlferry_graph::protos::decode_text;
use foldhash::HashSet;

use super::{
    inputs::Inputs,
    runner::{Feeds, Runnable, cast_floats, check_output_count},
};
use crate::{Executor, FoldOptions, Report, Stage};

/// Runs both models on the same inputs, and records the result in `report`. `before` has no fixed
/// dimensions applied. If `file` is given, it contains `after` with seeds added, and is run
/// instead.
pub fn check_outputs(
    before: &Model,
    after: &Model,
    file: Option<&Path>,
    executor: &dyn Executor,
    options: &FoldOptions,
    report: &mut Report,
) -> Result<()> {
    let tolerance = options.get_output_tolerance(before)?;
    let mut inputs = Inputs::new(before, after, &options.check, options.memory_limit)?;
    let run_count = inputs.get_run_count();
    // Each run has two steps, one for each model.
    let step = Cell::new(0);
    let report_progress =
        || options.report_progress(Stage::Checking, step.get(), run_count.saturating_mul(2));
    inputs.on_attempt = Some(&report_progress);
    let hint = &inputs.format_hint("the original model");
    let original = Runnable::new(before)?;
    let mut strategies = inputs.list_strategies();
    let mut largest = 0f64;
    for run in 0..run_count {
        step.set(2 * run);
        let (feeds, expected) =
            original.run_with_accepted_inputs(executor, &inputs, &mut strategies, run, hint)?;
        step.set(2 * run + 1);
        report_progress()?;
        let actual = run_folded_model(after, file, executor, &feeds);
        let actual = actual.map_err(|error| error.context("the folded model fails"))?;
        for ((output, expected), actual) in before.outputs().iter().zip(&expected).zip(&actual) {
            let difference = tolerance.compare(actual, expected)?;
            largest = largest.max(difference.largest());
            if difference.mismatch().is_some() {
                let (name, summary) = (output.name(), difference.format_summary());
                bail!(Runtime, "check {} failed: output {name:?} {summary}", run + 1);
            }
        }
    }
    report.checked = run_count;
    report.largest_difference = Some(largest);
    Ok(())
}

fn run_folded_model(
    folded: &Model,
    file: Option<&Path>,
    executor: &dyn Executor,
    feeds: &Feeds,
) -> Result<Vec<Value>> {
    let Some(file) = file else { return Runnable::new(folded)?.run_model(executor, feeds) };
    let declared = folded.inputs();
    let mut inputs = Vec::new();
    let all_inputs = folded.proto().graph.iter().flat_map(|graph| &graph.input);
    let names: HashSet<&str> = all_inputs.map(|input| decode_text(&input.name)).collect();
    for (name, value) in feeds.iter().filter(|(name, _)| names.contains(&**name)) {
        let input = declared.iter().find(|input| input.name() == name);
        let cast = input.map(|input| cast_floats(value, input.value_type())).transpose()?;
        inputs.push((&**name, cast.unwrap_or_else(|| value.clone())));
    }
    match executor.run_file(file, &inputs) {
        Some(result) => check_output_count(result?, folded.outputs().len()),
        None => Runnable::new(&Model::open(file)?)?.run_model(executor, feeds),
    }
}
