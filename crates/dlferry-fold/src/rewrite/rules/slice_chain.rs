//! Merges two consecutive Slices with constant bounds, if the first has no other consumer.
//!
//! Slices along different axes can always be merged. Along the same axis, the dimension must be
//! known, or the first Slice must have step 1 and a non-negative start.

use dlferry_codec::proto::AttributeProto;
use dlferry_graph::{
    graph::{Edit, NewNode, Operand},
    ops::{Kind, SlicedAxis, get_sliced_axes},
    symbols::Sym,
};

use super::{RewriteContext, context::make_int_list};

pub fn rewrite_node(context: &RewriteContext<'_>) -> Option<Vec<Edit>> {
    let context = context.match_editable(Kind::Slice)?;
    let first = context.get_exclusive_producer(0)?.match_editable(Kind::Slice)?;
    let source = first.input(0)?;
    let dims = context.get_dims(source)?;
    let mut axes = first.read_node(get_sliced_axes)?;
    for second in context.read_node(get_sliced_axes)? {
        match axes.iter_mut().find(|first| first.axis == second.axis) {
            Some(first) => *first = compose_slices(first, &second, dims[second.axis])?,
            None => axes.push(second),
        }
    }
    let collect_field =
        |field: fn(&SlicedAxis) -> Option<i64>| axes.iter().map(field).collect::<Option<Vec<_>>>();
    let starts = collect_field(|sliced| sliced.start.known())?;
    let ends = collect_field(|sliced| sliced.end.known())?;
    let axis_indices = collect_field(|sliced| Some(sliced.axis as i64))?;
    let steps = collect_field(|sliced| Some(sliced.step))?;
    let slice = if context.graph.opset < 10 {
        NewNode::new("Slice", [source.into()])
            .with(AttributeProto::ints("starts", starts))
            .with(AttributeProto::ints("ends", ends))
            .with(AttributeProto::ints("axes", axis_indices))
    } else {
        let inputs: [Operand; 5] = [
            source.into(),
            make_int_list(&starts)?,
            make_int_list(&ends)?,
            make_int_list(&axis_indices)?,
            make_int_list(&steps)?,
        ];
        NewNode::new("Slice", inputs)
    };
    Some(vec![slice.into()])
}

/// Composes two consecutive slices of an axis of dimension `dim`.
fn compose_slices(first: &SlicedAxis, second: &SlicedAxis, dim: Sym) -> Option<SlicedAxis> {
    let (start, end, step) = match dim {
        Sym::Known(dim) => compose_static_slices(first, second, dim)?,
        Sym::Expression(_) => compose_dynamic_slices(first, second)?,
    };
    Some(SlicedAxis { axis: first.axis, start: start.into(), end: end.into(), step })
}

/// Returns the start, end and step of the composed slice.
fn compose_static_slices(
    first: &SlicedAxis,
    second: &SlicedAxis,
    dim: i64,
) -> Option<(i64, i64, i64)> {
    let (offset, len) = first.get_known_range(dim)?;
    let (inner_offset, len) = second.get_known_range(len)?;
    if len == 0 {
        return Some((0, 0, 1));
    }
    let start = offset + inner_offset * first.step;
    let step = if len == 1 { 1 } else { first.step.checked_mul(second.step)? };
    let end = start + (len - 1) * step + step.signum();
    // An end of -1 would mean the last index.
    Some((start, if end < 0 { -dim - 1 } else { end }, step))
}

/// Returns the start, end and step of the composed slice, if they are independent of the dimension.
fn compose_dynamic_slices(first: &SlicedAxis, second: &SlicedAxis) -> Option<(i64, i64, i64)> {
    let [offset, inner_offset] = [first.start.known()?, second.start.known()?];
    if first.step != 1 || second.step < 1 || offset < 0 || inner_offset < 0 {
        return None;
    }
    let end = match (first.end.known()?, second.end.known()?) {
        (end, _) if second.extends_to_end() => end,
        (_, inner @ ..0) if first.extends_to_end() => inner,
        (_, inner) if first.extends_to_end() => offset.checked_add(inner)?,
        (end @ 0.., inner @ 0..) => end.min(offset.checked_add(inner)?),
        (end @ ..0, inner @ ..0) => end.checked_add(inner)?,
        _ => return None,
    };
    Some((offset.checked_add(inner_offset)?, end, second.step))
}
