//! Replaces the computed target of a Reshape by a constant, if literals, 0 (copy the input's
//! dimension) and -1 (infer the dimension) can express the same shape.

use dlferry_graph::{
    graph::{Edit, NewNode},
    ops::{Kind, find_constant_target, find_target_between},
    protos::NodeExt,
};

use super::{RewriteContext, context::make_int_list};

pub fn rewrite_node(context: &RewriteContext<'_>) -> Option<Vec<Edit>> {
    let node = context.node();
    if !context.has_kind(Kind::Reshape)
        || node.proto.has_reference()
        || context.is_computable(context.input(1)?)
    {
        return None;
    }
    let data = context.input(0)?;
    let derive_from_shapes = || {
        find_target_between(context.symbols, context.get_dims(data)?, context.get_output_dims()?)
    };
    let target = context.read_node(find_constant_target).or_else(derive_from_shapes)?;
    let reshape = NewNode::from_template(&node.proto, [data.into(), make_int_list(&target)?]);
    Some(vec![reshape.without("allowzero").into()])
}
