//! Rules that several operator categories share.

use super::InferenceContext;

/// Copies the shape of the first input to the first output.
pub fn infer_same_shape(context: &mut InferenceContext<'_>) -> Option<()> {
    let input = context.get_input(0)?;
    let output = context.outputs.first_mut()?;
    output.dims = input.dims.clone();
    output.unranked = input.unranked;
    Some(())
}

/// Matches a node as a no-op if its output has the shape of its first input.
pub fn match_unchanged_shape(context: &InferenceContext<'_>) -> Option<usize> {
    context.has_input_shape(0).then_some(0)
}

/// Matches a node as a no-op if it has exactly one input.
pub fn match_single_input(context: &InferenceContext<'_>) -> Option<usize> {
    (context.inputs.len() == 1).then_some(0)
}
