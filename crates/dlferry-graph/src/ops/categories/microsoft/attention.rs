//! Fused attention operators.

use crate::{
    facts::data_type,
    ops::framework::{InferenceContext, Operator, Purity, infer_same_shape},
    symbols::Sym,
};

pub fn find_operator(name: &str) -> Option<Operator> {
    let not_run = Operator::not_run;
    // A kernel may append new keys to the cache input in place.
    let with_cache = Operator::shape_only;
    let with_optional_cache = |shape| {
        not_run(shape).purity(
            |_, output_count| if output_count > 1 { Purity::Unknown } else { Purity::NotRun },
        )
    };
    Some(match name {
        "Attention" => with_optional_cache(infer_attention::<4>),
        "DecoderMaskedSelfAttention" => with_cache(infer_attention::<4>),
        "QAttention" => with_optional_cache(infer_attention::<8>).dtype_from_input(2),
        "PackedAttention" => not_run(infer_packed_attention),
        "MultiHeadAttention" => with_optional_cache(infer_multi_head::<6, 8>),
        "DecoderMaskedMultiHeadAttention" => with_cache(infer_multi_head::<5, 7>),
        "PackedMultiHeadAttention" => not_run(infer_packed_multi_head),
        "GroupQueryAttention" => with_cache(infer_group_query),
        "SparseAttention" => with_cache(infer_sparse_attention),
        "LongformerAttention" => not_run(infer_same_shape),
        "RelativePositionBias" => not_run(infer_position_bias),
        "GatedRelativePositionBias" => not_run(infer_gated_position_bias),
        "RemovePadding" => not_run(infer_remove_padding),
        "RestorePadding" => not_run(infer_restore_padding),
        _ => return None,
    })
}

/// Returns the hidden dimension of the values in the combined query, key and value projection.
fn get_value_hidden_dim(context: &InferenceContext<'_>) -> Option<Sym> {
    match context.get_ints("qkv_hidden_sizes") {
        Some(&[_, _, values]) => Some(values.into()),
        _ => Some(context.symbols.div(context.get_dims_with_rank::<2>(1)?[1], 3)),
    }
}

/// Infers attention with a built-in projection. The input at index `PAST` is the combined key and
/// value cache.
fn infer_attention<const PAST: usize>(context: &mut InferenceContext<'_>) -> Option<()> {
    let dtype = context.outputs.first()?.dtype;
    context.set_output_dtype(1, dtype);
    let [batch, len, _] = context.get_dims_with_rank(0)?;
    let hidden = get_value_hidden_dim(context)?;
    context.set_shape([batch, len, hidden])?;
    let heads = Sym::Known(context.get_int("num_heads")?);
    let total_len = match context.get_input(PAST) {
        None => len,
        Some(_) if context.get_flag("past_present_share_buffer") => {
            context.get_dims_with_rank::<5>(PAST)?[3]
        }
        Some(_) => context.symbols.add(context.get_dims_with_rank::<5>(PAST)?[3], len),
    };
    context.set_output(
        1,
        dtype,
        [2.into(), batch, heads, total_len, context.symbols.div(hidden, heads)],
    );
    Some(())
}

fn infer_packed_attention(context: &mut InferenceContext<'_>) -> Option<()> {
    let [tokens, _] = context.get_dims_with_rank(0)?;
    context.set_shape([tokens, get_value_hidden_dim(context)?])
}

/// Infers multi-head attention whose key cache is the input at index `PAST`. If the input at
/// `PAST_LEN` is present, the cache is preallocated and is updated in place.
fn infer_multi_head<const PAST: usize, const PAST_LEN: usize>(
    context: &mut InferenceContext<'_>,
) -> Option<()> {
    let symbols = context.symbols;
    let dtype = context.get_dtype(0);
    context.set_output_dtype(1, dtype);
    context.set_output_dtype(2, dtype);
    let heads = Sym::Known(context.get_int("num_heads")?);
    let (batch, queries, key_dim) = match *context.get_dims(0)? {
        [batch, len, _, _, head_dim] => (batch, len, head_dim),
        [batch, len, hidden] if context.has_input(1) => (batch, len, symbols.div(hidden, heads)),
        [batch, len, hidden] => (batch, len, symbols.div(hidden, symbols.mul(heads, 3))),
        _ => return None,
    };
    let (mut keys, value_dim) = match (context.get_input(1), context.get_input(2)) {
        (None, _) => (queries, key_dim),
        (Some(_), None) => (context.get_dims_with_rank::<5>(1)?[1], key_dim),
        (Some(_), Some(_)) => match *context.get_dims(2)? {
            [_, len, hidden] => (len, symbols.div(hidden, heads)),
            // Rank-4 keys and values are a cross-attention cache, which the node does not output.
            [_, _, _, head_dim] => {
                return context.set_shape([batch, queries, symbols.mul(heads, head_dim)]);
            }
            _ => return None,
        },
    };
    context.set_shape([batch, queries, symbols.mul(heads, value_dim)])?;
    if context.has_input(PAST) {
        let [_, _, past, _] = context.get_dims_with_rank(PAST)?;
        keys = if context.has_input(PAST_LEN) { past } else { symbols.add(past, keys) };
    }
    context.set_output(1, dtype, [batch, heads, keys, key_dim]);
    context.set_output(2, dtype, [batch, heads, keys, value_dim]);
    if !context.has_input(PAST_LEN) {
        context.set_output(3, dtype, [batch, heads, queries, keys]);
    }
    Some(())
}

