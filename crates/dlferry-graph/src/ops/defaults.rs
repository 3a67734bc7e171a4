//! The default values of attributes and optional inputs.
//!
//! Two nodes are equivalent if one specifies a default value that the other omits.

use dlferry_codec::proto::{AttributeProto, NodeProto};

use crate::{
    facts::{Contents, Fact},
    protos::{NodeExt, attribute_type, decode_text, get_referenced_name, is_default_domain},
    symbols::Sym,
};

/// The value of an omitted attribute.
enum AttributeDefault {
    Int(i64),
    Float(f32),
    Text(&'static str),
    /// A list with this value for each axis.
    PerAxis(i64),
    /// The axes in reverse order.
    Reversed,
    /// The attribute can only duplicate information in an input's shape.
    Redundant,
}

/// Returns whether omitting `attribute` leaves the semantics of `node` unchanged.
pub fn is_default(node: &NodeProto, opset: i64, attribute: &AttributeProto) -> bool {
    if !is_default_domain(&node.domain) || get_referenced_name(attribute).is_some() {
        return false;
    }
    match (
        get_attribute_default(node.op(), decode_text(&attribute.name), opset),
        attribute.r#type.unwrap_or(0),
    ) {
        (Some(AttributeDefault::Int(value)), attribute_type::INT) => {
            attribute.i.unwrap_or(0) == value
        }
        (Some(AttributeDefault::Float(value)), attribute_type::FLOAT) => {
            attribute.f.unwrap_or(0.0).to_bits() == value.to_bits()
        }
        (Some(AttributeDefault::Text(value)), attribute_type::STRING) => {
            attribute.s.as_deref() == Some(value.as_bytes())
        }
        (Some(AttributeDefault::PerAxis(value)), attribute_type::INTS) => {
            attribute.ints.iter().all(|&element| element == value)
        }
        (Some(AttributeDefault::Reversed), attribute_type::INTS) => {
            !attribute.ints.is_empty()
                && attribute.ints.iter().rev().copied().eq(0..attribute.ints.len() as i64)
        }
        (Some(AttributeDefault::Redundant), attribute_type::INTS) => true,
        _ => false,
    }
}

fn get_attribute_default(op: &str, name: &str, opset: i64) -> Option<AttributeDefault> {
    use AttributeDefault::{Float, Int, PerAxis, Text};
    Some(match (name, op) {
        ("axis", _) => Int(get_default_axis(op, opset)?),
        ("alpha", "Celu" | "Elu" | "Gemm" | "Swish" | "ThresholdedRelu") => Float(1.0),
        ("alpha", "HardSigmoid") => Float(0.2),
        ("alpha", "LeakyRelu") => Float(0.01),
        ("alpha", "LRN") => Float(1e-4),
        ("alpha", "Selu") => Float(1.673_263_2),
        ("beta", "Gemm") | ("bias", "LRN") | ("spatial_scale", _) => Float(1.0),
        ("beta", "HardSigmoid") | ("lambd", "Shrink") => Float(0.5),
        ("beta", "LRN") => Float(0.75),
        ("gamma", "Selu") => Float(1.050_701),
        ("bias", "Shrink") | ("value", "Pad") | ("extrapolation_value" | "softcap", _) => {
            Float(0.0)
        }
        ("cubic_coeff_a", _) => Float(-0.75),
        ("epsilon", _) if op != "MeanVarianceNormalization" => Float(1e-5),
        ("momentum", _) => Float(0.9),

        ("approximate" | "reduction", _) if !op.ends_with("Loss") => Text("none"),
        ("auto_pad", _) => Text("NOTSET"),
        ("coordinate_transformation_mode", "Resize") => Text("half_pixel"),
        ("direction", "GRU" | "LSTM" | "RNN") => Text("forward"),
        ("keep_aspect_ratio_policy", _) => Text("stretch"),
        ("mode", "DepthToSpace") => Text("DCR"),
        ("mode", "GridSample") => Text(if opset < 20 { "bilinear" } else { "linear" }),
        ("mode", "Pad") => Text("constant"),
        ("mode", "Resize" | "Upsample") => Text("nearest"),
        ("nearest_mode", _) => Text("round_prefer_floor"),
        ("padding_mode", _) => Text("zeros"),
        ("round_mode", _) => Text("up"),

        ("perm", "Transpose") => AttributeDefault::Reversed,
        ("kernel_shape", "Conv" | "ConvTranspose") => AttributeDefault::Redundant,
        ("dilations" | "strides", _) => PerAxis(1),
        ("output_padding", _) | ("pads", "AveragePool" | "Conv" | "LpPool" | "MaxPool") => {
            PerAxis(0)
        }
        ("pads", "ConvInteger" | "ConvTranspose" | "QLinearConv") => PerAxis(0),

        ("p", _) => Int(2),
        ("detect_negative" | "detect_positive" | "group" | "keepdims" | "largest", _) => Int(1),
        ("saturate" | "sorted" | "spatial" | "stash_type" | "upper", _) => Int(1),
        ("align_corners" | "allowzero" | "antialias" | "batch_dims" | "block_size", _) => Int(0),
        ("ceil_mode" | "count_include_pad" | "exclude_outside" | "exclusive" | "fmod", _) => Int(0),
        ("input_forget" | "interleaved" | "is_causal" | "layout" | "linear_before_reset", _) => {
            Int(0)
        }
        ("new_axis" | "noop_with_empty_axes" | "reverse" | "select_last_index", _) => Int(0),
        ("start" | "storage_order" | "training_mode" | "transA" | "transB", _) => Int(0),
        ("k", "EyeLike") | ("output_dtype", "DequantizeLinear" | "QuantizeLinear") => Int(0),
        _ => return None,
    })
}

fn get_default_axis(op: &str, opset: i64) -> Option<i64> {
    Some(match op {
        "ArgMax" | "ArgMin" | "Gather" | "GatherElements" | "Scatter" | "ScatterElements" => 0,
        "Split" | "SplitToSequence" => 0,
        "DequantizeLinear" | "Flatten" | "QuantizeLinear" => 1,
        "Hardmax" | "LogSoftmax" | "Softmax" if opset < 13 => 1,
        "Hardmax" | "LogSoftmax" | "Softmax" => -1,
        "LayerNormalization" | "LpNormalization" | "OneHot" | "RMSNormalization" | "TopK" => -1,
        _ => return None,
    })
}

/// Returns the input count of `node`, excluding trailing inputs that are omitted or equal their
/// default.
pub fn count_explicit_inputs(node: &NodeProto, inputs: &[Option<&Fact>]) -> usize {
    if !is_default_domain(&node.domain) {
        return inputs.len();
    }
    let is_default_input = |index: usize| {
        let Some(input) = inputs[index] else { return true };
        let Some(elements) = input.integers() else {
            let Contents::Numbers(numbers) = &input.contents else { return false };
            // Compare bit patterns, because -0 is not the default.
            let is_zero = numbers.iter().all(|number| number.to_bits() == 0);
            return index == 2 && is_zero && node.op() == "Pad";
        };
        match (index, node.op()) {
            (3, "Slice") => elements
                .iter()
                .zip(0..)
                .all(|(&axis, default_axis)| axis == Sym::Known(default_axis)),
            (4, "Slice") => elements.iter().all(|&step| step == Sym::Known(1)),
            (1, "Trilu") | (2, "Pad") => elements == [Sym::Known(0)],
            _ => false,
        }
    };
    (0..inputs.len()).rfind(|&index| !is_default_input(index)).map_or(0, |last| last + 1)
}
