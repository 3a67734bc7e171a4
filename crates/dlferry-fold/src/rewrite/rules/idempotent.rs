//! Removes the second of two consecutive idempotent nodes, such as a Relu of a Relu or a Clip to
//! the same bounds. For a self-inverse operator, such as Neg or Not, both nodes are bypassed.

use dlferry_graph::{graph::Edit, ops::AppliedTwice};

use super::{RewriteContext, cse::has_same_operator};

pub fn rewrite_node(context: &RewriteContext<'_>) -> Option<Vec<Edit>> {
    if context.operator().twice == AppliedTwice::Unknown {
        return None;
    }
    let first = context.get_producer(0).filter(|first| has_same_operator(first, context))?;
    let input_count = context.node().inputs.len().max(first.node().inputs.len());
    let has_same_operands =
        (1..input_count).all(|index| first.input(index) == context.input(index));
    // With different broadcasting, a kernel may select the other of two equal operands, such as 0
    // and -0.
    let [before, after] = [first.input(0)?, context.output()?].map(|value| context.get_fact(value));
    let keeps_shape =
        input_count == 1 || (&before.dims, before.unranked) == (&after.dims, after.unranked);
    if !has_same_operands || !keeps_shape || !context.is_editable() || !first.is_editable() {
        return None;
    }
    match context.operator().twice {
        AppliedTwice::SelfInverse => context.replace_output(first.input(0)?),
        _ => context.replace_output(first.output()?),
    }
}
