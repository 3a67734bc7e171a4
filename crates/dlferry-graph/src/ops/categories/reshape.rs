//! Operators that change the shape of a tensor and preserve its elements.
//!
//! The `shape` input of a Reshape is called the *target*. An entry of -1 is inferred from the
//! element count, and without `allowzero` an entry of 0 copies the input dimension. An entry that
//! is computed at run time therefore equals the output dimension only if it cannot be -1, and
//! either cannot be 0 or would copy a 0.

use crate::{
    facts::MAX_ELEMENTS,
    ops::framework::{
        InferenceContext, Kind, Operator,
        context::{IntList, normalize_axes, normalize_axis},
        elements::copy_elements,
        match_unchanged_shape,
    },
    symbols::{InferenceMode, Sym},
};

pub fn find_operator(name: &str) -> Option<Operator> {
    let operator = match name {
        "Reshape" => Operator::pure(infer_reshape).kind(Kind::Reshape),
        "Flatten" => Operator::pure(infer_flatten).kind(Kind::Flatten),
        "Squeeze" => Operator::pure(infer_squeeze).kind(Kind::Squeeze),
        "Unsqueeze" => Operator::pure(infer_unsqueeze).kind(Kind::Unsqueeze),
        _ => return None,
    };
    Some(operator.elements(copy_elements).no_op(match_unchanged_shape).rearranges_elements())
}

fn infer_reshape(context: &mut InferenceContext<'_>) -> Option<()> {
    let Some(target) = context.get_integers(1) else {
        return context.set_shape(context.get_dims_from_input(1)?);
    };
    if target.iter().any(|entry| entry.known().is_some_and(|dim| dim < -1)) {
        return None;
    }
    let symbols = context.symbols;
    let element_count = context.get_dims(0).map(|dims| symbols.product(dims));
    if symbols.mode == InferenceMode::Conservative {
        assume_reshape_succeeds(context, target);
    }
    let mut output_dims: Vec<Option<Sym>> = (0..target.len())
        .map(|axis| get_certain_dim(context, target, axis, element_count))
        .collect();
    let certain_dims: Vec<Sym> = output_dims.iter().flatten().copied().collect();
    let certain_product = symbols.product(&certain_dims);
    let uncertain_count = target.len() - certain_dims.len();
    if certain_product == Sym::Known(0) && target.contains(&Sym::Known(-1)) {
        // onnx rejects a -1 together with a dimension of 0, but ONNX Runtime may resolve it.
        return context.report_disputed();
    }
    if let (Some(element_count), 0) = (element_count, uncertain_count) {
        symbols.require_equal(element_count, certain_product);
    }
    if let (Some(Sym::Known(element_count)), Sym::Known(certain_product)) =
        (element_count, certain_product)
    {
        let is_mismatch = if uncertain_count == 0 {
            element_count != certain_product
        } else {
            element_count.checked_rem(certain_product).is_some_and(|remainder| remainder != 0)
        };
        if is_mismatch {
            return context.report_impossible("differ in element count between `data` and `shape`");
        }
    }

    // Resolve a -1 last, because it depends on the other dimensions.
    let mut uncertain_axes: Vec<usize> =
        (0..target.len()).filter(|&a| output_dims[a].is_none()).collect();
    uncertain_axes.sort_by_key(|&axis| target[axis] == Sym::Known(-1));
    for axis in uncertain_axes {
        let other_dims: Vec<Sym> = output_dims.iter().flatten().copied().collect();
        let takes_remainder = uncertain_count == 1
            || (target[axis] == Sym::Known(-1) && symbols.mode == InferenceMode::Conservative);
        let remaining = if takes_remainder && other_dims.len() + 1 == target.len() {
            infer_remaining_dim(context, target[axis], &other_dims)
        } else {
            None
        };
        output_dims[axis] =
            Some(remaining.unwrap_or_else(|| resolve_zero_entry(context, target[axis], axis)));
    }
    context.set_shape(output_dims.into_iter().flatten().collect::<Vec<_>>())
}

/// Records the dimensions that must be at least 1 if the Reshape succeeds. Without `allowzero`,
/// ONNX Runtime rejects a dimension of 0 together with a -1, and an entry of 0 beyond the input
/// rank.
fn assume_reshape_succeeds(context: &InferenceContext<'_>, target: &[Sym]) {
    let Some(dims) = context.get_dims(0) else { return };
    if context.get_flag("allowzero") {
        return;
    }
    let has_remainder = target.contains(&Sym::Known(-1));
    for (axis, &entry) in target.iter().enumerate() {
        let dim = match dims.get(axis) {
            None if context.symbols.is_at_least(entry, 0) => entry,
            Some(&copied_dim) if has_remainder && [copied_dim, Sym::Known(0)].contains(&entry) => {
                copied_dim
            }
            _ => continue,
        };
        context.symbols.assume_dim_at_least(dim, 1);
    }
}

