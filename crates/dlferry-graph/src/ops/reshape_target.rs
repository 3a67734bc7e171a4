//! Analyzes the target of a Reshape, which is its `shape` input.
//!
//! An entry of -1 is inferred from the element count. Without `allowzero`, an entry of 0 copies the
//! input dimension, even if the entry is computed at run time.

use super::framework::InferenceContext;
use crate::{
    facts::data_type,
    symbols::{Sym, Symbols},
};

/// Returns a constant target that, without `allowzero`, is equivalent to the node's target in every
/// successful run. The target may contain 0 and -1.
pub fn find_constant_target(context: &InferenceContext<'_>) -> Option<Vec<i64>> {
    let data = context.get_input(0)?;
    let target = context.get_input(1).filter(|target| target.dtype == data_type::INT64)?;
    let allow_zero = context.get_flag("allowzero");
    if context.get_dims(1)?.len() != 1 || context.has_mistyped_attribute() {
        return None;
    }
    let mut entries = Vec::new();
    let mut has_computed_entry = false;
    let mut may_be_empty = false;
    for (axis, &entry) in target.integers()?.iter().enumerate() {
        let copied_dim = data.get_dim(axis, context.symbols);
        entries.push(match entry {
            Sym::Known(dim @ (-1 | 1..)) => dim,
            _ if copied_dim == Some(entry) || (entry == Sym::Known(0) && !allow_zero) => {
                may_be_empty |= !context.symbols.is_at_least(copied_dim?, 1);
                0
            }
            Sym::Known(_) => return None,
            Sym::Expression(_) => {
                has_computed_entry = true;
                -1
            }
        });
    }
    // A new -1 is ambiguous if another dimension is 0 at run time. With `allowzero`, ONNX Runtime
    // resolves such a -1, but without that attribute it rejects the node.
    let is_ambiguous =
        may_be_empty && (has_computed_entry || (allow_zero && entries.contains(&-1)));
    let inferred_count = entries.iter().filter(|&&entry| entry == -1).count();
    if is_ambiguous || inferred_count > 1 {
        return None;
    }
    Some(entries)
}

/// Returns a constant target that reshapes `input_shape` to `output_shape`, if one exists. The
/// target may contain 0 and -1.
pub fn find_target_between(
    symbols: &Symbols,
    input_shape: &[Sym],
    output_shape: &[Sym],
) -> Option<Vec<i64>> {
    let entry = |axis: usize| match output_shape[axis] {
        Sym::Known(dim @ 1..) => dim,
        dim if input_shape.get(axis) == Some(&dim) => 0,
        _ => -1,
    };
    let entries: Vec<i64> = (0..output_shape.len()).map(entry).collect();
    let Some(inferred_axis) = entries.iter().position(|&entry| entry == -1) else {
        return Some(entries);
    };
    let is_nonzero =
        |axis: usize| entries[axis] != -1 && symbols.is_at_least(output_shape[axis], 1);
    (0..output_shape.len()).filter(|&axis| axis != inferred_axis).all(is_nonzero).then_some(entries)
}

/// Returns whether a Reshape would produce the same output if its input had `other_shape`.
pub fn ignores_input_shape(context: &InferenceContext<'_>, other_shape: Option<&[Sym]>) -> bool {
    let symbols = context.symbols;
    let Some(target) = context.get_integers(1) else { return false };
    let cannot_be_zero = |entry: Sym| entry == Sym::Known(-1) || symbols.is_at_least(entry, 1);
    if context.get_flag("allowzero") {
        // If the target contains a 0, ONNX Runtime infers a -1 from the nonzero input dimensions.
        return target.iter().all(|&entry| cannot_be_zero(entry))
            || target.iter().all(|&entry| symbols.is_at_least(entry, 0));
    }
    let copies_same_dim = |axis: usize| {
        let input_dim = *context.get_dims(0)?.get(axis)?;
        let other_dim = *other_shape?.get(axis)?;
        let is_zero_with_entry = |dim| symbols.is_zero_when(dim, target[axis]);
        Some(
            input_dim == other_dim
                || (is_zero_with_entry(input_dim) && is_zero_with_entry(other_dim)),
        )
    };
    (0..target.len())
        .all(|axis| cannot_be_zero(target[axis]) || copies_same_dim(axis) == Some(true))
}

/// Returns the output dimensions of a Reshape whose input is not empty, with `None` for an entry of
/// -1.
pub fn get_dims_if_non_empty(context: &InferenceContext<'_>) -> Option<Vec<Option<Sym>>> {
    let dims = context.get_dims(0)?;
    let element_count = context.symbols.product(dims);
    let target = context.get_integers(1)?;
    let mut output_dims = Vec::with_capacity(target.len());
    for (axis, &entry) in target.iter().enumerate() {
        output_dims.push(match entry {
            Sym::Known(-1) => None,
            Sym::Known(0) => {
                let copied_dim = *dims.get(axis)?;
                if context.get_flag("allowzero") {
                    return None;
                }
                Some(copied_dim)
            }
            _ if context.symbols.is_at_least(entry, 0)
                && context.symbols.is_zero_when(element_count, entry) =>
            {
                Some(entry)
            }
            _ => return None,
        });
    }
    Some(output_dims)
}
