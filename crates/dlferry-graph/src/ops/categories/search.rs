//! Operators that select or sort by the values of their input.

use crate::{
    facts::data_type,
    ops::framework::{
        Cost, InferenceContext, Operator,
        cost::{compute_extent, compute_product},
    },
    symbols::Sym,
};

/// ONNX Runtime's memory for each distinct element of a Unique: a tree node and a list.
const BYTES_PER_DISTINCT: u64 = 160;

pub fn find_operator(name: &str) -> Option<Operator> {
    let make_data_dependent = |shape| Operator::pure(shape).sized_by_data();
    Some(match name {
        "TopK" => Operator::pure(infer_top_k).cost(estimate_sorting_cost),
        "NonZero" => {
            make_data_dependent(infer_non_zero).dtype(data_type::INT64).cost(estimate_non_zero_cost)
        }
        "Compress" => make_data_dependent(infer_compress),
        "Unique" => make_data_dependent(infer_unique).cost(estimate_unique_cost),
        "NonMaxSuppression" => {
            make_data_dependent(|context| context.set_shape([context.symbols.make_dim(), 3.into()]))
                .dtype(data_type::INT64)
                .cost(estimate_suppression_cost)
        }
        _ => return None,
    })
}

fn infer_top_k(context: &mut InferenceContext<'_>) -> Option<()> {
    context.set_output_dtype(1, data_type::INT64);
    let mut dims = context.get_dims(0)?.to_vec();
    let axis = context.get_axis(-1, dims.len())?;
    dims[axis] = context.get_int("k").map_or_else(|| context.get_dim_from_input(1), Sym::Known);
    context.set_output(1, data_type::INT64, &dims);
    context.set_shape(&dims)?;
    // ONNX Runtime accepts a `k` of 0, and onnx does not.
    if dims[axis] == Sym::Known(0) { context.report_disputed() } else { Some(()) }
}

fn estimate_sorting_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    let dims = context.get_dims(0)?;
    let axis_extent = compute_extent(&[dims[context.get_axis(-1, dims.len())?]])?;
    let steps = context.get_input_extent(0)?.saturating_mul(axis_extent.ilog2().into());
    Some(Cost::from_steps(steps).with_memory(axis_extent.saturating_mul(8)))
}

fn infer_non_zero(context: &mut InferenceContext<'_>) -> Option<()> {
    // For a scalar input, ONNX Runtime outputs one row and onnx infers zero rows.
    let rank = context.get_dims(0).map(|dims| dims.len() as i64).filter(|&rank| rank > 0);
    context.set_shape([
        rank.map_or_else(|| context.symbols.make_dim(), Sym::Known),
        context.symbols.make_dim(),
    ])
}

/// Estimates the worst case, in which every element is nonzero. The kernel collects the indices and
/// then transposes them.
fn estimate_non_zero_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    let rank = context.get_dims(0)?.len().max(1) as u64;
    Some(Cost::from_memory(compute_product([context.get_input_extent(0)?, rank, 8, 2])))
}

fn infer_compress(context: &mut InferenceContext<'_>) -> Option<()> {
    if context.get_int("axis").is_none() {
        return context.set_rank(1);
    }
    let mut dims = context.get_dims(0)?.to_vec();
    let axis = context.get_axis(0, dims.len())?;
    dims[axis] = context.symbols.make_dim();
    context.set_shape(dims)
}

fn infer_unique(context: &mut InferenceContext<'_>) -> Option<()> {
    let symbols = context.symbols;
    let distinct_count = symbols.make_dim();
    context.set_output(1, data_type::INT64, [distinct_count]);
    context.set_output(2, data_type::INT64, [symbols.make_dim()]);
    context.set_output(3, data_type::INT64, [distinct_count]);
    if context.get_int("axis").is_none() {
        context.set_shape([distinct_count])?;
        context.set_output(2, data_type::INT64, [symbols.product(context.get_dims(0)?)]);
        return Some(());
    }
    let mut dims = context.get_dims(0)?.to_vec();
    let axis = context.get_axis(0, dims.len())?;
    context.set_output(2, data_type::INT64, [dims[axis]]);
    dims[axis] = distinct_count;
    context.set_shape(dims)
}

fn estimate_unique_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    let dims = context.get_dims(0)?;
    let candidates = match context.get_int("axis") {
        Some(_) => compute_extent(&[dims[context.get_axis(0, dims.len())?]])?,
        None => context.get_input_extent(0)?,
    };
    let copy_bytes = context.get_input(0)?.nbytes()?.saturating_mul(2);
    Some(Cost::from_memory(
        candidates.saturating_mul(BYTES_PER_DISTINCT).saturating_add(copy_bytes),
    ))
}

/// Estimates the worst case, in which every box of every class is selected and is compared with all
/// previously selected boxes.
fn estimate_suppression_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    let [_, _, boxes] = context.get_dims_with_rank(1)?;
    let max_boxes = context.get_integer(2).and_then(Sym::known).unwrap_or(i64::MAX);
    let selected_count = boxes.known()?.min(max_boxes).max(1).unsigned_abs();
    let scores = context.get_input_extent(1)?;
    Some(
        Cost::from_steps(compute_product([scores, selected_count, 4]))
            .with_memory(scores.saturating_mul(48)),
    )
}