fn infer_packed_multi_head(context: &mut InferenceContext<'_>) -> Option<()> {
    match *context.get_dims(0)? {
        [tokens, heads, _, head_dim] => {
            context.set_shape([tokens, context.symbols.mul(heads, head_dim)])
        }
        [tokens, _] => context.set_shape([tokens, context.get_dims_with_rank::<2>(2)?[1]]),
        _ => None,
    }
}

/// Sets the first output of grouped-query attention, and returns the head dimension.
fn set_group_query_output(context: &mut InferenceContext<'_>) -> Option<Sym> {
    let cache = context.get_dtype(if context.has_input(3) { 3 } else { 0 });
    context.set_output_dtype(1, cache);
    context.set_output_dtype(2, cache);
    let [batch, len, hidden] = context.get_dims_with_rank(0)?;
    let heads = context.get_int("num_heads")?;
    let packed_heads = context.get_int("kv_num_heads")?.checked_mul(2)?.checked_add(heads)?;
    let is_packed = !context.has_input(1);
    let head_dim = context.symbols.div(hidden, if is_packed { packed_heads } else { heads });
    context.set_shape([
        batch,
        len,
        if is_packed { context.symbols.mul(head_dim, heads) } else { hidden },
    ])?;
    Some(head_dim)
}

fn infer_group_query(context: &mut InferenceContext<'_>) -> Option<()> {
    let head_dim = set_group_query_output(context)?;
    let [batch, queries, _] = context.get_dims_with_rank(0)?;
    let total_len = context.get_dim_from_input(6);
    let cache = match context.get_input(3) {
        None => [batch, context.get_int("kv_num_heads")?.into(), total_len, head_dim],
        Some(_) => {
            // A cache that is long enough is updated in place. A shorter cache grows.
            let [_, heads, past, head_dim] = context.get_dims_with_rank(3)?;
            let is_ring_buffer = context.get_flag("sliding_window_cache");
            [
                batch,
                heads,
                if is_ring_buffer { past } else { context.symbols.max(past, total_len) },
                head_dim,
            ]
        }
    };
    let dtype = context.outputs.get(1)?.dtype;
    context.set_output(1, dtype, cache);
    context.set_output(2, dtype, cache);
    context.set_output(
        3,
        context.get_dtype(0),
        [batch, context.get_int("num_heads")?.into(), queries, total_len],
    );
    Some(())
}

fn infer_sparse_attention(context: &mut InferenceContext<'_>) -> Option<()> {
    set_group_query_output(context)?;
    context.set_output(1, context.get_dtype(3), context.get_dims(3)?);
    context.set_output(2, context.get_dtype(4), context.get_dims(4)?);
    Some(())
}

fn infer_position_bias(context: &mut InferenceContext<'_>) -> Option<()> {
    let [_, heads] = context.get_dims_with_rank(0)?;
    context.set_shape([
        1.into(),
        heads,
        context.get_dim_from_input(1),
        context.get_dim_from_input(2),
    ])
}

fn infer_gated_position_bias(context: &mut InferenceContext<'_>) -> Option<()> {
    let tokens = context.get_dims(if context.has_input(6) { 6 } else { 0 })?;
    let &[batch, len, ..] = tokens else { return None };
    context.set_shape([batch, context.get_int("num_heads")?.into(), len, len])
}

fn infer_remove_padding(context: &mut InferenceContext<'_>) -> Option<()> {
    let [batch, len, hidden] = context.get_dims_with_rank(0)?;
    context.set_output(1, data_type::INT32, [batch, len]);
    context.set_output(2, data_type::INT32, [context.symbols.add(batch, 1)]);
    context.set_output(3, data_type::INT32, [1.into()]);
    context.set_shape([context.symbols.make_dim(), hidden])
}

fn infer_restore_padding(context: &mut InferenceContext<'_>) -> Option<()> {
    let [_, hidden] = context.get_dims_with_rank(0)?;
    let [batch, len] = context.get_dims_with_rank(1)?;
    context.set_shape([batch, len, hidden])
}
