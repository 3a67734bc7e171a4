//! Removes `x * 1`, `x / 1`, `x - 0` and `x + -0` where the result stays bit-identical.
//!
//! The only effect of such a node on a float is to quiet a signaling NaN, so there are two cases:
//!
//! - The node is removed if `x` cannot contain a signaling NaN, as when arithmetic produces it.
//! - An arithmetic consumer bypasses the node, since it quiets the NaN itself. The consumer must be
//!   elementwise, with no other operand that may be NaN: which of two NaNs a processor returns may
//!   depend on whether one is signaling.
//!
//! `x + 0` is retained, since it turns -0 into 0. The Mul by a normalization's scale, whose initial
//! value is all ones, is also retained: without that Mul, ONNX Runtime would not fuse the
//! normalization, and would round differently.

use dlferry_graph::{
    facts::{Contents, data_type},
    graph::{Edit, ValueId},
    ops::{Kind, SignalingNans},
};

use super::RewriteContext;

/// Maximum number of values that [`has_no_signaling_nan`] visits.
const MAX_VISITS: usize = 32;

pub fn rewrite_node(context: &RewriteContext<'_>) -> Option<Vec<Edit>> {
    if context.operator().nans != SignalingNans::Quiets {
        return None;
    }
    if let Some(passthrough) = get_exact_operand(context)
        && has_no_signaling_nan(context, passthrough)
    {
        return context.replace_output(passthrough);
    }
    let bypass_producer = |index| {
        let passthrough = get_exact_operand(&context.get_producer(index)?)?;
        let mut operands = context.node().inputs().enumerate();
        let is_only_nan = context.operator().is_elementwise
            && operands.all(|(i, operand)| i == index || has_no_nan(context, operand));
        if !is_only_nan || !context.is_editable() {
            return None;
        }
        Some(Edit::SetInput(index, passthrough.into()))
    };
    let edits: Vec<Edit> = (0..context.node().inputs.len()).filter_map(bypass_producer).collect();
    if edits.is_empty() { None } else { Some(edits) }
}

/// Returns [`get_passthrough_operand`] for -0, unless the node may be the scale of a normalization.
fn get_exact_operand(context: &RewriteContext<'_>) -> Option<ValueId> {
    let passthrough = get_passthrough_operand(context, -0.0)?;
    let is_vector = |input| {
        input != passthrough
            && context.get_fact(input).get_element_count().is_some_and(|len| len > 1)
    };
    let is_scale = context.kind() == Kind::Mul
        && context.node().inputs().any(is_vector)
        && context
            .get_value_producer(passthrough)
            .is_some_and(|producer| matches!(producer.kind(), Kind::Div | Kind::Mul | Kind::Cast));
    (!is_scale).then_some(passthrough)
}

/// Returns `x` if the node is `x * 1`, `x / 1`, `x + zero` or `x - -zero`. The node preserves the
/// sign of zeros if `zero` is -0, but not if it is 0.
pub fn get_passthrough_operand(context: &RewriteContext<'_>, zero: f64) -> Option<ValueId> {
    let (neutral, neutral_indices): (f64, &[usize]) = match context.kind() {
        Kind::Add => (zero, &[1, 0]),
        Kind::Sub => (-zero, &[1]),
        Kind::Mul => (1.0, &[1, 0]),
        Kind::Div => (1.0, &[1]),
        _ => return None,
    };
    neutral_indices.iter().find_map(|&index| {
        let operand =
            context.input(index).filter(|&input| context.graph.constant(input).is_some())?;
        let passthrough = context.input(1 - index)?;
        let keeps_shape = context.get_dims(operand)?.is_empty()
            || context.get_dims(passthrough)? == context.get_output_dims()?;
        let is_neutral = keeps_shape
            && context.node().inputs.len() == 2
            && context.is_filled_with(operand, neutral);
        if is_neutral && context.is_editable() { Some(passthrough) } else { None }
    })
}

/// Returns whether the node quiets every NaN in its inputs. A node with a bias and empty weights
/// does not, since it may copy the bias.
fn is_nan_quieting(context: &RewriteContext<'_>) -> bool {
    let has_weights = || {
        context
            .input(1)
            .and_then(|w| context.get_fact(w).get_element_count())
            .is_some_and(|len| len > 0)
    };
    context.operator().nans == SignalingNans::Quiets
        && (context.input(2).is_none() || has_weights())
}

fn has_no_nan(context: &RewriteContext<'_>, value: ValueId) -> bool {
    let fact = context.get_fact(value);
    match &fact.contents {
        Contents::Numbers(numbers) => !numbers.iter().any(|number| number.is_nan()),
        _ => fact.has_basic_dtype() && !fact.is_float() && fact.dtype != data_type::STRING,
    }
}

/// Returns whether `value` derives from arithmetic or from NaN-free data, searching backwards
/// through Casts and nodes that propagate NaNs unchanged.
fn has_no_signaling_nan(context: &RewriteContext<'_>, value: ValueId) -> bool {
    let mut pending = vec![value];
    for _ in 0..MAX_VISITS {
        let Some(value) = pending.pop() else { return true };
        if has_no_nan(context, value) {
            continue;
        }
        let Some(producer) = context.get_value_producer(value) else { return false };
        let node = producer.node();
        // An attribute may contain a fill value.
        let has_float_attribute = node
            .proto
            .attribute
            .iter()
            .any(|attribute| attribute.f.is_some() || attribute.t.is_some());
        match producer.operator().nans {
            _ if is_nan_quieting(&producer) => {}
            SignalingNans::Passes if !has_float_attribute && !node.inputs.is_empty() => {
                pending.extend(node.inputs())
            }
            _ if producer.has_kind(Kind::Cast) => pending.extend(node.inputs()),
            _ => return false,
        }
    }
    pending.is_empty()
}
