//! Compares two checkpoints, one pair of tensors at a time.

use std::path::Path;

use dlferry_bridge::{CopyPolicy, Result, bail};
use dlferry_codec::{Format, Model, Weights, internal::WeightTotals};

use super::{Change, CompareOptions, Comparison, FIRST, Part, SECOND, structure};
use crate::{Difference, Stage};

/// Returns true if `path` is a directory or a file of tensors, as opposed to a model.
#[doc(hidden)]
pub fn is_checkpoint(path: &Path) -> bool {
    match Format::detect(path) {
        _ if path.is_dir() => true,
        None | Some(Format::Onnx) => false,
        Some(Format::Pb) => {
            path.is_file() && Model::open(path).is_err() && Weights::open(path).is_ok()
        }
        Some(_) => true,
    }
}

/// Compares the tensors of two checkpoints by name, with one pair in memory at a time.
///
/// [`Comparison::tensors`] has the difference of each tensor. A difference is not an error; see
/// [`Comparison::matches`]. Metadata is ignored.
///
/// # Errors
///
/// - `InvalidArgument` if a tolerance is invalid, or `options` requests a check.
/// - `Io` with `Interrupted` if the progress callback stops the comparison.
/// - The errors of [`Weights::get`].
pub fn compare_weights(
    first: &Weights,
    second: &Weights,
    options: &CompareOptions,
) -> Result<Comparison> {
    let tolerance = options.get_tolerance()?;
    if options.has_check() {
        bail!(InvalidArgument, "a check needs two models to run, but an argument is a checkpoint");
    }
    let checkpoints = [first, second];
    let totals = [WeightTotals::from_weights(first)?, WeightTotals::from_weights(second)?];
    let pairs = pair_names(checkpoints);
    let (mut tensors, mut changes) = (Vec::new(), Vec::new());
    for (index, (name, names)) in pairs.iter().enumerate() {
        options.report_progress(Stage::Checking, index, pairs.len())?;
        let get_type = |side: usize| names[side].map(|name| checkpoints[side].value_type(name));
        let types = [get_type(FIRST).transpose()?, get_type(SECOND).transpose()?];
        let sides = types.each_ref().map(|side| side.as_ref().map(ToString::to_string));
        let difference = match *names {
            [Some(a), Some(b)] if structure::can_compare_types(&types, tolerance) => {
                let expected = first.get(a, CopyPolicy::IfNeeded)?;
                Some(tolerance.compare(&second.get(b, CopyPolicy::IfNeeded)?, &expected)?)
            }
            _ => None,
        };
        let tensor_difference = difference.clone().unwrap_or_else(|| {
            Difference::new_incomparable(match &sides {
                [Some(expected), Some(actual)] => format!("got {actual}, expected {expected}"),
                [Some(expected), None] => format!("only in the first, {expected}"),
                [None, actual] => {
                    format!("only in the second, {}", actual.as_deref().unwrap_or(""))
                }
            })
        });
        // With explicit tolerances, only the values are compared.
        let is_converted = types[FIRST] != types[SECOND] && options.has_default_tolerance();
        if is_converted || tensor_difference.mismatch().is_some() {
            changes.push(Change { part: Part::Weight, name: name.clone(), sides, difference });
        }
        tensors.push((name.clone(), tensor_difference));
    }
    Ok(Comparison {
        counts: vec![(Part::Weight, checkpoints.map(|weights| weights.names().len()))],
        weight_bytes: totals.map(|totals| totals.bytes),
        has_close_weights: tensors.iter().any(|(_, difference)| difference.largest() > 0.0),
        operators: Default::default(),
        changes,
        results: None,
        tensors: Some(tensors),
    })
}

/// Pairs the tensor names. An unnamed tensor, as in an `.npy` file, is paired with the only tensor
/// of the other checkpoint.
fn pair_names(checkpoints: [&Weights; 2]) -> Vec<(String, [Option<&str>; 2])> {
    let lists = checkpoints.map(|weights| Vec::from_iter(weights.names().map(|n| (n.into(), n))));
    if let [[(_, first)], [(_, second)]] = lists.each_ref().map(Vec::as_slice)
        && (first.is_empty() || second.is_empty())
    {
        return vec![(format!("{first}{second}"), [Some(*first), Some(*second)])];
    }
    structure::pair_by_name(lists)
}
