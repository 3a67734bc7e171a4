//! Fourier transforms, window functions and mel filter banks.

use crate::{
    facts::data_type,
    ops::framework::{
        Cost, InferenceContext, Kind, Operator,
        context::normalize_axis,
        cost::{compute_extent, compute_product},
    },
    symbols::{InferenceMode, Sym},
};

/// A length that is not a power of two needs several complex buffers of up to four times that
/// length.
const BYTES_PER_POINT: u64 = 256;

pub fn find_operator(name: &str) -> Option<Operator> {
    Some(match name {
        "BlackmanWindow" | "HammingWindow" | "HannWindow" => Operator::pure(infer_window),
        "MelWeightMatrix" => Operator::pure(infer_mel_weights),
        "DFT" => Operator::pure(infer_dft).cost(estimate_dft_cost),
        "STFT" => Operator::pure(infer_stft).kind(Kind::Stft).cost(estimate_stft_cost),
        _ => return None,
    })
}

/// Returns the number of frequency bins in a one-sided transform of `len` points.
fn count_one_sided_bins(context: &InferenceContext<'_>, len: Sym) -> Sym {
    context.symbols.add(context.symbols.div(len, 2), 1)
}

fn infer_window(context: &mut InferenceContext<'_>) -> Option<()> {
    context.set_dtype(context.get_dtype_attribute("output_datatype").unwrap_or(data_type::FLOAT));
    context.set_shape([context.get_dim_from_input(0)])
}

fn infer_mel_weights(context: &mut InferenceContext<'_>) -> Option<()> {
    context.set_dtype(context.get_dtype_attribute("output_datatype").unwrap_or(data_type::FLOAT));
    context.set_shape([
        count_one_sided_bins(context, context.get_dim_from_input(1)),
        context.get_dim_from_input(0),
    ])
}

fn get_dft_axis(context: &InferenceContext<'_>) -> Option<usize> {
    let axis = match context.get_input(2) {
        Some(_) => context.get_integer(2)?.known()?,
        None => context.get_int("axis").unwrap_or(if context.opset < 20 { 1 } else { -2 }),
    };
    normalize_axis(axis, context.get_dims(0)?.len())
}

fn infer_dft(context: &mut InferenceContext<'_>) -> Option<()> {
    let mut dims = context.get_dims(0)?.to_vec();
    let axis = get_dft_axis(context)?;
    let dft_length = context.get_input(1).map(|_| context.get_dim_from_input(1));
    let is_one_sided = context.get_flag("onesided");
    let has_real_output = is_one_sided && context.get_flag("inverse");
    dims[axis] = match dft_length {
        Some(len) if has_real_output => len,
        None if has_real_output => context.symbols.mul(context.symbols.sub(dims[axis], 1), 2),
        len if is_one_sided => count_one_sided_bins(context, len.unwrap_or(dims[axis])),
        len => len.unwrap_or(dims[axis]),
    };
    *dims.last_mut()? = Sym::Known(if has_real_output { 1 } else { 2 });
    context.set_shape(dims)
}

fn estimate_transform_cost(context: &InferenceContext<'_>, len: Sym) -> Option<Cost> {
    let may_crash = len == Sym::Known(0);
    let len = compute_extent(&[len])?;
    let steps = compute_product([context.get_output_extent()?, len.ilog2().into(), 8]);
    Some(Cost {
        may_crash,
        ..Cost::from_steps(steps).with_memory(len.saturating_mul(BYTES_PER_POINT))
    })
}

fn estimate_dft_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    estimate_transform_cost(context, *context.get_output_dims()?.get(get_dft_axis(context)?)?)
}

fn get_frame_len(context: &InferenceContext<'_>) -> Option<Sym> {
    match context.get_input(3) {
        Some(_) => Some(context.get_dim_from_input(3)),
        None => Some(context.get_dims_with_rank::<1>(2)?[0]),
    }
}

fn infer_stft(context: &mut InferenceContext<'_>) -> Option<()> {
    let &[batch, len, ..] = context.get_dims(0)? else { return None };
    let symbols = context.symbols;
    let frame = get_frame_len(context)?;
    let last_start = symbols.sub(len, frame);
    if symbols.mode == InferenceMode::AssumeValid {
        symbols.assume_dim_at_least(last_start, 0);
    }
    let frames = match context.get_dim_from_input(1) {
        step if symbols.is_at_least(last_start, 0) && symbols.is_at_least(step, 1) => {
            symbols.add(symbols.floor_div(last_start, step), 1)
        }
        step => symbols.make_opaque_dim("frames", &[last_start, step]),
    };
    let bins = if context.get_int("onesided").unwrap_or(1) != 0 {
        count_one_sided_bins(context, frame)
    } else {
        frame
    };
    context.set_shape([batch, frames, bins, Sym::Known(2)])
}

fn estimate_stft_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    let has_empty_window =
        context.get_input(2).is_some_and(|window| window.get_element_count() == Some(0));
    estimate_transform_cost(
        context,
        if has_empty_window { 0.into() } else { get_frame_len(context)? },
    )
}
