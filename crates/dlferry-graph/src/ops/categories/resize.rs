//! Resize and its predecessor Upsample.

use crate::{
    ops::framework::{Cost, InferenceContext, Operator, context::normalize_axes_or_all, cost},
    protos::NodeExt,
    symbols::{InferenceMode, MAX_DIM_PRODUCT, Sym},
};

/// A symbolic dimension is scaled exactly if the scale is a fraction with this denominator.
const SCALE_DENOMINATOR: i64 = 8;
/// float32 represents every integer up to this one exactly.
const MAX_EXACT_DIM: i64 = 1 << f32::MANTISSA_DIGITS;

pub fn find_operator(name: &str) -> Option<Operator> {
    match name {
        "Resize" | "Upsample" => Some(
            Operator::pure(infer_resize)
                .no_op(match_identity_resize)
                .cost(estimate_resize_cost)
                .shape_depends_on_floats(),
        ),
        _ => None,
    }
}

fn infer_resize(context: &mut InferenceContext<'_>) -> Option<()> {
    let mut dims = context.get_dims(0)?.to_vec();
    let Some(axes) = normalize_axes_or_all(context.get_ints("axes"), dims.len()) else {
        return context.set_rank(dims.len());
    };
    let input_dims: Vec<Sym> = axes.iter().map(|&axis| dims[axis]).collect();
    let resized = compute_resized_dims(context, &input_dims)
        .filter(|resized| resized.len() == axes.len())
        .unwrap_or_else(|| context.make_unknown_dims(axes.len()));
    for (axis, dim) in axes.into_iter().zip(resized) {
        dims[axis] = dim;
    }
    context.set_shape(dims)
}

/// Returns the dimension if its float32 and float64 computations agree, because implementations use
/// either precision.
fn get_dim_if_equal(single: f32, double: f64) -> Option<Sym> {
    (f64::from(single) == double).then_some(Sym::Known(double as i64))
}

fn compute_resized_dims(context: &InferenceContext<'_>, dims: &[Sym]) -> Option<Vec<Sym>> {
    if context.get_input(3).is_some_and(|sizes| sizes.get_element_count() != Some(0)) {
        // A `sizes` input of unknown length may be empty, in which case `scales` applies.
        context.get_input(3)?.get_element_count()?;
        return compute_dims_from_sizes(context, dims);
    }
    if context.get_string("coordinate_transformation_mode") == Some(b"tf_crop_and_resize") {
        return None;
    }
    let scales = get_scales(context)?;
    if scales.len() != dims.len() {
        return None;
    }
    dims.iter().zip(scales).map(|(&dim, scale)| scale_dim(context, dim, scale)).collect()
}

fn get_scales(context: &InferenceContext<'_>) -> Option<Vec<f64>> {
    Some(match context.get_floats("scales") {
        Some(scales) => scales.iter().map(|&scale| scale.into()).collect(),
        None if context.opset < 11 || context.node.op() == "Upsample" => {
            context.get_numbers(1)?.to_vec()
        }
        None => context.get_numbers(2)?.to_vec(),
    })
}

/// Returns the `sizes` input, adjusted to the aspect ratio of `dims` if `keep_aspect_ratio_policy`
/// requires it.
fn compute_dims_from_sizes(context: &InferenceContext<'_>, dims: &[Sym]) -> Option<Vec<Sym>> {
    let select_scale = match context.get_string("keep_aspect_ratio_policy") {
        None | Some(b"stretch") => return context.get_dims_from_input(3),
        Some(b"not_larger") => f64::min,
        Some(_) => f64::max,
    };
    // For a negative axis, ONNX Runtime applies the aspect ratio to different axes than onnx.
    if context.get_ints("axes").is_some_and(|axes| axes.iter().any(|&axis| axis < 0)) {
        return context.report_disputed();
    }
    // A dimension of 0 has no aspect ratio.
    if dims.contains(&Sym::Known(0)) {
        return None;
    }
    let dims: Vec<f64> = dims.iter().map(|dim| Some(dim.known()? as f64)).collect::<Option<_>>()?;
    let sizes = context.get_input(3)?.to_known_integers()?;
    let scale =
        sizes.iter().zip(&dims).map(|(&target, dim)| target as f64 / dim).reduce(select_scale)?;
    dims.iter()
        .map(|&dim| get_dim_if_equal((scale as f32 * dim as f32).round(), (scale * dim).round()))
        .collect()
}

