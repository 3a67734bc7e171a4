//! Operators that slice, crop or pad a tensor.

use super::reshape::has_negative_axis_before_opset_11;
use crate::{
    ops::framework::{
        AppliedTwice, InferenceContext, Kind, Operator,
        context::{IntList, normalize_axes, normalize_axes_or_all, to_symbols},
        cost,
        elements::{TrackedInput, generate_elements},
        infer_same_shape,
    },
    symbols::{InferenceMode, Sym, Symbols},
};

/// No dimension reaches this value, so a bound at or above it means the end of the axis.
const UNBOUNDED_END: i64 = 1 << 62;
/// A bound at or below this value precedes the first element for any dimension.
const UNBOUNDED_START: i64 = -UNBOUNDED_END;

pub fn find_operator(name: &str) -> Option<Operator> {
    Some(match name {
        "Slice" => Operator::pure(infer_slice)
            .kind(Kind::Slice)
            .elements(infer_slice_elements)
            .no_op(match_full_slice)
            .rearranges_elements(),
        "Pad" => {
            Operator::pure(infer_pad).kind(Kind::Pad).no_op(match_zero_padding).moves_elements()
        }
        "CenterCropPad" => {
            Operator::pure(infer_center_crop_pad).cost(estimate_center_crop_pad_cost)
        }
        "Trilu" => {
            Operator::pure(infer_same_shape).twice(AppliedTwice::Idempotent).moves_elements()
        }
        _ => return None,
    })
}

/// One axis of a Slice.
#[derive(Clone, Copy)]
pub struct SlicedAxis {
    pub axis: usize,
    pub start: Sym,
    pub end: Sym,
    pub step: i64,
}

impl SlicedAxis {
    /// Returns whether the slice extends to the end of the axis. Some exporters write `i32::MAX`
    /// for that, which ONNX Runtime interprets as the end for any dimension.
    pub fn extends_to_end(&self) -> bool {
        let is_unbounded = |end| end >= UNBOUNDED_END || end == i64::from(i32::MAX);
        self.step > 0 && self.end.known().is_some_and(is_unbounded)
    }

    /// Returns the first index and the index count for an axis of length `dim`, or `None` if a
    /// bound is symbolic or implementations differ.
    pub fn get_known_range(&self, dim: i64) -> Option<(i64, i64)> {
        let start = self.start.known()?;
        let end = self.end.known()?;
        // ONNX Runtime interprets `i32::MAX` and `i64::MAX` as the end of the axis in either
        // direction.
        let is_max_integer = end == i64::MAX || end == i64::from(i32::MAX);
        if is_max_integer && (self.step < 0 || dim > end) {
            return None;
        }
        if dim <= 0 {
            return Some((0, 0));
        }
        let wrap = |index: i64| if index < 0 { index + dim } else { index };
        let (first, span) = if self.step > 0 {
            let first = wrap(start).clamp(0, dim);
            (first, wrap(end).clamp(0, dim) - first)
        } else if wrap(start) >= 0 {
            let first = wrap(start).min(dim - 1);
            (first, first - wrap(end).clamp(-1, dim - 1))
        } else {
            // For a start before the first element, NumPy selects nothing and ONNX selects that
            // element.
            return None;
        };
        Some((first, span.max(0).unsigned_abs().div_ceil(self.step.unsigned_abs()) as i64))
    }

    fn compute_len(&self, dim: Sym, context: &InferenceContext<'_>) -> Sym {
        let symbols = context.symbols;
        let len = match (dim, self.start, self.end) {
            (Sym::Known(dim), Sym::Known(_), Sym::Known(_)) => self
                .get_known_range(dim)
                .map(|(_, len)| len.into())
                .or_else(|| context.report_disputed()),
            _ => self.compute_span(dim, symbols).map(|span| {
                symbols.ceil_div(symbols.max(span, Sym::Known(0)), self.step.saturating_abs())
            }),
        };
        let arguments = [dim, self.start, self.end, self.step.into()];
        len.unwrap_or_else(|| symbols.make_opaque_dim("slice", &arguments))
    }

