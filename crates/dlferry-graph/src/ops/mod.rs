//! The inference rules, cost estimates and properties of each operator.
//!
//! `framework/` defines [`Operator`] and the helpers that rules share. `categories/` has one file
//! for each operator category, whose `find_operator` maps an operator name to its [`Operator`]. An
//! operator that no category lists is [unknown](Operator::UNKNOWN).
//!
//! A rule reads a node through an [`InferenceContext`], and may assume that the node runs without
//! error. A rule returns `None` when it cannot prove a result, and when the ONNX specification and
//! ONNX Runtime disagree.
//!
//! The constant folder and `infer` share these rules. A fold must be correct for every run that
//! ONNX Runtime completes, but `infer` only for runs that the ONNX specification defines. A rule
//! therefore checks `symbols.mode` before it makes an assumption.
//!
//! # Adding an operator
//!
//! 1. Write the shape rule in the category's file. This rule is for Det, which removes the last two
//!    axes:
//!
//!    ```text
//!    fn infer_determinant(context: &mut InferenceContext<'_>) -> Option<()> {
//!        let [batch @ .., _, _] = context.get_dims(0)? else { return None };
//!        context.set_shape(batch)
//!    }
//!    ```
//!
//! 2. Add an entry to that file's `find_operator`. A new category also needs a line in `STANDARD`
//!    in `categories/mod.rs`.
//!
//!    ```text
//!    "Det" => Operator::pure(infer_determinant).cost(estimate_determinant_cost),
//!    ```
//!
//!    The output dtype defaults to that of the first input. Add a cost rule if the kernel needs
//!    much more time or memory than the sizes of its inputs and outputs imply.
//!    `framework/builder.rs` lists the other options, such as a rule for the elements of small
//!    integer tensors.
//!
//! 3. Add a generator to `tests/oracles/single_nodes.py`. A unit test can use `make_case`:
//!
//!    ```text
//!    assert_eq!(make_case("Det", ["n, 3, 3"]).format_shapes(), "[n]");
//!    ```

mod categories;
mod defaults;
mod float16_kernels;
mod framework;
mod lengths;
mod opsets;
mod reshape_target;

pub use categories::{
    SlicedAxis, excludes_negative_zero, get_branch_indices, get_pads_per_axis, get_permutation,
    get_sliced_axes, get_table_lookups, make_seed_attribute, reads_part_of_first_input,
};
pub use defaults::{count_explicit_inputs, is_default};
use dlferry_codec::proto::NodeProto;
pub use float16_kernels::Float16Kernel;
pub use framework::{
    AppliedTwice, Arithmetic, Body, Cost, Diagnosis, FirstIteration, InferenceContext, Kind,
    MAX_STEPS, NativeInputs, NativeKernel, Operator, Purity, SignalingNans, normalize_axis,
};
pub use lengths::list_length_inputs;
pub use opsets::{KNOWN_OPSETS, can_edit_function, has_identity, has_rule_in_old_opsets};
pub use reshape_target::{
    find_constant_target, find_target_between, get_dims_if_non_empty, ignores_input_shape,
};

use crate::protos::decode_text;

impl Operator {
    /// Returns whether `node` is in a domain that ONNX Runtime may implement itself.
    pub fn may_be_built_in(node: &NodeProto) -> bool {
        let domain = decode_text(&node.domain);
        let prefixes = ["ai.onnx", "com.microsoft", "com.ms."];
        domain.is_empty() || prefixes.iter().any(|prefix| domain.starts_with(prefix))
    }
}
