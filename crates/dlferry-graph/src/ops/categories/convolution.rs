//! Convolutions.

use super::window::{Window, compute_windowed_dims, get_kernel_shape};
use crate::{
    facts::data_type,
    ops::framework::{
        Cost, InferenceContext, Kind, Operator,
        cost::{compute_extent, compute_product},
        infer_same_shape,
    },
    symbols::Sym,
};

pub fn find_operator(name: &str) -> Option<Operator> {
    Some(match name {
        "Conv" => Operator::pure(infer_conv::<1>)
            .kind(Kind::Conv)
            .quiets_nans()
            .cost(estimate_float_conv_cost),
        "DeformConv" => Operator::pure(infer_conv::<1>).cost(estimate_conv_cost::<1>),
        "ConvInteger" => {
            Operator::pure(infer_conv::<1>).dtype(data_type::INT32).cost(estimate_conv_cost::<1>)
        }
        "QLinearConv" => {
            Operator::pure(infer_conv::<3>).dtype_from_input(7).cost(estimate_conv_cost::<3>)
        }
        "ConvTranspose" => Operator::pure(infer_conv_transpose)
            .kind(Kind::ConvTranspose)
            .quiets_nans()
            .cost(estimate_conv_transpose_cost),
        "CausalConvWithState" => Operator::pure(infer_causal_conv).cost(estimate_causal_conv_cost),
        "Col2Im" => Operator::pure(infer_col2im),
        _ => return None,
    })
}

/// Infers the shape of a convolution whose weight is the input at index `WEIGHT`.
pub fn infer_conv<const WEIGHT: usize>(context: &mut InferenceContext<'_>) -> Option<()> {
    let [filters, per_group, kernel @ ..] = context.get_dims(WEIGHT)? else { return None };
    let channels = context.symbols.mul(*per_group, context.get_int("group").unwrap_or(1));
    if context.get_dim(0, 1).is_some_and(|input_channels| input_channels.differs_from(channels)) {
        return context.report_impossible(
            "differ in channel count: expected the weight's dimension 1 times `group`",
        );
    }
    let kernel = get_kernel_shape(context).unwrap_or_else(|| kernel.to_vec());
    let dims = compute_windowed_dims(context, *filters, &kernel, |window, _, dim| {
        window.count_positions(context, dim)
    })?;
    context.set_shape(dims)
}

/// Estimates the cost of an im2col convolution whose weight is the input at index `WEIGHT`.
pub fn estimate_conv_cost<const WEIGHT: usize>(context: &InferenceContext<'_>) -> Option<Cost> {
    estimate_im2col_cost(context, WEIGHT, context.get_output_dims()?)
}

/// Estimates the cost of a kernel that has one matrix column for each spatial position of `dims`.
fn estimate_im2col_cost(
    context: &InferenceContext<'_>,
    weight_index: usize,
    dims: &[Sym],
) -> Option<Cost> {
    let window = context.get_axes_extent(weight_index, 1..)?;
    let positions = compute_extent(dims.get(2..)?)?;
    let groups = context.get_int("group").unwrap_or(1).unsigned_abs();
    let batch = context.get_axes_extent(0, ..1)?;
    let mut cost = Cost::from_multiply_adds(context, compute_extent(dims)?.saturating_mul(window));
    cost.steps = cost.steps.saturating_add(compute_product([batch, groups, window, positions]));
    Some(cost.with_memory(compute_product([window, positions, context.get_element_bytes()])))
}

/// Estimates the cost of Conv. With up to three spatial axes, the float32 kernel copies only a few
/// windows at a time.
fn estimate_float_conv_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    let cost = estimate_conv_cost::<1>(context)?;
    let is_tiled = context.get_dims(0)?.len() <= 5 && context.get_dtype(0) != data_type::DOUBLE;
    Some(if is_tiled { cost.with_memory(0) } else { cost })
}

fn infer_conv_transpose(context: &mut InferenceContext<'_>) -> Option<()> {
    let symbols = context.symbols;
    let [_, per_group, kernel @ ..] = context.get_dims(1)? else { return None };
    let filters = symbols.mul(*per_group, context.get_int("group").unwrap_or(1));
    let compute_dim = |window: Window, axis: usize, dim| {
        if let Some(output_shape) = context.get_ints("output_shape") {
            return (output_shape.len() == kernel.len()).then(|| output_shape[axis].into());
        }
        let output_padding = context
            .get_ints("output_padding")
            .map_or(Some(&0), |output_padding| output_padding.get(axis))?;
        if window.has_same_padding {
            let runtimes_agree = *output_padding == 0 && window.extent >= window.stride;
            return runtimes_agree.then(|| symbols.mul(dim, window.stride));
        }
        Some(symbols.add(window.compute_coverage(context, dim), *output_padding))
    };
    context.set_shape(compute_windowed_dims(context, filters, kernel, compute_dim)?)
}

/// Estimates the cost of computing one column per input position and accumulating the columns.
fn estimate_conv_transpose_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    estimate_im2col_cost(context, 1, context.get_dims(0)?)
}

fn infer_causal_conv(context: &mut InferenceContext<'_>) -> Option<()> {
    infer_same_shape(context)?;
    let [batch, channels, _] = context.get_dims_with_rank(0)?;
    let [_, _, kernel_dim] = context.get_dims_with_rank(1)?;
    let history = context
        .symbols
        .mul(context.symbols.sub(kernel_dim, 1), context.get_int("dilation").unwrap_or(1));
    context.set_output(1, context.get_dtype(0), [batch, channels, history]);
    Some(())
}

fn estimate_causal_conv_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    let kernel_dim = context.get_axes_extent(1, 2..)?;
    let steps = context.get_input_extent(0)?.saturating_mul(kernel_dim);
    Some(Cost::from_steps(steps).with_memory(context.get_input(0)?.nbytes()?))
}

fn infer_col2im(context: &mut InferenceContext<'_>) -> Option<()> {
    let [batch, columns, _] = context.get_dims_with_rank(0)?;
    let channels =
        context.symbols.div(columns, context.symbols.product(&context.get_dims_from_input(2)?));
    context.set_shape([&[batch, channels], &context.get_dims_from_input(1)?[..]].concat())
}