    /// Returns the distance from the first index to the end, in the direction of `step`.
    fn compute_span(&self, dim: Sym, symbols: &Symbols) -> Option<Sym> {
        if self.step < 0 {
            let is_full_reversal =
                self.start == Sym::Known(-1) && self.end.known()? <= -UNBOUNDED_END;
            return is_full_reversal.then_some(dim);
        }
        let clamp_bound = |bound: Sym| {
            let index = match bound {
                Sym::Known(UNBOUNDED_END..) => return Some(dim),
                Sym::Known(..=UNBOUNDED_START) => return Some(Sym::Known(0)),
                _ if symbols.is_at_least(bound, 0) => bound,
                _ if symbols.is_negative(bound) => symbols.add(dim, bound),
                _ if symbols.mode == InferenceMode::Conservative => return None,
                _ => symbols.add(bound, symbols.mul(dim, symbols.compare_less(bound, 0.into()))),
            };
            Some(symbols.min(symbols.max(index, Sym::Known(0)), dim))
        };
        let end = if self.extends_to_end() { dim } else { clamp_bound(self.end)? };
        Some(symbols.sub(end, clamp_bound(self.start)?))
    }
}

/// Returns the sliced axes of a Slice, from its attributes or its inputs.
pub fn get_sliced_axes(context: &InferenceContext<'_>) -> Option<Vec<SlicedAxis>> {
    let get_bounds = |name, index| match context.get_ints(name) {
        Some(values) => Some(to_symbols(values)),
        None => context.get_integers(index).map(<[Sym]>::to_vec),
    };
    let starts = get_bounds("starts", 1)?;
    let ends = get_bounds("ends", 2)?;
    let count = starts.len();
    let axes = match context.get_int_list("axes", 3) {
        IntList::Absent => (0..count as i64).collect(),
        IntList::Known(axes) if !has_negative_axis_before_opset_11(context, &axes) => axes,
        _ => return None,
    };
    let steps = match context.get_int_list("steps", 4) {
        IntList::Absent => vec![1; count],
        IntList::Known(steps) => steps,
        IntList::Unknown => return None,
    };
    if ends.len() != count || axes.len() != count || steps.len() != count || steps.contains(&0) {
        return None;
    }
    let axes = normalize_axes(&axes, context.get_dims(0)?.len())?;
    let sliced =
        |i: usize| SlicedAxis { axis: axes[i], start: starts[i], end: ends[i], step: steps[i] };
    Some((0..count).map(sliced).collect())
}

fn infer_slice(context: &mut InferenceContext<'_>) -> Option<()> {
    let mut dims = context.get_dims(0)?.to_vec();
    let Some(axes) = get_sliced_axes(context) else { return context.set_rank(dims.len()) };
    for sliced in axes {
        dims[sliced.axis] = sliced.compute_len(dims[sliced.axis], context);
    }
    context.set_shape(dims)
}

fn infer_slice_elements(
    context: &InferenceContext<'_>,
    _: usize,
    shape: &[i64],
) -> Option<Vec<Sym>> {
    let source = TrackedInput::from_input(context, 0)?;
    let axes = get_sliced_axes(context)?;
    generate_elements(shape, |index| {
        let mut source_index = index.to_vec();
        for sliced in &axes {
            let (start, _) = sliced.get_known_range(source.shape[sliced.axis])?;
            source_index[sliced.axis] = start + index[sliced.axis] * sliced.step;
        }
        source.get_element(source_index)
    })
}

fn match_full_slice(context: &InferenceContext<'_>) -> Option<usize> {
    (context.has_input_shape(0) && get_sliced_axes(context)?.iter().all(|sliced| sliced.step > 0))
        .then_some(0)
}

fn infer_pad(context: &mut InferenceContext<'_>) -> Option<()> {
    let rank = context.get_dims(0)?.len();
    match compute_padded_dims(context) {
        Some(dims) => context.set_shape(dims),
        None => context.set_rank(rank),
    }
}

