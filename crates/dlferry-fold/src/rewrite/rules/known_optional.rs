//! Replaces an OptionalGetElement by the element.
//!
//! - If the input is a tensor or a sequence instead of an optional, the input is the element.
//! - If an Optional node produces the input, that node's input is the element.
//!
//! OptionalHasElement needs no rewrite, since inference computes its result.

use dlferry_graph::{facts::data_type, graph::Edit, ops::Kind};

use super::RewriteContext;

pub fn rewrite_node(context: &RewriteContext<'_>) -> Option<Vec<Edit>> {
    let context = context.match_editable(Kind::OptionalGetElement)?;
    let input = context.input(0)?;
    let fact = context.get_fact(input);
    if fact.dtype != data_type::UNDEFINED || fact.sequence().is_some() {
        return context.replace_output(input);
    }
    let optional = context.get_producer(0)?.match_editable(Kind::Optional)?;
    context.replace_output(optional.input(0)?)
}
