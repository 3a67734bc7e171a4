//! Pooling operators.

use super::window::{compute_windowed_dims, get_kernel_shape};
use crate::{
    facts::data_type,
    ops::framework::{
        Cost, InferenceContext, Operator,
        cost::{compute_extent, compute_product},
    },
    symbols::Sym,
};

pub fn find_operator(name: &str) -> Option<Operator> {
    Some(match name {
        "AveragePool" => Operator::pure(infer_pool).quiets_nans().cost(estimate_pool_cost::<1>),
        "MaxPool" => Operator::pure(infer_pool).passes_nans().cost(estimate_pool_cost::<1>),
        // LpPool computes a power of every element of every window.
        "LpPool" => Operator::pure(infer_pool).cost(estimate_pool_cost::<32>),
        "GlobalAveragePool" => Operator::pure(infer_global_pool).quiets_nans(),
        "GlobalLpPool" | "GlobalMaxPool" => Operator::pure(infer_global_pool),
        "MaxUnpool" => Operator::pure(infer_unpool),
        _ => return None,
    })
}

pub fn infer_pool(context: &mut InferenceContext<'_>) -> Option<()> {
    context.set_output_dtype(1, data_type::INT64);
    let channels = context.get_dim(0, 1)?;
    let kernel = get_kernel_shape(context)?;
    let dims = compute_windowed_dims(context, channels, &kernel, |window, _, dim| {
        window.count_positions(context, dim)
    })?;
    context.set_output(1, data_type::INT64, &dims);
    context.set_shape(dims)
}

fn estimate_pool_cost<const STEPS_PER_TAP: u64>(context: &InferenceContext<'_>) -> Option<Cost> {
    Some(Cost::from_steps(compute_product([
        context.get_output_extent()?,
        compute_extent(&get_kernel_shape(context)?)?,
        STEPS_PER_TAP,
    ])))
}

pub fn infer_global_pool(context: &mut InferenceContext<'_>) -> Option<()> {
    let mut dims = context.get_dims(0)?.to_vec();
    dims.get_mut(2..)?.fill(Sym::Known(1));
    context.set_shape(dims)
}

fn infer_unpool(context: &mut InferenceContext<'_>) -> Option<()> {
    if context.has_input(2) {
        return context.set_shape(context.get_dims_from_input(2)?);
    }
    let channels = *context.get_dims(0)?.get(1)?;
    let kernel = get_kernel_shape(context)?;
    let dims = compute_windowed_dims(context, channels, &kernel, |window, _, dim| {
        Some(window.compute_coverage(context, dim))
    })?;
    context.set_shape(dims)
}

#[cfg(test)]
mod tests {
    use crate::ops::framework::testing::{TestCase, make_case};

    fn make_max_pool(input: &'static str, kernel: i64) -> TestCase {
        make_case("MaxPool", [input]).ints("kernel_shape", [kernel]).ints("strides", [2])
    }

    #[test]
    fn max_pool_infers_symbolic_output_dim() {
        assert_eq!(
            make_max_pool("1, 1, n", 3).ints("pads", [1, 1]).format_shapes(),
            "[1, 1, (n + 1) // 2]"
        );
        assert_eq!(
            make_max_pool("1, 1, n", 3).int("ceil_mode", 1).format_shapes(),
            "[1, 1, n // 2]"
        );
    }

    #[test]
    fn max_pool_drops_window_in_padding_from_opset_22() {
        let make_padded_pool =
            || make_max_pool("1, 1, 5", 2).ints("pads", [1, 1]).int("ceil_mode", 1);
        assert_eq!(make_padded_pool().opset(21).format_shapes(), "[1, 1, ?]");
        assert_eq!(make_padded_pool().opset(22).format_shapes(), "[1, 1, 3]");
    }

    #[test]
    fn max_pool_steps_equal_output_count_times_kernel_size() {
        assert_eq!(make_max_pool("1, 1, 2999", 1001).estimate_cost().steps, 1000 * 1001);
    }
}
