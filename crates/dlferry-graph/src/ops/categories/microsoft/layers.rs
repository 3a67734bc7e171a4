//! Fused activations, normalizations, embeddings and matrix products.

use crate::{
    facts::data_type,
    ops::{
        categories::{
            convolution::{estimate_conv_cost, infer_conv},
            matmul::{estimate_gemm_cost, infer_gemm, infer_matmul, set_matmul_shape},
        },
        framework::{Cost, InferenceContext, Operator, cost, infer_same_shape},
    },
    symbols::Sym,
};

pub fn find_operator(name: &str) -> Option<Operator> {
    let not_run = Operator::not_run;
    Some(match name {
        "BiasGelu" | "FastGelu" | "Gelu" | "QuickGelu" => {
            Operator::pure(infer_same_shape).cost(cost::estimate_temporaries_cost::<2>)
        }
        "BiasAdd" | "BiasSoftmax" => not_run(infer_same_shape),
        "GroupNorm" | "MRotaryEmbedding" | "MoE" | "RotaryEmbedding" => not_run(infer_same_shape),
        "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization" => {
            not_run(infer_skip_norm::<3>)
        }
        "SkipGroupNorm" => not_run(infer_skip_norm::<1>),
        "EmbedLayerNormalization" => not_run(infer_embed_layer_norm).dtype_from_input(2),
        "GemmaRotaryEmbedding" => not_run(infer_gemma_rotary_embedding).dtype_from_input(1),
        "BiasSplitGelu" => not_run(infer_bias_split_gelu),
        "FusedMatMul" | "TransposeMatMul" => {
            Operator::pure(infer_transposed_matmul).cost(estimate_transposed_matmul_cost)
        }
        "FusedMatMulActivation" => not_run(infer_transposed_matmul),
        "GemmFastGelu" => not_run(infer_matmul::<1>),
        "FusedGemm" => Operator::pure(infer_gemm).cost(estimate_gemm_cost),
        "FusedConv" => Operator::pure(infer_conv::<1>).cost(estimate_conv_cost::<1>),
        _ => return None,
    })
}

/// Infers a normalization with a skip connection. The output at index `SUM` is the input plus the
/// skip. The outputs in `1..SUM` contain statistics, which not every kernel writes.
fn infer_skip_norm<const SUM: usize>(context: &mut InferenceContext<'_>) -> Option<()> {
    for index in 1..SUM {
        context.set_output_dtype(index, data_type::FLOAT);
    }
    infer_same_shape(context)?;
    context.set_fact(SUM, context.outputs[0].clone());
    Some(())
}

pub fn infer_embed_layer_norm(context: &mut InferenceContext<'_>) -> Option<()> {
    let [batch, len] = context.get_dims_with_rank(0)?;
    let [_, hidden] = context.get_dims_with_rank(2)?;
    context.set_output(1, data_type::INT32, [batch]);
    context.set_output(2, context.get_dtype(2), [batch, len, hidden]);
    context.set_shape([batch, len, hidden])
}

fn infer_gemma_rotary_embedding(context: &mut InferenceContext<'_>) -> Option<()> {
    context.set_output(1, context.get_dtype(1), context.get_dims(3)?);
    context.set_shape(context.get_dims(1)?)
}

fn infer_bias_split_gelu(context: &mut InferenceContext<'_>) -> Option<()> {
    let [batch, len, hidden] = context.get_dims_with_rank(0)?;
    context.set_shape([batch, len, context.symbols.div(hidden, 2)])
}

fn infer_transposed_matmul(context: &mut InferenceContext<'_>) -> Option<()> {
    let get_operand_dims = |index, batch_flag, flag| -> Option<Vec<Sym>> {
        let mut dims = context.get_dims(index)?.to_vec();
        if context.get_flag(batch_flag) {
            // The first axis is the row axis, and the axes between it and the last are batch axes.
            let (_, leading_dims) = dims.split_last_mut()?;
            if leading_dims.len() < 2 {
                return None;
            }
            leading_dims.rotate_left(1);
        }
        if context.get_flag(flag) {
            dims.last_chunk_mut::<2>()?.reverse();
        }
        Some(dims)
    };
    let left = get_operand_dims(0, "transBatchA", "transA")?;
    let right = get_operand_dims(1, "transBatchB", "transB")?;
    set_matmul_shape(context, &left, &right)
}

/// Estimates the cost with the largest dimension of the first operand as a bound on the inner
/// dimension.
fn estimate_transposed_matmul_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    let inner_dim = context.get_input(0)?.shape()?.into_iter().max()?.unsigned_abs();
    let cost =
        Cost::from_multiply_adds(context, context.get_output_extent()?.saturating_mul(inner_dim));
    Some(cost.with_memory(cost::estimate_temporaries_cost::<1>(context)?.memory))
}
