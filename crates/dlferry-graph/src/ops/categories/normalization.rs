//! Normalization operators and the Softmax variants.

use crate::{
    facts::{Fact, data_type},
    ops::framework::{Cost, InferenceContext, Kind, Operator, Purity, cost, infer_same_shape},
    symbols::Sym,
};

/// The input index of BatchNormalization's running mean. The running variance is the next input.
const RUNNING_MEAN: u8 = 3;

pub fn find_operator(name: &str) -> Option<Operator> {
    let shape_preserving = Operator::pure(infer_same_shape);
    Some(match name {
        "Softmax" | "LogSoftmax" => shape_preserving.quiets_nans().cost(estimate_softmax_cost),
        "Hardmax" => shape_preserving.cost(estimate_softmax_cost),
        "LayerNormalization" => Operator::pure(infer_layer_norm).quiets_nans(),
        // ONNX Runtime's optimizer emits this operator in the default domain.
        "SimplifiedLayerNormalization" => Operator::not_run(infer_layer_norm).dtype_from_input(1),
        "RMSNormalization" => shape_preserving.dtype_from_input(1),
        "BatchNormalization" => Operator::pure(infer_batch_norm)
            .kind(Kind::BatchNormalization)
            .quiets_nans()
            .purity(get_batch_norm_purity),
        "InstanceNormalization" => shape_preserving.quiets_nans(),
        "LpNormalization" => shape_preserving,
        "GroupNormalization" | "MeanVarianceNormalization" => {
            shape_preserving.cost(cost::estimate_temporaries_cost::<3>)
        }
        "LRN" => shape_preserving.cost(estimate_local_response_cost),
        _ => return None,
    })
}

/// Estimates the cost of Softmax. Unless `axis` is the last axis, the kernel transposes its input
/// and its output.
fn estimate_softmax_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    let rank = context.get_dims(0)?.len();
    let is_last = context.get_axis(-1, rank).is_some_and(|axis| axis + 1 == rank);
    if is_last {
        cost::estimate_zero_cost(context)
    } else {
        cost::estimate_temporaries_cost::<2>(context)
    }
}

pub fn infer_layer_norm(context: &mut InferenceContext<'_>) -> Option<()> {
    infer_same_shape(context)?;
    let dtype = context.get_dtype_attribute("stash_type").unwrap_or(data_type::FLOAT);
    let mut dims = context.get_dims(0)?.to_vec();
    let axis = context.get_axis(-1, dims.len())?;
    // ONNX Runtime accepts a scale of any shape whose element count equals that of the normalized
    // axes.
    if let Some(scale) = context.get_dims(1)
        && context.symbols.product(scale).differs_from(context.symbols.product(&dims[axis..]))
    {
        context.broadcast_shapes(&dims, scale)?;
    }
    dims[axis..].fill(Sym::Known(1));
    context.set_output(1, dtype, &dims);
    context.set_output(2, dtype, &dims);
    Some(())
}

fn infer_batch_norm(context: &mut InferenceContext<'_>) -> Option<()> {
    let mean_index = usize::from(RUNNING_MEAN);
    if let Some(statistics) = context.get_dims(mean_index) {
        context.set_output(1, context.get_dtype(mean_index), statistics);
        context.set_output(2, context.get_dtype(mean_index), statistics);
    }
    infer_same_shape(context)
}

/// Returns the purity of a BatchNormalization. In training mode the node has several outputs, and
/// ONNX Runtime updates the running statistics in place.
fn get_batch_norm_purity(_: &[Option<&Fact>], output_count: usize) -> Purity {
    if output_count > 1 { Purity::Overwrites(RUNNING_MEAN) } else { Purity::Pure }
}

/// Estimates the cost of LRN, whose kernel squares one image padded by `size` channels.
fn estimate_local_response_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    let size = context.get_int("size")?.unsigned_abs();
    let dims = context.get_dims(0)?;
    let padding = size.saturating_mul(cost::compute_extent(dims.get(2..)?)?);
    let steps = padding.saturating_mul(cost::compute_extent(&dims[..1])?);
    let memory =
        context.get_input_extent(0)?.saturating_mul(2).saturating_add(padding).saturating_mul(4);
    Some(Cost::from_steps(steps).with_memory(memory))
}