fn scale_dim(context: &InferenceContext<'_>, dim: Sym, scale: f64) -> Option<Sym> {
    let symbols = context.symbols;
    if let Sym::Known(dim) = dim {
        return get_dim_if_equal((scale as f32 * dim as f32).floor(), (scale * dim as f64).floor());
    }
    // ONNX Runtime multiplies in float32, which rounds a larger dimension even at a scale of 1.
    let known_dims =
        context.get_dims(0)?.iter().filter_map(|dim| dim.known().filter(|&dim| dim > 0));
    let upper_bound = MAX_DIM_PRODUCT / known_dims.fold(1, i64::saturating_mul);
    let is_exact = upper_bound <= MAX_EXACT_DIM || symbols.is_between(dim, 0, MAX_EXACT_DIM);
    if scale == 1.0 && (is_exact || symbols.mode == InferenceMode::AssumeValid) {
        return Some(dim);
    }
    // This product is exact in float32 for an output dimension of up to two million.
    let numerator = scale * SCALE_DENOMINATOR as f64;
    if symbols.mode == InferenceMode::AssumeValid
        && numerator.fract() == 0.0
        && (0.0..=1024.0).contains(&scale)
    {
        return Some(symbols.floor_div(symbols.mul(dim, numerator as i64), SCALE_DENOMINATOR));
    }
    Some(symbols.make_opaque_dim("scale", &[dim, Sym::Known(scale.to_bits() as i64)]))
}

/// Matches a node as a no-op if every scale is 1 or `sizes` equals the input shape. ONNX Runtime
/// then copies the input.
fn match_identity_resize(context: &InferenceContext<'_>) -> Option<usize> {
    let preserves_coordinates = matches!(
        context.get_string("coordinate_transformation_mode"),
        None | Some(
            b"half_pixel"
                | b"half_pixel_symmetric"
                | b"pytorch_half_pixel"
                | b"align_corners"
                | b"asymmetric"
        )
    );
    let is_stretched =
        context.get_string("keep_aspect_ratio_policy").is_none_or(|p| p == b"stretch");
    // A scale slightly above 1 preserves the dimension but shifts the sample coordinates.
    let is_unscaled =
        match context.get_input(3).filter(|sizes| sizes.get_element_count() != Some(0)) {
            Some(_) => is_stretched,
            None => get_scales(context)?.iter().all(|&scale| scale == 1.0),
        };
    (preserves_coordinates && is_unscaled && context.has_input_shape(0)).then_some(0)
}

/// Estimates the cost of Resize. The kernel builds a table for each axis, and with `antialias` also
/// resizes one axis at a time.
fn estimate_resize_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    let extents = context.get_output_dims()?.iter().map(|&dim| cost::compute_extent(&[dim]));
    let table_entries =
        extents.collect::<Option<Vec<_>>>()?.into_iter().fold(0, u64::saturating_add);
    let intermediate =
        if context.get_flag("antialias") { cost::compute_envelope_bytes(context)? } else { 0 };
    // Cubic interpolation reads 16 pixels per sample, and caches its weights in a hash table.
    let (taps, entry_bytes) =
        if context.get_string("mode") == Some(b"cubic") { (256, 400) } else { (4, 24) };
    let steps = context.get_output_extent()?.saturating_mul(taps).saturating_add(intermediate);
    Some(
        Cost::from_steps(steps)
            .with_memory(table_entries.saturating_mul(entry_bytes).saturating_add(intermediate)),
    )
}

#[cfg(test)]
mod tests {
    use crate::ops::framework::testing::make_case;

    #[test]
    fn resize_with_empty_axes_has_unknown_dims() {
        let make_resize = || make_case("Resize", ["2, 3", "-", "-", "= 4, 6"]);
        assert_eq!(make_resize().format_shapes(), "[4, 6]");
        assert_eq!(make_resize().ints("axes", []).format_shapes(), "[?, ?]");
    }
}