fn compute_padded_dims(context: &InferenceContext<'_>) -> Option<Vec<Sym>> {
    let dims = context.get_dims(0)?;
    let pads = get_pads_per_axis(context, dims.len())?;
    let pad_dim =
        |axis: usize| context.symbols.sum(&[pads[axis], pads[dims.len() + axis], dims[axis]]);
    Some((0..dims.len()).map(pad_dim).collect())
}

/// Returns the leading pad of every axis of a Pad, followed by the trailing pad of every axis.
pub fn get_pads_per_axis(context: &InferenceContext<'_>, rank: usize) -> Option<Vec<Sym>> {
    let listed_pads = match context.get_ints("pads") {
        Some(pads) => to_symbols(pads),
        None => context.get_integers(1)?.to_vec(),
    };
    let axes = match context.get_int_list("axes", 3) {
        IntList::Absent => (0..rank).collect(),
        IntList::Known(axes) => normalize_axes(&axes, rank)?,
        IntList::Unknown => return None,
    };
    if listed_pads.len() != 2 * axes.len() {
        return None;
    }
    let mut pads = vec![Sym::Known(0); 2 * rank];
    for (index, &axis) in axes.iter().enumerate() {
        pads[axis] = listed_pads[index];
        pads[rank + axis] = listed_pads[axes.len() + index];
    }
    Some(pads)
}

fn match_zero_padding(context: &InferenceContext<'_>) -> Option<usize> {
    let IntList::Known(pads) = context.get_int_list("pads", 1) else { return None };
    (pads.iter().all(|&pad| pad == 0) && context.has_input_shape(0)).then_some(0)
}

fn infer_center_crop_pad(context: &mut InferenceContext<'_>) -> Option<()> {
    let mut dims = context.get_dims(0)?.to_vec();
    let target_dims = context.get_dims_from_input(1)?;
    let axes = normalize_axes_or_all(context.get_ints("axes"), dims.len())
        .filter(|a| a.len() == target_dims.len())?;
    for (axis, dim) in axes.into_iter().zip(target_dims) {
        dims[axis] = dim;
    }
    context.set_shape(dims)
}

/// Estimates the intermediate tensor: ONNX Runtime pads first and then crops.
fn estimate_center_crop_pad_cost(context: &InferenceContext<'_>) -> Option<cost::Cost> {
    Some(cost::Cost::from_memory(cost::compute_envelope_bytes(context)?))
}

#[cfg(test)]
mod tests {
    use crate::ops::{Diagnosis, framework::testing::make_case};

    #[test]
    fn slice_clamps_bounds() {
        assert_eq!(make_case("Slice", ["512", "= 0", "= n"]).format_shapes(), "[min(n, 512)]");
        assert_eq!(
            make_case("Slice", ["n + 1", "= 1", "= 9223372036854775807"]).format_shapes(),
            "[n]"
        );
        assert_eq!(
            make_case("Slice", ["2 * n", "= 0", "= 2 * n", "-", "= 2"]).format_shapes(),
            "[n]"
        );
        let reversed = make_case("Slice", ["= a, b, c", "= -1", "= -9", "-", "= -2"]);
        assert_eq!(reversed.format_elements().unwrap(), "c, a");
    }

    #[test]
    fn slice_flags_negative_step_to_max_integer_as_disputed() {
        let backward = make_case("Slice", ["5", "= 3", "= 2147483647", "-", "= -1"]);
        assert_eq!(
            (backward.infer_diagnosis(), &*backward.format_shapes()),
            (Diagnosis::Disputed, "[?]")
        );
    }

    #[test]
    fn pad_is_no_op_only_for_zero_pads() {
        assert_eq!(make_case("Pad", ["n", "= 0, 0"]).find_no_op_input(), Some(0));
        assert_eq!(make_case("Pad", ["n", "= 1, -1"]).find_no_op_input(), None);
    }
}
