//! Runs two models on the same inputs, and compares their outputs by name.

use std::cell::Cell;

use dlferry_bridge::{Result, Scalar, Value};
use dlferry_codec::Model;
use dlferry_graph::errors::{format_more_suffix, is_fatal};
use foldhash::{HashMap, HashSet};

use super::{
    Change, CompareOptions, FIRST, SECOND, add_model_context,
    changed_weights::find_changed_weights, comparison::CheckResults,
    coverage::remove_exercised_weights, first_node,
};
use crate::{
    Difference, Executor, Stage, Tolerance,
    check::{inputs::Inputs, runner::Runnable},
    options::MEMORY_LIMIT,
};

pub fn compare_outputs(
    models: [&Model; 2],
    changes: &[Change],
    executor: &dyn Executor,
    options: &CompareOptions,
) -> Result<CheckResults> {
    let [first, second] = models;
    let names = models
        .map(|model| model.outputs().iter().map(|info| info.name().to_owned()).collect::<Vec<_>>());
    let mut seen = HashSet::default();
    let unique_names = names.iter().flatten().filter(|&name| seen.insert(name));
    let outputs = unique_names.map(|name| (name.clone(), Difference::default())).collect();
    let mut results = CheckResults { outputs, ..CheckResults::default() };
    if let (Some(first_only), Some(second_only)) =
        (find_unshared_input(first, second), find_unshared_input(second, first))
    {
        results.mark_all_incomparable(&format!(
            "the models cannot run on the same inputs: only the first has {first_only:?}, and only the second {second_only:?}"
        ));
        return Ok(results);
    }

    let mut inputs = Inputs::new(first, second, &options.runs, MEMORY_LIMIT)?;
    // Each run has two steps, one for each model.
    let (step, run_count) = (Cell::new(0), inputs.get_run_count());
    let report_progress =
        || options.report_progress(Stage::Checking, step.get(), run_count.saturating_mul(2));
    inputs.on_attempt = Some(&report_progress);
    let hint = &inputs.format_hint("this model");
    let make_runnable = |side: usize| {
        Runnable::new(models[side]).map_err(|error| add_model_context(models, side, error))
    };
    let (first_runnable, second_runnable) = (make_runnable(FIRST)?, make_runnable(SECOND)?);
    let tolerance = options.get_output_tolerance(models)?;
    let mut meaningful_outputs = HashSet::default();
    let mut strategies = inputs.list_strategies();
    let mut changed_weights = Vec::new();
    for run in 0..run_count {
        step.set(2 * run);
        let result =
            first_runnable.run_with_accepted_inputs(executor, &inputs, &mut strategies, run, hint);
        let (feeds, expected) = result.map_err(|error| add_model_context(models, FIRST, error))?;
        results.run_count += 1;
        step.set(2 * run + 1);
        report_progress()?;
        let second_outputs = match second_runnable.run_model(executor, &feeds) {
            Err(error) if !is_fatal(&error) => {
                results.mark_all_incomparable(&format!(
                    "the second model fails: {}",
                    error.to_string().trim()
                ));
                break;
            }
            result => result?,
        };
        let expected: HashMap<&String, Value> = names[FIRST].iter().zip(expected).collect();
        let actual: HashMap<&String, &Value> = names[SECOND].iter().zip(&second_outputs).collect();
        let mut mismatched = Vec::new();
        for (name, total) in &mut results.outputs {
            let Some((actual, expected)) = actual.get(name).zip(expected.get(name)) else {
                let owner = if actual.contains_key(name) { "second" } else { "first" };
                *total =
                    Difference::new_incomparable(format!("only the {owner} model has this output"));
                continue;
            };
            let difference = tolerance.compare(actual, expected)?;
            total.add_part(difference, format_args!("run {}", run + 1));
            if has_number(expected) {
                meaningful_outputs.insert(name.clone());
            }
            if total.mismatch().is_some() {
                mismatched.push(name.clone());
            }
        }
        if !mismatched.is_empty() {
            results.first_node = first_node::find_first_differing_node(
                models,
                &mismatched,
                &feeds,
                executor,
                options,
            )?;
            break;
        }
        if run == 0 {
            changed_weights =
                find_changed_weights(models, changes, &feeds, executor, options.get_tolerance()?)?;
        }
        remove_exercised_weights(
            &mut changed_weights,
            second,
            &feeds,
            &second_outputs,
            // A weight change is not a rounding error, even within the default tolerance.
            if options.has_default_tolerance() { tolerance } else { Tolerance::BITS },
            executor,
            options,
        )?;
    }
    if results.outputs.iter().all(|(_, difference)| difference.mismatch().is_none()) {
        results.unexercised_weights =
            changed_weights.into_iter().map(|weight| (weight.name, weight.difference)).collect();
    }
    let is_inconclusive = |(name, difference): &&(String, Difference)| {
        difference.mismatch().is_none() && !meaningful_outputs.contains(name)
    };
    let mut inconclusive = results.outputs.iter().filter(is_inconclusive);
    if let Some((name, _)) = inconclusive.next() {
        results.warnings.push(format!(
            "the result {name:?}{} was empty or all NaN, so its match is inconclusive: pass inputs to the check",
            format_more_suffix(inconclusive.count())
        ));
    }
    Ok(results)
}

/// Returns false only if `value` is a tensor that is empty or all NaN.
fn has_number(value: &Value) -> bool {
    let Value::Tensor(tensor) = value else { return true };
    let is_number = |element| !matches!(element, Scalar::Float(number) if number.is_nan());
    tensor.scalars().is_ok_and(|mut elements| elements.any(is_number))
}

impl CheckResults {
    /// Marks every output as incomparable because of `cause`.
    fn mark_all_incomparable(&mut self, cause: &str) {
        for (_, difference) in &mut self.outputs {
            *difference = Difference::new_incomparable(cause.into());
        }
    }
}

/// Returns the name of an input that `model` requires and `other` does not.
fn find_unshared_input(model: &Model, other: &Model) -> Option<String> {
    let other_inputs = other.inputs();
    let names: HashSet<&str> = other_inputs.iter().map(|info| info.name()).collect();
    model.inputs().iter().map(|info| info.name()).find(|name| !names.contains(name)).map(Into::into)
}
