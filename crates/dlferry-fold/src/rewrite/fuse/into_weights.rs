//! Fuses a BatchNormalization, or a Mul, Div, Add or Sub with a per-channel constant, into the
//! weight and bias of the preceding Conv, ConvTranspose, Gemm or two-dimensional MatMul.
//!
//! The fusion is skipped if that layer's output has another consumer, if a weight that would change
//! is shared or not constant, or if a new element would overflow.

use dlferry_codec::{internal::get_stored_len, proto::TensorProto};
use dlferry_graph::{
    graph::{NewNode, Operand, ValueId},
    ops::Kind,
    weights::MAX_SMALL_BYTES,
};

use super::{
    Fusion, RewriteContext,
    affine::{Affine, Channels},
    can_scale, estimate_scale_memory,
    floats::{self, MAX_FLOAT_COUNT},
};

pub fn find_fusion(context: &RewriteContext<'_>) -> Option<Fusion> {
    use Kind::{Add, BatchNormalization, Div, Mul, Sub};
    let is_affine = matches!(context.kind(), Add | BatchNormalization | Div | Mul | Sub);
    if !is_affine || !context.is_editable() || context.output().is_none() {
        return None;
    }
    [0, 1].into_iter().find_map(|input_index| fuse_into_producer(context, input_index))
}

/// Fuses the node into the layer that produces its input at `input_index`.
fn fuse_into_producer(context: &RewriteContext<'_>, input_index: usize) -> Option<Fusion> {
    let layer = context.get_exclusive_producer(input_index).filter(RewriteContext::is_editable)?;
    let result = layer.output()?;
    let (data, weight) = (layer.input(0)?, layer.input(1)?);
    let dtype = context.get_fact(weight).dtype;
    let channels = get_output_channels(&layer)?;
    if !floats::is_fusable(dtype) {
        return None;
    }
    let Affine { scale, shift } = Affine::from_node(context, input_index, channels)?;

    let mut inputs: Vec<Operand> = vec![data.into(), weight.into()];
    let mut memory = 0;
    if let Some(scale) = &scale {
        let max_scale = scale.iter().fold(0.0, |max, factor| factor.abs().max(max));
        if scale.iter().any(|factor| factor.is_nan()) || !can_scale(context, weight, max_scale) {
            return None;
        }
        let scaled =
            NewNode::new("Mul", [weight.into(), make_scale_tensor(&layer, weight, scale)?.into()]);
        inputs[1] = Operand::NamedAfter(weight, Box::new(scaled.into()));
        memory = estimate_scale_memory(context, weight)?;
    }
    let mut growth = 0;
    if layer.input(2).is_some() || shift.is_some() {
        let shift_index =
            if context.has_kind(Kind::BatchNormalization) { 2 } else { 1 - input_index };
        let shift_input = if shift.is_some() { context.input(shift_index) } else { None };
        let mut sources = layer.input(2).into_iter().chain(shift_input);
        if sources.any(|source| is_shared_weight(context, source)) {
            return None;
        }
        let mut bias = read_bias(&layer, channels)?;
        for (channel, term) in bias.iter_mut().enumerate() {
            *term *= scale.as_ref().map_or(1.0, |scale| scale[channel]);
            *term += shift.as_ref().map_or(0.0, |shift| shift[channel]);
        }
        let bias = floats::encode_floats(dtype, &bias, &[channels.count as i64])?;
        let is_freed = |&input: &ValueId| context.graph[input].uses == 1;
        let freed = context.node().inputs().chain(layer.input(2)).filter(is_freed);
        let freed: u64 = freed.map(|input| context.graph.get_constant_bytes(input)).sum();
        growth = i128::from(get_stored_len(&bias)) - i128::from(freed);
        inputs.push(Operand::NamedAfter(layer.input(2).unwrap_or(result), Box::new(bias.into())));
    }

    let proto = &layer.node().proto;
    let fused = match layer.kind() {
        Kind::MatMul if inputs.len() > 2 && !context.can_add_operator_for(weight) => return None,
        Kind::MatMul if inputs.len() > 2 => NewNode::new("Gemm", inputs),
        _ => NewNode::from_template(proto, inputs).without("beta"),
    };
    let edits = vec![fused.with_name_from(proto).into()];
    Some(Fusion { growth, memory, ..Fusion::new(context, Some(&layer), edits) })
}

