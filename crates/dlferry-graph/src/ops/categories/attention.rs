//! Attention, LinearAttention and RotaryEmbedding.

use crate::{
    ops::framework::{
        Cost, InferenceContext, Operator,
        cost::{self, compute_extent, compute_product},
        infer_same_shape,
    },
    symbols::{InferenceMode, Sym},
};

pub fn find_operator(name: &str) -> Option<Operator> {
    Some(match name {
        "Attention" => Operator::pure(infer_attention).cost(estimate_attention_cost),
        "LinearAttention" => {
            Operator::pure(infer_linear_attention).cost(estimate_linear_attention_cost)
        }
        "RotaryEmbedding" => {
            Operator::pure(infer_same_shape).cost(cost::estimate_temporaries_cost::<1>)
        }
        _ => return None,
    })
}

/// Returns the batch, head count, sequence length and head dimension of the input at `index`. For a
/// rank-3 input, the attribute named `heads` supplies the head count.
fn split_heads(context: &InferenceContext<'_>, index: usize, heads: &str) -> Option<[Sym; 4]> {
    match *context.get_dims(index)? {
        [batch, heads, len, dim] => Some([batch, heads, len, dim]),
        [batch, len, hidden] => {
            let heads = Sym::Known(context.get_int(heads)?);
            Some([batch, heads, len, context.symbols.div(hidden, heads)])
        }
        _ => None,
    }
}

/// Returns the shape of the keys or values at `index`, concatenated with the cache at input `past`.
fn get_present_dims(context: &InferenceContext<'_>, index: usize, past: usize) -> Option<[Sym; 4]> {
    let [batch, heads, mut len, dim] = split_heads(context, index, "kv_num_heads")?;
    if context.has_input(past) {
        len = context.symbols.add(len, context.get_dims_with_rank::<4>(past)?[2]);
    }
    Some([batch, heads, len, dim])
}

/// Returns the batch, head count, query count and key count, including cached keys.
fn get_score_dims(context: &InferenceContext<'_>) -> Option<[Sym; 4]> {
    let [batch, heads, queries, _] = split_heads(context, 0, "q_num_heads")?;
    Some([batch, heads, queries, get_present_dims(context, 1, 4)?[2]])
}

fn infer_attention(context: &mut InferenceContext<'_>) -> Option<()> {
    let [batch, heads, queries, len] = get_score_dims(context)?;
    let keys = get_present_dims(context, 1, 4)?;
    let values = get_present_dims(context, 2, 5)?;
    // ONNX Runtime accepts some mismatched inputs. It then reads a dimension from any of them, or
    // derives the head dimension of the keys or values from their element count.
    let batches_match = batch == keys[0] && batch == values[0];
    let heads_match = keys[1] == values[1];
    let lens_match = keys[2] == values[2];
    let symbols = context.symbols;
    let keep_dim_if = |is_certain: bool, dim: Sym| {
        if is_certain || symbols.mode == InferenceMode::AssumeValid {
            dim
        } else {
            symbols.make_dim()
        }
    };
    let get_head_dim =
        |dims: [Sym; 4]| keep_dim_if(batches_match && heads_match && lens_match, dims[3]);
    let get_cache_dims = |dims: [Sym; 4]| {
        let batch = keep_dim_if(batches_match, dims[0]);
        let heads = keep_dim_if(heads_match, dims[1]);
        let len = keep_dim_if(lens_match, dims[2]);
        [batch, heads, len, get_head_dim(dims)]
    };
    context.set_output(1, context.get_dtype(1), get_cache_dims(keys));
    context.set_output(2, context.get_dtype(2), get_cache_dims(values));
    let scores = [keep_dim_if(batches_match, batch), heads, queries, keep_dim_if(lens_match, len)];
    context.set_output(3, context.get_dtype(0), scores);
    let batch = keep_dim_if(batches_match, batch);
    match context.get_dims(0)?.len() {
        3 => context.set_shape([batch, queries, symbols.mul(heads, get_head_dim(values))]),
        _ => context.set_shape([batch, heads, queries, get_head_dim(values)]),
    }
}

fn estimate_attention_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    let scores = compute_extent(&get_score_dims(context)?)?;
    let [.., key_dim] = split_heads(context, 1, "kv_num_heads")?;
    let [.., value_dim] = split_heads(context, 2, "kv_num_heads")?;
    let depth = compute_extent(&[key_dim])?.saturating_add(compute_extent(&[value_dim])?);
    let cost = Cost::from_multiply_adds(context, scores.saturating_mul(depth));
    Some(cost.with_memory(compute_product([scores, 2, context.get_element_bytes()])))
}

fn infer_linear_attention(context: &mut InferenceContext<'_>) -> Option<()> {
    let [batch, query_heads, len, key_dim] = split_heads(context, 0, "q_num_heads")?;
    let has_value_heads = context.get_flag("v_num_heads");
    let value_heads = if has_value_heads { "v_num_heads" } else { "kv_num_heads" };
    let [_, value_heads, _, value_dim] = split_heads(context, 2, value_heads)?;
    let state = context.get_dtype(if context.has_input(3) { 3 } else { 0 });
    context.set_output(1, state, [batch, value_heads, key_dim, value_dim]);
    context.set_output(2, state, [batch, len, value_heads, key_dim, value_dim]);
    let heads = if has_value_heads { value_heads } else { query_heads };
    context.set_shape([batch, len, context.symbols.mul(heads, value_dim)])
}

/// Estimates the cost of updating the whole state once per token.
fn estimate_linear_attention_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    let [_, _, len, key_dim] = split_heads(context, 0, "q_num_heads")?;
    let steps = context.get_output_extent()?.saturating_mul(compute_extent(&[key_dim])?);
    let state = steps / compute_extent(&[len])?;
    Some(Cost::from_steps(steps).with_memory(compute_product([
        state,
        4,
        context.get_element_bytes(),
    ])))
}
