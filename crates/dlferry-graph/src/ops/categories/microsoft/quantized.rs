//! Operators on quantized weights or activations.

use super::layers::infer_embed_layer_norm;
use crate::{
    facts::{Fact, data_type},
    ops::{
        categories::{
            concat::compute_concat_dims,
            convolution::infer_conv,
            matmul::{get_gemm_operand_dims, infer_matmul, set_matmul_shape},
            pooling::{infer_global_pool, infer_pool},
            quantize::{infer_dequantize, infer_quantize},
            recurrent::infer_recurrent,
        },
        framework::{
            Cost, InferenceContext, Operator, Purity, context::normalize_axis, cost,
            infer_same_shape,
        },
    },
    symbols::Sym,
};

pub fn find_operator(name: &str) -> Option<Operator> {
    let not_run = Operator::not_run;
    let make_pointwise = |shape| Operator::pure(shape).cost(cost::estimate_zero_cost);
    Some(match name {
        "QuantizeLinear" => make_pointwise(infer_quantize),
        "DequantizeLinear" => not_run(infer_dequantize).purity(|_, _| Purity::Dequantizes),
        "DynamicQuantizeMatMul" => not_run(infer_matmul::<1>),
        "MatMulIntegerToFloat" => not_run(infer_matmul::<1>).dtype_from_input(2),
        "MatMulInteger16" => not_run(infer_matmul::<1>).dtype_by_rule(),
        "MatMulNBits" => not_run(|context| set_last_dim_from_attribute(context, "N")),
        "MatMulBnb4" => not_run(infer_matmul_bnb4),
        "QGemm" => not_run(infer_gemm),
        "GatherBlockQuantized" => not_run(infer_gather).dtype_from_input(2),
        "QEmbedLayerNormalization" => not_run(infer_embed_layer_norm).dtype(data_type::FLOAT),
        "DynamicQuantizeLSTM" => not_run(infer_lstm),
        "QLinearLeakyRelu" | "QLinearSigmoid" => {
            Operator::pure(infer_same_shape).cost(estimate_activation_cost)
        }
        "QLinearSoftmax" | "QMoE" => not_run(infer_same_shape),
        "QLinearAdd" | "QLinearMul" => make_pointwise(|context| infer_broadcast(context, &[0, 3])),
        "QLinearWhere" => {
            not_run(|context| infer_broadcast(context, &[0, 1, 4])).dtype_from_input(1)
        }
        "QLinearConcat" => not_run(infer_concat).dtype_from_input(1),
        "QLinearConv" => {
            not_run(|context| infer_with_layout(context, infer_conv::<3>)).dtype_from_input(7)
        }
        "NhwcMaxPool" => not_run(|context| infer_channels_last(context, infer_pool)),
        "QLinearAveragePool" => not_run(|context| infer_with_layout(context, infer_pool)),
        "QLinearGlobalAveragePool" => {
            not_run(|context| infer_with_layout(context, infer_global_pool))
        }
        _ => return None,
    })
}

/// Flags a node with fewer than 5 inputs: the kernel crashes unless the last, optional input is
/// listed.
fn estimate_activation_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    Some(Cost { may_crash: context.inputs.len() < 5, ..Cost::default() })
}

/// Sets the output shape to the input shape, with the attribute `name` as the last dimension.
fn set_last_dim_from_attribute(context: &mut InferenceContext<'_>, name: &str) -> Option<()> {
    let (_, rows) = context.get_dims(0)?.split_last()?;
    context.set_shape([rows, &[context.get_int(name)?.into()]].concat())
}

fn infer_matmul_bnb4(context: &mut InferenceContext<'_>) -> Option<()> {
    let attribute_name = if context.get_int("transB") == Some(0) { "K" } else { "N" };
    set_last_dim_from_attribute(context, attribute_name)
}

fn infer_lstm(context: &mut InferenceContext<'_>) -> Option<()> {
    // The weights are transposed, so `infer_recurrent` is correct only if `hidden_size` is set.
    context.get_int("hidden_size")?;
    infer_recurrent(context)
}

fn infer_gemm(context: &mut InferenceContext<'_>) -> Option<()> {
    context.set_dtype(context.get_input(8).map_or(data_type::FLOAT, |zero_point| zero_point.dtype));
    set_matmul_shape(
        context,
        &get_gemm_operand_dims(context, 0, "transA"),
        &get_gemm_operand_dims(context, 3, "transB"),
    )
}

fn infer_gather(context: &mut InferenceContext<'_>) -> Option<()> {
    let data = context.get_dims(0)?;
    let axis = normalize_axis(context.get_int("gather_axis").unwrap_or(0), data.len())?;
    let mut dims = [&data[..axis], context.get_dims(1)?, &data[axis + 1..]].concat();
    if context.get_dtype(0) == data_type::UINT8 {
        // Each byte of the last axis packs several elements.
        if axis + 1 == data.len() {
            return None;
        }
        let last = dims.last_mut()?;
        *last = context.symbols.mul(*last, 8i64.checked_div(context.get_int("bits").unwrap_or(4))?);
    }
    context.set_shape(dims)
}

fn infer_broadcast(context: &mut InferenceContext<'_>, inputs: &[usize]) -> Option<()> {
    let mut dims = Vec::new();
    for &input in inputs {
        dims = context.broadcast_shapes(&dims, context.get_dims(input)?)?;
    }
    context.set_shape(dims)
}

/// Infers QLinearConcat, whose inputs are the output's scale and zero point, followed by a (tensor,
/// scale, zero point) triple for each operand.
fn infer_concat(context: &mut InferenceContext<'_>) -> Option<()> {
    let tensors = (2..context.inputs.len()).step_by(3);
    let shapes: Vec<&[Sym]> =
        tensors.map(|index| context.get_dims(index)).collect::<Option<_>>()?;
    let axis = normalize_axis(context.get_int("axis")?, shapes.first()?.len())?;
    context.set_shape(compute_concat_dims(context, &shapes, axis)?)
}

/// Applies the channels-first `rule` in the layout that the `channels_last` attribute selects.
fn infer_with_layout(
    context: &mut InferenceContext<'_>,
    rule: fn(&mut InferenceContext<'_>) -> Option<()>,
) -> Option<()> {
    if context.get_flag("channels_last") {
        infer_channels_last(context, rule)
    } else {
        rule(context)
    }
}

/// Applies the channels-first `rule` to a node with a channels-last layout.
fn infer_channels_last(
    context: &mut InferenceContext<'_>,
    rule: fn(&mut InferenceContext<'_>) -> Option<()>,
) -> Option<()> {
    let mut dims = context.get_dims(0).filter(|dims| dims.len() > 2)?.to_vec();
    dims[1..].rotate_right(1);
    let input = Fact::from_dims(context.get_dtype(0), &dims);
    let inputs = [&[Some(&input)], &context.inputs[1..]].concat();
    let mut transposed = context.with_inputs(&inputs);
    let result = rule(&mut transposed);
    context.copy_diagnosis(&transposed);
    result?;
    let mut dims = transposed.get_output_dims()?.to_vec();
    dims[1..].rotate_left(1);
    context.set_shape(dims)
}
