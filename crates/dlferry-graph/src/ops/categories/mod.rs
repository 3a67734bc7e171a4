//! The operator entries, with one file for each category.

mod attention;
mod cast;
mod concat;
mod control_flow;
mod convolution;
mod einsum;
mod elementwise;
mod gather;
mod generate;
mod matmul;
mod microsoft;
mod ml;
mod normalization;
mod optional;
mod pooling;
mod quantize;
mod random;
mod recurrent;
mod reduce;
mod reshape;
mod resize;
mod sampling;
mod search;
mod sequence;
mod sequence_kernels;
mod shape;
mod signal;
mod slice;
mod text;
mod transpose;
mod window;

pub use control_flow::get_branch_indices;
pub use elementwise::excludes_negative_zero;
pub use gather::{get_table_lookups, reads_part_of_first_input};
pub use random::make_seed_attribute;
pub use slice::{SlicedAxis, get_pads_per_axis, get_sliced_axes};
pub use transpose::get_permutation;

use dlferry_codec::proto::NodeProto;

use super::framework::Operator;
use crate::protos::{NodeExt, decode_text, is_default_domain};

/// The categories of the default domain, in order of decreasing frequency.
const STANDARD: &[fn(&str) -> Option<Operator>] = &[
    elementwise::find_operator,
    reshape::find_operator,
    shape::find_operator,
    gather::find_operator,
    cast::find_operator,
    concat::find_operator,
    matmul::find_operator,
    slice::find_operator,
    transpose::find_operator,
    generate::find_operator,
    reduce::find_operator,
    convolution::find_operator,
    normalization::find_operator,
    quantize::find_operator,
    pooling::find_operator,
    attention::find_operator,
    control_flow::find_operator,
    einsum::find_operator,
    optional::find_operator,
    random::find_operator,
    recurrent::find_operator,
    resize::find_operator,
    sampling::find_operator,
    search::find_operator,
    sequence::find_operator,
    signal::find_operator,
    text::find_operator,
];

impl Operator {
    /// Returns the operator of `node`, or `None` if no category lists it.
    pub fn from_node(node: &NodeProto) -> Option<Self> {
        let name = node.op();
        match decode_text(&node.domain) {
            _ if is_default_domain(&node.domain) => {
                STANDARD.iter().find_map(|find_operator| find_operator(name))
            }
            "ai.onnx.ml" => ml::find_operator(name),
            "com.microsoft" => microsoft::find_operator(name),
            _ => None,
        }
    }
}