/// Returns whether `value` is a large constant with more than one consumer. Uniform constants are
/// exempt, because deduplication makes them shared, as with the zero biases of an untrained model.
fn is_shared_weight(context: &RewriteContext<'_>, value: ValueId) -> bool {
    context.graph[value].uses > 1
        && context.graph.get_constant_bytes(value) > MAX_SMALL_BYTES
        && context.get_uniform_element(value).is_none()
}

/// Returns the output channels of `layer`. They are derived from its weight, so the input shape may
/// be unknown.
fn get_output_channels(layer: &RewriteContext<'_>) -> Option<Channels> {
    let weight_shape = layer.get_fact(layer.input(1)?).shape()?;
    let is_matrix = || layer.get_output_dims().map(|dims| dims.len() == 2);
    let count = layer.read_node(|inference| match (layer.kind(), &weight_shape[..]) {
        (Kind::Conv, &[filters, _, _, ..]) => Some(filters),
        (Kind::ConvTranspose, &[_, group_channels, _, ..]) => {
            group_channels.checked_mul(inference.get_int("group").unwrap_or(1))
        }
        (Kind::Gemm, &[rows, _]) if inference.get_flag("transB") && is_matrix()? => Some(rows),
        (Kind::Gemm | Kind::MatMul, &[_, columns]) if is_matrix()? => Some(columns),
        _ => None,
    })?;
    let count =
        usize::try_from(count).ok().filter(|count| (1..=MAX_FLOAT_COUNT).contains(count))?;
    Some(Channels { count, rank: weight_shape.len() })
}

/// Returns the bias that `layer` adds to each channel.
fn read_bias(layer: &RewriteContext<'_>, channels: Channels) -> Option<Vec<f64>> {
    let Some(bias) = layer.input(2) else { return Some(vec![0.0; channels.count]) };
    if !layer.has_kind(Kind::Gemm) {
        return channels.read_vector(layer, bias);
    }
    let beta =
        layer.read_node(|inference| Some(f64::from(inference.get_float("beta").unwrap_or(1.0))))?;
    Some(channels.read_channel_values(layer, bias)?.into_iter().map(|term| term * beta).collect())
}

/// Encodes `scale` as a tensor that broadcasts along the channel axis of `weight`.
fn make_scale_tensor(
    layer: &RewriteContext<'_>,
    weight: ValueId,
    scale: &[f64],
) -> Option<TensorProto> {
    let fact = layer.get_fact(weight);
    let weight_shape = fact.shape()?;
    let mut shape = vec![1; weight_shape.len()];
    let (is_transposed, groups) = layer
        .read_node(|inference| Some((inference.get_flag("transB"), inference.get_int("group"))))?;
    if layer.has_kind(Kind::ConvTranspose) && groups.is_some_and(|groups| groups != 1) {
        // The weight has one row per input channel, containing only the outputs of that channel's
        // group.
        let [rows, per_group] = [weight_shape[0], weight_shape[1]].map(|dim| dim as usize);
        let groups = scale.len().checked_div(per_group)?;
        if !rows.is_multiple_of(groups) || rows.checked_mul(per_group)? > MAX_FLOAT_COUNT {
            return None;
        }
        let repeat_group = |group| std::iter::repeat_n(group, rows / groups).flatten().copied();
        let scales: Vec<f64> = scale.chunks(per_group).flat_map(repeat_group).collect();
        shape[..2].copy_from_slice(&weight_shape[..2]);
        return floats::encode_floats(fact.dtype, &scales, &shape);
    }
    let axis = if layer.has_kind(Kind::Conv) || is_transposed { 0 } else { 1 };
    shape[axis] = weight_shape[axis];
    floats::encode_floats(fact.dtype, scale, &shape)
}
