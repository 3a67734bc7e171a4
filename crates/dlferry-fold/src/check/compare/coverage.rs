//! Finds the changed weights that the runs of a check did not exercise.
//!
//! Matching outputs prove nothing about a row that no index selected, or about a weight in an
//! untaken branch. A change is exercised only if reverting it changes an output of some run. A
//! change to a table never counts as exercised, since a run reads only some rows.

use dlferry_bridge::{Result, Value};
use dlferry_codec::Model;
use dlferry_graph::errors::is_fatal;

use super::{CompareOptions, changed_weights::ChangedWeight};
use crate::{
    Executor, Stage, Tolerance,
    check::runner::{Feeds, Runnable},
};

/// Removes each of `weights` whose change affects `outputs`, the result of `model` on `feeds`, by
/// more than `tolerance`.
pub fn remove_exercised_weights(
    weights: &mut Vec<ChangedWeight>,
    model: &Model,
    feeds: &Feeds,
    outputs: &[Value],
    tolerance: Tolerance,
    executor: &dyn Executor,
    options: &CompareOptions,
) -> Result<()> {
    let affects_outputs = |weight: &ChangedWeight| -> Result<bool> {
        let mut reverted = model.clone();
        // A sparse weight cannot be replaced, so its change stays unverified.
        if weight.reverted.as_ref().is_none_or(|v| reverted.replace(&weight.name, v).is_err()) {
            return Ok(false);
        }
        let reverted_outputs = match Runnable::new(&reverted)?.run_model(executor, feeds) {
            Err(error) if !is_fatal(&error) => return Ok(true),
            result => result?,
        };
        for (actual, expected) in reverted_outputs.iter().zip(outputs) {
            if tolerance.compare(actual, expected)?.mismatch().is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    };
    let weight_count = weights.len();
    for (index, weight) in std::mem::take(weights).into_iter().enumerate() {
        options.report_progress(Stage::Checking, index, weight_count)?;
        if !affects_outputs(&weight)? {
            weights.push(weight);
        }
    }
    Ok(())
}
