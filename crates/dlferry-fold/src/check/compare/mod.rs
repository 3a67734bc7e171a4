//! Compares two arbitrary models, or two [`checkpoints`].
//!
//! [`structure`] compares their contents, using the node descriptions from [`nodes`]. With a check,
//! [`outputs`] runs both models, and after a mismatch [`first_node`] locates its origin.
//! [`coverage`] finds the [`changed_weights`] that the runs did not exercise.

mod changed_weights;
mod checkpoints;
mod comparison;
mod coverage;
mod first_node;
mod nodes;
mod options;
mod outputs;
mod structure;

pub use checkpoints::{compare_weights, is_checkpoint};
pub use comparison::{Change, Comparison, Part};
use dlferry_bridge::{Error, Result, bail};
use dlferry_codec::{Model, internal::edit_all_nodes, proto::AttributeProto};
use dlferry_graph::{
    errors::add_model_path,
    protos::{is_constant_node, to_constant_tensor},
};
pub use first_node::DifferingNode;
pub use options::CompareOptions;

use crate::Executor;

/// The indices of the two models in every pair.
const FIRST: usize = 0;
const SECOND: usize = 1;

/// Compares the interfaces, nodes and weights of two models and, if `options` requests a check,
/// their outputs on the same inputs. Only the check needs `executor`.
///
/// A difference is not an error; see [`Comparison::matches`].
///
/// # Errors
///
/// - `InvalidArgument` if a tolerance or dimension is invalid, or a check has no `executor`.
/// - `Name` if `options` has an unknown input or dimension.
/// - `Malformed` if a model has no graph or an invalid weight.
/// - `Io` if a weight cannot be read, or with `Interrupted` if the progress callback stops the
///   comparison.
/// - The executor's error, if it is [fatal](Executor) or `first` cannot be run.
pub fn compare(
    first: &Model,
    second: &Model,
    executor: Option<&dyn Executor>,
    options: &CompareOptions,
) -> Result<Comparison> {
    options.get_tolerance()?;
    let models = [first, second].map(convert_constants_to_tensors);
    let models = models.each_ref();
    let mut comparison = structure::compare_structure(models, options)?;
    if options.has_check() {
        let Some(executor) = executor else {
            bail!(InvalidArgument, "a check needs an executor, but `executor` is None")
        };
        let results = outputs::compare_outputs(models, &comparison.changes, executor, options)?;
        for change in comparison.changes.iter_mut().filter(|change| change.part == Part::Weight) {
            if let Some(difference) = results.unexercised_weights.get(&change.name) {
                change.difference.insert(difference.clone()).mark_unexercised();
            }
        }
        comparison.results = Some(results);
    }
    Ok(comparison)
}

/// Returns a copy of `model` in which each Constant node has a tensor, so that `value_floats`
/// counts as a weight.
fn convert_constants_to_tensors(model: &Model) -> Model {
    let mut model = model.clone();
    edit_all_nodes(model.proto_mut(), &mut |node| {
        if is_constant_node(node)
            && let [attribute] = &mut node.attribute[..]
            && attribute.t.is_none()
            && let Ok(tensor) = to_constant_tensor(attribute.clone())
        {
            *attribute = AttributeProto::tensor("value", tensor);
        }
    });
    model
}

/// Prefixes `error` with the path of `models[side]`, or with "the first model" or "the second
/// model".
fn add_model_context(models: [&Model; 2], side: usize, error: Error) -> Error {
    match models[side].path() {
        Some(_) => add_model_path(models[side], error),
        None => error.context(["the first model", "the second model"][side]),
    }
}
