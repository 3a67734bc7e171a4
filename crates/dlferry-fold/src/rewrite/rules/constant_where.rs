//! Replaces a Where with a uniform condition by the selected input, or by an Expand of that input
//! if the other inputs broadcast it to a larger shape.
//!
//! ONNX Runtime's kernel may return 0 for a selected -0. It preserves -0 only in its last input,
//! and only if that is not broadcast. In all other cases the selected input must not contain -0.

use dlferry_graph::{
    facts::{Contents, data_type},
    graph::{Edit, NewNode, ValueId},
    ops::{Kind, excludes_negative_zero},
    symbols::Sym,
};

use super::{RewriteContext, context::make_int_list};

pub fn rewrite_node(context: &RewriteContext<'_>) -> Option<Vec<Edit>> {
    select_input(context, |selected, is_last_input| {
        let has_output_shape = || Some(context.get_dims(selected)? == context.get_output_dims()?);
        (is_last_input && has_output_shape() == Some(true))
            || !may_contain_negative_zero(context, selected)
    })
}

fn may_contain_negative_zero(context: &RewriteContext<'_>, value: ValueId) -> bool {
    let fact = context.get_fact(value);
    let producer = context.get_value_producer(value);
    match &fact.contents {
        Contents::Numbers(numbers) => numbers.iter().any(|n| *n == 0.0 && n.is_sign_negative()),
        _ if producer.is_some_and(|context| excludes_negative_zero(&context.node().proto)) => false,
        _ => fact.is_float() || fact.dtype == data_type::UNDEFINED,
    }
}

/// Returns the edits that replace the Where. `is_allowed` receives the selected value and whether
/// it is the last input, and can reject the rewrite.
pub fn select_input(
    context: &RewriteContext<'_>,
    is_allowed: impl Fn(ValueId, bool) -> bool,
) -> Option<Vec<Edit>> {
    let context = context.match_editable(Kind::Where)?;
    let condition = context.input(0)?;
    let output = context.output()?;
    let is_true = get_uniform_condition(&context, condition)?;
    let (if_true, if_false) = (context.input(1)?, context.input(2)?);
    let (selected, unselected) = if is_true { (if_true, if_false) } else { (if_false, if_true) };
    if !is_allowed(selected, !is_true) {
        return None;
    }
    let is_scalar = |value| context.get_dims(value).is_some_and(<[Sym]>::is_empty);
    if (is_scalar(condition) && is_scalar(unselected))
        || context.get_dims(selected)? == context.get_dims(output)?
    {
        return context.replace_output(selected);
    }
    if context.evaluation.is_constant(context.id) || !context.can_add_operator_for(output) {
        return None;
    }
    let (from, to) = (context.get_dims(selected)?, context.get_dims(output)?);
    // A 1 in an Expand's shape preserves the input's dimension, which therefore need not be known.
    let get_target_dim = |(axis, dim): (usize, &Sym)| {
        let input_dim = (axis + from.len()).checked_sub(to.len()).map(|axis| from[axis]);
        if input_dim == Some(*dim) { Some(1) } else { dim.known() }
    };
    let shape: Vec<i64> = to.iter().enumerate().map(get_target_dim).collect::<Option<_>>()?;
    Some(vec![NewNode::new("Expand", [selected.into(), make_int_list(&shape)?]).into()])
}

/// Returns the value of `condition` if all of its elements are equal.
fn get_uniform_condition(context: &RewriteContext<'_>, condition: ValueId) -> Option<bool> {
    if let Some(expand) =
        context.get_value_producer(condition).filter(|producer| producer.has_kind(Kind::Expand))
    {
        return context.get_uniform_element(expand.input(0)?).map(|fill| fill[0] != 0);
    }
    match context.get_fact(condition).to_known_integers() {
        Some(elements) => {
            let is_true = *elements.first()? != 0;
            let is_uniform = elements.iter().all(|&element| (element != 0) == is_true);
            if is_uniform { Some(is_true) } else { None }
        }
        None => context.get_uniform_element(condition).map(|fill| fill[0] != 0),
    }
}
