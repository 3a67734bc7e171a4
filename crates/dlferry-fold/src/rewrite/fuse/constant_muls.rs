//! Reassociates `(x * a) * b` to `x * (a * b)`, where `a` and `b` are constants.
//!
//! The fusion is skipped if `a * b` would be larger than both, overflow, underflow or duplicate a
//! weight.

use dlferry_graph::{
    graph::{NewNode, Operand, ValueId},
    ops::Kind,
    weights::MAX_SMALL_BYTES,
};

use super::{Fusion, RewriteContext, estimate_scale_memory, floats};

pub fn find_fusion(context: &RewriteContext<'_>) -> Option<Fusion> {
    let context = context.match_editable(Kind::Mul)?;
    let (input_index, b) = context.split_constant_operand()?;
    let first = context.get_exclusive_producer(input_index)?.match_editable(Kind::Mul)?;
    let (input_index, a) = first.split_constant_operand()?;
    let larger = if is_broadcast_target(&context, a, b) {
        a
    } else if is_broadcast_target(&context, b, a) {
        b
    } else {
        return None;
    };
    let is_shared = context.graph[larger].uses > 1;
    let bytes = context.graph.get_constant_bytes(larger);
    if is_shared && bytes > MAX_SMALL_BYTES {
        return None;
    }
    let [a_min, a_max] = get_magnitude_range(&context, a)?;
    let [b_min, b_max] = get_magnitude_range(&context, b)?;
    let is_in_range =
        |product: f64| product != 0.0 && floats::is_in_range(context.get_fact(a).dtype, product);
    if !is_in_range(a_min * b_min) || !is_in_range(a_max * b_max) {
        return None;
    }
    let product = NewNode::new("Mul", [a.into(), b.into()]);
    let product = Operand::NamedAfter(larger, Box::new(product.into()));
    let edits = vec![NewNode::new("Mul", [first.input(input_index)?.into(), product]).into()];
    Some(Fusion {
        growth: if is_shared { bytes.into() } else { 0 },
        memory: estimate_scale_memory(&context, larger)?,
        ..Fusion::new(&first, Some(&context), edits)
    })
}

/// Returns whether the shape of `small` broadcasts to the shape of `large`.
fn is_broadcast_target(context: &RewriteContext<'_>, large: ValueId, small: ValueId) -> bool {
    let [large, small] =
        [large, small].map(|value| context.get_fact(value).shape().unwrap_or_default());
    let large_dims = large.iter().rev().chain(std::iter::repeat(&1));
    small
        .iter()
        .rev()
        .zip(large_dims)
        .all(|(small_dim, large_dim)| small_dim == large_dim || *small_dim == 1)
}

/// Returns the minimum and maximum magnitude of the nonzero elements of `value`.
fn get_magnitude_range(context: &RewriteContext<'_>, value: ValueId) -> Option<[f64; 2]> {
    let elements = floats::read_floats(context, value)?;
    let nonzero = elements.iter().map(|number| number.abs()).filter(|&magnitude| magnitude > 0.0);
    Some([nonzero.clone().reduce(f64::min)?, nonzero.reduce(f64::max)?])
}
