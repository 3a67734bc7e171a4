//! Collapses a chain of shape-only nodes: Reshape, Flatten, Squeeze, Unsqueeze, and a Transpose
//! that moves only unit axes.
//!
//! The last node is replaced by one of the following, applied to the earliest possible value in the
//! chain:
//!
//! - no node, if the shapes are equal;
//! - a Reshape with the existing target, unless a 0 in the target would then copy another
//!   dimension;
//! - an Unsqueeze or a Squeeze, if the shapes differ only in unit axes;
//! - a Reshape with a new constant target.
//!
//! A Reshape with a computed target, and such a Transpose, are replaced even without a chain.

use dlferry_graph::{
    graph::{Edit, NewNode, ValueId},
    ops::{Kind, find_target_between, get_permutation, ignores_input_shape},
    symbols::Sym,
};

use super::{RewriteContext, context::make_int_list};

/// Maximum length of a followed chain. The earlier nodes have already been collapsed.
const MAX_CHAIN_LEN: usize = 8;

pub fn rewrite_node(context: &RewriteContext<'_>) -> Option<Vec<Edit>> {
    if !is_reshaping(context) {
        return None;
    }
    let input = context.input(0)?;
    let get_source =
        |&value: &ValueId| context.get_value_producer(value).filter(is_reshaping)?.input(0);
    let sources: Vec<ValueId> =
        std::iter::successors(Some(input), get_source).take(MAX_CHAIN_LEN).collect();
    if let Some(&source) = sources.iter().rfind(|&&source| has_output_shape(context, source)) {
        return context.replace_output(source);
    }

    let has_computed_target =
        context.has_kind(Kind::Reshape) && !context.is_computable(context.input(1)?);
    let is_worth_replacing_alone = has_computed_target || context.has_kind(Kind::Transpose);
    let make_edit = |&source: &ValueId| {
        if source == input && !is_worth_replacing_alone {
            return None;
        }
        // Changing the operator makes the model harder to read, so it is done only if a node
        // becomes dead.
        let frees_node = is_worth_replacing_alone || context.get_exclusive_producer(0).is_some();
        let may_change_operator = frees_node && context.can_add_operator_for(source);
        let try_existing_target =
            || if source == input { None } else { reuse_target(context, source) };
        let try_new_node = || {
            let edit = make_reshaping_node(context, source, |kind| {
                may_change_operator || context.has_kind(kind)
            })?;
            if frees_node || context.may_grow { Some(edit) } else { None }
        };
        if has_computed_target {
            try_new_node().or_else(try_existing_target)
        } else {
            try_existing_target().or_else(try_new_node)
        }
    };
    let edit = sources.iter().rev().find_map(make_edit)?;
    Some(vec![edit])
}

/// Returns whether the node is editable and changes only the shape.
pub fn is_reshaping(context: &RewriteContext<'_>) -> bool {
    let moves_only_unit_axes = || {
        let dims = context.get_dims(context.input(0)?)?;
        let order = context.read_node(get_permutation)?;
        Some(order.into_iter().filter(|&axis| dims[axis] != Sym::Known(1)).is_sorted())
    };
    let keeps_order = match context.kind() {
        Kind::Reshape | Kind::Flatten | Kind::Squeeze | Kind::Unsqueeze => true,
        Kind::Transpose => moves_only_unit_axes() == Some(true),
        _ => false,
    };
    keeps_order && context.is_editable()
}

/// Returns whether `value`, which has as many elements as the node's output, also has its shape.
/// One dimension may be unproven, since nonzero remaining dimensions determine it.
pub fn has_output_shape(context: &RewriteContext<'_>, value: ValueId) -> bool {
    let shapes = context.get_dims(value).zip(context.get_output_dims());
    let Some((dims, expected)) = shapes.filter(|(dims, expected)| dims.len() == expected.len())
    else {
        return false;
    };
    let mut shared = dims.iter().zip(expected).filter(|(dims, expected)| dims == expected);
    match dims.len() - shared.clone().count() {
        0 => true,
        1 => shared.all(|(&dim, _)| context.symbols.is_at_least(dim, 1)),
        _ => false,
    }
}

/// Returns an edit that sets a Reshape's data input to `source`, if the existing target then yields
/// the same shape.
fn reuse_target(context: &RewriteContext<'_>, source: ValueId) -> Option<Edit> {
    if !context.has_kind(Kind::Reshape) {
        return None;
    }
    let has_same_shape = context
        .read_node(|inference| Some(ignores_input_shape(inference, context.get_dims(source))))?;
    if has_same_shape { Some(Edit::SetInput(0, source.into())) } else { None }
}

/// Returns a node that reshapes `source` to the visited node's output shape, using only operators
/// that `is_allowed` accepts.
fn make_reshaping_node(
    context: &RewriteContext<'_>,
    source: ValueId,
    is_allowed: impl Fn(Kind) -> bool,
) -> Option<Edit> {
    let (from, to) = (context.get_dims(source)?, context.get_output_dims()?);
    let node = if let Some(axes) = find_unit_axes(from, to)
        && is_allowed(Kind::Unsqueeze)
    {
        context.make_node_with_ints("Unsqueeze", source.into(), "axes", axes)?
    } else if let Some(axes) = find_unit_axes(to, from)
        && is_allowed(Kind::Squeeze)
    {
        context.make_node_with_ints("Squeeze", source.into(), "axes", axes)?
    } else if is_allowed(Kind::Reshape) {
        NewNode::new(
            "Reshape",
            [source.into(), make_int_list(&find_target_between(context.symbols, from, to)?)?],
        )
    } else {
        return None;
    };
    Some(node.into())
}

/// Returns the unit axes whose removal turns `long` into `short`.
fn find_unit_axes(short: &[Sym], long: &[Sym]) -> Option<Vec<i64>> {
    let mut unmatched = short.iter().peekable();
    let mut axes = Vec::new();
    for (axis, dim) in (0..).zip(long) {
        match unmatched.next_if_eq(&dim) {
            Some(_) => {}
            None if *dim == Sym::Known(1) => axes.push(axis),
            None => return None,
        }
    }
    if unmatched.peek().is_some() {
        return None;
    }
    Some(axes)
}
