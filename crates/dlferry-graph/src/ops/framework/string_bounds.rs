//! Bounds the length of output strings, so that the constant folder can bound an output's memory.

use super::InferenceContext;
use crate::facts::{Contents, Fact, StringBounds, data_type};

/// The maximum length of a number that Cast converts to a string.
const MAX_NUMBER_LEN: u64 = 32;

/// Whether an input element may occur more than once in the output.
#[derive(Clone, Copy)]
pub enum Repetition {
    Possible,
    Never,
}

/// Bounds each string output that the operator's shape rule left unbounded. Every output string
/// originates from an input, an attribute or a formatted number.
pub fn infer_string_bounds(context: &mut InferenceContext<'_>, repetition: Repetition) {
    let is_unbounded = |output: &Fact| {
        output.dtype == data_type::STRING && matches!(output.contents, Contents::Unknown)
    };
    if !context.outputs.iter().any(is_unbounded) {
        return;
    }
    let Some(sources) = compute_source_bounds(context) else { return };
    for output in context.outputs.iter_mut().filter(|output| is_unbounded(output)) {
        let Some(len) = output.get_element_count() else { continue };
        let max_total = sources.longest.saturating_mul(len as u64);
        let total = match repetition {
            Repetition::Possible => max_total,
            Repetition::Never => max_total.min(sources.total),
        };
        output.contents = Contents::Strings(StringBounds { total, ..sources });
    }
}

fn compute_source_bounds(context: &InferenceContext<'_>) -> Option<StringBounds> {
    let mut bounds = StringBounds { longest: MAX_NUMBER_LEN, total: 0 };
    for input in context.inputs.iter().flatten() {
        if matches!(input.dtype, data_type::STRING | data_type::UNDEFINED) {
            let input_bounds = input.string_bounds()?;
            bounds.longest = bounds.longest.max(input_bounds.longest);
            bounds.total = bounds.total.saturating_add(input_bounds.total);
        }
    }
    for attribute in &context.node.attribute {
        let tensor_strings = attribute.t.iter().flat_map(|tensor| &tensor.string_data);
        for string in attribute.s.iter().chain(&attribute.strings).chain(tensor_strings) {
            bounds.longest = bounds.longest.max(string.len() as u64);
        }
    }
    Some(bounds)
}