/// Returns the output dimension for `target[axis]`, or `None` if that entry may be -1 or a 0 that
/// copies a different dimension. `element_count` is that of the input.
fn get_certain_dim(
    context: &InferenceContext<'_>,
    target: &[Sym],
    axis: usize,
    element_count: Option<Sym>,
) -> Option<Sym> {
    let symbols = context.symbols;
    let entry = target[axis];
    // The input dimension that an entry of 0 would copy.
    let copied_dim = match context.get_input(0)?.get_dim(axis, symbols) {
        Some(dim) if !context.get_flag("allowzero") => Some(dim),
        _ => None,
    };
    if copied_dim.is_some() && (entry == Sym::Known(0) || copied_dim == Some(entry)) {
        return copied_dim;
    }
    // An entry is the output dimension unless it is -1, or a 0 that copies.
    let min_plain_entry = if copied_dim.is_some() { 1 } else { 0 };
    if symbols.is_at_least(entry, min_plain_entry) {
        return Some(entry);
    }
    if symbols.mode == InferenceMode::Conservative {
        let copied_dim = copied_dim?;
        if !symbols.is_at_least(entry, 0) {
            return None;
        }
        let is_zero_preserved = symbols.is_zero_when(copied_dim, entry)
            || element_count.is_some_and(|element_count| {
                is_only_possible_zero(context, target, axis, element_count)
            });
        return is_zero_preserved.then_some(entry);
    }
    // An entry that is derived from the input dimensions is assumed to be 0 only for an empty
    // input.
    let element_count = element_count?;
    if symbols.is_le(entry, 0.into()) {
        return None;
    }
    let is_derived_from_input =
        symbols.is_determined_by(entry, element_count) && symbols.is_at_least(entry, 0);
    (is_derived_from_input || symbols.divide_exactly(element_count, entry).is_some())
        .then_some(entry)
}

/// Returns whether `target[axis] == 0` implies an empty input while no other output dimension can
/// be 0. The node then succeeds only if the copied dimension is also 0.
///
/// For example, take the input shape `[4, n]` and the target `[n, 4]`. If `n` is 0, the entry
/// copies 4, and reshaping 0 elements to 16 fails.
fn is_only_possible_zero(
    context: &InferenceContext<'_>,
    target: &[Sym],
    axis: usize,
    element_count: Sym,
) -> bool {
    let symbols = context.symbols;
    let mut other_entries = target.iter().enumerate().filter(|&(other_axis, _)| other_axis != axis);
    symbols.is_zero_when(element_count, target[axis])
        && other_entries.all(|(_, &other)| {
            symbols.is_at_least(other, 0) && !symbols.may_both_be_zero(target[axis], other)
        })
}

/// Returns the output dimension for `entry`, from the input's element count and `other_dims`.
fn infer_remaining_dim(
    context: &InferenceContext<'_>,
    entry: Sym,
    other_dims: &[Sym],
) -> Option<Sym> {
    let symbols = context.symbols;
    let dims = context.get_dims(0)?;
    let divide_products = |dims: &[Sym], other_dims: &[Sym]| {
        let [element_count, divisor] = [dims, other_dims].map(|factors| symbols.product(factors));
        symbols
            .divide_exactly(element_count, divisor)
            .unwrap_or_else(|| symbols.floor_div(element_count, divisor))
    };
    if symbols.is_at_least(symbols.product(other_dims), 1) {
        return Some(divide_products(dims, other_dims));
    }
    if entry != Sym::Known(-1) {
        return None;
    }
    if symbols.mode == InferenceMode::AssumeValid || !context.get_flag("allowzero") {
        return Some(divide_products(dims, other_dims));
    }
    // With `allowzero`, ONNX Runtime accepts a -1 together with a dimension of 0, and excludes
    // every 0 from the division. A dimension that occurs in both shapes therefore always cancels.
    let mut unmatched = dims.to_vec();
    let mut unmatched_other_dims = Vec::new();
    for &other_dim in other_dims {
        match unmatched.iter().position(|&dim| dim == other_dim) {
            Some(index) => _ = unmatched.swap_remove(index),
            None => unmatched_other_dims.push(other_dim),
        }
    }
    if unmatched
        .iter()
        .chain(&unmatched_other_dims)
        .all(|&other_dim| symbols.is_at_least(other_dim, 1))
    {
        Some(divide_products(&unmatched, &unmatched_other_dims))
    } else {
        Some(symbols.infer_remaining_dim(dims, other_dims))
    }
}

/// Returns the output dimension for `entry`, which copies the input dimension if it is 0 at run
/// time.
fn resolve_zero_entry(context: &InferenceContext<'_>, entry: Sym, axis: usize) -> Sym {
    let symbols = context.symbols;
    let copied_dim = context.get_input(0).and_then(|input| input.get_dim(axis, symbols));
    let Some(copied_dim) = copied_dim else { return symbols.make_dim() };
    if !symbols.is_at_least(entry, 0) {
        return symbols.make_dim();
    }
    match symbols.mode {
        InferenceMode::AssumeValid => {
            let is_zero = symbols.compare_less_or_equal(entry, Sym::Known(0));
            symbols.add(entry, symbols.mul(is_zero, copied_dim))
        }
        InferenceMode::Conservative => symbols.replace_zero(entry, copied_dim),
    }
}

