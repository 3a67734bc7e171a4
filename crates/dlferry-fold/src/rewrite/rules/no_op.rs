//! Bypasses a node that returns an input unchanged.
//!
//! Each operator defines when it is a no-op: an Identity always, a Cast to its input's dtype, a
//! Slice of the full range.

use dlferry_graph::{
    graph::{Edit, ValueId},
    ops::Kind,
    protos::NodeExt,
};

use super::RewriteContext;

pub fn rewrite_node(context: &RewriteContext<'_>) -> Option<Vec<Edit>> {
    let (output, input) = find_passthrough(context)?;
    let mut edits = vec![Edit::Replace { old: output, new: input.into() }];
    if context.node().outputs.len() == 1 {
        edits.push(Edit::Remove);
    }
    Some(edits)
}

/// Returns the node's first output and the input that can replace it.
fn find_passthrough(context: &RewriteContext<'_>) -> Option<(ValueId, ValueId)> {
    let node = context.node();
    let operator = context.operator();
    let output = node.output(0).filter(|&output| context.graph[output].uses > 0)?;
    if !operator.can_be_no_op() || !context.is_pure() || node.proto.has_reference() {
        return None;
    }
    // An existing Identity proves that the type supports one, in case a graph output needs it
    // again.
    let has_identity = context.has_kind(Kind::Identity) && !context.graph[output].is_pinned;
    if !has_identity && !context.can_be_replaced(output) {
        return None;
    }
    let index = context.read_node(|inference| operator.find_no_op_input(inference))?;
    Some((output, node.input(index)?))
}
