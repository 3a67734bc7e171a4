//! The supported opsets, and the nodes that may be added to a graph in each.

use std::ops::RangeInclusive;

use crate::facts::{Contents, Fact, data_type};

/// The opsets that the rules support. Before opset 7, broadcasting and many operators differ.
pub const KNOWN_OPSETS: RangeInclusive<i64> = 7..=29;

/// The opsets that introduce a new version of an operator that the constant folder may add: Cast,
/// Constant, Identity or Unsqueeze.
const NEW_VERSIONS: [i64; 12] = [9, 11, 12, 13, 14, 16, 19, 21, 23, 24, 25, 28];

/// Returns whether the rule for the default-domain operator `op_type` is also valid before opset 7.
/// Converters of `ai.onnx.ml` models import the oldest opset that has the operators they use.
pub fn has_rule_in_old_opsets(op_type: &str) -> bool {
    const OPERATORS: &str = "Abs ArgMax ArgMin Cast Ceil Clip Concat Constant Exp Flatten Floor \
        Gather Identity Log LogSoftmax MatMul Neg Not Reciprocal Relu Reshape Shape Sigmoid Size \
        Slice Softmax Sqrt Squeeze Tanh Transpose Unsqueeze";
    op_type.starts_with("Reduce") || OPERATORS.split(' ').any(|name| name == op_type)
}

/// Returns whether nodes may be added to a function that imports `opset`. Each added operator must
/// have the same version in `model_opset`, and before opset 9 a Constant cannot contain integers.
pub fn can_edit_function(opset: i64, model_opset: Option<i64>) -> bool {
    let get_version_index =
        |opset| NEW_VERSIONS.partition_point(|&first_opset| first_opset <= opset);
    get_version_index(opset) > 0
        && model_opset.is_none_or(|model| get_version_index(model) == get_version_index(opset))
}

/// Returns whether Identity accepts the type of `fact` in `opset`, as far as that type is known.
pub fn has_identity(opset: i64, fact: &Fact) -> bool {
    let min_opset = match (&fact.contents, fact.dtype) {
        (Contents::Map(..), _) => return false,
        (Contents::Sequence(_), _) => 14,
        (Contents::Optional(_), _) => 16,
        (_, ..data_type::BFLOAT16) => 1,
        (_, data_type::BFLOAT16) => 13,
        // The four float8 types, int4 and uint4, float4, and float8e8m0.
        (_, 17..=20) => 19,
        (_, 21 | 22) => 21,
        (_, 23) => 23,
        (_, 24) => 24,
        _ => 25,
    };
    opset >= min_opset
}