fn infer_flatten(context: &mut InferenceContext<'_>) -> Option<()> {
    let Some(dims) = context.get_dims(0) else { return context.set_rank(2) };
    let axis = context.get_int("axis").unwrap_or(1);
    let axis =
        if axis == dims.len() as i64 { dims.len() } else { normalize_axis(axis, dims.len())? };
    context
        .set_shape([context.symbols.product(&dims[..axis]), context.symbols.product(&dims[axis..])])
}

/// Returns whether `axes` has a negative entry before opset 11. onnx's shape inference ignores such
/// an axis, but ONNX Runtime's kernel does not.
pub fn has_negative_axis_before_opset_11(context: &InferenceContext<'_>, axes: &[i64]) -> bool {
    context.opset < 11 && axes.iter().any(|&axis| axis < 0)
}

fn infer_squeeze(context: &mut InferenceContext<'_>) -> Option<()> {
    let axes = context.get_int_list("axes", 1);
    if let IntList::Known(axes) = &axes
        && (axes.is_empty() || has_negative_axis_before_opset_11(context, axes))
    {
        // For an empty `axes`, ONNX Runtime removes every dimension of 1, and onnx removes none.
        return context.report_disputed();
    }
    let dims = context.get_dims(0)?;
    let removed_axes = match axes {
        IntList::Known(axes) => normalize_axes(&axes, dims.len())?,
        IntList::Unknown => {
            let axis_count = context.count_unknown_axes(1).filter(|&count| count > 0)?;
            return context.set_rank(dims.len().checked_sub(axis_count)?);
        }
        IntList::Absent => {
            let shape = context.get_input(0)?.shape()?;
            (0..dims.len()).filter(|&axis| shape[axis] == 1).collect()
        }
    };
    if removed_axes.iter().any(|&axis| dims[axis].known().is_some_and(|dim| dim != 1)) {
        return context.report_impossible("have a dimension other than 1 at an axis in `axes`");
    }
    let kept = (0..dims.len()).filter(|axis| !removed_axes.contains(axis));
    context.set_shape(kept.map(|axis| dims[axis]).collect::<Vec<_>>())
}

fn infer_unsqueeze(context: &mut InferenceContext<'_>) -> Option<()> {
    let mut dims = context.get_dims(0)?.to_vec();
    let IntList::Known(axes) = context.get_int_list("axes", 1) else {
        return context.set_rank(dims.len() + context.count_unknown_axes(1)?);
    };
    if axes.len() > MAX_ELEMENTS || has_negative_axis_before_opset_11(context, &axes) {
        return None;
    }
    let mut axes = normalize_axes(&axes, dims.len() + axes.len())?;
    axes.sort_unstable();
    for axis in axes {
        dims.insert(axis, Sym::Known(1));
    }
    context.set_shape(dims)
}

#[cfg(test)]
mod tests {
    use crate::ops::{Diagnosis, framework::testing::make_case};

    #[test]
    fn reshape_resolves_zero_and_minus_one() {
        assert_eq!(
            make_case("Reshape", ["n, m, 6", "= 0, -1, 3"]).format_shapes(),
            "[n, 2 * m, 3]"
        );
        assert_eq!(make_case("Reshape", ["n, m, 6", "= n * m, 6"]).format_shapes(), "[n * m, 6]");
    }

    #[test]
    fn reshape_is_conservative_for_possibly_zero_dims() {
        assert_eq!(
            make_case("Reshape", ["n, m", "= m, n"]).conservative().format_shapes(),
            "[?, ?]"
        );
        let reshape = make_case("Reshape", ["n, m", "= -1, m"]).conservative();
        assert_eq!(reshape.find_no_op_input(), Some(0));
        assert_eq!(reshape.int("allowzero", 1).find_no_op_input(), None);
    }

    #[test]
    fn reshape_flags_minus_one_with_zero_dim_as_disputed() {
        let empty = make_case("Reshape", ["0, 3", "= 0, -1"]).int("allowzero", 1);
        assert_eq!(
            (empty.infer_diagnosis(), &*empty.format_shapes()),
            (Diagnosis::Disputed, "[...]")
        );
    }

    #[test]
    fn squeeze_flags_ambiguous_axes_as_disputed() {
        let negative_axis = make_case("Squeeze", ["2, 1"]).ints("axes", [-1]).opset(9);
        for squeeze in [negative_axis, make_case("Squeeze", ["1, 2", "="])] {
            assert_eq!(
                (squeeze.infer_diagnosis(), &*squeeze.format_shapes()),
                (Diagnosis::Disputed, "[...]")
            );
        }
    }

    #[test]
    fn reshape_reports_element_count_mismatch() {
        assert!(matches!(
            make_case("Reshape", ["2, 3", "= 4, -1"]).infer_diagnosis(),
            Diagnosis::Impossible(_)
        ));
    }
}
