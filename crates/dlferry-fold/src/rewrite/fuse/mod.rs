//! Fusions: opt-in rewrites that may change the rounding of a result.
//!
//! Each fusion emits standard operators, and never modifies a weight that has another consumer. A
//! fusion does not compute a scaled weight itself. It adds a Mul of constants for the evaluator to
//! fold, so that the memory limit applies and large results are spilled to disk.

mod add_zero;
mod affine;
mod constant_muls;
mod constant_where;
mod floats;
mod into_weights;
mod matmul_add;
mod pad_into_conv;
mod scaled_input;

use dlferry_graph::{
    facts::data_type,
    graph::{Edit, NodeId, ValueId},
};

use super::RewriteContext;

type FindFusion = fn(&RewriteContext<'_>) -> Option<Fusion>;

/// Every fusion with its name in a report, in the order in which they are tried.
pub const FUSIONS: &[(&str, FindFusion)] = &[
    ("fuse_add_zero", add_zero::find_fusion),
    ("fuse_constant_where", constant_where::find_fusion),
    ("fuse_into_weights", into_weights::find_fusion),
    ("fuse_matmul_add", matmul_add::find_fusion),
    ("fuse_constant_muls", constant_muls::find_fusion),
    ("fuse_pad_into_conv", pad_into_conv::find_fusion),
    ("fuse_scaled_input", scaled_input::find_fusion),
];

pub struct Fusion {
    /// The node that the fusion removes.
    pub removed: NodeId,
    /// The node that absorbs `removed`, or `None` if `removed` is an identity such as `x * 1`.
    pub into: Option<NodeId>,
    /// The edits to apply at the visited node.
    pub edits: Vec<Edit>,
    /// Upper bound on the model's growth, in bytes.
    pub growth: i128,
    /// Bytes of memory needed to fold the added nodes.
    pub memory: u64,
}

impl Fusion {
    fn new(
        removed: &RewriteContext<'_>,
        into: Option<&RewriteContext<'_>>,
        edits: Vec<Edit>,
    ) -> Self {
        Self {
            removed: removed.id,
            into: into.map(|context| context.id),
            edits,
            growth: 0,
            memory: 0,
        }
    }
}

/// Returns whether `weight` can be multiplied by factors of magnitude up to `factor`. It must be a
/// single-use constant or derived from one by earlier fusions, and the product must fit its dtype.
fn can_scale(context: &RewriteContext<'_>, weight: ValueId, factor: f64) -> bool {
    let is_unshared = match context.get_value_producer(weight) {
        Some(mul) => mul.node().is_added && context.evaluation.is_constant(mul.id),
        None => context.graph[weight].uses == 1,
    };
    let is_in_range = |number| floats::is_in_range(context.get_fact(weight).dtype, number);
    is_unshared
        && is_in_range(factor)
        && context
            .get_max_magnitude(weight)
            .is_some_and(|magnitude| is_in_range(magnitude * factor))
}

/// Returns the bytes needed to fold a Mul of `value`: the input and the result, plus their float32
/// copies if the dtype is float16.
fn estimate_scale_memory(context: &RewriteContext<'_>, value: ValueId) -> Option<u64> {
    let fact = context.get_fact(value);
    let copies = if fact.dtype == data_type::FLOAT16 { 6 } else { 2 };
    fact.nbytes()?.checked_mul(copies)
}
