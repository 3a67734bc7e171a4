//! Replaces a Concat of all outputs of a Split, in order and along the same axis, by the Split's
//! input.

use dlferry_graph::{graph::Edit, ops::Kind};

use super::RewriteContext;

pub fn rewrite_node(context: &RewriteContext<'_>) -> Option<Vec<Edit>> {
    if !context.has_kind(Kind::Concat) {
        return None;
    }
    let split = context.get_producer(0)?.match_editable(Kind::Split)?;
    if context.node().inputs[..] != split.node().outputs[..] || !context.is_editable() {
        return None;
    }
    let source = split.input(0)?;
    let rank = context.get_dims(source)?.len();
    let [concat_axis, split_axis] =
        [context, &split].map(|node| node.read_node(|inference| inference.get_axis(0, rank)));
    if concat_axis? == split_axis? { context.replace_output(source) } else { None }
}
