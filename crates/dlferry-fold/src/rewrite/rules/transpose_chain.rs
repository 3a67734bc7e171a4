//! Merges two consecutive Transposes, or removes both if their permutations cancel.

use dlferry_codec::proto::AttributeProto;
use dlferry_graph::{
    graph::{Edit, NewNode, ValueId},
    ops::{Kind, get_permutation},
};

use super::RewriteContext;

pub fn rewrite_node(context: &RewriteContext<'_>) -> Option<Vec<Edit>> {
    let context = context.match_editable(Kind::Transpose)?;
    let first = context.get_producer(0)?.match_editable(Kind::Transpose)?;
    let (inner, outer) = (first.read_node(get_permutation)?, context.read_node(get_permutation)?);
    if inner.len() != outer.len() {
        return None;
    }
    make_transpose_edits(
        &context,
        first.input(0)?,
        outer.into_iter().map(|axis| inner[axis]).collect(),
    )
}

/// Returns the edits that replace the node by `source` with its axes permuted by `order`.
pub fn make_transpose_edits(
    context: &RewriteContext<'_>,
    source: ValueId,
    order: Vec<usize>,
) -> Option<Vec<Edit>> {
    if order.is_sorted() {
        return context.replace_output(source);
    }
    let perm = AttributeProto::ints("perm", order.into_iter().map(|axis| axis as i64));
    Some(vec![NewNode::new("Transpose", [source.into()]).with(perm).into()])
}
