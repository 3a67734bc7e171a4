//! Reductions, cumulative operators and losses.

use crate::{
    facts::data_type,
    ops::framework::{
        InferenceContext, Operator,
        context::{IntList, normalize_axes},
        cost,
        elements::{TrackedInput, generate_elements},
        infer_same_shape,
    },
    symbols::{InferenceMode, Sym, Symbols},
};

pub fn find_operator(name: &str) -> Option<Operator> {
    let reduction = Operator::pure(infer_reduce);
    Some(match name {
        "ReduceL1" | "ReduceLogSum" | "ReduceLogSumExp" | "ReduceSumSquare" => reduction,
        "ReduceL2" | "ReduceMean" => reduction,
        "ReduceSum" => {
            reduction.elements(|context, _, _| reduce_elements(context, |s, a, b| s.add(a, b)))
        }
        "ReduceProd" => {
            reduction.elements(|context, _, _| reduce_elements(context, |s, a, b| s.mul(a, b)))
        }
        "ReduceMax" => reduction.elements(|context, _, _| reduce_elements(context, Symbols::max)),
        "ReduceMin" => reduction.elements(|context, _, _| reduce_elements(context, Symbols::min)),
        "ArgMax" | "ArgMin" => Operator::pure(infer_arg_reduce).dtype(data_type::INT64),
        "CumProd" | "CumSum" | "LogCumSumExp" => Operator::pure(infer_same_shape),
        "NegativeLogLikelihoodLoss" | "SoftmaxCrossEntropyLoss" => {
            Operator::pure(infer_loss).cost(cost::estimate_temporaries_cost::<2>)
        }
        _ => return None,
    })
}

fn get_keepdims(context: &InferenceContext<'_>) -> Option<bool> {
    // Implementations differ for a `keepdims` other than 0 or 1.
    match context.get_int("keepdims") {
        None | Some(1) => Some(true),
        Some(0) => Some(false),
        Some(_) => None,
    }
}

fn set_reduced_shape(context: &mut InferenceContext<'_>, axes: &[usize]) -> Option<()> {
    let keeps_dims = get_keepdims(context)?;
    let mut dims = Vec::new();
    for (axis, &dim) in context.get_dims(0)?.iter().enumerate() {
        if !axes.contains(&axis) {
            dims.push(dim);
        } else if keeps_dims {
            dims.push(Sym::Known(1));
        }
    }
    context.set_shape(dims)
}

fn infer_reduce(context: &mut InferenceContext<'_>) -> Option<()> {
    if context.get_int_list("axes", 1) == IntList::Unknown {
        let rank = context.get_dims(0)?.len();
        if get_keepdims(context)? {
            return context.set_rank(rank);
        }
        let axis_count = context.count_unknown_axes(1).filter(|&count| count > 0)?;
        return context.set_rank(rank.checked_sub(axis_count)?);
    }
    set_reduced_shape(context, &get_reduced_axes(context)?)
}

fn get_reduced_axes(context: &InferenceContext<'_>) -> Option<Vec<usize>> {
    let rank = context.get_dims(0)?.len();
    match context.get_int_list("axes", 1) {
        IntList::Unknown => None,
        IntList::Known(axes) if !axes.is_empty() => normalize_axes(&axes, rank),
        _ => match context.get_int("noop_with_empty_axes") {
            None | Some(0) => Some((0..rank).collect()),
            Some(1) => Some(Vec::new()),
            Some(_) => None,
        },
    }
}

/// Returns the elements that result from reducing an integer input with `combine`.
fn reduce_elements(
    context: &InferenceContext<'_>,
    combine: fn(&Symbols, Sym, Sym) -> Sym,
) -> Option<Vec<Sym>> {
    let symbols = context.symbols;
    if context.get_dtype(0) == data_type::BOOL {
        return None;
    }
    let source = TrackedInput::from_input(context, 0)?;
    let axes = get_reduced_axes(context)?;
    // On each axis, one of these shapes has the input dimension and the other has 1, so an input
    // index is the sum of an index into each.
    let mut kept_shape = source.shape.clone();
    let mut reduced_shape = vec![1; kept_shape.len()];
    for &axis in &axes {
        reduced_shape[axis] = source.shape[axis];
        kept_shape[axis] = 1;
    }
    // ONNX Runtime may reduce in float64, and in any order.
    let is_exact = |value: Sym| match (value, symbols.mode) {
        (Sym::Expression(_), InferenceMode::AssumeValid) => true,
        _ => symbols.is_between(value, -(1 << 47), 1 << 47),
    };
    generate_elements(&kept_shape, |kept_index| {
        let get_operand = |reduced_index: &[i64]| {
            source.get_element(kept_index.iter().zip(reduced_index).map(|(a, b)| a + b))
        };
        let operands = generate_elements(&reduced_shape, get_operand)?;
        let result = operands.iter().copied().reduce(|a, b| combine(symbols, a, b))?;
        // An inexact element becomes a new symbol, so that the other elements remain known.
        let is_known = is_exact(result) && operands.into_iter().all(is_exact);
        Some(if is_known { result } else { symbols.make_integer() })
    })
}

fn infer_arg_reduce(context: &mut InferenceContext<'_>) -> Option<()> {
    set_reduced_shape(context, &[context.get_axis(0, context.get_dims(0)?.len())?])
}

fn infer_loss(context: &mut InferenceContext<'_>) -> Option<()> {
    if let Some(scores) = context.get_dims(0) {
        context.set_output(1, context.get_dtype(0), scores);
    }
    match context.get_string("reduction") {
        Some(b"none") => context.set_shape(context.get_dims(1)?),
        _ => context.set_shape([]),
    }
}

#[cfg(test)]
mod tests {
    use crate::ops::framework::testing::make_case;

    #[test]
    fn reduce_infers_constant_elements() {
        for (op_type, expected) in [("ReduceSum", "7"), ("ReduceMax", "4")] {
            assert_eq!(
                make_case(op_type, ["= 3, 4"]).conservative().format_elements().unwrap(),
                expected
            );
        }
    }

    #[test]
    fn reduce_sum_is_unknown_beyond_float64_precision() {
        let sum = make_case("ReduceSum", ["= 9007199254740993, 2"]).conservative();
        assert_eq!(sum.format_elements().unwrap(), "?");
    }

    #[test]
    fn reduce_sum_infers_symbolic_elements() {
        assert_eq!(make_case("ReduceSum", ["= n, 2 * n"]).format_elements().unwrap(), "3 * n");
    }
}
