//! Operators that sample an image at coordinates, or in regions.

use dlferry_bridge::{Result, Scalar, Value, bail};
use dlferry_codec::proto::NodeProto;

use crate::{
    facts::data_type,
    ops::framework::{
        Cost, InferenceContext, Operator,
        cost::{self, compute_extent, compute_product},
    },
    symbols::Sym,
};

/// The maximum region coordinate for a RoiAlign without `sampling_ratio`, which samples every pixel
/// of a region.
const MAX_REGION_SIDE: u64 = 256;
/// ONNX Runtime's memory for each sample: four indices and four weights.
const BYTES_PER_SAMPLE: u64 = 48;

pub fn find_operator(name: &str) -> Option<Operator> {
    Some(match name {
        "RoiAlign" => {
            Operator::pure(infer_roi_pool).cost(estimate_roi_align_cost).guard(check_regions)
        }
        "MaxRoiPool" => Operator::pure(infer_roi_pool).cost(estimate_roi_pool_cost),
        "GridSample" => Operator::pure(infer_grid_sample).cost(estimate_grid_sample_cost),
        "ImageDecoder" => {
            Operator::shape_only(|context| context.set_rank(3)).dtype(data_type::UINT8)
        }
        "AffineGrid" => {
            Operator::pure(infer_affine_grid).cost(cost::estimate_temporaries_cost::<2>)
        }
        _ => return None,
    })
}

fn infer_roi_pool(context: &mut InferenceContext<'_>) -> Option<()> {
    let [_, channels, _, _] = context.get_dims_with_rank(0)?;
    let [regions, _] = context.get_dims_with_rank(1)?;
    let [height, width] = match context.get_ints("pooled_shape") {
        Some(pooled) => pooled.try_into().ok()?,
        None => ["output_height", "output_width"].map(|name| context.get_int(name).unwrap_or(1)),
    };
    context.set_shape([regions, channels, height.into(), width.into()])
}

fn estimate_roi_pool_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    let regions = context.get_axes_extent(1, ..1)?;
    Some(Cost::from_steps(regions.saturating_mul(context.get_axes_extent(0, 1..)?)))
}

fn estimate_roi_align_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    let &[regions, channels, height, width] = context.get_output_dims()? else { return None };
    let ratio = context.get_int("sampling_ratio").unwrap_or(0).max(0).unsigned_abs();
    let count_samples = |bins: Sym| match ratio {
        0 => Some(compute_extent(&[bins])?.saturating_add(MAX_REGION_SIDE)),
        _ => Some(compute_extent(&[bins])?.saturating_mul(ratio)),
    };
    let samples = count_samples(height)?.saturating_mul(count_samples(width)?);
    Some(Cost {
        memory: samples.saturating_mul(BYTES_PER_SAMPLE),
        steps: compute_product([compute_extent(&[regions, channels])?, samples, 4]),
        needs_guard: ratio == 0,
        may_crash: false,
    })
}

fn check_regions(node: &NodeProto, inputs: &[Option<&Value>]) -> Result<()> {
    let Some(Some(Value::Tensor(regions))) = inputs.get(1) else { return Ok(()) };
    let scale = node.attribute("spatial_scale").and_then(|attribute| attribute.f).unwrap_or(1.0);
    let is_in_range = |corner: Scalar| match corner {
        Scalar::Float(corner) => (corner * f64::from(scale)).abs() <= MAX_REGION_SIDE as f64,
        _ => false,
    };
    if let Some(corner) = regions.scalars()?.find(|&corner| !is_in_range(corner)) {
        bail!(
            Limit,
            "without `sampling_ratio`, scaled `rois` must be within {MAX_REGION_SIDE} pixels of the origin, got {corner:?} at scale {scale}"
        );
    }
    Ok(())
}

fn infer_grid_sample(context: &mut InferenceContext<'_>) -> Option<()> {
    let [_, spatial @ .., _] = context.get_dims(1)? else { return None };
    context.set_shape([context.get_dims(0)?.get(..2)?, spatial].concat())
}

/// Estimates the cost for cubic interpolation, which reads 16 pixels per sample.
fn estimate_grid_sample_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    let table_bytes =
        compute_extent(context.get_output_dims()?.get(2..)?)?.saturating_mul(BYTES_PER_SAMPLE);
    Some(Cost::from_steps(context.get_output_extent()?.saturating_mul(16)).with_memory(table_bytes))
}

fn infer_affine_grid(context: &mut InferenceContext<'_>) -> Option<()> {
    let [batch, _, spatial @ ..] = &context.get_dims_from_input(1)?[..] else { return None };
    context.set_shape([&[*batch], spatial, &[Sym::Known(spatial.len() as i64)]].concat())
}
