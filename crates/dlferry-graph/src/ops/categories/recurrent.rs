//! Recurrent layers.

use crate::{
    ops::framework::{Cost, InferenceContext, Operator, cost::compute_product},
    symbols::Sym,
};

pub fn find_operator(name: &str) -> Option<Operator> {
    match name {
        "GRU" | "LSTM" | "RNN" => {
            Some(Operator::pure(infer_recurrent).cost(estimate_recurrent_cost))
        }
        _ => None,
    }
}

pub fn infer_recurrent(context: &mut InferenceContext<'_>) -> Option<()> {
    let dtype = context.get_dtype(0);
    context.set_output_dtype(1, dtype);
    context.set_output_dtype(2, dtype);
    if context.get_dims(0).is_some_and(|dims| dims.len() != 3) {
        return context.report_impossible("have a first input whose rank is not 3");
    }
    let first_dim = context.get_dim(0, 0)?;
    let second_dim = context.get_dim(0, 1)?;
    let is_bidirectional = context.get_string("direction") == Some(b"bidirectional");
    let directions = Sym::Known(if is_bidirectional { 2 } else { 1 });
    let hidden = match context.get_int("hidden_size") {
        Some(hidden_size) => Sym::Known(hidden_size),
        None => *context.get_dims(2)?.last()?,
    };
    let is_batch_first = context.get_flag("layout");
    let (all_states, last_state) = if is_batch_first {
        ([first_dim, second_dim, directions, hidden], [first_dim, directions, hidden])
    } else {
        ([first_dim, directions, second_dim, hidden], [directions, second_dim, hidden])
    };
    context.set_output(1, dtype, last_state);
    context.set_output(2, dtype, last_state);
    context.set_shape(all_states)
}

/// Estimates the cost of a recurrent layer. Each time step multiplies by both weights, and the
/// gates of all time steps are in memory at once.
fn estimate_recurrent_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    let steps = context.get_axes_extent(0, ..2)?;
    let weights = context.get_input_extent(1)?.saturating_add(context.get_input_extent(2)?);
    let gates = context.get_axes_extent(1, ..2)?;
    let memory = compute_product([steps, gates, 2, context.get_element_bytes()]);
    // The kernel processes one row at a time, so it is memory-bound and slower than MatMul.
    Some(
        Cost::from_multiply_adds(context, compute_product([steps, weights, 8])).with_memory(memory),
    )
}
