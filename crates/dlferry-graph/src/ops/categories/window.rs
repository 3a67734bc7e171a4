//! The sliding window that convolution and pooling operators share.

use crate::{
    ops::framework::{InferenceContext, context::to_symbols},
    symbols::{InferenceMode, Sym},
};

/// The window along one spatial axis.
pub struct Window {
    /// The dilated kernel size.
    pub extent: i64,
    pub stride: i64,
    pad_begin: i64,
    pad_end: i64,
    /// Whether `auto_pad` is SAME_UPPER or SAME_LOWER, so that the output dimension depends only on
    /// the stride.
    pub has_same_padding: bool,
}

impl Window {
    fn from_axis(context: &InferenceContext<'_>, axis: usize, kernel: &[Sym]) -> Option<Self> {
        let spatial_rank = kernel.len();
        // The attributes are bounded, so that their sums and products cannot overflow.
        let check_range = |value: i64, min| (min..1 << 30).contains(&value).then_some(value);
        // The default of each attribute is also its minimum valid value.
        let get_entry = |name, index: usize, len, default| match context.get_ints(name) {
            None | Some([]) => Some(default),
            Some(values) if values.len() == len => check_range(*values.get(index)?, default),
            Some(_) => None,
        };
        let pad_begin = get_entry("pads", axis, 2 * spatial_rank, 0)?;
        let pad_end = get_entry("pads", axis + spatial_rank, 2 * spatial_rank, 0)?;
        let mode = context.get_string("auto_pad").filter(|mode| !matches!(*mode, b"NOTSET" | b""));
        if mode.is_some() && pad_begin + pad_end > 0 {
            return None;
        }
        let kernel_dim = check_range(kernel[axis].known()?, 1)?;
        let extent = (kernel_dim - 1) * get_entry("dilations", axis, spatial_rank, 1)? + 1;
        let has_same_padding = mode.is_some_and(|mode| mode != b"VALID");
        let stride = get_entry("strides", axis, spatial_rank, 1)?;
        Some(Self { extent, stride, pad_begin, pad_end, has_same_padding })
    }

    /// Returns the number of window positions in `input_dim`, which is the output dimension.
    pub fn count_positions(&self, context: &InferenceContext<'_>, input_dim: Sym) -> Option<Sym> {
        let symbols = context.symbols;
        let rounds_up = context.get_flag("ceil_mode");
        if self.has_same_padding {
            // ONNX Runtime's pooling kernels, which have one input, ignore dilation when they pad.
            let is_dilated = context.inputs.len() == 1
                && context
                    .get_ints("dilations")
                    .is_some_and(|dilations| dilations.iter().any(|&dilation| dilation != 1));
            return if is_dilated {
                context.report_disputed()
            } else {
                Some(symbols.ceil_div(input_dim, self.stride))
            };
        }
        let last_start = symbols.add(input_dim, self.pad_begin + self.pad_end - self.extent);
        if symbols.mode == InferenceMode::AssumeValid {
            symbols.assume_dim_at_least(last_start, 0);
        }
        if !symbols.is_at_least(last_start, 0) {
            // If the window is larger than the input, implementations round in different
            // directions.
            return match last_start {
                Sym::Known(last_start)
                    if context.inputs.len() > 1 && last_start <= -self.stride =>
                {
                    context.report_impossible(
                        "have a padded spatial dimension smaller than the kernel's",
                    )
                }
                Sym::Known(_) => None,
                _ if rounds_up => None,
                _ if self.stride == 1 => Some(symbols.add(last_start, 1)),
                _ => Some(symbols.make_opaque_dim("positions", &[last_start, self.stride.into()])),
            };
        }
        if !rounds_up {
            return Some(symbols.add(symbols.floor_div(last_start, self.stride), 1));
        }
        // A window that would start in the trailing padding is dropped. onnx's shape inference does
        // that only from opset 22.
        let window_count = symbols.add(symbols.ceil_div(last_start, self.stride), 1);
        let start_count = symbols.ceil_div(symbols.add(input_dim, self.pad_begin), self.stride);
        let retained_count =
            symbols.max(symbols.min(window_count, start_count), symbols.sub(window_count, 1));
        if retained_count == window_count || context.opset >= 22 {
            Some(retained_count)
        } else {
            context.report_disputed()
        }
    }

    /// Returns the length that `position_count` windows cover, excluding the padding.
    pub fn compute_coverage(&self, context: &InferenceContext<'_>, position_count: Sym) -> Sym {
        let last_start = context.symbols.mul(context.symbols.sub(position_count, 1), self.stride);
        context.symbols.add(last_start, self.extent - self.pad_begin - self.pad_end)
    }
}

/// Returns the output shape: the input's batch dimension, `channels`, and the spatial dimensions.
/// `compute_dim` computes each spatial dimension from the window, the axis and the input dimension.
pub fn compute_windowed_dims(
    context: &InferenceContext<'_>,
    channels: Sym,
    kernel: &[Sym],
    compute_dim: impl Fn(Window, usize, Sym) -> Option<Sym>,
) -> Option<Vec<Sym>> {
    let symbols = context.symbols;
    let input = context.get_input(0)?;
    if context.get_dims(0).is_some_and(|dims| dims.len() != kernel.len() + 2) {
        return context
            .report_impossible("have a data rank other than the kernel's spatial rank plus 2");
    }
    let mut dims = vec![input.get_dim(0, symbols)?, channels];
    for axis in 0..kernel.len() {
        let window = Window::from_axis(context, axis, kernel);
        let input_dim = input.get_dim(axis + 2, symbols)?;
        let output_dim = window.and_then(|window| compute_dim(window, axis, input_dim));
        dims.push(output_dim.unwrap_or_else(|| symbols.make_dim()));
    }
    Some(dims)
}

pub fn get_kernel_shape(context: &InferenceContext<'_>) -> Option<Vec<Sym>> {
    Some(to_symbols(context.get_ints("kernel_shape")?))
}
