//! Operators on strings.

use super::elementwise::infer_broadcast;
use crate::{
    facts::{Contents, STRING_BYTES, StringBounds, data_type},
    ops::framework::{Cost, InferenceContext, Operator, cost::compute_product, infer_same_shape},
    symbols::Sym,
};

pub fn find_operator(name: &str) -> Option<Operator> {
    Some(match name {
        "StringConcat" => Operator::pure(infer_string_concat),
        "RegexFullMatch" => {
            Operator::pure(infer_same_shape).dtype(data_type::BOOL).cost(estimate_regex_cost)
        }
        "StringNormalizer" => Operator::pure(infer_string_normalizer).sized_by_data(),
        "StringSplit" => {
            Operator::pure(infer_string_split).sized_by_data().cost(estimate_split_cost)
        }
        "TfIdfVectorizer" => Operator::pure(infer_tf_idf_vectorizer)
            .dtype(data_type::FLOAT)
            .cost(estimate_ngram_cost),
        _ => return None,
    })
}

fn infer_string_concat(context: &mut InferenceContext<'_>) -> Option<()> {
    infer_broadcast(context)?;
    let len = context.outputs[0].get_element_count()? as u64;
    let mut bounds = StringBounds::default();
    for input in context.inputs.iter().flatten() {
        let input_bounds = input.string_bounds()?;
        let repeats = len.div_ceil(input.get_element_count()?.max(1) as u64);
        bounds.longest = bounds.longest.saturating_add(input_bounds.longest);
        bounds.total = bounds.total.saturating_add(input_bounds.total.saturating_mul(repeats));
    }
    context.outputs[0].contents = Contents::Strings(bounds);
    Some(())
}

fn estimate_regex_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    let pattern_len = context.get_string("pattern")?.len() as u64;
    Some(Cost::from_steps(context.get_input(0)?.string_bounds()?.total.saturating_mul(pattern_len)))
}

fn infer_string_normalizer(context: &mut InferenceContext<'_>) -> Option<()> {
    let mut dims = context.get_dims(0)?.to_vec();
    *dims.last_mut()? = context.symbols.make_dim();
    context.set_shape(dims)
}

fn infer_string_split(context: &mut InferenceContext<'_>) -> Option<()> {
    context.set_output_dtype(1, data_type::INT64);
    let dims = context.get_dims(0)?;
    context.set_output(1, data_type::INT64, dims);
    context.set_shape([dims, &[context.symbols.make_dim()]].concat())
}

/// Estimates the output memory. Every row is padded to the maximum substring count of any input
/// string.
fn estimate_split_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    let bounds = context.get_input(0)?.string_bounds()?;
    let max_splits = context
        .get_int("maxsplit")
        .and_then(|max_splits| u64::try_from(max_splits).ok())
        .unwrap_or(u64::MAX);
    let max_parts = bounds.longest.min(max_splits).saturating_add(1);
    let padded_bytes = compute_product([context.get_input_extent(0)?, max_parts, STRING_BYTES]);
    Some(Cost::from_memory(padded_bytes.saturating_add(bounds.total)))
}

fn infer_tf_idf_vectorizer(context: &mut InferenceContext<'_>) -> Option<()> {
    let columns = context.get_ints("ngram_indexes")?.iter().max()?.checked_add(1)?;
    match *context.get_dims(0)? {
        [_] => context.set_shape([Sym::Known(columns)]),
        [rows, _] => context.set_shape([rows, Sym::Known(columns)]),
        _ => None,
    }
}

fn estimate_ngram_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    let skips = context.get_int("max_skip_count")?.unsigned_abs().saturating_add(1);
    let max_gram_length = context.get_int("max_gram_length")?.unsigned_abs();
    Some(Cost::from_steps(compute_product([
        context.get_input_extent(0)?,
        skips,
        max_gram_length,
        8,
    ])))
}
