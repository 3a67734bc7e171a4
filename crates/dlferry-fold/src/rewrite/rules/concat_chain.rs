//! Merges a Concat into its only consumer, if that is a Concat along the same axis.
//!
//! `Concat(Concat(a, b), c)` becomes `Concat(a, b, c)`. An inner Concat of constants is retained
//! unless the outer Concat is constant too, since its result can be stored as one tensor.

use dlferry_graph::{
    graph::Edit,
    ops::{Kind, normalize_axis},
};

use super::RewriteContext;

/// Maximum input count of a merged Concat. The limit keeps the time linear in the chain's length.
const MAX_INPUTS: usize = 128;

pub fn rewrite_node(context: &RewriteContext<'_>) -> Option<Vec<Edit>> {
    let node = context.node();
    if !context.has_kind(Kind::Concat) {
        return None;
    }
    let mut inputs = Vec::new();
    let mut input_count = node.inputs.len();
    let mut is_changed = false;
    for index in 0..node.inputs.len() {
        if let Some(inner) = context.get_exclusive_producer(index)
            && inner.has_kind(Kind::Concat)
            && input_count + inner.node().inputs.len() <= MAX_INPUTS
            && inner.is_editable()
            && can_merge_concats(&inner, context)
        {
            inputs.extend(inner.node().inputs());
            input_count += inner.node().inputs.len();
            is_changed = true;
        } else {
            inputs.push(context.input(index)?);
        }
    }
    if !is_changed || !context.is_editable() {
        return None;
    }
    context.replace_inputs(inputs)
}

fn can_merge_concats(inner: &RewriteContext<'_>, outer: &RewriteContext<'_>) -> bool {
    if inner.evaluation.is_constant(inner.id) && !outer.evaluation.is_constant(outer.id) {
        return false;
    }
    let axes = [inner, outer].map(|concat| concat.read_node(|inference| inference.get_int("axis")));
    let [Some(inner_axis), Some(outer_axis)] = axes else { return false };
    if inner_axis == outer_axis {
        return true;
    }
    // Either axis may be negative.
    let Some(dims) = inner.get_output_dims() else { return false };
    normalize_axis(inner_axis, dims.len())
        .is_some_and(|axis| normalize_axis(outer_axis, dims.len()) == Some(axis))
}
