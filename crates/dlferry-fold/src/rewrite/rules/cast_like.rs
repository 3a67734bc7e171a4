//! Replaces a CastLike by a Cast when the target dtype is known, which removes the use of the
//! second input.

use dlferry_codec::proto::AttributeProto;
use dlferry_graph::{
    facts::data_type,
    graph::{Edit, NewNode},
    ops::Kind,
};

use super::RewriteContext;

pub fn rewrite_node(context: &RewriteContext<'_>) -> Option<Vec<Edit>> {
    if !context.has_kind(Kind::CastLike) {
        return None;
    }
    let &[Some(data), Some(like)] = &context.node().inputs[..] else { return None };
    let dtype = context.get_fact(like).dtype;
    if dtype == data_type::UNDEFINED || !(context.is_computable(data) || context.is_editable()) {
        return None;
    }
    let cast = NewNode::new("Cast", [data.into()]).with_attributes(&context.node().proto.attribute);
    Some(vec![cast.with(AttributeProto::int("to", dtype.into())).into()])
}
