//! Classifies operators by their float16 support in ONNX Runtime's CPU provider.
//!
//! An operator is listed only if its support is the same in every supported version and on every
//! processor. `tests/python/test_fold_float16.py` checks both lists against the kernel registry of
//! the installed version.

use dlferry_codec::proto::NodeProto;

use crate::protos::{NodeExt, is_default_domain};

const NATIVE: &str = "Cast Concat Expand Flatten Gather Identity Reshape Shape Slice Split Squeeze Transpose Unsqueeze";
const PROMOTED: &str = "Add Cos Div Mul Pow Reciprocal Sin Sqrt Sub Where";

/// How ONNX Runtime's CPU provider runs an operator on float16 inputs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Float16Kernel {
    /// The operator has a float16 kernel and performs no arithmetic.
    Native,
    /// The operator has no float16 kernel and no function body, so it always runs in float32.
    Promoted,
    /// The operator runs in float32 regardless of adjacent nodes. If it has an opt-in float16
    /// kernel, it may still prevent their promotion.
    PromotedByDefault,
    /// The behavior may depend on the ONNX Runtime version or the processor.
    Unknown,
}

impl Float16Kernel {
    pub fn from_node(node: &NodeProto) -> Self {
        let is_listed = |list: &str| {
            is_default_domain(&node.domain) && list.split(' ').any(|name| name == node.op())
        };
        if is_listed(NATIVE) {
            Self::Native
        } else if is_listed(PROMOTED) {
            Self::Promoted
        } else if is_listed("MatMul") {
            Self::PromotedByDefault
        } else {
            Self::Unknown
        }
    }
}
