//! Bypasses a sequence that is built from known items at constant indices.
//!
//! - A SequenceAt is replaced by the item.
//! - A ConcatFromSequence becomes a Concat of the items, if the sequence then becomes dead. With
//!   `new_axis` each item needs an Unsqueeze, so at least as many nodes must become dead.

use dlferry_codec::proto::AttributeProto;
use dlferry_graph::{
    graph::{Edit, NewNode, Operand, ValueId},
    ops::{Kind, normalize_axis},
};

use super::RewriteContext;

/// Maximum number of items or edits in a sequence. The limit keeps the time linear.
const MAX_ITEMS: usize = 1024;

struct Items {
    values: Vec<ValueId>,
    /// The number of nodes that build the sequence, or `None` if any of them has another consumer.
    freed_node_count: Option<usize>,
}

pub fn rewrite_node(context: &RewriteContext<'_>) -> Option<Vec<Edit>> {
    if !matches!(context.kind(), Kind::SequenceAt | Kind::ConcatFromSequence)
        || !context.is_editable()
    {
        return None;
    }
    let Items { values, freed_node_count } = trace_items(context)?;
    if context.has_kind(Kind::SequenceAt) {
        let index = normalize_axis(get_integer_input(context, 1)?, values.len())?;
        return context.replace_output(values[index]);
    }
    let (axis, is_stack) = context.read_node(|inference| {
        Some((inference.get_int("axis")?, inference.get_flag("new_axis")))
    })?;
    // Stacking adds an Unsqueeze per item. A plain Concat needs only one node to become dead.
    let min_freed_count = if is_stack { values.len() } else { 1 };
    if !context.can_add_operator_for(*values.first()?) || freed_node_count? < min_freed_count {
        return None;
    }
    let make_operand = |item: ValueId| {
        if is_stack {
            context
                .make_node_with_ints("Unsqueeze", item.into(), "axes", vec![axis])
                .map(Operand::from)
        } else {
            Some(item.into())
        }
    };
    let operands: Vec<Operand> = values.into_iter().map(make_operand).collect::<Option<_>>()?;
    Some(vec![NewNode::new("Concat", operands).with(AttributeProto::int("axis", axis)).into()])
}

/// Returns the value of the input at `index`, if it is a known integer.
pub fn get_integer_input(context: &RewriteContext<'_>, index: usize) -> Option<i64> {
    context.read_node(|inference| inference.get_integer(index)?.known())
}

/// Returns the items of the sequence that is the first input of `consumer`, by following the
/// inserts and erases back to the sequence's creation and replaying them.
fn trace_items(consumer: &RewriteContext<'_>) -> Option<Items> {
    let mut producers = vec![consumer.get_producer(0)?];
    while let Some(last) = producers.last()
        && matches!(last.kind(), Kind::SequenceInsert | Kind::SequenceErase)
        && producers.len() <= MAX_ITEMS
    {
        producers.push(last.get_producer(0)?);
    }
    let mut values = Vec::new();
    for (step, producer) in producers.iter().rev().enumerate() {
        if producer.node().inputs.len() > MAX_ITEMS || !producer.is_editable() {
            return None;
        }
        let len = values.len();
        let get_index_or = |index, default| match producer.input(index) {
            Some(_) => get_integer_input(producer, index),
            None => Some(default),
        };
        match producer.kind() {
            Kind::SequenceEmpty => {}
            Kind::SequenceConstruct => values.extend(producer.node().inputs()),
            Kind::SequenceInsert if step > 0 => {
                let raw_index = get_index_or(2, len as i64)?;
                let index =
                    if raw_index == len as i64 { len } else { normalize_axis(raw_index, len)? };
                values.insert(index, producer.input(1)?);
            }
            Kind::SequenceErase if step > 0 => {
                let index = normalize_axis(get_index_or(1, -1)?, len)?;
                values.remove(index);
            }
            _ => return None,
        }
    }
    let has_single_use = |producer: &RewriteContext<'_>| {
        producer.output().is_some_and(|v| consumer.graph[v].uses == 1)
    };
    let freed_node_count =
        if producers.iter().all(has_single_use) { Some(producers.len()) } else { None };
    Some(Items { values, freed_node_count })
}
