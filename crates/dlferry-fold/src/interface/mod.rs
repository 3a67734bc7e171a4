//! Edits the interface of a model before it is folded.
//!
//! | module | purpose |
//! |---|---|
//! | [`shapes`] | writes the requested dimensions into the input declarations |
//! | [`values`] | converts inputs to constants: fixed values, and frozen initializers |
//! | [`inline`] | inlines the calls of model-local functions |
//! | [`resize`], [`reshape_layout`] | adapt the graph to fixed input dimensions that were replaced |
//! | [`stale_constants`] | finds the constants that may be an old dimension, and cannot be resized |

mod inline;
mod reshape_layout;
mod resize;
mod shapes;
mod stale_constants;
mod values;

use dlferry_bridge::{Error, Result, Value, bail};
use dlferry_codec::{Model, proto::ValueInfoProto};
use dlferry_graph::{
    errors::is_fatal,
    protos::{check_initializers, decode_text},
};
pub use values::count_overridable_initializers;

use crate::{Executor, FoldOptions, Report, check::samples::check_samples};

/// The model and the additional inputs with which a check computes the expected outputs.
pub struct Reference {
    pub model: Model,
    /// The values of the inputs of `model` that are constants in the folded model.
    pub fixed_inputs: Vec<(String, Value)>,
}

/// Applies the interface options to `model`.
///
/// The returned reference is the original model, unless a fixed dimension is replaced. The original
/// cannot run on such inputs, so the reference is then the resized model, which has been checked
/// against it.
pub fn edit_interface(
    model: &mut Model,
    executor: &dyn Executor,
    options: &FoldOptions,
    report: &mut Report,
) -> Result<Reference> {
    let mut reference = Reference { model: model.clone(), fixed_inputs: Vec::new() };
    let Some(graph) = model.proto().graph.as_ref().filter(|_| options.edits_interface()) else {
        return Ok(reference);
    };
    check_initializers(model.proto())?;
    let mut inputs = graph.input.clone();
    let replaced_dims = shapes::declare_dims(&mut inputs, options)?;
    reference.fixed_inputs = values::convert_values(&mut inputs, options, &replaced_dims)?;
    values::bind_values(model.proto_mut(), &reference.fixed_inputs)?;
    let original = model.clone();
    if options.freeze_initializers {
        values::freeze_initializers(model.proto_mut());
    }
    let graph = model.proto_mut().graph.get_or_insert_default();
    for (name, _) in &options.check.inputs {
        let has_name = |input: &ValueInfoProto| decode_text(&input.name) == name;
        if inputs.iter().any(has_name) && !graph.input.iter().any(has_name) {
            bail!(InvalidArgument, "check input {name:?} is a constant in the folded model");
        }
    }
    shapes::replace_inputs(graph, inputs);
    if options.inline_functions {
        inline::inline_functions(model, executor, &options.controls, report)?;
    }
    if replaced_dims.is_empty() {
        return Ok(reference);
    }

    resize::resize_model(model, &replaced_dims)?;
    check_samples(&original, model, &replaced_dims, executor, options, report)
        .map_err(|error| add_resize_hints(model, error))?;
    shapes::fix_replaced_dims(model.proto_mut().graph.get_or_insert_default(), &replaced_dims)?;
    Ok(Reference { model: model.clone(), fixed_inputs: Vec::new() })
}

/// Adds the options to `error` that would let more constants of `model` be resized.
fn add_resize_hints(model: &Model, mut error: Error) -> Error {
    if is_fatal(&error) {
        return error;
    }
    if !model.proto().functions.is_empty() {
        error =
            error.context("functions are resized only with inline_functions (--inline-functions)");
    }
    if count_overridable_initializers(model.proto()) > 0 {
        error = error.context(
            "initializers that are inputs are resized only with freeze_initializers (--freeze-initializers)",
        );
    }
    error
}
