//! The inputs whose elements are lengths, which a kernel requires to agree with its other inputs.

use super::InferenceContext;
use crate::{
    protos::{NodeExt, decode_text},
    symbols::Sym,
};

/// The number of tokens that a generation operator appends to its prompt in a check.
const GENERATED_TOKENS: i64 = 4;

/// Returns the index of each such input of a node, with a valid value for its elements.
pub fn list_length_inputs(context: &InferenceContext<'_>) -> Option<Vec<(usize, Sym)>> {
    if decode_text(&context.node.domain) != "com.microsoft" {
        return None;
    }
    let symbols = context.symbols;
    match context.node.op() {
        "GroupQueryAttention" => {
            let [batch, queries, _] = context.get_dims_with_rank(0)?;
            let total = match context.get_dims_with_rank(3) {
                None => queries,
                // A cache of fixed length is a buffer that includes the new tokens.
                Some([_, _, past @ Sym::Known(_), _]) => symbols.max(past, queries),
                Some([_, _, past, _]) => symbols.add(past, queries),
            };
            // The head dimension of a cache may be dynamic, because quantization changes it.
            let heads = context.get_int("num_heads")?;
            if let Some(&[_, _, hidden]) = context.get_output_dims() {
                for index in
                    [3, 4].into_iter().filter(|&i| context.get_dtype(i) == context.get_dtype(0))
                {
                    let Some([.., head_dim]) = context.get_dims_with_rank::<4>(index) else {
                        continue;
                    };
                    symbols.require_equal(head_dim, symbols.div(hidden, heads));
                }
            }
            if total != queries {
                // After the first prompt, either the batch or the number of new tokens must be 1.
                let product = symbols.mul(symbols.sub(batch, 1), symbols.sub(queries, 1));
                symbols.require_equal(product, Sym::Known(0));
            }
            Some(vec![(5, symbols.sub(total, 1)), (6, total)])
        }
        name @ ("BeamSearch" | "WhisperBeamSearch" | "GreedySearch" | "Sampling") => {
            // Whisper's first input contains audio features, and its prompt is a later input.
            let prompt = context.get_dims_with_rank(0).or_else(|| context.get_dims_with_rank(10));
            let prompt_len = prompt.map_or(Sym::Known(1), |[_, len]| len);
            // `max_length`, `min_length`, `num_beams` and `num_return_sequences`.
            let values = [symbols.add(prompt_len, GENERATED_TOKENS), 1.into(), 2.into(), 1.into()];
            let count = if name.ends_with("BeamSearch") { 4 } else { 2 };
            Some((1..=count).zip(values).collect())
        }
        _ => None,
    }
}
