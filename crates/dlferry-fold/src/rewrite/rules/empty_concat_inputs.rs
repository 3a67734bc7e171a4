//! Removes the inputs of a Concat whose dimension along its axis is 0, such as an empty cache. If
//! one input remains, it replaces the node.
//!
//! ONNX Runtime lets an empty input differ along the other axes. If all inputs are empty, the first
//! input determines those dimensions, so it is removed only if that cannot change them.

use dlferry_graph::{
    graph::{Edit, ValueId},
    ops::{Kind, normalize_axis},
    symbols::Sym,
};

use super::RewriteContext;

pub fn rewrite_node(context: &RewriteContext<'_>) -> Option<Vec<Edit>> {
    if !context.has_kind(Kind::Concat) {
        return None;
    }
    let node = context.node();
    let has_zero =
        |input: ValueId| context.get_dims(input).is_some_and(|d| d.contains(&Sym::Known(0)));
    if !node.inputs().any(has_zero) || !context.is_editable() {
        return None;
    }
    let axis = context.read_node(|inference| inference.get_int("axis"))?;
    let is_empty = |input: ValueId| {
        let dims = context.get_dims(input).unwrap_or_default();
        normalize_axis(axis, dims.len()).is_some_and(|axis| dims[axis] == Sym::Known(0))
    };
    let mut retained: Vec<ValueId> = node.inputs().filter(|&input| !is_empty(input)).collect();
    let (first, new_first) = (context.input(0)?, *retained.first()?);
    let get_other_dims = |input: ValueId| {
        let dims = context.get_dims(input)?;
        let axis = normalize_axis(axis, dims.len())?;
        Some((&dims[..axis], &dims[axis + 1..]))
    };
    let has_elements = |&input: &ValueId| {
        context
            .get_dims(input)
            .is_some_and(|dims| dims.iter().all(|&dim| context.symbols.is_at_least(dim, 1)))
    };
    if get_other_dims(first) != get_other_dims(new_first) && !retained.iter().any(has_elements) {
        retained.insert(0, first);
    }
    match retained[..] {
        _ if retained.len() == node.inputs.len() => None,
        [input] => context.replace_output(input),
        _ => context.replace_inputs(retained),
    }
}
